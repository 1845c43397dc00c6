"""The rules that checks, history and bisection share: which outcome counts, and what a complete run is."""

from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

from gate.engine.hardware.devices import UNIDENTIFIED
from gate.engine.records.base import FAILING, JUDGED, Gap, GapKind, Outcome
from gate.engine.records.run import DeclaredPart, Result, Run, TestedDevice
from gate.engine.text import PLACEHOLDER

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_PRECEDENCE: dict[Outcome, int] = {"pass": 1, "known_failure": 2, **dict.fromkeys(FAILING, 3)}
# These are about what else the run should have tested. `gaps_on` asks that of each card for itself.
_ABOUT_THE_PROJECT: frozenset[GapKind] = frozenset(
    {"backend_failed", "backend_untested", "nothing_tested", "placeholder"}
)
CUT_SHORT: frozenset[GapKind] = frozenset({"incomplete", "missing_results"})


def precedence(outcome: Outcome) -> int:
    """Of several outcomes for the same code on the same stack, the highest counts.

    A pass never erases a failure, which may be a race, and a known failure hides no other.
    """
    return _PRECEDENCE.get(outcome, 0)


def decisive(attempts: Iterable[tuple[Key, Outcome, Item]]) -> dict[Key, Item]:
    """For each key, the attempt whose outcome counts. Among equals it is the first."""
    best: dict[Key, tuple[int, Item]] = {}
    for key, outcome, attempt in attempts:
        if key not in best or precedence(outcome) > best[key][0]:
            best[key] = precedence(outcome), attempt
    return {key: attempt for key, (_, attempt) in best.items()}


def partial_gaps(run: Run) -> list[Gap]:
    """The gap of a run that was asked for only part of the project."""
    if not run.is_partial:
        return []
    if run.shard:
        message = f"only shard {run.shard[0]} of {run.shard[1]} ran"
    elif run.selection:
        message = f"only -k {run.selection} ran"
    elif run.source == "reported":
        message = "it reports only part of the tests"
    else:
        message = f"only {run.suite} ran, and the project has other tests"
    return [Gap(kind="partial", message=message)]


def gaps_on(run: Run, device: TestedDevice) -> list[Gap]:
    """Why the run is not a complete test of the project on this device's card and backend.

    Other cards and backends make no difference, and nor do a comparison's baseline and timings.
    """
    tests_alone = run.model_copy(update={"comparison": None, "base": None})
    gaps = [*partial_gaps(run), *(gap for gap in tests_alone.gaps if gap.kind not in _ABOUT_THE_PROJECT)]
    if run.scoped:
        gaps.append(Gap(kind="partial", message="only what a change could affect ran"))
    if any(result.reused and result.device == device.id for result in run.results):
        gaps.append(Gap(kind="partial", message="some results were reused from an earlier run"))
    if run.failed_build or not any(result.device == device.id for result in run.results):
        return [gap for gap in gaps if gap.device in ("", device.id)]
    same_backend = [other for other in run.devices if other.stack.backend == device.stack.backend]
    same_card = {other.id for other in same_backend if _is_same_card(other, device)}
    # A command that left no evidence of its device may have run on this one.
    unidentified = {other.id for other in same_backend if other.stack.card == UNIDENTIFIED}
    gaps = [gap for gap in gaps if not gap.device or gap.device in same_card | unidentified]
    results = [result for result in run.results if result.device in same_card]
    return gaps or list(_left_out(run, device.stack.backend, results))


def _is_same_card(device: TestedDevice, other: TestedDevice) -> bool:
    """Cards of one model count as the same, since a command's output seldom says which of them it used."""
    if device.stack.kind == other.stack.kind == "cpu":
        return True
    return device.stack.card == other.stack.card or (bool(device.uuid) and device.uuid == other.uuid)


def _left_out(run: Run, backend: str, results: list[Result]) -> Iterator[Gap]:
    """What the project declares for this backend, and these results of one card lack."""
    if all(result.kernel == PLACEHOLDER for result in results):
        yield Gap(kind="placeholder", message="only the placeholder from `gate init` was tested")
    for part in run.declared:
        if part.kind == "bench" or part.backend not in ("", backend):
            continue
        # A command that names no backend runs wherever it finds a device.
        if not any(is_result_of(part, result) for result in (results if part.backend else run.results)):
            yield Gap(kind="partial", message=f"{part.label} did not run here", backend=backend)
    for untested in run.untested:
        if untested.backend == backend and untested.tests and any(r.outcome in JUDGED for r in results):
            message = f"some {backend} tests did not run, because {untested.reason}"
            yield Gap(kind="partial", message=message, backend=backend)


def is_result_of(part: DeclaredPart, result: Result) -> bool:
    if part.backend not in ("", result.backend):
        return False
    if part.kind == "kernels":
        return result.kernel not in ("", PLACEHOLDER)
    return not result.kernel and f"{result.test}/".startswith(f"{result.backend}/{part.name}/")
