"""Whether the main branch has drifted: its page and its badge."""

from gate.db import queries
from gate.pages.dashboard import Dashboard
from gate.pages.page import TONES, Answer, Download, Page, Tone, badge, nonempty, run_link, timestamp
from gate.reports import drift
from gate.reports.document import Link, Section, Table

_NEVER = "Drift has not been checked yet. `gate drift` times the main branch against the last release."
_WORDS = {"green": "none", "red": "slower", "yellow": "no answer"}


def answers(dashboard: Dashboard) -> list[Answer]:
    """One for each card, the worst first."""
    return [(TONES[run.exit_code], Link.to(drift.on_cards(run), "drift")) for run in dashboard.drifts]


def drift_page(dashboard: Dashboard) -> Page:
    latest = dashboard.drifts
    sections = [
        Section(
            drift.title(run),
            [*drift.notes(run), Link.to("See every benchmark.", "runs", run.id)],
            list(drift.tables(run)),
        )
        for run in latest
    ]
    listed = queries.drift_runs(dashboard.connection, dashboard.runs, limit=queries.MAX_DRIFT_RUNS)
    shown = {run.id for run in latest}
    rows = [
        [run_link(id), ", ".join(sorted(cards)), timestamp(at)] for id, at, cards in listed if id not in shown
    ]
    sections.append(
        Section("", tables=nonempty(Table("Earlier checks", ["Run", "Devices", "Started"], rows)))
    )
    verdicts: list[Answer] = [(TONES[run.exit_code], drift.on_cards(run)) for run in latest] or [
        ("plain", _NEVER)
    ]
    return Page("Drift", sections, verdicts, {"Badge": Link.to("drift.svg", "badges", "drift.svg")})


def drift_badge(dashboard: Dashboard) -> Download:
    tone: Tone = TONES[dashboard.drifts[0].exit_code] if dashboard.drifts else "plain"
    return badge("drift", tone, _WORDS.get(tone, "not checked"))
