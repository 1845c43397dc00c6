import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from gate.engine.errors import InfrastructureError, Interrupted
from gate.runners.checkout.revision import with_repository
from gate.runners.checkout.worktrees import scratch_for
from gate.runners.config.project import Project as Origin
from gate.runners.external.shell import run_shell
from gate.runners.system import isolation, locks
from gate.runners.system.environment import WorkerContext
from tests.support.benchmarks import bench
from tests.support.project import Project
from tests.support.records import run_of

PYPROJECT = """
[project]
name = "mine"
version = "1"

[tool.setuptools]
package-dir = { mine = "python" }
packages = ["mine"]
"""
SUITE = """
import gate, numpy as np, mine

@gate.kernel(op="silu", backend="cpu", limits={"rows": gate.Limit(max=2), "cols": gate.Limit(max=9)})
def silu(case, x, out):
    out[:] = x / (1 + np.exp(np.minimum(-x, 80))) + mine.OFFSET
"""


def install(project, site, *options):
    """Into a folder that Python reads as the user's own site-packages."""
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*command, "--target", site, *options, project.root], check=True, capture_output=True)
    (site / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(site)!r})")
    return {"PYTHONPATH": str(site)}


@pytest.mark.slow
def test_base_and_head_load_their_own_code_under_an_editable_install(project, tmp_path, snapshot):
    project.write("pyproject.toml", PYPROJECT)
    project.write(".gitignore", "*.egg-info\nbuild\n")
    project.write("gate_suite.py", SUITE)
    project.write("python/__init__.py", "OFFSET, TIME = 1, 10")
    command = f"PYTHONPATH=.:{tmp_path}/a/site-packages {sys.executable} -c 'import mine; print(mine.TIME)'"
    project.write(
        "gate.toml",
        "[compare]\nkernels = false\n" + bench("t", command, "regex", pattern="(.+)", unit="ms"),
    )
    project.commit()
    project.write("python/__init__.py", "OFFSET, TIME = 0, 11")
    project.commit()
    project.write("python/__init__.py", "raise RuntimeError('the working tree was loaded')")

    editable = project.compare(env=install(project, tmp_path / "a/site-packages", "--editable"))
    copied = project.compare(env=install(project, tmp_path / "b/site-packages"))

    assert editable.changes == {"cpu/silu/silu[F32]": "fixed"}, editable
    assert editable.run["files"]["python/__init__.py"] != editable.run["base"]["files"]["python/__init__.py"]
    assert (editable.code, editable.verdicts) == (1, {"t": "slower"})
    assert editable.benchmarks["t"]["note"] == snapshot
    assert (copied.code, copied.outcomes) == (3, {"build": "error"})
    assert copied.results["build"]["reason"] == snapshot


def test_a_program_or_a_built_module_in_the_working_tree_is_refused(tmp_path, monkeypatch, snapshot):
    tree, checkout = tmp_path / "tree", tmp_path / "scratch/head/checkout"
    for name in (
        "tree/src/only_built_here.py",
        "tree/bench.sh",
        "tree/a b.sh",
        "tree/model.gguf",
        "tree/.venv/pyvenv.cfg",
        "tree/.venv/bin/tool.sh",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    checkout.mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(tree / "src"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tree}/build:{tree}/.venv/lib")
    variables = isolation.variables(checkout, tree)

    isolation.refuse_outside(
        isolation.code_named_in(f"{tree}/.venv/bin/tool.sh -m {tree}/model.gguf"), variables
    )
    for command in (f"sh {tree}/bench.sh", f"cd {tree} && make", f"sh '{tree}/a b.sh'"):
        with pytest.raises(InfrastructureError) as refusal:
            isolation.refuse_outside(isolation.code_named_in(command), variables)
        assert str(refusal.value) == snapshot
    assert variables["LD_LIBRARY_PATH"] == f"{checkout}/build:{tree}/.venv/lib"
    code = f"import sys; sys.path.append('{tree}/src'); import only_built_here"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.stderr.splitlines()[-1] == snapshot


@pytest.mark.parametrize("launcher", ["", "setsid --wait"])
def test_a_script_that_drops_the_redirection_is_caught_under_an_editable_install(tmp_path, launcher):
    (site := tmp_path / "tree/.venv/lib/python3/site-packages").mkdir(parents=True)
    (tmp_path / "tree/.venv/pyvenv.cfg").touch()
    (site / "mine.pth").write_text(f"{tmp_path}/tree/src")
    (checkout := tmp_path / "scratch/head/checkout").mkdir(parents=True)
    (checkout / "run.sh").write_text(
        f"PYTHONPATH=tests {launcher} {sys.executable} -c 'import time; time.sleep(60)'"
    )
    context = WorkerContext(checkout, variables=isolation.variables(checkout, tmp_path / "tree"))

    with pytest.raises(InfrastructureError, match="PYTHONPATH"):
        run_shell("sh run.sh", context, timeout_s=60, watch=lambda session: None)


@pytest.mark.slow
def test_a_build_may_add_to_an_asset_folder_but_not_overwrite_it(project, snapshot):
    project.write(".gitignore", "build")
    project.write("gate.toml", 'assets = "build"\nbuild = "echo 1 > build/new && echo 22 > build/old"\n')
    project.commit()
    project.write("build/old", "1")

    ran = project.compare(base="HEAD")

    assert ran.code == 3
    assert not (project.root / "build/new").exists()
    assert ran.run["base"]["results"][0]["reason"] == snapshot


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_comparison_leaves_no_worktree(project, tmp_path, number):
    (temporary := tmp_path / "tmp").mkdir()
    command = f"touch {tmp_path}/timing; sleep 100"
    project.write("gate.toml", f'[[bench]]\nname = "t"\ncommand = "{command}"\nformat = "jsonl"')
    project.commit()

    process = project.start(
        "compare", "HEAD", "HEAD", "--json", tmp_path / "run.json", env={"TMPDIR": str(temporary)}
    )
    wait_for((tmp_path / "timing").exists)
    assert len(project.git("worktree", "list").splitlines()) == 3
    process.send_signal(number)
    process.communicate()

    wait_for(lambda: not list(temporary.iterdir()))  # the folder goes last
    assert len(project.git("worktree", "list").splitlines()) == 1
    assert project.git("status", "--short") == ""
    if number == signal.SIGINT:
        assert process.returncode == 3
        assert not json.loads((tmp_path / "run.json").read_text())["complete"]


def test_a_submodule_is_checked_out_at_its_pinned_commit_without_its_remote(project, tmp_path):
    (tmp_path / "library").mkdir()
    library = Project(tmp_path / "library")
    library.write("version", "1")
    library.commit()
    project.commit()
    project.git("-c", "protocol.file.allow=always", "submodule", "add", "--quiet", str(library.root), "ggml")
    pinned = project.commit()
    shutil.rmtree(library.root)
    inner = Project(project.root / "ggml")
    inner.write("version", "2")
    inner.commit()

    with scratch_for(project.root) as scratch:
        assert (scratch.check_out(pinned, "base") / "ggml/version").read_text() == "1"

    assert [len(one.git("worktree", "list").splitlines()) for one in (project, inner)] == [1, 1]


@pytest.mark.slow
def test_a_side_gets_its_whole_commit_whatever_git_is_told_to_leave_out(project, tmp_path, monkeypatch):
    for name, value in {"COUNT": "1", "KEY_0": "protocol.file.allow", "VALUE_0": "always"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    library, inner = Project(tmp_path / "library"), Project(tmp_path / "inner")
    inner.write("version", "1")
    project.write("tests/kept", "")
    for outer, submodule in ((library, inner), (project, library)):
        submodule.commit()
        outer.write("README", "")
        outer.commit()
        outer.git("submodule", "add", "--quiet", str(submodule.root), "sub")
        outer.git("config", "--file=.gitmodules", "submodule.sub.update", "none")
    pinned = project.commit()
    project.git("submodule", "deinit", "--quiet", "--force", "sub")
    project.git("sparse-checkout", "set", "src")

    with scratch_for(project.root) as scratch:
        side = scratch.check_out(pinned, "base")

        assert (side / "sub/sub/version").read_text() == "1"
        assert (side / "tests/kept").exists()


def test_jobs_share_a_card_to_test_but_not_to_time(tmp_path):
    def can_take(keys, *, alone):
        stop = threading.Event()
        stop.set()  # so it gives up in place of waiting
        try:
            with locks.holding(keys, WorkerContext(tmp_path, stop=stop, variables=variables), alone=alone):
                return True
        except Interrupted:
            return False

    variables = {locks.FOLDER_VARIABLE: str(tmp_path / "locks")}
    context = WorkerContext(tmp_path, variables=variables)

    with locks.holding(["a"], context):
        assert can_take(["a"], alone=False)
        assert not can_take(["a"], alone=True)
    with locks.holding(["b"], context, alone=True):
        assert not can_take(["a", "b"], alone=False)
        assert can_take(["a"], alone=True)


@pytest.mark.slow
def test_a_run_waits_while_another_job_is_timing(project, snapshot):
    project.write("gate_suite.py", SUITE.replace(", mine", "").replace(" + mine.OFFSET", ""))

    with locks.holding([locks.CPU], WorkerContext(project.root, variables=project.env), alone=True):
        process = project.start("run")
        assert process.stderr.readline() == snapshot

    process.communicate()
    assert process.returncode == 0


def test_a_commit_on_the_remotes_main_is_filed_under_main_in_a_clone_with_no_such_branch(project):
    landed = project.commit()
    project.git("update-ref", "refs/remotes/origin/main", landed)
    project.git("branch", "--move", "change")
    proposed, origin = project.commit(), Origin.containing(project.root)

    runs = (run_of({"silu": "pass"}).model_copy(update={"commit": one}) for one in (landed, proposed))

    assert [with_repository(run, origin).event for run in runs] == ["main", "branch"]
