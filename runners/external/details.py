"""What a test report leaves out, and the console or the test's source shows."""

import ast
import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gate.engine.records import Outcome
from gate.runners.parsers.logs import Log, Row

_CTEST_FAILURE = re.compile(r"^\t *\d+ - (.{1,500}) \(([A-Za-z_ ]{1,40})\)(?: +\S.*)?$", re.M)
_CTEST_CRASHES = ("SEGFAULT", "ILLEGAL", "NUMERICAL", "INTERRUPT", "OTHER_FAULT", "Bus error", "SIG")
_PANIC = re.compile(r"panicked at ([^\s:]{1,500}\.rs):(\d{1,9}):")
_FAILED_SUBTEST = re.compile(r"^SUBFAILED(.{1,300}?) \S+::(\S+)", re.M)
_SKIPPED_FILE = re.compile(r"collection skipped\n\('([^']+\.py)'")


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
                    statement = (
                        source.read_text("utf-8-sig", "replace").split("\n")[int(place[2]) - 1].strip()
                    )
                    return replace(row, reason=f"{row.reason}\n>   {statement[:200]}")
        return row

    return replace(log, rows=list(map(quoted, log.rows)))


def with_failed_subtests(log: Log, console: str) -> Log:
    """pytest's report does not say which subtests failed. Its console does."""
    failed = _FAILED_SUBTEST.findall(console)

    def named(row: Row) -> Row:
        labels = " ".join(label for label, test in failed if row.name.endswith(f"::{test}"))
        if row.outcome != "fail" or not labels:
            return row
        reason = re.sub(r"(?m)^E {3}.*", lambda line: f"{line[0]} in subtest {labels}", row.reason, count=1)
        return replace(row, reason=reason)

    return replace(log, rows=list(map(named, log.rows)))


def with_skipped_files_counted(log: Log, root: Path) -> Log:
    """pytest reports a file that skips itself on import as one skipped test, however many it has."""

    def counted(row: Row) -> Row:
        if row.outcome == "skipped" and (file := _SKIPPED_FILE.match(row.reason)):
            with suppress(OSError, SyntaxError, ValueError):
                return replace(row, count=max(1, _count_tests(ast.parse((root / file[1]).read_bytes()))))
        return row

    return replace(log, rows=list(map(counted, log.rows)))


def _count_tests(node: ast.AST) -> int:
    repeats = math.prod(map(_count_parameters, getattr(node, "decorator_list", ())))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return repeats if node.name.startswith("test") else 0
    return repeats * sum(map(_count_tests, getattr(node, "body", ())))


def _count_parameters(decorator: ast.expr) -> int:
    match decorator:
        case ast.Call(func=ast.Attribute(attr="parametrize"), args=[_, values, *_]):
            if isinstance(values, ast.List | ast.Tuple):
                return len(values.elts)
            bounds = re.fullmatch(r"range\((\d{1,9}(?:, [1-9]\d{0,8}){0,2})\)", ast.unparse(values))
            return len(range(*map(int, bounds[1].split(",")))) if bounds else 2
    return 1
