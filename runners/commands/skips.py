"""Tests that skip themselves. A Rust test can only print why and return, which cargo counts as ok."""

import re
from collections.abc import Collection
from dataclasses import replace

from gate.engine.devices import api_of
from gate.runners.commands.formats.logs import Row
from gate.runners.commands.settings import MAX_SKIPPED, TestCommand
from gate.runners.hardware import runs_on_cpu

# "skipping: no adapter", "[WARN gpu] SKIP f16", "no shaderFloat16, skipping this test"; not "3 skipped"
_USUAL = r"(?i)(?:^|[,;:.(\[\]-])\s{0,4}skip(?:ped|ping)?(?![\w-]|\s{0,4}[:=]\s{0,4}\d|\s(?:\d|conn))"
_GPU_APIS = {"cuda", "vulkan", "rocm", "metal", "sycl", "opencl", "webgpu", "mps", "xpu"}
_FOR_THE_CPU = re.compile(
    r"(?:^|[:./\[-])(?:test_?)?cpu(?![a-z])", re.I
)  # test_add[cpu], but not matches_cpu


def as_run_on(backend: str, row: Row, test: TestCommand) -> Row:
    return row if _interleaved(test) else as_admitted(backend, row, test.owed, test.skip_pattern(backend))


def as_admitted(backend: str, row: Row, backends: list[str], pattern: str | None = None) -> Row:
    """The row, as `skipped` if it passed and its own output says that it skipped this one of `backends`."""
    if row.outcome == "pass" and (line := _admission(backend, row.printed, backends, pattern)):
        return replace(row, outcome="skipped", reason=f"it is reported as passing, but printed: {line}")
    return row


def _interleaved(test: TestCommand) -> bool:
    """Uncaptured tests in several threads print into each other's rows, differently each time."""
    uncaptured = test.format == "cargo" and re.search("--no-?capture", test.command)
    return bool(uncaptured) and not re.search(r"(?i)test[-_]threads[= ]1\b", test.command)


def _admission(backend: str, printed: str, backends: list[str], pattern: str | None) -> str | None:
    lines = printed.splitlines()
    if pattern is None and not runs_on_cpu(backend):
        others = {api_of(other) for other in backends if not runs_on_cpu(other)} - {api_of(backend)}
        pattern = _USUAL
        lines = [line for line in lines if _names(line, {api_of(backend)}) or not _names(line, others)]
    return next((line for line in lines if re.search(pattern, line)), None) if pattern else None


def _names(line: str, apis: set[str]) -> bool:
    return any(api in line.lower() for api in apis)


def mostly_skipped(
    backend: str, rows: list[Row], declared: Collection[str], limit: float = MAX_SKIPPED
) -> str:
    """Says how many of a backend's tests skipped, if that is too many. `declared` are the project's backends.

    Tests of another backend are left out, and so is what the backend does not support.
    """
    own, others = api_of(backend), set(map(api_of, declared))
    if not runs_on_cpu(backend):
        others |= {"cpu", *_GPU_APIS}
    ran, skipped = 0, []
    for row in rows:
        did_skip = row.outcome == "skipped" and not row.expected_to_fail
        named = _words(row.name)
        if _FOR_THE_CPU.search(row.name):
            named.add("cpu")
        if did_skip and not named & {own, *others}:
            named = _words(_first_line(row.reason))
        if row.outcome == "unsupported" or (named & others and own not in named):
            continue
        if did_skip:
            skipped.append(row)
        else:
            ran += row.count
    count = sum(row.count for row in skipped)
    if count <= limit * (ran + count):
        return ""
    example = f"{skipped[0].name[:200]} ({_first_line(skipped[0].reason)})"
    return f"{count:,} of {ran + count:,} tests skipped on {backend}, such as {example}"


def _first_line(reason: str) -> str:
    return reason.partition("\n")[0][:200]


def _words(text: str) -> set[str]:
    return set(map(api_of, re.findall(r"[A-Za-z]+", text))) - {"cpu"}


def only_skippers_saw(backend: str, rows: list[Row], test: TestCommand) -> bool:
    """Whether each test that names the device then skipped itself, so that what passed never used it.

    One such test proves nothing: a suite that opens its device once names it in whichever test comes first.
    """
    pattern = test.pattern(backend)
    witnesses = [row for row in rows if pattern and re.search(pattern, row.printed, re.M)]
    return len(witnesses) > 1 and all(row.outcome == "skipped" for row in witnesses)
