"""Timing by a project's own `[[bench]]` command."""

import math
import re
import shlex
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from gate.engine.benchmark.sweeps import with_axes
from gate.engine.errors import InfrastructureError
from gate.engine.hardware.devices import UNIDENTIFIED, Device, api_of
from gate.engine.records import Outcome
from gate.runners.benchmark.measurements import Measurement, MeasurementError, Samples
from gate.runners.benchmark.telemetry import CardTelemetry
from gate.runners.config.schema import BenchCommand, placeholder
from gate.runners.external import run
from gate.runners.external.device_evidence import OTHER_MACHINE_ADVICE, this_cpu, watcher_for
from gate.runners.external.shell import Finished, run_shell
from gate.runners.parsers.llama_bench import CARD_SEPARATOR
from gate.runners.parsers.metrics import BenchmarkReport, Metric, Unreadable, to_base_unit
from gate.runners.system import hardware, locks
from gate.runners.system.environment import WorkerContext
from gate.runners.system.isolation import FILE_TIME_LAG_NS, refuse_shared_build

MAX_BENCHMARKS = 5000  # benchmarks in one output
MAX_SAMPLES = 100  # of one benchmark in one process; more are thinned evenly
MAX_NAME_CHARS = 300


@dataclass(frozen=True, kw_only=True)
class CommandTimer:
    """Times a `[[bench]]` command at one point of its grid."""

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
        return self._device(BenchmarkReport(metrics=[]), [])

    @property
    def locks(self) -> list[str]:
        return locks.keys_for(self._backends)

    @property
    def _backends(self) -> list[str]:
        return [self.bench.backend] if self.bench.backend else []

    def measure(self, names: Collection[str] | None, *, without_graphs: Collection[str] = ()) -> Measurement:
        bench, context = self.bench, self.context
        before = run.stamps(context.root, bench.result_file) if bench.result_file else {}
        started_ns = time.time_ns() - FILE_TIME_LAG_NS
        try:
            with closing(watcher_for(self._backends)) as watcher:
                finished = run_shell(self.command, context, timeout_s=bench.timeout_s, watch=watcher.follow)
            refuse_shared_build(self.command, context.variables, started_ns=started_ns)
        except InfrastructureError as error:
            return Measurement({}, error=MeasurementError("error", str(error)))
        if qemu := finished.programs.qemu:
            reason = f"it ran under {Path(qemu).name}, whose speed says nothing about any real CPU"
            return Measurement({}, error=MeasurementError("error", reason))
        if finished.status != 0:
            return Measurement({}, error=self._ended_badly(finished))
        try:
            report = self._read(finished, before)
        except (Unreadable, run.MissingResultFile) as error:
            message = f"gave no measurements: {error}"
            if bench.benchmark_format.needs_result_file and not bench.result_file:
                message += ", by naming it in result_file"
            return Measurement({}, error=self._error("fail", message, finished))
        device = self._device(report, watcher.seen)
        if device.name == UNIDENTIFIED and not self.reachable(device.backend):
            reason = f"its output names no device, and gate finds no {device.backend} card here"
            return Measurement({}, error=MeasurementError("error", reason))
        named = device.name.split(CARD_SEPARATOR) if device.kind == "gpu" else []
        if any(hardware.lacks(name, self.reachable(device.backend)) for name in named):
            reason = f"its output names {device.name!r}, and this machine has no such card."
            return Measurement({}, error=MeasurementError("error", f"{reason} {OTHER_MACHINE_ADVICE}"))
        build_environment = {
            "backend": report.backend,
            "card": report.device,
            "card UUID": report.uuid or " ".join(sorted(card.uuid for card in watcher.seen)),
            "driver": report.driver,
            "toolchain": report.compiler,
            "build flags": report.build_flags,
        }
        cleaned = {field: context.clean(value) for field, value in build_environment.items()}
        printed = CardTelemetry(report.clock_mhz, report.rated_clock_mhz) if report.clock_mhz else None
        return Measurement(dict(self._benchmarks(report, device)), cleaned, printed=printed)

    def _ended_badly(self, finished: Finished) -> MeasurementError:
        advice = "; if it needs longer, raise its timeout_s" if finished.timed_out else ""
        if re.search("No such file|cannot open|can't open|not found", finished.stderr):
            advice += "; a checkout has only what is committed, built or listed under assets"
        if finished.advice:
            advice += f".{finished.advice}"
        outcome: Outcome = "fail"
        if finished.signal in ("SIGKILL", "SIGTERM", "SIGPIPE"):  # from outside, as when memory runs out
            outcome = "error"
        elif finished.timed_out:
            outcome = "timeout"
        elif finished.signal:
            outcome = "crash"
        return self._error(outcome, finished.ending + advice, finished)

    def _error(self, outcome: Outcome, message: str, finished: Finished) -> MeasurementError:
        reason = f"the command {message}\n{finished.last_lines(self.context)}"
        return MeasurementError(outcome, self.context.clean(reason))

    def _read(self, finished: Finished, before: run.Stamps) -> BenchmarkReport:
        bench, format, text = self.bench, self.bench.benchmark_format, finished.stdout
        if bench.result_file:
            text = "\n".join(run.fresh_texts(self.context.root, bench.result_file, before))
        if format.device_on_stderr:
            text = f"{finished.stderr}\n{text}"
        if format.takes_pattern:
            report = format.read(text, bench.pattern, unit=bench.unit, better=bench.better)
        else:
            report = format.read(text)
        if not 0 < len(report.metrics) <= MAX_BENCHMARKS:
            raise Unreadable(f"it has {len(report.metrics):,} rows, and gate takes 1 to {MAX_BENCHMARKS:,}")
        wanted, actual = api_of(bench.backend or ""), api_of(report.backend)
        if wanted and actual and wanted != actual:
            raise Unreadable(f"it ran on {actual}, not on {wanted}")
        return report

    def _device(self, report: BenchmarkReport, seen: list[Device]) -> Device:
        backend = self.bench.backend or report.backend or ("gpu" if report.device else "cpu")
        via = f"bench:{self.bench.name.lower()}"
        if hardware.runs_on_cpu(backend):
            return replace(this_cpu(via), backend=backend)
        here = self.reachable(backend)
        known = seen or here
        name = report.device or (known[0].name if len({card.name for card in known}) == 1 else UNIDENTIFIED)
        uuid = report.uuid or (seen[0].uuid if len(seen) == 1 else "")
        name = self.context.clean(name)[:MAX_NAME_CHARS]
        return hardware.complete(Device(backend, 0, name, "gpu", 0, 0, uuid=uuid, via=via), here)

    def _benchmarks(self, report: BenchmarkReport, device: Device) -> Iterator[tuple[str, Samples]]:
        all_axes = {axis for metric in report.metrics for axis in metric.axes}
        constant = {axis for axis in all_axes if len({row.axes.get(axis) for row in report.metrics}) == 1}
        dropped = constant if self.bench.benchmark_format.drops_constant_axes else set()
        for metric in report.metrics:
            axes = {axis: value for axis, value in metric.axes.items() if axis not in dropped} | self.point
            axes = {self._clean(axis): self._clean(value) for axis, value in axes.items()}
            row = self._clean(metric.name)
            name = with_axes(f"{self.bench.name}/{row}" if row else self.bench.name, axes)
            yield name, self._samples(metric, device, axes | {"test": row} if axes else {})

    def _samples(self, metric: Metric, device: Device, axes: dict[str, str]) -> Samples:
        unit, factor = to_base_unit(metric.unit)
        kept = metric.samples[:: math.ceil(len(metric.samples) / MAX_SAMPLES) or 1]
        outcome: Outcome = "unsupported" if metric.skipped else "fail"
        error = MeasurementError(outcome, self._clean(f"the measurement {metric.problem}"))
        return Samples(
            device=device,
            samples=() if metric.problem else tuple(factor * sample for sample in kept),
            error=error if metric.problem else None,
            unit=self._clean(unit),
            better=metric.better,
            method=self.bench.format,
            sweep=self.bench.name if axes else "",
            axes=axes,
        )

    def _clean(self, text: str) -> str:
        """Without the checkout's path, which would give one benchmark two names."""
        return " ".join(self.context.clean(text).split())[:MAX_NAME_CHARS]
