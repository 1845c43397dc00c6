import re

import pytest

from gate.engine.records.comparison import Comparison
from tests.support.records import on, run_of, timing

RATIO = '[[ratio]]\nname = "r"\ncell = "new format"\nto = "old"\nmin = 0.75\nmax = 0.9\n'


def rates(new, old, *, note="", **fields):
    benchmarks = [
        timing(value, name, note=note) for name, value in (("new format", new), ("old", old)) if value
    ]
    return run_of({}, benchmarks=benchmarks, **fields)


@pytest.fixture
def ratios(record, project):
    project.write("gate.toml", RATIO)
    return lambda *args: [(ratio["value"], ratio["position"]) for ratio in record.json(*args)["ratios"]]


def test_each_card_shows_its_newest_ratio_on_main(record, ratios):
    record.add(
        rates(1, 1),
        rates(0.3, 0.4, commit=2),
        rates(1, None, commit=3),
        rates(1, 8, commit=4, pr=27),
        rates(1, 2, devices=on(uuid="another")),
        rates(1, 5, bundled=True),
    )

    assert ratios() == [(0.75, "inside"), (0.5, "below")]
    assert ratios("--commit", "1111") == [(1, "above"), (0.5, "below")]
    assert ratios("--commit", "3333") == [(None, None)]


def test_two_peoples_rows_in_one_table_make_no_ratio(record, project, ratios):
    rows = "benchmark,value,unit,source\nnew format,8,t/s,comment 1\nold,10,t/s,comment 2"
    project.write("rows.csv", rows)
    assert record.gate("import", "rows.csv", "--card", "M1 Max", "--backend", "metal").code == 0

    assert ratios() == [(None, None)]


DENOMINATORS = {
    "none": [],
    "another unit": [timing(1, "old").model_copy(update={"unit": "s"})],
    "two": [timing(1, "old 1"), timing(1, "old 2")],
    "too small": [timing(1e-320, "old")],
}


@pytest.mark.parametrize("name", DENOMINATORS)
def test_a_ratio_without_a_value_says_why(record, ratios, name, snapshot):
    record.add(run_of({}, benchmarks=[timing(1, "new format"), *DENOMINATORS[name]]))

    assert ratios() == [(None, None)]
    assert record.json()["ratios"][0]["reason"] == snapshot


def test_the_trend_holds_only_the_projects_own_timings_on_main(record):
    def compared(commit, benchmarks, calibration=False, **fields):
        base = run_of({}, commit=1, benchmarks=[timing(1)] * calibration)
        comparison = Comparison(base_commit=base.commit, calibration=calibration)
        return run_of({}, commit=commit, benchmarks=benchmarks, comparison=comparison, base=base, **fields)

    slower = timing(90, verdict="slower", change=-0.08)
    record.add(
        compared(1, [timing(2, verdict="same")], calibration=True),
        run_of({}, benchmarks=[timing(100)]),
        compared(2, [slower, timing(3, name="control", control=True)]),
        compared(3, [timing(4, verdict="slower")], pr=27),
        run_of({}, commit=3, dirty=True, benchmarks=[timing(5)]),
        run_of({}, commit=4, driver="620.1", benchmarks=[timing(99)]),
        compared(5, [slower], source="reported"),
    )

    measured, reported = (
        [(p["value"], p["change"], p["verdict"], p["differences"]) for p in trend["readings"]]
        for trend in record.card()["benchmarks"]
    )

    assert measured == [
        (100, None, None, []),
        (90, -0.08, "slower", []),
        (99, pytest.approx(0.1), None, ["driver NVIDIA 615.71.09 to NVIDIA 620.1"]),
    ]
    assert reported == [(90, -0.08, None, [])]


def test_a_pull_requests_baseline_is_a_value_of_main_and_its_head_is_not(record):
    def compared(base, head_value, base_value, pr):
        benchmarks = [timing(head_value, base_value=base_value, verdict="same")]
        earlier = run_of({}, commit=base)
        comparison = Comparison(base_commit=earlier.commit)
        return run_of({}, commit=pr, pr=pr, benchmarks=benchmarks, base=earlier, comparison=comparison)

    on_main = [run_of({"silu": "pass"}, commit=commit, event="main") for commit in (1, 2)]
    record.add(*on_main, compared(1, 70, 100, pr=7), compared(2, 80, 90, pr=8))

    (trend,) = record.json("--card", "2080 Ti")["cards"][0]["benchmarks"]

    assert [(point["code"]["commit"][0], point["value"]) for point in trend["readings"]] == [
        ("1", 100),
        ("2", 90),
    ]


def test_each_driver_has_a_colour_of_its_own(record):
    drivers = [f"{500 + number}.1" for number in range(12)]
    record.add(*(run_of({}, benchmarks=[timing(100)], driver=d, commit=c) for c in (1, 2) for d in drivers))

    page = record.gate("report", "--card", "2080 Ti", "--format", "html").out

    hues = dict(re.findall(r"\.(line\d+) { color: hsl\(([\d.]+)", page))
    used = re.findall(r'class="[^"]*\b(line\d+)', page)
    assert len({hues[line] for line in used}) == len(drivers)
