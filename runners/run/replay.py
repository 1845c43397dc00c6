"""`gate replay`: one saved case, on any device."""

from dataclasses import dataclass, replace
from pathlib import Path

from gate.engine.api.declaration import Kernel
from gate.engine.cases import saved
from gate.engine.cases.vectors import TestVector
from gate.engine.errors import FindingKind, InfrastructureError, Interrupted, UsageError
from gate.engine.judging.judge import Finding
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.records import Outcome, Result, TestedDevice, Untested
from gate.engine.testing.reproduce import Reproducer
from gate.runners.config.project import BUNDLED, GGML, STATE_FOLDER, Project, ggml_suite
from gate.runners.external import run
from gate.runners.job import Job, Observer
from gate.runners.run.case_store import circumstances, code_of, differences, doubt_of_a_fix
from gate.runners.run.plan import Test, plan_suite
from gate.runners.system import stacks
from gate.runners.system.environment import WorkerContext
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
    """The project in whose own folder the file lies; for one from elsewhere, the project here."""
    folder = path.resolve().parent.parent
    return Project.containing(folder.parent if folder.name == STATE_FOLDER else Path.cwd())


def suite_of(path: Path, origin: saved.Origin, project: Project) -> str:
    """The suite that the case names. A stranger's file may only name one inside the project."""
    if origin.suite == BUNDLED:
        return BUNDLED
    is_ours = path.resolve().parent == project.cases
    named = (project.root / origin.suite.removeprefix(f"{GGML}:")).resolve()
    may_load = is_ours or named.is_relative_to(project.root)
    if origin.suite.startswith(GGML):
        if project.config.ggml and not is_ours:  # a stranger's build folder need not be named like ours
            return ggml_suite(project.root / project.config.ggml)
        if may_load and (named.is_dir() or project.config.build):
            return ggml_suite(named)
        raise UsageError(f"the case comes from a libggml build; name one with --ggml DIR, or {_IN_THE_CLONE}")
    if may_load and named.is_file():
        return str(named)
    if (own := project.suite()) in (BUNDLED, None):
        raise UsageError(
            f"the case's suite, {origin.suite!r}, is not here; {_IN_THE_CLONE}, or name it with --suite"
        )
    return str(own)


def build(job: Job, context: WorkerContext, observer: Observer) -> Result | None:
    """Run the project's build steps, so that the case meets today's code. Returns their failure."""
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
    tests, untested = plan.tests, plan.untested
    wanted = (case.case.op, case.case.type, case.origin.kind == "mismatch")
    alike = [test for test in tests if (test.kernel.op, test.type, test.twin is not None) == wanted]
    namesakes = {test.backend for test in alike if test.kernel.name == case.origin.kernel}
    chosen = [
        test
        for test in alike
        if test.kernel.name == case.origin.kernel
        or not (test.backend in namesakes or test.kernel.backend == case.origin.backend)
    ]
    if not chosen and not untested:
        raise UsageError(_no_kernel(job, suite, case, plan.declarations.kernels))
    reference = WorkerReferences(context, suite)
    maker = vectors_of(plan.declarations.catalog, case.case.op, case.case.type, reference)
    vectors, code = case.vectors(maker), code_of(job.project, suite)
    try:
        replayed = []
        for test in chosen:
            subject = test.subject(maker, job.limits.case_s)
            one = replay_one(test, subject, vectors, repeats)
            if one.kind == "timeout" and case.origin.kind != "timeout":
                one = _unless_a_stall(one, replay_one(test, subject, vectors, repeats))
            now = circumstances(code, suite, test.backend.device)
            replayed.append(_with_remarks(one, case.origin.failed_in, now, job.project))
        return replayed, untested
    finally:
        reference.close()
        for backend in plan.backends:
            backend.finish()


def _unless_a_stall(timeout: Replayed, retry: Replayed) -> Replayed:
    if retry.outcome != "pass":
        return retry
    return Replayed(
        timeout.test, timeout.device, "error", f"it was {timeout.reason} once, and not on a retry"
    )


def _with_remarks(
    one: Replayed, then: saved.FailureEnvironment | None, now: saved.FailureEnvironment, project: Project
) -> Replayed:
    if then is None:
        return one
    doubt = doubt_of_a_fix(then, now, project) if one.outcome == "pass" else None
    return replace(one, remarks=(*differences(then, now), *filter(None, [doubt])))


def _no_kernel(job: Job, suite: str, case: saved.SavedCase, kernels: list[Kernel]) -> str:
    op, type = case.case.op, case.case.type
    name = "this libggml build" if suite.startswith(GGML) else job.project.portable_name(suite)
    others = sorted(
        {one.backend for one in kernels if one.op == op and type in one.types} - job.backend_names
    )
    advice = f"; try --backend {' or '.join(others)}" if others else ""
    here = ", ".join(job.backends)
    return f"{name} has no {op} kernel for {type} named {case.origin.kernel} on {here}{advice}"


def replay_one(test: Test, subject: KernelUnderTest, vectors: list[TestVector], repeats: int) -> Replayed:
    device = stacks.identify(test.backend.device)
    try:
        if reason := _why_not(subject, vectors):
            return Replayed(test.id, device, "unsupported", reason)
        findings: list[Finding] = []
        runs = 0
        while runs < repeats and not any(found.kind == "timeout" for found in findings):
            findings += filter(None, [subject.attempt_in_order(vectors)])
            runs += 1
    except InfrastructureError as outage:
        return Replayed(test.id, device, "error", str(outage))
    if findings:
        evidence = Reproducer(vectors, findings[0], repeated=len(findings), reruns=runs)
        return Replayed(
            test.id, device, evidence.outcome, findings[0].message, len(findings), runs, findings[0].kind
        )
    if not subject.is_bounded(vectors[-1]):
        return Replayed(test.id, device, "unsupported", "its declared precision cannot hold this case")
    return Replayed(test.id, device, "pass", runs=runs)


def _why_not(subject: KernelUnderTest, vectors: list[TestVector]) -> str | None:
    if missing := subject.missing_features():
        return f"needs {', '.join(missing)}"
    if not all(subject.accepts(vector.case) for vector in vectors):
        return "the case is outside its declared limits or layouts"
    if not all(subject.has_room(vector.case) for vector in vectors):
        return "the case does not fit in the device's memory"
    return None
