"""What one run can say for one of its cards. A run may hold several, and one's error is not another's."""

from collections.abc import Callable, Sequence

from gate.engine.devices import UNIDENTIFIED
from gate.engine.records import FAILING, Run, Stack
from gate.engine.records.timings import DECIDED
from gate.engine.words import PLACEHOLDER

Chooser = Callable[[Stack], bool]


def objection(run: Run, commit: str) -> str:
    """Why the run says nothing about the commit, for better or worse. Empty if it does."""
    objections = {
        "it tested another commit": run.commit != commit,
        "it was reported, and not measured by gate": run.source != "measured",
        "it tested uncommitted changes": run.dirty,
        "it tested gate's own kernels, and not the project's": run.bundled,
        "it is a calibration": bool(run.comparison and run.comparison.calibration),
    }
    return next((reason for reason, holds in objections.items() if holds), "")


def devices_of(run: Run, chosen: Chooser) -> set[str]:
    return {device.id for device in run.devices if chosen(device.stack)}


def fails_on(run: Run, chosen: Chooser) -> bool:
    own = devices_of(run, chosen)
    if not (compared := run.comparison):
        return any(result.outcome in FAILING and result.device in own for result in run.results)
    outside = {ratio.cell for ratio in compared.ratios if ratio.blocking}
    cells = {cell.device for cell in run.benchmarks if cell.blocking or cell.name in outside}
    return bool(own & (cells | {change.device for change in compared.changes if change.blocking}))


def doubts(run: Run, chosen: Chooser) -> list[str]:
    """Why the run cannot vouch for the chosen devices. Trouble counts unless it is another card's."""
    own = devices_of(run, chosen)
    others = devices_of(run, lambda stack: stack.kind != "cpu" and stack.card != UNIDENTIFIED) - own
    active = {result.backend for result in run.results if result.device not in others}
    theirs = {result.backend for result in run.results} - active
    found = [gap.message for gap in run.gaps if gap.device not in others and gap.backend not in theirs]
    if not found and not _passes(run, own):
        reasons = (result.reason for result in run.results if result.device in own and result.reason)
        found.append(": ".join(["no test passed on it", *list(reasons)[:1]]))
    return found + [f"it ran only -k {run.selection}"] * bool(run.selection)


def _passes(run: Run, devices: set[str]) -> bool:
    """Timings alone will do only in a project that has no tests at all."""
    if run.results or run.untested:
        own = (result for result in run.results if result.device in devices and result.kernel != PLACEHOLDER)
        return any(result.outcome == "pass" for result in own)
    return any(c.verdict in DECIDED and not c.control and c.device in devices for c in run.benchmarks)


def most_telling(runs: Sequence[Run], chosen: Chooser) -> Run | None:
    """The run that speaks for the chosen devices: a failure stands, and a pass outranks no answer."""

    def rank(run: Run) -> tuple[bool, bool, bool, float]:
        return fails_on(run, chosen), not doubts(run, chosen), not run.selection, run.started_at.timestamp()

    return max((run for run in runs if devices_of(run, chosen)), key=rank, default=None)
