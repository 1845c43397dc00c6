"""Whether a `[[test]]` command's failure is the head's alone. With no saved case, the commands run again."""

import time
from dataclasses import dataclass

from gate.engine.against import FAILURES_WHEN_OUT_OF_TIME, MAX_RERUN_S, Blame
from gate.engine.error_messages import Similarity, compare_messages
from gate.engine.records import FAILING, Result
from gate.runners.commands.running import run_tests
from gate.runners.comparing.testing import TestedRevision
from gate.runners.jobs import Observer

ResultKey = tuple[str, str]  # a test and a device
MAX_ROUNDS = 50
MAX_FAILURES_IN_A_ROW = 10


@dataclass
class FailureHistory:
    """Each time that one test has failed on either side."""

    base: list[Result]
    head: list[Result]
    # The base passed at first, and neither side has since. Only a pass shows that the test is flaky.
    awaits_a_pass: bool = False

    @property
    def is_in_doubt(self) -> bool:
        if unshared := self.unshared():
            return len(unshared) < FAILURES_WHEN_OUT_OF_TIME
        return self.awaits_a_pass and len(self.base) < MAX_FAILURES_IN_A_ROW

    def unshared(self) -> list[Similarity]:
        """For each of the head's that is not the base's too, how unlike those it is."""
        return [likeness for likeness in map(self._likeness, self.head) if likeness != "same"]

    def _likeness(self, result: Result) -> Similarity:
        outcomes = ("fail", "flaky") if result.outcome in ("fail", "flaky") else (result.outcome,)
        on_base = [one.whole_reason for one in self.base if one.outcome in outcomes]
        return compare_messages(result.whole_reason, on_base)

    def blame(self, tries: int) -> Blame:
        if not (unshared := self.unshared()):
            return "only_later" if self.awaits_a_pass else "both"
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
