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
from gate.engine.ops.base import Inputs, stored_shape
from gate.engine.records import Record
from gate.reference.floats import Array

REPEATS_OF_A_FLAKE = 50
MAX_UNPACKED_BYTES = 1 << 30
MAX_DIMENSION = 1 << 33
MAX_OUTPUT_ELEMENTS = 1 << 20
_OUTPUT = "failed.out"  # an input's name has no such prefix
_ARCHIVE_MAGIC = re.compile(rb"\x1f\x8b|\xfd7zXZ|7z\xbc\xaf|BZh|\x28\xb5\x2f\xfd|(?!PK).{257}ustar", re.S)


class InconsistentCase(UsageError):
    """A saved case's arrays do not fit its own description."""


class FailureEnvironment(Record):
    """The code and the device on which a case failed. Each is empty where it is not known."""

    commit: str = Field("", pattern=r"^[0-9a-f]{0,64}$")
    dirty: bool = False
    changes: str = ""  # a hash of the uncommitted changes
    library: str = ""  # the version of the code under test, where that reports one
    card: str = ""
    driver: str = ""
    compiler: str = ""


class Symptom(Record):
    """How a case failed, beyond the kind. A known failure that pins the case must fail the same way."""

    is_steady: bool  # it failed the same way each time; if not, the symptom is not checked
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
    # These describe the latest failure, and do not affect the file's name.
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

    def series(self, factory: VectorFactory) -> VectorSeries:
        return VectorSeries(self.vectors(factory), REPEATS_OF_A_FLAKE if self.origin.flaky else 1)

    def vectors(self, factory: VectorFactory) -> list[TestVector]:
        """Check the arrays against their cases, and pair them up."""
        vectors = [_vector(factory, *pair) for pair in zip(self.origin.cases, self.inputs, strict=True)]
        shape = factory.op.output_shapes(self.case).joined_shape
        if self.output is not None and (self.output.shape != shape or self.output.dtype.kind not in "fiu"):
            raise InconsistentCase(f"its output is not numbers of shape {shape}")
        return vectors


def _vector(factory: VectorFactory, case: Case, inputs: Inputs) -> TestVector:
    op, fmt, steps = factory.op, factory.fmt, factory.steps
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
        # A suite's parameter may size an axis, so it must be one of the op's own values or of their type.
        kinds = {type(known) for known in op.params[name]}
        if type(value) not in kinds and not (isinstance(value, int | float) and float in kinds):
            raise InconsistentCase(f"its {name} is {value!r}, not a value like {op.params[name][0]!r}")
    for name, tensor in op.inputs.items():
        shape, dtype = tensor.layout(op.sample(case), fmt)
        shape = stored_shape(shape, case)
        if name not in inputs or (inputs[name].shape, inputs[name].dtype) != (shape, np.dtype(dtype.storage)):
            raise InconsistentCase(f"its array {name} is not {dtype.storage} of shape {shape}")
    return factory.given(case, {name: inputs[name] for name in op.inputs})


def save(folder: Path, saved: SavedCase) -> Path:
    """Write the case under a name that follows from its content."""
    arrays: dict[str, Any] = {}
    for index, inputs in enumerate(saved.inputs):
        prefix = "" if index == len(saved.inputs) - 1 else f"before{index}."
        arrays |= {prefix + name: array for name, array in inputs.items()}
    identity = saved.origin.model_copy(update={"failed_in": None, "symptom": None})
    digest = hashlib.sha256(identity.digest.encode())
    for array in arrays.values():
        digest.update(array.tobytes())
    if saved.output is not None and saved.output.size <= MAX_OUTPUT_ELEMENTS:
        arrays[_OUTPUT] = saved.output
    arrays["origin"] = np.frombuffer(saved.origin.model_dump_json().encode(), np.uint8)
    path = folder / f"{saved.origin.kernel}-{saved.case.type}-{digest.hexdigest()[:8]}.npz"
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        np.savez_compressed(file, **arrays)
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
        problem = error.errors()[0]
        if problem["loc"] == ("format",):
            raise UsageError(f"{path} has format {problem['input']!r}; upgrade gate to read it") from None
        where = ".".join(map(str, problem["loc"])) or "origin"
        raise UsageError(f"{path} is not a saved case: {where}: {problem['msg']}") from None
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
        if _ARCHIVE_MAGIC.match(file.read(262)):
            raise ValueError("it is an archive; unpack it, and name the .npz file inside")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if inside := next((name for name in names if name.endswith(".npz")), None):
            raise ValueError(f"it is an archive; unpack it, and name {inside!r}")
        if not all(name.endswith(".npy") for name in names):
            raise ValueError("it is an archive with no .npz file in it")
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB")
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
            for name in names
        }
