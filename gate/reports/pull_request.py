"""The check's title and summary, and the comment on a pull request."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gate.engine.gating import CheckState, Decision, ObligationKind, PendingJob
from gate.engine.records import Run
from gate.engine.records.changes import LOST_COVERAGE
from gate.engine.words import counted, listed
from gate.github.limits import MAX_BODY_BYTES, MAX_TITLE_CHARS
from gate.reports import pull_request_findings as findings
from gate.reports.markdown import clipped, code, link, prose, within
from gate.reports.phrases import place
from gate.reports.pull_request_cards import matrix, outstanding
from gate.reports.pull_request_findings import Links

_VERDICTS: dict[CheckState, tuple[str, str]] = {
    "success": ("✅", "Passed"),
    "failure": ("❌", "Failed"),
    "pending": ("⏳", "Waiting"),
    "approval": ("✋", "Needs approval"),
    "no_answer": ("⚠️", "No answer"),
}
_CUT = "The rest does not fit in a comment. The run files hold all of it."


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
