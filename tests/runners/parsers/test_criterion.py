"""The samples are from Criterion.rs 0.3.6. The first is a second run, so it also lists changes."""

import pytest

from gate.runners.parsers import criterion
from gate.runners.parsers.metrics import Unreadable
from tests.support.external import sample

PLAIN = sample("criterion.txt")
LONG = "sum of a long row with a name that wraps"


def values(report):
    return {row.name: row.problem or float(f"{row.samples[0]:.9g}") for row in report.metrics}


@pytest.mark.parametrize("saved", [str, lambda text: text.replace("\n", "\r\n")])
def test_each_estimate_is_read_in_seconds_and_no_change_is_taken_for_one(saved):
    expected = {"nothing": 535.31e-12, LONG: 1.3859e-3, "sum/f32/256": 125.52e-9, "sum/f32/4096": 2.6031e-6}

    assert values(criterion.read(saved(PLAIN))) == expected


def test_the_bencher_format_has_the_same_names_and_no_time_below_a_nanosecond():
    expected = {"nothing": "is zero", LONG: 1334672e-9, "sum/f32/256": 127e-9, "sum/f32/4096": 2558e-9}

    assert values(criterion.read(sample("criterion.bencher.txt"))) == expected


def test_a_benchmark_that_began_and_gave_no_time_is_not_lost():
    cut = PLAIN[: PLAIN.index("sum/f32/4096   ")]

    assert values(criterion.read(cut))["sum/f32/4096"] == "did not finish"


def test_two_pasted_runs_stay_apart():
    assert [len(report.metrics) for report in criterion.read_runs(PLAIN + PLAIN)] == [4, 4]


def test_output_without_a_time_is_unreadable():
    with pytest.raises(Unreadable, match="cargo bench"):
        criterion.read("Testing sum\nSuccess\n")
