"""What `gate bisect commits` found, as a document."""

from gate.engine.bisection.answers import CommitBisection, SlowdownStep
from gate.engine.words import counted, listed
from gate.reports.documents import Section, Table

MAX_ROWS = 20
UNEXPLAINED = 0.5  # a culprit with less than this share of the slowdown is not the whole story


def document(found: CommitBisection) -> list[Section]:
    notes = [*_evidence(found), *found.notes, *_advice(found)]
    if found.probes:
        effort = f"{counted(len(found.probes), 'probe')} over {counted(found.commits, 'commit')}"
        notes.append(
            f"It took {effort}" + f", {found.resumed} of them made earlier" * bool(found.resumed) + "."
        )
    return [Section(_title(found), notes, [table for table in _tables(found) if table.rows])]


def _title(found: CommitBisection) -> str:
    if found.culprit:
        return f"The first bad commit is {found.culprit}: {found.suspects[0].subject}"
    suspects = counted(len(found.suspects), "commit")
    return {
        "hidden": f"Commits that cannot be tested hide the culprit, which lies among {suspects}",
        "unfinished": "The search is not finished"
        + f": it has narrowed to {suspects}" * bool(found.suspects),
        "unreproduced": f"No answer: no fault could be reproduced at {found.bad[:10]}",
        "older": f"No answer: the failure is older than the commits after {found.good[:10]}",
        "untestable": "No answer: one end of the range cannot be tested",
    }[found.status]


def _evidence(found: CommitBisection) -> list[str]:
    lines = [f"Sought: {found.description}"] if found.failure or found.slowdown else []
    if found.failure and found.culprit:
        own = [probe for probe in found.probes if probe.commit == found.culprit and not probe.skip]
        lines.append(
            f"It showed in {sum(probe.failed for probe in own)} of {counted(len(own), 'run')} of this commit."
        )
        lines += [_at_parent(found, parent) for parent in found.parents if parent not in found.skipped]
    lines += map(_step, found.steps)
    if found.culprit:
        lines.append(f"Confidence: {min(found.suspects[0].belief, 0.999):.1%}.")
    return lines


def _at_parent(found: CommitBisection, parent: str) -> str:
    own = [probe for probe in found.probes if probe.commit == parent and not probe.skip]
    if all(probe.absent for probe in own):
        return f"Its parent {parent[:10]} does not have the test, so the fault itself may be older."
    return f"It showed in none of {counted(len(own), 'run')} of its parent {parent[:10]}."


def _step(step: SlowdownStep) -> str:
    low, high = step.interval
    return (
        f"{step.commit[:10]} against {step.against[:10]}: a loss of {step.loss:.1%} "
        f"(95% interval {low:+.1%} to {high:+.1%}, {counted(step.pairs, 'pair')})."
    )


def _advice(found: CommitBisection) -> list[str]:
    lines = []
    if found.culprit and found.steps[1:] and found.steps[-1].loss < UNEXPLAINED * found.steps[0].loss:
        lines.append("That is only part of the slowdown: search again on each side of this commit.")
    if found.others:
        lines.append(
            f"The bad commit shows others too, which were not sought (choose with -k): {listed(found.others)}"
        )
    if found.status == "older":
        failed = [f"It shows at {probe.commit[:10]} too. " for probe in found.probes if probe.failed]
        lines.append("".join(failed[-1:]) + "Name an older --good.")
    if found.status == "unfinished" and found.probes:
        lines.append("The same command resumes it.")
    if found.failure and found.failure.case:
        lines.append(f"Replay: gate replay {found.failure.case}")
    return lines


def _tables(found: CommitBisection) -> list[Table]:
    likeliest = sorted(found.suspects, key=lambda suspect: -suspect.belief)[:MAX_ROWS]
    shown = [] if found.culprit else [suspect for suspect in found.suspects if suspect in likeliest]
    title = "Suspects" if len(shown) == len(found.suspects) else f"The likeliest {MAX_ROWS} suspects"
    suspects = [[one.commit[:10], f"{one.belief:.0%}", one.subject] for one in shown]
    skipped = [[commit[:10], reason] for commit, reason in found.skipped.items()]
    return [
        Table(f"{title}, oldest first", ["Commit", "Belief", "Subject"], suspects),
        Table("Skipped", ["Commit", "Why"], skipped),
    ]
