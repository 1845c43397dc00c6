import pytest

from tests.support.records import on, run_of, timing

BAND = '[[ratio]]\nname = "r"\ncell = "new format"\nto = "old"\nmin = 0.75\nmax = 0.9\n'


def rates(new, old, *, note="", **fields):
    cells = [timing(value, name, note=note) for name, value in (("new format", new), ("old", old)) if value]
    return run_of({}, benchmarks=cells, **fields)


@pytest.fixture
def ratios(record, project):
    project.write("gate.toml", BAND)
    return lambda *args: [
        (one["value"], one["position"] or one["reason"]) for one in record.json(*args)["ratios"]
    ]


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
    assert ratios("--commit", "3333") == [(None, "'old' was not timed in the same run")]


def test_two_peoples_rows_in_one_table_make_no_ratio(record, project, ratios):
    rows = "benchmark,value,unit,source\nnew format,8,t/s,comment 1\nold,10,t/s,comment 2"
    project.write("rows.csv", rows)
    assert record.gate("import", "rows.csv", "--card", "M1 Max", "--backend", "metal").code == 0

    assert ratios() == [(None, "'old' was not timed in the same run")]


@pytest.mark.parametrize(
    ("old", "reason"),
    [
        ([timing(1, "old").model_copy(update={"unit": "s"})], "unlike units: tok/s over s"),
        ([timing(1, "old 1"), timing(1, "old 2")], "'old' selects 2 cells, such as old 1 and old 2"),
        ([timing(1e-320, "old")], "its two values are too far apart"),
    ],
)
def test_a_ratio_without_a_value_says_why(record, ratios, old, reason):
    record.add(run_of({}, benchmarks=[timing(1, "new format"), *old]))

    assert ratios() == [(None, reason)]


def test_a_broken_gate_toml_costs_only_the_ratios(record, project):
    project.write("gate.toml", "[[ratio]")
    record.add(rates(1, 1))

    ran = record.gate("report")

    assert (ran.code, "RTX 2080 Ti" in ran.out) == (0, True)
    assert ran.err.startswith("gate: ratios are left out, because of gate.toml:1: ")
