"""On a real Slurm of one node."""

import subprocess
from types import SimpleNamespace

import pytest

from gate.engine.errors import InfrastructureError
from gate.runners.agent import executors
from gate.runners.agent.executors import SlurmExecutor
from tests.support.agent import FakeClient, answer, context_of, handler_for, in_background, lease_of, spec_of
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


@pytest.mark.slow
def test_story_1_a_job_that_never_leaves_the_queue_is_reported_and_cancelled(project, on_slurm):
    config = on_slurm("--partition closed", queue_timeout_s=0.3)

    result = answer(config, spec_of(project.commit()), SlurmExecutor(config.slurm))

    assert "0.3 s" in result.error
    assert not queued()


@pytest.mark.slow
def test_a_card_that_the_cluster_lacks_is_an_error_in_slurms_words(project, on_slurm):
    config = on_slurm("--gres=gpu:h100:1")

    assert "sbatch: error" in answer(config, spec_of(project.commit()), SlurmExecutor(config.slurm)).error


@pytest.mark.slow
@pytest.mark.parametrize("by", ["server", "operator"])
def test_a_restarted_runner_finds_its_job_and_sees_it_cancelled(project, on_slurm, by):
    config, client = on_slurm("--partition=closed"), FakeClient()
    lease = lease_of(spec_of(project.commit()), id=f"for-{by}")

    def handle():
        context = context_of(config, client, SlurmExecutor(config.slurm))
        return context, in_background(handler_for(context, lease)[0].run)

    context, thread = handle()
    (number,) = until(queued)
    context.stop.set()
    thread.join(60)
    beats, (_, thread) = client.beats, handle()
    until(lambda: client.beats > beats + 4)
    assert queued() == [number]
    if by == "server":
        client.cancelled = True
    else:
        subprocess.check_call(["scancel", number])
    thread.join(60)

    assert len(client.results) == (1 if by == "operator" else 0)
    assert all("CANCELLED" in result.error for result in client.results) and not queued()


def test_a_job_that_slurm_has_forgotten_is_reported_and_not_sent_again(project, on_slurm, snapshot):
    config, client = on_slurm("--partition=closed"), FakeClient()
    handler, job = handler_for(
        context_of(config, client, SlurmExecutor(config.slurm)), lease_of(spec_of("1" * 40), id="old")
    )
    job.script.touch()
    (job.folder / "slurm-job").write_text("999999")

    handler.run()

    assert client.results[0].error == snapshot
    assert not queued()


@pytest.mark.parametrize(
    ("options", "answered"), [("", "77;gpu"), ("-M gpu", None), ("--clusters=gpu,cpu", "77;gpu")]
)
def test_a_job_is_followed_on_its_own_cluster_and_waits_while_it_is_held(
    tmp_path, monkeypatch, options, answered
):
    """Several clusters need an accounting database, so here Slurm's commands are stubs."""
    cancelled = []

    def slurm(command, *arguments):
        if command == "sbatch" and not answered:
            raise InfrastructureError("its answer was lost")
        if command == "scancel":
            cancelled.append("--clusters=gpu" in arguments)
        is_listed = command == "squeue" and "--clusters=gpu" in arguments
        return answered if command == "sbatch" else "CLUSTER: gpu\nREQUEUE_HOLD|held" if is_listed else ""

    monkeypatch.setattr(executors, "_slurm", slurm)
    monkeypatch.setattr(executors.shutil, "which", str)
    executor = SlurmExecutor(SimpleNamespace(poll_s=1, sbatch=[]))
    job = SimpleNamespace(folder=tmp_path, log=tmp_path / "log", script="job.sh", description="the job")

    executor.start(job, SimpleNamespace(sbatch=[options]))
    executor.stop(job)

    assert (executor.status(job).state, cancelled) == ("queued", [True])
