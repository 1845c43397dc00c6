"""Telling a test command that hangs from a machine that stalled while it ran."""

from collections.abc import Callable
from dataclasses import replace

from gate.engine.records import FAILING, Result
from gate.runners.jobs import Observer, Part


def retrying_a_timeout(run: Callable[[], Part], observer: Observer) -> Part:
    """A timeout that does not repeat is an error: it may be the machine's, or a rare deadlock."""
    first = run()
    if not _timed_out(first):
        return first
    observer.note("it timed out; running it again, to tell a hang from a stall of the machine")
    second = run()
    if _timed_out(second):
        return first
    results = {(one.test, one.device): one for one in second.results}
    for one in first.results:
        key = (one.test, one.device)
        if one.outcome == "timeout":
            if key not in results or results[key].outcome not in FAILING:
                results[key] = _as_a_stall(one)
        elif one.outcome in FAILING:  # a later pass erases no failure
            results[key] = one
    devices = {device.id: device for device in (*first.devices, *second.devices)}
    return replace(second, devices=list(devices.values()), results=list(results.values()))


def _timed_out(part: Part) -> bool:
    return any(result.outcome == "timeout" for result in part.results)


def _as_a_stall(timeout: Result) -> Result:
    reason = f"It timed out once, and not on a retry. {timeout.reason}"
    return timeout.model_copy(update={"outcome": "error", "cases": 0, "reason": reason})
