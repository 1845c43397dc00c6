"""The disk is a small tmpfs that bubblewrap mounts for one command, and a test command fills it."""

import os
import subprocess
import sys

import pytest

from gate.engine.files import write_whole
from gate.engine.records import Run
from tests.support import toolchains

pytestmark = pytest.mark.slow

SETTINGS = '[[test]]\nname = "unit"\ncommand = "sh unit.sh"\nformat = "junit"\n'
PASSES = "echo '<testsuite><testcase name=\"a\"/></testsuite>'\n"
FAILS = 'echo \'<testsuite><testcase name="a"><failure message="WRONG"/></testcase></testsuite>\'\n'
FILL = "cat /dev/zero > /mnt/fill 2>/dev/null || true\n"
SUITE = f"""
import os
import gate

os.system({FILL!r})

@gate.kernel(op="silu", backend="cpu")
def wrong(case, x, out):
    out[:] = 1
"""


def on_a_small_disk(project, arguments):
    """The ended process, and the name and content of each file that gate left for the user."""
    mounts = ["--dev-bind", "/", "/", "--size", "4000000", "--tmpfs", "/mnt"]
    script = f"""
        cp -r . /mnt/project; cd /mnt/project; mkdir /mnt/out; echo earlier > /mnt/out/run.json
        "$0" -P -m gate {arguments} --json /mnt/out/run.json; code=$?
        find /mnt/out .gate/cases -type f -exec tail -vn1 {{}} + > "$1" 2>/dev/null; exit $code
    """
    left = project.root.with_name("left")
    command = [toolchains.program("bwrap"), *mounts, "sh", "-c", script, sys.executable, left]
    done = subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done, left.read_text().split()


EMPTIED = ["==>", "/mnt/out/run.json", "<=="]  # neither an earlier run nor part of this one


@pytest.fixture(autouse=True)
def settings(project):
    project.write("gate.toml", SETTINGS)
    (temporary := project.root.with_name("tmp")).mkdir()
    project.env["TMPDIR"] = str(temporary)


def test_a_failure_is_printed_though_nothing_can_be_stored(project):
    project.write("unit.sh", FAILS)
    project.write("gate_suite.py", SUITE)
    project.env["TMPDIR"] = "/mnt"

    done, left = on_a_small_disk(project, "run --junit /mnt/out/junit.xml")

    assert (done.returncode, left) == (1, EMPTIED)
    assert "WRONG" in done.stdout and "FAIL cpu/silu/wrong" in done.stdout


def test_a_pass_that_cannot_be_stored_is_printed_and_is_no_answer(project):
    project.write("unit.sh", PASSES + FILL)

    done, left = on_a_small_disk(project, "run")

    assert (done.returncode, left) == (3, EMPTIED)
    assert "1 pass" in done.stdout
    (kept,) = project.root.with_name("tmp").glob("gate-run-*/*.json")
    assert Run.model_validate_json(kept.read_text()).exit_code == 0


def test_a_comparison_goes_to_standard_error_if_the_output_is_on_the_full_disk(project):
    for script in (PASSES, FAILS + FILL):
        project.write("unit.sh", script)
        project.commit()

    done, _ = on_a_small_disk(project, "compare HEAD~1 HEAD --no-bench > /dev/full")

    assert done.returncode == 1 and "WRONG" in done.stderr


def test_a_disk_that_takes_the_errors_too_gives_no_answer(project):
    project.write("unit.sh", PASSES + FILL)

    assert on_a_small_disk(project, "run > /dev/full 2>&1")[0].returncode == 3


@pytest.mark.parametrize(
    ("step", "outcome"), [("head -c1 /dev/zero > /dev/full", "error"), ("false", "fail")]
)
def test_a_build_that_runs_out_of_space_is_not_the_codes_fault(project, step, outcome):
    project.write("gate.toml", f'build = ["LC_ALL=C {step}"]\n{SETTINGS}')

    assert project.run().outcomes == {"build": outcome}


def test_a_file_keeps_its_link_and_mode_and_a_pipe_is_written_into(tmp_path):
    (file := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(file)
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)

    for path in (link, pipe):
        write_whole(path, "new")

    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o600)
    assert link.is_symlink()
    assert os.read(reader, 10) == b"new"
    os.close(reader)
