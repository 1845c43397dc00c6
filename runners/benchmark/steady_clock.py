"""Keeping an NVIDIA card's clock up while Vulkan kernels are timed. This changes no setting.

The driver (seen on 580) raises the clock for about 4 s when a Vulkan device is opened. Then it lowers it,
since short samples leave the card mostly idle, and whichever side is timed second looks up to 45% slower.
It does not do so while any program has a CUDA context, so an idle process holds one.
"""

import select
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from gate.engine.hardware.devices import Device, api_of

OPEN_TIMEOUT_S = 30
_HOLD_A_CONTEXT = """
import ctypes, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
if cuda.cuInit(0) == 0 and cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0:
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def held(devices: Iterable[Device], env: Mapping[str, str]) -> Iterator[bool]:
    """Yields False if one of the cards needs a context and gives none."""
    uuids = {d.uuid for d in devices if d.driver_family == "NVIDIA" and api_of(d.backend) == "vulkan"}
    with ExitStack() as cleanup:
        yield all(_hold(uuid, env, cleanup) for uuid in uuids)


def _hold(uuid: str, env: Mapping[str, str], cleanup: ExitStack) -> bool:
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _HOLD_A_CONTEXT],
        env={**env, "CUDA_VISIBLE_DEVICES": f"GPU-{uuid}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    cleanup.enter_context(process)
    cleanup.callback(process.kill)
    assert process.stdout is not None
    return bool(select.select([process.stdout], [], [], OPEN_TIMEOUT_S)[0] and process.stdout.readline())
