"""What a paste shows besides its results: a second run, a crash, a filter."""

import json
import re

import pytest

from gate.engine.errors import UsageError
from tests.support.external import cargo_log
from tests.support.importer import output, stack_of
from tests.support.records import run_of

GPU = {"card": "RTX 3060", "backend": "vulkan"}
XEON = {"card": "Intel Xeon CPU", "backend": "cpu"}
PASSING_XML = '<testsuite><testcase name="adds"/></testsuite>\n'
ALL_OPS = "\n".join(
    [
        "Testing 1 devices\nBackend 1/1: Vulkan0\n  Device description: NVIDIA GeForce RTX 3060",
        *(f"  OP{number}(type=f32): OK" for number in range(30)),
        "  30/30 tests passed\n1/1 backends passed\nOK\n",
    ]
)
OPS_CSV = '"backend_name","op_name","op_params","test_mode","supported","error_message"\n' + "".join(
    f'"Vulkan0","OP{number}","type=f32","test","1",""\n' for number in range(30)
)


def line(name, value, **more):
    return json.dumps({"name": name, "value": value, "unit": "s"} | more) + "\n"


def values(runs):
    return [[benchmark.value for benchmark in run.benchmarks] for run in runs]


def slower(text):
    """The same output, with a 1 in front of each decimal number's digits."""
    return re.sub(r"(?<![\w.:-])(\d+\.\d+)(?![\d.]| ?[KMG]i?B| [MB]\b)", r"1\1", text)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"llama-bench.nogpu.{form}", XEON) for form in ("md", "csv", "json", "jsonl", "sql")),
        *((f"test-backend-ops.perf.cpu.{form}", XEON) for form in ("txt", "sql")),
        ("google-benchmark.json", GPU),
        ("pytest-benchmark.json", GPU),
    ],
)
def test_two_pasted_runs_keep_their_own_values(read, name, options):
    first, second = output(name), slower(output(name))
    apart = values(read(first, **options) + read(second, **options))

    assert apart[0] != apart[1]
    assert values(read(f"{first}\n{second}", **options)) == apart


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (line("a", 1) + "And with the patch:\n" + line("a", 3), [[1], [3]]),
        (line("a", 1) + line("b", 5) + line("a", 3) + line("b", 7), [[1, 5], [3, 7]]),
        (line("a", 1) + line("a", 3) + "progress\n" + line("b", 5), [[2, 5]]),
    ],
)
def test_only_consecutive_json_lines_are_samples_of_one_benchmark(read, text, expected):
    assert values(read(text, **GPU)) == expected


def test_each_pasted_run_keeps_its_own_card_and_driver(read):
    text = line("a", 1, device="Tesla T4", driver="535.10") + line("a", 3, device="RTX 3060", driver="580.20")

    stacks = map(stack_of, read(text, backend="cuda"))

    assert [(stack.card, stack.driver_version) for stack in stacks] == [
        ("T4", "535.10"),
        ("RTX 3060", "580.20"),
    ]


def test_a_variable_on_a_pasted_command_line_is_part_of_that_runs_stack(read):
    table = output("lookalike-bench-cuda-old.txt")
    prompt = "$ GGML_CUDA_FORCE_MMQ=1 HF_TOKEN=abc CUDA_VISIBLE_DEVICES=1 bin/llama-bench -m model.gguf\n"

    runs = read(prompt + table + table)

    assert [stack_of(run).env for run in runs] == [{"GGML_CUDA_FORCE_MMQ": "1", "HF_TOKEN": "(hidden)"}, {}]


@pytest.mark.parametrize(
    ("ending", "complete"),
    [
        ("Segmentation fault (core dumped)", False),
        ("zsh: abort      ./run", False),
        ("/src/ggml-cuda.cu:88: CUDA error", False),
        ("terminate called after throwing an instance of 'vk::DeviceLostError'", False),
        ("##[error]The operation was canceled.", False),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", False),
        ("Segmentation faults are gone with this patch.", True),
    ],
)
@pytest.mark.parametrize(
    ("text", "options"),
    [
        (OPS_CSV, GPU),
        (cargo_log("adds"), GPU),
        (PASSING_XML, GPU),
        (line("a", 1), GPU),
        (output("llama-bench.nogpu.jsonl"), {}),
        (output("lookalike-bench-cuda-old.txt"), {}),
    ],
    ids=["ops", "cargo", "junit", "jsonl", "llama-bench jsonl", "llama-bench"],
)
def test_a_log_that_ends_in_a_crash_is_incomplete(read, text, options, ending, complete):
    (run,) = read(f"{text}\n{ending}\n", **options)

    assert run.complete == complete


@pytest.mark.parametrize("rows", [OPS_CSV, output("lookalike-bench-no-card.txt")], ids=["ops", "llama-bench"])
def test_a_crash_counts_where_standard_error_comes_first(read, rows):
    device = "ggml_vulkan: Found 1 Vulkan devices:\nggml_vulkan: 0 = Apple M1 Max (MoltenVK) | uma: 1\n"
    crash = "ggml-vulkan.cpp:90: GGML_ASSERT(n > 0) failed\n"

    assert not read(device + crash + rows, card="M1 Max")[0].complete
    assert read(crash + device + rows, card="M1 Max")[0].complete


def test_a_crash_that_a_passing_test_prints_is_its_own_output(read):
    assert read(cargo_log("survives", printed="Segmentation fault"), **GPU)[0].complete


@pytest.mark.parametrize(
    ("text", "partial"),
    [
        (ALL_OPS, False),
        (f"$ test-backend-ops test -b Vulkan0\n{ALL_OPS}", False),
        (f"$ ./bin/test-backend-ops test -p f32\n{ALL_OPS}", True),
        (re.sub(r"OP(\d+)\(type=f32", r"ADD(n=\1", ALL_OPS), True),
        (f"$ cargo test --release\n{cargo_log('adds')}", False),
        (f"$ cargo test --release --lib\n{cargo_log('adds')}", True),
        (cargo_log("adds").replace("0 filtered", "7 filtered"), True),
        (PASSING_XML, False),
        (f"== 1 passed, 3 deselected in 0.02s ==\n{PASSING_XML}", True),
        (f"$ ctest -R adds --output-junit r.xml\n{PASSING_XML}", True),
    ],
    ids=range(10),
)
def test_a_log_of_part_of_a_suite_is_partial(read, text, partial):
    assert read(text, **GPU)[0].is_partial == partial


def test_a_suite_that_stopped_early_or_mostly_skipped_is_no_pass(read):
    stopped = f"!!! _pytest.outcomes.Exit: no card !!!\n{PASSING_XML}"
    skipped = cargo_log("adds", "half ... ignored", "cache ... ignored")

    assert [read(text, **GPU)[0].exit_code for text in (PASSING_XML, stopped, skipped)] == [0, 3, 3]


def test_what_ctest_could_not_run_is_no_skip(read):
    unstarted = (
        '<testcase name="mm" status="notrun"><skipped message="Unable to find executable"/></testcase>'
    )
    report = PASSING_XML.replace("</testsuite>", f"{unstarted}</testsuite>")

    with pytest.raises(UsageError, match=r"\bmm\b"):
        read(report, **GPU)
    (run,) = read(report.replace('"adds"/>', '"adds"><failure/></testcase>'), **GPU)
    assert [result.outcome for result in run.results] == ["fail", "error"]


@pytest.mark.slow
def test_an_import_leaves_a_prs_commit_off_main(project):
    project.write("pr.json", run_of({"add": "pass"}, commit=2, event="pr", pr=7).model_dump_json())
    project.write("log", cargo_log("adds"))

    project.gate("import", "pr.json")
    imported = project.gate("import", "log", "--card", "T4", "--backend", "cuda", "--commit", "2222222")

    assert (imported.code, project.gate("supported", "--output", "-").code) == (0, 3)


def test_an_import_records_that_its_commit_is_not_on_main(read, project):
    on_main = project.commit()
    project.git("checkout", "--quiet", "-b", "faster")
    on_a_branch = project.commit()

    runs = [read(PASSING_XML, project.root, commit=commit, **GPU)[0] for commit in (on_main, on_a_branch)]

    assert [run.event for run in runs] == ["local", "branch"]
