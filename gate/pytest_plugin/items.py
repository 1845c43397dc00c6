"""A suite as a pytest collector, and each of its tests on each device as an item."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from gate.engine.declaration import Kernel
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.records import JUDGED, Result, Run, Untested
from gate.engine.words import PLACEHOLDER, counted
from gate.pytest_plugin.planned import PlannedSuite
from gate.pytest_plugin.summary import FACTS, ItemReport
from gate.reports import failures
from gate.reports.documents import one_line
from gate.runners import stacks
from gate.runners.planning import Test
from gate.starter import PLACEHOLDER_NOTE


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
        for test in suite.plan.tests:
            yield OnDevice.from_parent(
                self, name=f"{test.id}[{test.backend.device.id}]", suite=suite, test=test
            )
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
        causes = (one.reason for one in suite.plan.untested if one.backend == kernel.backend)
        self.stash[FACTS] = ItemReport(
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
        """Reported at the kernel's declaration, and not at this line."""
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
        """The test runs here, since only a failed setup is an error to pytest, and not the kernel's fault."""
        if self.config.getoption("setuponly", False):
            return
        try:
            self._result = result = self._suite.run(self._test)
        except (UsageError, InfrastructureError) as error:
            raise pytest.fail.Exception(f"gate: {error}", pytrace=False) from None
        self.stash[FACTS] = self._facts(result)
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

    def _facts(self, result: Result) -> ItemReport:
        stack = self._device.stack
        notes = list(self._suite.warnings)
        if result.note:
            notes.append(f"{result.test}: {result.note}.")
        if result.kernel == PLACEHOLDER:
            notes.append(PLACEHOLDER_NOTE)
        if result.left_out:
            notes.append(f"{result.test}: left out {counted(result.left_out, 'case')} too large for memory.")
        return self.stash[FACTS] | {
            "device": result.device,
            "card": one_line(stack.label if stack.driver == "unknown" else f"{stack.label}, {stack.driver}"),
            "kind": stack.kind,
            "judged": result.outcome in JUDGED,
            "cases": result.cases,
            "notes": [one_line(note) for note in notes],
        }

    def _explain(self, result: Result) -> str:
        run = Run.model_construct(devices=[self._device], results=[result])  # all that a headline reads
        title = f"{result.outcome.upper()} {one_line(failures.headline(result, run))}"
        lines = failures.details([result], self._suite.job.project.root)
        return "\n".join([title, "", *(f"  {one_line(line)}".rstrip() for line in lines)])
