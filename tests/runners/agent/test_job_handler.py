"""Leases from claim to result, with real job processes."""

import hashlib
import socket
from pathlib import Path

import pytest

from gate.engine.errors import InfrastructureError
from gate.engine.gating.jobs import JobResult
from gate.runners.agent import execute, spool
from gate.runners.agent.client import LeaseLost, ServerRefused
from gate.runners.agent.job_handler import FETCH_ATTEMPTS
from gate.runners.agent.repository import Mirror
from tests.support.agent import (
    NEVER,
    STALLED,
    FakeClient,
    answer,
    commit_checks,
    context_of,
    handler_for,
    has_ended,
    in_background,
    lease_of,
    outcomes,
    spec_of,
    stalled_process,
)
from tests.support.records import run_of
from tests.support.slurm import until


@pytest.mark.slow
def test_a_job_gets_what_the_owner_supplies_and_no_token(project, configure, tmp_path, monkeypatch):
    for name in ("GITHUB_TOKEN", "UNLISTED", "LISTED"):
        monkeypatch.setenv(name, "from-the-runner")
    (tmp_path / "model.bin").write_bytes(b"weights")
    (tmp_path / "module.sh").write_text("export LOADED=12.6 GH_TOKEN=from-the-module\n")
    config = configure(
        NEVER + f'env = ["LISTED", "LOADED", "SIZE=it\'s $5"]\nsetup = ". {tmp_path}/module.sh"',
        '[[asset]]\npath = "models/m.bin"\nfile = "../model.bin"',
    )
    of_gate_job = "/proc/$(cut -d' ' -f4 /proc/$PPID/stat)/environ"
    head = commit_checks(
        project,
        'env = ["UNLISTED"]\n',
        asset="grep -q weights models/m.bin",
        pinned='test "$GATE_CARD_UUID" = abc',
        parent_is_readable=f"grep -qa LOADED=12.6 {of_gate_job}",
        no_token=f"! grep -qa -e _TOKEN= -e UNLISTED= /proc/$$/environ {of_gate_job}",
    )

    run = answer(config, spec_of(head), pins={"GATE_CARD_UUID": "abc"}).run

    assert list(outcomes(run).values()) == ["pass"] * 4, outcomes(run)
    assert (
        run.devices[0].stack.env.items()
        >= {"LISTED": "from-the-runner", "LOADED": "12.6", "SIZE": "it's $5"}.items()
    )
    assert (run.setup, run.assets) == (
        [". .../module.sh"],
        {"models/m.bin": hashlib.sha256(b"weights").hexdigest()},
    )
    assert str(tmp_path) not in run.model_dump_json()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"repository": "team/other"}, "team/other"),
        ({"fork": True}, "fork"),
    ],
)
def test_a_job_that_the_owner_does_not_allow_is_not_even_fetched(project, configure, fields, cause):
    config = configure(NEVER)

    assert cause in answer(config, spec_of(project.commit(), **fields)).error
    assert not any(Path(config.state, "mirrors").iterdir())


@pytest.mark.slow
def test_a_set_up_that_fails_is_the_machines_error(project, configure):
    result = answer(configure(NEVER + 'setup = "hostname; ls ~/absent/cuda"'), spec_of(project.commit()))

    assert not result.run and "`hostname; ls " in result.error
    assert socket.gethostname() not in result.error.split() and f"{Path.home()}/" not in result.error


@pytest.mark.slow
def test_a_password_in_a_set_up_command_reaches_neither_the_run_nor_an_error(project, configure):
    url, head = "http://me:hunter2@127.0.0.1:9", commit_checks(project, a="true")

    worked, failed = (
        answer(configure(NEVER + f'setup = "echo {url}; {end}"'), spec_of(head)) for end in ("true", "false")
    )

    assert worked.run.setup == ["echo http://***@127.0.0.1:9; true"]
    assert "http://***@127.0.0.1:9" in failed.error and "hunter2" not in failed.error


@pytest.mark.slow
def test_a_job_that_overruns_is_stopped(project, configure):
    result = answer(
        configure(NEVER + "job_timeout_s = 0.01"), spec_of(commit_checks(project, slow="sleep 600"))
    )

    assert not result.run and "job_timeout_s" in result.error and "0.01 s" in result.error


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"cancelled": True}, {"down": LeaseLost()}], ids=["cancelled", "lost"])
def test_a_job_that_is_no_longer_wanted_stops(project, configure, how):
    config, client = configure(STALLED), FakeClient()
    handler, job = handler_for(context_of(config, client), lease_of(spec_of(project.commit())))
    thread, process = in_background(handler.run), stalled_process(config)
    until(lambda: client.beats > 2)

    vars(client).update(how)
    thread.join(60)

    assert has_ended(process) and not client.results and not job.folder.exists()


@pytest.mark.slow
def test_a_runner_that_is_told_to_stop_frees_its_card_and_later_starts_the_job_again(project, configure):
    config, client, lease = configure(STALLED), FakeClient(), lease_of(spec_of(project.commit()))
    for _ in range(2):
        context = context_of(config, client)
        handler, job = handler_for(context, lease)
        thread, process = in_background(handler.run), stalled_process(config)

        context.stop.set()
        thread.join(60)

        assert has_ended(process) and job.folder.exists() and not client.results
        Path(config.state).with_name("started").unlink()


@pytest.mark.slow
def test_a_fetch_that_fails_is_tried_again(project, configure, monkeypatch):
    causes = ["fatal: the host is busy"] * 2
    fetch = Mirror._git_fetch
    monkeypatch.setattr(Mirror, "_git_fetch", lambda *given: causes.pop() if causes else fetch(*given))

    result = answer(configure(NEVER + 'setup = "false"'), spec_of(project.commit()))

    assert "`false`" in result.error  # the set-up comes after the fetch


@pytest.mark.slow
def test_a_fetch_that_keeps_failing_ends_the_job(project, configure, monkeypatch):
    tries = []
    monkeypatch.setattr(Mirror, "_git_fetch", lambda _, url, refspec: tries.append(refspec) or "fatal: busy")

    result = answer(configure(NEVER), spec_of(head := project.commit()))

    assert "fatal: busy" in result.error
    assert sum(head in refspec for refspec in tries) == FETCH_ATTEMPTS


def finished_job(configure, client):
    context = context_of(configure(), client)
    handler, job = handler_for(context, lease_of(spec_of("1" * 40)))
    job.output.write_text(JobResult(run=run_of({"a": "pass"})).model_dump_json())
    (job.folder / "supplied.json").write_text("{}")
    return context, handler, job


def test_a_result_waits_on_disk_for_the_server_across_a_restart(configure):
    client = FakeClient()
    client.down = True
    context, handler, job = finished_job(configure, client)
    thread = in_background(handler.run)
    until(job.result.exists)
    context.stop.set()
    thread.join(60)
    client.down, client.faults = False, [InfrastructureError("502"), InfrastructureError("502")]

    (again,) = spool.unfinished_jobs(Path(context.config.state))
    handler_for(context_of(context.config, client), again.lease)[0].run()

    assert [outcomes(result.run) for result in client.results] == [{"a": "pass"}]
    assert not list(spool.unfinished_jobs(Path(context.config.state)))


def test_a_result_that_can_never_be_taken_ends_its_job_and_stays_for_the_owner(configure):
    client = FakeClient()
    client.faults = [ServerRefused("413")]
    context, handler, _ = finished_job(configure, client)

    handler.run()

    (result,) = client.results
    assert "413" in result.error and not result.run
    (kept,) = Path(context.config.state).glob("finished/*/refused.json")
    assert JobResult.model_validate_json(kept.read_text()).run


@pytest.mark.parametrize(
    "output", ["{", JobResult(run=run_of({}, commit=2)).model_dump_json()], ids=["cut off", "another commit"]
)
def test_output_that_does_not_match_the_job_is_an_error(configure, output, snapshot):
    *_, job = finished_job(configure, FakeClient())
    job.output.write_text(output)

    with pytest.raises(InfrastructureError) as raised:
        execute.answer_of(job)

    assert str(raised.value) == snapshot


def test_the_owner_is_told_an_errors_cause_in_plain_text():
    run = run_of({"a": "error"})
    results = [run.results[0].model_copy(update={"reason": "needs glslc\x1b[2J"})]

    message = execute.summary(JobResult(run=run.model_copy(update={"results": results})))

    assert "needs glslc [2J" in message and "\x1b" not in message
