"""What test and benchmark programs print, alone or pasted among other text."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from gate.engine.errors import UsageError
from gate.runners.commands.formats import backend_ops, cargo, junit
from gate.runners.commands.formats.logs import Log, Row, distinct
from gate.runners.commands.skips import as_admitted
from gate.runners.hardware import api_of
from gate.runners.importing import claims, spellings
from gate.runners.importing.claims import Claim, Claims, Given
from gate.runners.importing.resaved import as_printed
from gate.runners.importing.stacks import Shown, known, settle
from gate.runners.timing import formats as timings
from gate.runners.timing.formats import Reading, llama_bench
from gate.runners.timing.formats.figures import figure, merged

_SELF_SKIPPING = (
    'A test that skips itself often prints "ok", so this rests on your word that the card was used.'
)
_OPS_START = re.compile(
    r"^(?=.{0,40}?(?:[Ff]ound \d+ \w+ devices|No devices found|Testing \d+ (?:devices|backends)))", re.M
)
_OPS_ROW = re.compile(
    r'=[^\s=]{0,100}\):|[A-Z]\(\):|","(?:test|perf|support|grad)","|INSERT INTO test_backend_ops'
)
_BENCH_ROW = re.compile(r"t/s|avg_ts")


def read_cargo(text: str, given: Given) -> Claims:
    return _from_suite("cargo", cargo.read(text), given)


def read_junit(text: str, given: Given) -> Claims:
    return _from_suite("JUnit", junit.read(text), given)


def _from_suite(name: str, log: Log, given: Given) -> Claims:
    """These formats name no backend, and one suite may cover several: `--backend cuda,vulkan`."""
    backends = list(dict.fromkeys(filter(None, map(str.strip, (given.backend or "").split(","))))) or [""]
    apis = list(map(api_of, backends))
    owners = [row.named_for(apis) for row in log.rows]
    parts = []
    for index, backend in enumerate(backends):
        rows = [row for row, owner in zip(log.rows, owners, strict=True) if owner in (None, index)]
        if log.rows and not rows:
            raise UsageError(f"every test is named for a backend other than {backend}")
        rows = [as_admitted(backend, row, backends) for row in rows]
        parts.append(_from_logs(name, [replace(log, rows=rows)], replace(given, backend=backend)))
    found = [claim for part in parts for claim in part.claims]
    on_a_gpu = any(claim.stack.kind != "cpu" for claim in found)
    return Claims(name, found, parts[0].notes + [_SELF_SKIPPING] * on_a_gpu)


def read_backend_ops(text: str, given: Given) -> Claims:
    logs = _logs_of_backend_ops(as_printed(text))
    rows = [row for log in logs for row in log.rows]
    if not rows and all(log.complete for log in logs):
        cause = "found no device" if "No devices found" in text else "skipped every backend"
        raise UsageError(f"test-backend-ops {cause} and ran no test, though it prints OK")
    if rows and all(row.time_us is None and "in perf mode" in row.reason for row in rows):
        raise UsageError(
            "in perf mode test-backend-ops checks nothing, and its CSV form has no timings; "
            "use its console or SQL form"
        )
    return _from_logs("test-backend-ops", logs, given)


def _logs_of_backend_ops(text: str) -> list[Log]:
    """A comment may hold runs from several machines, each with a Vulkan0 of its own."""
    runs: list[str] = []
    waiting: list[str] = []
    for part in _OPS_START.split(text):
        waiting.append(part)
        if _OPS_ROW.search(part):
            runs.append(_without_other_machines(waiting))
            waiting.clear()
    logs, rest = list(map(backend_ops.read, runs)), "".join(waiting)
    # What follows the last row may be its standard error, or the start of a run that was cut off.
    if not logs or (rest and (not logs[-1].devices or "Testing " in rest)):
        logs[-1:] = [backend_ops.read("".join(runs[-1:]) + rest)]
    return logs


def _without_other_machines(parts: list[str]) -> str:
    """Device lines that llama-bench's results follow are its own, if the run after them has others."""
    after = max((index + 1 for index, part in enumerate(parts[:-1]) if _BENCH_ROW.search(part)), default=0)
    own = "".join(parts[after:])
    return own if after and backend_ops.read(own).devices else "".join(parts)


def _from_logs(name: str, logs: list[Log], given: Given) -> Claims:
    shares = [(log, label, rows) for log in logs for label, rows in _by_device(log).items()]
    gaps = [claims.clean(log.gap, 300) for log in logs if log.gap]
    if not shares:
        raise UsageError(f"it holds no finished test{': ' + gaps[0] if gaps else ''}")
    stacks = settle([_shown(log, label) for log, label, _ in shares], given)
    found = [
        Claim(
            stack=stack,
            commit=_commit(log.commit, given),
            time=_time(log.time),
            complete=log.complete and not log.stopped_early,
            results=[
                claims.result(row.name, row.outcome, row.reason, count=row.count) for row in _tests(rows)
            ],
            benchmarks=[claims.benchmark(one) for one in _timings(rows)],
        )
        for (log, _, rows), stack in zip(shares, stacks, strict=True)
    ]
    return Claims(name, found, [f"It is not complete: {gap}." for gap in gaps[:1]])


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
    return distinct((row for row in rows if row.time_us is None), claims.clean_name)


def _timings(rows: list[Row]) -> list[timings.Figure]:
    return merged(figure(row.name, [row.time_us], unit="us") for row in rows if row.time_us is not None)


def read_llama_bench(text: str, given: Given) -> Claims:
    return _from_readings("llama-bench", llama_bench.readings(text), given)


def read_timings(name: str, text: str, given: Given) -> Claims:
    return _from_readings(name, [timings.READERS[name](text)], given)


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
        commit = _commit(reading.commit, given)
        found.append(
            Claim(stack=stack, uuid=reading.uuid, commit=commit, time=_time(reading.time), benchmarks=cells)
        )
    lost = [cell for claim in found for cell in claim.benchmarks if cell.value is None]
    return Claims(name, found, [f"{cell.name} has no value: {cell.reason}." for cell in lost[:5]])


def _commit(printed: str, given: Given) -> str:
    """A program prints llama.cpp's commit, which need not be the project's, so --commit comes first."""
    return "" if given.commit else known(printed)


def _time(printed: str) -> datetime | None:
    with suppress(UsageError):
        return spellings.moment(printed) if printed else None
    return None
