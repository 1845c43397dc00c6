import re
import subprocess
import sys

import pytest

from tests.support import history
from tests.support.records import run_of

PASSES = {"gemm": "pass"}
record = history.record


def test_what_is_not_recorded_has_no_answer(record, project, monkeypatch):
    record.add(run_of(PASSES))

    unknown = record.gate("report", "--card", "RTX 2080")

    assert unknown.code == 3
    assert "RTX 2080 Ti" in unknown.err
    assert [record.gate("report", "--commit", commit).code for commit in ("2222", "1111", "%")] == [3, 0, 2]
    monkeypatch.delenv("GATE_DB")
    assert [record.gate("report").code, record.gate("supported").code] == [3, 3]
    assert list(project.root.iterdir()) == []


def test_a_family_lists_each_variant_under_its_own_name(record):
    record.add(
        *(run_of(PASSES, card=card) for card in ("V100 SXM2 16GB", "V100 PCIe 32GB", "V100S PCIe 32GB"))
    )

    found = record.json("--card", "v100")

    assert [card["card"] for card in found["cards"]] == ["V100 PCIe 32GB", "V100 SXM2 16GB"]


@pytest.mark.slow
@pytest.mark.parametrize("command", [["report", "--card", "2080 ti", "--format", "html"], ["supported"]])
def test_the_commands_start_without_the_heavy_libraries(record, project, command):
    record.add(run_of(PASSES))

    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-P", "-m", "gate", *command],
        env=project.env,
        capture_output=True,
        text=True,
        check=True,
    )

    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.M))
    assert imported & {"sqlalchemy", "numpy", "hypothesis", "alembic", "scipy"} == {"sqlalchemy"}


def test_a_broken_gate_toml_costs_only_the_ratios(record, project):
    project.write("gate.toml", "[[ratio]")
    record.add(run_of(PASSES))

    ran = record.gate("report")

    assert ran.code == 0
    assert "RTX 2080 Ti" in ran.out
    assert "gate.toml:1: " in ran.err
