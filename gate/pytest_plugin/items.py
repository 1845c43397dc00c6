"""A suite as a pytest collector, and each of its tests on each device as an item."""

import fcntl
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pytest
from threadpoolctl import threadpool_limits

from gate.engine.api.declaration import Kernel
from gate.engine.case import PROFILES
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.records import JUDGED, Result, Run, Untested
from gate.engine.text import PLACEHOLDER, PLACEHOLDER_NOTE, counted
from gate.pytest_plugin.summary import ITEM_REPORT, ItemReport
from gate.reports.document import one_line
from gate.reports.run import details, failure_headline
from gate.runners.config.project import Project
from gate.runners.external.run import build
from gate.runners.job import Job, Observer, Quiet
from gate.runners.run.case_store import CaseStore
from gate.runners.run.plan import Test, plan_suite
from gate.runners.run.slices import groups_of
from gate.runners.run.supervisor import Supervisor
from gate.runners.system import stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
from gate.runners.worker.references import WorkerReferences, vectors_of

_BUILD_ERRORS = pytest.StashKey[dict[str, str]]()  # by project root; empty after a good build


def build_once(config: pytest.Config, job: Job, context: WorkerContext, observer: Observer) -> None:
    """Build once in a session. Raises InfrastructureError if that fails, so no stale build is judged."""
    if not (job.build and job.project.config.build):
        return
    errors, root = config.stash.setdefault(_BUILD_ERRORS, {}), str(job.project.root)
    if root not in errors:
        if session := getattr(config, "workerinput", {}).get("testrunuid"):
            errors[root] = _build_or_wait(session, job, context, observer)
        else:
            errors[root] = _build(job, context, observer)
    if errors[root]:
        raise InfrastructureError(errors[root])


def _build_or_wait(session: str, job: Job, context: WorkerContext, observer: Observer) -> str:
    """The first xdist worker to take the lock builds, and writes the result down for the others."""
    with (job.project.make_state_folder() / "pytest-build").open("a+", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if file.readline() == f"{session}\n":
            return str(json.load(file))
        error = _build(job, context, observer)
        file.truncate(0)
        file.write(f"{session}\n{json.dumps(error)}")
        return error


def _build(job: Job, context: WorkerContext, observer: Observer) -> str:
    with job.project.noting_products():
        part = build(job, context, observer)
    if part.results:
        return "\n".join(f"{result.test}: {result.reason}" for result in part.results)
    return "" if part.complete else "the build was interrupted"


class PlannedSuite:
    """A suite that is built and planned, and runs one test at a time."""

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
        case_store = CaseStore(project, suite, observer.warn)
        catalog = self.plan.declarations.catalog
        vectors_for = partial(vectors_of, catalog, reference=self._reference)
        self._supervisor = Supervisor(job, catalog, case_store, observer, context, vectors_for)

    def run(self, test: Test) -> Result:
        """Run a test on a thread, so that Ctrl-C or a timeout plugin can stop it at once from this one."""
        with threadpool_limits(1), ThreadPoolExecutor(1) as pool:
            running = pool.submit(self._supervisor.run, [test])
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


class SuiteFile(pytest.File):
    def __init__(self, *, folder: Path, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._folder = folder
        self._suite: PlannedSuite | None = None

    def collect(self) -> Iterator[pytest.Item]:
        try:
            self._suite = suite = PlannedSuite(self.path, self._folder, self.config)
        except (UsageError, InfrastructureError, OSError) as error:
            raise self.CollectError(f"gate: {error}") from None
        self.config.add_cleanup(suite.close)
        for test in chain.from_iterable(groups_of(suite.plan.tests)):  # neighbours then share references
            name = f"{test.id}[{test.backend.device.id}]"
            yield OnDevice.from_parent(self, name=name, suite=suite, test=test)
        for name, kernel, causes in _without_device(suite):
            yield WithoutDevice.from_parent(self, name=name, suite=suite, kernel=kernel, causes=causes)

    def teardown(self) -> None:
        if self._suite:  # free the device for the project's other tests
            self._suite.close()


def _without_device(suite: PlannedSuite) -> Iterator[tuple[str, Kernel, list[Untested]]]:
    planned = {test.id for test in suite.plan.tests}
    for kernel in suite.plan.declarations.kernels:
        causes = [untested for untested in suite.plan.untested if untested.backend == kernel.backend]
        for test in map(kernel.test_id, kernel.types if causes else ()):
            if test not in planned:
                yield test, kernel, causes


class KernelItem(pytest.Item):
    def __init__(self, *, suite: PlannedSuite, kernel: Kernel, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.kernel = kernel
        self.add_marker("gate_kernel")
        causes = (entry.reason for entry in suite.plan.untested if entry.backend == kernel.backend)
        self.stash[ITEM_REPORT] = ItemReport(
            backend=kernel.backend,
            device="",
            card="",
            kind="",
            judged=False,
            placeholder=kernel.name == PLACEHOLDER,
            optional=kernel.backend in suite.job.project.config.cards.optional_backends,
            untested=one_line(next(causes, "")),
            cases=0,
            notes=[],
        )

    def reportinfo(self) -> tuple[Path, int, str]:
        file, _, line = self.kernel.declared_at.rpartition(":")
        return Path(file), int(line) - 1, self.name

    def skip(self, reason: str) -> None:
        """Skip, and report it at the kernel's declaration instead of this line."""
        raise pytest.skip.Exception(one_line(reason), _use_item_location=True)


class WithoutDevice(KernelItem):
    def __init__(self, *, causes: list[Untested], **keywords: Any) -> None:
        super().__init__(**keywords)
        self._causes = causes

    def setup(self) -> None:
        if required := [one_line(cause.reason) for cause in self._causes if cause.required]:
            pytest.fail(f"{self.kernel.backend} could not run: {'; '.join(required)}", pytrace=False)

    def runtest(self) -> None:
        self.skip(f"no {self.kernel.backend} device: {'; '.join(cause.reason for cause in self._causes)}")


class OnDevice(KernelItem):
    def __init__(self, *, suite: PlannedSuite, test: Test, **keywords: Any) -> None:
        super().__init__(suite=suite, kernel=test.kernel, **keywords)
        self._suite, self._test = suite, test
        self._device = stacks.identify(test.backend.device, extra_env=suite.context.extra_env)
        self._result: Result

    def setup(self) -> None:
        """Run the test here: pytest shows a failed setup as an error, which is not the kernel's failure."""
        if self.config.getoption("setuponly", False):
            return
        try:
            self._result = result = self._suite.run(self._test)
        except (UsageError, InfrastructureError) as error:
            raise pytest.fail.Exception(f"gate: {error}", pytrace=False) from None
        self.stash[ITEM_REPORT] = self._item_report(result)
        if result.outcome == "error":
            pytest.fail(self._explain(result), pytrace=False)

    def runtest(self) -> None:
        result = self._result
        if result.outcome == "pass":
            return
        if result.outcome in ("unsupported", "skipped"):
            self.skip(f"{result.outcome} on {self._device.stack.label}: {result.reason}")
        if result.outcome == "known_failure":
            pytest.xfail(one_line(result.reason or ""))  # under --runxfail this returns
        pytest.fail(self._explain(result), pytrace=False)

    def _item_report(self, result: Result) -> ItemReport:
        stack = self._device.stack
        notes = list(self._suite.warnings)
        if result.note:
            notes.append(f"{result.test}: {result.note}.")
        if result.kernel == PLACEHOLDER:
            notes.append(PLACEHOLDER_NOTE)
        if result.left_out:
            notes.append(f"{result.test}: left out {counted(result.left_out, 'case')} too large for memory.")
        return self.stash[ITEM_REPORT] | {
            "device": result.device,
            "card": one_line(stack.label if stack.driver == "unknown" else f"{stack.label}, {stack.driver}"),
            "kind": stack.kind,
            "judged": result.outcome in JUDGED,
            "cases": result.cases,
            "notes": [one_line(note) for note in notes],
        }

    def _explain(self, result: Result) -> str:
        run = Run.model_construct(devices=[self._device], results=[result])  # all that a headline reads
        title = f"{result.outcome.upper()} {one_line(failure_headline(result, run))}"
        lines = details([result], self._suite.job.project.root)
        for further in result.further:
            lines += [
                "",
                "It also fails for another cause:",
                *details([further], self._suite.job.project.root),
            ]
        return "\n".join([title, "", *(f"  {one_line(line)}".rstrip() for line in lines)])
