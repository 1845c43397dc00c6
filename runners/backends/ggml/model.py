"""Running a model in llama.cpp, inside a worker, and copying out each node's inputs and result."""

import ctypes
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_int32, c_void_p
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gate.engine.errors import InfrastructureError, UsageError
from gate.reference.dtypes import DTYPES
from gate.reference.floats import Array
from gate.runners.backends.ggml.devices import GgmlDevice
from gate.runners.backends.ggml.library import GgmlTensor, Library, text

TEXT = b"A GPU kernel is correct if it gives the right answer for each shape, on each card, with each driver."
PROMPT_TOKENS, DECODE_STEPS = 17, 3  # the prompt is longer than any kernel for few tokens takes, and odd
MAX_TENSOR_BYTES = 64 << 20  # of one input or result, after sampling
SAMPLED_BYTES, MIN_ROWS, MAX_ROWS, BANDS = 1 << 20, 16, 256, 4  # the sample of a product's weights
BATCH_BYTES = 8 << 20
_VIEWS = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")  # these compute nothing
_ON_NODE = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)


@dataclass(frozen=True)
class ModelNode:
    """Its arrays go beside it, named by each source's number and "out". They have four axes."""

    step: int  # 0 is the prompt
    name: str
    op: str
    op_params: list[int]
    types: dict[str, str]  # of each array
    shapes: dict[str, list[int]]  # of each tensor, before any sampling
    on_host: bool  # the CPU computed it
    problem: str = ""  # why it has no arrays


class _Unreadable(Exception):
    pass


@dataclass
class ModelRun:
    """llama.cpp runs in a thread of its own, and waits at each node until the last ones have been taken."""

    library: Library
    entry: GgmlDevice
    path: str
    threads: int
    _nodes: queue.Queue[tuple[ModelNode, dict[str, Array]] | Exception | None] = field(
        default_factory=lambda: queue.Queue(1)
    )
    _step: int = -1
    _pending: tuple[ModelNode, dict[str, Array], Array | None] | None = None

    def batches(self) -> Iterator[list[tuple[ModelNode, dict[str, Array]]]]:
        threading.Thread(target=self._run, daemon=True).start()
        batch, nbytes = [], 0
        while (item := self._nodes.get()) is not None:
            if isinstance(item, Exception):
                raise item
            batch.append(item)
            if (nbytes := nbytes + sum(array.nbytes for array in item[1].values())) > BATCH_BYTES:
                yield batch
                batch, nbytes = [], 0
        yield batch

    def _run(self) -> None:
        try:
            self._decode()
            self._nodes.put(None)
        except Exception as error:
            self._nodes.put(error)

    def _decode(self) -> None:
        llama, on_node = _compiled(self.library), _ON_NODE(self._on_node)
        device = None if self.entry.device.kind == "cpu" else self.entry.handle
        if not (context := llama.gate_open(os.fsencode(self.path), device, self.threads, on_node)):
            raise UsageError(f"this llama.cpp cannot load {Path(self.path).name}")
        tokens = (c_int32 * len(TEXT))()
        if llama.gate_tokenize(context, TEXT, len(TEXT), tokens) <= 0:
            raise UsageError(f"the tokenizer of {Path(self.path).name} does not take English text")
        steps = [tokens[:PROMPT_TOKENS], *([token] for token in tokens[PROMPT_TOKENS:][:DECODE_STEPS])]
        for step, chosen in enumerate(steps):
            self._step = step
            if status := llama.gate_decode(context, (c_int32 * len(chosen))(*chosen), len(chosen)):
                raise InfrastructureError(f"llama_decode returned {status}")

    def _on_node(self, address: int, is_before: bool, _: object) -> bool:
        """Inputs are read beforehand, since the result may take their place."""
        try:
            tensor = GgmlTensor.from_address(address)
            op = text(self.library.api.op_desc(tensor))
            if is_before:
                is_wanted = self._step >= 0 and op not in _VIEWS and self._is_computed(tensor)
                self._pending = self._before(tensor, op) if is_wanted else None
                return is_wanted
            if self._pending:
                self._nodes.put(self._after(tensor, *self._pending))
        except Exception as error:  # ctypes would only print it
            self._nodes.put(error)
        return True

    def _is_computed(self, tensor: GgmlTensor) -> bool:
        """A graph may hold branches that are switched off, and tensors with no elements."""
        return all(tensor.shape) and tensor.flags & self._compute_flag == self._compute_flag

    @cached_property
    def _compute_flag(self) -> int:
        return self.library.constant("GGML_TENSOR_FLAG_COMPUTE") or 0

    def _before(self, tensor: GgmlTensor, op: str) -> tuple[ModelNode, dict[str, Array], Array | None]:
        api, addresses = self.library.api, tensor.src[:1] if op == "CPY" else tensor.src
        sources = {str(at): GgmlTensor.from_address(src) for at, src in enumerate(addresses) if src}
        tensors = sources | {"out": tensor}
        node = ModelNode(
            step=self._step,
            name=text(tensor.name),
            op=op,
            op_params=list(tensor.op_params),
            types={key: text(api.type_name(each.type)).upper() for key, each in tensors.items()},
            shapes={key: list(each.shape) for key, each in tensors.items()},
            on_host=self.entry.device.kind == "cpu" or api.backend_buffer_is_host(tensor.root.buffer),
        )
        try:
            arrays = {key: self._read(source) for key, source in sources.items() if key != "0"}
            rows = self._sampled_rows(sources["0"]) if op in ("MUL_MAT", "MUL_MAT_ID") else None
            if op == "GET_ROWS" and sources["0"].shape[:2] == (1, 1):  # only the rows that it takes
                taken, arrays["1"][...] = np.unique(arrays["1"], return_inverse=True)
                return node, arrays | {"0": self._read(sources["0"], taken)}, None
            return node, arrays | ({"0": self._read(sources["0"], rows)} if "0" in sources else {}), rows
        except _Unreadable as problem:
            return replace(node, problem=str(problem)), {}, None

    def _after(
        self, tensor: GgmlTensor, node: ModelNode, arrays: dict[str, Array], rows: Array | None
    ) -> tuple[ModelNode, dict[str, Array]]:
        try:
            out = {} if node.problem else {"out": self._read(tensor)}
        except _Unreadable as problem:
            return replace(node, problem=str(problem)), {}
        return node, arrays | {key: array if rows is None else array[..., rows] for key, array in out.items()}

    def _sampled_rows(self, weights: GgmlTensor) -> Array:
        """A few bands of rows, the first and the last among them."""
        rows, row_bytes = weights.ne[1], self.library.api.nbytes(weights) // weights.ne[1]
        width = min(max(SAMPLED_BYTES // row_bytes, MIN_ROWS), MAX_ROWS) // BANDS
        if rows <= width * BANDS:
            return np.arange(rows)
        return np.unique(np.linspace(0, rows - width, BANDS).astype(int)[:, None] + np.arange(width))

    def _read(self, tensor: GgmlTensor, rows: Array | None = None) -> Array:
        """Its elements, or for a quantised type its rows of bytes."""
        api, name = self.library.api, self.library.type_names.get(tensor.type)
        if name is None:
            raise _Unreadable(f"gate does not know the type {text(api.type_name(tensor.type))}")
        layout, nbytes = self.library.types[name], api.nbytes(tensor)
        rows = np.arange(tensor.ne[1]) if rows is None else rows
        shape = (*tensor.shape[:3], tensor.ne[0] // layout.block, layout.block_bytes)
        if nbytes // tensor.ne[1] * len(rows) > MAX_TENSOR_BYTES:
            raise _Unreadable(f"it has a tensor of over {MAX_TENSOR_BYTES >> 20} MiB")
        data = self._in_the_file(tensor)
        if data is None:
            data = np.empty(nbytes, np.uint8)  # a page takes no memory until it is written
            for start, count in _spans(tensor, rows, nbytes):
                api.backend_tensor_get(tensor, data[start:].ctypes.data, start, count)
        blocks = np.ndarray(shape, np.uint8, data, 0, (*tensor.nb[::-1], 1))[:, :, rows]
        stored = np.ascontiguousarray(blocks).reshape(*blocks.shape[:3], -1)
        return stored.view(DTYPES[name.lower()].storage) if name.lower() in DTYPES else stored

    def _in_the_file(self, tensor: GgmlTensor) -> Array | None:
        """The bytes of weights that the CPU has repacked, and so cannot give back."""
        root = tensor.root
        if self.entry.device.kind != "cpu" or self.library.api.backend_buffer_is_host(root.buffer):
            return None
        if text(root.name) not in self._file:
            raise _Unreadable("its repacked weights are not in the model's file")
        return self._file[text(root.name)].reshape(-1).view(np.uint8)[tensor.view_offs :]

    @cached_property
    def _file(self) -> dict[str, Array]:
        import gguf

        return {tensor.name: tensor.data for tensor in gguf.GGUFReader(self.path).tensors}


def _spans(tensor: GgmlTensor, rows: Array, nbytes: int) -> Iterator[tuple[int, int]]:
    """The start and length of each run of bytes that holds some of these rows."""
    if nbytes <= SAMPLED_BYTES or len(rows) == tensor.ne[1] or tensor.nb[0] > tensor.nb[1]:
        yield 0, nbytes
        return
    for i3, i2 in np.ndindex(tensor.shape[:2]):
        for band in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
            start = i3 * tensor.nb[3] + i2 * tensor.nb[2] + int(band[0]) * tensor.nb[1]
            yield start, min(len(band) * tensor.nb[1], nbytes - start)


def _compiled(library: Library) -> Any:
    build = library.build
    llama = min(build.main.parent.glob("libllama.*"), default=None)
    headers = [build.header(name) for name in ("llama.h", "ggml.h")]
    if not llama:
        raise UsageError(f"--model needs libllama beside {build.main.name}: build the target llama too")
    if not all(headers):
        raise UsageError("--model needs llama.h and ggml.h, in the build's source tree or install prefix")
    if not (compiler := shutil.which("cc")):
        raise UsageError("--model needs a C compiler, cc, to read the build's headers")
    with tempfile.TemporaryDirectory() as folder:
        made, source = Path(folder, "model.so"), Path(__file__).with_suffix(".c")
        includes = [f"-I{header.parent}" for header in headers if header]
        command = [compiler, "-shared", "-fPIC", "-Werror=implicit", *includes, source, llama, "-o", made]
        compiled = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if compiled.returncode:
            raise UsageError(f"this llama.h has an API that gate does not know:\n{compiled.stderr[:2000]}")
        ctypes.CDLL(str(llama))  # by its path, so that the loader does not find another build's
        functions = ctypes.CDLL(str(made))
    functions.gate_open.restype = c_void_p
    functions.gate_open.argtypes = [c_char_p, c_void_p, c_int, _ON_NODE]
    functions.gate_tokenize.argtypes = [c_void_p, c_char_p, c_int, c_void_p]
    functions.gate_decode.argtypes = [c_void_p, c_void_p, c_int]
    return functions
