"""How a test failed, where its report does not say enough to tell that from another failure."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gate.engine.records import Outcome
from gate.runners.commands.formats.logs import Log, Row
from gate.runners.text import read_source

_CTEST_FAILURE = re.compile(r"^\t *\d+ - (.{1,500}) \(([A-Za-z_ ]{1,40})\)(?: +\S.*)?$", re.M)
_CTEST_CRASHES = ("SEGFAULT", "ILLEGAL", "NUMERICAL", "INTERRUPT", "OTHER_FAULT", "Bus error", "SIG")
_PANIC = re.compile(r"panicked at ([^\s:]{1,500}\.rs):(\d{1,9}):")


def with_ctest_endings(log: Log, console: str) -> Log:
    """CTest's report calls a crash and a timeout a failure like any other. Its console tells them apart."""
    endings = dict(_CTEST_FAILURE.findall(console))

    def ended(row: Row) -> Row:
        ending = endings.get(row.name, "")
        if row.outcome != "fail" or not (outcome := _outcome(ending)):
            return row
        return replace(row, outcome=outcome, reason=f"{ending}\n{row.reason.removeprefix(ending).lstrip()}")

    return replace(log, rows=list(map(ended, log.rows)))


def _outcome(ending: str) -> Outcome | None:
    if ending == "Timeout":
        return "timeout"
    return "crash" if ending.startswith(_CTEST_CRASHES) or ending.endswith(" aborted") else None


def with_panicking_statements(log: Log, root: Path) -> Log:
    """Every `unwrap()` panics in the same words, and line numbers move. So the line itself is quoted."""

    def quoted(row: Row) -> Row:
        if row.outcome == "fail" and (place := _PANIC.search(row.reason)):
            with suppress(OSError, IndexError):
                if (source := (root / place[1]).resolve()).is_relative_to(root) and source.is_file():
                    statement = read_source(source).split("\n")[int(place[2]) - 1].strip()
                    return replace(row, reason=f"{row.reason}\n>   {statement[:200]}")
        return row

    return replace(log, rows=list(map(quoted, log.rows)))
