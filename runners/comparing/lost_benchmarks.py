"""The benchmarks that the head has dropped, where timing both sides would not show it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gate.engine import devices
from gate.engine.records.changes import Change
from gate.engine.records.timings import Benchmark
from gate.engine.selection import matcher
from gate.engine.timing.cells import with_axes
from gate.runners import locks
from gate.runners.commands.running import reachable_from
from gate.runners.comparing.baseline import Baseline
from gate.runners.comparing.testing import TestedRevision
from gate.runners.config import Config
from gate.runners.process import WorkerContext
from gate.runners.timing import planning


@dataclass(frozen=True)
class LostBenchmarks:
    baseline: Baseline
    head: TestedRevision
    timed: bool  # if not, no benchmark command is run
    private: Callable[[WorkerContext], WorkerContext]  # for processes that run under this job's locks

    def changes(self, benchmarks: Sequence[Benchmark]) -> Iterator[Change]:
        """`benchmarks` are those that the comparison timed."""
        selected, after = matcher(self.head.job.selection), _backends(self.head.job.project.config)
        # A base that builds is timed, which shows the rows that have gone.
        rows_unseen = self.baseline.ancestor is not None
        printed = {cell.name for cell in benchmarks}
        for name, backend in _backends(self.baseline.config).items():
            if name not in after or backend not in ("", after[name]):
                # -k selects a command's cells by their own names, which only its output has.
                if selected(name) or (rows := self._rows(name)) is None or any(map(selected, rows)):
                    where = f" on {backend}" if name in after else ""
                    yield _vanished(name, f"the base has this benchmark command{where}, and the head has not")
            elif rows_unseen and name not in printed:  # the command itself stands for rows that failed
                for row in filter(selected, self._rows(name) or ()):
                    if row not in printed:
                        yield _vanished(row, "it was timed before the base broke, and the head lacks it")

    def _rows(self, name: str) -> list[str] | None:
        """The cells that one run of the baseline's command gives a figure, if it can run here."""
        if not (self.timed and (ran := self.baseline.ran)):
            return None
        context = self.private(ran.side.context)
        benches = ran.job.project.config.bench
        for timer in planning.command_timers(ran.job, benches, context, reachable_from(context)):
            if timer.name == name:
                with locks.holding(timer.locks, ran.side.context):
                    measurement = timer.measure(None)
                return (
                    None
                    if measurement.trouble
                    else [row for row, cell in measurement.cells.items() if cell.samples]
                )
        return None


def _backends(config: Config) -> dict[str, str]:
    """The backend of each point of each command's grid, by its name. Empty where it names none."""
    return {
        with_axes(bench.name, point): devices.api_of(bench.backend or "")
        for bench in config.bench
        for point in bench.points
    }


def _vanished(name: str, reason: str) -> Change:
    return Change(test=name, device="", kind="vanished", reason=reason)
