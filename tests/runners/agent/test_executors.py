"""On a real Slurm of one node."""

import subprocess

import pytest

from gate.runners.agent.executors import SlurmExecutor
from tests.support.agent import Desk, answer, attendant_for, in_background, lease_of, order_of, station_of
from tests.support.slurm import until


@pytest.fixture
def on_slurm(configure, slurm_env, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm_env["SLURM_CONF"])

    def config(sbatch, queue_timeout_s=600.0):
        slot = f'[[slot]]\nname = "card"\ncard = "lavapipe"\nsbatch = "{sbatch}"'
        return configure(
            'forks = "never"', f"[slurm]\npoll_s = 0.05\nqueue_timeout_s = {queue_timeout_s}\n{slot}"
        )

    return config


def queued():
    return subprocess.check_output(["squeue", "-h", "-p", "closed", "-o", "%i"], text=True).split()


def test_story_1_a_job_that_never_leaves_the_queue_is_reported_and_cancelled(project, on_slurm):
    config = on_slurm("--partition closed", queue_timeout_s=0.3)

    assert (
        "had not left Slurm's queue"
        in answer(config, order_of(project.commit()), SlurmExecutor(config.slurm)).error
    )
    assert not queued()


def test_a_card_that_the_cluster_lacks_is_an_error_in_slurms_words(project, on_slurm):
    config = on_slurm("--gres=gpu:h100:1")

    assert (
        "sbatch failed: sbatch: error"
        in answer(config, order_of(project.commit()), SlurmExecutor(config.slurm)).error
    )


@pytest.mark.parametrize("by", ["server", "operator"])
def test_a_restarted_runner_finds_its_job_and_sees_it_cancelled(project, on_slurm, by):
    config, desk = on_slurm("--partition=closed"), Desk()
    lease = lease_of(order_of(project.commit()), id=f"for-{by}")

    def attend():
        station = station_of(config, desk, SlurmExecutor(config.slurm))
        return station, in_background(attendant_for(station, lease)[0].run)

    station, attending = attend()
    (number,) = until(queued)
    station.stop.set()
    attending.join(60)
    beats, (_, attending) = desk.beats, attend()
    until(lambda: desk.beats > beats + 4)
    assert queued() == [number]
    if by == "server":
        desk.cancelled = True
    else:
        subprocess.check_call(["scancel", number])
    attending.join(60)

    reported = ["the job left no result: Slurm says CANCELLED"] * (by == "operator")
    assert [result.error for result in desk.results] == reported and not queued()


def test_a_job_that_slurm_has_forgotten_is_reported_and_not_sent_again(project, on_slurm):
    config, desk = on_slurm("--partition=closed"), Desk()
    attendant, held = attendant_for(
        station_of(config, desk, SlurmExecutor(config.slurm)), lease_of(order_of("1" * 40), id="old")
    )
    held.script.touch()
    (held.folder / "slurm-job").write_text("999999")

    attendant.run()

    assert desk.results[0].error == "the job left no result: it vanished from Slurm's queue" and not queued()
