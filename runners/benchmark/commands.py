"""Timing by a project's own `[[bench]]` command."""

import re
import shlex
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from gate.engine.benchmark.sweeps import with_axes
from gate.engine.errors import InfrastructureError
from gate.engine.hardware import devices
from gate.engine.hardware.devices import UNIDENTIFIED, Device
from gate.engine.records import Outcome
from gate.runners.benchmark.measurements import Measurement, MeasurementError, Samples
from gate.runners.benchmark.telemetry import CardTelemetry
from gate.runners.config.schema import BenchCommand, placeholder
from gate.runners.external import result_files
from gate.runners.external.device_evidence import ELSEWHERE, this_cpu, watcher_for
from gate.runners.external.shell import Finished, run_shell
from gate.runners.parsers.json_benchmarks import read_regex
from gate.runners.parsers.llama_bench import SEVERAL
from gate.runners.parsers.metrics import BenchmarkReport, Metric, Unreadable, to_common
from gate.runners.parsers.registry import READERS
from gate.runners.system import hardware, locks
from gate.runners.system.environment import WorkerContext
from gate.runners.system.isolation import refuse_shared_build

MAX_CELLS = 5000
MAX_SAMPLES = 100  # of a cell in one process; more are thinned evenly
MAX_NAME_CHARS = 300
FILE_TIME_LAG_NS = 10_000_000  # file times come from a clock that moves once in each kernel tick


@dataclass(frozen=True, kw_only=True)
class CommandTimer:
    """One point of a command's grid."""

    bench: BenchCommand
    point: dict[str, str]
    context: WorkerContext
    reachable: Callable[[str], list[Device]]  # by backend

    @property
    def name(self) -> str:
        return with_axes(self.bench.name, self.point)

    @property
    def command(self) -> str:
        command = self.bench.command
        for axis, value in self.point.items():
            command = placeholder(axis).sub(shlex.quote(value).replace("\\", r"\\"), command)
        return command

    @property
    def device(self) -> Device:
        return self._device(BenchmarkReport(figures=[]), [])

    @property
    def locks(self) -> list[str]:
        return locks.keys_for(self._backends)

    @property
    def _backends(self) -> list[str]:
        return [self.bench.backend] if self.bench.backend else []

    def measure(self, cells: Collection[str] | None, *, without_graphs: Collection[str] = ()) -> Measurement:
        bench, context = self.bench, self.context
        before = result_files.stamps(context.root, bench.result_file) if bench.result_file else {}
        started_ns = time.time_ns() - FILE_TIME_LAG_NS
        try:
            with closing(watcher_for(self._backends)) as watcher:
                finished = run_shell(self.command, context, timeout_s=bench.timeout_s, watch=watcher.follow)
            refuse_shared_build(self.command, context.variables, started_ns=started_ns)
        except InfrastructureError as outage:
            return Measurement({}, trouble=MeasurementError("error", str(outage)))
        if finished.status != 0:
            return Measurement({}, trouble=self._ended_badly(finished))
        try:
            reading = self._read(finished, before)
        except (Unreadable, result_files.MissingResultFile) as error:
            advice = ", by naming it in result_file" * (
                bench.format == "pytest-benchmark" and not bench.result_file
            )
            return Measurement({}, trouble=self._trouble(f"gave no figures: {error}{advice}", finished))
        device = self._device(reading, watcher.seen)
        if device.name == UNIDENTIFIED and not self.reachable(device.backend):
            reason = f"its output names no device, and gate finds no {device.backend} card here"
            return Measurement({}, trouble=MeasurementError("error", reason))
        named = device.name.split(SEVERAL) if device.kind == "gpu" else []
        if any(hardware.lacks(name, self.reachable(device.backend)) for name in named):
            reason = f"its output names {device.name!r}, and this machine has no such card. {ELSEWHERE}"
            return Measurement({}, trouble=MeasurementError("error", reason))
        surroundings = {
            "backend": reading.backend,
            "card": reading.device,
            "card UUID": reading.uuid or " ".join(sorted(card.uuid for card in watcher.seen)),
            "driver": reading.driver,
            "toolchain": reading.compiler,
            "build flags": reading.build_flags,
        }
        cleaned = {field: context.clean(value) for field, value in surroundings.items()}
        printed = CardTelemetry(reading.clock_mhz, reading.rated_clock_mhz) if reading.clock_mhz else None
        return Measurement(dict(self._cells(reading, device)), cleaned, printed=printed)

    def _ended_badly(self, finished: Finished) -> MeasurementError:
        advice = "; if it needs longer, raise its timeout_s" if finished.timed_out else ""
        if re.search("No such file|cannot open|can't open|not found", finished.stderr):
            advice += "; a checkout has only what is committed, built or listed under assets"
        if finished.advice:
            advice += f".{finished.advice}"
        trouble = self._trouble(finished.ending + advice, finished)
        if finished.signal in ("SIGKILL", "SIGTERM", "SIGPIPE"):  # from outside, as when memory runs out
            return replace(trouble, outcome="error")
        return replace(
            trouble, outcome="timeout" if finished.timed_out else "crash" if finished.signal else "fail"
        )

    def _trouble(self, words: str, finished: Finished) -> MeasurementError:
        return MeasurementError(
            "fail", self.context.clean(f"the command {words}\n{finished.last_lines(self.context)}")
        )

    def _read(self, finished: Finished, before: result_files.Stamps) -> BenchmarkReport:
        bench, text = self.bench, finished.stdout
        if bench.result_file:
            text = "\n".join(result_files.fresh_texts(self.context.root, bench.result_file, before))
        if bench.format == "llama-bench":  # in Markdown, only standard error names the device
            text = f"{finished.stderr}\n{text}"
        if bench.pattern:
            reading = read_regex(text, bench.pattern, unit=bench.unit, better=bench.better)
        else:
            reading = READERS[bench.format](text)
        if not 0 < len(reading.figures) <= MAX_CELLS:
            raise Unreadable(f"it has {len(reading.figures):,} rows, and gate takes 1 to {MAX_CELLS:,}")
        wanted, found = (devices.api_of(name or "") for name in (bench.backend, reading.backend))
        if wanted and found and wanted != found:
            raise Unreadable(f"it ran on {found}, not on {wanted}")
        return reading

    def _device(self, reading: BenchmarkReport, seen: list[Device]) -> Device:
        backend = self.bench.backend or reading.backend or ("gpu" if reading.device else "cpu")
        via = f"bench:{self.bench.name.lower()}"
        if hardware.runs_on_cpu(backend):
            return replace(this_cpu(via), backend=backend)
        here = self.reachable(backend)
        known = seen or here
        name = reading.device or (known[0].name if len({card.name for card in known}) == 1 else UNIDENTIFIED)
        uuid = reading.uuid or (seen[0].uuid if len(seen) == 1 else "")
        name = self.context.clean(name)[:MAX_NAME_CHARS]
        return hardware.complete(Device(backend, 0, name, "gpu", 0, 0, uuid=uuid, via=via), here)

    def _cells(self, reading: BenchmarkReport, device: Device) -> Iterator[tuple[str, Samples]]:
        every = {axis for figure in reading.figures for axis in figure.axes}
        # llama-bench lists each setting that is not its default, and a change may move a default.
        constant = {axis for axis in every if len({one.axes.get(axis) for one in reading.figures}) == 1}
        dropped = constant if self.bench.format == "llama-bench" else set()
        for figure in reading.figures:
            axes = {axis: value for axis, value in figure.axes.items() if axis not in dropped} | self.point
            axes = {self._plain(axis): self._plain(value) for axis, value in axes.items()}
            row = self._plain(figure.name)
            name = with_axes("/".join(filter(None, [self.bench.name, row])), axes)
            yield name, self._sampled(figure, device, axes | {"test": row} if axes else {})

    def _sampled(self, figure: Metric, device: Device, axes: dict[str, str]) -> Samples:
        unit, factor = to_common(figure.unit)
        kept = figure.samples[:: -(-len(figure.samples) // MAX_SAMPLES) or 1]
        outcome: Outcome = "unsupported" if figure.skipped else "fail"
        return Samples(
            device=device,
            samples=() if figure.problem else tuple(factor * sample for sample in kept),
            trouble=MeasurementError(outcome, self._plain(f"its figure {figure.problem}"))
            if figure.problem
            else None,
            unit=self._plain(unit),
            better=figure.better,
            method=self.bench.format,
            sweep=self.bench.name if axes else "",
            axes=axes,
        )

    def _plain(self, text: str) -> str:
        """Without the checkout's path, which would give one cell two names."""
        return " ".join(self.context.clean(text).split())[:MAX_NAME_CHARS]
