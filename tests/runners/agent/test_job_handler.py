"""Leases from claim to result, with real job processes."""

import hashlib
import socket
from pathlib import Path

import psutil
import pytest

from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.gating.jobs import JobResult
from gate.runners.agent import execute, slots, spool
from gate.runners.agent.client import LeaseLost, Revoked, ServerRefused
from gate.runners.agent.config import SlotSettings
from gate.runners.agent.daemon import Runner
from gate.runners.agent.repository import Mirror
from tests.support.agent import (
    Desk,
    answer,
    attendant_for,
    commit_checks,
    in_background,
    lease_of,
    order_of,
    outcomes,
    station_of,
)
from tests.support.records import on, run_of
from tests.support.slurm import until

NEVER = 'forks = "never"\n'
STALLED = NEVER + 'setup = "echo $$ > ../../../started; sleep 600"'


def stalled_process(config):
    started = Path(config.state).with_name("started")
    return psutil.Process(int(until(lambda: started.exists() and started.read_text())))


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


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

    run = answer(config, order_of(head), pins={"GATE_CARD_UUID": "abc"}).run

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
        ({"repository": "team/other"}, "does not allow team/other"),
        ({"fork": True}, "not take code from forks"),
    ],
)
def test_an_order_that_the_owner_does_not_allow_is_not_even_fetched(project, configure, fields, cause):
    config = configure(NEVER)

    assert cause in answer(config, order_of(project.commit(), **fields)).error
    assert not any(Path(config.state, "mirrors").iterdir())


def test_a_set_up_that_fails_is_the_machines_error(project, configure):
    result = answer(configure(NEVER + 'setup = "hostname; ls ~/absent/cuda"'), order_of(project.commit()))

    assert not result.run and "the set-up command `hostname; ls " in result.error
    assert socket.gethostname() not in result.error.split() and f"{Path.home()}/" not in result.error


def test_a_password_in_a_set_up_command_reaches_neither_the_run_nor_an_error(project, configure):
    url, head = "http://me:hunter2@127.0.0.1:9", commit_checks(project, a="true")

    worked, failed = (
        answer(configure(NEVER + f'setup = "echo {url}; {end}"'), order_of(head)) for end in ("true", "false")
    )

    assert worked.run.setup == ["echo http://***@127.0.0.1:9; true"]
    assert "http://***@127.0.0.1:9" in failed.error and "hunter2" not in failed.error


def test_a_job_that_overruns_is_stopped(project, configure):
    result = answer(
        configure(NEVER + "job_timeout_s = 0.01"), order_of(commit_checks(project, slow="sleep 600"))
    )

    assert not result.run and "still running after 0.01 s" in result.error


@pytest.mark.parametrize("how", [{"cancelled": True}, {"down": LeaseLost()}], ids=["cancelled", "lost"])
def test_a_job_that_is_no_longer_wanted_stops(project, configure, how):
    config, desk = configure(STALLED), Desk()
    attendant, held = attendant_for(station_of(config, desk), lease_of(order_of(project.commit())))
    attending, process = in_background(attendant.run), stalled_process(config)
    until(lambda: desk.beats > 2)

    vars(desk).update(how)
    attending.join(60)

    assert has_ended(process) and not desk.results and not held.folder.exists()


def test_a_runner_that_is_told_to_stop_frees_its_card_and_later_starts_the_job_again(project, configure):
    config, desk, lease = configure(STALLED), Desk(), lease_of(order_of(project.commit()))
    for _ in range(2):
        station = station_of(config, desk)
        attendant, held = attendant_for(station, lease)
        attending, process = in_background(attendant.run), stalled_process(config)

        station.stop.set()
        attending.join(60)

        assert has_ended(process) and held.folder.exists() and not desk.results
        Path(config.state).with_name("started").unlink()


def test_a_fetch_that_fails_is_tried_again(project, configure, monkeypatch):
    causes = ["fatal: the host is busy"] * 2
    fetch = Mirror._git_fetch
    monkeypatch.setattr(Mirror, "_git_fetch", lambda *given: causes.pop() if causes else fetch(*given))

    result = answer(configure(NEVER + 'setup = "false"'), order_of(project.commit()))

    assert "the set-up command `false` failed" in result.error  # which comes after the fetch


def finished_job(configure, desk):
    station = station_of(configure(), desk)
    attendant, held = attendant_for(station, lease_of(order_of("1" * 40)))
    held.output.write_text(JobResult(run=run_of({"a": "pass"})).model_dump_json())
    (held.folder / "supplied.json").write_text("{}")
    return station, attendant, held


def test_a_result_waits_on_disk_for_the_server_across_a_restart(configure):
    desk = Desk()
    desk.down = True
    station, attendant, held = finished_job(configure, desk)
    attending = in_background(attendant.run)
    until(held.result.exists)
    station.stop.set()
    attending.join(60)
    desk.down, desk.faults = False, [InfrastructureError("502"), InfrastructureError("502")]

    (again,) = spool.left_over(Path(station.config.state))
    attendant_for(station_of(station.config, desk), again.lease)[0].run()

    assert [outcomes(result.run) for result in desk.results] == [{"a": "pass"}]
    assert not list(spool.left_over(Path(station.config.state)))


def test_a_result_that_can_never_be_taken_ends_its_job_and_stays_for_the_owner(configure):
    desk = Desk()
    desk.faults = [ServerRefused("413")]
    station, attendant, _ = finished_job(configure, desk)

    attendant.run()

    assert [result.error for result in desk.results] == ["the result was refused: 413"]
    (kept,) = Path(station.config.state).glob("finished/*/refused.json")
    assert JobResult.model_validate_json(kept.read_text()).run


@pytest.mark.parametrize(
    ("output", "cause"),
    [("{", "cannot be read"), (JobResult(run=run_of({}, commit=2)).model_dump_json(), "not for the commit")],
    ids=["cut off", "another commit"],
)
def test_output_that_does_not_answer_the_order_is_an_error(configure, output, cause):
    *_, held = finished_job(configure, Desk())
    held.output.write_text(output)
    with pytest.raises(InfrastructureError, match=cause):
        execute.answer_of(held)


def test_the_owner_is_told_an_errors_cause_in_plain_text():
    run = run_of({"a": "error"})
    results = [run.results[0].model_copy(update={"reason": "needs glslc\x1b[2J"})]

    said = execute.summary(JobResult(run=run.model_copy(update={"results": results})))

    assert said == "no answer: 1 of 1 tests ended in an error (needs glslc [2J)"


@pytest.fixture
def driver(monkeypatch):
    """The version that probes find, as a list of one."""
    version = ["1"]
    monkeypatch.setattr(
        slots,
        "find_slots",
        lambda _: {"card": slots.OwnSlot(SlotSettings(name="card"), [on(driver=version[0])[0].stack])},
    )
    return version


def test_story_2_a_changed_stack_is_offered_and_an_outage_is_outlived(configure, driver):
    desk = Desk()
    desk.down = True
    station = station_of(configure("probe_s = 0.01"), desk)
    serving = in_background(Runner(station).run)
    until(Path(station.config.state, "lock").exists)
    desk.down = False
    until(lambda: desk.offers)
    driver[0] = "2"
    until(lambda: desk.offers[-1].slots[0].stacks[0].driver_version == "2")

    with pytest.raises(UsageError, match="another runner is using"):
        Runner(station_of(station.config, desk)).run()
    station.stop.set()
    serving.join(60)
    assert desk.offers[0].slots[0].stacks[0].driver_version == "1" and not serving.is_alive()


def test_a_card_takes_one_job_and_a_revoked_token_ends_it_and_the_runner(project, configure, driver):
    config, desk, processes = configure(STALLED), Desk(), []
    desk.leases = [lease_of(order_of(project.commit()), id=name) for name in "ab"]

    def revoke():
        processes.append(stalled_process(config))
        until(lambda: not desk.offers[-1].slots[0].free)
        desk.down = Revoked("revoked")

    in_background(revoke)
    with pytest.raises(Revoked):
        Runner(station_of(config, desk)).run()

    assert [lease.id for lease in desk.leases] == ["b"] and has_ended(processes[0])
