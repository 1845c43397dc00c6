"""SUPPORTED_GPUS.md: the text that gate writes, and its place between the markers."""

import re
from collections.abc import Sequence

from gate.engine.errors import UsageError
from gate.engine.history.support import Support, SupportRow
from gate.reports import text
from gate.reports.document import Section, Table, markdown_literal, render

BEGIN = "<!-- gate:begin. `gate supported` rewrites everything from here to gate:end. -->"
END = "<!-- gate:end -->"
TITLE = "# Supported GPUs"
_MARKER = re.compile(r"^(?:\ufeff|[ \t]*)(<!--[ \t]*gate:(begin|end)\b[^\n]*?-->)[ \t]*\r?$", re.M | re.I)

_REPORTED = "These results were imported. gate did not run the tests."
_COMPILED = "The code was only compiled for these architectures. No test ran on them."
_STALE = "These results are for older commits, and may no longer hold."
_NO_GPU = "These tests ran on a CPU, so they say nothing about any GPU."
_WANTED = "If you have one, run its command in a clean checkout of the main branch, and send us the file."


def document(support: Support) -> list[Section]:
    fresh = [row for row in support.rows if not row.stale]
    cards = [row for row in fresh if row.kind == "gpu"]
    running = [row for row in cards if row.can_run]
    checks = support.hardware_checks
    reported = [row for row in running if row.source != "measured"]
    sections = [
        _section("Cards that gate has tested", [row for row in running if row.source == "measured"]),
        _section("Cards that others have reported", reported, _REPORTED),
        _section("Compile-only architectures", [row for row in fresh if row.kind == "compiled"], _COMPILED),
        _section("Unsupported cards", [row for row in cards if not row.can_run], *_unsupported_notes(cards)),
        _section("Stale results", [row for row in support.rows if row.stale], _STALE),
        _wanted(support),
        _section("Software devices and CPUs", [r for r in fresh if r.kind in ("software", "cpu")], _NO_GPU),
        _checks("Hardware checks", [row for row in checks if row.kind == "gpu"]),
        _checks("Compile-only checks", [row for row in checks if row.kind == "compiled"], _COMPILED),
        _checks(
            "Checks of software devices and CPUs",
            [r for r in checks if r.kind not in ("gpu", "compiled")],
            _NO_GPU,
        ),
    ]
    filled = [section for section in sections if section.tables[0].rows]
    if support.broken_build:
        note = f"The build fails at {support.broken_build}. The results below are for older commits."
        filled.insert(0, Section("The newest code does not build", [note]))
    return filled


def _section(title: str, rows: Sequence[SupportRow], *notes: str, mark_stale: bool = False) -> Section:
    compiled = all(row.kind == "compiled" for row in rows)
    columns = ["Card", "Architecture", "Backend", "Compilers" if compiled else "Drivers", "Status", "Reason"]
    body = [
        [
            *(_name(row), row.architecture, row.backend, ", ".join(row.drivers)),
            text.status_word(row.kind, row.status) + (" (stale)" if mark_stale and row.stale else ""),
            *(row.reason, row.commit, row.date, row.source),
        ]
        for row in sorted(rows, key=lambda row: (row.kind != "gpu", row.kind, text.natural(row.card)))
    ]
    table = Table("", [*columns, "Commit", "Date", "Source"], body)
    return Section(title, list(notes), [table.trimmed() if compiled else table])


def _checks(title: str, rows: Sequence[SupportRow], *notes: str) -> Section:
    return _section(title, rows, text.BUNDLED_NOTE, *notes, mark_stale=True)


def _name(row: SupportRow) -> str:
    if row.kind == "compiled":
        return ""
    return f"{row.card} (software device)" if row.kind == "software" else row.card


def _unsupported_notes(rows: Sequence[SupportRow]) -> list[str]:
    notes = []
    for card in sorted({row.card for row in rows} - {row.card for row in rows if row.can_run}):
        backends = sorted({row.backend for row in rows if row.card == card})
        if len(backends) > 1:
            notes.append(f"{card} runs on neither {' nor '.join(backends)}.")
    return notes


def _wanted(support: Support) -> Section:
    rows = [[wanted.card, wanted.reason, wanted.command] for wanted in support.wanted]
    return Section("Wanted cards", [_WANTED], [Table("", ["Card", "Why", "Command"], rows)])


class _Markdown(str):
    """Text that is already escaped."""


def _escaped(value: object) -> str:
    """A template may print a value inside a table, so pipes are escaped too."""
    return value if isinstance(value, _Markdown) else markdown_literal(str(value)).replace("|", "\\|")


def markdown(support: Support, template: str | None = None, name: str = "the template") -> str:
    """In a user's template, every value is escaped as it is printed."""
    standard = render(document(support), "markdown")
    if support.site_url:
        link = f"[The dashboard]({support.site_url}) has each card's failures, drivers and benchmarks."
        standard = f"{link}\n\n{standard}"
    if template is None:
        return standard
    import jinja2
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escaped,
    )
    environment.filters["safe"] = _Markdown
    try:
        return environment.from_string(template).render(support.model_dump(), standard=_Markdown(standard))
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"{name}:{error.lineno}: {error.message}") from None
    except Exception as error:  # a template can raise anything, as 1 / 0 does
        raise UsageError(f"{name}: {error}") from None


def spliced(existing: str, generated: str, name: str) -> str:
    """The file's new text. What is outside the markers is kept as it is, with its line endings."""
    if _MARKER.search(generated):
        raise UsageError("the template must not hold gate's markers: it fills the space between them")
    newline = "\r\n" if "\r\n" in existing else "\n"
    inner = f"\n\n{generated.strip()}\n\n".replace("\n", newline)
    markers = list(_MARKER.finditer(existing))
    if not markers:
        before = existing if existing.lstrip("\ufeff").strip() else TITLE
        return f"{before.removesuffix(newline)}{newline}{newline}{BEGIN}{inner}{END}{newline}"
    if [marker[2].lower() for marker in markers] != ["begin", "end"]:
        raise UsageError(f"{name} needs one <!-- gate:begin --> line and then one {END} line, or neither")
    return existing[: markers[0].end(1)] + inner + existing[markers[1].start(1) :]
