"""What a runner adds to a job's answer, and what it keeps out of it.

Carrying out an order on this machine, with no network.
"""

import base64
import glob
import hashlib
import re
import socket
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from gate.engine.case import PROFILES
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.gating.jobs import MAX_CASE_BYTES, MAX_CASES, MAX_RESULT_BYTES, JobResult, JobSpec, SlotName
from gate.engine.records import Run, Untested
from gate.engine.selection import matcher
from gate.runners.agent.repository import checkout_for
from gate.runners.agent.spool import SpooledJob
from gate.runners.checkout.revision import check_out
from gate.runners.checkout.worktrees import scratch_for
from gate.runners.compare import compare
from gate.runners.compare.baseline import test_side
from gate.runners.compare.request import Commits, CompareRequest, read_policy
from gate.runners.config.load import read_config
from gate.runners.config.project import CONFIG_FILE, Project
from gate.runners.config.schema import Config
from gate.runners.job import Job, Observer
from gate.runners.system import environment
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits

MAX_ERROR_CHARS = 4000


BISECTION_PROBES = 500


def anonymous(text: str) -> str:
    """Without this machine's name and folders, or a compute node's name as Slurm prints it."""
    host = re.escape(socket.gethostname().partition(".")[0])
    text = re.sub(rf"(?<![\w-]){host}(?:\.[\w-]+)*(?![\w-])", "HOST", text, flags=re.I)
    text = re.sub(r"(?<=JOB )(\d+ ON )\S+|(slurmstepd-)[\w.-]+", r"\1\2HOST", text)
    text = re.sub(rf"{re.escape(str(Path.home()))}(?![\w/-])", "~", text) if Path.home().name else text
    return environment.scrub(environment.without_folders(text), Path("/"))


def failure(cause: object) -> JobResult:
    return JobResult(error=anonymous(str(cause)).strip()[:MAX_ERROR_CHARS])


def asset_hashes(assets: Mapping[str, str | Path]) -> dict[str, str]:
    return {path: _hash_of(Path(file)) for path, file in assets.items()}


def _hash_of(path: Path) -> str:
    if not path.is_dir():
        stat = path.stat()
        return _file_hash(path, stat.st_size, stat.st_ctime_ns)
    files = sorted(file for file in path.rglob("*") if file.is_file())
    listing = "".join(f"{_hash_of(file)}  {file.relative_to(path)}\n" for file in files)
    return hashlib.sha256(listing.encode(errors="replace")).hexdigest()


@lru_cache(maxsize=100_000)
def _file_hash(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def answer_of(held: SpooledJob) -> JobResult:
    """The job's output. Raises Outage if it is no answer to the order."""
    if held.output.stat().st_size > MAX_RESULT_BYTES:
        raise InfrastructureError(f"the job's result is larger than {MAX_RESULT_BYTES >> 20} MiB")
    try:
        result = JobResult.model_validate_json(held.output.read_bytes())
    except ValidationError as error:
        raise InfrastructureError(f"the job's result cannot be read: {error.errors()[0]['msg']}") from None
    if not (run := result.run):
        return result if result.bisection else failure(result.error or "the job's result is empty")
    if run.commit != held.lease.order.head:
        raise InfrastructureError("the job's result is not for the commit that was ordered")
    return result


def with_supplies(result: JobResult, supplied: Mapping[str, object]) -> JobResult:
    """`supplied` has a run's `setup` and `assets`."""
    if not (run := result.run):
        return result
    base = run.base and run.base.model_copy(update=supplied)
    return result.model_copy(update={"run": run.model_copy(update={**supplied, "base": base})})


def summary(result: JobResult) -> str:
    """For a terminal, which a job's own words must not steer."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in _summary(result))[:MAX_ERROR_CHARS]


def _summary(result: JobResult) -> str:
    if run := result.run:
        # An error is the machine's, such as a missing compiler, so its owner must see the cause.
        cause = next((f" ({one.reason})" for one in run.results if one.outcome == "error"), "")
        return (
            "failed" if run.failed else f"no answer: {run.gaps[0].message}{cause}" if run.gaps else "passed"
        )
    if result.bisection:
        return f"the culprit is {result.bisection.get('culprit') or 'not known'}"
    return f"no answer: {result.error}"


def execute(
    order: JobSpec, source: Path, assets: Mapping[str, Path], context: WorkerContext, observer: Observer
) -> JobResult:
    """`source` is a repository that holds the commits. Whatever prevents an answer is the result's error."""
    try:
        matcher(order.selection)
        if order.kind != "run" and not order.base:
            raise UsageError(f"an order to {order.kind} needs a base")
        with checkout_for(order, source, assets) as root:
            origin = _origin(root, assets)
            context = replace(context, root=root, extra_env=(*context.extra_env, *origin.config.env))
            if order.kind == "bisect":
                return _bisection(order, origin, context, observer)
            run = (_comparison if order.kind == "compare" else _run)(order, origin, context, observer)
            files = [one.failure.file for one in run.results if one.failure]
            return _with_cases(JobResult(run=filed_as(_requiring(run, order.backends), order)), origin, files)
    except Interrupted:
        return JobResult(error="the job was interrupted")
    except (UsageError, InfrastructureError, OSError) as error:
        return JobResult(error=context.clean(error))


def filed_as(run: Run, order: JobSpec) -> Run:
    """A pull request's base need not be on the main branch, and an order does not say."""
    named = {"repository": order.repository, "branch": None}
    base = run.base and run.base.model_copy(
        update=named | {"event": "main" if order.event == "main" else "branch", "pr": None}
    )
    return run.model_copy(update=named | {"event": order.event, "pr": order.pr, "base": base})


def _origin(root: Path, assets: Iterable[str]) -> Project:
    try:
        config = read_config(root / CONFIG_FILE)
    except UsageError:  # the change may be the one that mends it, and the run reports it
        config = Config()
    if missing := [pattern for pattern in config.assets if not any(root.glob(pattern))]:
        raise UsageError(f"{CONFIG_FILE} needs the asset {missing[0]}, which this runner does not supply")
    return Project(root, config.model_copy(update={"assets": [*config.assets, *map(glob.escape, assets)]}))


def _request(order: JobSpec, origin: Project, commits: Commits) -> CompareRequest:
    return CompareRequest(
        origin=origin,
        commits=commits,
        profile=PROFILES[order.profile],
        selection=order.selection,
        cards=max(order.cards, origin.config.compare.cards),
        accepted=tuple(order.accepted),
        margins=_margins(order),
    )


def _margins(order: JobSpec) -> dict[tuple[str, str], float]:
    return {(card, cell): one for card, cells in order.margins.items() for cell, one in cells.items()}


def _comparison(order: JobSpec, origin: Project, context: WorkerContext, observer: Observer) -> Run:
    commits = Commits.named(origin.root, order.base or "", order.head)
    return compare.run_comparison(_request(order, origin, commits), context, observer)


def _run(order: JobSpec, origin: Project, context: WorkerContext, observer: Observer) -> Run:
    request = _request(order, origin, Commits(order.head, order.head, order.base or order.head))
    with scratch_for(origin.root) as scratch:
        policy, _ = read_policy(request, scratch.folder / "policy")
        side = check_out(scratch, origin, order.head, "head", context, borrowed=())
        tested = test_side(side, request, policy, observer, sweeps=lambda _: None)
        tested.end_workers()
    return tested.run


def _bisection(order: JobSpec, origin: Project, context: WorkerContext, observer: Observer) -> JobResult:
    from gate.runners.bisect.commits import BisectRequest, bisect_commits

    job = Job(
        project=origin,
        suite=None,
        profile=PROFILES[order.profile],
        limits=Limits(origin.config.timeout_s, origin.config.compile_timeout_s),
        selection=order.selection,
    )
    request = BisectRequest(
        good=order.base or "", bad=order.head, budget=BISECTION_PROBES, margins=_margins(order)
    )
    found = bisect_commits(request, job, context, observer, keep=lambda _: None)
    files = [found.failure.case] if found.failure else []
    return _with_cases(JobResult(bisection=found.model_dump(mode="json")), origin, files)


def _requiring(run: Run, backends: list[str]) -> Run:
    """Unlike --backend, these leave the other backends in."""
    ran = {one.backend for one in run.judged} | {run.stack_of(cell).backend for cell in run.benchmarks}
    idle = [backend for backend in dict.fromkeys(backends) if backend not in ran]
    if not run.complete or any(result.test == "build" for result in run.results):
        return run
    untested = {backend: Untested(backend=backend, reason="no test was judged there") for backend in idle}
    untested |= {one.backend: one for one in run.untested if one.backend in idle}
    owed = [one.model_copy(update={"required": True}) for one in untested.values()]
    return run.model_copy(update={"untested": [u for u in run.untested if u.backend not in idle] + owed})


def _with_cases(result: JobResult, origin: Project, files: Iterable[str | None]) -> JobResult:
    """As many as the server takes, the smallest first."""
    paths = {origin.cases / Path(file).name for file in files if file}
    sizes = {path: path.stat().st_size for path in paths if path.is_file() and _is_a_name(path.name)}
    room, cases = MAX_RESULT_BYTES * 0.9 - len(result.model_dump_json()), {}
    for path in sorted(sizes, key=lambda path: (sizes[path], path))[:MAX_CASES]:
        room -= sizes[path] * 4 / 3
        if sizes[path] <= MAX_CASE_BYTES and room > 0:
            cases[path.name] = base64.b64encode(path.read_bytes()).decode()
    return result.model_copy(update={"cases": cases})


def _is_a_name(text: str) -> bool:
    """One case with an odd name must not make the whole result unreadable."""
    try:
        return bool(TypeAdapter[str](SlotName).validate_python(text))
    except ValidationError:
        return False
