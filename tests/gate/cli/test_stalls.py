"""An infrastructure error is never the change's failure, and never a pass."""

import pytest

from tests.support.external import cargo_log
from tests.support.suites import SILU, suite_with

pytestmark = pytest.mark.slow

STALLS_ONCE = "if os.path.exists('stall'): os.remove('stall'); time.sleep(600)"
TEST = "cpu/silu/kernel[F32]"


def test_a_worker_that_stalls_once_is_no_answer_in_a_run_or_a_replay(project):
    suite_with(project, kernel="return")
    file = project.run("-k", "kernel").results[TEST]["failure"]["file"]
    suite_with(project, kernel=STALLS_ONCE)

    project.write("stall", "")
    ran = project.run("-k", "kernel", "--timeout", 3)
    project.write("stall", "")
    replayed = project.gate("replay", file, "--timeout", 3)

    assert (ran.code, ran.outcomes) == (3, {TEST: "error"}), ran
    assert replayed.code == 3, replayed


@pytest.mark.parametrize(
    ("death", "code"),
    [
        ("if os.path.exists('once'): os.remove('once'); os.kill(os.getpid(), 9)", 0),
        ("os.kill(os.getpid(), 9)", 3),
        ("os.abort()", 2),
    ],
    ids=["killed once", "killed each time", "its own crash"],
)
def test_an_import_that_is_killed_is_retried_and_is_not_the_suites_fault(project, death, code):
    project.write("gate_suite.py", f"{SILU}\n{death}\n")
    project.write("once", "")

    assert project.run().code == code


@pytest.mark.parametrize(("first", "code"), [("adds", 3), ("adds ... FAILED", 1)])
def test_a_command_that_stalls_once_is_no_answer_and_keeps_its_failures(project, first, code):
    project.write("first", cargo_log(first))
    project.write("second", cargo_log("adds", "rounds"))
    command = "if test -e first; then cat first; rm first; sleep 600; fi; cat second"
    project.write("gate.toml", f'[[test]]\nname="unit"\nformat="cargo"\ntimeout_s=2\ncommand="{command}"')

    ran = project.run()

    assert ran.code == code, ran
    assert (ran.outcomes["cpu/unit"], ran.outcomes["cpu/unit/rounds"]) == ("error", "pass")


def test_a_build_that_is_too_slow_is_no_answer(project):
    project.write("gate_suite.py", SILU)
    project.write("gate.toml", 'build = "sleep 600"\nbuild_timeout_s = 0.1')

    ran = project.run()

    assert (ran.code, ran.outcomes) == (3, {"build": "error"}), ran
