"""The title and summary of a commit's check, and the comment on its pull request."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gate.engine.gating.decide import CheckState, Decision, ObligationKind, ObligationState, ObligationStatus
from gate.engine.gating.eligibility import WHY_EXCLUDED, devices_of
from gate.engine.hardware.cards import matching
from gate.engine.records import BUILD, Run, Stack
from gate.engine.records.comparison import ACCEPTABLE, LOST_COVERAGE
from gate.engine.text import counted, listed
from gate.github.models import MAX_BODY_BYTES, MAX_TITLE_CHARS
from gate.reports import pull_request_findings as findings
from gate.reports.document import Link, code, markdown_table
from gate.reports.markdown import bullets, clipped, link, prose, within
from gate.reports.pull_request_findings import Links, blamed_tests
from gate.reports.text import AFFECTS_NOTHING, natural, not_repeated, place

MAX_ROWS, MAX_BACKENDS = 60, 10

_CUT = "The rest does not fit in a comment. The run files hold all of it."
_VERDICTS: dict[CheckState, tuple[str, str]] = {
    "success": ("✅", "Passed"),
    "failure": ("❌", "Failed"),
    "pending": ("⏳", "Waiting"),
    "approval": ("✋", "Needs approval"),
    "no_answer": ("⚠️", "No answer"),
}
_STATES: dict[ObligationState, tuple[str, str]] = {  # a table cell that several share shows the first
    "failed": ("❌", "failed"),
    "running": ("⏳", "running"),
    "waiting": ("⏳", "queued"),
    "passed": ("✅", "passed"),
    "approval": ("✋", "needs approval"),
    "no_answer": ("⚠️", "no answer"),
    "offline": ("💤", "offline"),
    "given_up": ("⚠️", "not tested"),
    "unreadable": ("⚠️", "not tested"),
    "missing": ("⚠️", "not tested"),
}
_KINDS: dict[ObligationKind, str] = {"card": "**Required:**", "runner": "**Runner**", "part": "**Declared:**"}


@dataclass(frozen=True)
class CheckReport:
    title: str  # plain text
    summary: str  # for the check, which shows the title itself
    comment: str


def report(
    decision: Decision,
    links: Links = Links(),  # noqa: B008 (it is frozen)
    *,
    bisections: Sequence[Mapping[str, Any]] = (),
    notes: Sequence[str] = (),
    commands: bool = True,
) -> CheckReport:
    """`notes` are plain text, such as who accepted what. `commands` is false where nobody can comment."""
    (icon, word), why = _VERDICTS[decision.state], _why(decision)
    bases = dict.fromkeys(run.comparison.base_commit[:7] for run in decision.runs if run.comparison)
    against = f", compared with {listed(list(map(code, bases)), most=3)}" if bases else ""
    pages = [link(prose(name), url) for name, url in links.pages.items()]
    blocks = [
        " · ".join([f"Commit {code(decision.commit[:7])}{against}", *pages]),
        _matrix(decision, links),
        *(_instructions(decision) if commands else ()),
        *(f"**Note:** {prose(note)}" for note in notes[:10]),
        _untested(decision),
        " ".join(
            map(prose, list(dict.fromkeys(line for run in decision.runs for line in not_repeated(run)))[:10])
        ),
        *findings.failures(decision.runs, links),
        *findings.bisections(bisections),
        *findings.losses(decision.runs),
        *findings.speed(decision.runs),
        *findings.folded_details(decision.runs),
    ]
    verdict = f"### {icon} {word}: {prose(why)}"
    summary, comment = (within(MAX_BODY_BYTES, part, if_cut=_CUT) for part in (blocks, [verdict, *blocks]))
    return CheckReport(title_of(decision), summary, comment)


def title_of(decision: Decision) -> str:
    return clipped(f"{_VERDICTS[decision.state][1]}: {_why(decision)}", MAX_TITLE_CHARS)


def _why(decision: Decision) -> str:
    """The rest of the title, after the verdict."""
    match decision.state:
        case "success":
            return _why_passed(decision)
        case "failure":
            return _why_failed(decision)
        case "approval":
            return "this commit comes from a fork, and has not been tested"
        case "pending":
            return _why_waiting(decision)
    if decision.problems:
        return decision.problems[0].message
    if cards := _unmet(decision, "card"):
        return f"no result from {listed(cards, most=3)}, which {'are' if cards[1:] else 'is'} required"
    if runners := _unmet(decision, "runner"):
        return f"no passing run from {listed(runners, most=3)}"
    if (parts := _unmet(decision, "part")) and not _unmet(decision, "any"):
        return f"no runner tested {listed(parts, most=3)}"
    if not (decision.runs or decision.pending_jobs or decision.excluded):
        return "no runner has taken this commit"
    return "no run has passed"


def _unmet(decision: Decision, kind: ObligationKind) -> list[str]:
    return [obligation.label for obligation in decision.unmet if obligation.kind == kind]


def _why_waiting(decision: Decision) -> str:
    jobs = Counter(job.state for job in decision.pending_jobs)
    counts = {"running": jobs["running"], "queued": jobs["waiting"]}
    if any(counts.values()):
        return ", ".join(f"{counted(count, 'job')} {word}" for word, count in counts.items() if count)
    if names := _unmet(decision, "card") or _unmet(decision, "runner"):
        return f"{listed(names, most=3)} offline"
    parts = _unmet(decision, "part")
    return f"no online runner has tested {listed(parts, most=3)}" if parts else "every runner is offline"


def _why_passed(decision: Decision) -> str:
    if any(run.affects_nothing for run in decision.runs):
        return AFFECTS_NOTHING
    passed = [
        stack
        for stack, status in decision.stacks
        if status.status == "passed" and not _is_unaffected(stack, status)
    ]
    if not passed and any(run.scoped for run in decision.runs):
        return "the change can affect no test on these runners"
    configs = {(stack.label, stack.driver) for stack in passed if stack.kind != "cpu"}
    labels = sorted({label for label, _ in configs}) or ["the CPU"]
    why = "no new failure" if any(run.comparison for run in decision.runs) else "no failure"
    why += f" on {listed(labels) if len(labels) <= 2 else counted(len(labels), 'device')}"
    if len(configs) > len(labels):
        why += f" with {len({driver for _, driver in configs})} drivers"
    if any(run.has_accepted for run in decision.runs):
        why += "; some changes were accepted"
    if all(stack.kind != "gpu" for stack in passed):
        why += "; no GPU was tested"
    return why


def _is_unaffected(stack: Stack, status: ObligationStatus) -> bool:
    """Whether it passed only because the change cannot affect any test there."""
    if not status.run or status.status != "passed":
        return False
    devices = devices_of(status.run, stack.__eq__)
    return {result.unaffected for result in status.run.results if result.device in devices} == {True}


def _why_failed(decision: Decision) -> str:
    runs = [run for run in decision.runs if run.failed]
    if any(run.failed_build for run in runs):
        return "the commit does not build"
    stacks = [stack for stack, status in decision.stacks if status.status == "failed"]
    names = list(dict.fromkeys(map(place, stacks)))
    where = f" on {names[0] if len(names) == 1 else counted(len(names), 'device')}" if names else ""
    return (listed(list(_blockers(runs))) or "a kernel does not compile") + where


def _blockers(runs: list[Run]) -> Iterator[str]:
    comparisons = [run.comparison for run in runs if run.comparison]
    changes = [change for comparison in comparisons for change in comparison.changes]
    benchmarks = [bench for run in runs for bench in run.benchmarks]
    if tests := {test for run in runs for test, _ in blamed_tests(run)}:
        yield counted(len(tests), "new failure" if comparisons else "failure")
    if lost := {change.test for change in changes if change.blocking and change.kind in LOST_COVERAGE}:
        yield f"lost coverage in {counted(len(lost), 'test')}"
    if worse := {change.test for change in changes if change.blocking and change.kind == "less_accurate"}:
        yield f"lost accuracy in {counted(len(worse), 'test')}"
    if slower := {bench.name for bench in benchmarks if bench.blocking}:
        faster = {bench.name for bench in benchmarks if bench.verdict == "faster"}
        speedups = f" (and {counted(len(faster), 'speedup')})" if faster else ""
        yield counted(len(slower), "performance regression") + speedups
    if outside := {ratio.name for comparison in comparisons for ratio in comparison.ratios if ratio.blocking}:
        yield f"{counted(len(outside), 'ratio')} out of range"


def _instructions(decision: Decision) -> Iterator[str]:
    """No command starts a line here, so that gate cannot read its own comment as one."""
    if decision.state == "approval":
        yield (
            "Its code would run on this project's machines. Someone with write access can review it and then "
            f"comment {code(f'/gate ok {decision.commit}')}. Each new commit needs its own approval."
        )
    if any(map(_can_be_accepted, decision.runs)):
        yield (
            "If the loss of speed, accuracy or coverage is intended, someone with write access can comment "
            f"{code(f'/gate accept {decision.commit}')}. Add a `-k` expression after the commit to accept "
            "only what it selects. This applies to this commit only. A new failure cannot be accepted."
        )


def _can_be_accepted(run: Run) -> bool:
    if not run.comparison:
        return False
    return (
        any(change.blocking and change.kind in ACCEPTABLE for change in run.comparison.changes)
        or any(ratio.blocking for ratio in run.comparison.ratios)
        or any(
            bench.blocking or (bench.is_likely_regression and not bench.accepted) for bench in run.benchmarks
        )
    )


@dataclass(frozen=True)
class MatrixCell:
    state: ObligationState
    word: str
    counts: str = ""  # such as "1 slower, 12 passing"
    run: Run | None = None
    is_affected: bool = True


@dataclass(frozen=True)
class MatrixRow:
    card: str  # a Link
    driver: str
    is_required: bool
    cells: dict[str, MatrixCell]  # by backend


def matrix_rows(decision: Decision) -> list[MatrixRow]:
    """One for each card and driver, the worst first."""
    entries = _reached(decision)
    entries += [(stack, ObligationStatus(job.state)) for job in decision.pending_jobs for stack in job.stacks]
    required = {(s.label, s.driver) for s, _ in entries for c in decision.policy.required if c.met_by(s)}
    rows: dict[tuple[str, str], MatrixRow] = {}
    for stack, status in sorted(entries, key=lambda entry: list(_STATES).index(entry[1].status)):
        if stack.backend != BUILD:
            key = (stack.label, "" if stack.kind == "cpu" else stack.driver)
            card = Link.to(stack.label, "cards", stack.card) if status.run else stack.label
            row = rows.setdefault(key, MatrixRow(card, key[1], key in required, {}))
            row.cells.setdefault(stack.backend, _cell(stack, status))
    return list(rows.values())


def in_natural_order(rows: Sequence[MatrixRow]) -> list[MatrixRow]:
    return sorted(rows, key=lambda row: (not row.driver, natural(f"{row.card} {row.driver}")))


def _matrix(decision: Decision, links: Links) -> str:
    """The table of cards and drivers by backend."""
    rows = matrix_rows(decision)
    backends = sorted({backend for row in rows for backend in row.cells})[:MAX_BACKENDS]
    body = []
    for row in in_natural_order(rows[:MAX_ROWS]):
        name = f"{_name(row.card)} · required" if row.is_required else _name(row.card)
        body.append(
            [name, _name(row.driver), *(_markdown(row.cells.get(backend), links) for backend in backends)]
        )
    more = f"\n\nAnd {len(rows) - MAX_ROWS:,} more." if len(rows) > MAX_ROWS else ""
    return markdown_table(["Card", "Driver", *map(_name, backends)], body) + more if rows else ""


def _reached(decision: Decision) -> list[tuple[Stack, ObligationStatus]]:
    """The stacks that were tested, without a CPU that ran only gate's control."""
    return [
        (stack, s)
        for stack, s in decision.stacks
        if not s.run or s.status == "failed" or stack in (device.stack for device in s.run.projects_devices)
    ]


def _name(text: str) -> str:
    return prose(clipped(text, 80))


def _cell(stack: Stack, status: ObligationStatus) -> MatrixCell:
    if _is_unaffected(stack, status):
        return MatrixCell(status.status, "not affected", run=status.run, is_affected=False)
    counts = _counts(status.run, stack) if status.run else {}
    described = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return MatrixCell(status.status, _STATES[status.status][1], described, status.run)


def _markdown(cell: MatrixCell | None, links: Links) -> str:
    if not cell:
        return ""
    word = f"**{cell.word}**" if cell.state == "failed" else cell.word
    word = link(word, links.run(cell.run)) if cell.run else word
    if not cell.is_affected:
        return word
    return f"{_STATES[cell.state][0]} {word}" + (f" ({cell.counts})" if cell.counts else "")


def _counts(run: Run, stack: Stack) -> dict[str, int]:
    devices = devices_of(run, stack.__eq__)
    results = [result for result in run.results if result.device in devices]
    outcomes = Counter(result.outcome for result in results if not result.unaffected)
    changes = [c for c in (run.comparison.changes if run.comparison else ()) if c.device in devices]
    verdicts = Counter(b.verdict for b in run.benchmarks if b.device in devices and not b.control)
    return {
        "failing": sum(device in devices for _, device in blamed_tests(run)),
        "with lost coverage": len({change.test for change in changes if change.kind in LOST_COVERAGE}),
        "less accurate": sum(change.kind == "less_accurate" for change in changes),
        "slower": verdicts["slower"],
        "faster": verdicts["faster"],
        "passing": outcomes["pass"],
        "already failing": sum(change.kind == "already_failing" for change in changes),
        "known to fail": outcomes["known_failure"],
        "not run": outcomes["unsupported"] + outcomes["skipped"],
        "not affected": sum(result.unaffected for result in results),
        "with an error": outcomes["error"],
    }


def _untested(decision: Decision) -> str:
    lines = list(dict.fromkeys(_untested_lines(decision)))
    if len(lines) > MAX_ROWS:
        lines[MAX_ROWS:] = [f"And {len(lines) - MAX_ROWS:,} more."]
    return f"#### Waiting or untested\n\n{bullets(lines)}" if lines else ""


def _untested_lines(decision: Decision) -> Iterator[str]:
    yield from (f"Problem: {prose(problem.message)}" for problem in decision.problems)
    unmet = [o for o in decision.unmet if o.kind in _KINDS and o.progress.status != "failed"]
    # A part of the project gets no line if a card's or a runner's line gives the same reason.
    given = {o.progress.reason for o in unmet if o.kind != "part"}
    for o in unmet:
        if o.kind != "part" or o.progress.status == "missing" or o.progress.reason not in given:
            yield _line(_KINDS[o.kind], o.label, o.progress.status, o.progress.reason)
    if any(o.kind == "part" and o.progress.status == "missing" for o in unmet):
        yield "Add a runner with that backend, or list it in `optional_backends` in the base's gate.toml."
    # Then the stacks and jobs that those lines do not cover.
    labels = {o.label for o in unmet}
    cards = [card for card in decision.policy.required if card.label in labels]
    runs = [o.progress.run for o in unmet if o.kind == "runner"]
    for stack, status in _reached(decision):
        covered = any(card.met_by(stack) for card in cards) or any(status.run is run for run in runs)
        if status.status == "no_answer" and not covered:
            yield _line("Optional:", f"{place(stack)} on {stack.backend}", status.status, status.reason)
    for job in decision.pending_jobs:
        if job.name in labels or any(card.met_by(stack) for card in cards for stack in job.stacks):
            continue
        if job.stacks:
            stack = next((stack for stack in job.stacks if stack.kind != "cpu"), job.stacks[0])
            yield _line("Optional:", place(stack), job.state, job.reason)
        elif job.name:
            yield _line("Runner", job.name, job.state, job.reason)
    yield from (f"A run does not count: {WHY_EXCLUDED[why]}." for _, why in decision.excluded)
    for run in decision.runs:
        if not run.devices and run.gaps:
            yield f"A run gave no answer: {prose(run.gaps[0].message)}"
    known = [stack.card for stack, _ in decision.stacks]
    known += [stack.card for job in decision.pending_jobs for stack in job.stacks]
    if absent := [card for card in decision.policy.wanted if not matching(card, known)]:
        yield f"Wanted cards that no runner has: {prose(', '.join(absent))}"


def _line(label: str, subject: str, state: ObligationState, reason: str) -> str:
    line = f"{label} {prose(subject)}: {_STATES[state][1]}"
    return f"{line} ({prose(reason)})" if reason.strip() else line
