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
from gate.runners.agent import sandbox
from gate.runners.agent.config import read_runner_config
from gate.runners.agent.job_handler import sandbox_for, takes_forks
from gate.runners.system import locks
from gate.runners.system.environment import WorkerContext
from tests.support import toolchains
from tests.support.agent import TOKEN, answer, commit_checks, outcomes, spec_of, write_config


@pytest.fixture
def inside(tmp_path):
    toolchains.program("bwrap")

    def run(box, *command, **options):
        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        command = [*box.prefix(scratch, os.environ), *map(str, command)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run


@pytest.fixture
def home(tmp_path, here, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    return home


def passing(result):
    return [test for test, outcome in outcomes(result.run).items() if outcome == "pass"]


@pytest.mark.slow
def test_by_default_no_job_reads_the_runners_secrets_or_writes_the_mirror(project, configure, home):
    toolchains.program("bwrap")
    (home / "notes").write_text("private")
    config = configure()
    mirror = f"{config.state}/mirrors/team/kernels.git"
    head = commit_checks(
        project,
        reads_the_token=f"grep -q {TOKEN} {config.token_file}",
        reads_the_config=f"grep -q server {Path(config.token_file).with_suffix('.toml')}",
        reads_home="cat ~/notes",
        reads_the_lease=f"cat {config.state}/jobs/*/lease.json",
        reads_the_mirror=f"cat {mirror}/HEAD",
        writes_the_mirror=f"touch {mirror}/mark",
    )

    for fork in (True, False):
        assert passing(answer(config, spec_of(head, fork=fork))) == ["reads_the_mirror"]
    assert len(passing(answer(configure('branches = "unsandboxed"'), spec_of(head)))) == 6


@pytest.mark.slow
def test_only_own_branches_get_the_toolchains_in_the_home_and_never_their_logins(
    configure, inside, home, monkeypatch
):
    programs = [".cargo/bin/cargo", ".rustup/rustc", "conda/bin/nvcc", "conda/lib/a.so", "bin/own"]
    programs += [".local/share/pipx/cmake/bin/cmake"]
    private = [".cargo/credentials.toml", "conda/.condarc", ".local/share/keyrings/login", ".netrc"]
    for name in (*programs, *private):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f"{name}\n")
    (home / ".local/bin").mkdir()
    (home / ".local/bin/cmake").symlink_to(home / programs[-1])
    folders = [str(home / name) for name in (".cargo/bin", "conda/bin", ".local/bin", "bin", ".")]
    monkeypatch.setenv("PATH", os.pathsep.join([*folders, os.environ["PATH"]]))
    monkeypatch.setenv("CARGO_HOME", str(home / ".cargo"))
    monkeypatch.delenv("RUSTUP_HOME", raising=False)
    own, files = sandbox_for(configure(), fork=False), [home / name for name in (*programs, *private)]

    for strict in (
        sandbox_for(configure(), fork=True),
        sandbox_for(configure(tables="[sandbox]\nalways = true"), fork=False),
    ):
        assert not inside(strict, "cat", *files).stdout
    assert inside(own, "cat", *files).stdout.split() == programs
    assert inside(own, "mkdir", home / ".cargo/registry").returncode == 0
    assert not (home / ".cargo/registry").exists()


@pytest.mark.slow
def test_the_token_stays_hidden_in_a_folder_that_the_owner_shows_under_any_name(configure, inside, tmp_path):
    (tmp_path / "alias").symlink_to(tmp_path / "runner")
    box = sandbox_for(configure(tables='[sandbox]\nread = [".", "../alias"]'))
    (tmp_path / "runner/notes").write_text("shown")

    for folder in (tmp_path / "runner", tmp_path / "alias"):
        files = [folder / name for name in ("runner.token", "runner.toml", "notes")]
        assert inside(box, "cat", *files).stdout == "shown"


@pytest.mark.slow
def test_a_fork_has_no_network_unless_the_owner_says_so(configure, inside):
    box = sandbox_for(configure())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = [
            sys.executable,
            "-Sc",
            f"import socket; socket.create_connection({listener.getsockname()})",
        ]

        assert "ConnectionRefusedError" in inside(box, *connect).stderr
        assert inside(replace(box, network=True), *connect).returncode == 0
        assert inside(sandbox_for(configure(), fork=False), *connect).returncode == 0


@pytest.mark.slow
def test_a_sandboxed_job_shares_the_card_locks(configure, inside, tmp_path):
    box = sandbox_for(configure())
    take = ["flock", "--nonblock", "--shared", f"{box.locks}/cpu.lock", "true"]

    with locks.holding(["cpu"], WorkerContext(tmp_path), alone=True):
        assert inside(box, *take).returncode == 1
    assert inside(box, *take).returncode == 0


def test_without_a_sandbox_no_job_runs_unless_the_owner_opts_out(configure, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    opted_out = 'branches = "unsandboxed"\n'

    for settings in ("", 'forks = "never"', opted_out + "[sandbox]\nalways = true"):
        with pytest.raises(UsageError, match="bubblewrap"):
            takes_forks(configure(settings))
    assert not takes_forks(configure(opted_out))
    assert takes_forks(configure(opted_out + 'forks = "unsandboxed"'))


@pytest.mark.parametrize(
    ("message", "switch", "blamed"),
    [
        ("setting up uid map: Permission denied", "1", True),
        ("loopback: Failed RTM_NEWADDR: Operation not permitted", "1", True),
        ("setting up uid map: Permission denied", "0", False),
        ("Unknown option", "1", False),
    ],
)
def test_apparmor_is_named_where_it_stops_bubblewrap(
    configure, monkeypatch, tmp_path, message, switch, blamed
):
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {message}' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    (tmp_path / "switch").write_text(f"{switch}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sandbox, "APPARMOR_SWITCH", tmp_path / "switch")

    with pytest.raises(UsageError, match=message) as refusal:
        takes_forks(configure())

    assert ("/etc/apparmor.d/bwrap" in str(refusal.value)) == blamed


def test_a_wrapper_counts_only_if_it_hides_the_token(configure, snapshot):
    for wrapper in ("nice", "no-such-wrapper"):
        with pytest.raises(UsageError) as raised:
            takes_forks(configure(tables=f'[sandbox]\nwrapper = ["{wrapper}"]'))
        assert str(raised.value) == snapshot


def public_python(folder):
    """The system's Python with our packages. The one that runs the tests may be in a closed home folder."""
    system = Path("/usr/bin/python{}.{}".format(*sys.version_info))
    if system.exists():
        subprocess.check_call([system, "-m", "venv", "--without-pip", folder])
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "ours.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    return str(folder / "bin/python") if system.exists() else sys.executable


@pytest.mark.slow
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

        result = answer(config, spec_of(head, fork=True))

    assert outcomes(result.run) == {"separate": "pass", "token": "fail"}


@pytest.mark.slow
@pytest.mark.parametrize("forks", ["sandboxed", "unsandboxed"])
def test_nothing_that_a_fork_writes_reaches_the_cache(project, configure, tmp_path, monkeypatch, forks):
    toolchains.program("bwrap")
    monkeypatch.setenv("GATE_PROJECT_CACHE_DIR", str(kept := tmp_path / "kept"))
    config = configure(top=f'forks = "{forks}"')
    checks = {"writes": 'test -d "$GATE_PROJECT_CACHE_DIR" && touch "$GATE_PROJECT_CACHE_DIR/mark"'}
    head = commit_checks(project, 'build = ["touch made"]', **checks)

    from_fork = answer(config, spec_of(head, fork=True))
    left = list(kept.rglob("*"))
    own = answer(config, spec_of(head))

    assert (passing(from_fork), left) == ([], [])
    assert len(passing(own)) == 1
    assert list(kept.glob("builds/*/files/checkout/made"))
