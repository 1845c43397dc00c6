"""The cards of a pull request's report: those that answered, and those that did not.

The check's title and summary, and the comment on a pull request.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gate.engine.gating.decide import (
    CheckState,
    Decision,
    ObligationKind,
    ObligationState,
    ObligationStatus,
    PendingJob,
)
from gate.engine.gating.eligibility import WHY_EXCLUDED, devices_of
from gate.engine.hardware.cards import matching
from gate.engine.records import BUILD, Run, Stack
from gate.engine.records.comparison import LOST_COVERAGE
from gate.engine.text import counted, listed
from gate.github.models import MAX_BODY_BYTES, MAX_TITLE_CHARS
from gate.reports import pull_request_findings as findings
from gate.reports.markdown import bullets, clipped, code, grid, link, prose, within
from gate.reports.pull_request_findings import Links, blamed_tests
from gate.reports.text import natural, place

MAX_ROWS, MAX_BACKENDS = 60, 10

_CUT = "The rest does not fit in a comment. The run files hold all of it."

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
    if absent := [card for card in decision.policy.wanted if not matching(card, known)]:
        yield f"Wanted, but on no runner: {prose(', '.join(absent))}"


def _job_name(job: PendingJob) -> str:
    return place(next((s for s in job.stacks if s.kind != "cpu"), job.stacks[0])) if job.stacks else job.name


def _line(label: str, card: str, status: ObligationState, reason: str) -> str:
    word = _WORDS[status].partition(" ")[2]
    return f"{label} {prose(card)}: {word}" + f" ({prose(reason)})" * bool(reason.strip())


_VERDICTS: dict[CheckState, tuple[str, str]] = {
    "success": ("✅", "Passed"),
    "failure": ("❌", "Failed"),
    "pending": ("⏳", "Waiting"),
    "approval": ("✋", "Needs approval"),
    "no_answer": ("⚠️", "No answer"),
}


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
    pages = [link(prose(name), url) for name, url in links.pages.items()]
    blocks = [
        " · ".join([f"Commit {code(decision.commit[:7])}{_against(decision)}", *pages]),
        matrix(decision, links),
        *(_instructions(decision) if commands else ()),
        *(f"**Note:** {prose(note)}" for note in notes[:10]),
        outstanding(decision),
        *findings.failures(decision.runs, links),
        *findings.bisections(bisections),
        *findings.lost_coverage(decision.runs),
        *findings.speed(decision.runs),
        *findings.the_rest(decision.runs),
    ]
    verdict = f"### {icon} {word}: {prose(why)}"
    summary, comment = (within(MAX_BODY_BYTES, part, if_cut=_CUT) for part in (blocks, [verdict, *blocks]))
    return CheckReport(clipped(f"{word}: {why}", MAX_TITLE_CHARS), summary, comment)


def _against(decision: Decision) -> str:
    bases = dict.fromkeys(run.comparison.base_commit[:7] for run in decision.runs if run.comparison)
    return f", compared with {listed(list(map(code, bases)), most=3)}" * bool(bases)


def _why(decision: Decision) -> str:
    match decision.state:
        case "success":
            return _passed(decision)
        case "failure":
            return _failed(decision)
        case "approval":
            return "this commit comes from a fork, and has not been tested"
        case "pending":
            jobs = [job for job in decision.owed if job.state in ("running", "waiting")]
            return _still_to_come(jobs) if jobs else _offline(decision)
    if decision.problems:
        return decision.problems[0].message
    if cards := _unmet(decision, "card"):
        return f"no result from {listed(cards, most=3)}, which {'are' if cards[1:] else 'is'} required"
    if runners := _unmet(decision, "runner"):
        return f"no passing run from {listed(runners, most=3)}"
    if (parts := _unmet(decision, "part")) and not _unmet(decision, "any"):
        return f"no runner tested {listed(parts, most=3)}"
    if not (decision.runs or decision.owed or decision.excluded):
        return "no runner has taken this commit"
    return "no run has passed"


def _unmet(decision: Decision, kind: ObligationKind) -> list[str]:
    return [one.label for one in decision.unmet if one.kind == kind]


def _offline(decision: Decision) -> str:
    if names := _unmet(decision, "card") or _unmet(decision, "runner"):
        return f"{listed(names, most=3)} offline"
    parts = _unmet(decision, "part")
    return f"no runner that is up has tested {listed(parts, most=3)}" if parts else "every runner offline"


def _still_to_come(jobs: list[PendingJob]) -> str:
    running = sum(job.state == "running" for job in jobs)
    counts = ((running, "running"), (len(jobs) - running, "queued"))
    return ", ".join(f"{counted(count, 'job')} {word}" for count, word in counts if count)


def _passed(decision: Decision) -> str:
    passed = [stack for stack, standing in decision.stacks if standing.status == "passed"]
    places = {(stack.label, stack.driver) for stack in passed if stack.kind != "cpu"}
    labels = sorted({label for label, _ in places}) or ["the CPU"]
    where = listed(labels) if len(labels) <= 2 else counted(len(labels), "device")
    drivers = f" with {len({driver for _, driver in places})} drivers" * (len(places) > len(labels))
    what = "no new failure" if any(run.comparison for run in decision.runs) else "no failure"
    caveats = ["some changes were accepted"] * any(run.has_accepted for run in decision.runs)
    caveats += ["no GPU was tested"] * all(stack.kind != "gpu" for stack in passed)
    return "; ".join([f"{what} on {where}{drivers}", *caveats])


def _failed(decision: Decision) -> str:
    runs = [run for run in decision.runs if run.failed]
    if any(run.failed_build for run in runs):
        return "the commit does not build"
    stacks = [stack for stack, standing in decision.stacks if standing.status == "failed"]
    places = list(dict.fromkeys(map(place, stacks)))
    where = f" on {places[0] if len(places) == 1 else counted(len(places), 'device')}" if places else ""
    return (listed(list(_blamed(runs))) or "a kernel does not compile") + where


def _blamed(runs: list[Run]) -> Iterator[str]:
    compared = [run.comparison for run in runs if run.comparison]
    if tests := {test for run in runs for test, _ in findings.blamed_tests(run)}:
        yield counted(len(tests), "new failure" if compared else "failure")
    if lost := {c.test for one in compared for c in one.changes if c.blocking and c.kind in LOST_COVERAGE}:
        yield f"lost coverage in {counted(len(lost), 'test')}"
    if slower := {cell.name for run in runs for cell in run.benchmarks if cell.blocking}:
        faster = {cell.name for run in runs for cell in run.benchmarks if cell.verdict == "faster"}
        yield counted(len(slower), "slower benchmark") + f" (mixed: {len(faster):,} faster)" * bool(faster)
    if outside := {ratio.name for one in compared for ratio in one.ratios if ratio.blocking}:
        yield f"{counted(len(outside), 'ratio')} outside the band"


def _instructions(decision: Decision) -> Iterator[str]:
    """A command never starts a line, so that our own comment cannot give one."""
    if decision.state == "approval":
        yield (
            "Its code would run on this project's machines. Someone with write access can read it, and then "
            f"comment {code(f'/gate ok {decision.commit}')}. Each new commit needs its own approval."
        )
    if any(map(_acceptable, decision.runs)):
        yield (
            "If a slowdown or lost coverage is intended, someone with write access can comment "
            f"{code(f'/gate accept {decision.commit}')}. Add a `-k` expression after the commit to accept "
            "only what it selects. This holds for this commit alone, and never excuses a new failure."
        )


def _acceptable(run: Run) -> bool:
    if not (compared := run.comparison):
        return False
    lost = [change for change in compared.changes if change.kind in LOST_COVERAGE]
    undecided = any(cell.is_clear_loss and not cell.accepted for cell in run.benchmarks)
    return undecided or any(one.blocking for part in (lost, compared.ratios, run.benchmarks) for one in part)
