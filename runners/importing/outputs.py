"""What test and benchmark programs print, alone or pasted among other text."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from gate.engine.errors import UsageError
from gate.runners.commands.formats import backend_ops, cargo, junit
from gate.runners.commands.formats.logs import Log, Row
from gate.runners.hardware import api_of
from gate.runners.importing import claims, spellings
from gate.runners.importing.claims import Claim, Claims, Given
from gate.runners.importing.stacks import Shown, known, settle
from gate.runners.timing import formats as timings
from gate.runners.timing.formats import Reading, llama_bench
from gate.runners.timing.formats.figures import figure, merged

_SELF_SKIPPING = 'A test that skips itself often prints "ok", and nothing here shows that the card was used.'
_OPS_START = re.compile(
    r"^(?=.{0,40}?(?:[Ff]ound \d+ \w+ devices|No devices found|Testing \d+ (?:devices|backends)))", re.M
)
_OPS_ROW = re.compile(
    r'[A-Z0-9_]\((?:\w+=.{0,1000}?)?\):|","(?:test|perf|support|grad)","|INSERT INTO test_backend_ops'
)


def read_cargo(text: str, given: Given) -> Claims:
    return _from_logs("cargo", [cargo.read(text)], given, [_SELF_SKIPPING])


def read_junit(text: str, given: Given) -> Claims:
    return _from_logs("JUnit", [junit.read(text)], given, [_SELF_SKIPPING])


def read_backend_ops(text: str, given: Given) -> Claims:
    logs = list(map(backend_ops.read, _runs_of_backend_ops(text)))
    rows = [row for log in logs for row in log.rows]
    if not rows and all(log.complete for log in logs):
        cause = "found no device" if "No devices found" in text else "skipped every backend"
        raise UsageError(f"test-backend-ops {cause} and ran no test, though it prints OK")
    if rows and all(row.time_us is None and "in perf mode" in row.reason for row in rows):
        raise UsageError(
            "in perf mode test-backend-ops checks nothing, and its CSV form has no timings; "
            "use its console or SQL form"
        )
    return _from_logs("test-backend-ops", logs, given, [])


def _runs_of_backend_ops(text: str) -> list[str]:
    """A comment may hold runs from several machines, each with a Vulkan0 of its own."""
    runs: list[list[str]] = []
    waiting: list[str] = []
    for part in _OPS_START.split(text):
        waiting.append(part)
        if _OPS_ROW.search(part):
            runs, waiting = [*runs, waiting], []
    return ["".join(parts) for parts in (*runs[:-1], [*(runs[-1] if runs else []), *waiting])]


def _from_logs(name: str, logs: list[Log], given: Given, notes: list[str]) -> Claims:
    shares = [(log, label, rows) for log in logs for label, rows in _by_device(log).items()]
    gaps = [claims.clean(log.gap, 300) for log in logs if log.gap]
    if not shares:
        raise UsageError(f"it holds no finished test{': ' + gaps[0] if gaps else ''}")
    stacks = settle([_shown(log, label) for log, label, _ in shares], given)
    found = [
        Claim(
            stack=stack,
            commit="" if given.commit else known(log.commit),
            time=_time(log.time),
            complete=log.complete and not log.stopped_early,
            results=[
                claims.result(row.name, row.outcome, row.reason, count=row.count) for row in _tests(rows)
            ],
            benchmarks=[claims.benchmark(one) for one in _timings(rows)],
        )
        for (log, _, rows), stack in zip(shares, stacks, strict=True)
    ]
    on_a_gpu = any(stack.kind != "cpu" for stack in stacks)
    return Claims(name, found, [*(f"It is not complete: {gap}." for gap in gaps[:1]), *notes * on_a_gpu])


def _by_device(log: Log) -> dict[str, list[Row]]:
    """A row that names no device counts for every device that ran, so that no failure is lost."""
    shares: dict[str, list[Row]] = {}
    for row in log.rows:
        shares.setdefault(row.device, []).append(row)
    if len(shares) > 1 and (unplaced := shares.pop("", None)):
        shares = {label: rows + unplaced for label, rows in shares.items()}
    if log.rows and log.in_flight and not log.complete and log.rows[-1].name != log.in_flight:
        last = shares.get(log.rows[-1].device) or next(reversed(shares.values()))
        last.append(Row(log.in_flight, "error", "the log ends during this test"))
    return shares


def _shown(log: Log, label: str) -> Shown:
    backend = api_of(re.sub(r"[^\w-]", "", label[:40]).rstrip("0123456789"))
    return Shown(backend, log.devices.get(label, ""), log.architectures.get(label, ""))


def _tests(rows: list[Row]) -> Iterator[Row]:
    """Programs repeat names, and a later pass must not hide an earlier failure."""
    seen: Counter[str] = Counter()
    for row in rows:
        if row.time_us is None:
            seen[name := claims.clean_name(row.name)] += 1
            yield replace(row, name=name if seen[name] == 1 else f"{name}[repeat:{seen[name]}]")


def _timings(rows: list[Row]) -> list[timings.Figure]:
    return merged(figure(row.name, [row.time_us], unit="us") for row in rows if row.time_us is not None)


def read_llama_bench(text: str, given: Given) -> Claims:
    return _from_readings("llama-bench", llama_bench.readings(text), given)


def timing_reader(name: str) -> Callable[[str, Given], Claims]:
    return lambda text, given: _from_readings(name, [timings.READERS[name](text)], given)


def _from_readings(name: str, readings: list[Reading], given: Given) -> Claims:
    first = readings[0]
    places = [Shown(one.backend, one.device, one.architecture) for one in readings]
    stacks = settle(
        places, given, driver=first.driver, compiler=first.compiler, build_flags=first.build_flags
    )
    found = []
    for reading, stack in zip(readings, stacks, strict=True):
        cards = reading.device.count(llama_bench.SEVERAL) + 1
        shared = {"gpus": str(cards)} if cards > 1 else {}
        cells = [claims.benchmark(replace(one, axes=one.axes | shared)) for one in reading.figures]
        commit = "" if given.commit else known(reading.commit)
        found.append(
            Claim(stack=stack, uuid=reading.uuid, commit=commit, time=_time(reading.time), benchmarks=cells)
        )
    lost = [cell for claim in found for cell in claim.benchmarks if cell.value is None]
    return Claims(name, found, [f"{cell.name} has no value: {cell.reason}." for cell in lost[:5]])


def _time(printed: str) -> datetime | None:
    with suppress(UsageError):
        return spellings.moment(printed) if printed else None
    return None
