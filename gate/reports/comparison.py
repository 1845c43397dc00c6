"""A comparison's report: one line, and then only what moved."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from gate.engine.hardware import cards
from gate.engine.records import BUILD, ExitCode, Run, Stack
from gate.engine.records.benchmark import CONTROL, Benchmark
from gate.engine.records.comparison import LOST_COVERAGE, Change, Comparison
from gate.engine.text import counted
from gate.reports import benchmarks, text
from gate.reports.document import Section, Table
from gate.reports.run import details, failure_headline, grouped_failures

MAX_FAILURES = 10
MAX_GAPS = 3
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
    if run.failed_build:
        yield "the head does not build"
    elif kinds["new_failure"]:
        yield counted(kinds["new_failure"], "new failure")
    elif run.judged:
        yield f"no new failure in {counted(len(run.judged), 'test')}"
    if lost := {
        (one.test, one.device) for one in compared.changes if one.blocking and one.kind in LOST_COVERAGE
    }:
        yield f"lost coverage in {counted(len(lost), 'test')}"
    if kinds["fixed"]:
        yield f"{kinds['fixed']:,} fixed"
    if outside := sum(ratio.blocking for ratio in compared.ratios):
        yield f"{counted(outside, 'ratio')} outside the band"
    if cells := [cell for cell in run.benchmarks if not cell.control]:
        steady = f"{sum(cell.verdict == 'same' for cell in cells):,} of {counted(len(cells), 'cell')}"
        yield f"calibrated {steady}" if compared.calibration else speed_summary(cells)


def speed_summary(cells: list[Benchmark]) -> str:
    verdicts = Counter(cell.verdict for cell in cells)
    order = ("slower", "faster", "same", "inconclusive", "not_comparable")
    counts = ", ".join(
        f"{count:,} {word}" for word in order for found, count in verdicts.items() if found == word
    )
    worst = max(
        (cell for cell in cells if cell.verdict == "slower"), key=lambda cell: cell.loss, default=None
    )
    mixed = "mixed, " * bool(verdicts["slower"] and verdicts["faster"])
    return f"speed: {mixed}{counts}" + (
        f" (worst: {worst.name}, {benchmarks.percent(worst.change)})" if worst else ""
    )


def new_failures(run: Run, root: Path | None = None) -> list[Section]:
    assert run.comparison is not None
    new = {(one.test, one.device): one for one in run.comparison.changes if one.kind == "new_failure"}
    results = [result for result in run.results if (result.test, result.device) in new]
    reasons = {test: change.reason for (test, _), change in new.items()}
    sections = [
        Section(
            f"New {group[0].outcome}: {failure_headline(group[0], run)}",
            [
                *filter(None, details(group, root)),
                f"New, since {reasons[group[0].test]}.",
            ],
        )
        for group in grouped_failures(run.model_copy(update={"results": results}))
    ]
    tests = {(result.test, result.device) for result in results}
    sections += [
        Section(f"New failure: {one.test}", one.reason.splitlines())
        for key, one in new.items()
        if key not in tests
    ]
    more = [Section(f"And {len(sections) - MAX_FAILURES:,} more new failures, in the run file")]
    return sections[:MAX_FAILURES] + more * (len(sections) > MAX_FAILURES)


def _change_tables(run: Run, compared: Comparison) -> Iterator[Table]:
    errors = [
        Change(test=r.test, device=r.device, kind="undecided", reason=r.reason or "")
        for r in run.results
        if r.outcome == "error"
    ]
    groups = {
        "Lost coverage, which blocks until --accept names it": [
            c for c in compared.changes if c.kind in LOST_COVERAGE and c.blocking
        ],
        "Lost coverage, accepted for this commit": [c for c in compared.changes if c.accepted],
        "Without an answer": [c for c in (*compared.changes, *errors) if c.kind == "undecided"],
        "Fixed": [c for c in compared.changes if c.kind == "fixed"],
        "Already failing on the base": [c for c in compared.changes if c.kind == "already_failing"],
    }
    for title, changes in groups.items():
        if rows := [[one.test, one.device, one.reason[:400]] for one in changes[: benchmarks.MAX_ROWS]]:
            yield Table(
                benchmarks.cut_title(title, len(changes) - len(rows)), ["Test", "Device", "Why"], rows
            ).trimmed()


def _speed_tables(run: Run, compared: Comparison) -> Iterator[Table]:
    if compared.calibration:
        rows = [
            [c.name, benchmarks.percent(c.change), benchmarks.interval(c), f"{c.margin:.1%}"]
            for c in run.benchmarks
            if c.verdict == "same"
        ]
        yield Table("Margins", ["Cell", "Between the builds", "Interval", "Margin"], rows)
    by_loss = sorted(run.benchmarks, key=lambda cell: -cell.loss)
    told = {cell.reason for cell in run.benchmarks if not cell.control}
    groups = {
        "Moved": [cell for cell in by_loss if cell.verdict in ("slower", "faster")],
        "Inconclusive": [cell for cell in by_loss if cell.verdict == "inconclusive" and not cell.control],
        "Without a verdict": [
            cell
            for cell in run.benchmarks
            if cell.outcome == "flaky"
            or (cell.verdict == "not_comparable" and not (cell.control and cell.reason in told))
        ],
    }
    yield from (benchmarks.cell_table(title, cells) for title, cells in groups.items() if cells)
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
    stacks, gaps = _stacks(run), run.gaps
    for cell in (cell for cell in run.benchmarks if cell.control and cell.interval):
        name = cell.name.removeprefix(CONTROL)
        change = f"{benchmarks.percent(cell.change)} ({benchmarks.interval(cell)})"
        yield f"Control {name}: {cell.verdict}, {change}."
    for one in compared.conditions:
        if said := one.flags or [f"its clock was {benchmarks.clock(one.clock_mhz)}"] * bool(one.clock_mhz):
            yield f"While timing on {one.card}, {' and '.join(said)}."
    yield from text.left_out(run)
    yield from text.messages(compared.notes)
    if {cell.verdict for cell in run.benchmarks if not cell.control} == {"inconclusive"}:
        yield "For verdicts, use a quieter machine or a longer --time-cap. --no-bench only tests."
    yield from (f"Also, {gap}." for gap in text.messages(gaps)[0 if run.failed else MAX_GAPS :])
    if any(gap.kind == "backend_untested" for gap in gaps):
        yield text.BACKEND_ADVICE
    if absent := [card for card in wanted if not cards.matching(card, [stack.card for stack in stacks])]:
        yield f"Wanted, but not tested here: {', '.join(absent)}."
    if not any(stack.kind == "gpu" for stack in stacks):
        yield "No GPU was tested."
