"""Which of the head's failures are new, and which of the base's are fixed."""

from dataclasses import dataclass
from functools import cached_property

from gate.engine import saved
from gate.engine.against import Against, Blame, blame, can_run
from gate.engine.attempts import Subject
from gate.engine.errors import Outage
from gate.engine.problems import Problem, Problems
from gate.engine.records import BUILD, FAILING, Failure, Result
from gate.engine.records.changes import Change, ChangeKind
from gate.engine.search import plan
from gate.engine.trial import Trial
from gate.engine.words import counted
from gate.runners.archive import Archive
from gate.runners.comparing.references import References
from gate.runners.comparing.reruns import Key, blame_by_reruns
from gate.runners.comparing.testing import Tested
from gate.runners.jobs import Observer
from gate.runners.supervisor import timed_cases

PATIENCE = 3  # times the profile's time for shrinking
_TOO_RARE = "it fails too rarely to tell whether the base does too"


def _key(result: Result) -> Key:
    return result.test, result.device


def _change(result: Result, kind: ChangeKind, reason: str) -> Change:
    return Change(test=result.test, device=result.device, kind=kind, reason=reason)


@dataclass(frozen=True)
class Correctness:
    base: Tested
    head: Tested
    references: References
    observer: Observer

    def compare(self) -> tuple[list[Result], list[Change]]:
        """The head's results, where a new failure takes the place of an old one, and the changes."""
        results, changes = [], list[Change]()
        for result in self.head.run.results:
            try:
                result, change = self._compare(result)
            except Outage as outage:
                change = _change(result, "undecided", f"it could not be compared with the base: {outage}")
            results.append(result)
            changes += filter(None, [change])
        return results, changes

    @cached_property
    def _on_base(self) -> dict[Key, Result]:
        return {} if self.base.failed_build else {_key(result): result for result in self.base.run.results}

    def _compare(self, result: Result) -> tuple[Result, Change | None]:
        before = self._on_base.get(_key(result))
        if result.outcome not in FAILING:
            was_wrong = (
                before and before.outcome in (*FAILING, "known_failure") and before.outcome != result.outcome
            )
            ran = result.outcome in ("pass", "known_failure")
            return result, self._fixed(before, result) if before and was_wrong and ran else None
        if before is None and self.base.failed_build == "error":
            return result, _change(result, "undecided", "the base could not be tested")
        if before is None:
            alone = "the base has no such test" * (not self.base.failed_build and result.test != BUILD)
            return result, _change(result, "new_failure", alone or "the head is judged alone")
        if result.failure:
            return self._case_by_case(result, result.failure)
        return result, self._by_name(result, before)

    def _by_name(self, result: Result, before: Result) -> Change:
        blamed = "both" if before.outcome in FAILING else self._rerun.get(_key(result), "alone")
        if blamed == "both":
            first_line = (result.reason or "").partition("\n")[0]
            return _change(result, "already_failing", f"it fails on the base too: {first_line}")
        if before.outcome == "error":
            return _change(result, "undecided", f"on the base it ended in an error: {before.reason}")
        if blamed == "unsure":
            return _change(result, "undecided", _TOO_RARE)
        return _change(result, "new_failure", f"on the base its outcome is {before.outcome}")

    @cached_property
    def _rerun(self) -> dict[Key, Blame]:
        failing = (_key(r) for r in self.head.run.results if r.outcome in FAILING and not r.failure)
        suspects = {key for key in failing if key in self._on_base and self._on_base[key].outcome == "pass"}
        return blame_by_reruns(suspects, self.base, self.head, self.observer) if suspects else {}

    def _subjects(self, result: Result) -> tuple[Subject, Subject] | None:
        base, head = self.base.tests.get(_key(result)), self.head.tests.get(_key(result))
        if not (base and head and self.references.agree(self.head.plan.declarations, result.op, result.type)):
            return None
        maker = self.references.maker(self.head, head)
        return base.subject(maker, self.base.job.limits.case_s), head.subject(
            maker, self.head.job.limits.case_s
        )

    def _problems(self, failure: Failure, maker: Problems) -> list[Problem]:
        if failure.file:
            return saved.load(self.head.job.project.home / failure.file).problems(maker)
        return [maker.of(case) for case in (failure.after, failure.case) if case]

    def _case_by_case(self, result: Result, failure: Failure) -> tuple[Result, Change]:
        if not (subjects := self._subjects(result)):
            return result, _change(result, "new_failure", "the base cannot run its case")
        base, head = subjects
        self.observer.note(f"trying the failure of {result.test} on the base")
        problems = self._problems(failure, head.problems)
        blamed = blame(head, base, problems, failure.kind)
        if blamed == "alone":
            ran = can_run(base, problems)
            return result, _change(
                result,
                "new_failure",
                "its case passes on the base" if ran else "the base does not take its case",
            )
        if blamed == "unsure":
            return result, _change(result, "undecided", _TOO_RARE)
        if failure.kind == "compile_error":
            return result, _change(result, "already_failing", "it fails on the base too")
        return self._beyond_the_base(result, base, head)

    def _beyond_the_base(self, result: Result, base: Subject, head: Subject) -> tuple[Result, Change]:
        """A trial stops at its first failure, so an old fault could hide a new one."""
        job, maker = self.head.job, head.problems
        patience_s = PATIENCE * job.profile.shrink_s
        against = Against(
            head.kernel, head.backend, maker, head.timeout_s, head=head, base=base, patience_s=patience_s
        )
        planned = plan(maker.op, maker.fmt, job.profile, job.seed) + timed_cases(job, head)
        verdict = Trial(against, shrink_s=job.profile.shrink_s).run([], planned)
        if verdict.result.outcome in FAILING:
            archive = Archive(job.project, job.suite or "", self.observer.warn)
            new = archive.keep(verdict, head.backend.device).result
            return new, _change(new, "new_failure", "the base fails other cases, but passes this one")
        if verdict.result.outcome == "error" and not against.gave_up:
            raise Outage(verdict.result.reason)
        if against.unsure:
            return result, _change(
                result, "undecided", "some cases fail too rarely to tell whether the base's do"
            )
        rest = (
            "the rest were not compared, since each costs a process" if against.gave_up else "no other fails"
        )
        return result, _change(
            result,
            "already_failing",
            f"the base fails the same {counted(max(against.shared, 1), 'case')}; {rest}",
        )

    def _fixed(self, before: Result, result: Result) -> Change | None:
        fixed = _change(result, "fixed", (before.reason or "").partition("\n")[0])
        if not (before.failure and (subjects := self._subjects(result))):
            return fixed if result.outcome == "pass" else None
        base, head = subjects
        problems = self._problems(before.failure, head.problems)
        finding = head.attempt_in_order(problems) if can_run(head, problems) else None
        if not can_run(head, problems) or (finding and finding.kind == "unsupported"):
            return _change(
                result, "narrowed", f"it no longer takes the case that the base fails: {before.failure.case}"
            )
        blamed = "both" if finding else blame(base, head, problems, before.failure.kind)
        if blamed == "both":
            return _change(result, "already_failing", "the base's failing case still fails at times")
        return fixed if blamed == "alone" else None
