"""The steps of gate-runner.yml on the user's machine: its Python, its checkout and its cancellation."""

import json
import os
import signal
import subprocess
import sys
import time
import venv
import zipfile
from pathlib import Path

import pytest
import yaml

from gate.scaffold.write import RUNNER_FILE, write_starter
from tests.github.workflows import Actions, run_script
from tests.support import toolchains
from tests.support.project import Project

pytestmark = pytest.mark.slow

PASS = """echo '<testsuite><testcase name="a"/></testsuite>'"""
TEST = '[[test]]\nname = "unit"\ncommand = "sh test.sh"\nformat = "junit"\n'


def script_of(project, name):
    steps = yaml.safe_load((project.root / RUNNER_FILE).read_text())["jobs"]["kernels"]["steps"]
    return next(step["run"] for step in steps if step.get("name") == name)


def write_wheel(folder, name, code="", *, requires=()):
    """Version 1 of a package with one module. Returns its URL."""
    path, info = folder / f"{name}-1-py3-none-any.whl", f"{name}-1.dist-info"
    needs = "".join(f"Requires-Dist: {one}\n" for one in requires)
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", code)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{needs}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
        if requires:
            wheel.writestr(f"{info}/entry_points.txt", f"[console_scripts]\ngate = {name}:main\n")
    return path.as_uri()


def machines_python(folder):
    """An environment with one package, which stands for PyTorch. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "machines_torch.py").write_text("")
    return packages


def test_gate_is_the_one_at_the_url_and_sees_the_machines_packages_without_changing_them(project, tmp_path):
    write_starter(project.root, force=False)
    packages = machines_python(machine := tmp_path / "machine")
    (packages / "gpu_kernel_gate.py").write_text("def main(): print('an old gate')")
    before, lacking = sorted(packages.iterdir()), write_wheel(tmp_path, "lacking")

    def find_gate(version):
        code = f"import lacking, machines_torch\ndef main(): print('{version}')"
        (temp := tmp_path / version).mkdir()
        env = {
            "GATE_URL": write_wheel(tmp_path, "gpu_kernel_gate", code, requires=["lacking"]),
            "PATH": f"{machine}/bin:{os.defpath}",
            "GITHUB_WORKSPACE": str(project.root),
            "GITHUB_PATH": str(temp / "path"),
            "RUNNER_TEMP": str(temp),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(tmp_path),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        done = run_script(script_of(project, "Find gate"), cwd=project.root, env=env)
        assert done.returncode == 0, done
        env["PATH"] = f"{(temp / 'path').read_text().strip()}:{env['PATH']}"
        return run_script("gate; command -v python3", cwd=project.root, env=env).stdout.split()

    assert find_gate("first") == ["first", f"{machine}/bin/python3"]
    (tmp_path / Path(lacking).name).unlink()  # a second job could not install it again
    assert find_gate("second") == ["second", f"{machine}/bin/python3"]
    assert sorted(packages.iterdir()) == before


def actions_for(github, project, tmp_path, runner):
    hosted = github.host("team/kernels", project.root)
    return Actions(github, hosted, tmp_path / "actions", project.env, {"self-hosted": runner}, {})


def approve(actions, head):
    number = actions.hosted.open_pull(head, fork=True)
    return actions.trigger(actions.hosted.comment_event(actions.hosted.comment(number, f"/gate ok {head}")))


def test_the_set_up_runs_the_bases_code_and_its_python_serves_a_fork(github, project, tmp_path):
    toolchains.program("bwrap")
    packages = machines_python(tmp_path / "home/venv")
    project.write("gate.toml", TEST)
    project.write("test.sh", f"python3 -Pc 'import machines_torch, own_package' && {PASS}")
    project.write("src/own_package.py", "")
    project.write(  # the second line is what an editable install does
        "set-up.sh",
        f"""
        echo "$HOME/venv/bin" >> "$GITHUB_PATH"
        echo "$PWD/src" > {packages}/own.pth
        echo base > "$HOME/set-up"
        """,
    )
    write_starter(project.root, force=False)
    workflow = project.root / RUNNER_FILE
    workflow.write_text(workflow.read_text().replace('# echo "$HOME/venvs', "sh set-up.sh #"))
    project.commit()
    project.git("switch", "--quiet", "--create", "change")
    project.write("set-up.sh", 'echo fork > "$HOME/set-up"')
    actions = actions_for(github, project, tmp_path, {"HOME": str(tmp_path / "home")})

    approve(actions, head := project.commit())

    assert actions.hosted.verdict(head) == "success", actions.log
    assert (tmp_path / "home/set-up").read_text() == "base\n"


def test_both_sides_of_a_fork_get_their_own_submodules_and_lfs_files(github, project, tmp_path):
    toolchains.program("bwrap")
    toolchains.program("git-lfs")
    (folder := tmp_path / "library").mkdir()
    library, pins = Project(folder), {}
    for side in ("base", "head", "tip"):
        library.write("side", side)
        pins[side] = library.commit()

    def commit(side, *submodules):
        for path in submodules:
            if not (project.root / path).exists():
                project.git(
                    "-c", "protocol.file.allow=always", "submodule", "-q", "add", folder.as_uri(), path
                )
            project.git("-C", path, "checkout", "--quiet", pins[side])
        project.write("weights.bin", side)
        checks = [
            f'test "$(cat {file})" = {side}' for file in ("weights.bin", *(f"{p}/side" for p in submodules))
        ]
        project.write("test.sh", " && ".join([*checks, PASS]))
        return project.commit()

    project.write("gate.toml", TEST)
    project.write(".gitattributes", "*.bin filter=lfs -text\n")
    write_starter(project.root, force=False)
    project.git("init", "--quiet", "--initial-branch=main")
    project.git("lfs", "install", "--local", "--skip-repo")
    base = commit("base", "library")
    commit("tip", "library")
    project.git("switch", "--quiet", "--create", "change", base)
    head = commit("head", "library", "added")
    (settings := tmp_path / "gitconfig").write_text('[protocol "file"]\nallow = always\n')
    actions = actions_for(github, project, tmp_path, {"GIT_CONFIG_SYSTEM": str(settings)})

    approve(actions, head)

    assert actions.hosted.verdict(head) == "success", actions.log
    (run,) = map(json.loads, map(Path.read_text, actions.folder.glob("run-1/artifacts/gate-runs-*/*")))
    assert not run["comparison"]["changes"]  # the test passed on the base too
    workspace = actions.folder / "runner-self-hosted/work/kernels"
    assert (workspace / "library/side").read_text() == "tip" and not (workspace / "added").exists()


@pytest.mark.parametrize(("fork", "fetched"), [("false", True), ("true", False)])
def test_a_forks_submodule_is_fetched_without_the_machines_git_settings(project, tmp_path, fork, fetched):
    (folder := tmp_path / "private").mkdir()
    Project(folder).commit()
    write_starter(project.root, force=False)
    base = project.commit()
    project.git("-c", "protocol.file.allow=always", "submodule", "--quiet", "add", folder.as_uri(), "private")
    head = project.commit()
    project.git("clone", "--quiet", ".", workspace := tmp_path / "workspace")
    (tmp_path / ".gitconfig").write_text('[protocol "file"]\nallow = always\n')
    env = {"PATH": project.env["PATH"], "HOME": str(tmp_path), "RUNNER_TEMP": str(tmp_path)}
    env |= {"GITHUB_SERVER_URL": "https://github.invalid", "BASE": base, "HEAD": head, "FORK": fork}

    script = script_of(project, "Fetch submodules and LFS files, and check out the base")
    done = run_script(script, cwd=workspace, env=env)

    assert (done.returncode == 0, (workspace / ".git/modules/private").exists()) == (fetched, fetched), done


@pytest.mark.parametrize(
    ("fork", "setting", "number"),
    [
        ("false", "", signal.SIGINT),
        ("true", "", signal.SIGINT),
        ("true", "", signal.SIGTERM),
        ("true", "off", signal.SIGINT),
    ],
)
def test_a_cancelled_job_stops_its_build_and_leaves_nothing_behind(project, tmp_path, fork, setting, number):
    toolchains.program("bwrap")
    project.write("gate.toml", f'build = ["touch $GATE_LOCK_DIR/building; sleep 300"]\n{TEST}')
    write_starter(project.root, force=False)
    base = project.commit()
    for folder in (temp := tmp_path / "temp", locks := tmp_path / "locks"):
        folder.mkdir()
    env = project.env | {"PATH": f"{Path(sys.executable).parent}:{project.env['PATH']}", "TMPDIR": str(temp)}
    env |= {"BASE": base, "HEAD": project.commit(), "FORK": fork, "GATE_SANDBOX": setting}
    env |= {"CARDS": "1", "MARGINS": "{}", "RUN_FILE": ".gate/runs/lab.1.json"}

    with subprocess.Popen(
        ["bash", "-ec", script_of(project, "Test the kernels")], cwd=project.root, env=env
    ) as job:
        while job.poll() is None and not (locks / "building").exists():
            time.sleep(0.05)
        assert list(temp.iterdir())
        job.send_signal(number)  # the runner signals no other process

        assert job.wait(60) == 3
    assert not list(temp.iterdir())
