"""The report of `gate drift`."""

from collections.abc import Iterator

from gate.engine.records import ExitCode, Run
from gate.engine.records.benchmark import Benchmark
from gate.engine.records.drift import Drift, DriftPart
from gate.engine.text import counted, listed
from gate.reports import benchmarks, comparison, text
from gate.reports.document import Link, Section, Table

_WORDS = {ExitCode.GOOD: "NO DRIFT", ExitCode.FAILED: "DRIFT", ExitCode.NO_ANSWER: "NO ANSWER"}


def document(run: Run) -> list[Section]:
    return [Section(headline(run), list(notes(run)), list(tables(run)))]


def headline(run: Run) -> str:
    return f"{_WORDS[run.exit_code]}: {finding(run)}"


def finding(run: Run) -> str:
    """Such as "decode is 8.3% slower than at v1.2, over many commits"."""
    drift = _drift_of(run)
    if slower := _slower(run):
        worst = next((benchmark for benchmark in slower if benchmark.name == drift.bisected), slower[0])
        more = f" (and {counted(len(slower) - 1, 'other benchmark')})" if slower[1:] else ""
        return f"{worst.name}{more} is {worst.slowdown:.1%} slower than {drift.anchor_name}{_cause(drift)}"
    if run.gaps:
        return run.gaps[0].message.partition("\n")[0]
    timed = [benchmark for benchmark in run.benchmarks if not benchmark.control]
    return f"nothing is slower than {drift.anchor_name}; benchmarks: {comparison.speed_summary(timed)}"


def on_cards(run: Run) -> str:
    return f"{title(run)}: {finding(run)}"


def title(run: Run) -> str:
    """The verdict, with where and when."""
    stacks = [device.stack for device in run.projects_devices]
    cards = dict.fromkeys(stack.label for stack in [s for s in stacks if s.kind != "cpu"] or stacks)
    word = _WORDS[run.exit_code].capitalize()
    where = f" on {listed(list(cards), most=3)}" if cards else ""
    return f"{word}{where} ({text.day(run.started_at)})"


def _drift_of(run: Run) -> Drift:
    assert run.drift is not None
    return run.drift


def _slower(run: Run) -> list[Benchmark]:
    return sorted((b for b in run.benchmarks if b.blocking), key=lambda benchmark: -benchmark.slowdown)


def _cause(drift: Drift) -> str:
    if not (worst := max(drift.parts, key=lambda part: part.loss, default=None)) or drift.cause == "unknown":
        return "; the search could not tell whether one commit or many are behind it"
    if drift.cause == "one_commit":
        return f"; one commit is behind it: {worst.commit[:7]} ({worst.subject})"
    return "; many commits are behind it, and no single one"


def notes(run: Run) -> Iterator[str]:
    drift = _drift_of(run)
    span = counted(drift.commits, "commit")
    yield f"Compared {run.commit!s:.7} with {drift.anchor:.7}, which is {drift.anchor_name} and {span} older."
    yield from comparison.places(run)
    yield from text.messages(drift.notes)
    yield from (f"Also, {gap}." for gap in text.messages(run.gaps)[0 if run.failed else 1 :])
    if len(_slower(run)) > 1:
        yield "Only the worst benchmark was bisected. To bisect another, choose it with `gate drift -k`."
    if run.failed:
        yield "If the loss is intended, tag a release, or name a newer anchor under [drift] in gate.toml."


def tables(run: Run) -> Iterator[Table]:
    drift = _drift_of(run)
    unsure = [b for b in run.benchmarks if b.verdict == "inconclusive" and not b.control]
    if slower := _slower(run):
        yield benchmarks.benchmark_table(f"Slower than {drift.anchor_name}", slower)
    if drift.parts:
        columns = ["After", "Up to", "Commits", "Slower by", "Interval", "Last subject"]
        yield Table(f"Where {drift.bisected} lost its time", columns, list(map(_row, drift.parts)))
    if unsure:
        yield benchmarks.benchmark_table("Inconclusive", unsure)


def _row(part: DriftPart) -> list[str]:
    ends = (Link.to(commit[:7], "commits", commit) for commit in (part.against, part.commit))
    interval = " to ".join(map(benchmarks.percent, part.interval))
    return [*ends, f"{part.commits:,}", benchmarks.percent(part.loss), interval, part.subject]
