"""`gate serve`, `gate token` and `gate remote`: limits on requests, and real processes that die."""

import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from openapi_schema_validator import OAS31Validator
from typer.testing import CliRunner

import gate.server
from gate.cli import app
from gate.db.connection import Database, database_url
from gate.engine.errors import UsageError
from tests.github.rendering import Rendered
from tests.support import postgres, toolchains
from tests.support.server import SimulatedRunner, runs_at
from tests.support.simulated_runner import NAME, answer, offer_of
from tests.support.slurm import until


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """A command in this process, with no credential."""
    monkeypatch.chdir(tmp_path)
    cleared = dict.fromkeys(
        ("GITHUB_TOKEN", "GATE_GITHUB_TOKEN", "GATE_GITHUB_APP_ID", "GATE_DB", "GATE_TOKEN")
    )

    def run(*arguments, **env):
        return CliRunner().invoke(app, list(map(str, arguments)), env=cleared | env, catch_exceptions=False)

    return run


@pytest.mark.slow
def test_tokens_are_made_listed_and_revoked_and_never_stored(cli, tmp_path):
    secret = cli(
        "token", "create", "lab-1", "--repository", f"https://github.invalid/{NAME}.git"
    ).stdout.strip()
    with pytest.raises(UsageError, match="lab-1"):
        cli("token", "create", "lab-1")
    with pytest.raises(UsageError, match="'lab-1'"):
        cli("token", "revoke", "lab1")
    assert cli("token", "list").stdout.split()[-4:-1] == ["lab-1", "runner", NAME]

    cli("token", "revoke", "lab-1")

    assert len(cli("token", "list").stdout.splitlines()[-1].split()) == 5
    assert cli("token", "create", "lab-1", "--role", "Admin").stdout.strip() != secret
    assert str(tmp_path / ".gate/gate.db") in cli("token", "create", "lab-2").stderr
    assert len(secret) > 40 and secret.encode() not in (tmp_path / ".gate/gate.db").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["--repository", "kernels"], "'kernels'"),
        (["--repository", NAME], "GATE_GITHUB_TOKEN"),
        (["--public-url", "gate.example.org"], "--public-url.*gate.example.org"),
        (["--lease", "nan"], "--lease.*nan"),
        ([], "Address already in use"),
    ],
)
def test_a_server_that_cannot_start_says_why(cli, arguments, why):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match=why):
        cli("serve", "--port", taken.getsockname()[1], *arguments)


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "gate.server.app", raising=False)
    monkeypatch.delattr(gate.server, "app", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)

    with pytest.raises(UsageError, match=r"gpu-kernel-gate\[server\]"):
        cli("serve")


@pytest.mark.slow
def test_the_openapi_description_fits_what_runners_send(world):
    described = world.http.get("/openapi.json").json()
    body = described["paths"]["/api/runner/claim"]["post"]["requestBody"]["content"]["application/json"]
    validator = OAS31Validator(body["schema"] | {"components": described["components"]})

    assert validator.is_valid(offer_of().model_dump(mode="json"))
    assert not validator.is_valid({"slots": []})
    assert world.http.get("/docs").status_code == 404  # it would load scripts from elsewhere


def kill_postgres(folder):
    parent = psutil.Process(int((folder / "data/postmaster.pid").read_text().split()[0]))
    family = [parent, *parent.children()]
    for process in family:
        process.kill()
    until(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in family))
    for lock in (folder / "data/postmaster.pid", *folder.glob(".s.PGSQL.*")):
        lock.unlink()  # where nothing reaps the dead, PostgreSQL would take them for the living


@pytest.mark.slow
def test_killing_the_database_and_then_the_server_mid_job_loses_nothing(repository, github, cli, snapshot):
    toolchains.need(postgres.programs(), "PostgreSQL")
    hosted = github.host(NAME, repository.root)
    repository.git("switch", "--quiet", "--create", "change")
    number = hosted.open_pull(head := repository.commit())
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        db = stack.enter_context(postgres.server(folder, "fsync=off")).format("postgres")
        http = stack.enter_context(httpx.Client(trust_env=False, timeout=60))

        def serve():
            options = ["--port", 0, "--db", db, "--repository", NAME, "--lease", 1, "--write-gap", 0]
            server = stack.enter_context(repository.start("serve", *options, env=github.environment("app")))
            stack.callback(server.kill)
            http.base_url = server.stdout.readline().split()[-1]
            return server

        def token(name, role, _=()):
            return {
                "Authorization": "Bearer "
                + cli("token", "create", name, "--role", role, "--db", db).stdout.strip()
            }

        def claim_head():
            while (lease := until(runner.claim)).order.head != head:
                runner.finish(lease)
            return lease

        server = serve()
        assert http.base_url.host == "127.0.0.1"
        runner = SimulatedRunner(SimpleNamespace(http=http, token=token), "one", offer_of(), ())
        result = answer((lease := claim_head()).order, runner.offer)

        kill_postgres(folder)
        assert runner.send(lease, result).status_code == 503
        postgres.start(folder, "fsync=off")
        until(lambda: runner.beat(lease).status_code == 200)
        until(lambda: hosted.reports(number))
        github.fail("issues/update-comment", 502, times=10**6)
        assert runner.send(lease, result).status_code == 204
        server.kill()
        github.faults.clear()

        server = serve()
        assert runner.send(lease, result).status_code == 204  # as if the first reply had been lost
        until(lambda: github.check() or Rendered(hosted.reports(number)[0]["body"]).state == "success")
        assert (hosted.verdict(head), len(hosted.reports(number))) == ("success", 1)
        assert runs_at(Database(database_url(db)), head) == 1

        asked = ["--server", http.base_url, "--repository", NAME]
        admin = {"GATE_TOKEN": token("me", "admin")["Authorization"].split()[1]}
        queued = cli("remote", "rerun", *asked, "--pr", number, "--card", "2080 ti", "--no-wait", **admin)
        runner.finish(claim_head(), "fail")
        waited = cli("remote", "wait", queued.output.split()[1], *asked[:2], **admin)
        assert waited.exit_code == 1
        assert " ".join(waited.stdout.partition(":")[2].split()) == snapshot

        server.terminate()
        assert server.wait(60) == 0
        assert "Traceback" not in server.stderr.read()


def test_a_body_that_states_too_great_a_size_is_refused_unread(world):
    limits = {"/webhook": 25 << 20, "/api/runner/claim": 4 << 20, "/api/leases/a/result": 64 << 20}
    for path, limit in (limits | {"/login": 64 << 10}).items():
        reply = world.http.post(path, content=b"{}", headers={"Content-Length": str(limit + 1)})

        assert reply.status_code == 413
        assert f"{limit:,}" in reply.text


def test_a_body_of_unstated_size_is_cut_off(world):
    endless = (bytes(1 << 20) for _ in range(5))

    assert (
        world.http.post("/api/runner/claim", content=endless, headers=world.token("a", "runner")).status_code
        == 413
    )
