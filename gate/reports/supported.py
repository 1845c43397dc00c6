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


def document(support: Support) -> list[Section]:
    fresh = [row for row in support.rows if not row.stale]
    cards = [row for row in fresh if row.kind == "gpu"]
    running = [row for row in cards if row.can_run]
    sections = [
        _section("Cards that gate has tested", [row for row in running if row.source == "measured"]),
        _section(
            "Cards that others have reported",
            [row for row in running if row.source != "measured"],
            "gate did not run these tests.",
        ),
        _section(
            "Compile-only architectures",
            [row for row in fresh if row.kind == "compiled"],
            "The code was compiled for these, which tests nothing.",
        ),
        _section("Unsupported cards", [row for row in cards if not row.can_run], *_nowhere(cards)),
        _section(
            "Stale results",
            [row for row in support.rows if row.stale],
            "These are of old code, and may no longer hold.",
        ),
        _wanted(support),
        _section(
            "Software devices and processors",
            [row for row in fresh if row.kind in ("software", "cpu")],
            "These results say nothing about any card.",
        ),
        _section(
            "Hardware checks",
            [row for row in support.hardware_checks if row.kind == "gpu"],
            text.BUNDLED_NOTE,
            mark_stale=True,
        ),
        _section(
            "Checks of software devices and processors",
            [row for row in support.hardware_checks if row.kind != "gpu"],
            "These are gate's own kernels. They say nothing about the project, or about any card.",
            mark_stale=True,
        ),
    ]
    filled = [section for section in sections if section.tables[0].rows]
    if support.broken_build:
        note = f"The build fails at {support.broken_build}. The results below are of older code."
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


def _name(row: SupportRow) -> str:
    if row.kind == "compiled":
        return ""
    return f"{row.card} (software device)" if row.kind == "software" else row.card


def _nowhere(rows: Sequence[SupportRow]) -> list[str]:
    notes = []
    for card in sorted({row.card for row in rows} - {row.card for row in rows if row.can_run}):
        backends = sorted({row.backend for row in rows if row.card == card})
        if len(backends) > 1:
            notes.append(f"{card} runs on neither {' nor '.join(backends)}.")
    return notes


def _wanted(support: Support) -> Section:
    note = "If you have one, run its command in a clean checkout of the main branch, and send us the file."
    rows = [[one.card, one.reason, one.command] for one in support.wanted]
    return Section("Wanted cards", [note], [Table("", ["Card", "Why", "Command"], rows)])


class _Markdown(str):
    """Text that is already escaped."""


def markdown(support: Support, template: str | None = None, name: str = "the template") -> str:
    """In a user's template, every value is escaped as it is printed."""
    standard = render(document(support), "markdown")
    if template is None:
        return standard
    import jinja2
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, _Markdown) else markdown_literal(str(value)),
    )
    environment.filters["safe"] = _Markdown
    try:
        return environment.from_string(template).render(support.model_dump(), standard=_Markdown(standard))
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"{name}:{error.lineno}: {error.message}") from None
    except Exception as error:  # a template can raise anything, as 1 / 0 does
        raise UsageError(f"{name}: {error}") from None


def spliced(existing: str, generated: str, name: str) -> str:
    """The file's new text. What stands outside the markers is kept as it is, with its line endings."""
    if _MARKER.search(generated):
        raise UsageError("the template must not hold gate's markers: it fills the space between them")
    newline = "\r\n" if "\r\n" in existing else "\n"
    inner = f"\n\n{generated.strip()}\n\n".replace("\n", newline)
    markers = list(_MARKER.finditer(existing))
    if not markers:
        before = existing if existing.lstrip("\ufeff").strip() else TITLE
        return f"{before}{newline * (2 - before.endswith(newline))}{BEGIN}{inner}{END}{newline}"
    if [marker[2].lower() for marker in markers] != ["begin", "end"]:
        raise UsageError(f"{name} needs one <!-- gate:begin --> line and then one {END} line, or neither")
    return existing[: markers[0].end(1)] + inner + existing[markers[1].start(1) :]
