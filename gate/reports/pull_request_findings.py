"""What the runs found, as blocks of Markdown for a pull request's report."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from pydantic import ValidationError

from gate.engine.bisect.records import CommitBisection
from gate.engine.records import FAILING, Result, Run
from gate.engine.records.comparison import LOST_COVERAGE, ChangeKind
from gate.engine.text import listed
from gate.reports import benchmarks, bisect, comparison
from gate.reports.document import Section, Table, code
from gate.reports.markdown import bullets, clipped, folded, link, prose, quoted, table
from gate.reports.run import evidence, grouped_failures, replay_command
from gate.reports.text import messages, place

MAX_OPEN, MAX_FAILURES, MAX_LINES = 3, 20, 12


@dataclass(frozen=True)
class Links:
    """Where a reader can go. None means that there is no such page."""

    case: Callable[[Run, str], str | None] = lambda run, name: None  # a saved case, by its file's name
    run: Callable[[Run], str | None] = lambda run: None
    pages: Mapping[str, str] = field(default_factory=dict)  # by the link's text


def _cards_of(run: Run) -> str:
    stacks = [device.stack for device in run.devices]
    return listed(list(dict.fromkeys(map(place, [s for s in stacks if s.kind != "cpu"] or stacks))), most=3)


def _card_of(run: Run, device_id: str) -> str:
    return next((place(device.stack) for device in run.devices if device.id == device_id), device_id)


def blamed_tests(run: Run) -> dict[tuple[str, str], str]:
    """The failures that the commit is to blame for, by test and device, each with why it is new."""
    if run.comparison:
        return {(c.test, c.device): c.reason for c in run.comparison.changes if c.kind == "new_failure"}
    return {(result.test, result.device): "" for result in run.results if result.outcome in FAILING}


def failures(runs: Sequence[Run], links: Links) -> Iterator[str]:
    """A failure that several runs share is shown once."""
    unique: dict[tuple[str, str], tuple[str, list[str]]] = {}
    for run in runs:
        for test, cause, where, body in _failures(run, links):
            unique.setdefault((test, cause), (body, []))[1].append(where)
    if unique:
        yield "#### New failures" if any(run.comparison for run in runs) else "#### Failures"
    blocks = [
        f"**{code(clipped(test))}** on {prose(listed(list(dict.fromkeys(cards)), most=4))}\n\n{body}"
        for (test, _), (body, cards) in list(unique.items())[:MAX_FAILURES]
    ]
    yield from blocks[:MAX_OPEN]
    for number, block in enumerate(blocks[MAX_OPEN:], MAX_OPEN + 1):
        yield folded(f"Failure {number} of {len(unique):,}", block)
    if len(unique) > MAX_FAILURES:
        yield f"And {len(unique) - MAX_FAILURES:,} more failures, in the run files."


def _failures(run: Run, links: Links) -> Iterator[tuple[str, str, str, str]]:
    blamed = blamed_tests(run)
    results = [r for r in run.results if (r.test, r.device) in blamed and r.outcome in FAILING]
    for group in grouped_failures(run.model_copy(update={"results": results[:2000]})):
        first = group[0]
        cause = (first.failure and first.failure.cause) or first.reason or ""
        body = _failure(group, blamed[first.test, first.device], run, links)
        yield first.test, cause, _card_of(run, first.device), body
    with_results = {(result.test, result.device) for result in results}
    for (test, device), reason in blamed.items():  # a benchmark or a compile check
        if (test, device) not in with_results:
            yield test, reason, _card_of(run, device), quoted(reason)
    for c in run.compilations:
        if c.status == "compile_error" and not run.comparison:
            yield c.test, c.reason, c.architecture, quoted(c.reason)


def _failure(group: list[Result], why_new: str, run: Run, links: Links) -> str:
    first, *others = group
    reason, _, output = (first.reason or "").strip().partition("\n")
    lines = [f"**{first.outcome.capitalize()}:** {prose(reason)}"]
    if failure := first.failure:
        lines += map(prose, evidence(failure)[:MAX_LINES])
    if others:
        lines.append(f"Also fails for {prose(listed([other.type for other in others]))}")
    if why_new:
        lines.append(f"New, because {prose(why_new)}")
    if failure and failure.file:
        name = clipped(PurePosixPath(failure.file).name)
        command = replay_command(name)
        url = links.case(run, name)
        source = link("download the case", url) if url else "take the case from the runner"
        lines.append(f"**Replay:** {source}, and in a checkout of this commit run {code(command)}")
    return f"{bullets(lines)}\n\n{quoted(output)}" if output.strip() else bullets(lines)


def bisections(records: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for record in records:
        try:
            sections = bisect.commits_document(CommitBisection.model_validate(record))
        except (ValidationError, IndexError):
            yield "#### Bisection\n\nIts result could not be read."
        else:
            yield from ("#### Bisection\n\n" + _section(section) for section in sections)


def _section(section: Section) -> str:
    notes = bullets(map(prose, section.notes[:MAX_LINES]))
    return "\n\n".join(filter(None, [f"**{prose(section.title)}**", notes, *map(table, section.tables)]))


def _changes(runs: Sequence[Run], kinds: Collection[ChangeKind]) -> str:
    """A table of the changes of these kinds, with the accepted ones last."""
    changes = [(run, c) for run in runs if run.comparison for c in run.comparison.changes if c.kind in kinds]
    changes.sort(key=lambda pair: pair[1].accepted)
    rows = [[c.test, _card_of(r, c.device), c.reason, "accepted" if c.accepted else ""] for r, c in changes]
    shown = table(Table("", ["Test", "Device", "Why", "Note"], rows[: benchmarks.MAX_ROWS]).trimmed())
    left_out = len(rows) - benchmarks.MAX_ROWS
    more = f"\n\nAnd {left_out:,} more." if left_out > 0 else ""
    return shown + more if rows else ""


def losses(runs: Sequence[Run]) -> Iterator[str]:
    if lost := _changes(runs, LOST_COVERAGE):
        yield f"#### Lost coverage\n\n{lost}"
    if worse := _changes(runs, {"less_accurate"}):
        yield f"#### Lost accuracy\n\n{worse}"


def speed(runs: Sequence[Run]) -> list[str]:
    blocks = list(_speeds(runs))
    return ["#### Speed", *blocks] if blocks else []


def _speeds(runs: Sequence[Run]) -> Iterator[str]:
    for run in sorted(runs, key=lambda run: not run.failed):
        compared, timed = run.comparison, [bench for bench in run.benchmarks if not bench.control]
        if not (compared and (timed or compared.ratios or compared.resources)):
            continue
        verdicts = comparison.speed_summary(timed) if timed else "nothing was timed"
        yield (
            f"**On {prose(cards)}**: {prose(verdicts)}"
            if (cards := _cards_of(run))
            else "**Compiled, and not run**"
        )
        names = {(bench.sweep, bench.name) for bench in run.benchmarks}
        sweeps = [sweep for sweep in compared.sweeps if (sweep.name, sweep.worst) in names]
        grids = list(benchmarks.sweep_sections(run, sweeps))
        yield from map(_section, grids)
        moved = sorted((b for b in timed if b.verdict in ("slower", "faster")), key=lambda b: -b.loss)
        if moved:
            shown = table(benchmarks.benchmark_table("", moved))
            in_grids = grids and all(bench.sweep for bench in moved)
            yield folded("Benchmarks that changed", shown) if in_grids else shown
        if compared.ratios:
            ratios = sorted(compared.ratios, key=lambda ratio: not ratio.blocking)
            yield table(benchmarks.ratio_table(ratios[: benchmarks.MAX_ROWS]))
        yield from (prose(note.message) for note in compared.notes if note.kind == "spill")
        if compared.resources:
            yield table(benchmarks.resource_table(compared.resources))


def folded_details(runs: Sequence[Run]) -> Iterator[str]:
    titles: dict[ChangeKind, str] = {
        "fixed": "Fixed",
        "already_failing": "Already failing on the base",
        "undecided": "Undecided tests",
    }
    for kind, title in titles.items():
        if rows := _changes(runs, {kind}):
            yield folded(title, rows)
    if runs:
        yield folded("Details of each run", "\n\n".join(map(_details, runs)))


def _details(run: Run) -> str:
    notes = [f"Profile {run.profile}, seed {run.seed}, {run.duration_s:.0f} s, gate {run.gate_version}"]
    notes += comparison.notes(run, run.comparison, ()) if run.comparison else messages(run.gaps)
    unsure = [b for b in run.benchmarks if b.verdict in ("inconclusive", "not_comparable") and not b.control]
    tables = [benchmarks.benchmark_table("Benchmarks without a verdict", unsure, most=10)] if unsure else []
    return _section(Section(_cards_of(run) or "No device", notes, tables))
