import json

import pytest

from gate.runners.parsers.json_benchmarks import read_regex
from gate.runners.parsers.metrics import Unreadable, to_base_unit
from gate.runners.parsers.registry import BENCHMARK_FORMATS
from tests.support.importer import output

llama, google, jsonl = (BENCHMARK_FORMATS[name].read for name in ("llama-bench", "google-benchmark", "jsonl"))
MODEL = {"model": "llama ?B Q4_K - Medium", "threads": "1"}


def identities(parsed):
    return [(metric.name, metric.axes) for metric in parsed.metrics]


@pytest.mark.parametrize(
    ("form", "first"),
    [("md", 2181.25), ("csv", 2529.469953), ("sql", 2738.835445), ("json", 3131.1), ("jsonl", 2649.86)],
)
def test_llama_bench_has_one_identity_in_all_five_formats(form, first):
    parsed = llama(output(f"llama-bench.nogpu.{form}"))

    assert identities(parsed) == [("pp64", MODEL), ("tg16", MODEL)]
    assert (parsed.metrics[0].samples[0], parsed.metrics[0].better) == (first, "higher")
    assert len(parsed.metrics[0].samples) == (5 if "json" in form else 1)
    assert parsed.commit == "3c585b3"


def test_every_option_has_one_name_in_markdown_and_json():
    table, lines = output("llama-bench.every-option.md"), output("llama-bench.every-option.stderr.jsonl")

    assert identities(llama(table)) == identities(llama(lines))
    assert [(name, len(axes)) for name, axes in identities(llama(table))] == [
        ("pp8+tg4", 24),
        ("pp8+tg4", 25),
    ]
    assert llama(table + lines).metrics == llama(lines).metrics


def test_a_vulkan_build_without_a_device_ran_on_the_cpu():
    table, errors = output("llama-bench.nogpu.md"), output("llama-bench.nogpu.stderr.txt")

    assert llama(output("llama-bench.nogpu.json")).backend == "cpu"
    assert llama(errors + table).backend == llama(table + errors).backend == "cpu"
    assert llama(output("llama-bench.lavapipe.json")).backend == "vulkan"


def test_log_lines_inside_the_json_list_are_passed_over():
    assert [metric.name for metric in llama(output("llama-bench.progress.txt")).metrics] == ["pp8", "tg2"]


def test_an_unknown_column_is_part_of_the_identity():
    parsed = llama(output("lookalike-bench-cuda-old.txt").replace("nkvo", "novel"))

    assert [axes["novel"] for _, axes in identities(parsed)] == ["0", "0", "1"]


def test_models_of_one_type_are_told_apart():
    row = json.loads(output("llama-bench.nogpu.jsonl").splitlines()[0])
    rows = [row, row | {"model_size": 3 << 30, "model_filename": "b"}, row | {"model_filename": "c"}]

    rows = identities(llama("\n".join(map(json.dumps, rows))))

    assert [(axes["size"], axes.get("file")) for _, axes in rows] == [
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
def test_llama_bench_cut_in_a_row_is_unreadable(form, snapshot):
    with pytest.raises(Unreadable) as raised:
        llama(output(f"llama-bench.nogpu.{form}")[:-45])

    assert str(raised.value) == snapshot


def test_a_json_list_that_never_closes_is_unreadable():
    with pytest.raises(Unreadable):
        llama(output("llama-bench.nogpu.json").partition("},")[0] + "}")


def test_printf_nan_spoils_one_row():
    parsed = llama(output("llama-bench.nogpu.json").replace("3131.1,", "-nan,"))

    assert [len(metric.samples) for metric in parsed.metrics] == [0, 5]
    assert "NaN" in parsed.metrics[0].problem


def test_google_benchmark_gives_repetitions_in_seconds():
    report = json.loads(output("google-benchmark.json"))
    parsed = google(f"warming up {{\n{output('google-benchmark.json')}\ndone")

    small, _, broken = parsed.metrics
    assert (small.name, small.unit, small.better) == ("BM_sum/64", "s", "lower")
    assert small.samples == pytest.approx([row["real_time"] / 1e6 for row in report["benchmarks"][:2]])
    assert broken.samples == ()
    assert "no device" in broken.problem  # the benchmark's own message
    assert parsed.build_flags == "release"


def test_google_benchmark_with_aggregates_alone_gives_the_median():
    report = json.loads(output("google-benchmark.json"))
    report["benchmarks"] = [row for row in report["benchmarks"] if row["run_type"] == "aggregate"]
    next(row for row in report["benchmarks"] if row["name"] == "BM_sum/64_median")["real_time"] = 7

    assert google(json.dumps(report)).metrics[0].samples == pytest.approx([7e-6])


def test_pytest_benchmark_gives_each_round():
    parsed = BENCHMARK_FORMATS["pytest-benchmark"].read(output("pytest-benchmark.json"))

    assert [(metric.name, len(metric.samples)) for metric in parsed.metrics] == [
        ("test_b.py::test_sum[10]", 3),
        ("test_b.py::test_sum[1000]", 3),
    ]
    assert parsed.commit == ""


@pytest.mark.parametrize("name", ["google-benchmark", "pytest-benchmark"])
def test_a_report_that_breaks_off_or_is_absent_is_unreadable(name):
    with pytest.raises(Unreadable, match=r"line \d+"):
        BENCHMARK_FORMATS[name].read(output(f"{name}.json")[:1500])
    with pytest.raises(Unreadable, match="--benchmark"):
        BENCHMARK_FORMATS[name].read("BM_sum/64   208 ns   207 ns")


def test_jsonl_joins_repeats_across_units_and_keeps_axes_apart():
    parsed = jsonl(
        "loading {model}\n"
        '{"device": "Tesla T4", "backend": "CUDA"}\n'
        '{"name": "a", "value": 2, "unit": "ms", "batch": 1}\n'
        '{"name": "a", "samples": [3000, 4000], "unit": "us", "axes": {"batch": 1.0}}\n'
        '{"name": "a", "value": [5], "unit": "s", "batch": 8}\n'
    )

    assert identities(parsed) == [("a", {"batch": "1"}), ("a", {"batch": "8"})]
    assert parsed.metrics[0].samples == pytest.approx([0.002, 0.003, 0.004])
    assert (parsed.device, parsed.backend) == ("Tesla T4", "cuda")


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
    (metric,) = jsonl(json.dumps({"name": "a", "value": 1} | fields)).metrics

    assert (metric.better, metric.problem) == (better, "")


BAD_ROWS = {
    "zero": {"value": 0},
    "negative": {"value": -1},
    "null": {"value": None},
    "boolean": {"value": True},
    "infinite": {"value": [1, float("inf")]},
    "no direction": {"unit": "ppl"},
    "unknown direction": {"direction": "sideways"},
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_spoils_no_other(name, snapshot):
    good = {"name": "good", "value": 1, "unit": "s"}

    bad, other = jsonl(f"{json.dumps(good | {'name': 'bad'} | BAD_ROWS[name])}\n{json.dumps(good)}").metrics

    assert bad.problem == snapshot
    assert (bad.samples, other.samples) == ((), (1.0,))


@pytest.mark.parametrize("line", ['{"name": "b", "val', "{'name': 'b'}", '{"value": 1}', '{"a": 1}{"a": 2}'])
def test_a_broken_json_line_is_named(line):
    with pytest.raises(Unreadable, match="line 2"):
        jsonl('{"name": "a", "value": 1, "unit": "s"}\n' + line)


def test_regex_groups():
    named = read_regex("add: 1,234 ns\nmul: 2 ms\nadd: 2 us", r"^(?P<name>\w+): (\S+) (?P<unit>\w+)$")
    (bare,) = read_regex("PPL = 6.2", r"PPL = ([\d.]+)", better="lower").metrics

    assert [metric.name for metric in named.metrics] == ["add", "mul"]
    assert named.metrics[0].samples == pytest.approx([1.234e-6, 2e-6])
    assert (bare.name, bare.samples, bare.better) == ("", (6.2,), "lower")
    with pytest.raises(Unreadable):
        read_regex("PPL: 6.2", r"PPL = ([\d.]+)")


def test_only_times_change_their_unit():
    assert [to_base_unit(unit) for unit in ("µs", "ms/token", "tok/s", "MS/s")] == [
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
    (metric,) = read_regex(text, pattern, unit="ms").metrics

    assert metric.samples == pytest.approx([seconds])
