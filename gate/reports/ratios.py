"""The recorded ratios of every card, as one table."""

from collections.abc import Sequence
from datetime import date

from gate.engine.history.ratios import RecordedRatio
from gate.reports import phrases, speeds
from gate.reports.documents import Section, Table

_COLUMNS = ["Ratio", "Card", "Backend", "Value", "Band", "Position", "Code", "Date", "Source", "Note"]
_NOTE = "Both cells of a ratio come from one run. A position is no verdict: gate compare gives those."


def sections(ratios: Sequence[RecordedRatio], today: date) -> list[Section]:
    rows = [
        [
            *(one.name, phrases.card_label(one), one.stack.backend),
            *(speeds.ratio_figure(one.value) or "none", speeds.band(one.min, one.max), one.position or ""),
            *(phrases.code_label(one.code), phrases.with_age(one.run_at, today)),
            one.source + f" ({one.reporter})" * bool(one.reporter),
            "; ".join(filter(None, [one.reason, one.note])),
        ]
        for one in ratios
    ]
    return [Section("Ratios", [_NOTE], [Table("", _COLUMNS, rows).trimmed()])] if rows else []
