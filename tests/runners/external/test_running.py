import threading

import pytest

from tests.support import toolchains
from tests.support.external import cargo_log, outcomes, sample
from tests.support.processes import eventually

PASSING_XML = '<testsuite><testcase name="adds"/></testsuite>'


def table(name, command, keys=""):
    return f"[[test]]\nname='{name}'\nformat='cargo'\ncommand='{command}'\n{keys}\n"


@pytest.mark.slow
def test_the_example_passes_and_catches_a_rounding_bug(project):
    toolchains.program("cargo")
    project.copy_example("existing-suite")

    ran = project.run()
    assert ran.code == 0, ran
    assert sorted(ran.outcomes.values()) == ["pass", "pass", "pass", "skipped"]

    project.write(
        "src/lib.rs", (project.root / "src/lib.rs").read_text().replace("0x7fff + (bits >> 16 & 1)", "0x8000")
    )
    ran = project.run("-k", "ties")
    assert (ran.code, ran.outcomes) == (1, {"cpu/unit/rounding::ties_go_to_even": "fail"}), ran


def test_a_failed_build_step_is_one_failure_with_the_end_of_its_output(commands):
    steps = "build = ['true', 'seq 5000; echo $PWD/a.cu: undefined >&2; exit 2', 'touch later']\n"

    run = commands.run(steps + table("unit", "touch later"))

    [result] = run.results
    assert (result.test, result.outcome, run.exit_code) == ("build", "fail", 1)
    assert result.reason.endswith("5000\na.cu: undefined")
    assert not (commands.root / "later").exists()


@pytest.mark.parametrize(
    ("then", "outcome", "detail"),
    [
        ("exit 1", "fail", "status 1"),
        ("kill -SEGV $$", "crash", "SIGSEGV"),
        ("kill -KILL $$", "error", "SIGKILL"),
        ("no-such-program", "error", "no-such-program"),
        ("echo running 3 tests", "error", "3 tests"),
        ("cat /dev/zero >&2", "error", "64 MiB"),
    ],
)
def test_passing_rows_do_not_make_up_for_a_bad_ending(commands, then, outcome, detail):
    run = commands.printing(cargo_log("adds"), then=then, selection="adds")

    never_ran = {"cpu/unit/(not run)": "error"} if outcome == "crash" else {}
    assert outcomes(run) == {"cpu/unit/adds": "pass", "cpu/unit": outcome} | never_ran
    assert detail in run.results[1].reason


@pytest.mark.slow
def test_a_timeout_names_the_test_in_flight(commands):
    log = sample("test-backend-ops.test.killed-by-timeout.txt")

    run = commands.printing(log, "timeout_s=1", format="test-backend-ops", then="sleep 60")

    assert outcomes(run)["vulkan/unit"] == "timeout"
    assert outcomes(run)["vulkan/unit/(not run)"] == "error"
    assert "MUL_MAT(type_a=q3_K" in run.results[-2].reason


def test_a_crash_before_any_row_is_reported_on_the_backend_asked_for(commands):
    run = commands.printing("", format="test-backend-ops", then="kill -ABRT $$", backends=("vulkan",))

    assert outcomes(run) == {"vulkan/unit": "crash", "vulkan/unit/(not run)": "error"}


@pytest.mark.parametrize(
    ("format", "output"),
    [
        ("cargo", ""),
        ("cargo", cargo_log()),
        ("cargo", cargo_log("adds ... ignored")),
        ("junit", "<testsuites/>"),
        ("junit", "all passed"),
        ("test-backend-ops", sample("test-backend-ops.perf.cpu.txt")),
    ],
)
def test_a_command_that_tests_nothing_is_an_error(commands, format, output):
    assert outcomes(commands.printing(output, format=format))["cpu/unit"] == "error"


def test_a_repeated_name_keeps_both_outcomes(commands):
    run = commands.printing(cargo_log("adds ... FAILED") + cargo_log("adds"))

    assert outcomes(run) == {"cpu/unit/adds": "fail", "cpu/unit/adds[repeat:2]": "pass"}


def test_a_result_file_counts_only_if_this_run_wrote_it(commands, snapshot):
    keys = "result_file='report.xml'"

    assert commands.printing(PASSING_XML, keys, format="junit", then="cp output report.xml").exit_code == 0
    [stale] = commands.printing(PASSING_XML, keys, format="junit").results
    assert stale.outcome == "error"
    assert stale.reason == snapshot


def test_a_glob_reads_each_fresh_file(commands):
    (commands.root / "old.xml").write_text(PASSING_XML.replace("adds", "old"))
    write = "cp output a.xml; sed s/adds/sums/ output > b.xml; mkfifo c.xml"

    run = commands.printing(PASSING_XML, "result_file='*.xml'", format="junit", then=write)

    assert outcomes(run) == {"cpu/unit/adds": "pass", "cpu/unit/sums": "pass"}


def test_selection_and_backend_filter_the_results(commands):
    (commands.root / "output").write_text(cargo_log("adds", "rounds ... FAILED"))
    config = table("unit", "cat output") + table("gpu", "touch ran; cat output", "backends='rocm'")

    run = commands.run(config, backends=("cpu",), selection="not rounds")
    assert (outcomes(run), run.exit_code) == ({"cpu/unit/adds": "pass"}, 0)
    assert not (commands.root / "ran").exists()

    assert outcomes(commands.run(config, selection="rocm and rounds")) == {"rocm/gpu/rounds": "fail"}
    assert commands.run(config, selection="nothing").exit_code == 3


def test_results_from_before_an_interruption_are_kept(commands):
    (commands.root / "output").write_text(cargo_log("adds"))
    slow = "echo running 2 tests; echo test rounds ... FAILED; touch started; sleep 60"
    config = table("first", "cat output") + table("slow", slow) + table("last", "cat output")
    started = (commands.root / "started").exists
    threading.Thread(target=lambda: (eventually(started), commands.context.stop.set())).start()

    run = commands.run(config)

    assert outcomes(run) == {"cpu/first/adds": "pass", "cpu/slow/rounds": "fail", "cpu/slow": "error"}
    assert not run.complete


def test_paths_of_this_machine_stay_out_of_the_record(commands):
    words = f"{commands.root}/a.py " * 200 + "the cause"
    report = (
        f'<testsuite><testcase name="{commands.root}/a"><failure>{words}</failure></testcase></testsuite>'
    )

    run = commands.printing(report, format="junit")

    assert str(commands.root)[:12] not in run.model_dump_json()
    assert run.results[0].reason.endswith("the cause")


@pytest.mark.parametrize(
    ("step", "outcome"),
    [
        ("no-such-compiler", "error"),
        ("./no-such-script.sh", "fail"),
        ("kill -s KILL $$", "error"),
        ("echo error: no such command: nextest; exit 101", "error"),
        ("echo error: could not compile; exit 101", "fail"),
    ],
)
def test_a_build_is_not_blamed_for_the_machine(commands, step, outcome):
    assert outcomes(commands.run(f"build = '{step}'")) == {"build": outcome}
