"""What `gate bisect drivers` found, as a document."""

from gate.engine.bisection.findings import ActiveSearch, Bracket, DriverBisection, Explanation, FailureGroup
from gate.engine.bisection.setups import CARD, COMMIT, DRIVER, short
from gate.engine.words import counted, listed
from gate.reports.documents import Section, Table


def document(found: DriverBisection) -> list[Section]:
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
        [" and ".join(one.attributes), *_sides(one), _evidence(one)] for one in found.explanations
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


def _evidence(one: Explanation) -> str:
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
