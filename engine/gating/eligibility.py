"""Which runs count for a commit, and what each of them shows on a card. decide.py asks, in order:

1. Does the run count at all? If it has an `exclusion_reason`, it can neither pass nor fail the commit.
2. Did it fail on the card (`EligibleRun.fails_on`)?
3. Does it lack evidence there (`EligibleRun.gap_on`)? Then it has no answer. Otherwise it passes.

A run may hold several cards, and one card's error does not count against another.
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
    "other_commit", "reported", "dirty", "bundled", "calibration", "drift", "not_compared", "other_base"
]
WHY_EXCLUDED: dict[Exclusion, str] = {
    "other_commit": "it tested another commit",
    "reported": "it was imported, and not measured by gate",
    "dirty": "it tested uncommitted changes",
    "bundled": "it tested gate's own kernels, and not the project's",
    "calibration": "it is a calibration",
    "drift": "it is from `gate drift`",
    "not_compared": "it is from `gate run`, and a pull request needs `gate compare`",
    "other_base": "it was not compared with its merge base on the base branch",
}


def exclusion_reason(
    run: Run, commit: str, *, is_change: bool, other_bases: Collection[str]
) -> Exclusion | None:
    """Why the run does not count for the commit, or None if it does."""
    comparison = run.comparison
    applies: dict[Exclusion, bool] = {
        "other_commit": run.commit != commit,
        "reported": run.source != "measured",
        "dirty": run.dirty,
        "bundled": run.bundled,
        "calibration": comparison is not None and comparison.calibration,
        "drift": run.drift is not None,
        "not_compared": is_change and comparison is None,
        "other_base": comparison is not None and comparison.base_commit in other_bases,
    }
    return next((reason for reason in applies if applies[reason]), None)


def devices_of(run: Run, chosen: StackFilter) -> set[str]:
    return {device.id for device in run.devices if chosen(device.stack)}


@dataclass(frozen=True, eq=False)
class EligibleRun:
    """A run that counts, held to the base branch's policy. Even if it has gaps, its failures block."""

    run: Run
    policy: Policy

    @cached_property
    def gaps(self) -> list[Gap]:
        """A backend that its machine lacks is no gap here, since another runner may have it."""
        gaps = [gap for gap in self.run.gaps if gap.kind != "backend_untested"]
        return [*gaps, *partial_gaps(self.run), *self._policy_gaps()]

    def _policy_gaps(self) -> Iterator[Gap]:
        run, policy = self.run, self.policy
        if run.folder != policy.folder:
            folders = [folder or "the top folder" for folder in (run.folder, policy.folder)]
            message = f"it tested the project in {folders[0]}, and the policy was read from {folders[1]}"
            yield Gap(kind="other_policy", message=message)
        elif run.comparison and policy.settings_digest not in (None, run.comparison.policy_digest):
            message = "its settings differ from the base branch's current gate.toml"
            yield Gap(kind="other_policy", message=message)

    def fails_on(self, devices: set[str]) -> bool:
        """Whether something failed on these devices. In a comparison, only what blocks counts."""
        run = self.run
        if not run.comparison:
            return any(result.outcome in FAILING and result.device in devices for result in run.results)
        out_of_range = {ratio.cell for ratio in run.comparison.ratios if ratio.blocking}
        failing = {bench.device for bench in run.benchmarks if bench.blocking or bench.name in out_of_range}
        failing |= {change.device for change in run.comparison.changes if change.blocking}
        return bool(devices & failing)

    def gap_on(self, devices: set[str]) -> Gap | None:
        """Why it does not pass on these devices. Every gap counts, unless it is another card's."""
        cards = devices_of(self.run, lambda stack: stack.kind != "cpu" and stack.card != UNIDENTIFIED)
        other_cards = cards - devices
        for gap in self.gaps:
            if gap.device not in other_cards:
                return self._with_cause(gap)
        if self._passes_on(devices):
            return None
        items: list[Result | Benchmark] = [*self.run.results, *self.run.benchmarks]
        reasons = [item.reason for item in items if item.device in devices and item.reason]
        reasons += [f"{u.backend} was not tested, because {u.reason}" for u in self.run.untested]
        return Gap(kind="nothing_passes", message=": ".join(["nothing passed on it", *reasons[:1]]))

    def _with_cause(self, gap: Gap) -> Gap:
        """The gap, with the first error's reason added if it counts errors."""
        errors = [r for r in self.run.results if r.outcome == "error" and r.device == gap.device]
        if gap.kind == "errors" and errors:
            return gap.model_copy(update={"message": f"{gap.message}: {errors[0].reason}"})
        return gap

    def _passes_on(self, devices: set[str]) -> bool:
        """Whether a test passed. Timings alone will do only on a device for which the project has no test."""
        run = self.run
        results = [r for r in run.results if r.device in devices and r.kernel != PLACEHOLDER]
        if results and all(result.unaffected for result in results):
            return True
        if results or (run.untested and not run.results):
            return any(result.outcome == "pass" for result in results)
        # A [[bench]] that gate.toml names as a control has been judged if it did not move.
        steady = [b for b in run.benchmarks if b.verdict == "same" and not is_bundled_control(b.name)]
        return any(bench.device in devices for bench in [*run.timed, *steady])

    def devices_that_ran(self, part: DeclaredPart) -> set[str]:
        """The devices on which this part of the project was judged or timed."""
        run = self.run
        if part.kind == "bench":
            return {b.device for b in run.benchmarks if b.outcome != "unsupported" and _is_from(part, b.name)}
        if part.kind == "kernels" and any(u.backend == part.backend and u.tests for u in run.untested):
            return set()  # some of the kernels had no device
        return {r.device for r in run.results if r.outcome in JUDGED and is_result_of(part, r)}


def _is_from(command: DeclaredPart, benchmark: str) -> bool:
    return benchmark == command.name or benchmark.startswith((f"{command.name}/", f"{command.name}["))
