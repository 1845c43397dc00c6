"""Carrying out an order on this machine, with no network."""

import base64
import glob
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.leases import MAX_CASE_BYTES, MAX_CASES, MAX_RESULT_BYTES, JobResult, JobSpec, SlotName
from gate.engine.profiles import PROFILES
from gate.engine.records import Run, Untested
from gate.engine.selection import matcher
from gate.runners.agent.workspace import checkout_for
from gate.runners.checkouts.sides import check_out
from gate.runners.checkouts.worktrees import scratch_for
from gate.runners.comparing import comparing
from gate.runners.comparing.request import Commits, CompareRequest, read_policy
from gate.runners.comparing.testing import test_side
from gate.runners.config import Config, read_config
from gate.runners.jobs import Job, Observer
from gate.runners.process import WorkerContext
from gate.runners.project import CONFIG_FILE, Project
from gate.runners.remote import Limits

BISECTION_PROBES = 500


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
    return comparing.compare(_request(order, origin, commits), context, observer)


def _run(order: JobSpec, origin: Project, context: WorkerContext, observer: Observer) -> Run:
    request = _request(order, origin, Commits(order.head, order.head, order.base or order.head))
    with scratch_for(origin.root) as scratch:
        policy, _ = read_policy(request, scratch.folder / "policy")
        side = check_out(scratch, origin, order.head, "head", context, borrowed=())
        tested = test_side(side, request, policy, observer, sweeps=lambda _: None)
        tested.end_workers()
    return tested.run


def _bisection(order: JobSpec, origin: Project, context: WorkerContext, observer: Observer) -> JobResult:
    from gate.runners.bisecting import commits

    job = Job(
        project=origin,
        suite=None,
        profile=PROFILES[order.profile],
        limits=Limits(origin.config.timeout_s, origin.config.compile_timeout_s),
        selection=order.selection,
    )
    request = commits.BisectRequest(
        good=order.base or "", bad=order.head, budget=BISECTION_PROBES, margins=_margins(order)
    )
    found = commits.bisect_commits(request, job, context, observer, keep=lambda _: None)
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
