"""From a timing session's measurements and decisions to the benchmarks of a run file."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from gate.engine.benchmark.verdicts import BenchmarkDecision
from gate.engine.records import FAILING
from gate.engine.records.benchmark import Benchmark, Pair, Sweep
from gate.engine.records.comparison import Change, ChangeKind
from gate.runners.benchmark.measurements import (
    SIDES,
    BenchmarkLog,
    MeasurementError,
    Samples,
    Side,
    SideStats,
    TimerPair,
)
from gate.runners.benchmark.session import TimingSession

# In these formats, rows that share a name count as samples of one benchmark.
_FREE_FORMATS = ("jsonl", "regex")
MAX_SAMPLE_SPREAD = 3  # samples further apart than this factor are taken for different rows
MAX_SAMPLE_LOSS = 1.1
_NAME_EACH_ROW = "if they are different rows, give each its own name"
_TOO_FEW = BenchmarkDecision("inconclusive", None, reason="too few pairs gave a value")


@dataclass(frozen=True)
class Assessment:
    benchmark: Benchmark
    change: Change | None = None  # if the change broke or removed it
    gap: str = ""  # why it could not be timed, if that leaves the comparison with no answer
    expects_verdict: bool = True  # both sides have it


def assess(
    session: TimingSession, pair: TimerPair, decisions: Mapping[str, BenchmarkDecision]
) -> Iterator[Assessment]:
    logs = pair.logs
    # If no output ever named its rows, the command stands for them.
    if not logs and pair.processes["head"].errors and pair.selected(pair.head.name):
        logs = {pair.head.name: BenchmarkLog(Samples(device=pair.head.device, unit=""))}
    for name, log in logs.items():
        base, head = (
            SideStats(log.stats[side].values, log.stats[side].errors + pair.processes[side].errors)
            for side in SIDES
        )
        if pair.is_new and not base.values:
            base = SideStats()  # the base need not be able to run the head's command
        benchmark = _undecided(session, name, log)
        if mismatch := pair.mismatch or log.mismatch:
            gap = f"base and head are not comparable because of a {mismatch}"
            yield Assessment(benchmark.model_copy(update={"reason": mismatch}), gap=gap)
        elif _mixes_rows(benchmark):
            yield _not_comparable(benchmark, f"its samples are far apart in every run; {_NAME_EACH_ROW}")
        elif base.values and head.values:
            benchmark = _decided(benchmark, decisions.get(name, _TOO_FEW), session.margin(name))
            yield _timed_on_both(benchmark, base, head)
        elif head.values:
            yield _without_baseline(benchmark, base)
        elif base.values or head.errors:
            yield _without_head_value(benchmark, base, head)


def _undecided(session: TimingSession, name: str, log: BenchmarkLog) -> Benchmark:
    latest = log.latest
    return Benchmark(
        name=name,
        device=session.identify(latest.device).id,
        unit=latest.unit,
        better=latest.better,
        verdict="not_comparable",
        control=session.is_control(name),
        method=latest.method,
        clock_mhz=session.monitor.clock_mhz(latest.device),
        sweep=latest.sweep,
        axes=latest.axes,
        pairs=log.pairs,
    )


def _not_comparable(benchmark: Benchmark, reason: str) -> Assessment:
    benchmark = benchmark.model_copy(update={"verdict": "not_comparable", "reason": reason})
    return Assessment(benchmark, gap=f"{benchmark.name}: {reason}")


def _decided(benchmark: Benchmark, decision: BenchmarkDecision, margin: float) -> Benchmark:
    pairs = [pair for pair in benchmark.pairs if pair.base and pair.head]
    if decision.verdict in ("slower", "faster"):  # only the confirming pairs decided it
        pairs = [pair for pair in pairs if pair.stage == "confirm"]
    fields: dict[str, object] = {
        "verdict": decision.verdict,
        "reason": decision.reason,
        "margin": margin,
        "blocking": decision.verdict == "slower",
        "base_value": _value(pairs, "base"),
        "value": _value(pairs, "head") or _value(benchmark.pairs, "head"),
    }
    if loss := decision.loss:
        sign = 1 if benchmark.better == "lower" else -1
        change, *ends = (math.expm1(min(sign * x, 700)) for x in (loss.mean, *loss.interval(decision.alpha)))
        fields |= {"change": change, "interval": tuple(sorted(ends)), "confidence": 1 - decision.alpha}
    return benchmark.model_copy(update=fields)


def _timed_on_both(benchmark: Benchmark, base: SideStats, head: SideStats) -> Assessment:
    if benchmark.verdict != "slower" and _one_sample_is_slower(benchmark):
        return _not_comparable(benchmark, f"one of its samples is slower in every run; {_NAME_EACH_ROW}")
    failures = max(len(head.errors), base.values - head.values)  # a row that is not printed has no error
    if not failures:
        return Assessment(benchmark)
    tries = f"{failures} of {failures + head.values} tries"
    note = f"in {tries} on the head, {head.errors[0].reason if head.errors else 'it was not printed'}"
    benchmark = benchmark.model_copy(update={"outcome": "flaky", "note": note})
    return Assessment(benchmark, gap=f"{benchmark.name} failed in {tries}")


def _without_baseline(benchmark: Benchmark, base: SideStats) -> Assessment:
    error = base.errors[0] if base.errors else MeasurementError("unsupported", "")
    reason = f"on the base, {error.reason}" if error.reason else "no baseline: only the head has it"
    gap = f"{benchmark.name} could not be timed on the base" if error.outcome == "error" else ""
    benchmark = benchmark.model_copy(update={"value": _value(benchmark.pairs, "head"), "reason": reason})
    return Assessment(benchmark, gap=gap, expects_verdict=error.outcome != "unsupported")


def _without_head_value(benchmark: Benchmark, base: SideStats, head: SideStats) -> Assessment:
    error = head.errors[0] if head.errors else MeasurementError("skipped", "only the base has it")
    benchmark = benchmark.model_copy(update={"reason": error.reason, "outcome": error.outcome})

    def blamed(kind: ChangeKind, reason: str) -> Assessment:
        change = Change(test=benchmark.name, device=benchmark.device, kind=kind, reason=reason)
        return Assessment(benchmark, change, expects_verdict=False)

    if not head.errors:
        return blamed("vanished", "the base has this benchmark, and the head does not")
    if error.outcome == "unsupported":
        if base.values:
            return blamed("unsupported", f"the base timed it, and the head declines it: {error.reason}")
        return Assessment(benchmark, expects_verdict=False)
    if error.outcome in FAILING and all(on_base.outcome == "unsupported" for on_base in base.errors):
        return blamed("new_failure", error.reason)
    where = "on the head" if base.values else "on either side"
    return Assessment(benchmark, gap=f"{benchmark.name} could not be timed {where}")


def _mixes_rows(benchmark: Benchmark) -> bool:
    """Whether its samples look like different rows, so that their median would hide a change in one."""
    runs = [samples for pair in benchmark.pairs for samples in (pair.base, pair.head) if samples]
    if benchmark.method not in _FREE_FORMATS or not runs:
        return False
    warm = (samples[1:] if len(samples) > 2 else samples for samples in runs)  # the first may be cold
    return all(max(samples) > MAX_SAMPLE_SPREAD * min(samples) for samples in warm)


def _one_sample_is_slower(benchmark: Benchmark) -> bool:
    """Whether the nth sample is clearly worse in every run of the head than in any run of the base."""
    pairs = [pair for pair in benchmark.pairs if pair.stage != "void"]
    lengths = {len(samples) for pair in pairs for samples in (pair.base, pair.head)}
    if benchmark.method not in _FREE_FORMATS or len(pairs) < 4 or len(lengths) > 1 or lengths == {1}:
        return False
    for position in range(lengths.pop()):
        base, head = [pair.base[position] for pair in pairs], [pair.head[position] for pair in pairs]
        low, high = (base, head) if benchmark.better == "lower" else (head, base)
        if min(high) > MAX_SAMPLE_LOSS * max(low):
            return True
    return False


def _value(pairs: Sequence[Pair], side: Side) -> float | None:
    medians = [median(samples) for pair in pairs if pair.stage != "void" and (samples := getattr(pair, side))]
    return geometric_mean(medians) if medians else None


def sweeps_of(benchmarks: Sequence[Benchmark]) -> list[Sweep]:
    groups: dict[str, list[Benchmark]] = {}
    for benchmark in benchmarks:
        if benchmark.sweep and not benchmark.control:
            groups.setdefault(benchmark.sweep, []).append(benchmark)
    return [_sweep(name, group) for name, group in groups.items() if len(group) > 1]


def _sweep(name: str, benchmarks: list[Benchmark]) -> Sweep:
    verdicts = {benchmark.verdict for benchmark in benchmarks}
    worst = max(benchmarks, key=lambda benchmark: (benchmark.verdict == "slower", benchmark.loss)).name
    if {"slower", "faster"} <= verdicts:
        return Sweep(name=name, verdict="mixed", worst=worst)
    order = ("slower", "faster", "inconclusive", "not_comparable", "same")
    verdict = next(verdict for verdict in order if verdict in verdicts)
    return Sweep.model_validate({"name": name, "verdict": verdict, "worst": worst})
