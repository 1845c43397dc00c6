"""What the bundled kernels are measured against on a CUDA card: a streaming read, and cuBLAS in float16.

Both are timed as gate times a kernel, on rotating buffers, and both have their answers checked.
"""

import ctypes
import statistics
from functools import partial
from itertools import product

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from gate.runners.backends.cuda.timers import GraphTimer
from gate.runners.backends.sampling import copies_for, sample

# It counts the vectors whose words fold to a given one: no load can be dropped, and few threads write.
STREAM = r"""
extern "C" __global__ void stream(const uint4* __restrict__ data, size_t count, unsigned sought, int* found) {
    size_t first = size_t(blockIdx.x) * blockDim.x * LOADS + threadIdx.x;
    uint4 got[LOADS] = {};
    for (int i = 0; i < LOADS; i++) if (first + i * blockDim.x < count) got[i] = data[first + i * blockDim.x];
    int matches = 0;
    for (int i = 0; i < LOADS; i++) matches += (got[i].x ^ got[i].y ^ got[i].z ^ got[i].w) == sought;
    if (matches) atomicAdd(found, matches);
}
"""
STREAM_LOADS, STREAM_THREADS = (1, 4, 8), (256, 512)  # the fastest pair counts

# From cublas_api.h and library_types.h.
PLAIN, TRANSPOSED, FLOAT16, COMPUTE_FLOAT32, DEFAULT_ALGORITHM = 0, 1, 2, 68, -1
WORKSPACE_BYTES = 32 << 20  # what cuBLAS asks for on Hopper


class Peers:
    def __init__(self, device, effort):
        cupy.cuda.Device(device.index).use()
        self._device, self._effort = device, effort
        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle, self._workspace = ctypes.c_void_p(), cupy.empty(WORKSPACE_BYTES, np.uint8)
        self._call("cublasCreate_v2", ctypes.byref(self._handle))

    def cublas_version(self):
        self._call("cublasGetVersion_v2", self._handle, ctypes.byref(version := ctypes.c_int()))
        return f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"

    def streaming_s(self, nbytes):
        """The time to read `nbytes` random bytes once."""
        count, found = nbytes // 16, cupy.zeros(1, np.int32)
        data = cupy.frombuffer(np.random.default_rng(0).bytes(16 * count), np.uint32).reshape(count, 4)
        folded = data[:, 0] ^ data[:, 1] ^ data[:, 2] ^ data[:, 3]
        sought, times = np.uint32(folded[-1].item()), []
        copies = [data.copy() for _ in range(copies_for(nbytes, self._device))]
        for loads, threads in product(STREAM_LOADS, STREAM_THREADS):
            kernel = cupy.RawKernel(STREAM, "stream", options=(f"-DLOADS={loads}",))
            launch = partial(kernel, (-(-count // (loads * threads)),), (threads,))
            calls = [partial(launch, (copy, np.uint64(count), sought, found)) for copy in copies]
            found.fill(0)
            calls[0]()
            if found.item() != (folded == sought).sum().item():
                raise SystemExit("the streaming kernel did not read all of its data")
            times.append(self._seconds(calls))
        return min(times)

    def cublas_s(self, vector):
        """The time of the test vector's product, with both operands and the result in float16."""
        case = vector.case
        w = _repeated(vector.fmt.decode(vector.inputs["w"]), case.rows)
        x, out = _repeated(vector.inputs["x"], case.batch), cupy.zeros((case.batch, case.rows), np.float16)
        copies = copies_for(w.nbytes + x.nbytes + out.nbytes, self._device)
        calls = [partial(self._multiply, w.copy(), x.copy(), out.copy()) for _ in range(copies)]
        self._multiply(w, x, out)
        expected = x[-8:].get().astype(np.float64) @ w[-64:].get().astype(np.float64).T
        if not np.abs(out[-8:, -64:].get() - expected).max() < 2**-8 * np.abs(expected).max():
            raise SystemExit("cuBLAS did not compute the product")
        return self._seconds(calls)

    def _multiply(self, w, x, out):
        def matrix(array):
            return ctypes.c_void_p(array.data.ptr), FLOAT16, array.shape[1]

        one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
        workspace = ctypes.c_void_p(self._workspace.data.ptr), ctypes.c_size_t(WORKSPACE_BYTES)
        shape = (TRANSPOSED, PLAIN, len(w), len(x), w.shape[1])
        operands = (one, *matrix(w), *matrix(x), zero, *matrix(out))
        self._call("cublasSetStream_v2", self._handle, ctypes.c_void_p(cupy.cuda.get_current_stream().ptr))
        self._call("cublasSetWorkspace_v2", self._handle, *workspace)
        self._call("cublasGemmEx", self._handle, *shape, *operands, COMPUTE_FLOAT32, DEFAULT_ALGORITHM)

    def _call(self, name, *arguments):
        # CuPy's own wrappers of cuBLAS refuse to be captured in a graph.
        if status := getattr(self._library, name)(*arguments):
            raise SystemExit(f"{name} failed with status {status}")

    def _seconds(self, calls):
        cupy.cuda.runtime.deviceSynchronize()
        return statistics.median(sample(GraphTimer(calls), **self._effort))


def _repeated(lines, count):
    """A long case repeats its sample of rows or tokens."""
    return cupy.asarray(lines.astype(np.float16))[cupy.arange(count) % len(lines)]
