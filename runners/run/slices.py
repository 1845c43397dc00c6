"""Cutting the cases of each op and type into slices.

Every kernel on every device takes one slice before any takes the next. So each reference is computed once,
and only one slice is in memory at a time.
"""

from collections.abc import Sequence

from gate.engine.cases.generate import PlannedCase
from gate.engine.cases.vectors import VectorFactory
from gate.runners.run.plan import Test

SLICE_BYTES = 64 << 20
SLICE_CASES = 256  # the smoke profile's lists fit, so their tests end one by one


def groups_of(tests: Sequence[Test]) -> list[list[Test]]:
    """The tests of each op and type, which have the same cases. Those of libggml's regimes share none."""
    grouped: dict[tuple[str, str, str], list[Test]] = {}
    for test in tests:
        regime = repr(test.kernel.limits) if test.kernel.route.module == "ggml" else ""
        grouped.setdefault((test.kernel.op, test.type, regime), []).append(test)
    return list(grouped.values())


def cut(
    planned: Sequence[PlannedCase], group: Sequence[Test], vectors: VectorFactory
) -> list[list[PlannedCase]]:
    if len(group) == 1:
        return [list(planned)]
    slices: list[list[PlannedCase]] = [[]]
    nbytes = 0
    for entry in planned:
        fitted = {vectors.fit(test.kernel, entry.case) for test in group}
        entry_bytes = sum(vectors.nbytes(case) for case in fitted if case)
        if slices[-1] and (nbytes + entry_bytes > SLICE_BYTES or len(slices[-1]) == SLICE_CASES):
            slices, nbytes = [*slices, []], 0
        slices[-1].append(entry)
        nbytes += entry_bytes
    return slices
