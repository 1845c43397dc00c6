"""test-backend-ops' CSV after a spreadsheet has saved it, put back as the program prints it."""

import re

from gate.runners.commands.formats.backend_ops import CSV_COLUMNS
from gate.runners.importing.sheets import cells_of, column_names

_AS_PRINTED = '"backend_name","op_name",'
_FIRST_CELL_ESCAPED = '""",'


def as_printed(text: str) -> str:
    header = re.search(r"^(?!.*INSERT INTO).{0,300}\bop.name\W*?([,;\t]).*", text, re.M | re.I)
    if not header or (header[0].lstrip().startswith(_AS_PRINTED) and _FIRST_CELL_ESCAPED not in text):
        return text
    columns = column_names(cells_of(header[0], header[1]))
    if not set(CSV_COLUMNS) <= set(columns):
        return text
    rows = (_row(line, columns, header[1]) for line in text[header.end() :].split("\n"))
    return text[: header.start()] + _quoted(CSV_COLUMNS) + "\n".join(rows)


def _row(line: str, columns: list[str], delimiter: str) -> str:
    cells = [cell.strip() for cell in cells_of(line, delimiter)]
    if len(cells) < len(columns):  # a log line, or half a row, which the reader must know of
        return f'"{line}' if len(cells) > 1 and re.search(r"[A-Z]\W+\w+=", line) else line
    if not any(cells):
        return ""
    first, *rest = (cells[columns.index(name)] for name in CSV_COLUMNS)
    # A failing row has its error text in front of its first cell, whose quotes then stay in it.
    return f"{first if first.endswith(chr(34)) else _quoted([first])},{_quoted(rest)}"


def _quoted(cells: list[str]) -> str:
    return ",".join('"' + cell.replace('"', '""') + '"' for cell in cells)
