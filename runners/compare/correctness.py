"""Whether a `[[test]]` command's failure is the head's alone. With no saved case, the commands run again.

Which of the head's failures are new, and which of the base's are fixed.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from gate.engine.case import Case
from gate.engine.cases import saved
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import TestVector, VectorFactory, VectorSeries
from gate.engine.errors import NO_OUTPUT, InfrastructureError
from gate.engine.judging.differential import (
    FAILURES_WHEN_OUT_OF_TIME,
    MAX_RERUN_S,
    Blame,
    DifferentialKernel,
    blame,
    can_run,
)
from gate.engine.judging.error_messages import Similarity, compare_messages, missing_in
from gate.engine.judging.judge import Finding
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.records import BUILD, FAILING, JUDGED, Failure, Result
from gate.engine.records.comparison import Change, ChangeKind
from gate.engine.testing.trial import PinnedFailure, Trial
from gate.engine.text import counted
from gate.runners.compare.baseline import References, TestedRevision
from gate.runners.external.run import run_tests
from gate.runners.job import Observer
from gate.runners.parsers.logs import NOT_RUN
from gate.runners.run.case_store import CaseStore
from gate.runners.run.known_failures import hides_tests, is_whole_command
from gate.runners.run.supervisor import timed_cases

ResultKey = tuple[str, str]  # a test and a device
MAX_ROUNDS = 50
MAX_FAILURES_IN_A_ROW = 10


PATIENCE = 3  # times the profile's time for shrinking
_NOTHING_JUDGED = "no case gives an output on either side, so nothing of it was judged"


@dataclass
class FailureHistory:
    """Each time that one test has failed on either side."""

    base: list[Result]
    head: list[Result]
    # The base passed at first, and the head never has. Only a pass shows that the head's failure is flaky.
    awaits_a_pass: bool = False
    base_passed_again: bool = False

    @property
    def is_in_doubt(self) -> bool:
        if unshared := self.unshared():
            return len(unshared) < FAILURES_WHEN_OUT_OF_TIME
        return self.awaits_a_pass and len(self.head) < MAX_FAILURES_IN_A_ROW

    def unshared(self) -> list[Similarity]:
        """For each of the head's that is not the base's too, how unlike those it is."""
        return [likeness for likeness in map(self._likeness, self.head) if likeness != "same"]

    def _likeness(self, result: Result) -> Similarity:
        outcomes = ("fail", "flaky") if result.outcome in ("fail", "flaky") else (result.outcome,)
        on_base = [one.whole_reason for one in self.base if one.outcome in outcomes]
        return compare_messages(result.whole_reason, on_base)

    def blame(self, tries: int) -> Blame:
        if not (unshared := self.unshared()):
            if not self.awaits_a_pass:
                return "both"
            return "more_often" if self.base_passed_again else "only_later"
        if len(unshared) < min(tries, FAILURES_WHEN_OUT_OF_TIME):
            return "unclear" if self.base else "too_rare"
        if not self.base:
            return "alone"
        return "unclear" if "unsure" in unshared else "differs"


def _command_passed(key: ResultKey, results: list[Result]) -> bool:
    """A command has a result of its own only if it ends badly."""
    own = [one for one in results if one.device == key[1] and f"{one.test}/".startswith(f"{key[0]}/")]
    return bool(own) and all(one.outcome != "error" and one.test != key[0] for one in own)


def blame_by_reruns(
    suspects: dict[ResultKey, FailureHistory], base: TestedRevision, head: TestedRevision, observer: Observer
) -> dict[ResultKey, Blame]:
    """Each has failed once on the head. In doubt, both sides run again, however long that takes."""

    def rerun(side: TestedRevision) -> None:
        results = run_tests(side.job, side.side.context, observer).results
        failing = {(one.test, one.device): one for one in results if one.outcome in FAILING}
        passing = {(one.test, one.device) for one in results if one.outcome == "pass"}
        for key, failures in suspects.items():
            if key in failing:
                (failures.base if side is base else failures.head).append(failing[key])
            elif key in passing or _command_passed(key, results):
                if side is base:
                    failures.base_passed_again = True
                else:
                    failures.awaits_a_pass = False

    def in_doubt() -> bool:
        return any(one.is_in_doubt for one in suspects.values())

    if in_doubt():
        observer.note("running the test commands again, to tell a new failure from an old or flaky one")
    deadline, tries = time.monotonic() + MAX_RERUN_S, 1
    while in_doubt() and (tries == 1 or (tries < MAX_ROUNDS and time.monotonic() < deadline)):
        rerun(base)
        if in_doubt():
            rerun(head)
        tries += 1
    return {key: failures.blame(tries) for key, failures in suspects.items()}


_CHANGES: dict[Blame, tuple[ChangeKind, str]] = {
    "both": ("already_failing", "it fails on the base too"),
    "alone": ("new_failure", "its case passes on the base"),
    "differs": ("new_failure", "the base fails too, but in another way"),
    "unclear": ("undecided", "the base fails too, but not quite in the same way"),
    "too_rare": ("undecided", "it fails too rarely to tell whether the base does too"),
    "more_often": ("undecided", "it fails at times on the base, and every time on the head"),
    "only_later": ("undecided", "the base passed until the head was built; the two may share a build folder"),
}


def _key(result: Result) -> ResultKey:
    return result.test, result.device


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

    def compare(self) -> tuple[list[Result], list[Change]]:
        """The head's results, where a new failure takes the place of an old one, and the changes."""
        results, changes = [], list[Change]()
        for result in self.head.run.results:
            try:
                result, change = self._compare(result)
            except InfrastructureError as outage:
                change = _change(result, "undecided", f"it could not be compared with the base: {outage}")
            results.append(result)
            changes += filter(None, [change])
        return results, changes

    def newly_declined(self, changes: list[Change]) -> list[Change]:
        """The tests that decline a case which the base passes, unless `changes` already blame them."""
        blamed = {(one.test, one.device) for one in changes if one.kind in ("new_failure", "narrowed")}
        found = []
        for result in self.head.run.results:
            if _key(result) in self._on_base and _key(result) not in blamed:
                try:
                    found.append(self._newly_declined(result, self._on_base[_key(result)]))
                except InfrastructureError as outage:
                    reason = f"the cases that it declines could not be tried on the base: {outage}"
                    found.append(_change(result, "undecided", reason))
        return [change for change in found if change]

    @cached_property
    def _on_base(self) -> dict[ResultKey, Result]:
        return {} if self.base.failed_build else {_key(result): result for result in self.base.run.results}

    def _compare(self, result: Result) -> tuple[Result, Change | None]:
        before = self._on_base.get(_key(result))
        if result.outcome == "known_failure" and before and (worse := self._known_failure(result, before)):
            return worse
        if result.outcome not in FAILING:
            was_wrong = (
                before and before.outcome in (*FAILING, "known_failure") and before.outcome != result.outcome
            )
            ran = result.outcome in ("pass", "known_failure")
            return result, self._fixed(before, result) if before and was_wrong and ran else None
        if before is None and self.base.failed_build == "error":
            return result, _change(result, "undecided", "the base could not be tested")
        if before is None and result.test.startswith(self._commands_stopped_on_base):
            return result, _change(
                result, "undecided", "the base's command stopped before it came to this test"
            )
        before = before or self._whole_command_on_base(result)
        if before is None:
            is_alone = self.base.failed_build or result.test == BUILD
            reason = "the head is judged alone" if is_alone else "the base has no such test"
            return result, _change(result, "new_failure", reason)
        if result.failure:
            return self._case_by_case(result, result.failure)
        return result, self._by_name(result, before)

    @cached_property
    def _commands_stopped_on_base(self) -> tuple[str, ...]:
        """The prefix of each one's tests."""
        return tuple(test.removesuffix(NOT_RUN) for test, _ in self._on_base if test.endswith(f"/{NOT_RUN}"))

    def _whole_command_on_base(self, result: Result) -> Result | None:
        """A command has a result of its own only if it ends badly, which may be as flaky as any test."""
        if not is_whole_command(result) or result.outcome == "timeout":  # a timeout was tried twice
            return None
        prefix = f"{result.test}/"
        if any(test.startswith(prefix) and device == result.device for test, device in self._on_base):
            return result.model_copy(update={"outcome": "pass", "reason": None})
        return None

    def _newly_declined(self, result: Result, before: Result) -> Change | None:
        """Counts would not do: with other limits, the two sides are given other cases."""
        if not {result.outcome, before.outcome} <= JUDGED:
            return None
        cases = [case for case in result.declined_cases if case not in before.declined_cases]
        if not (cases and (subjects := self._subjects(result))):
            return None
        base, head = subjects
        for vector in map(head.vectors.of, filter(base.accepts, cases)):
            if can_run(base, [vector]) and not base.attempt(vector):
                return _change(result, "narrowed", f"it declines a case that the base passes: {vector.case}")
        return None

    def _known_failure(self, result: Result, before: Result) -> tuple[Result, Change] | None:
        """None if it is no worse than on the base."""
        if result.excused:
            blamed = self._commands_blames.get(_key(result), "both")
            if blamed in ("both", "too_rare"):  # a known failure may be a flaky one
                return None
            return _unexcused(result), _change(result, *_CHANGES[blamed])
        if before.outcome == "unsupported" or not (subjects := self._subjects(result)):
            return None
        base, head = subjects
        self.observer.note(f"comparing the known failure of {result.test} with the base")
        all_known = self._archive.known_failures(head, self.head.run.stack_of(result))
        if before.outcome == "known_failure":  # two hangs have nothing to compare
            all_known = [known for known in all_known if known.kind != "timeout"]
        if not all_known:
            return None
        pinned = [known.pinned for known in all_known]
        cheap = [known for known in all_known if not _is_costly(known, head)]
        cases = {series.vectors[-1].case for series in pinned}

        def is_known(case: Case) -> bool:
            return case in cases or any(known.reaches(case) for known in cheap)

        against = self._against(base, head, is_known, in_step=any(len(one.vectors) > 1 for one in pinned))
        if new := self._search(against, pinned):
            return new
        if against.gave_up or against.blames["unclear"]:
            return result, _no_new_failure(result, against)
        return None

    def _by_name(self, result: Result, before: Result) -> Change:
        if before.outcome == "error":
            return _change(result, "undecided", f"on the base it ended in an error: {before.reason}")
        blamed = self._commands_blames.get(_key(result), "alone")
        if blamed == "alone":
            return _change(result, "new_failure", f"on the base its outcome is {before.outcome}")
        if blamed != "both":
            return _change(result, *_CHANGES[blamed])
        if hides_tests(result):
            return _change(result, "undecided", "on both sides it stands for tests that have no result")
        if missing := missing_in(result.whole_reason):
            advice = "install it, list it under assets, or declare a known failure"
            return _change(
                result, "undecided", f"something is missing on both sides ({missing[:200]}); {advice}"
            )
        first_line = (result.reason or "").partition("\n")[0]
        return _change(result, "already_failing", f"it fails on the base too: {first_line}")

    @cached_property
    def _commands_blames(self) -> dict[ResultKey, Blame]:
        """For each test without cases that fails on the head, and that the base ran."""
        suspects = {}
        for result in self.head.run.results:
            now = _unexcused(result)
            if now.outcome not in FAILING or now.failure:
                continue
            if not (before := self._on_base.get(_key(result)) or self._whole_command_on_base(result)):
                continue
            if (before := _unexcused(before)).outcome in FAILING:
                suspects[_key(result)] = FailureHistory([before], [now])
            elif before.outcome == "pass":
                suspects[_key(result)] = FailureHistory([], [now], awaits_a_pass=True)
        return blame_by_reruns(suspects, self.base, self.head, self.observer)

    @cached_property
    def _archive(self) -> CaseStore:
        """The head's run has already given its warnings."""
        return CaseStore(self.head.job.project, self.head.job.suite or "", lambda _: None)

    def _subjects(self, result: Result) -> tuple[KernelUnderTest, KernelUnderTest] | None:
        base, head = self.base.tests.get(_key(result)), self.head.tests.get(_key(result))
        if not (base and head and self.references.agree(self.head.plan.declarations, result.op, result.type)):
            return None
        maker = self.references.maker(self.head, head)
        return base.subject(maker, self.base.job.limits.case_s), head.subject(
            maker, self.head.job.limits.case_s
        )

    def _vectors(self, failure: Failure, maker: VectorFactory) -> list[TestVector]:
        if failure.file:
            return saved.load(self.head.job.project.home / failure.file).vectors(maker)
        return [maker.of(case) for case in (failure.after, failure.case) if case]

    def _case_by_case(self, result: Result, failure: Failure) -> tuple[Result, Change]:
        if not (subjects := self._subjects(result)):
            return result, _change(result, "new_failure", "the base cannot run its case")
        base, head = subjects
        self.observer.note(f"trying the failure of {result.test} on the base")
        vectors = self._vectors(failure, head.vectors)
        if not can_run(base, vectors):
            return result, _change(result, "new_failure", "the base does not take its case")
        blamed = blame(head, base, vectors, _finding(result, failure))
        if blamed != "both":
            return result, _change(result, *_CHANGES[blamed])
        if failure.kind == "compile_error":
            return result, _change(result, "undecided", "it compiles on neither side, so it was not judged")
        # A trial stops at its first failure, so an old fault could hide a new one.
        against = self._against(base, head, lambda _: True, in_step=failure.after is not None)
        first = (
            [] if failure.kind in NO_OUTPUT else [VectorSeries(vectors)]
        )  # whose outputs are yet to be compared
        return self._search(against, first) or (result, _no_new_failure(result, against))

    def _against(
        self, base: KernelUnderTest, head: KernelUnderTest, wanted: Callable[[Case], bool], *, in_step: bool
    ) -> DifferentialKernel:
        return DifferentialKernel(
            head.kernel,
            head.backend,
            head.vectors,
            head.timeout_s,
            head=head,
            base=base,
            patience_s=PATIENCE * self.head.job.profile.shrink_s,
            wanted=wanted,
            in_step=in_step,
        )

    def _search(self, against: DifferentialKernel, first: list[VectorSeries]) -> tuple[Result, Change] | None:
        """Look through the cases for a failure that the base does not share."""
        job, maker = self.head.job, against.vectors
        planned = plan(maker.op, maker.fmt, job.profile, job.seed) + timed_cases(job, against.head)
        trial = Trial(against, shrink_s=job.profile.shrink_s)
        verdict = trial.begin(first, planned) or trial.advance(planned)
        if verdict and verdict.result.outcome in FAILING:
            new = self._archive.keep(verdict, against.backend.device).result
            if against.conviction == "differs":
                return new, _change(new, *_CHANGES["differs"])
            if verdict.evidence and not can_run(against.base, verdict.evidence.vectors):
                return new, _change(new, "new_failure", "the base does not take its case")
            return new, _change(new, "new_failure", "the base fails other cases, but passes this one")
        if trial.stall or (verdict and not against.gave_up):
            raise InfrastructureError(verdict.result.reason if verdict else trial.stall)
        return None

    def _fixed(self, before: Result, result: Result) -> Change | None:
        fixed = _change(result, "fixed", (before.reason or "").partition("\n")[0])
        if not (before.failure and (subjects := self._subjects(result))):
            return fixed if result.outcome == "pass" else None
        base, head = subjects
        vectors = self._vectors(before.failure, head.vectors)
        finding = head.attempt_in_order(vectors) if can_run(head, vectors) else None
        if not can_run(head, vectors) or (finding and finding.kind == "unsupported"):
            return _change(
                result, "narrowed", f"it no longer takes the case that the base fails: {before.failure.case}"
            )
        if finding:
            return _change(result, *_CHANGES[blame(head, base, vectors, finding)])
        blamed = blame(base, head, vectors, _finding(before, before.failure))
        if blamed == "both":
            return _change(result, "already_failing", "the base's failing case still fails at times")
        if blamed in ("differs", "unclear"):
            return _change(result, "undecided", "the base's failing case now fails at times, in another way")
        return fixed if blamed == "alone" else None


def _is_costly(known: PinnedFailure, subject: KernelUnderTest) -> bool:
    """Whether a trial leaves out this known failure's other cases."""
    if known.kind == "timeout":
        return True
    vectors = known.pinned.vectors
    finding = subject.attempt_in_order(vectors) if can_run(subject, vectors) else None
    return finding is not None and finding.is_costly


def _no_new_failure(result: Result, against: DifferentialKernel) -> Change:
    """It is already failing only if every case was compared, and each failure is the base's too."""
    for blamed in ("unclear", "too_rare"):
        if against.blames[blamed]:
            return _change(result, *_CHANGES[blamed])
    if against.gave_up:
        advice = "declare them as a known failure on the base branch"
        reason = f"so many cases crash or hang on both sides that the rest were not compared; {advice}"
        return _change(result, "undecided", reason)
    if not against.had_an_output:
        return _change(result, "undecided", _NOTHING_JUDGED)
    shared = counted(max(against.blames["both"], 1), "case")
    return _change(result, "already_failing", f"the base fails {shared} in the same way; no other fails")
