"""What a wrong output looks like: guesses about what the kernel computed instead."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gate.engine.cases.vectors import TestVector
from gate.engine.judging.judge import outside
from gate.engine.testing.probes import Clue, Prober
from gate.engine.text import counted
from gate.reference.block_formats import gguf_format, pack_floats
from gate.reference.floats import Array, Interval, rounded, truncated
from gate.reference.ops.matmul import matmul
from gate.reference.precision import Precision

Guess = tuple[Clue, Callable[[TestVector], Interval]]  # what to say, and the answers if it is true

TYPE_NAMES = {"f16": "float16", "bf16": "bfloat16"}
TILES = (4, 8, 16, 32, 64, 128, 256, 512, 1024)
MAX_WORK = 1 << 22


def output_clues(prober: Prober) -> Iterator[Clue]:
    finding = prober.finding
    if finding.kind == "unwritten" and finding.unwritten is not None:
        yield from _unwritten(prober, finding.unwritten)
    if (
        finding.kind != "wrong_value"
        or finding.got is None
        or math.prod(prober.vector.case.shape.values()) > MAX_WORK
    ):
        return
    if _depends_on_poison(prober, finding.got):
        yield Clue("the output changes with the bytes around the inputs: it reads outside them", "stray read")
        return
    # One element can match a guess by chance, so it must also hold on a wider case with other values.
    observed = [(prober.vector, finding.got)]
    observed += [(vector, got) for vector in _wider(prober) if (got := prober.output(vector)) is not None]
    for clue, predict in _guesses(prober, finding.got) if len(observed) > 1 else ():
        predictions = [(predict(vector), got) for vector, got in observed]
        if not any(outside(allowed, got).any() for allowed, got in predictions):
            yield clue
            return


def _unwritten(prober: Prober, mask: Array) -> Iterator[Clue]:
    case, axes = prober.vector.case, prober.vector.op.out.axes
    if not mask.all():
        yield from _unwritten_tail(mask, axes)
        return
    for axis in axes:  # the smallest case may be all tail, so put whole tiles in front of it
        size = case.shape[axis] + 256 + 2 * prober.subject.vectors.steps[axis]
        finding = prober.finding_on(case.resized(**{axis: size}))
        if finding and finding.unwritten is not None and not finding.unwritten.all():
            yield from _unwritten_tail(finding.unwritten, axes, f"with {axis}={size}, ")
            return


def _unwritten_tail(mask: Array, axes: tuple[str, ...], context: str = "") -> Iterator[Clue]:
    for axis, name in enumerate(axes):
        lines = np.moveaxis(mask, axis, 0).reshape(mask.shape[axis], -1)
        missing = int(lines.all(axis=1).sum())
        if missing and lines[-missing:].all() and not lines[:-missing].any():
            noun = {"rows": "row", "cols": "column", "batch": "token"}.get(name, f"{name} slice")
            what = f"{noun} was" if missing == 1 else f"{counted(missing, noun)} were"
            yield Clue(f"{context}the last {what} never written", f"last {name}")


def _depends_on_poison(prober: Prober, got: Array) -> bool:
    vector = prober.vector
    # Adding 3 changes the kind of poison; it keeps the rows' padding, but may move an offset.
    other = prober.output(replace(vector, case=replace(vector.case, seed=vector.case.seed + 3)))
    if other is None or np.array_equal(other, got, equal_nan=True):
        return False
    return vector.case.layout != "offset" or not np.isfinite([other, got]).all()


def _wider(prober: Prober) -> Iterator[TestVector]:
    case, subject = prober.vector.case, prober.subject
    independent = [dim.name for dim in prober.vector.op.dims if dim.period and dim.name != "batch"]
    wide = case.resized(**{dim: max(case.shape[dim], 24) for dim in independent})
    for profile in dict.fromkeys([case.profile, "ordinary"]):
        fitted = subject.fit(replace(wide, profile=profile, seed=case.seed + 1))
        if fitted and subject.has_room(fitted):
            yield subject.vectors.of(fitted)


def _guesses(prober: Prober, got: Array) -> Iterator[Guess]:
    vector = prober.vector
    precision = prober.subject.kernel.precision(vector.case)
    kinds = [vector.fmt.name.lower()] if vector.op.name == "convert" else TYPE_NAMES
    advice = "; request RoundingModeRTE, or round in software" * ("vulkan" in prober.subject.kernel.backend)
    for kind in kinds:
        clue = Clue(f"matches {TYPE_NAMES[kind]} conversion toward zero{advice}", f"{kind} truncation")
        yield from ((clue, predict) for predict in _truncations(vector, kind))

    if vector.op.name == "matmul":
        for tile in (tile for tile in TILES if vector.case.cols % tile and vector.case.cols > tile):
            dropped = counted(vector.case.cols % tile, "column")
            yield Clue(f"matches the product without its last {dropped}"), _without_tail(tile, precision)
    for wider in _wider_precisions(vector, precision):
        clue = Clue(f"the outputs tried would pass with {wider}; if that is meant, declare it", str(wider))
        yield clue, partial(TestVector.accepts, precision=wider)

    answer = vector.accepts(precision).answer
    if answer.shape == got.shape and answer.any() and got.any() and np.isfinite(got).all():
        factor = float((got * answer).sum() / (answer**2).sum())
        if abs(factor - 1) > 1e-3:
            yield Clue(f"every element is {factor:.4g} times the right one"), _scaled(factor, precision)


def _truncations(vector: TestVector, kind: str) -> Iterator[Callable[[TestVector], Interval]]:
    """The answers if the activations, the weights or both were cut to this type."""

    def converted(vector: TestVector) -> Interval:
        values = vector.inputs["x"] if vector.op.name == "convert" else vector.fmt.decode(vector.inputs["w"])
        return Interval(*[truncated(values, kind)] * 3)

    def multiplied(
        on_w: Callable[[Array, str], Array], on_x: Callable[[Array, str], Array]
    ) -> Callable[[TestVector], Interval]:
        def predict(vector: TestVector) -> Interval:
            w = pack_floats(on_w(vector.fmt.decode(vector.inputs["w"]), kind), "F32")
            return matmul(
                gguf_format("F32"), w, on_x(vector.inputs["x"], kind).astype(np.float32), Precision()
            )

        return predict

    if not (vector.fmt.scales or vector.fmt.block == 1):  # a suite's own format is decoded elsewhere
        return
    if vector.op.name in ("convert", "dequantize"):
        yield converted
    elif vector.op.name == "matmul":
        for pair in (
            (truncated, truncated),
            (_kept, truncated),
            (rounded, truncated),
            (truncated, _kept),
            (truncated, rounded),
        ):
            yield multiplied(*pair)


def _kept(values: Array, kind: str) -> Array:
    return values


def _without_tail(tile: int, precision: Precision) -> Callable[[TestVector], Interval]:
    def predict(vector: TestVector) -> Interval:
        x = vector.inputs["x"] * (np.arange(vector.case.cols) < vector.case.cols // tile * tile)
        return vector.solve(vector.case, [precision], vector.inputs | {"x": x})[1][0]

    return predict


def _wider_precisions(vector: TestVector, declared: Precision) -> Iterator[Precision]:
    if vector.op.name != "convert" and declared.operands == ("f32",):
        for operands in ("f16", "tf32", "bf16", "int8"):
            if operands in vector.op.operands and (operands != "int8" or vector.fmt.block > 1):
                yield replace(declared, operands=(operands,))


def _scaled(factor: float, precision: Precision) -> Callable[[TestVector], Interval]:
    def predict(vector: TestVector) -> Interval:
        allowed = vector.accepts(precision)
        with np.errstate(invalid="ignore"):
            radius = (allowed.high - allowed.low) * abs(factor) + np.abs(allowed.answer * (factor - 1)) / 100
        return Interval.around(allowed.answer * factor, radius)

    return predict
