"""The reports of `gate bisect commits` and `gate bisect drivers`."""

from collections.abc import Iterator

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
UNEXPLAINED = 0.5  # a culprit with less than this share of the regression is not its only cause


def commits_document(result: CommitBisection) -> list[Section]:
    notes = [*_evidence(result), *result.notes, *_advice(result)]
    if result.probes:
        effort = f"{counted(len(result.probes), 'probe')} over {counted(result.commits, 'commit')}"
        resumed = f", {result.resumed} of them from an earlier search" if result.resumed else ""
        notes.append(f"It took {effort}{resumed}.")
    return [Section(_title(result), notes, [table for table in _tables(result) if table.rows])]


def _title(result: CommitBisection) -> str:
    if result.culprit:
        return f"The first bad commit is {result.culprit}: {result.suspects[0].subject}"
    suspects = counted(len(result.suspects), "commit")
    narrowed = f": it has narrowed to {suspects}" if result.suspects else ""
    return {
        "hidden": f"The first bad commit is one of {suspects}, some of which cannot be tested",
        "unfinished": f"The search is not finished{narrowed}",
        "unreproduced": f"No answer: no failure or regression was reproduced at {result.bad[:10]}",
        "older": f"No answer: the failure is not new since {result.good[:10]}",
        "untestable": "No answer: the good or the bad commit cannot be tested",
    }[result.status]


def _evidence(result: CommitBisection) -> list[str]:
    lines = [f"Searched for {result.description}"] if result.failure or result.slowdown else []
    if result.failure and result.culprit:
        failed = [
            probe.failed for probe in result.probes if probe.commit == result.culprit and not probe.skip
        ]
        lines.append(f"It failed in {sum(failed)} of {counted(len(failed), 'run')} of this commit.")
        lines += [_at_parent(result, parent) for parent in result.parents if parent not in result.skipped]
    lines += map(_step, result.steps)
    if result.culprit:
        lines.append(f"Confidence: {min(result.suspects[0].belief, 0.999):.1%}.")
    return lines


def _at_parent(result: CommitBisection, parent: str) -> str:
    probes = [probe for probe in result.probes if probe.commit == parent and not probe.skip]
    if all(probe.absent for probe in probes):
        return f"Its parent {parent[:10]} does not have the test, so the fault itself may be older."
    return f"It failed in none of {counted(len(probes), 'run')} of its parent {parent[:10]}."


def _step(step: SlowdownStep) -> str:
    low, high = step.interval
    return (
        f"{step.commit[:10]} against {step.against[:10]}: {step.loss:.1%} slower "
        f"(95% interval {low:+.1%} to {high:+.1%}, {counted(step.pairs, 'pair')})."
    )


def _advice(result: CommitBisection) -> list[str]:
    lines = []
    if (
        result.culprit
        and len(result.steps) > 1
        and result.steps[-1].loss < UNEXPLAINED * result.steps[0].loss
    ):
        lines.append("That is only part of the regression: search again on each side of this commit.")
    if result.others:
        lines.append(f"Also failing or slower at the bad commit (bisect with -k): {listed(result.others)}")
    if result.status == "older":
        failed = [f"It fails at {probe.commit[:10]} too. " for probe in result.probes if probe.failed]
        lines.append("".join(failed[-1:]) + "Name an older --good.")
    if result.status == "unfinished" and result.probes:
        lines.append("Run the same command to resume.")
    if result.failure and result.failure.case:
        lines.append(f"Replay: gate replay {result.failure.case}")
    return lines


def _tables(result: CommitBisection) -> list[Table]:
    likeliest = sorted(result.suspects, key=lambda suspect: -suspect.belief)[:MAX_ROWS]
    shown = [] if result.culprit else [suspect for suspect in result.suspects if suspect in likeliest]
    title = "Suspects" if len(shown) == len(result.suspects) else f"The likeliest {MAX_ROWS} suspects"
    suspects = [[suspect.commit[:10], f"{suspect.belief:.0%}", suspect.subject] for suspect in shown]
    skipped = [[commit[:10], reason] for commit, reason in result.skipped.items()]
    return [
        Table(f"{title}, oldest first", ["Commit", "Probability", "Subject"], suspects),
        Table("Skipped", ["Commit", "Why"], skipped),
    ]


def drivers_document(result: DriverBisection) -> list[Section]:
    sections = [_group_section(group) for group in result.findings]
    return [*sections, _search(result.search)] if result.search else sections


def _group_section(group: FailureGroup) -> Section:
    columns = ["Attribute", "Fails with", "Passes with", "Evidence"]
    tables = [Table("Every explanation that fits", columns, [*map(_explanation_row, group.explanations)])]
    for step in group.changes:
        title = f"What changed on {step.card} (passed {step.last_good}, failed {step.first_bad})"
        rows = [[change.attribute, short(change.good), short(change.bad)] for change in step.differences]
        tables.append(Table(title, ["Attribute", "Last good", "First bad"], rows))
    title = f"{listed(group.tests)} on {group.backend}, at commit {short(group.commit)}: {group.reason}"
    return Section(
        title, list(_group_notes(group)), [table for table in (*tables, _stacks(group)) if table.rows]
    )


def _group_notes(group: FailureGroup) -> Iterator[str]:
    yield _verdict(group)
    yield from map(_bracket, group.brackets)
    for ruled_out in group.ruled_out:
        outcomes = f"fails on {listed(ruled_out.fails_on)}, and passes on {listed(ruled_out.passes_on)}"
        yield f"The {ruled_out.attribute} does not explain it: {ruled_out.value} {outcomes}."
    for variable in group.workarounds:
        yield f"Workaround: a failing stack passes with {variable} set. Such passes are not counted."
    if any(row.outcome == "flaky" for row in group.stacks):
        yield "One stack has both failed and passed: the test is flaky, or something unrecorded differs."
    if group.unrecorded:
        yield f"Not recorded for every stack: {listed(group.unrecorded)}."
    if group.next_run:
        yield f"Next: {group.next_run}"


def _verdict(group: FailureGroup) -> str:
    blamed = [fit for fit in group.explanations if set(fit.attributes) <= set(group.causes)]
    if blamed:
        verb = "explains" if len(group.causes) == 1 else "together explain"
        sides = "; ".join("it fails with {}, and passes with {}".format(*_sides(fit)) for fit in blamed)
        return f"The {' and the '.join(group.causes)} {verb} it: {sides}."
    rivals = list(dict.fromkeys(name for fit in group.explanations for name in fit.attributes))
    if len(rivals) > 1:
        return f"No single cause: passing and failing stacks differ in all of these: {', '.join(rivals)}."
    if rivals:
        return f"The {rivals[0]} fits, but is not proven: no card shows both outcomes with the rest equal."
    if any(row.outcome == "pass" for row in group.stacks) and not group.workarounds:
        return "No single cause: no recorded attribute, or pair of them, separates failures from passes."
    return "No other stack passes, so there is nothing to compare."


def _sides(explanation: Explanation) -> list[str]:
    return [listed([short(value) for value in side]) for side in (explanation.failing, explanation.passing)]


def _explanation_row(explanation: Explanation) -> list[str]:
    evidence = f"the only change on {listed(explanation.shown_on)}" if explanation.shown_on else "fits"
    return [" and ".join(explanation.attributes), *_sides(explanation), evidence]


def _bracket(bracket: Bracket) -> str:
    text = f"last good {bracket.last_good}" if bracket.last_good else "no older version is known to pass"
    text += f", first bad {bracket.first_bad}"
    if bracket.last_bad != bracket.first_bad:
        text += f", last bad {bracket.last_bad}"
    if bracket.fixed_in:
        text += f", good again in {bracket.fixed_in}"
    gaps = [(bracket.last_good, bracket.first_bad), (bracket.last_bad, bracket.fixed_in)]
    between = ", or ".join(f"between {low} and {high}" for low, high in gaps if low and high)
    text += f". Untested: any release {between}"
    if bracket.untested:
        text += f", such as {listed(bracket.untested)}"
    if bracket.also_changed:
        text += f". The {listed(bracket.also_changed)} changed too"
    return f"{bracket.family} on {bracket.card}: {text}."


def _stacks(group: FailureGroup) -> Table:
    rows = group.stacks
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
        [d.name, d.outcome, f"{d.failures} of {counted(d.runs, 'run')}" if d.runs else "", d.note]
        for d in search.drivers
    ]
    test = f" for {search.test}" if search.test else ""
    table = Table("", ["Driver", "Outcome", "Failed in", "Why"], rows).trimmed()
    return Section(f"The search over {counted(len(rows), 'driver')}{test}", [*notes, *search.notes], [table])
