"""Whether two runs of a kernel on one case failed in the same way."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from gate.engine.errors import FindingKind
from gate.engine.judging.error_messages import (
    DIFFERENT_GROWTH,
    SAME_GROWTH,
    SAME_GROWTH_IF_RANDOM,
    Similarity,
    compare_messages,
    least_alike,
)
from gate.engine.judging.judge import CHUNK_ELEMENTS, Finding
from gate.reference.floats import ULP, Array, Interval

WRONG_OUTPUT: tuple[FindingKind, ...] = ("wrong_value", "unwritten")
COARSEST_ROUNDING = 2 * ULP["bf16"]  # a relative error up to this may be nothing but rounding
MAX_MESSAGES = 50


@dataclass(frozen=True)
class _Damage:
    wrong: int = 0  # elements
    largest_error: float = 0.0  # infinite where a NaN is wrong


@dataclass
class SeenFailures:
    """How a kernel has failed one case, over any number of runs."""

    allowed: Interval
    messages: dict[FindingKind, list[str]] = field(default_factory=dict)  # the distinct ones
    varies: bool = False  # its wrong output differs from run to run, as in a race
    _first: Finding | None = None  # the first that had an output
    _worst: _Damage = _Damage()
    _max_stray_words: int = 0

    def add(self, finding: Finding) -> None:
        messages = self.messages.setdefault(finding.kind, [])
        if finding.message not in messages and len(messages) < MAX_MESSAGES:
            messages.append(finding.message)
        self._max_stray_words = max(self._max_stray_words, finding.stray_words)
        if finding.got is None:
            return
        if first := self._first:
            pairs = ((finding, first), (first, finding))
            self.varies = self.varies or any(compare_outputs(*pair, self.allowed) != "same" for pair in pairs)
        self._first = first or finding
        damage, worst = _damage(finding, self.allowed), self._worst
        self._worst = _Damage(max(damage.wrong, worst.wrong), max(damage.largest_error, worst.largest_error))

    def similarity(self, finding: Finding) -> Similarity:
        """Compare a finding with those seen. One read from a record has only its kind and message."""
        if finding.kind in WRONG_OUTPUT:
            return self._output_similarity(finding)
        if finding.kind not in self.messages or finding.stray_words > SAME_GROWTH * self._max_stray_words:
            return "different"
        if finding.kind in ("timeout", "mismatch"):  # for a mismatch, each kernel's own test judges values
            return "same"
        similarity = compare_messages(finding.message, self.messages[finding.kind])
        if finding.got is None:
            return similarity
        return least_alike([similarity, self._output_similarity(finding)])

    def _output_similarity(self, finding: Finding) -> Similarity:
        if self._first is None:
            return "different"
        if finding.got is None:
            return "same" if self._worst.wrong else "different"
        if not self.varies:
            return compare_outputs(finding, self._first, self.allowed)
        damage, worst = _damage(finding, self.allowed), self._worst
        if damage.largest_error > DIFFERENT_GROWTH * worst.largest_error:
            return "different"
        is_within = (
            damage.largest_error <= SAME_GROWTH_IF_RANDOM * worst.largest_error
            and damage.wrong <= SAME_GROWTH_IF_RANDOM * worst.wrong
        )
        return "same" if is_within else "unsure"


def compare_outputs(new: Finding, old: Finding, allowed: Interval) -> Similarity:
    """The same, if each element that is wrong now had that value before, up to rounding.

    Elements that have become right do not count, so a partial fix is the same failure.
    """
    assert new.got is not None and old.got is not None and old.wrong is not None
    changed = spread = False
    for index, bounds in _wrong_elements(new, allowed):
        with np.errstate(invalid="ignore"):  # poison is a signalling NaN
            now, before = new.got[index].astype(np.float64), old.got[index].astype(np.float64)
        moved = ~_is_close(now, before, bounds)
        if new.unwritten is not None and old.unwritten is not None:
            moved |= new.unwritten[index] != old.unwritten[index]
        if (moved & ~(np.isfinite(now) & np.isfinite(before))).any():
            return "different"
        changed |= bool(moved.any())
        spread |= bool((moved & ~old.wrong[index]).any())
    if not changed:
        return "same"
    error, error_before = (_damage(finding, allowed).largest_error for finding in (new, old))
    if error > DIFFERENT_GROWTH * error_before:
        return "different"
    # Where the fault is too little precision, another order of summation moves every error.
    largest_answer = np.abs(allowed.answer[np.isfinite(allowed.answer)]).max(initial=0)
    if max(error, error_before) <= COARSEST_ROUNDING * largest_answer:
        return "same" if error <= SAME_GROWTH * error_before else "unsure"
    return "different" if spread else "unsure"


def _is_close(now: Array, before: Array, bounds: Interval) -> Array:
    """Two correct kernels may differ by the width of the bounds, and a wrong part has its own rounding."""
    with np.errstate(invalid="ignore", over="ignore"):
        width = np.nan_to_num(bounds.high - bounds.low, posinf=0)
        slack = width + COARSEST_ROUNDING * np.abs(before - np.nan_to_num(bounds.answer, posinf=0, neginf=0))
        near = np.isfinite(before) & (np.abs(now - before) <= slack)
    return np.asarray(near | (now == before) | (np.isnan(now) & np.isnan(before)))


def _damage(finding: Finding, allowed: Interval) -> _Damage:
    assert finding.got is not None
    wrong, largest = 0, 0.0
    for index, bounds in _wrong_elements(finding, allowed):
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.abs(finding.got[index].astype(np.float64) - bounds.answer)
        wrong += len(errors)
        largest = max(largest, float(np.where(np.isnan(errors), math.inf, errors).max(initial=0)))
    return _Damage(wrong, largest)


def _wrong_elements(finding: Finding, allowed: Interval) -> Iterator[tuple[tuple[Array, ...], Interval]]:
    """Yield their indices and bounds in chunks. The bounds of a long case cover the sample it repeats."""
    assert finding.wrong is not None
    wrong = finding.wrong.ravel()
    for start in range(0, wrong.size, CHUNK_ELEMENTS):
        flat = start + np.flatnonzero(wrong[start : start + CHUNK_ELEMENTS])
        index = np.unravel_index(flat, finding.wrong.shape)
        at = tuple(i % extent for i, extent in zip(index, allowed.answer.shape, strict=True))
        yield index, Interval(allowed.answer[at], allowed.low[at], allowed.high[at])
