"""Two other ways to test a kernel, run through gate's workers so that only the method differs.

Both compare with the exact answer, where the originals compare with another implementation. A kernel's
declared limits and layouts apply to them too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

import gguf
import numpy as np
from peers_shapes import SHAPES

from gate.engine.case import SMOKE, Case
from gate.engine.cases.guarded_buffers import Frame
from gate.engine.cases.vectors import TestVector, VectorFactory
from gate.engine.judging.judge import repeated
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.reference.block_formats import Format
from gate.reference.floats import Array, rounded
from gate.reference.precision import Precision


class Peer(Protocol):
    def cases(self, vectors: VectorFactory, seed: int, count: int) -> Iterator[Case]:
        """`count` is the number of cases that gate plans."""

    def vector(self, subject: KernelUnderTest, case: Case) -> TestVector: ...

    def background(self, nbytes: int, seed: int) -> Array:
        """The bytes that lie around the arrays, and in the output before the call."""

    def failure(self, precision: Precision, vector: TestVector, before: Frame, after: Array) -> str | None:
        """Why this method rejects the output, if it does."""


def _encode(fmt: Format, values: Array) -> Array:
    flat = values.astype(np.float32).reshape(1, -1)
    packed = gguf.quantize(flat, gguf.GGMLQuantizationType[fmt.name])
    return packed.view(np.uint8).reshape(*values.shape[:-1], -1)


def _got_and_expected(
    precision: Precision, vector: TestVector, before: Frame, after: Array
) -> tuple[Array, Array]:
    got = vector.output_values([out.view(after) for out in before.outputs]).astype(np.float64)
    expected = vector.accepts(precision).answer
    if vector.op.outputs["out"].dtype == "packed":
        expected = vector.fmt.decode(_encode(vector.fmt, expected))
    return got, repeated(expected, got.shape)


class BackendOps:
    """test-backend-ops: fixed shapes, uniform values, sentinels and one normalised squared error."""

    LIMITS = {"matmul": 5e-4, "moe": 5e-4, "attention": 5e-4, "softmax": 1e-6, "convert": 1e-6}
    DEFAULT_LIMIT = 1e-7
    RANGES = {"gelu": 150, "silu": 150, "convert": 150, "quantize": 150, "rms_norm": 10}  # others have 1
    CONTEXT = 512  # rope positions lie below it

    def cases(self, vectors: VectorFactory, seed: int, count: int) -> Iterator[Case]:
        op, fmt = vectors.op, vectors.fmt
        defaults = {name: values[0] for name, values in op.params.items()}
        for index, shape in enumerate(SHAPES[op.name](fmt)):
            sizes = dict(zip(vectors.steps, shape.sizes, strict=True))
            if not any(sizes[dim] % step for dim, step in vectors.steps.items()):
                params = defaults | shape.params
                yield Case(op.name, fmt.name, sizes, params, shape.layout, "ordinary", seed << 16 | index)

    def vector(self, subject: KernelUnderTest, case: Case) -> TestVector:
        return self._uniform(subject.vectors, case)

    @classmethod
    @lru_cache(maxsize=128)  # kernels of one op and type share their test vectors
    def _uniform(cls, vectors: VectorFactory, case: Case) -> TestVector:
        op, fmt, rng = vectors.op, vectors.fmt, np.random.default_rng(case.seed)
        sample, reach = op.sample(case), cls.RANGES.get(case.op, 1)
        inputs = op.fill(sample, fmt, rng)  # kept for expert ids, and for types that gguf cannot encode
        for name, tensor in op.inputs.items():
            shape = tensor.shape(sample)
            if name == "mask":
                inputs[name] = _attention_mask(*shape, rng)
            elif name == "positions":
                inputs[name] = rng.integers(0, cls.CONTEXT, shape, np.int32)
            elif tensor.is_float:
                inputs[name] = rng.uniform(-reach, reach, shape).astype(np.float32)
            elif tensor.dtype == "packed" and not fmt.name.endswith("_K") and not fmt.name.startswith("IQ"):
                inputs[name] = _encode(fmt, rng.uniform(-1, 1, shape))
        return vectors.given(case, inputs)

    def background(self, nbytes: int, seed: int) -> Array:
        return (2 * np.random.default_rng(seed).random(nbytes // 4, np.float32) - 1).view(np.uint8)

    def failure(self, precision: Precision, vector: TestVector, before: Frame, after: Array) -> str | None:
        for buffer in before.buffers:
            for sentinel in (
                slice(buffer.end_of_elements, buffer.end),
                slice(buffer.start - 1024, buffer.start),
            ):
                if not np.array_equal(before.data[sentinel], after[sentinel]):
                    return "sentinel mismatch"
        got, expected = _got_and_expected(precision, vector, before, after)
        if not np.isfinite(got).all():
            return "NaN or infinity"
        error = np.square(got - expected).sum() / max(np.square(expected).sum(), 1e-100)
        limit = self.LIMITS.get(vector.op.name, self.DEFAULT_LIMIT)
        if vector.op.name == "quantize":  # its estimate of one code that is off by one
            limit = (1 / 64) ** 2 / (0.25 * got.size)
        return f"NMSE {error:.3g} > {limit:.3g}" if error > limit else None


def _attention_mask(batch: int, keys: int, rng: np.random.Generator) -> Array:
    """Uniform float16 values, with about a fifth of the area in patches of zero or -inf."""
    mask = rng.uniform(-1, 1, (batch, keys)).astype(np.float16).astype(np.float32)
    for _ in range(int(0.2 * mask.size / (64 * 128))):
        row, col = rng.integers(batch), rng.integers(keys)
        mask[row : row + 64, col : col + 128] = rng.choice([0, -np.inf])
    return mask


@dataclass(frozen=True)
class Tolerance:
    relative: float
    absolute: float = 1e-5


class Allclose:
    """Random shapes, ordinary values and zeroed buffers, at torch.testing.assert_close's tolerances."""

    # PyTorch has none for TF32 or int8, which get those of the nearest type.
    TOLERANCES = {"f32": Tolerance(1.3e-6)}
    TOLERANCES |= dict.fromkeys(["f16", "tf32"], Tolerance(1e-3))
    TOLERANCES |= dict.fromkeys(["bf16", "int8", "q8_1"], Tolerance(1.6e-2))

    def cases(self, vectors: VectorFactory, seed: int, count: int) -> Iterator[Case]:
        op, steps, rng = vectors.op, vectors.steps, np.random.default_rng(seed)
        usual = {name: [v for v in values if v not in op.opt_in] for name, values in op.params.items()}
        while count:
            shape = {
                dim.name: int(rng.integers(dim.high // steps[dim.name]) + 1) * steps[dim.name]
                for dim in op.dims
            }
            if math.prod(shape.values()) <= 4 * SMOKE.max_work:
                count -= 1
                params = {name: values[rng.integers(len(values))] for name, values in usual.items()}
                values = "causal" if op.name == "attention" and count % 2 else "ordinary"
                yield Case(op.name, vectors.fmt.name, shape, params, profile=values, seed=seed << 16 | count)

    def vector(self, subject: KernelUnderTest, case: Case) -> TestVector:
        """A test of a float16 kernel starts from float16 tensors."""
        vector, operands = subject.vectors.of(case), subject.kernel.precision(case).operands
        narrow = next((kind for kind in ("bf16", "f16") if kind in operands), None)
        if narrow is None:
            return vector
        floats = {name: array for name, array in vector.inputs.items() if array.dtype == np.float32}
        held = {name: rounded(array, narrow).astype(np.float32) for name, array in floats.items()}
        return subject.vectors.given(case, vector.inputs | held)

    def background(self, nbytes: int, seed: int) -> Array:
        return np.zeros(nbytes, np.uint8)

    def failure(self, precision: Precision, vector: TestVector, before: Frame, after: Array) -> str | None:
        kinds = [*precision.operands, precision.accumulate]
        if vector.op.outputs["out"].dtype == "typed":
            kinds.append(vector.fmt.name.lower())
        tolerance = max((self.TOLERANCES[kind] for kind in kinds), key=lambda limit: limit.relative)
        got, expected = _got_and_expected(precision, vector, before, after)
        close = np.isclose(got, expected, tolerance.relative, tolerance.absolute)
        return None if close.all() else f"{np.count_nonzero(~close)} of {close.size} elements are not close"


def unpoisoned_buffer(peer: Peer, vector: TestVector) -> Frame:
    """The test vector's guarded buffer, with the peer's background in place of poison."""
    poisoned = vector.frame()
    data = peer.background(len(poisoned.data), vector.case.seed)
    for buffer in poisoned.buffers[:-1]:
        buffer.view(data)[...] = buffer.view(poisoned.data)
    return replace(poisoned, data=data)


PEERS: dict[str, Peer] = {"test-backend-ops": BackendOps(), "allclose": Allclose()}
