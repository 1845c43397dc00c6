import csv
from pathlib import Path

import pytest

from gate.engine.hardware import cards

with (Path(__file__).parents[2] / "data/card-names.tsv").open() as file:
    SPELLINGS = list(csv.DictReader(file, delimiter="\t"))

RECORDED = [
    "RTX 2080",
    "RTX 2080 Ti",
    "V100 SXM2 16GB",
    "V100 PCIe 32GB",
    "V100S PCIe 32GB",
    "H200",
    "H200 NVL",
    "AMD EPYC 7543 CPU",
]


@pytest.mark.parametrize("row", SPELLINGS, ids=lambda row: row["spelling"])
def test_real_spellings_resolve(row):
    card = cards.resolve(row["spelling"])
    word, _, hint = row["card"].removesuffix(")").partition(" (")

    assert card.vendor == row["vendor"]
    assert card.resolved == (word != "UNRESOLVED")
    if word in ("UNRESOLVED", "SOFTWARE"):
        assert hint.removesuffix(" family") in card.name
    else:
        assert card.name == row["card"]
        assert cards.resolve(card.name) == card


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("NVIDIA GeForce RTX 6090 Ti", "RTX 6090 Ti"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super"),
        ("NVIDIA GeForce RTX 5090 D", "RTX 5090 D"),
        ("GeForce GTX 1060 3GB", "GTX 1060 3GB"),
        ("rtx 2080ti 11gb", "RTX 2080 Ti"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe 80GB"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA TITAN RTX", "Titan RTX"),
        ("AMD Radeon RX 9070 XT (RADV GFX1201)", "RX 9070 XT"),
        ("AMD Radeon PRO W7900", "Radeon Pro W7900"),
        ("AMD Instinct MI300X", "Instinct MI300X"),
        ("Intel(R) Arc(tm) B580 Graphics (BMG G21)", "Arc B580"),
        ("apple m5 max", "Apple M5 Max"),
        ("Mali-G715", "Mali-G715"),
    ],
)
def test_cards_outside_the_sample_follow_the_rules(spelling, name):
    assert cards.resolve(spelling).name == name


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("2080", ["RTX 2080"]),
        ("NVIDIA GeForce RTX 2080 Ti", ["RTX 2080 Ti"]),
        ("V100", ["V100 PCIe 32GB", "V100 SXM2 16GB"]),
        ("tesla v100 32gb", ["V100 PCIe 32GB"]),
        ("h200", ["H200"]),
        ("AMD EPYC 7543 32-Core Processor", ["AMD EPYC 7543 CPU"]),
        ("RTX 2080 Super", []),
        ("RTX 208", []),
        ("", []),
    ],
)
def test_a_query_never_matches_by_substring(query, found):
    assert cards.matching(query, RECORDED) == found


def test_a_radeon_is_found_by_its_number_alone():
    assert cards.matching("8060s", ["Radeon 8060S", "Radeon 8050S"]) == ["Radeon 8060S"]


def test_an_unknown_card_gets_the_nearest_names():
    assert cards.nearest_names("GeForce RTX 3080 Ti", RECORDED, count=2) == ["RTX 2080 Ti", "RTX 2080"]


@pytest.mark.parametrize(
    ("shared", "either", "other", "architecture"),
    [
        ("AMD Instinct MI60 / MI50", ("MI50", "MI60"), "MI100", "gfx906"),
        ("AMD Instinct MI250X / MI250", ("MI250", "MI250X"), "MI300X", "gfx90a"),
        ("AMD Radeon RX Vega", ("RX Vega 56", "RX Vega 64"), "RX 580", "gfx900"),
    ],
)
def test_a_name_that_two_cards_share_is_left_for_the_user_to_settle(shared, either, other, architecture):
    card = cards.resolve(shared)

    assert (card.resolved, cards.architecture_of(shared)) == (False, architecture)
    assert [cards.may_be(card, name) for name in (*either, other)] == [True, True, False]


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("AMD Radeon RX 6500 XT", "gfx1034"),
        ("AMD Radeon RX 6800M", "gfx1031"),
        ("AMD Radeon RX 6800S", "gfx1032"),
        ("AMD Radeon RX 5500 XT", "gfx1012"),
        ("AMD Radeon Pro WX 7100 Graphics", "gfx803"),
        ("AMD Radeon Pro WX 9100", "gfx900"),
        ("AMD Radeon RX Vega M GH Graphics", "gfx803"),
        ("AMD Radeon RX Vega 8 Graphics WS", ""),
    ],
)
def test_libdrms_names_imply_their_architectures(name, architecture):
    assert cards.architecture_of(name) == architecture
