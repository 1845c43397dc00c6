"""Judging one run of one case, from the guarded buffer that the kernel leaves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gate.engine.api.launch import Buffer
from gate.engine.cases.guarded_buffers import Frame
from gate.engine.cases.vectors import TestVector
from gate.engine.errors import FindingKind
from gate.engine.text import counted
from gate.reference.dtypes import DTYPES
from gate.reference.floats import Array, Interval

CHUNK_ELEMENTS = 1 << 20
MAX_OVERRUN = 32  # elements past a row's end: the rest of a vector, a tile or a warp


@dataclass(frozen=True)
class Finding:
    """Something wrong with one run of one case. Where there was an output, it keeps the evidence."""

    kind: FindingKind
    message: str
    got: Array | None = None
    wrong: Array | None = None  # a mask over `got`
    unwritten: Array | None = None  # a mask too
    raced: Array | None = None  # wrong elements that are not in `wrong`, since a stray write may explain them
    stray_words: int = 0  # how many 8-byte words outside the outputs were changed
    fatal: bool = False  # it ended the kernel's process

    @property
    def is_costly(self) -> bool:
        """Whether each case that fails this way costs a new process, a compile or a time limit."""
        if self.kind == "crash":
            return self.fatal
        return self.kind in ("timeout", "compile_error", "sanitizer")

    @property
    def all_wrong(self) -> Array | None:
        return self.wrong if self.wrong is None or self.raced is None else self.wrong | self.raced


def judge(
    vector: TestVector,
    allowed: Interval,
    before: Frame,
    after: Array,
    *,
    second_opinion: Callable[[], Interval] | None = None,
    on_pass: Callable[[Array], None] = lambda got: None,
) -> Finding | None:
    """Check every byte around the outputs and every element in them. This overwrites `after`.

    If `allowed` rejects a value, `second_opinion` gives the bound that decides. If all is well,
    `on_pass` gets the output's values.
    """
    uncopied = [buffer for buffer in before.outputs if _is_large_and_dense(buffer, after)]
    stored = [b.view(after) if b in uncopied else b.view(after).copy() for b in before.outputs]
    _restore([buffer for buffer in before.outputs if buffer not in uncopied], before, after)
    got = vector.output_values(stored)
    with np.errstate(invalid="ignore"):
        wrong = outside(allowed, got)
        if second_opinion and wrong.any():
            wrong = outside(allowed := second_opinion(), got)
    if (at := _first_difference(before.data, after, skipping=uncopied)) is not None:
        # Keep the values too: a stray write that the base shares must not hide a new wrong value.
        got = got.copy()
        _restore(uncopied, before, after)
        raced = wrong & _overwritten(vector, before, after)
        stray_words = int(np.count_nonzero(before.data.view(np.uint64) != after.view(np.uint64)))
        finding = _misplaced_write(before.buffers, at)
        return replace(finding, got=got, wrong=wrong & ~raced, raced=raced, stray_words=stray_words)

    if not allowed.has_nan and not wrong.any():
        on_pass(got)
        return None
    shapes = vector.op.output_shapes(vector.case)
    outputs = list(zip(before.outputs, stored, shapes.shapes.values(), strict=True))
    unwritten = shapes.join([_unwritten(buffer, array, before, shape) for buffer, array, shape in outputs])
    if all(buffer.dtype != DTYPES["e4m3"].long_name for buffer in before.outputs):  # its poison is a real NaN
        wrong |= unwritten & np.isnan(got)  # leftover poison is wrong even where NaN is right
    if not wrong.any():
        on_pass(got)
        return None
    return _describe_wrong(vector, allowed, got, wrong, unwritten & wrong)


def _overwritten(vector: TestVector, before: Frame, after: Array) -> Array:
    """Mark the elements that an overrun of each row would reach, going by the last row's.

    There it races with the next row's own write, and the card and the build decide which one wins.
    """
    shapes, masks = vector.op.output_shapes(vector.case), []
    for out, shape in zip(before.outputs, shapes.shapes.values(), strict=True):
        masks.append(mask := np.zeros(shape, bool))
        guard = slice(out.end_of_elements, out.end)
        changed = np.flatnonzero(before.data[guard] != after[guard]) // out.itemsize
        if (
            changed.size
            and changed[-1] < MAX_OVERRUN
            and shape == out.shape
            and out.view(after).flags.c_contiguous
        ):
            mask.reshape(-1, math.prod(shape[-1:]))[1:, : changed[-1] + 1] = True
    return shapes.join(masks)


def _is_large_and_dense(output: Buffer, after: Array) -> bool:
    """Such an output is judged where it lies, since copying gigabytes takes longer than judging them."""
    return output.size > CHUNK_ELEMENTS and output.view(after).flags.c_contiguous


def _restore(outputs: Sequence[Buffer], before: Frame, after: Array) -> None:
    for buffer in outputs:
        buffer.view(after)[...] = buffer.view(before.data)


def wrong_values(vector: TestVector, allowed: Interval, got: Array) -> Finding | None:
    """Judge an output that did not come from a guarded buffer."""
    with np.errstate(invalid="ignore"):
        wrong = outside(allowed, got)
    return _describe_wrong(vector, allowed, got, wrong, np.zeros_like(wrong)) if wrong.any() else None


def _describe_wrong(
    vector: TestVector, allowed: Interval, got: Array, wrong: Array, unwritten: Array
) -> Finding:
    shapes = vector.op.output_shapes(vector.case)
    wrong_in = {name: mask for name, mask in shapes.split(wrong).items() if mask.any()}
    name, *other_names = wrong_in
    mask = wrong_in[name]
    index = tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))
    element = element_name(name, index)
    others = f"; {np.count_nonzero(mask):,} of {mask.size:,} elements are wrong" if mask.size > 1 else ""
    if other_names:
        others += f"; also wrong: {', '.join(other_names)}"
    if shapes.split(unwritten)[name][index]:
        return Finding("unwritten", f"{element} was never written{others}", got, wrong, unwritten)
    allowed_range = _describe_range(vector.bounds_by_output(allowed)[name], index)
    message = f"{element} is {shapes.split(got)[name][index]:.9g}, {allowed_range}{others}"
    return Finding("wrong_value", message, got, wrong, unwritten)


def repeated(sample: Array, shape: tuple[int, ...]) -> Array:
    """Repeat a sample along each axis until it has this shape."""
    for axis, extent in enumerate(shape):
        if sample.shape[axis] != extent:
            sample = sample.take(np.arange(extent) % sample.shape[axis], axis=axis)
    return sample


def outside(allowed: Interval, got: Array) -> Array:
    """Mark the elements that the bounds reject."""
    if got.shape == allowed.answer.shape:
        return ~allowed.contains(got)
    # A long case: repeat the bounds over one chunk of whole periods, and use that for every chunk.
    period = len(allowed.answer)
    rows = min(len(got), period * max(1, CHUNK_ELEMENTS // (period * math.prod(got.shape[1:]))))
    bounds = [repeated(part, (rows, *got.shape[1:])) for part in (allowed.answer, allowed.low, allowed.high)]
    wrong = np.zeros(got.shape, bool)
    is_first_right = Interval(*bounds).contains(got[:rows]).all()
    for start in range(0, len(got), rows):
        chunk = got[start : start + rows]
        if is_first_right and np.array_equal(chunk, got[: len(chunk)]):
            continue
        wrong[start : start + rows] = ~Interval(*(part[: len(chunk)] for part in bounds)).contains(chunk)
    return wrong


def _unwritten(buffer: Buffer, raw: Array, before: Frame, shape: tuple[int, ...]) -> Array:
    if buffer.role == "inout":  # it did not start as poison
        return np.zeros(shape, bool)
    bits = f"u{raw.itemsize}"
    same = np.asarray(raw.view(bits) == buffer.view(before.data).view(bits))
    if same.shape == shape:
        return same
    blocks = math.gcd(raw.shape[-1], shape[-1])  # packed output: a value is unwritten with its whole block
    return np.asarray(same.reshape(*shape[:-1], blocks, -1).all(axis=-1).repeat(shape[-1] // blocks, axis=-1))


def _first_difference(before: Array, after: Array, *, skipping: Sequence[Buffer]) -> int | None:
    starts = [0, *(buffer.end_of_elements for buffer in skipping)]
    ends = [*(buffer.first_byte for buffer in skipping), len(before)]
    for first, end in zip(starts, ends, strict=True):
        for start in range(first, end, CHUNK_ELEMENTS):
            chunk = slice(start, min(start + CHUNK_ELEMENTS, end))
            if (differs := before[chunk] != after[chunk]).any():
                return start + int(np.argmax(differs))
    return None


def _misplaced_write(buffers: tuple[Buffer, ...], at: int) -> Finding:
    buffer = next(buffer for buffer in buffers if at < buffer.end)
    lowest_byte = buffer.start if buffer.view_strides else buffer.first_byte
    element = (at - lowest_byte) // buffer.itemsize
    past_end = (at - buffer.end_of_elements) // buffer.itemsize
    if element < 0:
        distance = counted(-element, "element")
        return Finding("stray_write", f"wrote {distance} before the start of {buffer.name}")
    if past_end >= 0:
        where = f"{counted(past_end, 'element')} beyond the end" if past_end else "just past the end"
        return Finding("stray_write", f"wrote {where} of {buffer.name}, whose shape is {buffer.shape}")
    if buffer.view_strides:
        return Finding("changed_input", f"changed its input {buffer.name}")
    (row, col), cols = divmod(element, buffer.stride), math.prod(buffer.shape[-1:])
    if col >= cols:
        return Finding("stray_write", f"wrote into the padding after row {row} of {buffer.name}")
    index = tuple(int(i) for i in np.unravel_index(row * cols + col, buffer.shape))
    return Finding("changed_input", f"changed its input {element_name(buffer.name, index)}")


def element_name(name: str, index: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def _describe_range(allowed: Interval, index: tuple[int, ...]) -> str:
    at = tuple(i % extent for i, extent in zip(index, allowed.answer.shape, strict=True))
    low, high = f"{allowed.low[at]:.9g}", f"{allowed.high[at]:.9g}"
    if max(abs(allowed.low[at]), abs(allowed.high[at])) < 1e-30 and allowed.answer[at] == 0:
        return "should be 0"
    return f"should be {low}" if low == high else f"allowed {low} to {high}"
