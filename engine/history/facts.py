"""A run, cut into parts that repeat from run to run. Reports read these, and few of the results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from pydantic import field_validator

from gate.engine.history.variables import relevant_variables, without_build_variables
from gate.engine.records import (
    BUILD,
    JUDGED,
    Code,
    Compilation,
    Gap,
    Outcome,
    Record,
    Run,
    Stack,
    TestedDevice,
)
from gate.engine.records.status import CUT_SHORT, decisive, gaps_on, partial_gaps
from gate.engine.words import PLACEHOLDER

WRONG: frozenset[Outcome] = JUDGED - {"pass"}
MAX_REASONS = 3
MAX_REASON_CHARS = 200
_COMPILED: dict[str, Outcome] = {
    "compiles": "pass",
    "needs": "unsupported",
    "compile_error": "fail",
    "error": "error",
}


class CodeSummary(Record):
    """The code that ran, as the run describes it."""

    repository: str = ""
    commit: str | None = None
    tree: str | None = None
    committed_at: datetime | None = None
    edits: str = ""  # a hash of what was loaded, where no commit names it
    day: str = ""  # of a report that names no code at all: nothing else says whether it changed
    event: str = "local"
    pr: int | None = None
    branch: str | None = None
    bundled: str = ""  # gate's version, if these were its own kernels

    @property
    def code(self) -> str:
        """A name that is equal for runs of the same code. Empty for a report that names none."""
        if self.bundled:
            return f"gate {self.bundled}"
        return f"{self.commit or 'files'}+{self.edits[:6]}" if self.edits else self.commit or ""


class SetupSummary(Record):
    """Where and how it ran."""

    stack: Stack
    uuid: str = ""
    via: str = ""  # the program or test command, where one device is reached in several ways
    source: str
    suite: str
    profile: str
    sanitizer: str = ""
    compiled: bool = False  # the stack's card is an architecture, on which nothing ran

    @field_validator("stack")
    @classmethod
    def _without_irrelevant_variables(cls, stack: Stack) -> Stack:
        """Every report reads stacks from here, so such a variable splits no history and fills no row."""
        return stack.model_copy(update={"env": relevant_variables(stack)})


class OutcomeSummary(Record):
    outcomes: dict[Outcome, int] = {}
    failing: dict[str, Outcome] = {}
    reasons: dict[Outcome, list[str]] = {}  # the commonest, of tests that were not judged
    timed: bool = False  # it has benchmarks that belong in the project's trend
    left_out: int = 0  # cases too large for the device's memory
    gaps: list[Gap] = []  # why it was no whole run of the project on this card


class JudgedTests(Record):
    judged: dict[str, list[str]] = {}  # each test, with the variants that ran


@dataclass(frozen=True)
class RunSummary:
    """Of one device in a run, or of one architecture that it compiled for."""

    device: str | None
    setup: SetupSummary
    summary: OutcomeSummary
    roster: JudgedTests
    cases: int = 0


def revision_of(run: Run) -> CodeSummary:
    edits = day = ""
    if run.commit is None and run.source == "reported" and not run.files:
        day = run.started_at.date().isoformat()
    elif run.commit is None or run.dirty:
        edits = Code(changes=run.changes, files=run.files).digest
    named = run.model_dump(include={"repository", "commit", "tree", "committed_at", "event", "pr", "branch"})
    return CodeSummary(
        **named, edits=edits, day=day, bundled=(run.gate_version or "?") if run.bundled else ""
    )


def summaries_of(run: Run, *, calibration: bool = False) -> Iterator[RunSummary]:
    """`calibration` marks the base of one, which does not say so itself."""
    calibration = calibration or bool(run.comparison and run.comparison.calibration)
    for device in run.projects_devices:
        yield _device(run, device, calibration)
    for architecture in dict.fromkeys(one.architecture for one in run.compilations):
        yield _architecture(run, [one for one in run.compilations if one.architecture == architecture])


def _device(run: Run, device: TestedDevice, calibration: bool) -> RunSummary:
    results = [result for result in run.results if result.device == device.id]
    # That the project builds, or that the starter's placeholder passes, says nothing of the card.
    tests = [r for r in results if r.outcome != "pass" or not (r.test == BUILD or r.kernel == PLACEHOLDER)]
    cells = (cell for cell in run.benchmarks if cell.device == device.id and not cell.control)
    summary = OutcomeSummary(
        outcomes=Counter(result.outcome for result in tests),
        failing=decisive((r.test, r.outcome, r.outcome) for r in tests if r.outcome in WRONG),
        reasons=_reasons([(r.outcome, r.reason) for r in tests if r.outcome not in WRONG]),
        timed=not calibration and any(cell.value is not None for cell in cells),
        left_out=sum(result.left_out for result in tests),
        gaps=gaps_on(run, device),
    )
    judged = {r.test: sorted(r.variants) for r in results if r.outcome in JUDGED}
    stack = without_build_variables(device.stack) if run.bundled else device.stack
    setup = _setup(run, stack, uuid=device.uuid, via=device.id.partition("/")[2])
    return RunSummary(
        device.id, setup, summary, JudgedTests(judged=judged), sum(result.cases for result in results)
    )


def _architecture(run: Run, compilations: Sequence[Compilation]) -> RunSummary:
    name, compiler = compilations[0].architecture, max(one.compiler for one in compilations)
    stack = Stack(card=name, kind="gpu", backend="cuda", architecture=name, compiler=compiler)
    gaps = [*partial_gaps(run), *(gap for gap in run.gaps if gap.kind in CUT_SHORT)]
    if any(one.status == "error" for one in compilations):
        gaps.append(Gap(kind="errors", message="some kernels could not be compiled here"))
    summary = OutcomeSummary(
        outcomes=Counter(_COMPILED[one.status] for one in compilations),
        failing={one.test: "fail" for one in compilations if one.status == "compile_error"},
        reasons=_reasons([(_COMPILED[one.status], one.reason) for one in compilations]),
        gaps=gaps,
    )
    tried = JudgedTests(
        judged={c.test: [] for c in compilations if c.status in ("compiles", "compile_error")}
    )
    return RunSummary(None, _setup(run, stack, compiled=True), summary, tried)


def _setup(run: Run, stack: Stack, *, uuid: str = "", via: str = "", compiled: bool = False) -> SetupSummary:
    asked = run.model_dump(include={"source", "suite", "profile", "sanitizer"})
    return SetupSummary(**asked, stack=stack, uuid=uuid, via=via, compiled=compiled)


def _reasons(explained: Sequence[tuple[Outcome, str | None]]) -> dict[Outcome, list[str]]:
    counts: dict[Outcome, Counter[str]] = {}
    for outcome, reason in explained:
        if reason and outcome != "pass":
            counts.setdefault(outcome, Counter())[shortened(reason)] += 1
    return {
        outcome: sorted(seen, key=lambda reason: (-seen[reason], reason))[:MAX_REASONS]
        for outcome, seen in counts.items()
    }


def shortened(reason: str) -> str:
    text = " ".join(reason.split())
    return text if len(text) <= MAX_REASON_CHARS else f"{text[: MAX_REASON_CHARS - 3]}..."
