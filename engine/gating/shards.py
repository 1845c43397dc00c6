"""Merging the shards of one suite into one run."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from gate.engine.errors import UsageError
from gate.engine.hardware.devices import UNIDENTIFIED
from gate.engine.records import BUILD, OpCoverage, Record, Run, Stack, TestedDevice
from gate.engine.records.benchmark import is_bundled_control
from gate.engine.records.comparison import Comparison
from gate.engine.text import listed

Item = TypeVar("Item", bound=Record)

_ASKED = (
    "commit",
    "dirty",
    "changes",
    "folder",
    "gate_version",
    "suite",
    "profile",
    "seed",
    "selection",
    "partial",
    "scoped",
    "sanitizer",
    "source",
    "bundled",
)
_COMPARED = ("base_commit", "policy_digest", "calibration", "affects_nothing")
_LABELS = {
    **dict.fromkeys(("partial", "scoped", "affects_nothing", "bundled"), "choice of tests"),
    **dict.fromkeys(("dirty", "changes"), "uncommitted changes"),
    "policy_digest": "base branch's gate.toml",
    "selection": "-k",
}
_RUN_LISTS = ("declared", "untested", "compilations")
_COMPARISON_LISTS = ("changes", "sweeps", "ratios", "resources", "conditions", "notes", "gaps")


def merging(runs: Sequence[Run]) -> dict[str, Run]:
    """For each run's id: the whole that it is a shard of, if all of that is here, or else the run itself."""
    whole = {run.id: run for run in runs}
    alike: dict[Hashable, list[Run]] = {}
    for run in whole.values():
        if run.shard:
            alike.setdefault((*_settings(run).values(), _cards(run)), []).append(run)
    for shards in alike.values():
        # A shard that was run again stands for its number. Its earlier runs remain, and so do their failures.
        latest = {run.shard: run for run in sorted(shards, key=lambda run: run.started_at)}
        with suppress(UsageError):
            whole |= dict.fromkeys((run.id for run in latest.values()), merged(list(latest.values())))
    return whole


def merged(shards: Sequence[Run]) -> Run:
    """Raises UsageError unless these are all the shards of one job, from cards of one kind."""
    shards = sorted(shards, key=lambda run: run.shard or (0, 0))
    _check(shards)
    first, bases = shards[0], [run.base for run in shards if run.base]
    base = merged(bases) if bases else None
    fields: dict[str, Any] = {name: _distinct(getattr(run, name) for run in shards) for name in _RUN_LISTS}
    results = [result for run in shards for result in run.results]
    builds = sorted((r for r in results if r.test == BUILD), key=lambda result: result.outcome == "error")
    # Each shard times its own copy of gate's control.
    benchmarks = {
        (b.name, b.device, is_bundled_control(b.name) or run.id): b for run in shards for b in run.benchmarks
    }
    fields |= {
        "id": "merged-" + hashlib.sha256(" ".join(run.id for run in shards).encode()).hexdigest()[:32],
        "shard": None,
        "shard_options": [],
        "started_at": min(run.started_at for run in shards),
        "duration_s": max(run.duration_s for run in shards),
        "complete": all(run.complete and not _lacks_results(run) for run in shards),
        "devices": list(_devices(shards).values()),
        "op_coverage": _op_coverage(shards),
        "results": [*builds[:1], *(result for result in results if result.test != BUILD)],
        "benchmarks": list(benchmarks.values()),
        "comparison": _comparison([run.comparison for run in shards if run.comparison], base),
        "base": base,
    }
    return first.model_copy(update=fields).counted()


def _check(shards: Sequence[Run]) -> None:
    first = shards[0]
    if not first.shard:
        raise UsageError("one of these runs was made without --shard")
    if len({run.comparison is None for run in shards}) > 1:
        raise UsageError("some of the shards are from `gate run`, and some from `gate compare`")
    for run in shards:
        if differing := [name for name, value in _settings(run).items() if value != _settings(first)[name]]:
            labels = dict.fromkeys(_LABELS.get(name, name.replace("_", " ")) for name in differing)
            raise UsageError(f"the shards differ in their {listed(list(labels))}")
    count, numbers = first.shard[1], [run.shard[0] for run in shards if run.shard]
    if missing := [f"{number}/{count}" for number in range(1, count + 1) if number not in numbers]:
        raise UsageError(f"these shards are missing: {listed(missing)}")
    if len(numbers) > count:
        raise UsageError("a shard is given twice")
    if len(kinds := {cards for run in shards if (cards := _cards(run))}) > 1:
        names = sorted(
            " and ".join(f"{card} with {driver}" for card, driver in sorted(kind)) for kind in kinds
        )
        raise UsageError(f"the shards ran on unlike cards, so none had every test: {'; '.join(names)}")
    _devices(shards)


def _settings(run: Run) -> dict[str, Hashable]:
    compared = {name: run.comparison and getattr(run.comparison, name) for name in _COMPARED}
    return {
        "count": run.shard and run.shard[1],
        "options": tuple(run.shard_options),
        **{name: getattr(run, name) for name in _ASKED},
        **compared,
    }


def _cards(run: Run) -> frozenset[tuple[str, str]]:
    stacks = (device.stack for device in run.devices if device.stack.backend != BUILD)
    return frozenset((s.card, s.driver) for s in stacks if s.kind != "cpu" and s.card != UNIDENTIFIED)


def _devices(shards: Sequence[Run]) -> dict[str, TestedDevice]:
    devices: dict[str, TestedDevice] = {}
    for device in (device for run in shards for device in run.devices):
        if _comparable(devices.setdefault(device.id, device).stack) != _comparable(device.stack):
            raise UsageError(f"the shards ran on unlike stacks for {device.id}")
    return devices


def _comparable(stack: Stack) -> Stack:
    return stack.model_copy(update={"os_kernel": "", "power_profile": ""})


def _lacks_results(run: Run) -> bool:
    return any(gap.kind == "missing_results" for gap in run.gaps)


def _distinct(lists: Iterable[Sequence[Item]]) -> list[Item]:
    return list({item.digest: item for items in lists for item in items}.values())


def _op_coverage(shards: Sequence[Run]) -> list[OpCoverage]:
    by_device: dict[str, OpCoverage] = {}
    for ops in (ops for run in shards for ops in run.op_coverage):
        others = [op for op in by_device.get(ops.device, ops).others if op in ops.others]
        judged = ops.judged + len(ops.others) - len(others)
        by_device[ops.device] = OpCoverage(device=ops.device, judged=judged, others=others)
    return list(by_device.values())


def _comparison(parts: Sequence[Comparison], base: Run | None) -> Comparison | None:
    if not parts:
        return None
    fields = {name: _distinct(getattr(part, name) for part in parts) for name in _COMPARISON_LISTS}
    accepted = list(dict.fromkeys(expression for part in parts for expression in part.accepted))
    return parts[0].model_copy(update={**fields, "accepted": accepted, "base_run": base.id if base else ""})
