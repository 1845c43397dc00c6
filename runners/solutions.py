"""Inputs and their bounds, as they cross from the process that computed them."""

from collections.abc import Sequence
from dataclasses import replace

from gate.engine.cases import Case
from gate.engine.ops.base import Inputs
from gate.engine.problems import TestVector, VectorFactory
from gate.reference.floats import Array, Interval
from gate.reference.precision import Precision
from gate.runners import wire

_PARTS = ("answer", "low", "high")


def as_arrays(inputs: Inputs, intervals: Sequence[Interval]) -> dict[str, Array]:
    return inputs | {f"{i}.{part}": getattr(one, part) for i, one in enumerate(intervals) for part in _PARTS}


def from_arrays(arrays: dict[str, Array], intervals: int) -> tuple[Inputs, list[Interval]]:
    bounds = [Interval(*(arrays.pop(f"{index}.{part}") for part in _PARTS)) for index in range(intervals)]
    return arrays, bounds


def packed(solved: Sequence[TestVector]) -> tuple[wire.Message, Array]:
    described, payload = wire.pack(
        {
            f"{index}/{name}": array
            for index, vector in enumerate(solved)
            for name, array in as_arrays(vector.inputs, list(vector.intervals.values())).items()
        }
    )
    listed = [[vars(vector.case), [vars(one) for one in vector.intervals]] for vector in solved]
    return {"problems": listed, "arrays": described}, payload


def unpacked(message: wire.Message, payload: Array, vectors: VectorFactory) -> list[TestVector]:
    own_arrays: list[dict[str, Array]] = [{} for _ in message["problems"]]
    for key, array in wire.unpack(message["arrays"], payload).items():
        index, _, name = key.partition("/")
        own_arrays[int(index)][name] = array
    solved = []
    for (case, precisions), arrays in zip(message["problems"], own_arrays, strict=True):
        inputs, bounds = from_arrays(arrays, len(precisions))
        intervals = dict(zip((Precision(**wire.with_tuples(p)) for p in precisions), bounds, strict=True))
        solved.append(replace(vectors.given(Case(**case), inputs), intervals=intervals))
    return solved
