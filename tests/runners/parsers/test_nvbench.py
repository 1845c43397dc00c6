"""The samples are from nvbench (cuda-bench 0.3.0) on an H200. The JSON and the Markdown are of one run."""

import pytest

from gate.runners.parsers import nvbench
from gate.runners.parsers.metrics import Unreadable
from tests.support.external import sample

JSON, MARKDOWN, CSV = (sample(f"nvbench.{form}") for form in ("json", "md", "csv"))
TIMES_US = {
    ("scale", "F32", "65536"): 4.200,
    ("scale", "F64", "65536"): 4.060,
    ("scale", "F32", "16777216"): 82.779,
    ("plain",): 2.932,
    ("host",): 14.872,
}


def by_name(report):
    return {(metric.name, *metric.axes.values()): metric for metric in report.metrics}


@pytest.mark.parametrize("text", [JSON, MARKDOWN, MARKDOWN + JSON], ids=["json", "markdown", "both"])
def test_the_cold_gpu_time_is_read_and_an_exception_is_no_skip(text):
    report = nvbench.read(text)
    rows = by_name(report)

    assert (report.backend, report.device) == ("cuda", "NVIDIA H200")
    times_us = {name: 1e6 * row.samples[0] for name, row in rows.items() if row.samples}
    assert times_us == pytest.approx(TIMES_US, abs=0.0005)
    assert {name: (row.skipped, row.problem) for name, row in rows.items() if row.problem} == {
        ("scale", "F64", "16777216"): (True, "was skipped: too large for F64"),
        ("broken",): (False, "ended in an error: Unexpected error: RuntimeError: no such tile"),
    }


@pytest.mark.parametrize("text", [CSV, CSV.replace(",", ";").replace(".", ",")], ids=["commas", "semicolons"])
def test_csv_gives_the_same_names(text):
    rows = by_name(nvbench.read(text))

    assert rows.keys() == {*TIMES_US, ("scale", "F64", "16777216")}
    assert rows["plain",].samples == (2.980888745072387e-06,)
    assert rows["host",].samples == (1.5763957835166638e-05,)


def test_two_cards_are_never_mixed():
    both = CSV + CSV.replace(",0,NVIDIA H200", ",1,NVIDIA A100").replace("host", "other")

    assert [report.device for report in nvbench.read_runs(both)] == ["NVIDIA H200", "NVIDIA A100"]
    with pytest.raises(Unreadable, match="--devices 0"):
        nvbench.read(both)


@pytest.mark.parametrize(
    "text",
    [
        JSON[:9000],
        CSV[:420],
        MARKDOWN[: MARKDOWN.index("Run:  [6/7]") + 30],
        MARKDOWN[: MARKDOWN.index("88.50%")],
    ],
    ids=["json", "csv", "log", "table"],
)
def test_output_that_is_cut_short_is_unreadable(text):
    with pytest.raises(Unreadable):
        nvbench.read(text)
