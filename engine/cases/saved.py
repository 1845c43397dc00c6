"""Saved cases: `.npz` files that hold a failure's input itself, since a seed may change its meaning."""

import hashlib
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, ValidationError

from gate.engine.case import Case
from gate.engine.cases.vectors import TestVector, VectorFactory, VectorSeries
from gate.engine.errors import FindingKind, UsageError
from gate.engine.files import replacing
from gate.engine.ops.base import Inputs
from gate.engine.records import Record
from gate.reference.floats import Array

REPEATS_OF_A_FLAKE = 50
MAX_UNPACKED_BYTES = 1 << 30
MAX_DIMENSION = 1 << 33
MAX_OUTPUT_ELEMENTS = 1 << 20
_OUTPUT = "failed.out"  # an input's name has no such prefix
_PACKED = re.compile(rb"\x1f\x8b|\xfd7zXZ|7z\xbc\xaf|BZh|\x28\xb5\x2f\xfd|(?!PK).{257}ustar", re.S)


class InconsistentCase(UsageError):
    """A saved case's arrays do not fit its own description."""


class FailureEnvironment(Record):
    """The code and the device that a case met. Each is empty where it is not known."""

    commit: str = Field("", pattern=r"^[0-9a-f]{0,64}$")
    dirty: bool = False
    changes: str = ""  # a hash of the uncommitted changes
    library: str = ""  # the version of the code under test, where that reports one
    card: str = ""
    driver: str = ""
    compiler: str = ""


class Symptom(Record):
    """How a case failed, beyond the kind. A known failure that pins the case is held to it."""

    is_steady: bool  # it failed alike each time; if not, there is nothing to hold it to
    error_names: list[str] = []
    exception: str = Field("", max_length=4000)


class Origin(Record):
    """Where a saved case failed."""

    format: Literal[1]
    suite: str  # a path from the project's root, or a module's name
    kernel: str
    backend: str
    kind: FindingKind
    flaky: bool = False
    sanitizer: str = ""  # the tool that found the fault, if one did
    cases: list[Case]  # run in order; the last one failed
    # These are of the latest failure, and have no part in the file's name.
    failed_in: FailureEnvironment | None = None
    symptom: Symptom | None = None


@dataclass(frozen=True)
class SavedCase:
    origin: Origin
    inputs: list[Inputs]
    output: Array | None = None  # the values that the last case gave

    @property
    def case(self) -> Case:
        return self.origin.cases[-1]

    def series(self, maker: VectorFactory) -> VectorSeries:
        return VectorSeries(self.vectors(maker), REPEATS_OF_A_FLAKE if self.origin.flaky else 1)

    def vectors(self, maker: VectorFactory) -> list[TestVector]:
        """Check the arrays against their cases, and pair them up."""
        vectors = [_vector(maker, *pair) for pair in zip(self.origin.cases, self.inputs, strict=True)]
        shape = tuple(getattr(self.case, axis) for axis in maker.op.out.axes)
        if self.output is not None and (self.output.shape != shape or self.output.dtype.kind not in "fiu"):
            raise InconsistentCase(f"its output is not numbers of shape {shape}")
        return vectors


def _vector(maker: VectorFactory, case: Case, inputs: Inputs) -> TestVector:
    op, fmt, steps = maker.op, maker.fmt, maker.steps
    if (
        (case.op, case.type) != (op.name, fmt.name)
        or case.shape.keys() != steps.keys()
        or case.params.keys() != op.params.keys()
        or case.seed < 0
    ):
        raise InconsistentCase(f"its case ({case}) does not describe a {op.name}")
    for dim, size in case.shape.items():
        if not 0 < size <= MAX_DIMENSION or size % steps[dim]:
            raise InconsistentCase(f"its {dim} is {size}, which is not a positive multiple of {steps[dim]}")
    for name, value in case.params.items():
        if isinstance(value, str) != isinstance(op.params[name][0], str):
            raise InconsistentCase(f"its {name} is {value!r}, unlike {op.params[name][0]!r}")
    for name, tensor in op.inputs.items():
        shape, dtype = tensor.layout(op.sample(case), fmt)
        if name not in inputs or (inputs[name].shape, inputs[name].dtype) != (shape, np.dtype(dtype)):
            raise InconsistentCase(f"its array {name} is not {dtype} of shape {shape}")
    return maker.given(case, {name: inputs[name] for name in op.inputs})


def save(folder: Path, saved: SavedCase) -> Path:
    """Write the case under a name that follows from its content."""
    arrays: dict[str, Any] = {
        f"{'' if inputs is saved.inputs[-1] else f'before{index}.'}{name}": array
        for index, inputs in enumerate(saved.inputs)
        for name, array in inputs.items()
    }
    lasting = saved.origin.model_copy(update={"failed_in": None, "symptom": None})
    digest = hashlib.sha256(lasting.digest.encode())
    for array in arrays.values():
        digest.update(array.tobytes())
    if saved.output is not None and saved.output.size <= MAX_OUTPUT_ELEMENTS:
        arrays[_OUTPUT] = saved.output
    path = folder / f"{saved.origin.kernel}-{saved.case.type}-{digest.hexdigest()[:8]}.npz"
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        np.savez_compressed(
            file, **arrays, origin=np.frombuffer(saved.origin.model_dump_json().encode(), np.uint8)
        )
    return path


def load(path: Path) -> SavedCase:
    try:
        arrays = _read_arrays(path)
        if "origin" not in arrays:
            raise ValueError("it has no 'origin' entry")
        origin = Origin.model_validate_json(arrays.pop("origin").tobytes())
        if not origin.cases:
            raise ValueError("it holds no case")
    except ValidationError as error:
        vector = error.errors()[0]
        if vector["loc"] == ("format",):
            raise UsageError(f"{path} has format {vector['input']!r}; upgrade gate to read it") from None
        where = ".".join(map(str, vector["loc"])) or "origin"
        raise UsageError(f"{path} is not a saved case: {where}: {vector['msg']}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} is not a saved case: {error}") from None
    prefixes = [f"before{index}" for index in range(len(origin.cases) - 1)] + [""]
    named = [(*name.rpartition(".")[::2], array) for name, array in arrays.items()]
    inputs = [{n: array for p, n, array in named if p == prefix} for prefix in prefixes]
    return SavedCase(origin, inputs, arrays.get(_OUTPUT))


def _read_arrays(path: Path) -> Inputs:
    with path.open("rb") as file:
        if _PACKED.match(file.read(262)):
            raise ValueError("it is an archive; unpack it, and name the .npz file inside")
    with zipfile.ZipFile(path) as archive:
        if others := [name for name in archive.namelist() if not name.endswith(".npy")]:
            inside = next((name for name in others if name.endswith(".npz")), None)
            raise ValueError(
                f"it is an archive; unpack it, and name {inside!r}"
                if inside
                else "it is an archive with no .npz file in it"
            )
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB")
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
            for name in archive.namelist()
        }
