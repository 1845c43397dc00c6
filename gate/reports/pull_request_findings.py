"""What the runs found, as blocks of Markdown for a pull request's report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from pydantic import ValidationError

from gate.engine.bisect.records import CommitBisection
from gate.engine.records import FAILING, Result, Run
from gate.engine.records.comparison import LOST_COVERAGE, ChangeKind
from gate.engine.text import listed
from gate.reports import benchmarks, bisect, comparison
from gate.reports.document import Section, Table
from gate.reports.markdown import bullets, clipped, code, folded, link, prose, quoted, table
from gate.reports.run import evidence, grouped_failures, replay_command
from gate.reports.text import messages, place

MAX_OPEN, MAX_FAILURES, MAX_LINES = 3, 20, 12


@dataclass(frozen=True)
class Links:
    """Where a reader can go. None means that there is no such page."""

    case: Callable[[Run, str], str | None] = lambda run, name: None  # a saved case, by its file's name
    run: Callable[[Run], str | None] = lambda run: None
    pages: Mapping[str, str] = field(default_factory=dict)  # by the link's text


def _places(run: Run) -> str:
    stacks = [device.stack for device in run.devices]
    return listed(list(dict.fromkeys(map(place, [s for s in stacks if s.kind != "cpu"] or stacks))), most=3)


def _place_of(run: Run, device_id: str) -> str:
    return next((place(device.stack) for device in run.devices if device.id == device_id), device_id)


def blamed_tests(run: Run) -> dict[tuple[str, str], str]:
    """The failures for which the commit answers, by test and device, each with why it is new."""
    if run.comparison:
        return {(c.test, c.device): c.reason for c in run.comparison.changes if c.kind == "new_failure"}
    return {(result.test, result.device): "" for result in run.results if result.outcome in FAILING}


def failures(runs: Sequence[Run], links: Links) -> Iterator[str]:
    """A failure that several runs share is told once."""
    told: dict[tuple[str, str], tuple[str, list[str]]] = {}
    for run in runs:
        for test, cause, where, body in _failures(run, links):
            told.setdefault((test, cause), (body, []))[1].append(where)
    if told:
        yield "#### New failures" if any(run.comparison for run in runs) else "#### Failures"
    blocks = [
        f"**{code(clipped(test))}** on {prose(listed(list(dict.fromkeys(places)), most=4))}\n\n{body}"
        for (test, _), (body, places) in list(told.items())[:MAX_FAILURES]
    ]
    yield from blocks[:MAX_OPEN]
    yield from (
        folded(f"Failure {n} of {len(told):,}", one) for n, one in enumerate(blocks, 1) if n > MAX_OPEN
    )
    if len(told) > MAX_FAILURES:
        yield f"And {len(told) - MAX_FAILURES:,} more failures, in the run files."


def _failures(run: Run, links: Links) -> Iterator[tuple[str, str, str, str]]:
    blamed = blamed_tests(run)
    results = [r for r in run.results if (r.test, r.device) in blamed and r.outcome in FAILING]
    for group in grouped_failures(run.model_copy(update={"results": results[:2000]})):
        first = group[0]
        cause = (first.failure and first.failure.cause) or first.reason or ""
        body = _failure(group, blamed[first.test, first.device], run, links)
        yield first.test, cause, _place_of(run, first.device), body
    with_results = {(result.test, result.device) for result in results}
    for (test, device), reason in blamed.items():  # a benchmark or a compile check
        if (test, device) not in with_results:
            yield test, reason, _place_of(run, device), quoted(reason)
    for one in run.compilations:
        if one.status == "compile_error" and not run.comparison:
            yield one.test, one.reason, one.architecture, quoted(one.reason)


def _failure(group: list[Result], why_new: str, run: Run, links: Links) -> str:
    first, *others = group
    reason, _, output = (first.reason or "").strip().partition("\n")
    lines = [f"**{first.outcome.capitalize()}:** {prose(reason)}"]
    if failure := first.failure:
        lines += map(prose, evidence(failure)[:MAX_LINES])
    lines += [f"Also fails for {prose(listed([other.type for other in others]))}"] * bool(others)
    lines += [f"New, since {prose(why_new)}"] * bool(why_new)
    if failure and failure.file:
        name = clipped(PurePosixPath(failure.file).name)
        command = replay_command(name)
        url = links.case(run, name)
        source = link("download the case", url) if url else "take the case from the runner"
        lines.append(f"**Replay:** {source}, and in a checkout of this commit run {code(command)}")
    return "\n\n".join([bullets(lines), *[quoted(output)] * bool(output.strip())])


def bisections(found: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for one in found:
        try:
            sections = bisect.commits_document(CommitBisection.model_validate(one))
        except (ValidationError, IndexError):
            yield "#### Bisection\n\nIts result could not be read."
        else:
            yield from ("#### Bisection\n\n" + _section(section) for section in sections)


def _section(section: Section) -> str:
    notes = bullets(map(prose, section.notes[:MAX_LINES]))
    return "\n\n".join(filter(None, [f"**{prose(section.title)}**", notes, *map(table, section.tables)]))


def _changes(runs: Sequence[Run], kinds: frozenset[ChangeKind]) -> str:
    rows = [
        [one.test, _place_of(run, one.device), one.reason, "accepted" * one.accepted]
        for run in runs
        for one in (run.comparison.changes if run.comparison else ())
        if one.kind in kinds
    ]
    rows.sort(key=lambda row: row[-1])
    shown = table(Table("", ["Test", "Device", "Why", "Note"], rows[: benchmarks.MAX_ROWS]).trimmed())
    more = f"\n\nAnd {len(rows) - benchmarks.MAX_ROWS:,} more." * (len(rows) > benchmarks.MAX_ROWS)
    return shown + more if rows else ""


def lost_coverage(runs: Sequence[Run]) -> Iterator[str]:
    if lost := _changes(runs, LOST_COVERAGE):
        yield f"#### Lost coverage\n\n{lost}"


def speed(runs: Sequence[Run]) -> list[str]:
    blocks = list(_speeds(runs))
    return ["#### Speed", *blocks] if blocks else []


def _speeds(runs: Sequence[Run]) -> Iterator[str]:
    for run in sorted(runs, key=lambda run: not run.failed):
        compared, cells = run.comparison, [cell for cell in run.benchmarks if not cell.control]
        if not (compared and (cells or compared.ratios or compared.resources)):
            continue
        verdicts = comparison.speed_summary(cells).removeprefix("speed: ") if cells else "nothing was timed"
        yield f"**On {prose(_places(run))}**: {prose(verdicts)}"
        names = {(cell.sweep, cell.name) for cell in run.benchmarks}
        sweeps = [sweep for sweep in compared.sweeps if (sweep.name, sweep.worst) in names]
        yield from map(_section, grids := list(benchmarks.sweep_sections(run, sweeps)))
        moved = sorted((c for c in cells if c.verdict in ("slower", "faster")), key=lambda cell: -cell.loss)
        if moved:
            shown = table(benchmarks.cell_table("", moved))
            yield folded("The cells that moved", shown) if grids and all(c.sweep for c in moved) else shown
        if compared.ratios:
            ratios = sorted(compared.ratios, key=lambda ratio: not ratio.blocking)
            yield table(benchmarks.ratio_table(ratios[: benchmarks.MAX_ROWS]))
        if compared.resources:
            yield table(benchmarks.resource_table(compared.resources))


def the_rest(runs: Sequence[Run]) -> Iterator[str]:
    titles: dict[ChangeKind, str] = {
        "fixed": "Fixed",
        "already_failing": "Already failing on the base",
        "undecided": "Tests without an answer",
    }
    yield from (
        folded(title, rows) for kind, title in titles.items() if (rows := _changes(runs, frozenset({kind})))
    )
    if runs:
        yield folded("Details of each run", "\n\n".join(map(_details, runs)))


def _details(run: Run) -> str:
    notes = [f"Profile {run.profile}, seed {run.seed}, {run.duration_s:.0f} s, gate {run.gate_version}"]
    notes += comparison.notes(run, run.comparison, ()) if run.comparison else messages(run.gaps)
    unsure = [c for c in run.benchmarks if c.verdict in ("inconclusive", "not_comparable") and not c.control]
    tables = [benchmarks.cell_table("Benchmarks without a verdict", unsure, most=10)] * bool(unsure)
    return _section(Section(_places(run) or "No device", notes, tables))
