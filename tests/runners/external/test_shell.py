import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from gate.engine.errors import Interrupted
from gate.runners.external import shell
from gate.runners.external.shell import run_shell
from gate.runners.system.environment import WorkerContext
from tests.support.processes import eventually


@pytest.fixture
def context(tmp_path):
    return WorkerContext(tmp_path)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_command_runs_in_the_root_with_no_input(context):
    finished = run_shell("pwd -P; cat; echo oops >&2; exit 3", context, timeout_s=20)

    assert (finished.status, finished.stderr) == (3, "oops\n")
    assert Path(finished.stdout.strip()) == context.root.resolve()


def test_only_allow_listed_variables_are_passed(context, monkeypatch):
    for name in ("GITHUB_TOKEN", "EXPECT_TRUNCATION", "GGML_VK_DISABLE_F16"):
        monkeypatch.setenv(name, "1")
    command = "echo $GITHUB_TOKEN,$EXPECT_TRUNCATION,$GGML_VK_DISABLE_F16,$ARCH"

    assert run_shell(command, context, timeout_s=20, env={"ARCH": "75"}).stdout == ",,1,75\n"


@pytest.mark.slow
def test_a_timeout_ends_the_children_and_keeps_the_output(context):
    finished = run_shell("sleep 60 & echo $!; wait", context, timeout_s=0.5)

    assert finished.timed_out
    assert finished.status is None
    assert eventually(lambda: is_gone(finished.stdout))


def test_a_child_in_a_group_of_its_own_does_not_outlive_the_command(context):
    script = "import subprocess; print(subprocess.Popen(['sleep', '60'], process_group=0).pid)"
    finished = run_shell(f'{sys.executable} -S -c "{script}"', context, timeout_s=20)

    assert finished.status == 0
    assert eventually(lambda: is_gone(finished.stdout))


@pytest.mark.slow
def test_a_command_does_not_outlive_a_gate_that_is_killed(tmp_path):
    script = (
        "from pathlib import Path; from gate.runners.external.shell import *;"
        "run_shell('echo $$ > new; mv new pid; exec sleep 60', WorkerContext(Path.cwd()), timeout_s=60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as gate:
        assert eventually((tmp_path / "pid").exists)
        gate.kill()

    assert eventually(lambda: is_gone((tmp_path / "pid").read_text()))


def test_the_stop_switch_interrupts(context):
    threading.Timer(0.1, context.stop.set).start()

    with pytest.raises(Interrupted):
        run_shell("sleep 60", context, timeout_s=60)


@pytest.mark.parametrize("command", ["yes", "cat /dev/zero"])
def test_a_flood_is_stopped(context, command):
    finished = run_shell(command, context, timeout_s=60)

    assert finished.flooded
    assert not finished.timed_out
    assert finished.status is None
    assert shell.OUTPUT_LIMIT in finished.ending


@pytest.mark.parametrize("keep_going", [False, True])
@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("sh -c 'exit 2' | tee log", 2),
        ("sh -c 'exit 2' | tee log && echo built", 2),
        ("sh -c 'exit 2'\necho built", 2),
        ("sh -c 'exit 2' && true\necho built", 2),
        ("(sh -c 'exit 2' && true) | cat; echo built", 2),
        ("sh -c 'kill -SEGV $$' | cat", 139),
        ("sh -c 'seq 200000; exit 2' | head -1", 2),
        ("seq 200000 | head -1 && true", 0),
        ("yes | head -1; yes | true", 0),
        ("false | cat || true", 0),
        ("false && export GPU=1\ntrue", 0),
        ("false && echo found || echo absent", 0),
        ("[ -d build ] && rm -r build && echo removed\ntrue", 0),
        ("if false && true; then exit 1; fi; [[ a == b && c ]] || true", 0),
    ],
)
def test_no_pipe_or_later_line_hides_a_failure(context, command, status, keep_going):
    assert run_shell(command, context, timeout_s=20, keep_going=keep_going).status == status


def test_a_program_that_a_pipe_cuts_off_neither_passes_nor_fails(context):
    finished = run_shell("seq 200000 | grep -q 1", context, timeout_s=20)

    assert finished.machine_at_fault


def test_text_that_looks_like_a_chain_stays_text(context):
    command = "echo 'a && b' \"c && d\" e\\&\\&f && # it's && more\ncat <<END\ng && h\nEND\n"

    assert run_shell(command, context, timeout_s=20).stdout == "a && b c && d e&&f\ng && h\n"


@pytest.mark.parametrize(
    ("command", "left_out"),
    [
        ("false && ./second", "./second"),
        ("cd . && false && echo next && ./second || true", "./second"),
        ("false || exit 1\n./second", "./second"),
        ("set -e; false; ./second", "./second"),
        ("set -e; true; false >&2 | cat; echo done", ""),
        ("cd . && false", ""),
        ("false && echo done", ""),
        ("false || exit 1", ""),
        ("false; true", ""),
    ],
)
def test_a_step_that_a_failure_kept_from_running_is_named(context, command, left_out):
    assert run_shell(command, context, timeout_s=20, keep_going=True).left_out == left_out


def test_without_bash_only_what_cannot_hide_a_failure_runs(context, monkeypatch):
    monkeypatch.setattr(shell, "find_bash", lambda path: None)

    chain = run_shell("false && ./second", context, timeout_s=20)

    assert (chain.status, chain.left_out) == (1, "./second")
    assert run_shell("echo 'a | b' && true\n", context, timeout_s=20).status == 0
    assert run_shell("false | cat", context, timeout_s=20).machine_at_fault
