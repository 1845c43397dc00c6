import os
import shlex
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from gate.engine.errors import InfrastructureError
from gate.engine.gating.jobs import Heartbeat, JobResult, JobSpec, Lease, LeaseReply
from gate.runners.agent import spool
from gate.runners.agent.config import SlotSettings, read_runner_config
from gate.runners.agent.executors import LocalExecutor
from gate.runners.agent.job_handler import JobHandler, RunnerContext, takes_forks
from gate.runners.agent.slots import RunnerSlot
from tests.support import slurm
from tests.support.records import on

NAME = "team/kernels"
TOKEN = "the-runners-own-token"
NEVER = 'forks = "never"\n'
STALLED = NEVER + 'setup = "echo $$ > ../../../started; sleep 600"'
# A project whose one test is a shell condition, so that a job costs no worker.
CHECKED = """
[[test]]
name = "unit"
command = "sh check.sh"
format = "junit"
backends = ["cpu"]
"""
CHECK = """
case_() {{ if eval "$2" >&2; then how=; else how='<failure message="no"/>'; fi
           echo "<testcase name='$1'>$how</testcase>"; }}
echo '<testsuite>'
{cases}
echo '</testsuite>'
"""


def commit_checks(project, settings="", **conditions):
    project.write("gate.toml", settings + CHECKED)
    cases = "\n".join(f"case_ {name} {shlex.quote(condition)}" for name, condition in conditions.items())
    project.write("check.sh", CHECK.format(cases=cases))
    return project.commit()


def outcomes(run):
    return {result.test.rpartition("/")[2]: result.outcome for result in run.results}


def spec_of(head, kind="run", **fields):
    return JobSpec(**{"kind": kind, "repository": NAME, "head": head, "event": "main"} | fields)


def lease_of(spec, slot="card", id="lease-1"):
    return Lease(id=id, slot=slot, lease_s=0.2, order=spec)


@pytest.fixture
def here(project, monkeypatch):
    """Code that runs in this process sees the environment that `project` gives to commands."""
    for name in set(os.environ) - set(project.env):
        monkeypatch.delenv(name)
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)


def write_config(folder, project, top="", tables="", server="http://127.0.0.1:9", poll_s=0.1):
    folder.mkdir(exist_ok=True)
    (folder / "runner.token").touch(0o600)
    (folder / "runner.token").write_text(f"{TOKEN}\n")
    (folder / "runner.toml").write_text(
        f'server = "{server}"\nstate = "state"\npoll_s = {poll_s}\n{top}\n'
        f'[[repository]]\nname = "{NAME}"\nurl = "{project.root}"\n{tables}\n'
    )
    return folder / "runner.toml"


@pytest.fixture
def configure(project, tmp_path, here):
    return lambda top="", tables="": read_runner_config(
        write_config(tmp_path / "runner", project, top, tables)
    )


class FakeClient:
    """Stands in for the client, for faults that the real server cannot be told to have."""

    def __init__(self):
        self.leases, self.offers, self.results, self.faults = [], [], [], []
        self.cancelled, self.down = False, False
        self.beats = 0

    def claim(self, offer):
        self._answer()
        self.offers.append(offer)
        free = [slot.name for slot in offer.slots if slot.free]
        return LeaseReply(leases=[self.leases.pop(0)] if self.leases and self.leases[0].slot in free else [])

    def heartbeat(self, lease):
        self._answer()
        self.beats += 1
        return Heartbeat(cancelled=self.cancelled)

    def deliver(self, lease, result):
        self._answer()
        if self.faults:
            raise self.faults.pop(0)
        self.results.append(JobResult.model_validate_json(result))

    def _answer(self):
        if self.down:
            raise InfrastructureError("down") if self.down is True else self.down


def context_of(config, client, executor=None, forks=False):
    return RunnerContext(
        config=config, client=client, executor=executor or LocalExecutor(), takes_forks=forks
    )


def in_background(work):
    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread


@pytest.fixture(scope="session")
def slurm_env():
    with (
        tempfile.TemporaryDirectory() as folder,
        slurm.cluster(Path(folder)) as env,
    ):  # a socket's path is short
        yield env


def handler_for(context, lease, pins=None):
    """A handler, and its spooled job. Its card is made up: jobs find their own devices."""
    config = context.config
    with spool.locked(Path(config.state), shared_mirrors=bool(config.sandbox.wrapper)):
        job = spool.SpooledJob.create(Path(config.state), lease)
    card = RunnerSlot(
        config.slot[0] if config.slot else SlotSettings(name="card"), [on()[0].stack], pins or {}
    )
    return JobHandler(context, job, card), job


def answer(config, spec, executor=None, **options):
    """What the server gets for one job."""
    client = FakeClient()
    context = context_of(config, client, executor, forks=takes_forks(config))
    handler_for(context, lease_of(spec), **options)[0].run()
    (result,) = client.results
    return result


def stalled_process(config):
    started = Path(config.state).with_name("started")
    return psutil.Process(int(slurm.until(lambda: started.exists() and started.read_text())))


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
