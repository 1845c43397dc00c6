"""What `gate bisect commits` found, as a document.

What `gate bisect drivers` found, as a document.
"""

from gate.engine.bisect.attributes import CARD, COMMIT, DRIVER, short
from gate.engine.bisect.records import (
    ActiveSearch,
    Bracket,
    CommitBisection,
    DriverBisection,
    Explanation,
    FailureGroup,
    SlowdownStep,
)
from gate.engine.text import counted, listed
from gate.reports.document import Section, Table

MAX_ROWS = 20
UNEXPLAINED = 0.5  # a culprit with less than this share of the slowdown is not the whole story


def commits_document(found: CommitBisection) -> list[Section]:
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


def drivers_document(found: DriverBisection) -> list[Section]:
    return [*map(_finding, found.findings), *([_search(found.search)] if found.search else [])]


def _finding(found: FailureGroup) -> Section:
    notes = [_verdict(found), *map(_bracket, found.brackets)]
    notes += [
        f"The {one.attribute} does not explain it: {one.value} fails on {listed(one.fails_on)}, "
        f"and passes on {listed(one.passes_on)}."
        for one in found.ruled_out
    ]
    notes += [
        f"A stack that fails passes with {one} set; such passes are left aside." for one in found.workarounds
    ]
    if any(row.outcome == "flaky" for row in found.stacks):
        notes.append(
            "One stack has both failed and passed: the test is flaky, or an unrecorded thing differs."
        )
    notes += [f"Not recorded for every stack: {listed(found.unrecorded)}."] * bool(found.unrecorded)
    notes += [f"Next: {found.next_run}"] * bool(found.next_run)
    explanations = [
        [" and ".join(one.attributes), *_sides(one), _driver_evidence(one)] for one in found.explanations
    ]
    tables = [
        Table(
            "Every explanation that fits",
            ["Attribute", "Fails with", "Passes with", "Evidence"],
            explanations,
        ),
        *(
            Table(
                f"All that changed on {turn.card} (passed {turn.last_good}, failed {turn.first_bad})",
                ["Attribute", "Last good", "First bad"],
                [[one.attribute, short(one.good), short(one.bad)] for one in turn.differences],
            )
            for turn in found.changes
        ),
        _stacks(found),
    ]
    title = f"{listed(found.tests)} on {found.backend}, at commit {short(found.commit)}: {found.reason}"
    return Section(title, notes, [table for table in tables if table.rows])


def _verdict(found: FailureGroup) -> str:
    blamed = [one for one in found.explanations if set(one.attributes) <= set(found.causes)]
    rivals = list(
        dict.fromkeys(name for one in found.explanations if one not in blamed for name in one.attributes)
    )
    if blamed:
        verb = "explains" if len(found.causes) == 1 else "together explain"
        sides = "; ".join("it fails with {}, and passes with {}".format(*_sides(one)) for one in blamed)
        return f"The {' and the '.join(found.causes)} {verb} it: {sides}."
    if len(rivals) > 1:
        return (
            f"No single cause: these differ together between passing and failing stacks: {', '.join(rivals)}."
        )
    if rivals:
        return f"The {rivals[0]} fits, but is not blamed: no card shows both outcomes with the rest equal."
    if any(row.outcome == "pass" for row in found.stacks) and not found.workarounds:
        return (
            "No single cause: no recorded attribute, and no two, separate the failing stacks from the rest."
        )
    return "No other stack passes, so there is nothing to compare."


def _sides(one: Explanation) -> list[str]:
    return [listed([short(value) for value in side]) for side in (one.failing, one.passing)]


def _driver_evidence(one: Explanation) -> str:
    return f"changed alone on {listed(one.shown_on)}" if one.shown_on else "fits"


def _bracket(one: Bracket) -> str:
    parts = [
        f"last good {one.last_good}" if one.last_good else "no older version is known to pass",
        f"first bad {one.first_bad}",
    ]
    parts += [f"last bad {one.last_bad}"] * (one.last_bad != one.first_bad)
    parts += [f"good again in {one.fixed_in}"] * bool(one.fixed_in)
    gaps = [(one.last_good, one.first_bad), (one.last_bad, one.fixed_in)]
    between = ", or ".join(f"between {low} and {high}" for low, high in gaps if low and high)
    return (
        f"{one.family} on {one.card}: {', '.join(parts)}. Untested: any release {between}"
        + f", such as {listed(one.untested)}" * bool(one.untested)
        + f". The {listed(one.also_changed)} changed too" * bool(one.also_changed)
        + "."
    )


def _stacks(found: FailureGroup) -> Table:
    rows = found.stacks
    varying = [name for name in rows[0].values if len({row.values[name] for row in rows}) > 1]
    names = list(dict.fromkeys([CARD, DRIVER, *varying]))
    cells = [
        [row.outcome, *(short(row.values[n]) if n == COMMIT else row.values[n] for n in names), row.source]
        for row in rows
    ]
    return Table("Stacks", ["Outcome", *(name[0].upper() + name[1:] for name in names), "Source"], cells)


def _search(search: ActiveSearch) -> Section:
    edges = {
        "Last good": search.last_good,
        "First bad": search.first_bad,
        "Last bad": search.last_bad,
        "Good again": search.fixed_in,
    }
    notes = [f"{what}: {name}" for what, name in edges.items() if name]
    rows = [
        [one.name, one.outcome, f"{one.failures} of {counted(one.runs, 'run')}" * bool(one.runs), one.note]
        for one in search.drivers
    ]
    title = f"The search over {counted(len(rows), 'driver')}" + f" for {search.test}" * bool(search.test)
    return Section(
        title, [*notes, *search.notes], [Table("", ["Driver", "Outcome", "Failed in", "Why"], rows).trimmed()]
    )
