"""From printed values to figures. A bad value spoils its own figure and no other."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gate.runners.timing.formats.readings import Metric
from gate.runners.timing.formats.units import direction_named, direction_of_unit, to_common

_GROUPED = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_SURROUNDINGS = ("backend", "device", "uuid", "driver", "compiler", "build_flags")


def number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    text = str(value).strip()
    try:
        return float(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    except ValueError:
        return None


def whole(text: str) -> str:
    """Spreadsheets and JSON writers turn 4 into 4.0, which must stay the same setting."""
    return re.sub(r"^(-?\d+)[.,]0+(?:[eE]\+?0+)?$", r"\1", text)


def figure(
    name: str,
    values: Sequence[object],
    *,
    unit: str,
    direction: str = "",
    axes: dict[str, str] | None = None,
    problem: str = "",
) -> Metric:
    """Times come out in seconds. `direction` is in the program's own words; without it, the unit decides."""
    better = direction_named(direction) if direction else direction_of_unit(unit)
    common, factor = to_common(unit)
    problem = problem or next(filter(None, (_flaw(value, factor) for value in values or [None])), "")
    if not (problem or better):
        problem = _no_direction(direction, unit)
    samples = () if problem else tuple((number(value) or 0.0) * factor for value in values)
    axes = {key: whole(value) for key, value in (axes or {}).items()}
    return Metric(
        name=name, axes=axes, unit=common, better=better or "lower", samples=samples, problem=problem
    )


def _flaw(value: object, factor: float) -> str:
    if value is None or value == "":
        return "has no value"
    if (parsed := number(value)) is None:
        return f"is {str(value)[:40]!r}, which is not a number"
    scaled = parsed * factor
    if not math.isfinite(scaled):
        return "is NaN" if math.isnan(scaled) else "is infinite"
    return "is zero" if scaled == 0 else "is negative" if scaled < 0 else ""


def _no_direction(given: str, unit: str) -> str:
    if given:
        return f'has the direction {given[:40]!r}; write "lower" or "higher"'
    cause = f"its unit {unit[:40]!r} does not show which" if unit else "it has no unit"
    return f'could be better lower or higher, and {cause}; give its direction as "lower" or "higher"'


def merged(figures: Iterable[Metric]) -> list[Metric]:
    """Rows of one name and axes are further samples of one figure."""
    groups: dict[object, list[Metric]] = {}
    for one in figures:
        groups.setdefault(one.key, []).append(one)
    return [_joined(group) if len(group) > 1 else group[0] for group in groups.values()]


def by_run(figures: Sequence[Metric]) -> list[list[int]]:
    """Their indices, for a program that prints each row once: a row that comes again is another run's."""
    runs: dict[int, list[int]] = {}
    seen: Counter[object] = Counter()
    for index, one in enumerate(figures):
        seen[one.key] += 1
        runs.setdefault(seen[one.key], []).append(index)
    return list(runs.values())


def _joined(group: list[Metric]) -> Metric:
    flawed = next((one for one in group if one.problem), group[0])
    problem = flawed.problem
    if not problem and len({(one.unit, one.better) for one in group}) > 1:
        problem = "is printed several times, with different units or directions"
    samples = () if problem else tuple(sample for one in group for sample in one.samples)
    return replace(group[0], samples=samples, problem=problem, skipped=flawed.skipped, deviation=None)


def surroundings(record: Mapping[str, object]) -> dict[str, Any]:
    """The fields of a Reading that a JSON object gives under their own names."""
    given = {key: text_of(record.get(key)) for key in _SURROUNDINGS}
    return {key: value.lower() if key == "backend" else value for key, value in given.items() if value}


def text_of(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    return "" if value is None else str(value).strip()
