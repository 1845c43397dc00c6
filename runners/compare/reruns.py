"""Whether a command's failure is new. It has no saved case, so it is rerun on both sides."""

import time
from dataclasses import dataclass, replace

from gate.engine.judging.differential import (
    FAILURES_WHEN_OUT_OF_TIME,
    MAX_RERUN_S,
    Blame,
)
from gate.engine.judging.error_messages import Similarity, compare_messages
from gate.engine.records import FAILING, Result
from gate.runners.compare.baseline import ResultKey, TestedRevision, key_of
from gate.runners.external.rerun import narrowed
from gate.runners.external.run import run_tests
from gate.runners.job import Observer

MAX_RERUNS = 50
MAX_FAILURES_IN_A_ROW = 10

_Reruns = dict[str, list[str]]  # by command: the tests to run, or none for all


@dataclass
class FailureHistory:
    """Every failure of one command's test, on either side."""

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
        """How similar to the base's each failure of the head is, leaving out those that are the same."""
        return [similarity for similarity in map(self._similarity, self.head) if similarity != "same"]

    def _similarity(self, result: Result) -> Similarity:
        outcomes = ("fail", "flaky") if result.outcome in ("fail", "flaky") else (result.outcome,)
        on_base = [failure.whole_reason for failure in self.base if failure.outcome in outcomes]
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
    """Whether `key` names a whole command that ended well. Only one that ends badly has a result itself."""
    command, device = key
    tests = [r for r in results if r.device == device and f"{r.test}/".startswith(f"{command}/")]
    return bool(tests) and all(result.outcome != "error" and result.test != command for result in tests)


def _what_to_rerun(
    suspects: dict[ResultKey, FailureHistory], base: TestedRevision, head: TestedRevision, observer: Observer
) -> tuple[_Reruns, list[Result], list[Result]]:
    """Only the failed tests, if they end alike without the others. With that, each side's results of them."""
    failed: dict[str, list[str]] = {}
    for test, _ in suspects:
        for command in head.built.config.test:
            if f"{test.partition('/')[2]}/".startswith(f"{command.name}/"):
                failed.setdefault(command.name, []).append(test.partition("/")[2][len(command.name) + 1 :])
    tests = {command.name: command for command in head.built.config.test}
    if all(all(names) and narrowed(tests[name], names) for name, names in failed.items()):
        results = _run_only(failed, head, observer)
        again = {key_of(result): result.whole_reason for result in results if result.outcome in FAILING}
        if all(
            key in again and compare_messages(again[key], [history.head[0].whole_reason]) == "same"
            for key, history in suspects.items()
        ):
            on_base = _run_only(failed, base, observer)
            failing = (key_of(result) for result in on_base if result.outcome in FAILING)
            if not any(key in suspects and suspects[key].awaits_a_pass for key in failing):
                return failed, on_base, results
    return {name: [] for name in failed}, [], []


def _run_only(commands: _Reruns, tested: TestedRevision, observer: Observer) -> list[Result]:
    project = tested.job.project
    tests = [
        narrowed(test, commands[test.name]) or test for test in project.config.test if test.name in commands
    ]
    project = replace(project, config=project.config.model_copy(update={"test": tests}))
    return run_tests(replace(tested.job, project=project), tested.built.context, observer).results


def blame_by_reruns(
    suspects: dict[ResultKey, FailureHistory], base: TestedRevision, head: TestedRevision, observer: Observer
) -> dict[ResultKey, Blame]:
    """Each suspect has failed once on the head. If one is in doubt, both sides run again at least once."""

    def rerun(tested: TestedRevision, results: list[Result] | None = None) -> None:
        results = results or _run_only(commands, tested, observer)
        failing = {key_of(result): result for result in results if result.outcome in FAILING}
        passing = {key_of(result) for result in results if result.outcome == "pass"}
        for key, failures in suspects.items():
            if key in failing:
                (failures.base if tested is base else failures.head).append(failing[key])
            elif key in passing or _command_passed(key, results):
                if tested is base:
                    failures.base_passed_again = True
                else:
                    failures.awaits_a_pass = False

    def in_doubt() -> bool:
        return any(failures.is_in_doubt for failures in suspects.values())

    commands: _Reruns = {}
    first_on_base: list[Result] = []
    first_on_head: list[Result] = []
    if in_doubt():
        observer.note("running the failed tests again, to tell a new failure from an old or flaky one")
        commands, first_on_base, first_on_head = _what_to_rerun(suspects, base, head, observer)
    deadline, tries = time.monotonic() + MAX_RERUN_S, 1
    while in_doubt() and (tries == 1 or (tries < MAX_RERUNS and time.monotonic() < deadline)):
        rerun(base, first_on_base if tries == 1 else None)
        if in_doubt():
            rerun(head, first_on_head if tries == 1 else None)
        tries += 1
    return {key: failures.blame(tries) for key, failures in suspects.items()}
