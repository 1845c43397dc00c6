"""The report of `gate compare`: a headline, and then only what changed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from gate.engine.hardware import cards
from gate.engine.records import BUILD, ExitCode, Run, Stack
from gate.engine.records.benchmark import CONTROL, Benchmark, Verdict
from gate.engine.records.comparison import LOST_COVERAGE, Change, Comparison
from gate.engine.text import counted
from gate.reports import benchmarks, text
from gate.reports.document import Section, Table
from gate.reports.run import details, failure_headline, grouped_failures

MAX_FAILURES = 10
MAX_GAPS = 3
_OTHER_VERDICTS: tuple[Verdict, ...] = ("faster", "same", "inconclusive", "not_comparable")
_WORDS = {ExitCode.GOOD: "PASSED", ExitCode.FAILED: "FAILED", ExitCode.NO_ANSWER: "NO ANSWER"}


def document(run: Run, root: Path | None = None, *, wanted: Sequence[str] = ()) -> list[Section]:
    """With `root`, replay commands work from the current folder."""
    compared = run.comparison
    assert compared is not None
    tables = [*_change_tables(run, compared), *_speed_tables(run, compared)]
    return [
        Section(headline(run), tables=tables),
        *new_failures(run, root),
        *benchmarks.sweep_sections(run, compared.sweeps),
        Section(_compared(run, compared), [*places(run), *notes(run, compared, wanted)]),
    ]


def headline(run: Run) -> str:
    gaps = text.messages(run.gaps)
    if len(gaps) > MAX_GAPS:
        gaps = [*gaps[:MAX_GAPS], f"and {len(gaps) - MAX_GAPS} more"]
    if run.exit_code == ExitCode.NO_ANSWER:
        return f"NO ANSWER: {'; '.join(gap.partition(chr(10))[0] for gap in gaps)}"
    return f"{_WORDS[run.exit_code]}: {'; '.join(summary(run))}"


def summary(run: Run) -> Iterator[str]:
    compared = run.comparison
    assert compared is not None
    kinds = Counter(change.kind for change in compared.changes)
    if compared.affects_nothing:
        yield text.AFFECTS_NOTHING
    elif run.failed_build:
        yield "the head does not build"
    elif kinds["new_failure"]:
        yield counted(kinds["new_failure"], "new failure")
    elif run.judged:
        yield f"no new failure in {counted(len(run.judged), 'test')}"
    elif any(result.unaffected for result in run.results):
        yield "the change can affect no test on this machine"
    elif run.shard:
        yield "this shard has no test"
    if lost := {(c.test, c.device) for c in compared.changes if c.blocking and c.kind in LOST_COVERAGE}:
        yield f"lost coverage in {counted(len(lost), 'test')}"
    if worse := sum(change.blocking and change.kind == "less_accurate" for change in compared.changes):
        yield f"lost accuracy in {counted(worse, 'test')}"
    if kinds["fixed"]:
        yield f"{kinds['fixed']:,} fixed"
    if outside := sum(ratio.blocking for ratio in compared.ratios):
        yield f"{counted(outside, 'ratio')} out of range"
    if timed := [benchmark for benchmark in run.benchmarks if not benchmark.control]:
        steady = f"{sum(b.verdict == 'same' for b in timed):,} of {counted(len(timed), 'benchmark')}"
        yield f"calibrated {steady}" if compared.calibration else f"benchmarks: {speed_summary(timed)}"


def speed_summary(timed: list[Benchmark]) -> str:
    verdicts = Counter(benchmark.verdict for benchmark in timed if not benchmark.identical)
    counts = [f"{verdicts[v]:,} {v.replace('_', ' ')}" for v in _OTHER_VERDICTS if verdicts[v]]
    if identical := sum(benchmark.identical for benchmark in timed):
        counts.append(f"{identical:,} with identical code")
    if not verdicts["slower"]:
        return ", ".join(counts)
    counts.insert(0, counted(verdicts["slower"], "regression"))
    mixed = "mixed, " if verdicts["faster"] else ""
    worst = max((b for b in timed if b.verdict == "slower"), key=lambda benchmark: benchmark.loss)
    return f"{mixed}{', '.join(counts)} (worst: {worst.name}, {benchmarks.percent(worst.change)})"


_NOUNS = {"fail": "failure", "flaky": "flaky test"}


def new_failures(run: Run, root: Path | None = None) -> list[Section]:
    assert run.comparison is not None
    new = {(c.test, c.device): c for c in run.comparison.changes if c.kind == "new_failure"}
    results = [result for result in run.results if (result.test, result.device) in new]
    reasons = {test: change.reason for (test, _), change in new.items()}
    sections = [
        Section(
            f"New {_NOUNS.get(group[0].outcome, group[0].outcome)}: {failure_headline(group[0], run)}",
            [*filter(None, details(group, root)), f"Counted as new because {reasons[group[0].test]}."],
        )
        for group in grouped_failures(run.model_copy(update={"results": results}))
    ]
    tests = {(result.test, result.device) for result in results}
    sections += [
        Section(f"New failure: {change.test}", change.reason.splitlines())
        for key, change in new.items()
        if key not in tests
    ]
    if len(sections) > MAX_FAILURES:
        more = len(sections) - MAX_FAILURES
        sections[MAX_FAILURES:] = [Section(f"And {more:,} more new failures, in the run file")]
    return sections


def _change_tables(run: Run, compared: Comparison) -> Iterator[Table]:
    errors = [
        Change(test=r.test, device=r.device, kind="undecided", reason=r.reason or "")
        for r in run.results
        if r.outcome == "error"
    ]
    lost = [change for change in compared.changes if change.kind in LOST_COVERAGE]
    worse = [change for change in compared.changes if change.kind == "less_accurate"]
    groups = {
        "Lost coverage, which blocks unless accepted with --accept": [c for c in lost if c.blocking],
        "Lost coverage, accepted for this commit": [c for c in lost if c.accepted],
        "Lost accuracy, which blocks unless accepted with --accept": [c for c in worse if c.blocking],
        "Lost accuracy, accepted for this commit": [c for c in worse if c.accepted],
        "No answer": [c for c in (*compared.changes, *errors) if c.kind == "undecided"],
        "Fixed": [c for c in compared.changes if c.kind == "fixed"],
        "Already failing on the base": [c for c in compared.changes if c.kind == "already_failing"],
    }
    for title, changes in groups.items():
        if rows := [[c.test, c.device, c.reason[:400]] for c in changes[: benchmarks.MAX_ROWS]]:
            shown_title = benchmarks.cut_title(title, len(changes) - len(rows))
            yield Table(shown_title, ["Test", "Device", "Why"], rows).trimmed()


def _speed_tables(run: Run, compared: Comparison) -> Iterator[Table]:
    if compared.calibration:
        steady = (benchmark for benchmark in run.benchmarks if benchmark.verdict == "same")
        rows = [
            [b.name, benchmarks.percent(b.change), benchmarks.interval(b), f"{b.margin:.1%}"] for b in steady
        ]
        yield Table("Margins", ["Benchmark", "Between the builds", "Interval", "Margin"], rows)
    by_loss = sorted(run.benchmarks, key=lambda benchmark: -benchmark.loss)
    reasons = {benchmark.reason for benchmark in run.benchmarks if not benchmark.control}
    groups = {
        "Regressions and speed-ups": [b for b in by_loss if b.verdict in ("slower", "faster")],
        "Inconclusive": [b for b in by_loss if b.verdict == "inconclusive" and not b.control],
        "Without a verdict": [
            b
            for b in run.benchmarks
            if b.outcome == "flaky"
            or (b.verdict == "not_comparable" and not (b.control and b.reason in reasons))
        ],
    }
    yield from (benchmarks.benchmark_table(title, group) for title, group in groups.items() if group)
    if compared.ratios:
        yield benchmarks.ratio_table(compared.ratios)
    if compared.resources:
        yield benchmarks.resource_table(compared.resources)


def _compared(run: Run, compared: Comparison) -> str:
    return (
        f"Compared {run.commit!s:.7} with {compared.base_commit:.7} ({run.profile}, {run.duration_s:.0f} s)"
    )


def _stacks(run: Run) -> list[Stack]:
    return [device.stack for device in run.projects_devices if device.stack.backend != BUILD]


def places(run: Run) -> Iterator[str]:
    if names := dict.fromkeys(map(text.place, _stacks(run))):
        yield f"On: {'; '.join(names)}."


def notes(run: Run, compared: Comparison, wanted: Sequence[str]) -> Iterator[str]:
    if compared.affects_nothing:
        yield from (*text.messages(compared.notes), "--fresh builds and tests both commits anyway.")
        return
    stacks, gaps = _stacks(run), run.gaps
    for control in (benchmark for benchmark in run.benchmarks if benchmark.control and benchmark.interval):
        change = f"{benchmarks.percent(control.change)} ({benchmarks.interval(control)})"
        yield f"Control {control.name.removeprefix(CONTROL)}: {control.verdict}, {change}."
    for conditions in compared.conditions:
        if conditions.flags:
            yield f"While timing on {conditions.card}, {' and '.join(conditions.flags)}."
        elif conditions.clock_mhz:
            clock = benchmarks.clock(conditions.clock_mhz)
            yield f"While timing on {conditions.card}, its clock was {clock}."
    yield from text.left_out(run)
    yield from text.messages(compared.notes)
    if {benchmark.verdict for benchmark in run.benchmarks if not benchmark.control} == {"inconclusive"}:
        yield "To get verdicts, use a quieter machine or a longer --time-cap. --no-bench skips benchmarks."
    yield from (f"Also, {gap}." for gap in text.messages(gaps)[0 if run.failed else MAX_GAPS :])
    if any(gap.kind == "backend_untested" for gap in gaps):
        yield text.BACKEND_ADVICE
    if absent := [card for card in wanted if not cards.matching(card, [stack.card for stack in stacks])]:
        yield f"Wanted, but not tested here: {', '.join(absent)}."
    if not any(stack.kind == "gpu" for stack in stacks):
        yield "No GPU was tested."
