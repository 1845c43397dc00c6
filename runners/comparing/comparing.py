"""A comparison from start to end: check out, build and test both sides, time them, and make the record."""

import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from gate.engine.acceptance import accepting
from gate.engine.declaration import Kernel
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.records import FAILING, DeclaredPart, Gap, Note, Run
from gate.engine.records.changes import CALIBRATION_ID, Change, Comparison
from gate.engine.records.timings import DECIDED
from gate.engine.selection import matcher
from gate.engine.timing.cells import Sweeps
from gate.runners.checkouts.sides import check_out, filed_under, has_file, settings_files
from gate.runners.checkouts.worktrees import Worktrees, repository_of, scratch_for
from gate.runners.comparing import compiling, remarks
from gate.runners.comparing.baseline import Baseline
from gate.runners.comparing.correctness import Correctness
from gate.runners.comparing.coupling import Pairing
from gate.runners.comparing.lost_benchmarks import LostBenchmarks
from gate.runners.comparing.lost_tests import lost_compile_checks, lost_tests
from gate.runners.comparing.references import References
from gate.runners.comparing.request import CompareRequest, read_policy
from gate.runners.comparing.speed import TimingResults, TimingSession
from gate.runners.comparing.testing import TestedRevision, test_side
from gate.runners.config import Config
from gate.runners.jobs import Observer
from gate.runners.process import WorkerContext
from gate.runners.timing import kernels
from gate.runners.timing.planning import with_private_locks
from gate.runners.timing.results import sweeps_of
from gate.runners.timing.settings import EVERY_KERNEL


def compare(request: CompareRequest, context: WorkerContext, observer: Observer) -> Run:
    """The head's run, with the base's inside it."""
    for expression in (request.selection, *request.accepted):  # bad usage is reported before a long build
        matcher(expression)
    began = datetime.now(UTC), time.monotonic()
    with scratch_for(repository_of(request.origin.root)) as scratch, ExitStack() as owned:
        run = _Comparing(request, scratch, owned, context, observer).run()
    run = accepting(run, request.accepted)
    return run.model_copy(
        update={"started_at": began[0], "duration_s": round(time.monotonic() - began[1], 2)}
    )


@dataclass
class _Comparing:
    request: CompareRequest
    scratch: Worktrees
    owned: ExitStack
    context: WorkerContext
    observer: Observer
    policy: Config = field(default_factory=Config)
    policy_digest: str = ""
    notes: list[Note] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    on_base: dict[str, Kernel] = field(default_factory=dict)  # by test id

    def run(self) -> Run:
        self._read_policy()
        base = self._test("base", self.request.commits.base, None)
        if not base.run.complete:
            raise InfrastructureError("interrupted before the head was tested")
        self.on_base = {test.id: test.kernel for test in base.plan.tests}
        baseline = Baseline(base, self._test_ancestor)
        try:
            references = References(baseline.suite_side, self.request, self.owned)
        except Interrupted:
            raise InfrastructureError("interrupted before the head was tested") from None
        head = self._test("head", self.request.commits.head, references)
        self._refuse_our_own_fault(base, head)
        changes: list[Change] = []
        speed, complete = TimingResults(), False
        with suppress(Interrupted):
            if head.run.complete:
                results, changes = Correctness(base, head, references, self.observer).compare()
                head = replace(head, run=head.run.model_copy(update={"results": results}))
                if ran := (not head.failed_build and baseline.ran):
                    changes += Correctness(ran, head, references, self.observer).newly_declined(changes)
                    if ran is not base:
                        ran.end_workers()
                speed = self._time(base, head, references, changes)
                if not head.failed_build:
                    changes += self._lost_coverage(baseline, head, references, speed)
                # A compile check may run the project's build again, so it comes after the timing.
                base, head = self._compiled(base), self._compiled(head)
                complete = not self.context.stop.is_set()
        return self._record(base, head, changes, speed, complete=complete)

    def _read_policy(self) -> None:
        try:
            self.policy, self.policy_digest = read_policy(self.request, self.scratch.folder / "policy")
        except UsageError as error:
            message = f"the base branch's policy cannot be read: {error}"
            self.gaps.append(Gap(kind="policy_unreadable", message=message))
        self.context = replace(self.context, extra_env=(*self.context.extra_env, *self.policy.env))
        if self.policy.bench and not self.request.timed:
            self.notes.append(Note(kind="timing", message="No benchmark was timed, because of --no-bench."))
        if not (self.policy.compare.bench or self.request.calibration):
            self.request = replace(self.request, timed=False)
        for note in remarks.on_commits(self.request, self._borrowed()):
            self.notes.append(note)
            if note.kind == "uncommitted":  # better heard before the wait than after it
                self.observer.warn(note.message)

    def _refuse_our_own_fault(self, base: TestedRevision, head: TestedRevision) -> None:
        """Where both fail alike with something that neither commit holds, the change is not to blame."""
        given = [*self._borrowed(), *["--ggml"] * bool(self.request.ggml)]
        if (config := head.job.project.config).ggml and not config.build:
            given.append("a ggml folder that no build step makes")
        if given and base.failed_build in FAILING and base.run.results[0].reason == _why_unbuilt(head):
            advice = "only committed files and assets are in a checkout"
            raise UsageError(
                f"both commits fail alike with {' and '.join(given)} ({advice}): {_why_unbuilt(head)}"
            )

    def _borrowed(self) -> list[str]:
        """Never a file that one side has: a fault in it would seem to be on both."""
        origin, commits = self.request.origin, self.request.commits
        both = (commits.base, commits.head)
        return [
            name for name in settings_files(origin) if not any(has_file(origin, one, name) for one in both)
        ]

    def _test(self, name: str, commit: str, references: References | None) -> TestedRevision:
        request = self.request
        self.observer.note(f"{name}: {commit[:7]}")
        side = check_out(self.scratch, request.origin, commit, name, self.context, borrowed=self._borrowed())
        tested = test_side(
            side,
            request,
            self.policy,
            self.observer,
            sweeps=self._sweeps,
            references=references.of_base if references else None,
        )
        self.owned.callback(tested.end_workers)
        return tested

    def _test_ancestor(self, commit: str) -> TestedRevision:
        tested = self._test(f"ancestor-{commit[:12]}", commit, None)
        tested.end_workers()
        if not tested.run.complete:
            raise Interrupted
        return tested

    def _lost_coverage(
        self, baseline: Baseline, head: TestedRevision, references: References, speed: TimingResults
    ) -> list[Change]:
        self.notes += remarks.on_baseline(baseline)
        return [
            *lost_tests(baseline, head, references),
            *lost_compile_checks(baseline, head, self.policy.compile.architectures),
            *LostBenchmarks(baseline, head, self.request.timed, self._private).changes(speed.benchmarks),
        ]

    def _private(self, context: WorkerContext) -> WorkerContext:
        return with_private_locks(context, str(self.scratch.folder / "locks"))

    def _sweeps(self, own: Config) -> Sweeps | None:
        """A change may add to the base branch's sweeps, but not take from them."""
        wanted = [*(self.policy.sweep or [EVERY_KERNEL]), *own.sweep]
        timed = self.request.timed and self.policy.compare.kernels
        return Sweeps(wanted, self.request.profile.full, self.on_base) if timed else None

    def _time(
        self, base: TestedRevision, head: TestedRevision, references: References, changes: list[Change]
    ) -> TimingResults:
        if head.failed_build or not self.request.timed:
            return TimingResults()
        effort = kernels.FULL if self.request.profile.full else kernels.SMOKE
        pairing = Pairing(base, head, references, changes, effort, self._private)
        pairing.add_kernels()
        pairing.add_commands()
        pairing.add_controls(self.context, self.owned)
        base.end_workers()
        head.end_workers()
        return TimingSession(pairing, self.request, self.policy, self.context, self.observer).run()

    def _compiled(self, tested: TestedRevision) -> TestedRevision:
        compilations = compiling.compilations(tested, self.policy, self.observer)
        return replace(tested, run=tested.run.model_copy(update={"compilations": compilations}))

    def _record(
        self,
        base: TestedRevision,
        head: TestedRevision,
        changes: list[Change],
        speed: TimingResults,
        *,
        complete: bool,
    ) -> Run:
        request, compiled = self.request, (base.run.compilations, head.run.compilations)
        changes = [*changes, *speed.changes, *compiling.changes(*compiled)]
        comparison = Comparison(
            base_commit=request.commits.base,
            policy_commit=request.commits.policy * (request.commits.policy != request.commits.base),
            base_run=base.run.id,
            policy_digest=self.policy_digest,
            calibration=request.calibration,
            changes=changes,
            sweeps=sweeps_of(speed.benchmarks),
            ratios=speed.ratios,
            resources=compiling.resources(*compiled),
            conditions=speed.conditions,
            notes=[*self.notes, *remarks.on_sides(base, head, self.policy), *speed.notes],
            gaps=[*self.gaps, *remarks.gaps(request, base, head, speed), *speed.gaps] if complete else [],
        )
        devices = {device.id: device for device in (*speed.devices, *head.run.devices)}
        added = {
            "id": CALIBRATION_ID * request.calibration + head.run.id,
            "complete": complete,
            "declared": [*head.run.declared, *self._declared_benchmarks(head)],
            "untested": [one for one in head.run.untested if one.tests or not _is_timed(one.backend, speed)],
            "devices": sorted(devices.values(), key=lambda device: device not in head.run.devices),
            "benchmarks": speed.benchmarks,
            "comparison": comparison,
            "base": filed_under(base.run, request.origin),
        }
        return filed_under(head.run, request.origin, pr=True).model_copy(update=added).counted()

    def _declared_benchmarks(self, head: TestedRevision) -> list[DeclaredPart]:
        benches = head.job.project.config.bench if self.request.timed else []
        return [DeclaredPart(kind="bench", name=one.name, backend=one.backend or "") for one in benches]


def _is_timed(backend: str, speed: TimingResults) -> bool:
    """A backend that was asked for may have only benchmarks."""
    decided = (cell for cell in speed.benchmarks if cell.verdict in DECIDED and not cell.control)
    return any(cell.device.startswith(f"{backend}:") for cell in decided)


def _why_unbuilt(tested: TestedRevision) -> str | None:
    return tested.run.results[0].reason if tested.failed_build else None
