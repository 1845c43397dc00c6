"""From the rows of a log to results, for `[[test]]` commands and `gate import` alike.

The steps: split the rows by device, mark the tests that skipped themselves, make the names unique, and
convert each row. The callers differ in which paths they remove from a text, so they pass that function in.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gate.engine.hardware.devices import api_of
from gate.engine.records import JUDGED, Result
from gate.runners.parsers.logs import MAX_SKIPPED, Row
from gate.runners.system.environment import MAX_MESSAGE_CHARS
from gate.runners.system.hardware import runs_on_cpu

MAX_NAME_CHARS = 500
MAX_SCRUBBED_CHARS = 20_000  # at each end of a reason

# "skipping: no adapter", "[WARN gpu] SKIP f16", "no shaderFloat16, skipping this test"; not "3 skipped"
_SKIP_MESSAGE = r"(?i)(?:^|[,;:.(\[\]-])\s{0,4}skip(?:ped|ping)?(?![\w-]|\s{0,4}[:=]\s{0,4}\d|\s(?:\d|conn))"
_GPU_APIS = {"cuda", "vulkan", "rocm", "metal", "sycl", "opencl", "webgpu", "mps", "xpu"}
_CPU_TEST = re.compile(r"(?:^|[:./\[-])(?:test_?)?cpu(?![a-z])", re.I)  # test_add[cpu], not matches_cpu


def split_by_device(rows: Iterable[Row]) -> tuple[dict[str, list[Row]], list[Row]]:
    """The rows under each device label, such as "Vulkan0", and the rows that name no device."""
    by_label = defaultdict(list)
    for row in rows:
        by_label[row.device].append(row)
    unlabelled = by_label.pop("", [])
    return dict(by_label), unlabelled


def parse_label(label: str) -> tuple[str, int]:
    """The API and the index in a device label: ("vulkan", 1) for "Vulkan1"."""
    label = re.sub(r"[^\w-]", "", label[:40])
    family = label.rstrip("0123456789")
    return api_of(family), int(label.removeprefix(family)[-4:] or 0)


def owners(row: Row, apis: list[str]) -> Sequence[int]:
    """The indices of the APIs that a row without a device counts for.

    That is all of them, unless the test is named for one, like vulkan::add or test_cuda_add.
    """
    name = row.name.lower()
    mentioned = [api for api in apis if api in name]
    if len(mentioned) != 1 or mentioned[0] in ("cpu", "blas"):
        return range(len(apis))
    starts_a_part = re.search(rf"(?:^|[:./\[-])(?:test_?)?{re.escape(mentioned[0])}(?![a-z])", name)
    return [apis.index(mentioned[0])] if starts_a_part else range(len(apis))


def mark_self_skip(row: Row, backend: str, backends: list[str], pattern: str | None = None) -> Row:
    """The row, as `skipped` if it passed but printed that it skipped this one of `backends`.

    A Rust test can only skip by printing why and returning, which cargo counts as ok.
    Without a `pattern`, the usual words are looked for, and only on a GPU.
    """
    lines = row.printed.splitlines()
    if row.outcome != "pass" or not lines:
        return row
    if pattern is None and not runs_on_cpu(backend):
        api, pattern = api_of(backend), _SKIP_MESSAGE
        others = {api_of(other) for other in backends if not runs_on_cpu(other)} - {api}
        lines = [line for line in lines if _mentions(line, {api}) or not _mentions(line, others)]
    for line in lines:
        if pattern and re.search(pattern, line):
            return replace(row, outcome="skipped", reason=f"it is reported as passing, but printed: {line}")
    return row


def _mentions(line: str, apis: set[str]) -> bool:
    return any(api in line.lower() for api in apis)


def mostly_skipped(
    rows: list[Row], backend: str, declared: Collection[str], limit: float = MAX_SKIPPED
) -> str:
    """Says how many of a backend's tests skipped, if that is too many. `declared` are the project's backends.

    Tests of another backend are left out, and so is what the backend does not support.
    """
    api, others = api_of(backend), set(map(api_of, declared))
    if not runs_on_cpu(backend):
        others |= {"cpu", *_GPU_APIS}
    ran, skipped = 0, []
    for row in rows:
        did_skip = row.outcome == "skipped" and not row.expected_to_fail
        named = _words(row.name)
        if _CPU_TEST.search(row.name):
            named.add("cpu")
        if did_skip and not named & {api, *others}:
            named = _words(_first_line(row.reason))
        if row.outcome == "unsupported" or (named & others and api not in named):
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


def with_unique_names(rows: Iterable[Row], clean_name: Callable[[str], str]) -> Iterator[Row]:
    """Programs repeat names, and a later pass must not hide a failure. So a repeat gets a suffix."""
    seen: Counter[str] = Counter()
    for row in rows:
        name = clean_name(row.name)
        seen[name] += 1
        yield replace(row, name=name if seen[name] == 1 else f"{name}[repeat:{seen[name]}]")


def to_result(row: Row, scrub: Callable[[str], str], **fields: Any) -> Result:
    """`scrub` removes paths and passwords from the reason. `fields` are the Result's other fields."""
    reason = row.reason
    if len(reason) > 2 * MAX_SCRUBBED_CHARS:
        reason = f"{reason[:MAX_SCRUBBED_CHARS]}\n{reason[-MAX_SCRUBBED_CHARS:]}"
    return Result(
        outcome=row.outcome,
        cases=row.count if row.outcome in JUDGED else 0,
        reason=shorten(scrub(reason)) or (None if row.outcome == "pass" else "no reason was given"),
        **fields,
    )


def shorten(text: str, max_chars: int = MAX_MESSAGE_CHARS) -> str:
    """Both ends of a long text are kept, since a traceback has its cause last."""
    text = text.strip()
    return text if len(text) <= max_chars else f"{text[: max_chars // 3]} [cut] {text[-max_chars // 2 :]}"
