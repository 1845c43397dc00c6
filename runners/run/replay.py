"""`gate replay`: one saved case, on any device."""

from dataclasses import dataclass, replace
from pathlib import Path

from gate.engine.api.declaration import Kernel
from gate.engine.cases import saved
from gate.engine.cases.saved import FailureEnvironment
from gate.engine.cases.vectors import TestVector
from gate.engine.errors import FindingKind, InfrastructureError, Interrupted, UsageError
from gate.engine.judging.judge import Finding
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.records import Outcome, Result, TestedDevice, Untested
from gate.engine.testing.reproduce import Reproducer
from gate.runners.config.project import BUNDLED, GGML, STATE_FOLDER, Project, ggml_suite
from gate.runners.external import run
from gate.runners.job import Job, Observer
from gate.runners.run.case_store import code_of, failure_environment
from gate.runners.run.plan import Test, plan_suite
from gate.runners.system import stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import git
from gate.runners.worker.references import WorkerReferences, vectors_of

_IN_THE_CLONE = "run `gate replay` in a clone of the project that it comes from"


@dataclass(frozen=True)
class Replayed:
    test: str
    device: TestedDevice
    outcome: Outcome
    reason: str | None = None
    repeated: int = 0
    runs: int = 0
    kind: FindingKind | None = None
    remarks: tuple[str, ...] = ()  # on how this differs from where the case failed


def project_of(path: Path) -> Project:
    """The project whose .gate folder holds the file, or else the one in the current folder."""
    folder = path.resolve().parent.parent
    return Project.containing(folder.parent if folder.name == STATE_FOLDER else Path.cwd())


def suite_of(path: Path, origin: saved.Origin, project: Project) -> str:
    """The suite that the case names. A file from elsewhere may only name one inside the project."""
    if origin.suite == BUNDLED:
        return BUNDLED
    is_local = path.resolve().parent == project.cases
    named = (project.root / origin.suite.removeprefix(f"{GGML}:")).resolve()
    may_load = is_local or named.is_relative_to(project.root)
    if origin.suite.startswith(GGML):
        if project.config.ggml and not is_local:  # the sender's build folder need not be named like ours
            return ggml_suite(project.root / project.config.ggml)
        if may_load and (named.is_dir() or project.config.build):
            return ggml_suite(named)
        raise UsageError(f"the case comes from a libggml build; name one with --ggml DIR, or {_IN_THE_CLONE}")
    if may_load and named.is_file():
        return str(named)
    default = project.suite()
    if default in (BUNDLED, None):
        advice = f"{_IN_THE_CLONE}, or name it with --suite"
        raise UsageError(f"the case's suite, {origin.suite!r}, is not here; {advice}")
    return str(default)


def build(job: Job, context: WorkerContext, observer: Observer) -> Result | None:
    """Run the project's build steps, so that the case runs on the current code. Returns their failure."""
    if not job.build or job.suite == BUNDLED:
        return None
    with job.project.noting_products():
        built = run.build(job, context, observer)
    if not built.complete:
        raise Interrupted
    return next(iter(built.results), None)


def replay(
    job: Job, suite: str, case: saved.SavedCase, context: WorkerContext, *, repeats: int
) -> tuple[list[Replayed], list[Untested]]:
    """Run the kernel that failed. On a backend with none of its name, run each for that op and type."""
    plan = plan_suite(job, suite, context)
    wanted = (case.case.op, case.case.type, case.origin.kind == "mismatch")
    candidates = [
        test for test in plan.tests if (test.kernel.op, test.type, test.must_match is not None) == wanted
    ]
    backends_with_the_name = {test.backend for test in candidates if test.kernel.name == case.origin.kernel}
    chosen = [
        test
        for test in candidates
        if test.kernel.name == case.origin.kernel
        or not (test.backend in backends_with_the_name or test.kernel.backend == case.origin.backend)
    ]
    if not chosen and not plan.untested:
        raise UsageError(_no_kernel(job, suite, case, plan.declarations.kernels))
    references = WorkerReferences(context, suite)
    factory = vectors_of(plan.declarations.catalog, case.case.op, case.case.type, references)
    vectors, code = case.vectors(factory), code_of(job.project, suite)
    try:
        replayed = []
        for test in chosen:
            subject = test.subject(factory, job.limits.case_s)
            result = replay_one(test, subject, vectors, repeats)
            if result.kind == "timeout" and case.origin.kind != "timeout":  # the machine may have stalled
                reason = f"it was {result.reason} once, and not on a retry"
                result = replay_one(test, subject, vectors, repeats)
                if result.outcome == "pass":
                    result = Replayed(result.test, result.device, "error", reason)
            if original := case.origin.failed_in:
                current = failure_environment(code, suite, test.backend.device)
                remarks = _differences(original, current)
                if result.outcome == "pass" and (caveat := _caveat(original, current, job.project)):
                    remarks.append(caveat)
                result = replace(result, remarks=tuple(remarks))
            replayed.append(result)
        return replayed, plan.untested
    finally:
        references.close()
        for backend in plan.backends:
            backend.finish()


def _no_kernel(job: Job, suite: str, case: saved.SavedCase, kernels: list[Kernel]) -> str:
    op, type = case.case.op, case.case.type
    name = "this libggml build" if suite.startswith(GGML) else job.project.portable_name(suite)
    backends = {kernel.backend for kernel in kernels if kernel.op == op and type in kernel.types}
    others = sorted(backends - job.backend_names)
    advice = f"; try --backend {' or '.join(others)}" if others else ""
    here = ", ".join(job.backends)
    return f"{name} has no {op} kernel for {type} named {case.origin.kernel} on {here}{advice}"


def replay_one(test: Test, subject: KernelUnderTest, vectors: list[TestVector], repeats: int) -> Replayed:
    device = stacks.identify(test.backend.device)
    try:
        if reason := _unsupported_reason(subject, vectors):
            return Replayed(test.id, device, "unsupported", reason)
        findings: list[Finding] = []
        runs = 0
        while runs < repeats and not any(earlier.kind == "timeout" for earlier in findings):
            if finding := subject.attempt_in_order(vectors):
                findings.append(finding)
            runs += 1
    except InfrastructureError as error:
        return Replayed(test.id, device, "error", str(error))
    if findings:
        first, count = findings[0], len(findings)
        outcome = Reproducer(vectors, first, repeated=count, reruns=runs).outcome
        return Replayed(test.id, device, outcome, first.message, count, runs, first.kind)
    if not subject.is_bounded(vectors[-1]):
        return Replayed(test.id, device, "unsupported", "its declared precision cannot hold this case")
    return Replayed(test.id, device, "pass", runs=runs)


def _unsupported_reason(subject: KernelUnderTest, vectors: list[TestVector]) -> str | None:
    if missing := subject.missing_features():
        return f"needs {', '.join(missing)}"
    if not all(subject.accepts(vector.case) for vector in vectors):
        return "the case is outside its declared limits or layouts"
    if not all(subject.has_room(vector.case) for vector in vectors):
        return "the case does not fit in the device's memory"
    return None


def where_it_failed(original: FailureEnvironment | None) -> str:
    if original is None:
        return "The file does not say where it failed, so a pass here does not confirm a fix."
    parts = [f"It failed on {original.card}", f"driver {original.driver}"]
    if original.commit:
        parts.append(f"at commit {_revision(original)}")
    if original.library:
        parts.append(f"in {original.library}")
    return ", ".join(parts) + "."


def _differences(original: FailureEnvironment, current: FailureEnvironment) -> list[str]:
    names = ("card", "driver", "compiler", "library")
    pairs = {name: (getattr(original, name), getattr(current, name)) for name in names}
    if original.commit != current.commit:
        pairs["commit"] = (_revision(original), _revision(current))
    lines = [
        f"The {name} differs: {here or 'unknown'} here, {there} where it failed"
        for name, (there, here) in pairs.items()
        if there and there != here
    ]
    is_edited = _revision(original) != _revision(current) or original.changes != current.changes
    if original.commit and original.commit == current.commit and is_edited:
        lines.append("It failed on this commit too, but the uncommitted changes differ")
    return lines


def _caveat(original: FailureEnvironment, current: FailureEnvironment, project: Project) -> str | None:
    """Why a pass here need not mean that the fault is gone."""
    start = "This pass does not confirm a fix"
    if (original.card, original.driver, original.compiler) != (
        current.card,
        current.driver,
        current.compiler,
    ):
        return f"{start}: replay it on the card, driver and compiler where it failed"
    if original.commit and git(project.root, "merge-base", "--is-ancestor", original.commit, "HEAD") is None:
        return f"{start}: {original.commit[:12]} is no ancestor of HEAD, which may never have had the fault"
    if original == current and original.commit and not original.dirty:
        return f"{start}: it failed at this same commit, on this card and driver"
    return None


def _revision(environment: FailureEnvironment) -> str:
    suffix = " with uncommitted changes" if environment.commit and environment.dirty else ""
    return environment.commit[:12] + suffix
