"""Real bubblewrap, around files and a listener of the test's own."""

import os
import site
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from gate.engine.errors import UsageError
from gate.runners import locks
from gate.runners.agent.preparing import confinement_for, takes_forks
from gate.runners.agent.settings import read_runner_config
from gate.runners.process import Workplace
from tests import rigs
from tests.agent.conftest import TOKEN, answer, commit_checks, order_of, outcomes, write_config


@pytest.fixture
def inside(tmp_path):
    rigs.program("bwrap")
    (scratch := tmp_path / "scratch").mkdir()

    def run(confinement, *command, **options):
        command = [*confinement.prefix(scratch, os.environ), *map(str, command)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run


def test_a_forks_code_cannot_read_the_token_or_write_the_mirror(project, configure, tmp_path, monkeypatch):
    rigs.program("bwrap")
    (home := tmp_path / "home").mkdir()
    (home / "notes").write_text("private")
    monkeypatch.setenv("HOME", str(home))
    config = configure()
    mirror = f"{config.state}/mirrors/team/kernels.git"
    head = commit_checks(
        project,
        reads_the_token=f"grep -q {TOKEN} {config.token_file}",
        reads_home="cat ~/notes",
        reads_the_lease=f"cat {config.state}/jobs/*/lease.json",
        reads_the_mirror=f"cat {mirror}/HEAD",
        writes_the_mirror=f"touch {mirror}/mark",
    )

    fork, own = (outcomes(answer(config, order_of(head, fork=fork)).run) for fork in (True, False))

    assert [test for test, outcome in fork.items() if outcome == "pass"] == ["reads_the_mirror"]
    assert list(own.values()) == ["pass"] * 5  # so it is the sandbox that stops them


def test_the_token_stays_hidden_in_a_folder_that_the_owner_shows_under_any_name(configure, inside, tmp_path):
    (tmp_path / "alias").symlink_to(tmp_path / "runner")
    confinement = confinement_for(configure(tables='[sandbox]\nread = [".", "../alias"]'))
    (tmp_path / "runner/notes").write_text("shown")

    for folder in (tmp_path / "runner", tmp_path / "alias"):
        files = [folder / name for name in ("runner.token", "runner.toml", "notes")]
        assert inside(confinement, "cat", *files).stdout == "shown"


def test_there_is_no_network_unless_the_owner_says_so(configure, inside):
    confinement = confinement_for(configure())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = [
            sys.executable,
            "-Sc",
            f"import socket; socket.create_connection({listener.getsockname()})",
        ]

        assert "ConnectionRefusedError" in inside(confinement, *connect).stderr
        assert inside(replace(confinement, network=True), *connect).returncode == 0


def test_a_sandboxed_job_shares_the_card_locks(configure, inside, tmp_path):
    confinement = confinement_for(configure())
    take = ["flock", "--nonblock", "--shared", f"{confinement.locks}/cpu.lock", "true"]

    with locks.holding(["cpu"], Workplace(tmp_path), alone=True):
        assert inside(confinement, *take).returncode == 1
    assert inside(confinement, *take).returncode == 0


def test_without_a_sandbox_forks_are_refused_unless_the_owner_opts_out(configure, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    assert not takes_forks(configure())
    assert takes_forks(configure('forks = "unsandboxed"'))
    with pytest.raises(UsageError, match="bubblewrap is not installed"):
        takes_forks(configure(tables="[sandbox]\nalways = true"))


def test_a_wrapper_counts_only_if_it_hides_the_token(configure):
    with pytest.raises(UsageError, match="the wrapper leaves the token file readable"):
        takes_forks(configure(tables='[sandbox]\nwrapper = ["nice"]'))
    with pytest.raises(UsageError, match="the wrapper does not start"):
        takes_forks(configure(tables='[sandbox]\nwrapper = ["no-such-wrapper"]'))


def public_python(folder):
    """The system's Python with our packages. The one that runs the tests may be in a closed home folder."""
    system = Path("/usr/bin/python{}.{}".format(*sys.version_info))
    if system.exists():
        subprocess.check_call([system, "-m", "venv", "--without-pip", folder])
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "ours.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    return str(folder / "bin/python") if system.exists() else sys.executable


def test_a_wrapper_runs_a_fork_as_a_separate_user(project, here, monkeypatch):
    wrapper = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--reset-env"]
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users
        Path(folder).chmod(0o755)
        monkeypatch.setattr(sys, "executable", public_python(Path(folder, "venv")))
        if os.geteuid() or subprocess.call([*wrapper, "env", sys.executable, "-Pc", "import gate"]):
            pytest.skip("needs root, and an installation that another user can read")
        monkeypatch.setenv("GATE_LOCK_DIR", f"{folder}/locks")
        config = read_runner_config(
            write_config(Path(folder), project, tables=f"[sandbox]\nwrapper = {wrapper}")
        )
        head = commit_checks(project, separate='test "$(id -u)" = 65534', token=f"cat {config.token_file}")

        result = answer(config, order_of(head, fork=True))

    assert outcomes(result.run) == {"separate": "pass", "token": "fail"}
