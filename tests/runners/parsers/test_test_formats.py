import pytest
from hypothesis import given
from hypothesis import strategies as st

from gate.runners.parsers import backend_ops, cargo, junit
from gate.runners.parsers.registry import TEST_FORMATS
from gate.runners.system.text import decode
from tests.support.external import cargo_log, sample

FAILING_SAMPLES = [
    ("cargo", "cargo.plain.txt"),
    ("junit", "junit.pytest.xml"),
    *(("test-backend-ops", f"test-backend-ops.test.mesa26.2.3.{form}") for form in ("txt", "csv", "sql")),
]


def verdicts(log):
    return {row.name: row.outcome for row in log.rows}


@pytest.mark.parametrize("name", ["cargo.plain.txt", "cargo.nocapture.txt"])
def test_cargo_names_each_test_by_its_binary(name):
    log = cargo.read(sample(name))

    assert verdicts(log) == {
        "sample::tests::adds": "pass",
        "sample::tests::needs_model": "skipped",
        "sample::tests::no_newline": "pass",
        "sample::tests::rejects": "pass",
        "kernels::adds": "pass",
        "kernels::never_panics": "fail",
        "kernels::rounds": "fail",
        "kernels::zeros": "pass",
        "sample::doc::src/lib.rs - one": "pass",
    }
    assert len(log.rows) == 10  # two doc tests share that name
    assert log.complete and not log.stopped_early
    assert "rounding differs" in next(row.reason for row in log.rows if row.name == "kernels::rounds")


def test_quiet_cargo_counts_passes_and_names_failures():
    log = cargo.read(sample("cargo.quiet.txt"))

    assert log.complete
    assert sum(row.count for row in log.rows if row.outcome == "pass") == 7
    assert [row.name for row in log.rows if row.outcome == "fail"] == ["never_panics", "rounds"]


def test_what_a_cargo_test_prints_is_not_taken_for_rows():
    nested = "running 1 test\ntest inner ... FAILED\n     Running a.rs (deps/a-0123456789abcdef)"
    log = cargo.read(sample("cargo.show-output.txt").replace("working", nested))

    assert log == cargo.read(sample("cargo.show-output.txt"))
    assert log.complete and not log.failed


def test_a_cargo_log_cut_after_an_ok_summary_is_incomplete():
    text = sample("lookalike-cargo-cut-short.txt")

    assert "12" in cargo.read(text).gap
    for end in range(text.index("Running tests/kernels") + len("Running"), len(text)):
        assert not cargo.read(text[:end]).complete, text[:end]


def test_a_test_binary_killed_by_a_signal_crashes_the_test_in_flight():
    log = cargo.read(sample("cargo.abort.txt"))

    assert (log.rows[-1].name, log.rows[-1].outcome) == ("kernels::zeros", "crash")
    assert "SIGABRT" in log.rows[-1].reason
    assert verdicts(log)["kernels::rounds"] == "fail"
    assert not log.complete


def test_a_binary_that_dies_after_its_ok_summary_is_a_crash():
    death = "  process didn't exit successfully: `t` (signal: 11, SIGSEGV: invalid memory reference)"

    assert verdicts(cargo.read(cargo_log("adds") + death)) == {"adds": "pass", "test_binary": "crash"}


def test_a_cargo_summary_and_its_rows_each_keep_a_failure_that_the_other_lacks():
    assert cargo.read(cargo_log("adds ... FAILED").replace("adds ... FAILED", "adds ... ok")).failed
    assert cargo.read(cargo_log("adds").replace("adds ... ok", "adds ... FAILED")).failed


def test_a_passing_test_may_print_the_word_failed():
    log = cargo.read(cargo_log("adds").replace("adds ... ok", "adds ... FAILED\nok"))

    assert verdicts(log) == {"adds": "pass"}


def test_a_compile_error_is_a_failure_with_the_compilers_words():
    log = cargo.read("error[E0308]: mismatched types\n --> src/lib.rs:5:13\nerror: could not compile `a`\n")

    assert verdicts(log) == {"compile": "fail"}
    assert "src/lib.rs:5:13" in log.rows[0].reason


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("junit.pytest.xml", ["pass", "fail", "fail", "skipped", "skipped"]),
        ("junit.ctest.xml", ["pass", "fail", "skipped", "skipped"]),
        ("lookalike-junit-gtest.xml", ["pass", "fail", "skipped", "skipped"]),
        ("lookalike-junit-nextest.xml", ["pass", "fail", "flaky"]),
    ],
)
def test_junit_dialects(name, expected):
    log = junit.read(sample(name))

    assert [row.outcome for row in log.rows] == expected
    assert "rounding differs" in log.rows[1].reason
    assert log.complete


def test_junit_reports_may_nest_and_stand_among_other_output():
    report = '<testsuite name="a"><testsuite name="b"><testcase name="{}"/></testsuite></testsuite>'
    log = junit.read(f"1 < 2 & é\n{report.format('x')}\n<?xml version='1.0'?>{report.format('y')} done")

    assert [row.name for row in log.rows] == ["a::b::x", "a::b::y"]
    assert log.complete


def test_an_entity_bomb_is_refused(snapshot):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    bomb = f'<!DOCTYPE t [<!ENTITY e0 "x">{entities}]><testsuite><testcase name="&e12;"/></testsuite>'

    assert junit.read(bomb).gap == snapshot
    assert not junit.read("<testsuite/>" + bomb).complete
    assert junit.read("<testsuite>" * 1000).gap == snapshot


@pytest.mark.parametrize(
    "inside",
    [
        '<testsuite failures="1"><testcase name="a"/></testsuite>',
        '<testsuite><error message="set-up failed"/><testcase name="a"/></testsuite>',
        '<testcase name="a"><skipped/><failure>&#27;[31mred\x1b[0m</failure></testcase>',
        '<testcase name="a < b"><failure/></testcase>',
        '<testcase name="a & b"/><testcase name="c"><failure/></testcase>',
        '<testcase name="a"><failure message="cut">in the mid',
    ],
)
def test_no_junit_failure_is_dropped(inside):
    assert junit.read(f"<testsuites>{inside}</testsuites>").failed


def test_junit_cut_anywhere_is_incomplete():
    text = sample("junit.ctest.xml").rstrip()

    assert not any(junit.read(text[:end]).complete for end in range(len(text)))


@pytest.mark.parametrize("form", ["txt", "csv", "sql"])
def test_backend_ops_keeps_failing_rows_with_error_text_in_front(form):
    text = sample("test-backend-ops.test.mesa26.2.3.stderr.txt") + sample(
        f"test-backend-ops.test.mesa26.2.3.{form}"
    )
    log = backend_ops.read(text)

    assert [row.outcome for row in log.rows] == ["pass", "pass", "fail", "fail"]
    assert log.rows[3].name.startswith("MUL_MAT(type_a=q4_0,type_b=f32,m=1,n=64,")
    assert log.rows[3].reason.startswith("[MUL_MAT] ERR = ")
    assert {row.device for row in log.rows} == {"Vulkan0"}
    assert log.devices == {"Vulkan0": "llvmpipe (LLVM 23.1.1, 256 bits)"}
    assert log.complete


@pytest.mark.parametrize("form", ["txt", "csv", "sql"])
def test_backend_ops_cut_inside_a_failing_row_still_fails(form):
    text = sample(f"test-backend-ops.test.mesa26.2.3.{form}")
    start = text.index("> 0.0005") + 1

    assert all(backend_ops.read(text[:end]).failed for end in range(start, len(text)))


@pytest.mark.parametrize("form", ["txt", "csv", "sql"])
def test_a_timed_op_is_not_a_pass(form):
    log = backend_ops.read(sample(f"test-backend-ops.perf.cpu.{form}"))

    assert [row.outcome for row in log.rows] == ["skipped"]


def test_backend_ops_old_layout():
    log = backend_ops.read(sample("lookalike-ops-old-layout.txt"))

    assert [row.outcome for row in log.rows] == ["fail", "fail", "unsupported", "pass"]
    assert log.devices == {"Vulkan0": "AMD Radeon RX 6700 XT (RADV NAVI22)"}


def test_backend_ops_killed_mid_line_names_the_row_in_flight():
    log = backend_ops.read(sample("test-backend-ops.test.killed-by-timeout.txt"))

    assert [row.outcome for row in log.rows] == ["pass", "pass"]
    assert log.in_flight.startswith("MUL_MAT(type_a=q3_K")
    assert not log.complete


def test_a_tally_keeps_failures_whose_rows_are_unreadable():
    log = backend_ops.read(sample("test-backend-ops.test.mesa22.3.6.txt").replace("4/4 tests", "4/6 tests"))

    assert [(row.outcome, row.count) for row in log.rows[4:]] == [("fail", 2)]


@pytest.mark.parametrize(("format", "name"), FAILING_SAMPLES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_logs_saved_on_windows_read_the_same(format, name, encoding):
    saved = sample(name).replace("\n", "\r\n").encode(encoding)

    assert TEST_FORMATS[format].read(decode(saved)).rows == TEST_FORMATS[format].read(sample(name)).rows


@pytest.mark.slow
@pytest.mark.parametrize(("format", "name"), FAILING_SAMPLES)
@given(st.data())
def test_noise_between_lines_never_hides_a_failure(format, name, data):
    lines = sample(name).split("\n")
    for noise in data.draw(st.lists(st.text(max_size=30), max_size=4)):
        lines.insert(data.draw(st.integers(0, len(lines))), noise)

    assert TEST_FORMATS[format].read("\n".join(lines)).failed
