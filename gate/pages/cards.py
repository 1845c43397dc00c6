"""Whether each card works, the page that says so, and finding a card by any spelling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gate.db import queries
from gate.engine.hardware import cards
from gate.engine.history.card import CardReport, card_reports
from gate.engine.history.entries import EntryKind, History
from gate.engine.history.status import STATUSES, ConfigStatus, statuses, version_of
from gate.engine.history.trends import recorded_ratios
from gate.engine.records import BUILD
from gate.engine.text import listed
from gate.pages import lookups
from gate.pages.dashboard import Dashboard
from gate.pages.page import Answer, Download, Page, PageNotFound, Tone, badge
from gate.reports import text
from gate.reports.document import Coloured, Link, Section, Table, one_line
from gate.reports.history import card_document, ratio_sections

MAX_PLOTS = 8
_COLOURED_LIKE: dict[Tone, str] = {"green": "pass", "red": "fail"}
_UNDECIDED = {
    "known_failure": "works, apart from known failures",
    "unsupported": "is not supported",
    "error": "has no answer, since its tests ended in an error",
    "incomplete": "has no answer, since its run was cut off",
    "partial": "is only partly tested",
    "untested": "has run no test",
}


@dataclass(frozen=True)
class CardAnswer:
    """Whether the main branch works on one card."""

    card: str
    label: str
    kind: EntryKind
    tone: Tone
    word: str  # such as "fail" or "stale"
    sentence: str


def answers(
    dashboard: Dashboard, rows: Sequence[ConfigStatus], history: History | None = None
) -> list[CardAnswer]:
    """`rows` are the project's statuses on the main branch. A build that fails has an answer of its own."""
    newest = (history or dashboard.history).newest_on_main()
    code = version_of(newest) if newest else None
    by_card: dict[tuple[EntryKind, str], list[ConfigStatus]] = {}
    for row in rows:
        if row.kind not in ("compiled", "unplaced") or row.status == "fail":
            by_card.setdefault((row.kind, row.card), []).append(row)

    def is_stale(row: ConfigStatus) -> bool:
        return code is not None and dashboard.staleness.applies(row.code, code)

    return [
        _answer(group, [row for row in group if not is_stale(row)]) for _, group in sorted(by_card.items())
    ]


def _answer(rows: Sequence[ConfigStatus], fresh: Sequence[ConfigStatus]) -> CardAnswer:
    """As in SUPPORTED_GPUS.md, a failure with any driver or setting counts, however old it is."""
    label = max(map(text.card_label, rows), key=len)
    if rows[0].backend == BUILD and rows[0].kind == "unplaced":
        label = f"the build on {label}"
    failing = [row for row in rows if row.status == "fail"]
    shown = failing or fresh or rows
    best = min(shown, key=lambda row: (STATUSES.index(row.status), row.source != "measured", -row.code.rank))
    alike = [row for row in shown if (row.status, row.source) == (best.status, best.source)]
    newest = {row.backend: row.code.rank for row in sorted(alike, key=lambda row: row.code.rank)}
    alike = [row for row in alike if failing or row.code.rank == newest[row.backend]]
    at = "at" if {row.code.rank for row in alike} == {best.code.rank} else "most recently at"
    where = f"{_places(alike)}, {at} {best.code.label} ({text.day(best.last_run_at)})"
    tone: Tone = "yellow"
    word: str = best.status.replace("_", " ")
    if failing:
        tone, claim = "red", f"fails on {where}: {best.reason}"
    elif best.status != "pass":
        claim = f"{_UNDECIDED[best.status]}, on {where}"
    elif not fresh:
        word, claim = "stale", f"worked on {where}, but has not been tested on newer code"
    elif best.source != "measured":
        word, claim = "reported pass", f"is reported to work on {where}. gate did not run those tests"
    else:
        tone, claim = "green", f"works: it passes on {where}"
    others = [row for row in fresh if row.status not in (best.status, "untested")]
    if tone == "green" and any(row.status in ("error", "incomplete") for row in others):
        tone, word = "yellow", "pass in part"
    rest = "".join(f" On {_places([row])}: {row.status}." for row in others[:4])
    return CardAnswer(best.card, label, best.kind, tone, word, f"{label} {claim}.{rest}")


def _places(rows: Sequence[ConfigStatus]) -> str:
    """Such as "cuda and vulkan with NVIDIA 580.95"."""
    backends, drivers = (
        list(dict.fromkeys(getattr(row, name) for row in rows)) for name in ("backend", "driver")
    )
    if rows[0].kind != "gpu" or drivers == ["unknown"]:
        return listed(backends)
    if len(backends) * len(drivers) == len({(row.backend, row.driver) for row in rows}):
        return f"{listed(backends)} with {listed(drivers, most=3)}"
    return listed(list(dict.fromkeys(f"{row.backend} with {row.driver}" for row in rows)), most=3)


def on_main(rows: Sequence[ConfigStatus]) -> list[ConfigStatus]:
    return [row for row in rows if not (row.code.line or row.bundled)]


def list_page(dashboard: Dashboard, query: str = "") -> Page:
    if query.strip():
        return card_page(dashboard, query)
    rows = [row for row in statuses(dashboard.history) if row.kind != "compiled"]
    known = {a.card: a for a in sorted(answers(dashboard, on_main(rows)), key=lambda a: a.tone == "red")}
    labels = {row.card: text.card_label(row) for row in rows}
    body = [
        [label, _status(known[card]), known[card].sentence] if card in known else [label, "not on main", ""]
        for card, label in sorted(labels.items(), key=lambda item: text.natural(item[0]))
    ]
    spellings = {
        card: sorted({card, *(r.stack.reported_name for r in rows if r.card == card)} - {""})
        for card in labels
    }
    table = Table("", ["Card", "Status", "Detail"], body, "No card has a result yet.")
    return Page(
        "Cards",
        [Section("", tables=[table])],
        search="",
        spellings={one_line(labels[c]): spellings[c] for c in labels},
    )


def _status(answer: CardAnswer) -> str:
    return Coloured.like(_COLOURED_LIKE.get(answer.tone, "partial"), answer.word)


def _history_of(dashboard: Dashboard, spelling: str) -> tuple[History, list[str]]:
    """A family such as V100 gives each of its cards. The list has every name that is recorded."""
    if dashboard.served:
        names = queries.cards_in(dashboard.connection, dashboard.repository)
    else:
        configs = dashboard.history.configs
        names = sorted(
            {e.setup.stack.card for key in configs if key.kind != "compiled" for e in configs[key]}
        )
    chosen = [name for name in names if one_line(name) == spelling] or cards.matching(spelling, names)
    return dashboard.history_of(chosen), names


def card_page(dashboard: Dashboard, spelling: str) -> Page:
    history, names = _history_of(dashboard, spelling := one_line(spelling))
    if not (reports := list(card_reports(history))):
        nearest: list[list[str]] = [
            [Link.to(name, "cards", name)] for name in cards.nearest_names(spelling, names, count=5)
        ]
        sections = [
            Section("", tables=[Table("The nearest names", ["Card"], nearest, "No card has a result yet.")])
        ]
        verdicts: list[Answer] = [("yellow", "Nothing is recorded for that card in this repository.")]
        return Page(spelling, sections, verdicts, search=spelling, is_found=False)
    title = text.card_label(reports[0].drivers[0]) if len(reports) == 1 else spelling
    sections = [_trimmed(title, dashboard.repository, s) for s in card_document(reports, dashboard.today)]
    ratios = ratio_sections(recorded_ratios(history, dashboard.policy.reporting.ratios), dashboard.today)
    sections = _with_failure_links(dashboard, [*sections[:-1], *ratios, sections[-1]])
    badges = {"Badge": Link.to("SVG", "badges", "cards", reports[0].card)} if len(reports) == 1 else {}
    return Page(title, sections, list(_verdicts(dashboard, history, reports)), badges, search="")


def _verdicts(dashboard: Dashboard, history: History, reports: Sequence[CardReport]) -> Iterator[Answer]:
    for report in reports:
        found = answers(dashboard, on_main(report.drivers), history)
        yield from ((answer.tone, answer.sentence) for answer in found)
        if not found:
            yield "yellow", f"{text.card_label(report.drivers[0])} has not run the main branch's tests."


def card_badge(dashboard: Dashboard, spelling: str) -> Download:
    history, _ = _history_of(dashboard, spelling)
    if not history.configs:
        raise PageNotFound("Nothing is recorded for that card in this repository.")
    found = answers(dashboard, on_main(list(statuses(history))), history)
    worst = min(found, key=lambda answer: ("red", "yellow", "green").index(answer.tone), default=None)
    label = f"{spelling} (software device)" if worst and worst.kind == "software" else spelling
    return badge(label, worst.tone, worst.word) if worst else badge(label, "yellow", "untested")


def _trimmed(card: str, repository: str, section: Section) -> Section:
    """Without the card and the repository, which the page names already, and with fewer plots."""
    rest = section.title.removeprefix(f"{card}: ")
    title = "" if rest.lower() in (repository.lower(), card.lower()) else rest[:1].upper() + rest[1:]
    return replace(section, title=title, plots=section.plots[:MAX_PLOTS])


def _with_failure_links(dashboard: Dashboard, sections: list[Section]) -> list[Section]:
    """The report names a failure by run, device and test, but its page's URL needs its index in the run."""
    cells = (cell for section in sections for table in section.tables for row in table.rows for cell in row)
    named = {cell.target[1] for cell in cells if isinstance(cell, Link) and cell.target[0] == "failures"}
    positions = lookups.failure_positions(dashboard.connection, named)

    def linked(cell: str) -> str:
        if not (isinstance(cell, Link) and cell.target[0] == "failures"):
            return cell
        return Link.to(cell, "runs", cell.target[1], "failures", str(positions[cell.target[1:]]))

    def with_links(table: Table) -> Table:
        return replace(table, rows=[list(map(linked, row)) for row in table.rows])

    return [replace(section, tables=list(map(with_links, section.tables))) for section in sections]
