import csv
import io
import json
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gate.engine.errors import UsageError
from gate.runners.importer import read as importer_read
from tests.support.importer import DATA, output, stack_of
from tests.support.records import run_of

GPU = {"card": "RTX 3060", "backend": "vulkan"}
LAVAPIPE, XEON = {"card": "llvmpipe"}, {"card": "Xeon"}
OPS = "test-backend-ops"
TWO_FAIL = {"pass": 2, "fail": 2}
# The options that a file needs, then its card, backend, outcomes and number of benchmarks.
READ = {
    "llama-bench.lavapipe.json": ({}, "llvmpipe (software device)", "vulkan", {}, 2),
    **{
        f"llama-bench.nogpu.{form}": ({}, "Intel Xeon CPU", "cpu", {}, 2)
        for form in ("csv", "json", "jsonl", "sql")
    },
    "llama-bench.nogpu.md": (XEON | {"backend": "cpu"}, "Xeon CPU", "cpu", {}, 2),
    "lookalike-bench-cuda-old.txt": ({}, "RTX 2080 Ti (sm_75)", "cuda", {}, 3),
    "lookalike-bench-no-card.txt": ({"card": "M1 Max"}, "Apple M1 Max", "metal", {}, 2),
    "lookalike-bench-rocm-in-a-comment.txt": ({}, "AMD Radeon Graphics (gfx1151)", "rocm", {}, 2),
    "lookalike-cargo-cut-short.txt": (GPU, "RTX 3060 (sm_86)", "vulkan", {"pass": 2, "skipped": 1}, 0),
    "lookalike-ops-old-layout.txt": (
        {},
        "RX 6700 XT (gfx1031)",
        "vulkan",
        {"fail": 2, "unsupported": 1, "pass": 1},
        0,
    ),
    f"{OPS}.perf.cpu.sql": (XEON, "Xeon CPU", "cpu", {}, 1),
    f"{OPS}.perf.cpu.txt": ({}, "Intel Xeon CPU", "cpu", {}, 1),
    f"{OPS}.support.cpu.first40.csv": (XEON, "Xeon CPU", "cpu", {"skipped": 39}, 0),
    f"{OPS}.test.killed-by-timeout.txt": (
        {},
        "llvmpipe (software device)",
        "vulkan",
        {"pass": 2, "error": 1},
        0,
    ),
    f"{OPS}.test.mesa22.3.6.txt": ({}, "llvmpipe (software device)", "vulkan", {"pass": 4}, 0),
    f"{OPS}.test.mesa26.2.3.txt": ({}, "llvmpipe (software device)", "vulkan", TWO_FAIL, 0),
    f"{OPS}.test.mesa26.2.3.csv": (LAVAPIPE, "llvmpipe (software device)", "vulkan", TWO_FAIL, 0),
    f"{OPS}.test.mesa26.2.3.sql": (LAVAPIPE, "llvmpipe (software device)", "vulkan", TWO_FAIL, 0),
    "google-benchmark.json": (GPU, "RTX 3060 (sm_86)", "vulkan", {}, 3),
    "pytest-benchmark.json": (GPU, "RTX 3060 (sm_86)", "vulkan", {}, 2),
}
INCOMPLETE = ("cut-short", "old-layout", "killed")


@pytest.mark.parametrize("name", READ)
def test_each_output_is_read_and_none_has_its_card_guessed(read, name):
    options, *expected = READ[name]

    (run,) = read(output(name), **options)

    outcomes = Counter(result.outcome for result in run.results)
    assert [stack_of(run).label, stack_of(run).backend, outcomes, len(run.benchmarks)] == expected
    assert (run.source, stack_of(run).driver) == ("reported", "unknown")
    assert run.complete != any(word in name for word in INCOMPLETE)
    assert read(output(name).replace("\n", "\r\n").encode("utf-16"), **options)[0].id == run.id
    if options:
        with pytest.raises(UsageError, match="--card"):
            read(output(name))


@pytest.mark.parametrize(
    ("name", "options", "digest"),
    [
        ("cargo.abort.txt", GPU, "2789349e81e2"),
        ("cargo.plain.txt", GPU, "901804537c03"),
        ("cargo.quiet.txt", GPU, "6b98265c7413"),
        ("google-benchmark.json", GPU, "5b2e5b06bb1d"),
        ("junit.ctest.xml", GPU, "f23e5e1fd200"),
        ("junit.pytest.xml", GPU, "3e1cf6fd6cef"),
        ("llama-bench.nogpu.md", XEON | {"backend": "cpu"}, "ea52ef57853e"),
        ("pytest-benchmark.json", GPU, "6eecbdbfffc8"),
        (f"{OPS}.test.killed-by-timeout.txt", LAVAPIPE, "9e8de997fb82"),
        (f"{OPS}.test.mesa26.2.3.csv", LAVAPIPE, "b4e5e1418ab8"),
    ],
)
def test_a_file_keeps_its_run_id_across_versions(read, name, options, digest):
    """If an id changes, a user who imports the file again after an upgrade gets its run twice."""
    (run,) = read(output(name), **options)

    assert run.id.startswith(f"reported-{digest}")


@pytest.mark.parametrize(
    "name",
    [
        f"{OPS}.no-device.txt",
        f"{OPS}.perf.cpu.csv",
        f"{OPS}.test.mesa22.3.6.stderr.txt",
        f"{OPS}.test.mesa26.2.3.stderr.txt",
        "llama-bench.lavapipe.stderr.txt",
        "llama-bench.nogpu.stderr.txt",
    ],
)
def test_output_without_results_is_refused(refusal, name, snapshot):
    assert refusal(output(name), **GPU) == snapshot


@pytest.mark.parametrize("path", sorted(DATA.glob("outputs/[cj][au]*")), ids=lambda path: path.name)
def test_cargo_and_junit_keep_their_failures(read, path):
    (run,) = read(path.read_bytes(), **GPU)

    assert run.failed != ("show-output" in path.name)
    assert run.suite.lower() == path.name.partition(".")[0]


def test_a_log_from_github_actions_reads_like_a_plain_one(read):
    log = output("cargo.plain.txt")
    stamped = "".join(f"2026-11-11T09:30:00.1234567Z {line}\n" for line in log.splitlines())

    assert read(stamped, **GPU) == read(log, **GPU)


def test_perf_mode_gives_the_time_of_one_run(read):
    (benchmark,) = read(output(f"{OPS}.perf.cpu.txt"))[0].benchmarks

    assert (benchmark.value, benchmark.unit, benchmark.better) == (0.04339419, "s", "lower")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "last_word"),
    [
        (f"{OPS}.test.mesa26.2.3.txt", LAVAPIPE, "backends passed"),
        (f"{OPS}.test.mesa22.3.6.txt", LAVAPIPE, "backends passed"),
        ("junit.ctest.xml", GPU, "</testsuite"),
    ],
)
def test_a_log_cut_anywhere_is_never_a_pass(read, name, options, last_word):
    text, stored = output(name), []
    for end in range(0, text.rindex(last_word), 17):
        with suppress(UsageError):
            stored += read(text[:end], **options)

    assert stored
    assert not any(run.complete for run in stored)


@pytest.mark.parametrize(
    ("name", "options", "actual"),
    [
        (f"{OPS}.test.mesa22.3.6.txt", {"card": "RTX 4090"}, "llvmpipe (software device)"),
        (f"{OPS}.test.mesa22.3.6.txt", {"backend": "cuda"}, "vulkan"),
        ("llama-bench.nogpu.json", {"card": "RTX 4090"}, "Intel Xeon CPU"),
        ("llama-bench.nogpu.json", {"backend": "vulkan"}, "cpu"),
        ("lookalike-bench-cuda-old.txt", {"card": "RTX 2080"}, "RTX 2080 Ti"),
        ("lookalike-bench-rocm-in-a-comment.txt", {"card": "RTX 2080"}, "AMD Radeon Graphics"),
        (f"{OPS}.perf.cpu.sql", {"card": "RTX 2080"}, "cpu"),
    ],
)
def test_an_option_that_the_output_contradicts_is_refused(refusal, name, options, actual):
    cause = refusal(output(name), **options)

    assert actual in cause
    assert all(value in cause for value in options.values())


def test_the_user_settles_a_name_that_several_chips_report(read):
    (run,) = read(output("lookalike-bench-rocm-in-a-comment.txt"), card="Radeon 8060S")
    nameless = output("lookalike-ops-old-layout.txt").replace("RX 6700 XT (RADV NAVI22)", "Graphics")

    assert (stack_of(run).card, stack_of(run).reported_name) == ("Radeon 8060S", "AMD Radeon Graphics")
    assert [(benchmark.name, benchmark.value, benchmark.note) for benchmark in run.benchmarks] == [
        ("pp512[fa=1,model=llama 8B Q8_0,n_ubatch=2048]", 901.55, "one repetition"),
        ("pp512[depth=32768,fa=1,model=llama 8B Q8_0,n_ubatch=2048]", 240.18, "one repetition"),
    ]
    with pytest.raises(UsageError, match=r"AMD Radeon Graphics.*--card"):
        read(nameless)


def test_standard_error_names_the_device_before_or_after_the_rows(read):
    rows, errors = (output(f"{OPS}.test.mesa26.2.3.{form}") for form in ("csv", "stderr.txt"))

    assert read(rows + errors) == read(errors + rows)
    assert stack_of(read(rows + errors)[0]).compiler == "LLVM 23.1.1, 256 bits"


def test_a_comment_with_several_machines_and_programs_keeps_each_apart(read):
    names = (f"{OPS}.test.mesa22.3.6.txt", "lookalike-ops-old-layout.txt", "lookalike-bench-cuda-old.txt")
    comment = "\nAnd:\n".join(map(output, (*names, "lookalike-bench-rocm-in-a-comment.txt")))

    runs = read("\n".join(f"> {line}" for line in comment.splitlines()))

    assert [(stack_of(run).card, len(run.benchmarks)) for run in runs] == [
        ("llvmpipe", 0),
        ("RX 6700 XT", 0),
        ("RTX 2080 Ti", 3),
        ("AMD Radeon Graphics (gfx1151)", 2),
    ]
    assert [stack_of(run).card for run in runs if run.failed] == ["RX 6700 XT"]


def test_a_second_table_does_not_inherit_the_card_of_the_first(read):
    table = output("lookalike-bench-cuda-old.txt")

    with pytest.raises(UsageError, match="--card"):
        read(table + "\nOn my other machine:\n" + table.partition("\n")[2])


@pytest.mark.parametrize("dialect", [{}, {"delimiter": ";"}, {"quoting": csv.QUOTE_ALL}])
@pytest.mark.parametrize(
    ("name", "options"), [(f"{OPS}.test.mesa26.2.3.csv", LAVAPIPE), ("llama-bench.nogpu.csv", {})]
)
def test_a_programs_csv_survives_a_spreadsheet(read, name, options, dialect):
    saved = io.StringIO()
    csv.writer(saved, **dialect).writerows(csv.reader(io.StringIO(output(name))))

    assert read(saved.getvalue(), **options) == read(output(name), **options)


def test_one_suite_can_cover_several_backends(read):
    cases = (
        '<testcase name="cuda::add"/><testcase name="vulkan::add"><failure/></testcase><testcase name="io"/>'
    )

    runs = read(f"<testsuite>{cases}</testsuite>", card="T4", backend="cuda,vulkan")

    assert {stack_of(run).backend: [row.outcome for row in run.results] for run in runs} == {
        "cuda": ["pass", "pass"],
        "vulkan": ["fail", "pass"],
    }


def test_a_repeated_name_cannot_hide_a_failure_and_homes_are_left_out(read):
    failure = '<failure message="at /home/ada/k.cu"/>'

    (run,) = read(
        f'<testsuite><testcase name="a">{failure}</testcase><testcase name="a"/></testsuite>', **GPU
    )

    assert [(row.test, row.reason) for row in run.results] == [("a", "at ~/k.cu"), ("a[repeat:2]", None)]


def test_a_run_file_is_kept_as_it_is(read):
    run = run_of({"add": "fail"}, base=run_of({"add": "pass"}))

    assert read(run.model_dump_json(indent=1).encode("utf-8-sig"), card="T4") == [run]


@pytest.mark.parametrize(
    "change",
    [
        {"format": 999},
        {"started_at": "2026-01-01T00:00:00"},
        {"id": "x" * 65},
        {"devices": []},
        {"results": [{"test": "a"}]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_damaged_run_file_is_refused(refusal, change, snapshot):
    assert refusal(json.dumps(run_of({"add": "pass"}).model_dump(mode="json") | change)) == snapshot


def test_a_run_file_that_breaks_off_is_refused(read):
    text = run_of({"add": "pass"}).model_dump_json(indent=1)
    for end in (100, 500, len(text) - 2):
        with pytest.raises(UsageError, match=r"line \d+"):
            read(text[:end])


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(importer_read, "MAX_BYTES", 1 << 20)

    with pytest.raises(UsageError, match="1 MiB"):
        read(" " * (1 + (1 << 20)))


@pytest.mark.slow
@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(sorted(READ)),
    st.floats(0, 1),
    st.integers(0, 40),
    st.text('{}[]",|\n\0()=-9e.', max_size=4),
)
def test_damage_is_refused_or_gives_runs_that_can_be_stored(read, name, where, length, junk):
    text = output(name)
    start = int(where * len(text))
    with suppress(UsageError):
        for run in read(text[:start] + junk + text[start + length :], **READ[name][0]):
            assert type(run).model_validate_json(run.model_dump_json()) == run
            assert "\\u0000" not in run.model_dump_json()


def test_an_excerpt_keeps_its_own_card_after_another_machines_benchmarks(read):
    runs = read(output("lookalike-bench-cuda-old.txt") + output("lookalike-ops-old-layout.txt"))

    assert {stack_of(run).card: len(run.results) for run in runs} == {"RX 6700 XT": 4, "RTX 2080 Ti": 0}


def test_metals_label_for_a_device_is_not_a_card(read):
    line, table = "ggml_metal_device_init: GPU name:   {}\n", output("lookalike-bench-no-card.txt")

    for spelling in ("Apple M3 Max", "MTL0 (Apple M3 Max)"):
        (run,) = read(line.format(spelling) + table)
        assert stack_of(run).reported_name == "Apple M3 Max"
    with pytest.raises(UsageError, match="--card"):
        read(line.format("MTL0") + table)


def test_a_failure_that_has_no_row_is_kept(read):
    header = '"backend_name","op_name","op_params","test_mode","supported","error_message"'
    text = f'{header}\n"MTL0","ADD","type=f32","test","1",""\n  FAIL fa_vec slice: dk=64 dv=64 Q=1\n'

    (run,) = read(text, card="M3 Max")

    assert [row.outcome for row in run.results] == ["pass", "fail"]


def test_a_selection_that_the_card_does_not_support_is_no_failure(read):
    text = """Testing 2 devices
        Backend 1/2: CUDA0
          Device description: Tesla T4
          ADD(type=f32): not supported [CUDA0]
          0/0 tests passed
          no test case ran: the selected test cases are not supported
          Backend CUDA0: FAIL
        1/2 backends passed
        FAIL
    """

    (run,) = read(text)

    assert [row.outcome for row in run.results] == ["unsupported", "error"]
