"""Running tests on their devices. The supervisor never imports a suite: it sees declarations and bytes."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import cycle

from gate.engine.attempts import Subject
from gate.engine.cases import Case
from gate.engine.catalog import Catalog
from gate.engine.declaration import Route
from gate.engine.errors import Interrupted, Outage
from gate.engine.investigation import Evidence, outcome_of
from gate.engine.problems import Problems, Solver
from gate.engine.records import Outcome, Result
from gate.engine.search import Planned, plan
from gate.engine.trial import Trial, Verdict
from gate.reference.precision import Precision
from gate.runners import stacks
from gate.runners.archive import Archive
from gate.runners.jobs import Job, Observer
from gate.runners.planning import Test
from gate.runners.process import Workplace
from gate.runners.remote import RemoteBackend
from gate.runners.solvers import RemoteSolver, problems_of, spare_cores

Prepared = tuple[list[Test], Problems, list[Planned]]


@dataclass(frozen=True)
class Supervisor:
    job: Job
    catalog: Catalog
    archive: Archive
    observer: Observer
    workplace: Workplace
    reference: Solver  # for the suite's own ops and formats

    def run(self, tests: Sequence[Test]) -> Iterator[Result]:
        """Yield each result. After an interruption, the tests that had finished still come out.

        Devices work side by side on one op and type at a time, so that they share its references.
        """
        groups: dict[tuple[str, str], list[Test]] = {}
        for test in tests:
            groups.setdefault((test.kernel.op, test.type), []).append(test)
        devices = len({test.backend for test in tests})
        prepared = self._prepared(
            list(groups.values()), helpers=spare_cores(devices) if len(groups) > 2 else 0
        )
        with ThreadPoolExecutor(max(1, devices)) as pool, closing(prepared):
            for group, problems, planned in prepared:
                by_device = _by_device(test for test in group if not test.twin)
                running = [pool.submit(self._on_device, own, problems, planned) for own in by_device]
                done = [pair for device in running for pair in device.result()]
                # A bit-for-bit test may need two devices, so it waits until they are all free.
                done += self._on_device([test for test in group if test.twin], problems, planned)
                yield from (self._compared(test, verdict, done, problems) for test, verdict in done)
                if len(done) < len(group):
                    return

    def _prepared(self, groups: list[list[Test]], *, helpers: int) -> Generator[Prepared, None, None]:
        """Each group with its cases. Helpers solve the next groups' references meanwhile."""
        if not helpers:
            yield from (self._prepare(group, None) for group in groups)
            return
        with ExitStack() as stack:
            solvers = [stack.enter_context(closing(RemoteSolver(self.workplace))) for _ in range(helpers)]
            pool = stack.enter_context(ThreadPoolExecutor(helpers))
            ahead: deque[Future[Prepared]] = deque()
            for group, solver in zip(groups, cycle(solvers)):
                ready = [ahead.popleft().result()] if len(ahead) == helpers else []
                ahead.append(pool.submit(self._prepare, group, solver))
                yield from ready
            while ahead:
                yield ahead.popleft().result()

    def _prepare(self, group: list[Test], helper: RemoteSolver | None) -> Prepared:
        problems = problems_of(self.catalog, group[0].kernel.op, group[0].type, self.reference)
        planned = plan(problems.op, problems.fmt, self.job.profile, self.job.seed)
        if helper and not self.catalog.is_own(problems.op.name, problems.fmt.name):
            with suppress(Interrupted, Outage):  # whatever is missing is solved when it is needed
                problems.solve_ahead(_wanted(group, planned, problems), helper)
        return group, problems, planned

    def _on_device(
        self, tests: list[Test], problems: Problems, planned: list[Planned]
    ) -> list[tuple[Test, Verdict]]:
        done = []
        with suppress(Interrupted):
            for test in tests:
                self.observer.began(test.backend.device.id, test.id)
                stack = stacks.identify(test.backend.device, card_name=self.job.card).stack
                known = self.archive.known_failures(test.id, stack, problems)
                subject = self._subject(test, problems)
                trial = Trial(subject, shrink_s=self.job.profile.shrink_s, known=known)
                saved = self.archive.series_for(test.kernel, problems)
                verdict = trial.run(
                    saved, planned if test.twin else with_timed_cases(planned, self.job, subject)
                )
                verdict = self.archive.keep(verdict)
                self.observer.finished(verdict.result)
                done.append((test, verdict))
        return done

    def _subject(self, test: Test, problems: Problems) -> Subject:
        return test.subject(problems, self.job.limits.case_s)

    def _compared(
        self, test: Test, verdict: Verdict, done: list[tuple[Test, Verdict]], problems: Problems
    ) -> Result:
        """Add what each other device makes of the failing case, with its most alike kernel."""
        result, evidence = verdict.result, verdict.evidence
        if not (evidence and result.failure) or evidence.finding.kind in ("compile_error", "mismatch"):
            return result
        ran = [
            other
            for other, its in done
            if not other.twin and its.result.cases and its.result.outcome != "timeout"
        ]
        elsewhere: dict[str, Outcome] = {}
        for others in _by_device(other for other in ran if other.backend is not test.backend):
            for other in sorted(others, key=lambda other: other.kernel.name != test.kernel.name):
                if outcome := _outcome_on(self._subject(other, problems), evidence):
                    elsewhere[f"{other.backend.device.id} {other.kernel.name}"] = outcome
                    break
        return result.model_copy(
            update={"failure": result.failure.model_copy(update={"elsewhere": elsewhere})}
        )


def with_timed_cases(planned: list[Planned], job: Job, subject: Subject) -> list[Planned]:
    """A kernel could otherwise be fast at a model's shape by being wrong there."""
    timed = (
        job.sweeps.cases(subject.kernel, subject.problems, subject.backend.device.kind) if job.sweeps else []
    )
    return [*planned, *map(Planned, timed)]


def _wanted(group: list[Test], planned: list[Planned], problems: Problems) -> dict[Case, list[Precision]]:
    wanted: dict[Case, list[Precision]] = {}
    # Kernels that differ in nothing else share their cases.
    alike = {
        repr(
            replace(t.kernel, name="", backend="", route=Route(""), needs=(), source=None, declared_at="")
        ): t.kernel
        for t in group
    }
    for one in planned:
        for kernel in alike.values():
            if (case := problems.fit(kernel, one.case)) and kernel.precision(case) not in wanted.setdefault(
                case, []
            ):
                wanted[case].append(kernel.precision(case))
    return wanted


def _by_device(tests: Iterable[Test]) -> list[list[Test]]:
    grouped: dict[RemoteBackend, list[Test]] = {}
    for test in tests:
        grouped.setdefault(test.backend, []).append(test)
    return list(grouped.values())


def _outcome_on(subject: Subject, evidence: Evidence) -> Outcome | None:
    """None if this kernel cannot take the case, or cannot be judged on it."""
    if not all(subject.accepts(p.case) and subject.has_room(p.case) for p in evidence.problems):
        return None
    with suppress(Interrupted, Outage):
        if finding := subject.attempt_in_order(evidence.problems):
            return None if finding.kind == "unsupported" else outcome_of(finding.kind)
        return "pass" if subject.is_bounded(evidence.problems[-1]) else None
    return None
