"""The cards of a pull request's report: those that answered, and those that did not."""

from collections import Counter
from collections.abc import Iterator

from gate.engine import cards
from gate.engine.eligibility import WHY_EXCLUDED, devices_of
from gate.engine.gating import Decision, ObligationKind, ObligationState, ObligationStatus, PendingJob
from gate.engine.records import BUILD, Run, Stack
from gate.engine.records.changes import LOST_COVERAGE
from gate.reports.markdown import bullets, clipped, grid, link, prose
from gate.reports.phrases import natural, place
from gate.reports.pull_request_findings import Links, blamed_tests

MAX_ROWS, MAX_BACKENDS = 60, 10
_WORDS: dict[ObligationState, str] = {  # a cell that several share shows the first
    "failed": "❌ failed",
    "running": "⏳ running",
    "waiting": "⏳ queued",
    "passed": "✅ passed",
    "approval": "✋ needs approval",
    "no_answer": "⚠️ no answer",
    "offline": "💤 offline",
    "given_up": "⚠️ not tested",
    "unreadable": "⚠️ not tested",
    "missing": "⚠️ not tested",
}
_OWED: dict[ObligationKind, str] = {"card": "**Required:**", "runner": "**Runner**", "part": "**Declared:**"}
_URGENCY = list(_WORDS)


def matrix(decision: Decision, links: Links) -> str:
    entries = [
        *_reached(decision),
        *((s, ObligationStatus(job.state)) for job in decision.owed for s in job.stacks),
    ]
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for stack, standing in sorted(entries, key=lambda entry: _URGENCY.index(entry[1].status)):
        if stack.backend != BUILD:
            row = rows.setdefault((stack.label, "" if stack.kind == "cpu" else stack.driver), {})
            row.setdefault(stack.backend, _cell(stack, standing, links))
    required = {
        (s.label, s.driver) for s, _ in entries for card in decision.policy.required if card.met_by(s)
    }
    backends = sorted({backend for row in rows.values() for backend in row})[:MAX_BACKENDS]
    shown = sorted(list(rows)[:MAX_ROWS], key=lambda key: (not key[1], natural(" ".join(key))))
    body = [
        [
            _name(card) + " · required" * ((card, driver) in required),
            _name(driver),
            *(rows[card, driver].get(backend, "") for backend in backends),
        ]
        for card, driver in shown
    ]
    more = f"\n\nAnd {len(rows) - MAX_ROWS:,} more." * (len(rows) > MAX_ROWS)
    return grid(["Card", "Driver", *map(_name, backends)], body) + more if rows else ""


def _reached(decision: Decision) -> list[tuple[Stack, ObligationStatus]]:
    """A processor that ran only gate's control was asked nothing, and so owes no answer."""
    return [
        (stack, one)
        for stack, one in decision.stacks
        if not one.run or one.status == "failed" or stack in (d.stack for d in one.run.projects_devices)
    ]


def _name(text: str) -> str:
    return prose(clipped(text, 80))


def _cell(stack: Stack, standing: ObligationStatus, links: Links) -> str:
    icon, word = _WORDS[standing.status].split(" ", 1)
    if not (run := standing.run):
        return f"{icon} {word}"
    word = f"**{word}**" if standing.status == "failed" else word
    counts = ", ".join(f"{count:,} {what}" for what, count in _counts(run, stack).items() if count)
    return f"{icon} {link(word, links.run(run))}" + f" ({counts})" * bool(counts)


def _counts(run: Run, stack: Stack) -> dict[str, int]:
    own = devices_of(run, stack.__eq__)
    results, blamed = [result for result in run.results if result.device in own], blamed_tests(run)
    outcomes = Counter(result.outcome for result in results)
    changes = [one for one in (run.comparison.changes if run.comparison else ()) if one.device in own]
    cells = Counter(cell.verdict for cell in run.benchmarks if cell.device in own and not cell.control)
    return {
        "failing": sum(device in own for _, device in blamed),
        "lost": len({one.test for one in changes if one.kind in LOST_COVERAGE}),
        "slower": cells["slower"],
        "faster": cells["faster"],
        "passing": outcomes["pass"],
        "already failing": sum(one.kind == "already_failing" for one in changes),
        "known to fail": outcomes["known_failure"],
        "not run": outcomes["unsupported"] + outcomes["skipped"],
        "in error": outcomes["error"],
    }


def outstanding(decision: Decision) -> str:
    lines = list(dict.fromkeys(_outstanding(decision)))
    shown = lines[:MAX_ROWS] + [f"And {len(lines) - MAX_ROWS:,} more."] * (len(lines) > MAX_ROWS)
    return f"#### Waiting or untested\n\n{bullets(shown)}" if lines else ""


def _outstanding(decision: Decision) -> Iterator[str]:
    yield from (f"Problem: {prose(problem.message)}" for problem in decision.problems)
    unmet = [one for one in decision.unmet if one.kind in _OWED and one.standing.status != "failed"]
    told = {one.standing.reason for one in unmet if one.kind != "part"}
    for one in unmet:
        if one.kind != "part" or one.standing.status == "missing" or one.standing.reason not in told:
            yield _line(_OWED[one.kind], one.label, one.standing.status, one.standing.reason)
    if any(one.kind == "part" and one.standing.status == "missing" for one in unmet):
        yield "Add a runner that has the backend, or add it to `optional_backends` in the base's gate.toml."
    labels = {one.label for one in unmet}
    cards_due = [card for card in decision.policy.required if card.label in labels]
    runs_due = [one.standing.run for one in unmet if one.kind == "runner"]
    for stack, standing in _reached(decision):
        is_due = any(card.met_by(stack) for card in cards_due) or any(standing.run is run for run in runs_due)
        if standing.status == "no_answer" and not is_due:
            yield _line("Optional:", f"{place(stack)} on {stack.backend}", standing.status, standing.reason)
    for job in decision.owed:
        is_due = job.name in labels or any(card.met_by(s) for card in cards_due for s in job.stacks)
        if (job.stacks or job.name) and not is_due:
            yield _line("Optional:" if job.stacks else "Runner", _job_name(job), job.state, job.reason)
    yield from (f"A run does not count: {WHY_EXCLUDED[why]}." for _, why in decision.excluded)
    for run in decision.runs:
        yield from (f"A run gave no answer: {prose(gap.message)}" for gap in run.gaps[:1] if not run.devices)
    known = [stack.card for stack, _ in decision.stacks] + [
        s.card for job in decision.owed for s in job.stacks
    ]
    if absent := [card for card in decision.policy.wanted if not cards.matching(card, known)]:
        yield f"Wanted, but on no runner: {prose(', '.join(absent))}"


def _job_name(job: PendingJob) -> str:
    return place(next((s for s in job.stacks if s.kind != "cpu"), job.stacks[0])) if job.stacks else job.name


def _line(label: str, card: str, status: ObligationState, reason: str) -> str:
    word = _WORDS[status].partition(" ")[2]
    return f"{label} {prose(card)}: {word}" + f" ({prose(reason)})" * bool(reason.strip())
