"""Asking short-lived workers what a suite declares and which devices are here."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field

from pydantic import TypeAdapter, ValidationError

from gate.engine.api.declaration import Kernel, Route
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.hardware.devices import Device
from gate.engine.ops.custom import FormatDescription, OpDescription
from gate.engine.ops.registry import Catalog
from gate.runners.backends import spec_of
from gate.runners.config.project import BUNDLED
from gate.runners.system.environment import CARD_VARIABLE, WorkerContext
from gate.runners.worker.client import Worker, WorkerDied, WorkerTimedOut

LOAD_TIMEOUT_S = 180.0


class BrokenSuite(UsageError):
    """The suite does not load. In a comparison, that is a fault of the commit and not of the user."""


@dataclass(frozen=True)
class Declarations:
    kernels: list[Kernel] = field(default_factory=list)
    ops: list[OpDescription] = field(default_factory=list)
    formats: list[FormatDescription] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)

    @property
    def catalog(self) -> Catalog:
        """Enough to plan cases and lay them out. The suite's own code is not in it."""
        ops = {op.name: op.build() for op in self.ops}
        return Catalog(ops, {fmt.name: fmt.build() for fmt in self.formats})


@dataclass(frozen=True)
class RouteDevices:
    """A route's devices, or why it has none."""

    route: Route
    devices: list[Device]
    reason: str | None = None
    broken: bool = False  # looking failed, which is not the same as finding nothing


class _ImportCutShort(InfrastructureError):
    """The machine was too slow or ran out of memory, which says nothing of the suite."""


def read_suite(suite: str, context: WorkerContext) -> Declarations:
    try:
        return _read_suite(suite, context)
    except _ImportCutShort:
        return _read_suite(suite, context)


def _read_suite(suite: str, context: WorkerContext) -> Declarations:
    with Worker(context) as worker:
        try:
            worker.ask("load", suite=suite, timeout_s=LOAD_TIMEOUT_S)
            declared = worker.ask("declarations", timeout_s=LOAD_TIMEOUT_S)
            files = {} if suite == BUNDLED else worker.ask("files", timeout_s=LOAD_TIMEOUT_S)["files"]
            return TypeAdapter(Declarations).validate_python(declared | {"files": files})
        except UsageError as error:
            raise BrokenSuite(str(error)) from None
        except (WorkerDied, WorkerTimedOut) as error:
            subject = "the process" if isinstance(error, WorkerDied) else "it was"
            message = context.clean(f"{suite}: while it was being imported, {subject} {error}")
            if isinstance(error, WorkerDied) and not error.killed:
                raise BrokenSuite(message) from None
            raise _ImportCutShort(message) from None
        except ValidationError as error:
            detail = error.errors()[0]
            where = ".".join(map(str, detail["loc"]))
            raise BrokenSuite(context.clean(f"{suite}: {where}: {detail['msg']}")) from None


def probe(route: Route, context: WorkerContext) -> RouteDevices:
    """Find a route's devices. No suite is loaded, so a project's Python cannot falsify them."""
    with Worker(context) as worker:
        try:
            reply = worker.ask("devices", **asdict(route), timeout_s=LOAD_TIMEOUT_S)
            devices = TypeAdapter(list[Device]).validate_python(reply["devices"])
        except InfrastructureError as error:
            return RouteDevices(route, [], str(error), broken=True)
        except (WorkerDied, WorkerTimedOut, ValidationError) as error:
            return RouteDevices(route, [], context.clean(f"looking for devices failed: {error}"), broken=True)
    if not devices:
        return RouteDevices(route, [], context.clean(reply.get("reason")))
    pinned_uuid = context.env.get(CARD_VARIABLE)
    if pinned_uuid and spec_of(route.module).pin:
        devices = [device for device in devices if device.uuid == pinned_uuid]
    reason = None if devices else "it does not reach the card that this job is pinned to"
    return RouteDevices(route, devices, reason)


def probe_all(routes: Iterable[Route], context: WorkerContext) -> list[RouteDevices]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda route: probe(route, context), routes))
