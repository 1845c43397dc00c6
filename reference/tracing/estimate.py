"""The range that a correct kernel may return, from how far noisy reruns of its reference stray.

This is an estimate, not a proof. A worst-case bound is useless for a deep or recurrent reference.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gate.reference.floats import FLOAT32_MIN_NORMAL, Array, Interval
from gate.reference.precision import Precision
from gate.reference.tracing.noise import GAIN, Noise

RERUNS = 8
THOROUGH_RERUNS = 64  # an estimate from 8 is now and then far too small
SIGMAS = 8  # an element may be this many times the RMS of its deviations from the answer
FLUSHED = 2**16 * FLOAT32_MIN_NORMAL  # a GPU may flush a subnormal that a later factor would have enlarged
JUMP = 1 / 8  # of a value: more than the noise of even bfloat16 moves it
MAX_EXACT_INTEGER = 2**53

Run = Callable[[Noise], Sequence[Array]]  # runs the reference, and returns its outputs


def estimate(run: Run, precision: Precision, *, seed: int, max_elements: int) -> list[Interval]:
    """One interval for each output, before the rounding of the stored result."""
    with np.errstate(all="ignore"):
        spreads = [_Spread(answer) for answer in run(Noise(None, seed=0, rerun=0, max_elements=max_elements))]
        first: list[Interval] = []
        choices = 0
        for rerun in range(THOROUGH_RERUNS if precision.thorough else RERUNS):
            noise = Noise(precision, seed=seed, rerun=rerun, max_elements=max_elements)
            for spread, output in zip(spreads, run(noise), strict=True):
                spread.add(output)
            choices = max(choices, noise.choices)
            if rerun + 1 == RERUNS:
                first = [spread.interval(choices) for spread in spreads]
        if not precision.thorough:
            return first
        # More reruns only widen a range, so a kernel's verdict does not depend on who asked for them.
        return [
            spread.interval(choices).covering(early) for spread, early in zip(spreads, first, strict=True)
        ]


class _Spread:
    """How the reruns of one output lie around its answer."""

    def __init__(self, answer: Array) -> None:
        self._is_float = answer.dtype.kind == "f"
        self._answer = np.array(answer, np.float64)
        if not self._is_float and np.abs(self._answer).max(initial=0) > MAX_EXACT_INTEGER:
            raise ValueError("an integer output is past 2^53, which gate cannot judge; return its two halves")
        self._low, self._high = self._answer.copy(), self._answer.copy()
        self._squares, self._reruns = np.zeros_like(self._answer), 0
        self._has_three_values = np.zeros(answer.shape, bool)

    def add(self, output: Array) -> None:
        if not self._is_float:
            self._has_three_values |= (
                (self._low < self._high) & (output != self._low) & (output != self._high)
            )
        np.minimum(self._low, output, out=self._low)
        np.maximum(self._high, output, out=self._high)
        self._squares += np.square(output - self._answer)
        self._reruns += 1

    def interval(self, choices: int) -> Interval:
        """Any answer that a rerun gave is accepted. Where one was NaN or overflowed, anything is.

        The reruns cannot try each way to break a tie among `choices` elements. So an index in a wide tie
        may be any valid one, and a jump, which does not grow with the noise, is not scaled back.
        """
        answer, low, high = self._answer, self._low, self._high
        is_infinite = np.isinf(answer) & (low == high)
        if self._is_float:
            rms = np.sqrt(self._squares / self._reruns)
            radius = SIGMAS / GAIN * rms + FLUSHED
            if choices:
                radius = np.where(rms > JUMP * np.maximum(-low, high), GAIN * radius, radius)
            low, high = np.minimum(low, answer - radius), np.maximum(high, answer + radius)
        elif choices:
            low = np.where(self._has_three_values, np.minimum(low, 0), low)
            high = np.where(self._has_three_values, np.maximum(high, choices - 1), high)
        bounded = np.isfinite(low) & np.isfinite(high)
        low, high = np.where(bounded, low, -np.inf), np.where(bounded, high, np.inf)
        return Interval(answer, np.where(is_infinite, answer, low), np.where(is_infinite, answer, high))
