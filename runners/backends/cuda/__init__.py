"""CUDA through CuPy: `.cu` files compiled by NVRTC, and Python callables on CuPy arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gate.engine.errors import DeviceUnavailable
from gate.engine.hardware.devices import Device
from gate.runners.system import hardware

if TYPE_CHECKING:
    from gate.runners.backends.cuda.executor import CudaExecutor


def devices(target: Sequence[str] = ()) -> list[Device]:
    driver = hardware.nvml_driver_version()
    try:
        from gate.runners.backends.cuda import executor

        return [executor.describe(index) for index in range(executor.device_count())]
    except ImportError as error:
        if driver is None:
            raise DeviceUnavailable("no NVIDIA driver was found") from None
        extra = "cuda13" if int(driver.split(".")[0]) >= 580 else "cuda12"
        raise DeviceUnavailable(
            f"NVIDIA driver {driver} is here, but CuPy does not load ({str(error).strip()[:200]}); "
            f"install gate with its {extra} extra (cuda12 for cards before sm_75)"
        ) from None
    except RuntimeError as error:  # CuPy's errors for the driver and the runtime
        raise DeviceUnavailable(str(error) if driver else "no NVIDIA driver was found") from None


def open_device(target: Sequence[str], backend: str, index: int, *, sanitizer: str) -> "CudaExecutor":
    from gate.runners.backends.cuda.executor import CudaExecutor

    return CudaExecutor(index, exact_allocations=bool(sanitizer))
