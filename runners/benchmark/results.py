"""From the couples' processes and the rule's decisions, to the benchmarks of a run file."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean, median

from gate.engine.benchmark.verdicts import BenchmarkDecision
from gate.engine.hardware.devices import Device
from gate.engine.records import FAILING, Gap
from gate.engine.records.benchmark import Benchmark, Pair, Sweep
from gate.engine.records.comparison import Change, ChangeKind
from gate.runners.benchmark.measurements import (
    SIDES,
    BenchmarkLog,
    MeasurementError,
    Samples,
    SideStats,
    TimerPair,
)

FAR_APART = 3
CLEARLY_APART = 1.1
_TOO_FEW = BenchmarkDecision("inconclusive", None, reason="too few pairs gave a figure")


@dataclass(frozen=True)
class Assessment:
    benchmark: Benchmark
    change: Change | None = None  # if the change broke or removed it
    problem: str = ""  # why it could not be timed, if that leaves the comparison without an answer
    expected: bool = True  # both sides have it, so a verdict was due

    @property
    def gap(self) -> Gap | None:
        if not self.problem:
            return None
        cell = self.benchmark
        return Gap(kind="not_timed", message=self.problem, device=cell.device, test=cell.name)


@dataclass(frozen=True)
class Assessor:
    decisions: dict[str, BenchmarkDecision]
    device_id: Callable[[Device], str]
    margin: Callable[[str], float] = field(kw_only=True)
    is_control: Callable[[str], bool] = field(kw_only=True)
    clocks: Mapping[str, tuple[int, int] | None] = field(kw_only=True)  # by device id

    def findings(self, timer_pair: TimerPair) -> Iterator[Assessment]:
        cells = timer_pair.cells
        # If no output ever named its rows, the command stands for them.
        if not cells and timer_pair.processes["head"].troubles and timer_pair.selected(timer_pair.head.name):
            cells = {timer_pair.head.name: BenchmarkLog(Samples(device=timer_pair.head.device, unit=""))}
        for name, cell in cells.items():
            base, head = (
                SideStats(
                    cell.accounts[side].figures,
                    cell.accounts[side].troubles + timer_pair.processes[side].troubles,
                )
                for side in SIDES
            )
            if timer_pair.is_new and not base.figures:
                base = SideStats()  # the base need not be able to run the head's command
            if finding := self._finding(
                self._benchmark(name, cell), timer_pair.unlike or cell.unlike, base, head
            ):
                yield finding

    def _benchmark(self, name: str, cell: BenchmarkLog) -> Benchmark:
        latest = cell.latest
        return Benchmark(
            name=name,
            device=self.device_id(latest.device),
            unit=latest.unit,
            better=latest.better,
            verdict="not_comparable",
            control=self.is_control(name),
            method=latest.method,
            clock_mhz=self.clocks.get(self.device_id(latest.device)),
            sweep=latest.sweep,
            axes=latest.axes,
            pairs=cell.pairs,
        )

    def _finding(self, cell: Benchmark, unlike: str, base: SideStats, head: SideStats) -> Assessment | None:
        if unlike:
            return Assessment(cell.model_copy(update={"reason": unlike}), problem=f"the sides have {unlike}")
        if _mixes_rows(cell):
            reason = "its samples lie far apart in every run; if they are different rows, name each"
            return Assessment(cell.model_copy(update={"reason": reason}), problem=f"{cell.name}: {reason}")
        if not head.figures:
            return _without_a_figure(cell, base, head)
        cell = cell.model_copy(update={"value": _level(cell.pairs, "head")})
        if not base.figures:
            trouble = base.troubles[0] if base.troubles else MeasurementError("unsupported", "")
            reason = f"on the base, {trouble.reason}" if trouble.reason else "only the head has it"
            problem = f"{cell.name} could not be timed on the base" if trouble.outcome == "error" else ""
            cell = cell.model_copy(update={"reason": reason})
            return Assessment(cell, problem=problem, expected=trouble.outcome != "unsupported")
        cell = self._decided(cell, self.decisions.get(cell.name, _TOO_FEW))
        if cell.verdict != "slower" and _one_sample_is_slower(cell):
            reason = "one of its samples is slower in every run; if they are different rows, name each"
            cell = cell.model_copy(update={"verdict": "not_comparable", "reason": reason})
            return Assessment(cell, problem=f"{cell.name}: {reason}")
        absent = [MeasurementError("fail", "it was not printed")] * (
            base.figures - head.figures - len(head.troubles)
        )
        if not (troubles := head.troubles + absent):
            return Assessment(cell)
        tries = f"{len(troubles)} of {len(troubles) + head.figures} tries"
        note = f"in {tries} on the head, {troubles[0].reason}"
        return Assessment(
            cell.model_copy(update={"outcome": "flaky", "note": note}),
            problem=f"{cell.name} failed in {tries}",
        )

    def _decided(self, cell: Benchmark, decision: BenchmarkDecision) -> Benchmark:
        moved = decision.verdict in ("slower", "faster")
        pairs = [p for p in cell.pairs if p.base and p.head and (p.stage == "confirm" or not moved)]
        found: dict[str, object] = {
            "verdict": decision.verdict,
            "reason": decision.reason,
            "margin": self.margin(cell.name),
            "blocking": decision.verdict == "slower",
            "base_value": _level(pairs, "base"),
            "value": _level(pairs, "head") or cell.value,
        }
        if loss := decision.loss:
            sign = 1 if cell.better == "lower" else -1
            change, *ends = (
                math.expm1(min(sign * x, 700)) for x in (loss.mean, *loss.interval(decision.alpha))
            )
            found |= {"change": change, "interval": tuple(sorted(ends)), "confidence": 1 - decision.alpha}
        return cell.model_copy(update=found)


def _mixes_rows(cell: Benchmark) -> bool:
    """Rows of one name count as samples, and a median would hide a change in one. The first may be cold."""
    runs = [samples for pair in cell.pairs for samples in (pair.base, pair.head) if samples]
    warm = [samples[len(samples) > 2 :] for samples in runs]
    return (
        cell.method in ("jsonl", "regex")
        and bool(warm)
        and all(max(one) > FAR_APART * min(one) for one in warm)
    )


def _one_sample_is_slower(cell: Benchmark) -> bool:
    """Whether the nth sample is clearly worse in every run of the head than in any run of the base."""
    pairs = [pair for pair in cell.pairs if pair.stage != "void"]
    lengths = {len(samples) for pair in pairs for samples in (pair.base, pair.head)}
    if cell.method not in ("jsonl", "regex") or len(pairs) < 4 or len(lengths) > 1 or lengths == {1}:
        return False
    for position in range(lengths.pop()):
        base, head = [pair.base[position] for pair in pairs], [pair.head[position] for pair in pairs]
        low, high = (base, head) if cell.better == "lower" else (head, base)
        if min(high) > CLEARLY_APART * max(low):
            return True
    return False


def _without_a_figure(cell: Benchmark, base: SideStats, head: SideStats) -> Assessment | None:
    def blamed(kind: ChangeKind, reason: str) -> Assessment:
        return Assessment(
            cell, Change(test=cell.name, device=cell.device, kind=kind, reason=reason), expected=False
        )

    if not head.troubles:
        cell = cell.model_copy(update={"reason": "only the base has it", "outcome": "skipped"})
        return blamed("vanished", "the base timed it, and the head does not") if base.figures else None
    trouble = head.troubles[0]
    cell = cell.model_copy(update={"reason": trouble.reason, "outcome": trouble.outcome})
    if trouble.outcome == "unsupported":
        if base.figures:
            return blamed("unsupported", f"the base timed it, and the head declines: {trouble.reason}")
        return Assessment(cell, expected=False)
    if trouble.outcome in FAILING and not any(one.outcome != "unsupported" for one in base.troubles):
        return blamed("new_failure", trouble.reason)
    sides = "on either side" if not base.figures else "on the head"
    return Assessment(cell, problem=f"{cell.name} could not be timed {sides}")


def _level(pairs: Sequence[Pair], side: str) -> float | None:
    medians = [median(samples) for pair in pairs if pair.stage != "void" and (samples := getattr(pair, side))]
    return geometric_mean(medians) if medians else None


def sweeps_of(benchmarks: Sequence[Benchmark]) -> list[Sweep]:
    groups: dict[str, list[Benchmark]] = {}
    for cell in benchmarks:
        if cell.sweep and not cell.control:
            groups.setdefault(cell.sweep, []).append(cell)
    return [_sweep(name, cells) for name, cells in groups.items() if len(cells) > 1]


def _sweep(name: str, cells: list[Benchmark]) -> Sweep:
    found = {cell.verdict for cell in cells}
    worst = max(cells, key=lambda cell: (cell.verdict == "slower", cell.loss)).name
    if {"slower", "faster"} <= found:
        return Sweep(name=name, verdict="mixed", worst=worst)
    order = ("slower", "faster", "inconclusive", "not_comparable", "same")
    return Sweep.model_validate(
        {"name": name, "verdict": next(v for v in order if v in found), "worst": worst}
    )
