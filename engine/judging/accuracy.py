"""How far a passing output lies from the answer, and whether a change has clearly lost accuracy."""

from collections.abc import Mapping

import numpy as np

from gate.engine.case import Case, CaseError
from gate.engine.cases.vectors import TestVector
from gate.reference.floats import FLOAT32_ULP, Array, Interval

MAX_ELEMENTS = 4096  # of an output, for its typical error
MIN_ELEMENTS = 16  # the error of fewer is mostly luck
# Another order of summation can change a float32 error several times over, and float16 sums a thousandfold.
LOSS_FACTOR = 8
NEGLIGIBLE = 8 * FLOAT32_ULP
MIN_CASES = 3


def error_of(vector: TestVector, allowed: Interval, got: Array) -> CaseError | None:
    """None if no float output has a bounded answer other than zero."""
    sample = got[tuple(map(slice, allowed.answer.shape))]  # a long case repeats it
    shapes = vector.op.output_shapes(vector.op.sample(vector.case))
    outputs = zip(vector.op.outputs.values(), shapes.split(sample).values(), strict=True)
    errors = [
        error
        for (tensor, values), bounds in zip(outputs, shapes.split_bounds(allowed).values(), strict=True)
        if (tensor.is_float or not tensor.element) and (error := _error(values, bounds))
    ]
    if not errors:
        return None
    measured = max(errors, key=lambda error: (error.elements >= MIN_ELEMENTS, error.typical))
    return CaseError(max(error.worst for error in errors), measured.typical, measured.elements)


def _error(got: Array, allowed: Interval) -> CaseError | None:
    answer = allowed.answer
    if not (judged := np.isfinite(allowed.high) & np.isfinite(answer)).all():
        got, answer = got[judged], answer[judged]
    answer = answer.ravel()
    with np.errstate(over="ignore"):
        scale = float(np.sqrt(answer @ answer / max(1, answer.size)))
    if not 0 < scale < np.inf:
        return None
    errors = np.abs(got.ravel() - answer)
    some = errors[:: errors.size // MAX_ELEMENTS | 1]
    quartile = 3 * len(some) // 4
    return CaseError(
        float(errors.max()) / scale, float(np.partition(some, quartile)[quartile]) / scale, errors.size
    )


def less_accurate_cases(base: Mapping[Case, CaseError], head: Mapping[Case, CaseError]) -> list[Case]:
    """The cases that show a clear loss, worst first. None do if luck could explain them."""

    def losses(before: Mapping[Case, CaseError], after: Mapping[Case, CaseError]) -> dict[Case, float]:
        shared = (case for case in after if case in before and after[case].elements >= MIN_ELEMENTS)
        ratios = {case: after[case].typical / max(before[case].typical, NEGLIGIBLE) for case in shared}
        return {case: ratio for case, ratio in ratios.items() if ratio > LOSS_FACTOR}

    worse, better = losses(base, head), losses(head, base)
    if len(worse) < MIN_CASES or len(worse) <= 2 * len(better):
        return []
    return sorted(worse, key=worse.__getitem__, reverse=True)
