"""A server's database with made-up runs and jobs: a public repository, and a private one."""

from dataclasses import dataclass
from functools import cached_property

from sqlalchemy import update

from gate.db import runs
from gate.db.connection import Database, database_url
from gate.db.server import jobs, repositories, runners, tables, targets
from gate.db.server.tables import Now
from gate.engine.case import Case
from gate.engine.gating.jobs import HardwareConfig, JobSpec, Offer, Slot
from gate.engine.records import Failure, Result
from gate.engine.records.benchmark import Sweep
from gate.engine.records.comparison import Change, Comparison
from gate.server.app import create_app
from gate.server.context import ServerSettings, Service
from tests.support.records import on, run_of, timing

PUBLIC, PRIVATE = "team/kernels", "hush/secret"
PR_HEAD, QUEUED_HEAD, PRIVATE_HEAD = "a" * 40, "b" * 40, "c" * 40
HOSTILE = "<img src=x onerror=alert(1)>\"'/../?#%{{7*7}}</td><script>"
HOSTILE_RUN = HOSTILE[:40]
CASE, PRIVATE_CASE = "to_f16-F16-7c1e90ab.npz", "secret_kernel-F16-00ff00ff.npz"
SOFTWARE = {"kind": "software", "driver_family": "Mesa", "driver": "22.3.6"}


@dataclass
class PageData:
    service: Service
    tokens: dict[str, str]

    @cached_property
    def app(self):
        return create_app(self.service)

    def add(self, *made):
        runs.store_all(self.service.database, made)

    def bearer(self, name):
        return {"Authorization": f"Bearer {self.tokens[name]}"}


def empty(url, **settings):
    service = Service.open(
        ServerSettings(repositories=(PUBLIC, PRIVATE), **settings),
        Database(database_url(str(url)), pooled=True),
    )
    with service.database.writing() as connection:
        repositories.record_poll(connection, PUBLIC, private=False, default_branch="main")
        made = {
            "reader": runners.create_token(connection, "ada", "reader"),
            "narrow": runners.create_token(connection, "bob", "reader", [PUBLIC]),
            "runner": runners.create_token(connection, "lab-1", "runner"),
            "hidden": runners.create_token(connection, "secret-box", "runner"),
        }
    return PageData(service, made)


def filled(url, **settings):
    world = empty(url, **settings)
    world.add(*_main(), comparison(), _hostile(), _private())
    with world.service.database.writing() as connection:
        repositories.store_cases(connection, PUBLIC, {CASE: b"public case"})
        repositories.store_cases(connection, PRIVATE, {PRIVATE_CASE: b"private case"})
        runner(connection, world.tokens["runner"], PUBLIC, on("lavapipe", **SOFTWARE))
        runner(connection, world.tokens["hidden"], PRIVATE, on("Secret Card"))
        tested = pull(connection, PUBLIC, 27, PR_HEAD)
        job(connection, tested, on(), state="done", run="compared", finished_s=Now())
        waiting = pull(connection, PUBLIC, 28, QUEUED_HEAD)
        job(connection, waiting, on("lavapipe", **SOFTWARE))
        job(connection, waiting, on(HOSTILE), state="error", error=HOSTILE, finished_s=Now())
        job(connection, pull(connection, PRIVATE, 3, PRIVATE_HEAD), on("Secret Card"))
    return world


def failed(test, file, reason="out[3] is 1.0, allowed 1.001 to 1.001"):
    failure = Failure(
        kind="wrong_value",
        case=Case("convert", "F16", {"count": 4}),
        shrunk=True,
        repeated=3,
        reruns=3,
        file=f".gate/failures/{file}",
        diagnosis=["The output equals the input rounded toward zero."],
    )
    where = {"backend": "vulkan", "device": "vulkan:0"}
    return Result(test=test, outcome="fail", cases=9, reason=reason, failure=failure, **where)


def _main():
    for commit, speed in enumerate([1010, 1004, 1016, 962, 965], 1):
        outcomes = {"softmax": "pass", "rms_norm": "fail" if commit > 3 else "pass"}
        timings = [timing(speed), timing(speed / 9 + commit, "decode")]
        yield run_of(outcomes, id=f"main{commit}", commit=commit, event="main", benchmarks=timings)
    yield run_of({"softmax": "pass"}, commit=5, event="main", devices=on("lavapipe", **SOFTWARE))
    yield run_of({"softmax": "error"}, commit=5, event="main", card="A100", source="reported")


def comparison():
    def benchmark(batch, change, verdict):
        return timing(
            1000 * (1 + change),
            f"matmul batch={batch}",
            base_value=1000,
            change=change,
            interval=(change - 0.004, change + 0.006),
            verdict=verdict,
            blocking=verdict == "slower",
            sweep="matmul",
            axes={"type": "Q4_0", "batch": str(batch)},
        )

    base = run_of({"softmax": "pass", "to_f16": "pass", "gelu": "pass"}, id="base", commit=3, event="main")
    head = run_of({"softmax": "pass"}, id="compared", commit=10, event="pr", pr=27, base=base)
    changes = [
        Change(test="to_f16", device="vulkan:0", kind="new_failure", reason="it passes on the base"),
        Change(test="gelu", device="vulkan:0", kind="vanished", reason="the head does not declare it"),
    ]
    sweeps = [Sweep(name="matmul", verdict="mixed", worst="matmul batch=8")]
    return head.model_copy(
        update={
            "results": [*head.results, failed("to_f16", CASE)],
            "benchmarks": [
                benchmark(1, 0.001, "same"),
                benchmark(8, -0.05, "slower"),
                benchmark(512, 0.12, "faster"),
            ],
            "comparison": Comparison(base_commit=base.commit, changes=changes, sweeps=sweeps),
        }
    )


def _hostile():
    made = run_of({}, id=HOSTILE_RUN, commit=5, event="main", card=HOSTILE, driver=HOSTILE, suite=HOSTILE)
    results = [failed(HOSTILE, "$(reboot) <b>.npz", f"{HOSTILE}\n\x1b[2J\u202e{HOSTILE}")]
    return made.model_copy(update={"results": results, "benchmarks": [timing(1, HOSTILE)]})


def _private():
    made = run_of({}, id="private", commit=12, repository=PRIVATE, event="main", card="Secret Card")
    return made.model_copy(update={"results": [failed("secret_kernel", PRIVATE_CASE)]})


def runner(connection, secret, repository, devices):
    slot = Slot(name="0", stacks=[device.stack for device in devices])
    offer = Offer(gate_version="0.1.0", repositories=[repository], takes_forks=True, slots=[slot])
    runners.record_offer(connection, runners.find_token(connection, secret).number, offer)


def pull(connection, repository, pr, head, *, fork=False):
    values = {
        "base": "3" * 40,
        "fork": fork,
        "state": "current",
        "policy": {"required": [{"card": "RTX 2080 Ti"}]},
    }
    return targets.put(connection, repository, "pr", head, pr=pr, branch="main", **values)


def job(connection, target, devices, *, kind="compare", **fields):
    spec = JobSpec(kind=kind, repository=target.repository, head=target.head, base=target.base, pr=target.pr)
    row = jobs.add(connection, spec, HardwareConfig((devices[0].stack,)), target=target.number, queue_s=3600)
    statement = update(tables.jobs).where(tables.jobs.c.number == row.number)
    connection.execute(statement.values(created_s=Now() - 300, **fields))
