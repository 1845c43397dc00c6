import csv
import io
import re
from collections import Counter
from datetime import UTC, datetime

import pytest

from gate.engine.errors import UsageError
from gate.runners.importer.csv_files import parse_date
from tests.support.importer import DATA, stack_of

TESTS, BENCHMARKS = ((DATA / f"field-{name}.csv").read_text() for name in ("tests", "benchmarks"))
ONE_TEST = "date,commit,card,backend,test,outcome\n2026-11-30,abc1234,RTX 3060,cuda,add,pass\n"
ONE_BENCHMARK = "card;backend;benchmark;unit;value\nRTX 3060;cuda;decode;tok/s;120\n"


def test_the_field_tests_become_runs_in_the_order_of_the_file(read):
    runs = read(TESTS)

    assert Counter(row.outcome for run in runs for row in run.results) == {
        "pass": 52,
        "fail": 17,
        "unsupported": 4,
    }
    assert {run.source for run in runs} == {"reported"}
    assert [
        (run.commit, stack_of(run).env, [row.outcome for row in run.results])
        for run in runs
        if stack_of(run).card == "RTX 2080 Ti"
    ] == [
        ("f47e370", {}, ["fail"] * 4),
        ("f47e370", {"STRATA_VK_F16_TRUNC": "1"}, ["pass"] * 4),
        ("ea4c8a8", {}, ["pass"] * 4),
    ]
    failing = {stack_of(run).architecture for run in runs if run.failed and stack_of(run).backend == "vulkan"}
    assert failing == {"sm_70", "sm_75"}
    assert (stack_of(runs[0]).driver, stack_of(runs[-1]).driver) == ("NVIDIA 615.71.09", "unknown")


def test_a_clock_is_no_part_of_a_benchmarks_name(read):
    table = "card,backend,benchmark,unit,value,clock_mhz\nRTX 3060,cuda,decode,tok/s,120,{}\n"

    ((benchmark,),) = (run.benchmarks for run in read(table.format(900)))

    assert (benchmark.name, benchmark.clock_mhz) == ("decode", (900, 900))
    with pytest.raises(UsageError, match="line 2: clock_mhz"):
        read(table.format(0))


def test_the_field_benchmarks_have_values_and_no_verdict(read):
    runs = [run for run in read(BENCHMARKS) if stack_of(run).card == "RTX 2080 Ti"]
    name = "pp4096[model=Qwen3.6-35B-A3B-UD-Q2_K_XL,mtp=0]"

    benchmarks = [benchmark for run in runs for benchmark in run.benchmarks if benchmark.name == name]

    assert [(benchmark.value, benchmark.spread) for benchmark in benchmarks] == [
        (2713.5, None),
        (2629.7, (2608.8, 2642.7)),
        (2713.2, None),
        (2498.7, (2477.6, 2510.2)),
    ]
    assert {(benchmark.verdict, benchmark.better, benchmark.unit) for benchmark in benchmarks} == {
        (None, "higher", "tok/s")
    }


def rewritten(text, cell=str, order=list, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(order([*map(cell, row)]) for row in csv.reader(io.StringIO(text)))
    return file.getvalue()


def german(cell):
    if re.fullmatch(r"\d+\.\d", cell):
        return f"{float(cell):,}".translate(str.maketrans(",.", ".,"))
    return cell.replace("2026-11-11", "11.11.2026")


SAVED = {
    "utf-8 with a mark": lambda text: rewritten(text).encode("utf-8-sig"),
    "unicode text": lambda text: rewritten(text, delimiter="\t").encode("utf-16"),
    "ansi": lambda text: text.encode("cp1252"),
    "german": lambda text: "sep=;\r\n" + rewritten(text, german, delimiter=";"),
    "american dates": lambda text: text.replace("2026-11-11", "11/11/2026 12:00 AM"),
    "serial dates": lambda text: text.replace("2026-11-11", "46337"),
    "title and empty rows": lambda text: f"Results,,\n,,\n{text},,,\n\n",
    "capitals": lambda text: (
        text.partition("\n")[0].title() + text[text.index("\n") :].replace("cuda", "CUDA")
    ),
    "quoted and reordered": lambda text: rewritten(text, order=reversed, quoting=csv.QUOTE_ALL),
    "padded": lambda text: rewritten(text, lambda cell: f" {cell} "),
    "guarded hashes": lambda text: text.replace("f47e370", '="f47e370"'),
    "decomposed accents": lambda text: text.replace("é", "e\u0301"),
    "fenced": lambda text: f"```csv\n{text}```\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("text", [TESTS, BENCHMARKS], ids=["tests", "benchmarks"])
def test_a_table_reads_the_same_however_it_was_saved(read, text, way):
    text = text.replace("about", "mesuré ±").replace("node", "nœud partagé")

    assert read(SAVED[way](text)) == read(text)


def test_sorting_rows_or_adding_some_leaves_the_other_runs_alone(read):
    header, *rows = TESTS.splitlines()

    changed = read("\n".join([header, *reversed(rows), "2026-12-01,abc1234,T4,,cuda,add,pass,,"]))

    assert {run.id for run in changed[:-1]} == {run.id for run in read(TESTS)}


def test_a_pass_after_a_failure_is_another_run(read):
    runs = read(ONE_TEST.replace("pass", "FAILED") + ONE_TEST.splitlines()[1])

    assert [[row.outcome for row in run.results] for run in runs] == [["fail"], ["pass"]]


def test_commits_that_begin_alike_stay_apart(read):
    runs = read(ONE_TEST.replace("abc1234", f"{1:040}") + ONE_TEST.replace("abc1234", f"{2:040}"))

    assert [int(run.commit) for run in runs] == [1, 2]


def test_a_whole_stack_can_be_given(read):
    (run,) = read(
        "card,reported_name,architecture,driver,backend,os_kernel,power_profile,env,test,outcome,source\n"
        'Radeon 8060S,AMD Radeon Graphics,gfx1100,7.2.0,HIP,6.19.4,tuned,"A=x y; HF_TOKEN=z",add,crash,chat\n'
    )

    assert stack_of(run).model_dump(exclude_defaults=True) == {
        "card": "Radeon 8060S",
        "kind": "gpu",
        "backend": "rocm",
        "vendor": "AMD",
        "reported_name": "AMD Radeon Graphics",
        "architecture": "gfx1100",
        "driver_family": "ROCm",
        "driver_version": "7.2.0",
        "os_kernel": "6.19.4",
        "power_profile": "tuned",
        "env": {"A": "x y", "HF_TOKEN": "(hidden)"},
    }
    assert run.results[0].note == "source: chat"


def test_options_fill_only_empty_cells(read):
    text = "card,commit,test,outcome\nT4,abc1234,add,pass\n,,add,pass\n"

    runs = read(text, card="2080 ti", backend="cuda", commit="def5678", date="2026-03-01")

    assert [(stack_of(run).card, run.commit) for run in runs] == [
        ("T4", "abc1234"),
        ("RTX 2080 Ti", "def5678"),
    ]
    assert runs[0].started_at == datetime(2026, 3, 1, tzinfo=UTC)


def test_one_date_settles_the_order_of_day_and_month_for_its_column(read):
    text = ONE_TEST.replace("2026-11-30", "01/02/2026") + "25/02/2026,abc1234,T4,cuda,add,pass\n"

    assert read(text)[0].started_at == datetime(2026, 2, 1, tzinfo=UTC)


def test_times_are_kept_in_seconds_and_a_pending_row_has_no_value(read):
    (run,) = read("benchmark,value,min,max,unit\na,1.5,1.1,2,ms\nb,pending,,,ms\n", card="T4", backend="cuda")

    assert [
        (benchmark.value, benchmark.spread, benchmark.unit, benchmark.outcome) for benchmark in run.benchmarks
    ] == [
        (0.0015, (0.0011, 0.002), "s", "pass"),
        (None, None, "s", "skipped"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2026/1/2", "2026-01-02T00:00"),
        ("01.02.2026", "2026-02-01T00:00"),
        ("30/11/26 18:40", "2026-11-30T18:40"),
        ("11/30/2026 6:40 pm", "2026-11-30T18:40"),
        ("25/12/95", "2095-12-25T00:00"),
        ("02-Jan-26", "2026-01-02T00:00"),
        ("November 30th,2026", "2026-11-30T00:00"),
        ("2026/11/30-18:40:00", "2026-11-30T18:40"),
        ("2026-11-30T18:40:00-05:00", "2026-11-30T23:40"),
        ("Mon Nov 30 2026 18:40:00 GMT+0100", "2026-11-30T17:40"),
    ],
)
def test_dates(text, expected):
    assert parse_date(text) == datetime.fromisoformat(expected).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    "text",
    [
        *("01 02 2026", "Mon 01/02/2026", "November 2026", "30 Nov", "18:40", "7", "2026-11-30 18:40 CST"),
        *("260102", "261130", "1-2 Nov 2026", "Monday Nov 2026", "13/1/3", "32/01/05", "30 2026"),
    ],
)
def test_no_part_of_a_date_is_guessed(text):
    with pytest.raises(UsageError, match=text):
        parse_date(text)


BAD_TABLES = {
    "unknown outcome": ONE_TEST.replace("pass", "psas"),
    "no outcome": ONE_TEST.replace("pass", ""),
    "no card": ONE_TEST.replace("RTX 3060", ""),
    "ambiguous date": ONE_TEST.replace("2026-11-30", "01/02/2026"),
    "impossible date": ONE_TEST.replace("2026-11-30", "2026-13-30"),
    "hash as a number": ONE_TEST.replace("abc1234", "1.23E+59"),
    "extra cell": ONE_TEST.replace("add", "add,mul"),
    "open quote": ONE_TEST.replace("add", '"add'),
    "missing column": ONE_TEST.replace("outcome", "verdict"),
    "repeated column": ONE_TEST.replace("date", "card"),
    "header only": ONE_TEST.partition("\n")[0],
    "cut short": TESTS[: TESTS.index("fail") + 4],
    "ambiguous number": ONE_BENCHMARK.replace("120", "5.877"),
    "error value": ONE_BENCHMARK.replace("120", "#DIV/0!"),
    "infinite value": ONE_BENCHMARK.replace("120", "1e999"),
    "no direction": ONE_BENCHMARK.replace("tok/s", "ppl"),
    "value above max": ONE_BENCHMARK.replace("value", "value;max").replace("120", "120;100"),
    "workbook": b"PK\x03\x04",
    "empty": "",
    "prose": "It all passed.",
}


@pytest.mark.parametrize("name", BAD_TABLES)
def test_a_bad_table_is_refused_with_its_cause(refusal, name, snapshot):
    assert refusal(BAD_TABLES[name]) == snapshot
