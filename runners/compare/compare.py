"""A comparison from start to end: build and test both commits, time them, and make the run file."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from gate.engine.api.declaration import Kernel
from gate.engine.benchmark.sweeps import Sweeps, flaws
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.gating.policy import accepting
from gate.engine.records import FAILING, DeclaredPart, Gap, Note, Run
from gate.engine.records.benchmark import DECIDED
from gate.engine.records.comparison import CALIBRATION_ID, Change, Comparison
from gate.engine.selection import matcher
from gate.engine.text import listed
from gate.runners.benchmark.results import sweeps_of
from gate.runners.benchmark.session import TimingSetup
from gate.runners.checkout.changed_files import scope_of
from gate.runners.checkout.revision import Builder, has_file, settings_files, with_repository
from gate.runners.checkout.worktrees import Worktrees, repository_of, scratch_for
from gate.runners.compare import resources
from gate.runners.compare.baseline import (
    Baseline,
    References,
    TestedRevision,
    build_and_test,
    key_of,
    with_duration,
)
from gate.runners.compare.correctness import Correctness
from gate.runners.compare.identity import Identity
from gate.runners.compare.lost_coverage import lost_benchmarks, lost_compile_checks, lost_tests
from gate.runners.compare.request import CompareRequest, check_pinned_cases, read_policy
from gate.runners.compare.speed import Pairing, SpeedComparison, TimingResults
from gate.runners.config.schema import EVERY_KERNEL, Config
from gate.runners.job import Job, Observer
from gate.runners.run.plan import check_backend_names
from gate.runners.run.run import Recorder
from gate.runners.system import cache
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import describe_commit, git, repository_name
from gate.runners.worker.backend import Limits
from gate.runners.worker.shared_references import SharedReferences


def run_comparison(request: CompareRequest, context: WorkerContext, observer: Observer) -> Run:
    """The head's run, with the base's inside it."""
    for expression in (request.job.selection, *request.accepted):  # bad usage is reported before a long build
        matcher(expression)
    began = datetime.now(UTC), time.monotonic()
    run = _compare(request, context, observer)
    if _doubts_a_reused_result(run):
        observer.note("a result that was reused for the base may no longer hold, so everything runs again")
        run = _compare(replace(request, fresh=True), context, observer)
    return with_duration(accepting(run, request.accepted), *began)


def _compare(request: CompareRequest, context: WorkerContext, observer: Observer) -> Run:
    with (
        scratch_for(repository_of(request.origin.root), fixed_path=True) as worktrees,
        ExitStack() as cleanup,
    ):
        return _Comparer(request, worktrees, cleanup, context, observer).run()


def _doubts_a_reused_result(run: Run) -> bool:
    """Something outside the repository may have broken a command's test since the base passed it."""
    if not (run.complete and run.base and run.comparison):
        return False
    reused = {key_of(result) for result in run.base.results if result.reused and not result.kernel}
    return any(c.kind == "undecided" and (c.test, c.device) in reused for c in run.comparison.changes)


@dataclass
class _Comparer:
    request: CompareRequest
    worktrees: Worktrees
    cleanup: ExitStack
    context: WorkerContext
    observer: Observer
    policy: Config = field(default_factory=Config)
    policy_digest: str = ""
    notes: list[Note] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    speed: TimingResults = field(default_factory=TimingResults)
    base_kernels: dict[str, Kernel] = field(default_factory=dict)  # by test id

    def run(self) -> Run:
        self._read_policy()
        self._find_scope()
        if not self.request.job.scope.parts:
            return self._record_without_testing()
        shared = self.cleanup.enter_context(closing(SharedReferences(self.worktrees.folder)))
        try:
            base = self._test_base("base", self.request.commits.base, shared)
            baseline = Baseline(base, self._test_ancestor)
            self.base_kernels = {test.id: test.kernel for test in base.plan.tests}
            references = References(baseline.suite_revision, self.request, self.cleanup)
        except Interrupted:
            raise InfrastructureError("interrupted before the head was tested") from None
        shared.seal()
        job = replace(
            self.request.job, references=references.of_base, shared=None if base.failed_build else shared
        )
        head = self._test("head", self.request.commits.head, job)
        self._refuse_setup_failure(base, head)
        complete = False
        with suppress(Interrupted):
            if head.run.complete:
                correctness = Correctness(base, head, references, self.observer)
                results, self.changes = correctness.compare()
                head = replace(head, run=head.run.model_copy(update={"results": results}))
                if not head.failed_build:
                    self._find_declined_cases(baseline, head, references)
                    self._time(base, head, references)
                    self._find_lost_coverage(baseline, head, references)
                    self.changes += list(correctness.less_accurate(self.changes))
                # A compile check may run the project's build again, so it comes after the timing.
                base, head = self._compiled(base), self._compiled(head)
                complete = not self.context.stop.is_set()
        return self._record(base, head, complete=complete)

    def _read_policy(self) -> None:
        origin, commits, folder = self.request.origin, self.request.commits, self.worktrees.folder
        try:
            self.policy, self.policy_digest = read_policy(origin, commits.policy, commits.head, folder)
        except UsageError as error:
            message = f"the base branch's policy cannot be read: {error}"
            self.gaps.append(Gap(kind="policy_unreadable", message=message))
        self.context = replace(self.context, extra_env=(*self.context.extra_env, *self.policy.env))
        if self.policy.bench and not self.request.timed:
            self.notes.append(Note(kind="timing", message="No benchmark was timed, because of --no-bench."))
        if not (self.policy.compare.bench or self.request.calibration):
            self.request = replace(self.request, timed=False)
        for note in _commit_notes(self.request, self._borrowed()):
            self.notes.append(note)
            if note.kind == "uncommitted":  # say so before the long wait
                self.observer.warn(note.message)

    def _find_scope(self) -> None:
        request, commits = self.request, self.request.commits
        if request.job.shard.count > 1 and self.policy.ratio:
            raise UsageError(
                "--shard cannot be used with a [[ratio]], whose benchmarks must be timed together"
            )
        if request.takes_shortcuts and not self.gaps:
            scope = scope_of(request.origin.root, commits.base, commits.head, self.policy)
            self.request = replace(request, job=replace(request.job, scope=scope))

    def _record_without_testing(self) -> Run:
        origin, commits = self.request.origin, self.request.commits
        job = replace(self.request.job, commands=True, selection="")
        run = Recorder(job).run(describe_commit(origin.root, {}, commits.head), [])
        comparison = self._comparison(affects_nothing=True, notes=self.notes)
        return with_repository(run, origin, pr=True).model_copy(update={"comparison": comparison})

    def _comparison(self, **fields: Any) -> Comparison:
        commits = self.request.commits
        return Comparison(
            base_commit=commits.base,
            policy_commit="" if commits.policy == commits.base else commits.policy,
            policy_digest=self.policy_digest,
            **fields,
        )

    def _borrowed(self) -> list[str]:
        """The working tree's files that neither commit has. Lent to one alone, a fault would seem shared."""
        origin, commits = self.request.origin, (self.request.commits.base, self.request.commits.head)
        names = settings_files(origin)
        return [name for name in names if not any(has_file(origin, commit, name) for commit in commits)]

    def _test_base(self, name: str, commit: str, shared: SharedReferences | None = None) -> TestedRevision:
        tested = self._test(name, commit, replace(self.request.job, is_base=True, shared=shared))
        if not tested.run.complete:
            raise Interrupted
        return tested

    def _test_ancestor(self, commit: str) -> TestedRevision:
        tested = self._test_base(f"ancestor-{commit[:12]}", commit)
        tested.end_workers()
        return tested

    def _test(self, name: str, commit: str, job: Job) -> TestedRevision:
        self.observer.note(f"{name}: {commit[:7]}")
        request = self.request
        kept = cache.project_cache(repository_name(request.origin.root)) if request.takes_shortcuts else None
        builder = Builder(self.worktrees, self.context, self.observer, self._borrowed(), request.ggml, kept)
        tested = build_and_test(builder, commit, name, job, self.policy, self._configure)
        self.cleanup.callback(tested.end_workers)
        return tested

    def _configure(self, job: Job) -> Job:
        request, config = self.request, job.project.config
        if not job.is_base:
            check_pinned_cases(job.project, request)
        if job.suite is None:  # bad usage is reported before a long build
            check_backend_names(job, set())
        if request.timeout_s:
            job = replace(job, limits=Limits(request.timeout_s, config.compile_timeout_s))
        if not (request.timed and self.policy.compare.kernels):
            return job
        # A change may add to the base branch's sweeps, but not remove any.
        sweeps = [*(self.policy.sweep or [EVERY_KERNEL]), *config.sweep]
        return replace(job, sweeps=Sweeps(sweeps, job.profile.full, self.base_kernels, job.model_shapes))

    def _refuse_setup_failure(self, base: TestedRevision, head: TestedRevision) -> None:
        """Both builds failing alike, with something that neither commit has, is not the change's fault."""
        supplied = self._borrowed()
        if self.request.ggml:
            supplied.append("--ggml")
        if head.built.config.ggml and not head.built.config.build:
            supplied.append("a ggml folder that no build step makes")
        if supplied and base.failed_build in FAILING and base.build_error == head.build_error:
            raise UsageError(
                f"both commits fail in the same way with {' and '.join(supplied)} "
                f"(a checkout has only committed files and assets): {head.build_error}"
            )

    @property
    def _timing_setup(self) -> TimingSetup:
        request, settings = self.request, self.policy.compare
        time_cap_s, cards = request.time_cap_s or settings.time_cap_s, request.cards or settings.cards
        cards *= request.job.shard.count
        settings = settings.model_copy(update={"time_cap_s": time_cap_s, "cards": cards})
        return TimingSetup(request.job, self.context, settings, request.margins, self.worktrees.folder)

    def _find_declined_cases(self, baseline: Baseline, head: TestedRevision, references: References) -> None:
        if tested := baseline.tested:
            self.changes += Correctness(tested, head, references, self.observer).newly_declined(self.changes)
            if tested is baseline.ancestor:
                tested.end_workers()

    def _time(self, base: TestedRevision, head: TestedRevision, references: References) -> None:
        if not self.request.timed:
            return
        pairing = Pairing(self._timing_setup, base, head, references, self.changes)
        if head.job.sweeps:
            # A ratio or a control needs its benchmarks' values, whether or not they changed.
            needs_values = self.policy.ratio or head.built.config.ratio or self.policy.compare.control
            identity = Identity(base, head) if self.request.takes_shortcuts and not needs_values else None
            pairing.add_kernels(head.job.sweeps, identity)
        pairing.add_commands()
        pairing.setup.add_controls(pairing.pairs, self.cleanup)
        base.end_workers()
        head.end_workers()
        self.speed = SpeedComparison(pairing, self.policy, self.observer).run(self.request.calibration)

    def _find_lost_coverage(self, baseline: Baseline, head: TestedRevision, references: References) -> None:
        if baseline.ancestor:
            commit = baseline.ancestor.built.commit[:7]
            message = f"Lost coverage is also measured against {commit}, which still builds."
            self.notes.append(Note(kind="baseline", message=message))
        setup = self._timing_setup if self.request.timed else None
        self.changes += lost_tests(baseline, head, references)
        self.changes += lost_compile_checks(baseline, head, self.policy.compile.architectures)
        self.changes += lost_benchmarks(baseline, head, self.speed.benchmarks, setup)

    def _compiled(self, tested: TestedRevision) -> TestedRevision:
        compilations = resources.compilations(tested, self.policy, self.observer)
        return replace(tested, run=tested.run.model_copy(update={"compilations": compilations}))

    def _record(self, base: TestedRevision, head: TestedRevision, *, complete: bool) -> Run:
        request, speed = self.request, self.speed
        compiled = base.run.compilations, head.run.compilations
        comparison = self._comparison(
            base_run=base.run.id,
            calibration=request.calibration,
            changes=[*self.changes, *speed.changes, *resources.changes(*compiled)],
            sweeps=sweeps_of(speed.benchmarks),
            ratios=speed.ratios,
            resources=resources.resources(*compiled),
            conditions=speed.conditions,
            notes=[
                *self.notes,
                *_revision_notes(base, head, self.policy),
                *speed.notes,
                *resources.spill_notes(*compiled),
            ],
            gaps=[*self.gaps, *_gaps(request, base, head, speed), *speed.gaps] if complete else [],
        )
        devices = {device.id: device for device in (*speed.devices, *head.run.devices)}
        benches = [
            b for b in head.built.config.bench if request.timed and head.job.scope.has_command(b.backends)
        ]
        declared = [DeclaredPart(kind="bench", name=b.name, backend=b.backend or "") for b in benches]
        # A backend that was asked for may have only benchmarks.
        decided = (b for b in speed.benchmarks if b.verdict in DECIDED and not b.control)
        timed = {benchmark.device.partition(":")[0] for benchmark in decided}
        fields = {
            "id": CALIBRATION_ID + head.run.id if request.calibration else head.run.id,
            "complete": complete,
            "shard_options": [
                *head.run.shard_options,
                *(["timed"] if request.timed and head.run.shard else []),
            ],
            "declared": [*head.run.declared, *declared],
            "untested": [part for part in head.run.untested if part.tests or part.backend not in timed],
            "devices": sorted(devices.values(), key=lambda device: device not in head.run.devices),
            "benchmarks": speed.benchmarks,
            "comparison": comparison,
            "base": with_repository(base.run, request.origin),
        }
        return with_repository(head.run, request.origin, pr=True).model_copy(update=fields).counted()


def _commit_notes(request: CompareRequest, borrowed: list[str]) -> Iterator[Note]:
    commits, root = request.commits, request.origin.root
    if commits.base == commits.head:
        if not request.calibration:
            yield Note(kind="commits", message="Base and head are the same commit.")
    elif git(root, "merge-base", commits.base, commits.head) == commits.head:
        yield Note(kind="commits", message="The head is older than the base: this shows a revert.")
    if commits.base != commits.policy:
        yield Note(kind="commits", message=f"The base is the merge base with {commits.policy[:7]}.")
    if borrowed:
        message = f"Neither commit has {' or '.join(borrowed)}, so both used the working tree's."
        yield Note(kind="commits", message=message)
    elif git(root, "rev-parse", "HEAD") == commits.head and request.origin.describe_code({}).dirty:
        message = "Uncommitted changes in the working tree are not part of this comparison."
        yield Note(kind="uncommitted", message=message)


def _revision_notes(base: TestedRevision, head: TestedRevision, policy: Config) -> Iterator[Note]:
    if base.failed_build in FAILING:
        cause = (base.build_error or "").partition("\n")[0]
        message = f"The base does not build, so there is no baseline to compare with: {cause}"
        yield Note(kind="baseline", message=message)
    if not head.failed_build and head.built.config.compare != policy.compare:
        message = "The base branch's [compare] settings apply. The head's take effect once they are merged."
        yield Note(kind="policy", message=message)
    seen = {result.test for result in (*base.run.results, *head.run.judged)}
    not_run = [
        r
        for r in head.run.results
        if r.outcome in ("unsupported", "skipped") and r.test not in seen and not r.unaffected
    ]
    if not_run:
        names = listed(list(dict.fromkeys(result.test for result in not_run)))
        reason = " ".join((not_run[0].reason or "").split())
        yield Note(kind="coverage", message=f"New tests that did not run here: {names} ({reason[:200]}).")
    on_base = {bench.name: bench.command for bench in base.built.config.bench}
    for bench in head.built.config.bench:
        if on_base.get(bench.name, bench.command) != bench.command:
            message = (
                f"The change edits the command of the benchmark {bench.name}, and each side ran its own."
            )
            yield Note(kind="timing", message=message)
    for reason in dict.fromkeys(check.reason for check in head.run.compilations if check.status == "error"):
        yield Note(kind="compile_check", message=f"Some compile checks could not run here: {reason}")


def _gaps(
    request: CompareRequest, base: TestedRevision, head: TestedRevision, speed: TimingResults
) -> Iterator[Gap]:
    """The reasons for no answer that the run's results cannot show."""
    if base.failed_build == "error":
        yield Gap(kind="no_baseline", message=f"the base could not be tested: {base.build_error}")
    if head.failed_build:
        return
    declared = head.plan.declarations
    if request.timed:
        for flaw in flaws(head.built.config.sweep, declared.kernels, declared.catalog):
            yield Gap(kind="bad_sweep", message=flaw)
    if not (head.run.results or head.run.untested or speed.benchmarks or head.run.shard):
        yield Gap(kind="nothing_tested", message=f"nothing was tested{_why_nothing(request, head.job)}")


def _why_nothing(request: CompareRequest, head: Job) -> str:
    has_tests = head.suite or head.project.config.test
    if not (has_tests or head.project.config.bench):
        return ": the head has no suite, [[test]] or [[bench]]"
    if head.selection:
        return f": nothing here matches -k {head.selection!r}"
    return "" if request.timed or has_tests else ": the head has only benchmarks"
