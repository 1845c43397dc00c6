"""Which runs count for a commit, and what each shows for one of its cards.

A run may hold several cards, and one card's error is not another's.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gate.engine.gating.policy import Policy
from gate.engine.hardware.devices import UNIDENTIFIED
from gate.engine.records import FAILING, JUDGED, DeclaredPart, Gap, Result, Run, Stack
from gate.engine.records.benchmark import Benchmark, is_bundled_control
from gate.engine.records.status import is_result_of, partial_gaps
from gate.engine.text import PLACEHOLDER

StackFilter = Callable[[Stack], bool]
Exclusion = Literal[
    "other_commit", "reported", "dirty", "bundled", "calibration", "not_compared", "other_base"
]
WHY_EXCLUDED: dict[Exclusion, str] = {
    "other_commit": "it tested another commit",
    "reported": "it was reported, and not measured by gate",
    "dirty": "it tested uncommitted changes",
    "bundled": "it tested gate's own kernels, and not the project's",
    "calibration": "it is a calibration",
    "not_compared": "a change needs `gate compare`, and it is from `gate run`",
    "other_base": "it was not compared with its merge base on the base branch",
}


def exclusion_reason(
    run: Run, commit: str, *, is_change: bool, other_bases: Collection[str]
) -> Exclusion | None:
    """Why the run says nothing about the commit, for better or worse."""
    compared = run.comparison
    holds: dict[Exclusion, bool] = {
        "other_commit": run.commit != commit,
        "reported": run.source != "measured",
        "dirty": run.dirty,
        "bundled": run.bundled,
        "calibration": compared is not None and compared.calibration,
        "not_compared": is_change and compared is None,
        "other_base": compared is not None and compared.base_commit in other_bases,
    }
    return next((reason for reason in holds if holds[reason]), None)


def devices_of(run: Run, chosen: StackFilter) -> set[str]:
    return {device.id for device in run.devices if chosen(device.stack)}


@dataclass(frozen=True, eq=False)
class EligibleRun:
    """A run that counts, held to the base branch's policy. It may fail a commit that it cannot pass."""

    run: Run
    policy: Policy

    @cached_property
    def gaps(self) -> list[Gap]:
        """Without the backends that its machine lacks, which another runner may have."""
        own = [gap for gap in self.run.gaps if gap.kind != "backend_untested"]
        return [*own, *self._departures()]

    def _departures(self) -> Iterator[Gap]:
        run, policy = self.run, self.policy
        yield from partial_gaps(run)
        if run.folder != policy.folder:
            places = [folder or "the top folder" for folder in (run.folder, policy.folder)]
            message = f"it tested the project in {places[0]}, and the policy was read from {places[1]}"
            yield Gap(kind="other_policy", message=message)
        elif run.comparison and policy.settings_digest not in (None, run.comparison.policy_digest):
            message = "it ran under other settings than the base branch's gate.toml has now"
            yield Gap(kind="other_policy", message=message)

    def fails_on(self, devices: set[str]) -> bool:
        run = self.run
        if not (compared := run.comparison):
            return any(result.outcome in FAILING and result.device in devices for result in run.results)
        outside = {ratio.cell for ratio in compared.ratios if ratio.blocking}
        cells = {cell.device for cell in run.benchmarks if cell.blocking or cell.name in outside}
        return bool(devices & (cells | {change.device for change in compared.changes if change.blocking}))

    def gap_on(self, devices: set[str]) -> Gap | None:
        """Why it does not pass on these devices. Every gap counts, unless it is another card's."""
        cards = devices_of(self.run, lambda stack: stack.kind != "cpu" and stack.card != UNIDENTIFIED)
        if gap := next((gap for gap in self.gaps if gap.device not in cards - devices), None):
            return self._with_cause(gap)
        if self._passes_on(devices):
            return None
        outcomes: list[Result | Benchmark] = [*self.run.results, *self.run.benchmarks]
        reasons = [one.reason for one in outcomes if one.device in devices and one.reason]
        reasons += [f"{one.backend} was not tested, because {one.reason}" for one in self.run.untested]
        return Gap(kind="nothing_passes", message=": ".join(["nothing passed on it", *reasons[:1]]))

    def _with_cause(self, gap: Gap) -> Gap:
        errors = (r for r in self.run.results if r.outcome == "error" and r.device == gap.device)
        if gap.kind == "errors" and (error := next(errors, None)):
            return gap.model_copy(update={"message": f"{gap.message}: {error.reason}"})
        return gap

    def _passes_on(self, devices: set[str]) -> bool:
        """Timings alone will do only on a device for which the project has no test."""
        own = [r for r in self.run.results if r.device in devices and r.kernel != PLACEHOLDER]
        if own or (self.run.untested and not self.run.results):
            return any(result.outcome == "pass" for result in own)
        # A [[bench]] that gate.toml names as a control is judged by standing still.
        own_cells = (cell for cell in self.run.benchmarks if not is_bundled_control(cell.name))
        timed = [*self.run.timed, *(cell for cell in own_cells if cell.verdict == "same")]
        return any(cell.device in devices for cell in timed)

    def devices_that_ran(self, part: DeclaredPart) -> set[str]:
        """Those on which this part of the project was judged, or timed."""
        run = self.run
        if part.kind == "bench":
            cells = (cell for cell in run.benchmarks if cell.outcome != "unsupported")
            return {cell.device for cell in cells if _is_cell_of(part, cell.name)}
        if part.kind == "kernels" and any(one.backend == part.backend and one.tests for one in run.untested):
            return set()  # some of them had no device
        return {r.device for r in run.results if r.outcome in JUDGED and is_result_of(part, r)}


def _is_cell_of(part: DeclaredPart, name: str) -> bool:
    return name == part.name or name.startswith((f"{part.name}/", f"{part.name}["))
