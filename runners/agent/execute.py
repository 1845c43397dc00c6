"""Executing a job spec on this machine, with no network, and preparing its result for the server."""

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
from gate.engine.records import JUDGED, Run, Untested
from gate.engine.selection import matcher
from gate.runners.agent.repository import checkout_for, with_anchor
from gate.runners.agent.spool import SpooledJob
from gate.runners.benchmark.session import Margins
from gate.runners.bisect.anchor import Anchor
from gate.runners.checkout.revision import Builder
from gate.runners.checkout.worktrees import scratch_for
from gate.runners.compare import compare
from gate.runners.compare.baseline import build_and_test
from gate.runners.compare.request import Commits, CompareRequest, read_policy
from gate.runners.config.load import read_config
from gate.runners.config.project import CONFIG_FILE, Project
from gate.runners.config.schema import Config
from gate.runners.job import Job, Observer
from gate.runners.parsers.results import shorten
from gate.runners.system import cache, environment
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits

MAX_ERROR_CHARS = 10_000
BISECTION_PROBES = 500


def anonymous(text: str) -> str:
    """The text without this machine's name and folders, or a compute node's name as Slurm prints it."""
    host = re.escape(socket.gethostname().partition(".")[0])
    text = re.sub(rf"(?<![\w-]){host}(?:\.[\w-]+)*(?![\w-])", "HOST", text, flags=re.I)
    text = re.sub(r"(?<=JOB )(\d+ ON )\S+|(slurmstepd-)[\w.-]+", r"\1\2HOST", text)
    text = re.sub(rf"{re.escape(str(Path.home()))}(?![\w/-])", "~", text) if Path.home().name else text
    return environment.scrub(environment.without_folders(text), Path("/"))


def failure(cause: object) -> JobResult:
    return JobResult(error=shorten(anonymous(str(cause)), MAX_ERROR_CHARS))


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


def answer_of(job: SpooledJob) -> JobResult:
    """The job's result. Raises InfrastructureError if it is unreadable, or for another commit."""
    if job.output.stat().st_size > MAX_RESULT_BYTES:
        raise InfrastructureError(f"the job's result is larger than {MAX_RESULT_BYTES >> 20} MiB")
    try:
        result = JobResult.model_validate_json(job.output.read_bytes())
    except ValidationError as error:
        raise InfrastructureError(f"the job's result cannot be read: {error.errors()[0]['msg']}") from None
    if not (run := result.run):
        return result if result.bisection else failure(result.error or "the job's result is empty")
    if run.commit != job.lease.order.head:
        raise InfrastructureError("the job's result is for the wrong commit")
    return result


def with_supplies(result: JobResult, supplied: Mapping[str, object]) -> JobResult:
    """Record in the run, and in its base, the `setup` and `assets` that the runner supplied."""
    if not (run := result.run):
        return result
    base = run.base and run.base.model_copy(update=supplied)
    return result.model_copy(update={"run": run.model_copy(update={**supplied, "base": base})})


def summary(result: JobResult) -> str:
    """A summary for the terminal, without any control characters that the job printed."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in _summary(result))[:MAX_ERROR_CHARS]


def _summary(result: JobResult) -> str:
    if run := result.run:
        if run.failed or not run.gaps:
            return "failed" if run.failed else "passed"
        # An error is the machine's, such as a missing compiler, so its owner must see the cause.
        cause = next((f" ({test.reason})" for test in run.results if test.outcome == "error"), "")
        return f"no answer: {run.gaps[0].message}{cause}"
    if result.bisection:
        return f"the culprit is {result.bisection.get('culprit') or 'not known'}"
    return f"no answer: {result.error}"


def execute(
    spec: JobSpec, source: Path, assets: Mapping[str, Path], context: WorkerContext, observer: Observer
) -> JobResult:
    """`source` is a repository that holds the commits. Whatever prevents an answer is the result's error."""
    try:
        matcher(spec.selection)
        if spec.kind == "drift" and not spec.base:
            spec = with_anchor(spec, source)
        if spec.kind != "run" and not spec.base:
            raise UsageError(f"a {spec.kind} job needs a base commit")
        with checkout_for(spec, source, assets) as root:
            origin = _origin(root, assets)
            context = replace(context, root=root, extra_env=(*context.extra_env, *origin.config.env))
            if spec.kind == "bisect":
                return _bisection(spec, origin, context, observer)
            run_job = {"compare": _comparison, "run": _run, "drift": _drift}[spec.kind]
            run = run_job(spec, origin, context, observer)
            files = [each.failure.file for r in run.results for each in (r, *r.further) if each.failure]
            return _with_cases(JobResult(run=_filed_as(_requiring(run, spec.backends), spec)), origin, files)
    except Interrupted:
        return JobResult(error="the job was interrupted")
    except (UsageError, InfrastructureError, OSError) as error:
        return JobResult(error=shorten(environment.scrub(str(error), context.root), MAX_ERROR_CHARS))


def _filed_as(run: Run, spec: JobSpec) -> Run:
    """Add the job's repository and event. A pull request's base need not be on the main branch."""
    named = {"repository": spec.repository, "branch": None}
    base = run.base and run.base.model_copy(
        update=named | {"event": "main" if spec.event == "main" else "branch", "pr": None}
    )
    return run.model_copy(update=named | {"event": spec.event, "pr": spec.pr, "base": base})


def _origin(root: Path, assets: Iterable[str]) -> Project:
    try:
        config = read_config(root / CONFIG_FILE)
    except UsageError:  # the change may be the one that fixes it, and the run reports it
        config = Config()
    if missing := [pattern for pattern in config.assets if not any(root.glob(pattern))]:
        raise UsageError(f"{CONFIG_FILE} needs the asset {missing[0]}, which this runner does not supply")
    return Project(root, config.model_copy(update={"assets": [*config.assets, *map(glob.escape, assets)]}))


def _job(spec: JobSpec, origin: Project) -> Job:
    limits = Limits(origin.config.timeout_s, origin.config.compile_timeout_s)
    profile = PROFILES[spec.profile]
    return Job(project=origin, suite=None, profile=profile, limits=limits, selection=spec.selection)


def _margins(spec: JobSpec) -> Margins:
    return {(card, name): margins[name] for card, margins in spec.margins.items() for name in margins}


def _comparison(spec: JobSpec, origin: Project, context: WorkerContext, observer: Observer) -> Run:
    request = CompareRequest(
        job=_job(spec, origin),
        commits=Commits.named(origin.root, spec.base or "", spec.head),
        cards=max(spec.cards, origin.config.compare.cards),
        accepted=tuple(spec.accepted),
        margins=_margins(spec),
    )
    return compare.run_comparison(request, context, observer)


def _run(spec: JobSpec, origin: Project, context: WorkerContext, observer: Observer) -> Run:
    """Test one commit, under the base's policy if the job has a base."""
    job = _job(spec, origin)
    # Its build is kept, since the next pull request will be much like it.
    with scratch_for(origin.root, fixed_path=True) as worktrees:
        policy, _ = read_policy(origin, spec.base or spec.head, spec.head, worktrees.folder)
        builder = Builder(worktrees, context, observer, project_cache=cache.project_cache(spec.repository))
        tested = build_and_test(builder, spec.head, "head", job, policy)
        tested.end_workers()
    return tested.run


def _drift(spec: JobSpec, origin: Project, context: WorkerContext, observer: Observer) -> Run:
    from gate.runners.bisect.drift import DriftRequest, check_drift

    anchor = Anchor(spec.base or "", spec.drift.anchor or f"{spec.base:.7}")
    request = DriftRequest(
        job=_job(spec, origin), anchor=anchor, head=spec.head, cards=spec.cards, margins=_margins(spec)
    )
    return check_drift(request, context, observer)


def _bisection(spec: JobSpec, origin: Project, context: WorkerContext, observer: Observer) -> JobResult:
    from gate.runners.bisect.commits import BisectRequest, bisect_commits

    request = BisectRequest(
        good=spec.base or "", bad=spec.head, budget=BISECTION_PROBES, margins=_margins(spec)
    )
    bisection = bisect_commits(request, _job(spec, origin), context, observer, keep=lambda _: None)
    files = [bisection.failure.case] if bisection.failure else []
    return _with_cases(JobResult(bisection=bisection.model_dump(mode="json")), origin, files)


def _requiring(run: Run, backends: list[str]) -> Run:
    """Mark these backends as required. Unlike --backend, this leaves the other backends in."""
    if not run.complete or run.failed_build or run.affects_nothing:
        return run
    ran = {r.backend for r in run.results if r.outcome in JUDGED or r.unaffected} | {
        run.stack_of(b).backend for b in run.benchmarks
    }
    idle = [backend for backend in dict.fromkeys(backends) if backend not in ran]
    untested = {backend: Untested(backend=backend, reason="no test was judged there") for backend in idle}
    untested |= {part.backend: part for part in run.untested if part.backend in idle}
    required = [part.model_copy(update={"required": True}) for part in untested.values()]
    others = [part for part in run.untested if part.backend not in idle]
    return run.model_copy(update={"untested": others + required})


def _with_cases(result: JobResult, origin: Project, files: Iterable[str | None]) -> JobResult:
    """Attach as many saved cases as the server accepts, the smallest first."""
    paths = {origin.cases / Path(file).name for file in files if file}
    sizes = {path: path.stat().st_size for path in paths if path.is_file() and _is_valid_name(path.name)}
    room, cases = MAX_RESULT_BYTES * 0.9 - len(result.model_dump_json()), {}
    for path in sorted(sizes, key=lambda path: (sizes[path], path))[:MAX_CASES]:
        room -= sizes[path] * 4 / 3
        if sizes[path] <= MAX_CASE_BYTES and room > 0:
            cases[path.name] = base64.b64encode(path.read_bytes()).decode()
    return result.model_copy(update={"cases": cases})


def _is_valid_name(text: str) -> bool:
    """One case with an odd name must not make the whole result unreadable."""
    try:
        return bool(TypeAdapter[str](SlotName).validate_python(text))
    except ValidationError:
        return False
