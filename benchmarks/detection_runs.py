"""Running one suite of the corpus under one method and seed."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from peers import PEERS, Peer, unpoisoned_buffer
from threadpoolctl import threadpool_limits

from gate.engine.case import SMOKE, Case
from gate.engine.cases.generate import PlannedCase, plan
from gate.engine.cases.vectors import TestVector, VectorFactory
from gate.engine.errors import InfrastructureError
from gate.engine.judging.judge import Finding, judge
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.testing.trial import Trial
from gate.runners.config.project import Project
from gate.runners.job import Job
from gate.runners.run.plan import plan_suite
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits

CORPUS = Path(__file__).resolve().parent / "corpus"
METHODS = ("gate", *PEERS)
SETS = ("faulty", "held_out", "correct")
HANG_TIMEOUT_S = 3.0  # for kernels that are labelled as hanging

# "noise": another method rejected only outputs within gate's worst-case bound, so mostly for rounding.
Detection = Literal["alarm", "noise", "pass", "no_answer"]


@dataclass(frozen=True)
class SuiteRun:
    suite: Path
    method: str
    seed: int
    backends: tuple[str, ...] = ()
    selection: str = ""


@dataclass(frozen=True)
class Score:
    set: str
    test: str
    method: str
    seed: int
    device: str
    verdict: Detection
    detail: str
    duration_s: float

    @property
    def kind(self) -> str:
        label, dot, _ = self.test.rpartition("/")[2].partition(".")
        return label if dot else "unlabelled"


def suites(*sets: str) -> list[Path]:
    return [path for name in sets for path in sorted(CORPUS.glob(f"{name}*.py"))]


def planned_in(folder: Path, suite: Path, backends: tuple[str, ...] = (), selection: str = "") -> Any:
    job = Job(
        project=Project.containing(folder),
        suite=str(suite),
        profile=SMOKE,
        limits=Limits(),
        backends=backends,
        selection=selection,
    )
    return plan_suite(job, str(suite), WorkerContext(folder))


def run(task: SuiteRun) -> list[Score]:
    """Each task has its own workers, so no method meets state that another left in a kernel."""
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        planned = planned_in(Path(folder), task.suite, task.backends, task.selection)
        scores, vectors, cases = [], None, []
        try:
            for test in sorted(planned.tests, key=lambda test: (test.kernel.op, test.type)):
                if not vectors or (vectors.op.name, vectors.fmt.name) != (test.kernel.op, test.type):
                    vectors = VectorFactory(planned.declarations.catalog, test.kernel.op, test.type)
                    cases = plan(vectors.op, vectors.fmt, SMOKE, task.seed)
                timeout_s = HANG_TIMEOUT_S if test.kernel.name.startswith("watchdog.") else Limits().case_s
                if not test.must_match:
                    subject = KernelUnderTest(test.kernel, test.backend, vectors, timeout_s)
                    scores.append(_score(task, subject, cases))
        finally:
            for backend in planned.backends:
                backend.finish()
    return scores


def _score(task: SuiteRun, subject: KernelUnderTest, cases: list[PlannedCase]) -> Score:
    started = time.monotonic()
    try:
        if task.method == "gate":
            verdict, detail = by_gate(subject, cases)
        else:
            verdict, detail = _by_peer(PEERS[task.method], subject, task.seed, sum(c.repeats for c in cases))
    except InfrastructureError as error:
        verdict, detail = "no_answer", str(error)
    return Score(
        set=next(name for name in SETS if task.suite.name.startswith(name)),
        test=subject.test_id,
        method=task.method,
        seed=task.seed,
        device=subject.backend.device.name,
        verdict=verdict,
        detail=detail.replace(f"{CORPUS}/", ""),
        duration_s=round(time.monotonic() - started, 2),
    )


class _FirstFinding(Exception):
    def __init__(self, vector: TestVector, finding: Finding) -> None:
        self.answer = _fault(vector, finding)


def _fault(vector: TestVector, finding: Finding) -> tuple[Detection, str]:
    """A kernel that does not compile is a mistake in the corpus, so it does not count as caught."""
    broken = finding.kind in ("compile_error", "unsupported")
    return "no_answer" if broken else "alarm", f"{finding.kind}: {finding.message} ({vector.case})"


class _UntilFirstFinding(KernelUnderTest):
    """Ends a trial before its shrinking and diagnosis, which cannot turn a failure into a pass."""

    def attempt(self, vector: TestVector) -> Finding | None:
        if (finding := super().attempt(vector)) and finding.kind != "unsupported":
            raise _FirstFinding(vector, finding)
        return finding


def by_gate(subject: KernelUnderTest, cases: list[PlannedCase]) -> tuple[Detection, str]:
    stopping = _UntilFirstFinding(subject.kernel, subject.backend, subject.vectors, subject.timeout_s)
    try:
        result = Trial(stopping, shrink_s=0, max_causes=1).run([], cases).result
    except _FirstFinding as first:
        return first.answer
    if result.outcome == "pass":
        return "pass", f"{result.cases} cases"
    return "no_answer", str(result.reason)


def _accepted_cases(subject: KernelUnderTest, cases: Iterable[Case]) -> Iterator[Case]:
    """Sizes and numbers are fitted to the kernel. A layout or mode that it lacks is skipped, not swapped."""
    for case in cases:
        modes = {name: value for name, value in case.params.items() if isinstance(value, str)}
        fitted = subject.fit(case)
        if fitted and fitted.layout == case.layout and modes.items() <= fitted.params.items():
            yield fitted


def _by_peer(peer: Peer, subject: KernelUnderTest, seed: int, count: int) -> tuple[Detection, str]:
    if missing := subject.missing_features():
        return "no_answer", f"needs {', '.join(missing)}"
    noise, ran = None, 0
    for case in _accepted_cases(subject, peer.cases(subject.vectors, seed, count)):
        vector, precision = peer.vector(subject, case), subject.kernel.precision(case)
        frame, ran = unpoisoned_buffer(peer, vector), ran + 1
        after = subject.run(case, frame)
        if isinstance(after, Finding):
            return _fault(vector, after)
        if failure := peer.failure(precision, vector, frame, after):
            if judge(vector, vector.accepts(precision), frame, after):
                return "alarm", f"{failure} ({case})"
            noise = noise or f"{failure} ({case})"
    if noise:
        return "noise", noise
    return ("pass", f"{ran} cases") if ran else ("no_answer", "the kernel accepts none of the cases")
