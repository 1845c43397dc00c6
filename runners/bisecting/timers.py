"""Each commit's timers. Declared kernels are timed on the good commit's cells, so all get the same inputs."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from gate.engine.bisection.probes import Probe
from gate.engine.bisection.signatures import judged
from gate.engine.investigation import outcome_of
from gate.engine.problems import VectorFactory
from gate.engine.timing.cells import Sweeps
from gate.runners.bisecting.builds import Builds
from gate.runners.commands.running import reachable_from
from gate.runners.jobs import Job
from gate.runners.planning import Plan, Test, plan_suite
from gate.runners.solvers import WorkerReferences, vectors_of
from gate.runners.timing import planning
from gate.runners.timing.kernels import FULL, SMOKE, KernelBenchmark
from gate.runners.timing.shots import Timer


class Timers:
    def __init__(self, builds: Builds, job: Job, good: str, private_locks: Path) -> None:
        self._builds, self._job, self._good, self._locks = builds, job, good, str(private_locks)
        self.effort = FULL if job.profile.full else SMOKE
        self._plans: dict[str, Plan] = {}
        self._cells: dict[tuple[str, str], list[KernelBenchmark]] | None = None  # by test and device

    def of(self, commit: str, cell: str | None = None) -> dict[str, Timer]:
        """By name. With `cell`, a declared kernel's other cells are left out. Raises Unbuildable."""
        built = self._builds.of(commit)
        job, context = built.job, planning.with_private_locks(built.side.context, self._locks)
        commands = planning.command_timers(job, job.project.config.bench, context, reachable_from(context))
        timers: dict[str, Timer] = {timer.name: timer for timer in commands if job.commands}
        taken = self._taken(commit, cell)
        for backend in dict.fromkeys(test.backend for test, _ in taken):
            cells = [one for test, one in taken if test.backend is backend]
            timer = replace(planning.kernel_timer(job, context, backend, cells, self.effort), control=None)
            timers[timer.name] = timer
        return timers

    def wrong(self, commit: str, cell: str) -> Probe | None:
        """A kernel that gets the timed case wrong says nothing by its speed."""
        built = self._builds.of(commit)
        for test, own in self._taken(commit, cell):
            with closing(WorkerReferences(built.side.context, built.job.suite or "")) as reference:
                maker = self._maker(commit, test, reference)
                try:
                    finding = test.subject(maker, built.job.limits.case_s).attempt(maker.of(own.vector.case))
                finally:
                    test.backend.finish()
            if finding:
                return judged(commit, outcome_of(finding.kind), finding.message, alike=False)
        return None

    def _taken(self, commit: str, cell: str | None) -> list[tuple[Test, KernelBenchmark]]:
        cells = self._good_cells()
        tests = self._tests(commit) if cells else []
        return [
            (test, one)
            for test in tests
            for one in cells.get((test.id, test.backend.device.id), ())
            if cell in (None, one.name)
        ]

    def _good_cells(self) -> dict[tuple[str, str], list[KernelBenchmark]]:
        if self._cells is None:
            built = self._builds.of(self._good)
            sweeps = Sweeps(self._job.project.config.sweep, self._job.profile.full)
            with closing(WorkerReferences(built.side.context, built.job.suite or "")) as reference:
                found = planning.benchmarks_of(
                    self._tests(self._good), sweeps, lambda test: self._maker(self._good, test, reference)
                )
            self._cells = {(test.id, test.backend.device.id): cells for test, cells in found.items()}
        return self._cells

    def _tests(self, commit: str) -> list[Test]:
        built = self._builds.of(commit)
        if built.job.suite and commit not in self._plans:
            self._plans[commit] = plan_suite(built.job, built.job.suite, built.side.context)
        return self._plans[commit].tests if built.job.suite else []

    def _maker(self, commit: str, test: Test, reference: WorkerReferences) -> VectorFactory:
        return vectors_of(self._plans[commit].declarations.catalog, test.kernel.op, test.type, reference)
