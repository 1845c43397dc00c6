"""A suite made ready for pytest: built, planned, and able to run one test at a time."""

from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from threadpoolctl import threadpool_limits

from gate.engine.errors import InfrastructureError
from gate.engine.profiles import PROFILES
from gate.engine.records import Result
from gate.pytest_plugin.building import build_once
from gate.runners.archive import CaseStore
from gate.runners.jobs import Job, Quiet
from gate.runners.planning import Test, plan_suite
from gate.runners.process import WorkerContext
from gate.runners.project import Project
from gate.runners.remote import Limits
from gate.runners.solvers import WorkerReferences
from gate.runners.supervisor import Supervisor


class PlannedSuite:
    def __init__(self, path: Path, folder: Path, config: pytest.Config) -> None:
        project = Project.containing(folder)
        suite = str(path.resolve())
        self.job = job = Job(
            project=project,
            suite=suite,
            profile=PROFILES[config.option.gate_profile],
            limits=Limits(project.config.timeout_s, project.config.compile_timeout_s),
            seed=config.option.gate_seed,
            backends=tuple(dict.fromkeys(config.option.gate_backend)),
            build=not config.option.gate_no_build,
        )
        self.context = context = WorkerContext(project.root, tuple(project.config.env))
        self.warnings: list[str] = []
        observer = Quiet(lambda message: self.warnings.append(f"warning: {message}"))  # progress is pytest's
        build_once(config, job, context, observer)
        self.plan = plan_suite(job, suite, context)
        self._reference = WorkerReferences(context, suite)
        archive = CaseStore(project, suite, observer.warn)
        catalog = self.plan.declarations.catalog
        self._supervisor = Supervisor(job, catalog, archive, observer, context, self._reference)

    def run(self, test: Test) -> Result:
        """It runs on a thread, so that Ctrl-C or a timeout plugin can stop it at once from this one."""
        with threadpool_limits(1), ThreadPoolExecutor(1) as pool:
            running = pool.submit(lambda: list(self._supervisor.run([test])))
            try:
                results = running.result()
            except BaseException:
                self.context.stop.set()
                wait([running])
                self.close()
                self.context.stop.clear()
                raise
        if not results:
            raise InfrastructureError("the test was interrupted")
        return results[0]

    def close(self) -> None:
        """End every worker. A later test starts its own again."""
        self._reference.close()
        for backend in self.plan.backends:
            backend.restart()
