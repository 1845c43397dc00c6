"""What the base tests and the head no longer does."""

from collections.abc import Iterator

from gate.engine import coverage
from gate.engine.records import Result
from gate.engine.records.changes import Change
from gate.runners.comparing.reruns import Key
from gate.runners.comparing.testing import Tested


def lost_tests(base: Tested, head: Tested) -> Iterator[Change]:
    after = {(result.test, result.device): result for result in head.run.results}
    base_tests, head_tests = base.tests, head.tests
    for before in [] if base.failed_build else base.run.results:
        key = before.test, before.device
        losses = list(filter(None, [coverage.lost_result(before, after.get(key))]))
        if (
            not losses
            and key in base_tests
            and key in head_tests
            and before.cases
            and not head_tests[key].twin
        ):
            losses += coverage.lost_declaration(base_tests[key].kernel, head_tests[key].kernel, before.type)
        if key in after or not _stands_for_a_command(before, after):
            for kind, reason in losses:
                yield Change(test=before.test, device=before.device, kind=kind, reason=reason)


def _stands_for_a_command(before: Result, after: dict[Key, Result]) -> bool:
    """A command that crashed as a whole has such a result, which rightly goes once its tests run."""
    return any(test.startswith(f"{before.test}/") and device == before.device for test, device in after)
