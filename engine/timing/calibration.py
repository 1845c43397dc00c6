"""Margins from two separate builds of one commit.

Builds of the same code differ by a bias that more pairs do not reduce. One calibration draws that
bias once for each cell, so a cell is given the spread over all cells, or its own bias if that is larger.
"""

import math
from collections.abc import Mapping

from gate.engine.records.timings import CLEARED_WITHIN
from gate.engine.timing.estimates import Estimate
from gate.engine.timing.verdicts import CLEARING_ALPHA, MARGIN

PAIRS = 12
SPREADS = 2.0
MAX_BIAS = 0.1  # beyond it the builds are not of the same code, and a margin would hide real losses
MAX_POOLED = 0.02  # a cell that is far out widens its own margin, and the others' only this much


def margins(losses: Mapping[str, Estimate], *, least: float = MARGIN) -> dict[str, float]:
    """`losses` are those of cells on one card. One too noisy to show its bias gets no margin."""
    losses = {cell: loss for cell, loss in losses.items() if abs(loss.mean) < MAX_BIAS}
    losses = {cell: loss for cell, loss in losses.items() if loss.reach(CLEARING_ALPHA) < CLEARED_WITHIN}
    weights = {cell: 1 / (loss.error**2 + MARGIN**2) for cell, loss in losses.items()}
    excess = {cell: min(loss.mean**2 - loss.error**2, MAX_POOLED**2) for cell, loss in losses.items()}
    variance = sum(weights[cell] * excess[cell] for cell in losses) / (sum(weights.values()) or 1)
    spread = math.sqrt(max(variance, 0))
    return {
        cell: least + max(SPREADS * spread, abs(loss.mean) - loss.reach(CLEARING_ALPHA))
        for cell, loss in losses.items()
    }
