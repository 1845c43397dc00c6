"""What tells the failure that is being sought from any other."""

import re
from collections.abc import Sequence

from gate.engine.bisection.probes import Probe
from gate.engine.faults import FindingKind
from gate.engine.records import FAILING, Outcome, Record, Result, Stack

# These vary between runs and commits: paths, and whatever holds a digit or stands for a number.
_INCIDENTAL = re.compile(r"\S*[/\\]\S*|\w+\.\w+:\d+|\w*\d\w*|\b(?:nan|inf)\b", re.I)


class Signature(Record):
    test: str
    device: str
    stack: Stack
    outcome: Outcome
    reason: str
    command: str = ""  # the [[test]] that reported it
    kind: FindingKind | None = None  # of a declared kernel's failure
    case: str | None = None  # its saved case

    @classmethod
    def of(cls, result: Result, stack: Stack, command: str = "") -> "Signature":
        return cls(
            test=result.test,
            device=result.device,
            stack=stack,
            outcome=result.outcome,
            reason=result.reason or "",
            command=command,
            kind=result.failure.kind if result.failure else None,
            case=result.failure.file if result.failure else None,
        )

    def probe_of(self, commit: str, results: Sequence[Result]) -> Probe:
        """What a run's results say of this failure."""
        here = [result for result in results if result.device == self.device] or results
        own = next((result for result in here if result.test == self.test), None)
        if own is None:
            return self._without_the_test(commit, here)
        if own.failure:
            return judged(commit, own.outcome, own.reason, alike=own.failure.kind == self.kind)
        alike = own.outcome == self.outcome and gist(own.reason or "") == gist(self.reason)
        return judged(commit, own.outcome, own.reason, alike=alike)

    def _without_the_test(self, commit: str, results: Sequence[Result]) -> Probe:
        whole_command = self.test.lower() == f"{self.stack.backend}/{self.command}".lower()
        # Another failure may have kept the test from running.
        obstacles = {"error"} if whole_command else {"error", *FAILING}
        if other := next((result for result in results if result.outcome in obstacles), None):
            return judged(commit, other.outcome, f"{other.test}: {other.reason}", alike=False)
        return Probe(commit=commit, absent=not whole_command)


def judged(commit: str, outcome: Outcome, reason: str | None, *, alike: bool) -> Probe:
    if outcome == "pass" or (alike and outcome in FAILING):
        return Probe(commit=commit, failed=outcome != "pass")
    what = "another failure" if outcome in FAILING else outcome
    return Probe(commit=commit, skip=f"{what}: {headline(reason or '')}", error=outcome == "error")


def headline(reason: str) -> str:
    """The first line, and the second where the first only leads up to it, as Rust's panics do."""
    lines = [line.strip() for line in reason.strip().split("\n")]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])[:300]


def gist(reason: str) -> set[str]:
    return set(re.findall(r"[^\W\d]+", _INCIDENTAL.sub(" ", headline(reason))))
