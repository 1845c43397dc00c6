"""A repository's front page, with its matrix as JSON and its badge."""

from gate.engine.history.status import ConfigStatus
from gate.engine.history.trends import recorded_ratios
from gate.engine.text import counted, listed
from gate.pages import cards, drift, lookups, pulls, runs
from gate.pages.dashboard import Dashboard
from gate.pages.page import GITHUB, Answer, Download, Page, badge, nonempty
from gate.reports import matrix
from gate.reports.document import Link, Section

NEWEST_RUNS, OPEN_PULLS = 5, 20
_NOTHING_YET = "Nothing is recorded for the main branch yet."


def front_page(dashboard: Dashboard) -> Page:
    summary = matrix.summarise(dashboard.history)
    on_main = cards.on_main(summary.rows)
    # A pull request's passing tests would stand beside its failed check, so they show only if main has none.
    others = [row for row in summary.rows if row.bundled or not on_main]
    newest = lookups.newest_runs(dashboard, most=NEWEST_RUNS)

    def sections_of(rows: list[ConfigStatus]) -> list[Section]:
        brief = [row.model_copy(update={"variants": {}}) for row in rows]
        return matrix.document(summary.model_copy(update={"rows": brief}), dashboard.today, name="Tests")

    sections = [
        *sections_of(on_main),
        Section(
            "", tables=nonempty(pulls.table(dashboard, "Open pull requests", OPEN_PULLS, only_open=True))
        ),
        *sections_of(others),
        Section("", tables=nonempty(runs.table("Newest runs", newest))),
    ]
    files = {
        "Badge": Link.to("status.svg", "badges", "status.svg"),
        "Matrix": Link.to("matrix.json", "matrix.json"),
        "Source": Link.to("GitHub", GITHUB) if dashboard.github_url else "",
    }
    verdicts = [_answer(cards.answers(dashboard, on_main)), *drift.answers(dashboard)[:1]]
    return Page(dashboard.repository or "Results", sections, verdicts, files, search="")


def _answer(answers: list[cards.CardAnswer]) -> Answer:
    """CPUs and software devices count only if they fail, or if there is no card."""
    if not answers:
        return "yellow", _NOTHING_YET
    gpus = [answer for answer in answers if answer.kind == "gpu"]
    passing = [answer.label for answer in gpus or answers if answer.tone == "green"]
    unsure = [f"{answer.label} ({answer.word})" for answer in gpus or answers if answer.tone == "yellow"]
    failing = [answer.label for answer in answers if answer.tone == "red"]
    line = f"passes on {len(passing)} of {counted(len(gpus or answers), 'card' if gpus else 'device')}."
    line = f"Main fails on {listed(failing, most=4)}. It {line}" if failing else f"Main {line}"
    if unsure:
        line += f" The rest: {listed(unsure, most=4)}."
    if not gpus:
        line += " No GPU was tested."
    return ("red" if failing else "yellow" if unsure or not gpus else "green"), line


def status_badge(dashboard: Dashboard) -> Download:
    answers = cards.answers(dashboard, cards.on_main(matrix.summarise(dashboard.history).rows))
    tone, _ = _answer(answers)
    gpus = [answer for answer in answers if answer.kind == "gpu"]
    if tone == "red":
        return badge("gate", tone, f"failing on {counted(sum(a.tone == 'red' for a in answers), 'device')}")
    passing = sum(answer.tone == "green" for answer in gpus)
    return badge(
        "gate", tone, f"passing on {passing} of {counted(len(gpus), 'card')}" if gpus else "no GPU tested"
    )


def matrix_file(dashboard: Dashboard) -> Download:
    """What `gate report --format json` prints."""
    ratios = recorded_ratios(dashboard.history, dashboard.policy.reporting.ratios)
    summary = matrix.summarise(dashboard.history).model_copy(update={"ratios": ratios})
    return Download(summary.model_dump_json().encode(), "matrix.json", "application/json", is_shown=True)
