"""The rules that verdicts, history and bisection share."""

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
    """Of several outcomes for the same code on the same stack, the highest stands.

    A pass never erases a failure, which may be a race, and a known failure hides no other.
    """
    return _PRECEDENCE.get(outcome, 0)


def decisive(attempts: Iterable[tuple[Key, Outcome, Item]]) -> dict[Key, Item]:
    """For each key, the attempt whose outcome stands. Among equals it is the first."""
    best: dict[Key, tuple[int, Item]] = {}
    for key, outcome, attempt in attempts:
        if key not in best or precedence(outcome) > best[key][0]:
            best[key] = precedence(outcome), attempt
    return {key: attempt for key, (_, attempt) in best.items()}


def partial_gaps(run: Run) -> list[Gap]:
    """The gap of a run that was asked for only part of the project."""
    if not run.is_partial:
        return []
    if run.selection:
        message = f"only -k {run.selection} ran"
    elif run.source == "reported":
        message = "it reports only part of the tests"
    else:
        message = f"only {run.suite} ran, and the project has other tests"
    return [Gap(kind="partial", message=message)]


def gaps_on(run: Run, device: TestedDevice) -> list[Gap]:
    """Why the run is no whole test of the project on this device's card and backend.

    Another card or backend is no reason, and nor is a comparison's baseline or its timings.
    """
    tests_alone = run.model_copy(update={"comparison": None, "base": None})
    gaps = [*partial_gaps(run), *(gap for gap in tests_alone.gaps if gap.kind not in _ABOUT_THE_PROJECT)]
    if run.failed_build or not any(result.device == device.id for result in run.results):
        return [gap for gap in gaps if gap.device in ("", device.id)]
    backend = [one for one in run.devices if one.stack.backend == device.stack.backend]
    card = {one.id for one in backend if _is_same_card(one, device)}
    # A command that left no evidence of its device may have run on this one.
    suspects = card | {one.id for one in backend if one.stack.card == UNIDENTIFIED}
    own = [gap for gap in gaps if not gap.device or gap.device in suspects]
    return own or list(_left_out(run, device.stack.backend, [r for r in run.results if r.device in card]))


def _is_same_card(one: TestedDevice, other: TestedDevice) -> bool:
    """A command's output names a model, and seldom which card of that model it used."""
    if one.stack.kind == other.stack.kind == "cpu":
        return True
    return one.stack.card == other.stack.card or (bool(one.uuid) and one.uuid == other.uuid)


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
    for one in run.untested:
        if one.backend == backend and one.tests and any(result.outcome in JUDGED for result in results):
            message = f"some {backend} tests did not run, because {one.reason}"
            yield Gap(kind="partial", message=message, backend=backend)


def is_result_of(part: DeclaredPart, result: Result) -> bool:
    if part.backend not in ("", result.backend):
        return False
    if part.kind == "kernels":
        return result.kernel not in ("", PLACEHOLDER)
    return not result.kernel and f"{result.test}/".startswith(f"{result.backend}/{part.name}/")
