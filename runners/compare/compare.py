"""What a reader should know of a comparison, and why it may have no answer.

A comparison from start to end: check out, build and test both sides, time them, and make the record.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from gate.engine.api.declaration import Kernel
from gate.engine.benchmark.sweeps import Sweeps, flaws
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.gating.policy import accepting
from gate.engine.records import FAILING, DeclaredPart, Gap, Note, Run
from gate.engine.records.benchmark import DECIDED
from gate.engine.records.comparison import CALIBRATION_ID, Change, Comparison
from gate.engine.selection import matcher
from gate.engine.text import listed
from gate.runners.benchmark import kernels
from gate.runners.benchmark.kernels import with_private_locks
from gate.runners.benchmark.results import sweeps_of
from gate.runners.checkout.revision import check_out, filed_under, has_file, settings_files
from gate.runners.checkout.worktrees import Worktrees, repository_of, scratch_for
from gate.runners.compare import resources
from gate.runners.compare.baseline import Baseline, References, TestedRevision, test_side
from gate.runners.compare.correctness import Correctness
from gate.runners.compare.lost_coverage import LostBenchmarks, lost_compile_checks, lost_tests
from gate.runners.compare.request import CompareRequest, read_policy
from gate.runners.compare.speed import Pairing, TimingResults, TimingSession
from gate.runners.config.schema import EVERY_KERNEL, Config
from gate.runners.job import Observer
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import git


def on_commits(request: CompareRequest, borrowed: list[str]) -> Iterator[Note]:
    commits, root = request.commits, request.origin.root
    note = partial(Note, kind="commits")
    if commits.base == commits.head and not request.calibration:
        yield note(message="Base and head are the same commit.")
    elif commits.base != commits.head == git(root, "merge-base", commits.base, commits.head):
        yield note(message="The head is older than the base, so this shows what going back would do.")
    if commits.base != commits.policy:
        yield note(message=f"The base is the merge base with {commits.policy[:7]}.")
    if borrowed:
        yield note(message=f"Neither commit has {' or '.join(borrowed)}, so both took the working tree's.")
    elif git(root, "rev-parse", "HEAD") == commits.head and request.origin.describe_code({}).dirty:
        message = "Uncommitted changes in the working tree are no part of this comparison."
        yield Note(kind="uncommitted", message=message)


def on_baseline(baseline: Baseline) -> Iterator[Note]:
    if ancestor := baseline.ancestor:
        message = f"Lost coverage is also measured against {ancestor.side.commit[:7]}, which still builds."
        yield Note(kind="baseline", message=message)


def on_sides(base: TestedRevision, head: TestedRevision, policy: Config) -> Iterator[Note]:
    if base.failed_build in FAILING:
        cause = (base.run.results[0].reason or "").partition("\n")[0]
        yield Note(kind="baseline", message=f"The base does not build, so the head is judged alone: {cause}")
    if not head.failed_build and head.job.project.config.compare != policy.compare:
        message = "The base branch's [compare] settings apply. The head's count once they are merged."
        yield Note(kind="policy", message=message)
    on_base = {result.test for result in base.run.results} | {result.test for result in head.run.judged}
    unrun = [r for r in head.run.results if r.outcome in ("unsupported", "skipped") and r.test not in on_base]
    if unrun:
        names = listed(list(dict.fromkeys(result.test for result in unrun)))
        reason = " ".join((unrun[0].reason or "").split())
        yield Note(kind="coverage", message=f"New, and not run here: {names} ({reason[:200]}).")
    commands = [{one.name: one.command for one in side.job.project.config.bench} for side in (base, head)]
    for name, command in commands[1].items():
        if commands[0].get(name, command) != command:
            message = f"The change edits the command of the benchmark {name}, and each side ran its own."
            yield Note(kind="timing", message=message)
    for reason in dict.fromkeys(one.reason for one in head.run.compilations if one.status == "error"):
        yield Note(kind="compile_check", message=f"Some compile checks could not run here: {reason}")


def gaps(
    request: CompareRequest, base: TestedRevision, head: TestedRevision, speed: TimingResults
) -> Iterator[Gap]:
    """Those that the run's results cannot show."""
    if base.failed_build == "error":
        yield Gap(kind="no_baseline", message=f"the base could not be tested: {base.run.results[0].reason}")
    if head.failed_build:
        return
    config, declared = head.job.project.config, head.plan.declarations
    if request.timed:
        for flaw in flaws(config.sweep, declared.kernels, declared.catalog):
            yield Gap(kind="bad_sweep", message=flaw)
    if not (head.run.results or head.run.untested or speed.benchmarks):
        yield Gap(kind="nothing_tested", message=f"nothing was tested{_why_nothing(request, head)}")


def _why_nothing(request: CompareRequest, head: TestedRevision) -> str:
    config = head.job.project.config
    if not (head.job.suite or config.test or config.bench):
        return ": the head has no suite, [[test]] or [[bench]]"
    if request.selection:
        return f": nothing here matches -k {request.selection!r}"
    if not (request.timed or head.job.suite or config.test):
        return ": the head has only benchmarks"
    return ""


def run_comparison(request: CompareRequest, context: WorkerContext, observer: Observer) -> Run:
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
        for note in on_commits(self.request, self._borrowed()):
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
        self.notes += on_baseline(baseline)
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
        compilations = resources.compilations(tested, self.policy, self.observer)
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
        changes = [*changes, *speed.changes, *resources.changes(*compiled)]
        comparison = Comparison(
            base_commit=request.commits.base,
            policy_commit=request.commits.policy * (request.commits.policy != request.commits.base),
            base_run=base.run.id,
            policy_digest=self.policy_digest,
            calibration=request.calibration,
            changes=changes,
            sweeps=sweeps_of(speed.benchmarks),
            ratios=speed.ratios,
            resources=resources.resources(*compiled),
            conditions=speed.conditions,
            notes=[*self.notes, *on_sides(base, head, self.policy), *speed.notes],
            gaps=[*self.gaps, *gaps(request, base, head, speed), *speed.gaps] if complete else [],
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
