"""Which of the head's failures are new, and which of the base's are fixed.

A declared kernel's failing case is tried on the base. A `[[test]]` command's is rerun: see reruns.py.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from gate.engine.case import Case
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import VectorSeries
from gate.engine.errors import NO_OUTPUT, InfrastructureError, Interrupted
from gate.engine.judging.accuracy import less_accurate_cases
from gate.engine.judging.differential import (
    Blame,
    DifferentialKernel,
    blame,
    can_run,
)
from gate.engine.judging.error_messages import missing_in
from gate.engine.judging.judge import Finding
from gate.engine.judging.kernel_under_test import KernelUnderTest, Memory
from gate.engine.records import BUILD, FAILING, JUDGED, Failure, Result
from gate.engine.records.comparison import Change, ChangeKind
from gate.engine.testing.trial import PinnedFailure, Trial
from gate.engine.text import counted
from gate.runners.compare.baseline import References, ResultKey, TestedRevision, key_of
from gate.runners.compare.reruns import FailureHistory, blame_by_reruns
from gate.runners.job import Observer
from gate.runners.parsers.logs import NOT_RUN
from gate.runners.run.case_store import CaseStore
from gate.runners.run.known_failures import hides_tests, is_whole_command
from gate.runners.run.parallel import Finished, Group, Schedule, in_copies, may_be_from_sharing, worker_count
from gate.runners.run.supervisor import timed_cases
from gate.runners.system.startup.sitecustomize import refusal_in

SEARCH_TIME_FACTOR = 3  # the time to search for a new failure, as a multiple of the profile's for shrinking

Compared = tuple[Result, Change | None]

_CHANGES: dict[Blame, tuple[ChangeKind, str]] = {
    "both": ("already_failing", "it fails on the base too"),
    "alone": ("new_failure", "the base passes this case"),
    "differs": ("new_failure", "the base fails too, but in another way"),
    "unclear": ("undecided", "the base fails too, but not quite in the same way"),
    "too_rare": ("undecided", "it fails too rarely to tell whether the base does too"),
    "more_often": ("undecided", "it fails sometimes on the base, and every time on the head"),
    "only_later": ("undecided", "the base passed until the head was built; the two may share a build folder"),
}


def _change(result: Result, kind: ChangeKind, reason: str) -> Change:
    return Change(test=result.test, device=result.device, kind=kind, reason=reason)


def _unexcused(result: Result) -> Result:
    """A command's test as it ended, before a known failure excused it."""
    if not result.excused:
        return result
    return result.model_copy(update=dict(result.excused) | {"excused": None})


def _finding(result: Result, failure: Failure) -> Finding:
    return Finding(failure.kind, result.reason or "")


@dataclass(frozen=True)
class Correctness:
    base: TestedRevision
    head: TestedRevision
    references: References
    observer: Observer
    shared_memory: Memory | None = None  # in a copy that works beside others

    def compare(self) -> tuple[list[Result], list[Change]]:
        """The head's results and the changes. A new failure found behind an old one replaces it."""
        shared = self._compare_in_copies()
        compared = [self._settled(result, shared.get(key_of(result))) for result in self.head.run.results]
        return [result for result, _ in compared], [change for _, change in compared if change]

    def _compare_in_copies(self) -> dict[ResultKey, Compared]:
        """Compare the kernels' failures side by side. Whatever ends in an error is left out."""
        base, head = self.base, self.head
        on_base = base.tests.keys() & self._on_base.keys()
        results = [r for r in head.run.results if key_of(r) in on_base and _has_cases_to_compare(r)]
        devices = [backend.device for backend in head.plan.backends]
        count = worker_count(len(results), devices, head.job.wanted_workers, sides=2)
        if count == 1:
            return {}

        def work(numbers: Iterator[int], observer: Observer, memory: Memory) -> Iterator[Finished]:
            copy = replace(self, observer=observer, shared_memory=memory)
            try:
                yield from (copy._beside_others(results[number]) for number in numbers)
            finally:
                end_workers()

        def end_workers() -> None:
            base.end_workers()
            head.end_workers()

        self.observer.note(f"comparing the failures of {counted(len(results), 'test')} with the base")
        end_workers()  # a copy would share their sockets
        results.sort(key=lambda result: -result.duration_s)
        schedule, stop = Schedule(list(map(Group, range(len(results))))), head.built.context.stop
        finished = list(in_copies(work, schedule, count, stop, self.observer))
        if stop.is_set():
            raise Interrupted
        changes = {(change.test, change.device): change for each in finished for change in each.changes}
        return {key_of(r): (r, changes.get(key_of(r))) for each in finished for r in each.results}

    def _beside_others(self, result: Result) -> Finished:
        try:
            result, change = self._compare(result)
        except InfrastructureError:
            return Finished([])
        return Finished([result], [change] if change else [])

    def _settled(self, result: Result, shared: Compared | None) -> Compared:
        """A crash or hang that was found beside other workers is sought again alone."""
        if shared and not may_be_from_sharing(shared[0]):
            return shared
        try:
            result, change = self._compare(result)
        except InfrastructureError as error:
            change = _change(result, "undecided", f"it could not be compared with the base: {error}")
        if shared and not (change and change.kind in ("new_failure", "undecided")):
            reason = f"a case failed on the head beside other workers, and not alone: {shared[0].reason}"
            return result, _change(result, "undecided", reason)
        return result, change

    def newly_declined(self, changes: list[Change]) -> list[Change]:
        """The tests that decline a case which the base passes, unless `changes` already blame them."""
        blamed = {(c.test, c.device) for c in changes if c.kind in ("new_failure", "narrowed")}
        declined = []
        for result in self.head.run.results:
            if key_of(result) in self._on_base and key_of(result) not in blamed:
                try:
                    declined.append(self._newly_declined(result, self._on_base[key_of(result)]))
                except InfrastructureError as error:
                    reason = f"the cases that it declines could not be tried on the base: {error}"
                    declined.append(_change(result, "undecided", reason))
        return [change for change in declined if change]

    def less_accurate(self, changes: list[Change]) -> Iterator[Change]:
        """The tests whose errors have clearly grown, unless `changes` already block on them."""
        blocked = {(change.test, change.device) for change in changes if change.blocking}
        for result in self.head.run.results:
            before = self._on_base.get(key_of(result))
            if not before or key_of(result) in blocked:
                continue
            if cases := less_accurate_cases(before.case_errors, result.case_errors):
                was, now = (side.case_errors[cases[0]].typical for side in (before, result))
                reason = f"its error grew in {counted(len(cases), 'case')}, as from {was:.1e} to {now:.1e}"
                yield _change(result, "less_accurate", f"{reason} at {cases[0]}")

    @cached_property
    def _on_base(self) -> dict[ResultKey, Result]:
        return {} if self.base.failed_build else {key_of(result): result for result in self.base.run.results}

    def _compare(self, result: Result) -> Compared:
        before = self._on_base.get(key_of(result))
        if result.outcome == "known_failure" and before and (worse := self._known_failure(result, before)):
            return worse
        if result.outcome not in FAILING:
            failed_before = before and before.outcome in (*FAILING, "known_failure")
            if before and failed_before and result.outcome in ("pass", "known_failure"):
                return result, None if before.outcome == result.outcome else self._fixed(before, result)
            return result, None
        if before is None and self.base.failed_build == "error":
            return result, _change(result, "undecided", "the base could not be tested")
        if before is None and result.test.startswith(self._commands_stopped_on_base):
            return result, _change(result, "undecided", "the base's command stopped before this test")
        before = before or self._whole_command_on_base(result)
        if before is None:
            if self.base.failed_build:
                reason = "there is no baseline to compare with"
            else:
                reason = "the base builds" if result.test == BUILD else "the base has no such test"
            return result, _change(result, "new_failure", reason)
        if result.failure:
            return self._case_by_case(result, result.failure)
        return result, self._by_name(result, before)

    @cached_property
    def _commands_stopped_on_base(self) -> tuple[str, ...]:
        """The test id prefix of each command that stopped early on the base."""
        return tuple(test.removesuffix(NOT_RUN) for test, _ in self._on_base if test.endswith(f"/{NOT_RUN}"))

    def _whole_command_on_base(self, result: Result) -> Result | None:
        """A passing result for a command that ended well on the base, since a bad ending may be flaky too."""
        if not is_whole_command(result) or result.outcome == "timeout":  # a timeout was tried twice
            return None
        prefix = f"{result.test}/"
        if any(test.startswith(prefix) and device == result.device for test, device in self._on_base):
            return result.model_copy(update={"outcome": "pass", "reason": None})
        return None

    def _newly_declined(self, result: Result, before: Result) -> Change | None:
        """Try each declined case on the base. Counts would not do: other limits give other cases."""
        if not {result.outcome, before.outcome} <= JUDGED:
            return None
        cases = [case for case in result.declined_cases if case not in before.declined_cases]
        if not (cases and (kernels := self._kernels(result))):
            return None
        base, head = kernels
        for vector in map(head.vectors.of, filter(base.accepts, cases)):
            if can_run(base, [vector]) and not base.attempt(vector):
                return _change(result, "narrowed", f"it declines a case that the base passes: {vector.case}")
        return None

    def _known_failure(self, result: Result, before: Result) -> tuple[Result, Change] | None:
        """Compare a known failure with the base. None if it is no worse."""
        if result.excused:
            blamed = self._command_blames.get(key_of(result), "both")
            if blamed in ("both", "too_rare"):  # a known failure may be a flaky one
                return None
            return _unexcused(result), _change(result, *_CHANGES[blamed])
        if before.outcome == "unsupported" or not (kernels := self._kernels(result)):
            return None
        base, head = kernels
        self.observer.note(f"comparing the known failure of {result.test} with the base")
        all_known = self._case_store.known_failures(head, self.head.run.stack_of(result))
        if before.outcome == "known_failure":  # two hangs have nothing to compare
            all_known = [known for known in all_known if known.kind != "timeout"]
        if not all_known:
            return None
        pinned = [known.pinned for known in all_known]
        cheap = [known for known in all_known if not _is_costly(known, head)]
        cases = {series.vectors[-1].case for series in pinned}

        def is_known(case: Case) -> bool:
            return case in cases or any(known.reaches(case) for known in cheap)

        differential = self._differential(
            base, head, is_known, in_step=any(len(s.vectors) > 1 for s in pinned)
        )
        if new := self._search(differential, pinned):
            return new
        if differential.gave_up or differential.blames["unclear"]:
            return result, _no_new_failure(result, differential)
        return None

    def _by_name(self, result: Result, before: Result) -> Change:
        """Compare a failure that has no case, such as that of a command's test."""
        if before.outcome == "error":
            return _change(result, "undecided", f"on the base it ended in an error: {before.reason}")
        blamed = self._command_blames.get(key_of(result), "alone")
        if blamed == "alone":
            return _change(result, "new_failure", f"on the base its outcome is {before.outcome}")
        if blamed != "both":
            return _change(result, *_CHANGES[blamed])
        if refusal := refusal_in(result.whole_reason):
            return _change(result, "undecided", refusal)
        if hides_tests(result):
            return _change(
                result, "undecided", "it fails on both sides, and keeps other tests from giving a result"
            )
        if missing := missing_in(result.whole_reason):
            advice = "install it, list it under assets, or declare a known failure"
            reason = f"something is missing on both sides ({missing[:200]}); {advice}"
            return _change(result, "undecided", reason)
        first_line = (result.reason or "").partition("\n")[0]
        return _change(result, "already_failing", f"it fails on the base too: {first_line}")

    @cached_property
    def _command_blames(self) -> dict[ResultKey, Blame]:
        """The blame for each test without cases that fails on the head, and that the base ran."""
        suspects = {}
        for result in self.head.run.results:
            now = _unexcused(result)
            if now.outcome not in FAILING or now.failure:
                continue
            if not (before := self._on_base.get(key_of(result)) or self._whole_command_on_base(result)):
                continue
            if (before := _unexcused(before)).outcome in FAILING:
                suspects[key_of(result)] = FailureHistory([before], [now])
            elif before.outcome == "pass":
                suspects[key_of(result)] = FailureHistory([], [now], awaits_a_pass=True)
        return blame_by_reruns(suspects, self.base, self.head, self.observer)

    @cached_property
    def _case_store(self) -> CaseStore:
        # The head's run has already given the store's warnings.
        return CaseStore(self.head.job.project, self.head.job.suite or "", lambda _: None)

    def _kernels(self, result: Result) -> tuple[KernelUnderTest, KernelUnderTest] | None:
        base, head = self.base.tests.get(key_of(result)), self.head.tests.get(key_of(result))
        if not (
            base and head and self.references.agree(self.head.plan.declarations, head.kernel.op, head.type)
        ):
            return None
        factory = self.references.vectors(self.head, head)
        on_base = base.subject(factory, self.base.job.limits.case_s, self.shared_memory)
        return on_base, head.subject(factory, self.head.job.limits.case_s, self.shared_memory)

    def _case_by_case(self, result: Result, failure: Failure) -> tuple[Result, Change]:
        if not (kernels := self._kernels(result)):
            return result, _change(result, "new_failure", "the base cannot run this case")
        base, head = kernels
        self.observer.note(f"trying the failure of {result.test} on the base")
        vectors = self._case_store.vectors_of(failure, head.vectors)
        if not can_run(base, vectors):
            return result, _change(result, "new_failure", "the base does not accept this case")
        blamed = blame(head, base, vectors, _finding(result, failure))
        if blamed != "both":
            return result, _change(result, *_CHANGES[blamed])
        if failure.kind == "compile_error":
            return result, _change(result, "undecided", "it compiles on neither side, so it was not judged")
        # An old fault could hide a new one on the same cases.
        differential = self._differential(base, head, lambda _: True, in_step=failure.after is not None)
        first = [] if failure.kind in NO_OUTPUT else [VectorSeries(vectors)]  # to compare the two outputs
        return self._search(differential, first) or (result, _no_new_failure(result, differential))

    def _differential(
        self, base: KernelUnderTest, head: KernelUnderTest, wanted: Callable[[Case], bool], *, in_step: bool
    ) -> DifferentialKernel:
        return DifferentialKernel(
            head.kernel,
            head.backend,
            head.vectors,
            head.timeout_s,
            head=head,
            base=base,
            shared_fault_budget_s=SEARCH_TIME_FACTOR * self.head.job.profile.shrink_s,
            wanted=wanted,
            in_step=in_step,
        )

    def _search(
        self, differential: DifferentialKernel, first: list[VectorSeries]
    ) -> tuple[Result, Change] | None:
        """Look through the cases for a failure that the base does not share."""
        job, factory = self.head.job, differential.vectors
        planned = plan(factory.op, factory.fmt, job.profile, job.seed) + timed_cases(job, differential.head)
        trial = Trial(differential, shrink_s=job.profile.shrink_s, max_causes=1)
        wanted = [each for each in planned if differential.may_compare(each.case)]
        verdict = trial.begin(first, planned) or trial.advance(wanted)
        if verdict and verdict.result.outcome in FAILING:
            new = self._case_store.keep(verdict, differential.backend.device).result
            if differential.head_blame == "differs":
                return new, _change(new, *_CHANGES["differs"])
            if verdict.evidence and not can_run(differential.base, verdict.evidence.vectors):
                return new, _change(new, "new_failure", "the base does not accept this case")
            return new, _change(new, "new_failure", "the base fails other cases, but passes this one")
        # Beside other workers, it may be they that used up the time.
        if trial.stall or (verdict and (self.shared_memory or not differential.gave_up)):
            raise InfrastructureError(verdict.result.reason if verdict else trial.stall)
        return None

    def _fixed(self, before: Result, result: Result) -> Change | None:
        """The head passed its own cases. It is fixed only if it passes the base's failing case too."""
        fixed = _change(result, "fixed", (before.reason or "").partition("\n")[0])
        if not (before.failure and (kernels := self._kernels(result))):
            return fixed if result.outcome == "pass" else None
        base, head = kernels
        vectors = self._case_store.vectors_of(before.failure, head.vectors)
        finding = head.attempt_in_order(vectors) if can_run(head, vectors) else None
        if not can_run(head, vectors) or (finding and finding.kind == "unsupported"):
            reason = f"it no longer accepts the case that the base fails: {before.failure.case}"
            return _change(result, "narrowed", reason)
        if finding:
            return _change(result, *_CHANGES[blame(head, base, vectors, finding)])
        blamed = blame(base, head, vectors, _finding(before, before.failure))
        if blamed == "both":
            return _change(result, "already_failing", "the base's failing case still fails sometimes")
        if blamed in ("differs", "unclear"):
            return _change(result, "undecided", "the base's failing case now fails sometimes, in another way")
        return fixed if blamed == "alone" else None


def _has_cases_to_compare(result: Result) -> bool:
    """Whether it is a kernel's failure, and one that other workers cannot cause."""
    if result.outcome == "known_failure":
        return not result.excused
    return result.failure is not None and not may_be_from_sharing(result)


def _is_costly(known: PinnedFailure, subject: KernelUnderTest) -> bool:
    """Whether a trial leaves out this known failure's other cases."""
    if known.kind == "timeout":
        return True
    vectors = known.pinned.vectors
    finding = subject.attempt_in_order(vectors) if can_run(subject, vectors) else None
    return finding is not None and finding.is_costly


def _no_new_failure(result: Result, differential: DifferentialKernel) -> Change:
    """It is already failing only if every case was compared, and each failure is the base's too."""
    for blamed in ("unclear", "too_rare"):
        if differential.blames[blamed]:
            return _change(result, *_CHANGES[blamed])
    if differential.gave_up:
        advice = "declare them as a known failure on the base branch"
        reason = f"so many cases crash or hang on both sides that the rest were not compared; {advice}"
        return _change(result, "undecided", reason)
    if not differential.had_an_output:
        return _change(result, "undecided", "not judged: no case gives an output on either side")
    shared = counted(max(differential.blames["both"], 1), "case")
    return _change(result, "already_failing", f"the base fails {shared} in the same way; no other case fails")
