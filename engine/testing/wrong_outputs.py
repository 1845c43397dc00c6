"""What a wrong output looks like: guesses about what the kernel computed instead."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gate.engine.case import VIEWS
from gate.engine.cases.vectors import TestVector
from gate.engine.judging.judge import outside
from gate.engine.ops.base import Inputs
from gate.engine.ops.custom import GRADIENT
from gate.engine.testing.probes import Clue, Prober
from gate.engine.text import counted
from gate.reference.dtypes import DTYPES
from gate.reference.floats import Array, Interval, rounded
from gate.reference.precision import Precision

Guess = tuple[Clue, Callable[[TestVector], Interval]]  # what to say, and the answers if it is true

TYPE_NAMES = {"f16": "float16", "bf16": "bfloat16"}
MAX_WORK = 1 << 22  # the product of a case's sizes
MAX_ROUNDING_ERROR = 1 / 16  # of an output's norm: e4m3 rounds by that much, and int8 by less
MIN_SHARE_OF_RANGE = 1 / 128  # an estimated range is 16 typical errors wide


def output_clues(prober: Prober) -> Iterator[Clue]:
    finding, work = prober.finding, math.prod(prober.vector.case.shape.values())
    if finding.kind == "unwritten" and finding.unwritten is not None:
        yield from _unwritten(prober, finding.unwritten)
    if finding.kind != "wrong_value" or finding.got is None or work > MAX_WORK:
        return
    if _depends_on_poison(prober, finding.got):
        yield Clue("the output changes with the bytes around the inputs: it reads outside them", "stray read")
        return
    # One element can match a guess by chance, so it must also hold on a wider case with other values.
    observed = [(prober.vector, finding.got)]
    outputs = ((vector, prober.output(vector)) for vector in _wider_vectors(prober))
    observed += [(vector, got) for vector, got in outputs if got is not None]
    if len(observed) == 1:
        return
    if clue := _missing_gradient(prober, observed):
        yield clue
        return
    is_close = all(_is_close(prober.subject.allowed(vector), got) for vector, got in observed[1:])
    if is_close and (clue := _narrower_result(prober, observed)):
        yield clue
        return
    for clue, predict in _guesses(prober, observed, is_close=is_close):
        predictions = [(predict(vector), got) for vector, got in observed]
        if not any(outside(allowed, got).any() for allowed, got in predictions):
            yield clue
            return


def _missing_gradient(prober: Prober, observed: list[tuple[TestVector, Array]]) -> Clue | None:
    outputs = [vector.op.output_shapes(vector.case).split(got) for vector, got in observed]
    for name, allowed in prober.vector.bounds_by_output(prober.subject.allowed(prober.vector)).items():
        if name.startswith(GRADIENT) and allowed.tightness and not any(each[name].any() for each in outputs):
            return Clue(f"{name} is always zero; if there is no such gradient, list the others in backward=")
    return None


def _is_close(allowed: Interval, got: Array) -> bool:
    """Whether rounding could explain the error. If not, a looser precision would only hide a fault."""
    judged = np.isfinite(allowed.low) & np.isfinite(allowed.high)
    if got.shape != judged.shape:
        return False
    error = got[judged].astype(np.float64) - allowed.answer[judged]
    return bool(np.linalg.norm(error) <= MAX_ROUNDING_ERROR * np.linalg.norm(allowed.answer[judged]))


def _uses_up(allowed: Interval, got: Array) -> bool:
    """Whether the error is as large as that precision's. A far smaller one has another cause."""
    judged = np.isfinite(allowed.low) & np.isfinite(allowed.high)
    if got.shape != judged.shape:
        return False
    error, width = got[judged] - allowed.answer[judged], allowed.high[judged] - allowed.low[judged]
    return bool((np.abs(error) >= MIN_SHARE_OF_RANGE * width).any())


def _narrower_result(prober: Prober, observed: list[tuple[TestVector, Array]]) -> Clue | None:
    """Whether each wrong output is exactly a right answer, rounded to a narrower type."""
    outputs = [
        (name, values, vector.bounds_by_output(prober.subject.allowed(vector))[name])
        for vector, got in observed
        for name, values in vector.op.output_shapes(vector.case).split(got).items()
    ]
    names = list(dict.fromkeys(name for name, values, allowed in outputs if outside(allowed, values).any()))
    wrong = [(values, allowed) for name, values, allowed in outputs if name in names]
    for dtype in sorted((dtype for dtype in DTYPES.values() if dtype.is_narrow), key=lambda d: d.digits):
        if all(
            np.array_equal(rounded(values, dtype.name), values, equal_nan=True)
            and not outside(allowed.stored_as(dtype), values).any()
            for values, allowed in wrong
        ):
            are = "is the right answer" if len(names) == 1 else "are the right answers"
            sentence = (
                f"{' and '.join(names)} {are} rounded to {dtype.long_name}; if that is meant, declare it"
            )
            return Clue(f'{sentence}, as with compute="{dtype.name}"', f"{dtype.name} result")
    return None


def _unwritten(prober: Prober, joined: Array) -> Iterator[Clue]:
    case, op = prober.vector.case, prober.vector.op
    name, mask = next(
        (name, mask) for name, mask in op.output_shapes(case).split(joined).items() if mask.any()
    )
    axes = tuple(map(str, op.outputs[name].axes))
    if not mask.all():
        yield from _unwritten_tail(mask, axes)
        return
    # The smallest case may be all tail, so put whole tiles in front of it.
    for axis in filter(case.shape.__contains__, axes):
        size = case.shape[axis] + 256 + 2 * prober.subject.vectors.steps[axis]
        finding = prober.finding_on(longer := case.resized(**{axis: size}))
        if finding and finding.unwritten is not None:
            mask = op.output_shapes(longer).split(finding.unwritten)[name]
            if not mask.all():
                yield from _unwritten_tail(mask, axes, f"with {axis}={size}, ")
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
    if vector.case.layout in VIEWS:  # the seed also chooses which input is the view
        return False
    # Adding 3 changes the kind of poison; it keeps the rows' padding, but may move an offset.
    other = prober.output(replace(vector, case=replace(vector.case, seed=vector.case.seed + 3)))
    if other is None or np.array_equal(other, got, equal_nan=True):
        return False
    return vector.case.layout != "offset" or not np.isfinite([other, got]).all()


def _wider_vectors(prober: Prober) -> Iterator[TestVector]:
    case, subject = prober.vector.case, prober.subject
    op = prober.vector.op
    independent = [dim.name for dim in op.dims if op.is_own or (dim.period and dim.name != "batch")][:2]
    wide = case.resized(**{dim: max(case.shape[dim], 24) for dim in independent})
    for distribution in dict.fromkeys([case.profile, "ordinary"]):
        fitted = subject.fit(replace(wide, profile=distribution, seed=case.seed + 1))
        if fitted and subject.has_room(fitted):
            yield subject.vectors.of(fitted)


def _guesses(prober: Prober, observed: list[tuple[TestVector, Array]], *, is_close: bool) -> Iterator[Guess]:
    (vector, got), kernel = observed[0], prober.subject.kernel
    precision = kernel.precision(vector.case)
    advice = "; request RoundingModeRTE, or round in software" if "vulkan" in kernel.backend else ""
    if vector.fmt.scales or vector.fmt.block == 1:  # a suite's own format cannot be decoded in this process
        for narrow, name in TYPE_NAMES.items():
            clue = Clue(f"matches {name} conversion toward zero{advice}", f"{narrow} truncation")
            for answer_for in vector.op.truncations(vector.fmt, narrow):
                yield clue, partial(_from_inputs, answer_for)
    for description, change in vector.op.input_mistakes(vector.case):
        yield Clue(f"matches {description}"), partial(_with_changed_inputs, change, precision)
    answer = vector.accepts(precision).answer
    if answer.shape == got.shape and answer.any() and got.any() and np.isfinite(got).all():
        factor = float((got * answer).sum() / (answer**2).sum())
        pairs = ((each.accepts(precision).answer, output) for each, output in observed)
        if abs(factor - 1) > 1e-3 and all(_explains_most(factor, *pair) for pair in pairs):
            clue = Clue(f"every element is {factor:.4g} times the right one")
            yield clue, partial(_scaled, factor, precision)
    for lower in _lower_precisions(vector, precision) if is_close else ():
        if vector.op.is_own and not _uses_up(vector.accepts(lower), got):
            continue
        clue = Clue(f"the outputs tried would pass with {lower}; if that is meant, declare it", str(lower))
        yield clue, partial(TestVector.accepts, precision=lower)


def _explains_most(factor: float, answer: Array, got: Array) -> bool:
    """Whether scaling removes half of the error. Some factor near 1 fits any error just past the bound."""
    if answer.shape != got.shape:
        return False
    finite = np.isfinite(answer) & np.isfinite(got)
    answer, got = answer[finite].astype(np.float64), got[finite].astype(np.float64)
    return bool(np.linalg.norm(got - factor * answer) <= np.linalg.norm(got - answer) / 2)


def _from_inputs(answer_for: Callable[[Inputs], Interval], vector: TestVector) -> Interval:
    return answer_for(vector.op.widened(vector.inputs))


def _with_changed_inputs(
    change: Callable[[Inputs], Inputs], precision: Precision, vector: TestVector
) -> Interval:
    return vector.references(vector.case, [precision], change(vector.inputs))[1][0]


def _lower_precisions(vector: TestVector, declared: Precision) -> Iterator[Precision]:
    if declared.operands == ("f32",):
        for operands in ("f16", "tf32", "bf16", "int8"):
            if operands in vector.op.operands and (operands != "int8" or vector.fmt.block > 1):
                yield replace(declared, operands=(operands,))
    for compute in ("f16", "bf16") if declared.compute == "f32" else ():
        yield replace(declared, operands=(compute,), compute=compute)


def _scaled(factor: float, precision: Precision, vector: TestVector) -> Interval:
    allowed = vector.accepts(precision)
    with np.errstate(invalid="ignore"):
        radius = (allowed.high - allowed.low) * abs(factor) + np.abs(allowed.answer * (factor - 1)) / 100
    return Interval.around(allowed.answer * factor, radius)
