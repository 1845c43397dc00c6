"""Asking short-lived workers what a suite declares and which devices are here."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from gate.engine.declaration import Kernel
from gate.engine.devices import Device
from gate.engine.errors import Outage, UsageError
from gate.runners.process import Died, TimedOut, Worker, Workplace

BUNDLED = "gate.kernels.suite"
LOAD_TIMEOUT_S = 180.0


@dataclass(frozen=True)
class Declarations:
    kernels: list[Kernel]
    files: dict[str, str]


@dataclass(frozen=True)
class Probe:
    """A backend's devices, or why it has none."""

    backend: str
    devices: list[Device]
    reason: str | None = None


def read_suite(suite: str, workplace: Workplace) -> Declarations:
    with Worker(workplace) as worker:
        try:
            kernels = worker.ask("load", suite=suite, timeout_s=LOAD_TIMEOUT_S)["kernels"]
            files = {} if suite == BUNDLED else worker.ask("files", timeout_s=LOAD_TIMEOUT_S)["files"]
            return TypeAdapter(Declarations).validate_python({"kernels": kernels, "files": files})
        except (Died, TimedOut) as error:
            how = "the process" if isinstance(error, Died) else "it was"
            raise UsageError(
                workplace.clean(f"{suite}: while it was being imported, {how} {error}")
            ) from None
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise UsageError(workplace.clean(f"{suite}: {where}: {problem['msg']}")) from None


def probe(backend: str, workplace: Workplace) -> Probe:
    """No suite is loaded, so a project cannot say what the hardware is."""
    with Worker(workplace) as worker:
        try:
            reply = worker.ask("devices", backend=backend, timeout_s=LOAD_TIMEOUT_S)
        except Outage as error:
            return Probe(backend, [], str(error))
        except (Died, TimedOut) as error:
            return Probe(backend, [], f"looking for devices failed: {error}")
    return Probe(backend, TypeAdapter(list[Device]).validate_python(reply["devices"]))


def probe_all(backends: Iterable[str], workplace: Workplace) -> list[Probe]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda backend: probe(backend, workplace), backends))
