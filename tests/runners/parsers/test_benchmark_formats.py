import json

import pytest

from gate.runners.parsers.json_benchmarks import read_regex
from gate.runners.parsers.metrics import Unreadable, to_common
from gate.runners.parsers.registry import READERS
from tests.support.importer import output

llama, google, jsonl = (READERS[name] for name in ("llama-bench", "google-benchmark", "jsonl"))
MODEL = {"model": "llama ?B Q4_K - Medium", "threads": "1"}


def identities(reading):
    return [(figure.name, figure.axes) for figure in reading.figures]


@pytest.mark.parametrize(
    ("form", "first"),
    [("md", 2181.25), ("csv", 2529.469953), ("sql", 2738.835445), ("json", 3131.1), ("jsonl", 2649.86)],
)
def test_llama_bench_has_one_identity_in_all_five_formats(form, first):
    reading = llama(output(f"llama-bench.nogpu.{form}"))

    assert identities(reading) == [("pp64", MODEL), ("tg16", MODEL)]
    assert (reading.figures[0].samples[0], reading.figures[0].better) == (first, "higher")
    assert len(reading.figures[0].samples) == (5 if "json" in form else 1)
    assert reading.commit == "3c585b3"


def test_every_option_has_one_name_in_markdown_and_json():
    table, lines = output("llama-bench.every-option.md"), output("llama-bench.every-option.stderr.jsonl")

    assert identities(llama(table)) == identities(llama(lines))
    assert [(name, len(axes)) for name, axes in identities(llama(table))] == [
        ("pp8+tg4", 24),
        ("pp8+tg4", 25),
    ]
    assert llama(table + lines).figures == llama(lines).figures


def test_a_vulkan_build_without_a_device_ran_on_the_cpu():
    table, errors = output("llama-bench.nogpu.md"), output("llama-bench.nogpu.stderr.txt")

    assert llama(output("llama-bench.nogpu.json")).backend == "cpu"
    assert llama(errors + table).backend == llama(table + errors).backend == "cpu"
    assert llama(output("llama-bench.lavapipe.json")).backend == "vulkan"


def test_log_lines_inside_the_json_list_are_passed_over():
    assert [figure.name for figure in llama(output("llama-bench.progress.txt")).figures] == ["pp8", "tg2"]


def test_an_unknown_column_is_part_of_the_identity():
    reading = llama(output("lookalike-bench-cuda-old.txt").replace("nkvo", "novel"))

    assert [axes["novel"] for _, axes in identities(reading)] == ["0", "0", "1"]


def test_models_of_one_type_are_told_apart():
    row = json.loads(output("llama-bench.nogpu.jsonl").splitlines()[0])
    rows = [row, row | {"model_size": 3 << 30, "model_filename": "b"}, row | {"model_filename": "c"}]

    found = identities(llama("\n".join(map(json.dumps, rows))))

    assert [(axes["size"], axes.get("file")) for _, axes in found] == [
        ("1.10 MiB", "tiny-Q4_K_M.gguf"),
        ("3.00 GiB", None),
        ("1.10 MiB", "c"),
    ]


def test_the_device_is_the_one_that_was_chosen():
    row = json.loads(output("llama-bench.nogpu.jsonl").splitlines()[0])
    row["gpu_info"] = "llvmpipe (LLVM 15.0.6, 256 bits), Tesla T4"

    assert llama(json.dumps(row | {"devices": "Vulkan1"})).device == "Tesla T4"
    assert llama(json.dumps(row | {"split_mode": "none", "main_gpu": 1})).device == "Tesla T4"
    assert llama(json.dumps(row)).device == "llvmpipe (LLVM 15.0.6, 256 bits) + Tesla T4"


@pytest.mark.parametrize("form", ["md", "csv", "sql", "json", "jsonl"])
def test_llama_bench_cut_in_a_row_is_unreadable(form):
    with pytest.raises(Unreadable, match=r"breaks off"):
        llama(output(f"llama-bench.nogpu.{form}")[:-45])


def test_a_json_list_that_never_closes_is_unreadable():
    with pytest.raises(Unreadable, match="cut short"):
        llama(output("llama-bench.nogpu.json").partition("},")[0] + "}")


def test_printf_nan_spoils_one_row():
    reading = llama(output("llama-bench.nogpu.json").replace("3131.1,", "-nan,"))

    assert [(figure.problem, len(figure.samples)) for figure in reading.figures] == [("is NaN", 0), ("", 5)]


def test_google_benchmark_gives_repetitions_in_seconds():
    report = json.loads(output("google-benchmark.json"))
    reading = google(f"warming up {{\n{output('google-benchmark.json')}\ndone")

    small, _, broken = reading.figures
    assert (small.name, small.unit, small.better) == ("BM_sum/64", "s", "lower")
    assert small.samples == pytest.approx([row["real_time"] / 1e6 for row in report["benchmarks"][:2]])
    assert (broken.samples, broken.problem) == ((), "ended in an error: no device")
    assert reading.build_flags == "release"


def test_google_benchmark_with_aggregates_alone_gives_the_median():
    report = json.loads(output("google-benchmark.json"))
    report["benchmarks"] = [row for row in report["benchmarks"] if row["run_type"] == "aggregate"]
    next(row for row in report["benchmarks"] if row["name"] == "BM_sum/64_median")["real_time"] = 7

    assert google(json.dumps(report)).figures[0].samples == pytest.approx([7e-6])


def test_pytest_benchmark_gives_each_round():
    reading = READERS["pytest-benchmark"](output("pytest-benchmark.json"))

    assert [(one.name, len(one.samples)) for one in reading.figures] == [
        ("test_b.py::test_sum[10]", 3),
        ("test_b.py::test_sum[1000]", 3),
    ]
    assert reading.commit == ""


@pytest.mark.parametrize("name", ["google-benchmark", "pytest-benchmark"])
def test_a_report_that_breaks_off_or_is_absent_is_unreadable(name):
    with pytest.raises(Unreadable, match=r"the JSON .* at line \d+"):
        READERS[name](output(f"{name}.json")[:1500])
    with pytest.raises(Unreadable, match="--benchmark"):
        READERS[name]("BM_sum/64   208 ns   207 ns")


def test_jsonl_joins_repeats_across_units_and_keeps_axes_apart():
    reading = jsonl(
        "loading {model}\n"
        '{"device": "Tesla T4", "backend": "CUDA"}\n'
        '{"name": "a", "value": 2, "unit": "ms", "batch": 1}\n'
        '{"name": "a", "samples": [3000, 4000], "unit": "us", "axes": {"batch": 1.0}}\n'
        '{"name": "a", "value": [5], "unit": "s", "batch": 8}\n'
    )

    assert identities(reading) == [("a", {"batch": "1"}), ("a", {"batch": "8"})]
    assert reading.figures[0].samples == pytest.approx([0.002, 0.003, 0.004])
    assert (reading.device, reading.backend) == ("Tesla T4", "cuda")


@pytest.mark.parametrize(
    ("fields", "better"),
    [
        ({"unit": "tok/s"}, "higher"),
        ({"unit": "TFLOPS"}, "higher"),
        ({"unit": "MS/s"}, "higher"),
        ({"unit": "ms/token"}, "lower"),
        ({"direction": "lower_is_better"}, "lower"),
        ({"better": "Less"}, "lower"),
        ({"direction": "max", "unit": "ms"}, "higher"),
        ({"higher_is_better": True}, "higher"),
        ({"lower_is_better": False}, "higher"),
    ],
)
def test_directions(fields, better):
    (figure,) = jsonl(json.dumps({"name": "a", "value": 1} | fields)).figures

    assert (figure.better, figure.problem) == (better, "")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"value": 0}, "is zero"),
        ({"value": -1}, "is negative"),
        ({"value": None}, "has no value"),
        ({"value": True}, "not a number"),
        ({"value": [1, float("inf")]}, "is infinite"),
        ({"unit": "ppl"}, "give its direction"),
        ({"direction": "sideways"}, "'sideways'"),
    ],
)
def test_a_bad_row_spoils_no_other(fields, problem):
    good = {"name": "good", "value": 1, "unit": "s"}

    bad, other = jsonl(f"{json.dumps(good | {'name': 'bad'} | fields)}\n{json.dumps(good)}").figures

    assert problem in bad.problem
    assert (bad.samples, other.samples) == ((), (1.0,))


@pytest.mark.parametrize("line", ['{"name": "b", "val', "{'name': 'b'}", '{"value": 1}', '{"a": 1}{"a": 2}'])
def test_a_broken_json_line_is_named(line):
    with pytest.raises(Unreadable, match="line 2"):
        jsonl('{"name": "a", "value": 1, "unit": "s"}\n' + line)


def test_regex_groups():
    named = read_regex("add: 1,234 ns\nmul: 2 ms\nadd: 2 us", r"^(?P<name>\w+): (\S+) (?P<unit>\w+)$")
    (bare,) = read_regex("PPL = 6.2", r"PPL = ([\d.]+)", better="lower").figures

    assert [one.name for one in named.figures] == ["add", "mul"]
    assert named.figures[0].samples == pytest.approx([1.234e-6, 2e-6])
    assert (bare.name, bare.samples, bare.better) == ("", (6.2,), "lower")
    with pytest.raises(Unreadable, match="nothing in it matches"):
        read_regex("PPL: 6.2", r"PPL = ([\d.]+)")


def test_only_times_change_their_unit():
    assert [to_common(unit) for unit in ("µs", "ms/token", "tok/s", "MS/s")] == [
        ("s", 1e-6),
        ("s/token", 1e-3),
        ("tok/s", 1.0),
        ("MS/s", 1.0),
    ]


@pytest.mark.parametrize(
    ("text", "pattern", "seconds"),
    [
        ("time: 9.5e-03", r"time: ([0-9.]+)", 9.5e-6),
        ("took 1,100.0 ms", r"([0-9.]+) ms", 1.1),
        ("time: 1.8 s", r"time: ([0-9.]+)", 1.8),
        ("mm,128,256,3", r"mm,\d+,(\d+)", 0.256),
    ],
)
def test_a_pattern_takes_the_whole_number_and_its_printed_unit(text, pattern, seconds):
    (metric,) = read_regex(text, pattern, unit="ms").figures

    assert metric.samples == pytest.approx([seconds])
