"""The OS kernel, Mesa and a tuning daemon change on one day. Vulkan gains 4%, and every ROCm build breaks.

The records are made up after a Strix Halo owner's log, and a script stands in for the card.
"""

import pytest

from tests.e2e.stories.helpers import jsonl, line_with, part
from tests.support.history import steady

pytestmark = pytest.mark.slow

UUID = "a9d2d124-a754-f602-1490-3fec59f80de5"
BEFORE = f"2026-03-01,aaaaaaa,{UUID},Radeon 8060S,Radeon 8060S Graphics,gfx1151,6.18.14,"
AFTER = f"2026-03-09,aaaaaaa,{UUID},RX 7900 XTX,Radeon RX 7900 XTX,gfx1100,6.19.4,tuned"
STACK = "date,commit,uuid,card,reported_name,architecture,os_kernel,power_profile,backend,driver"


def test_all_that_changed_is_listed_and_the_renamed_card_keeps_its_history(project, snapshot):
    project.write(
        "tests.csv",
        f"""
        {STACK},test,outcome,reason
        {BEFORE},rocm,ROCm 7.2,decode,pass,
        {AFTER},rocm,ROCm 7.2,build,fail,no code object for gfx1100
        """,
    )
    project.write(
        "rates.csv",
        f"""
        {STACK},benchmark,value,unit
        {BEFORE},vulkan,Mesa radv 26.0.1,tg128,50,t/s
        {AFTER},vulkan,Mesa radv 26.0.2,tg128,52,t/s
        """,
    )
    assert project.gate("import", "tests.csv", "rates.csv").code == 0

    explained = project.gate("bisect", "drivers")
    old_name, new_name = (project.gate("report", "--card", name) for name in ("radeon 8060s", "RX 7900 XTX"))
    listed = project.gate("supported", "--output", "-")

    assert [ran.code for ran in (explained, old_name, new_name, listed)] == [0] * 4
    assert steady(explained.out) == snapshot(name="explained")
    assert steady(old_name.out) == snapshot(name="history")
    assert new_name.out == old_name.out
    assert "| Radeon 8060S | gfx1151 | rocm |" in listed.out
    assert "7900" not in listed.out


def test_a_stuck_clock_is_recorded_and_shown_beside_its_value(project, tmp_path, snapshot):
    project.write("gate.toml", '[[bench]]\nname = "llama"\ncommand = "cat ~/today"\nformat = "jsonl"')
    card = {"device": "Radeon 8060S", "backend": "vulkan", "rated_clock_mhz": 2900}
    project.install_cards("Radeon 8060S")
    days, commits = [], []
    for clock_mhz, rate in ((2900, 50), (900, 17)):
        row = {"name": "tg128", "value": rate, "unit": "tok/s", "clock_mhz": clock_mhz}
        (tmp_path / "today").write_text(jsonl(card, row))
        commits.append(project.commit())
        days.append(project.compare(base="HEAD", env={"HOME": str(tmp_path)}))

    history = project.gate("report", "--card", "Radeon 8060S")

    assert [ran.code for ran in (*days, history)] == [0] * 3, days
    assert [line_with(ran.out, "MHz") for ran in days] == snapshot(name="conditions")
    assert steady(part(history.out, "Benchmarks", "\n"), stuck=commits[1]) == snapshot(name="clocks")
