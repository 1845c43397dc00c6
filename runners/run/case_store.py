"""A project's saved cases: each failure adds one, and later runs try them first."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path, PureWindowsPath

from gate.engine.api.declaration import Kernel
from gate.engine.cases import saved
from gate.engine.cases.saved import FailureEnvironment
from gate.engine.cases.vectors import TestVector, VectorFactory, VectorSeries
from gate.engine.errors import UsageError
from gate.engine.hardware.devices import Device
from gate.engine.judging.error_messages import error_names, exception_in
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.records import Code, Failure, Stack
from gate.engine.testing.trial import PinnedFailure, TrialResult
from gate.runners.config.project import BUNDLED, CONFIG_FILE, GGML, STATE_FOLDER, Project
from gate.runners.run.known_failures import applies, as_known, load_pinned
from gate.runners.system import stacks

MAX_PER_TEST = 20  # the newest


def code_of(project: Project, suite: str) -> Code:
    """The code under test. It is empty for the bundled kernels, which are no part of the project."""
    return Code() if suite == BUNDLED else project.describe_code({project.portable_name(suite): ""})


def failure_environment(code: Code, suite: str, device: Device) -> FailureEnvironment:
    """The code and device that a case runs on. It ignores --card, which a replay does not have."""
    stack = stacks.identify(device).stack
    return FailureEnvironment(
        commit=code.commit or "",
        dirty=code.dirty,
        changes=code.changes,
        library=f"gate {version('gpu-kernel-gate')}" if suite == BUNDLED else device.library,
        card=stack.label,
        driver=stack.driver,
        compiler=stack.compiler,
    )


class CaseStore:
    def __init__(self, project: Project, suite: str, warn: Callable[[str], None]) -> None:
        self._project, self._suite, self._warn = project, suite, warn
        self._files = sorted(project.cases.glob("*.npz"), key=lambda path: -path.stat().st_mtime)
        self._pinned = {
            entry.case: load_pinned(project, entry) for entry in project.config.known_failure if entry.case
        }
        for path, pinned in self._pinned.items():
            if pinned.origin.symptom is None and pinned.origin.kind != "timeout":
                warn(
                    f"{PureWindowsPath(path).name} does not record how it failed, so its known failure "
                    "excuses any of that kind; run once without the entry, and pin the newly saved case"
                )
            if STATE_FOLDER in PureWindowsPath(path).parts:  # which splits at either slash
                warn(f"{CONFIG_FILE} pins {path}, which git ignores; copy it to a folder that you commit")

    def warning_to(self, warn: Callable[[str], None]) -> "CaseStore":
        store = copy(self)
        store._warn = warn
        return store

    def known_failures(self, subject: KernelUnderTest, stack: Stack) -> list[PinnedFailure]:
        entries = [e for e in self._project.config.known_failure if applies(e, subject.test_id, stack)]
        pinned = [as_known(entry, self._pinned[entry.case], subject) for entry in entries if entry.case]
        return [failure for failure in pinned if failure]

    def series_for(self, kernel: Kernel, vectors: VectorFactory) -> list[VectorSeries]:
        """The cases on which this kernel has failed, on any backend."""
        named = [path for path in self._files if path.name.startswith(f"{kernel.name}-{vectors.fmt.name}-")]
        return [series for path in named[:MAX_PER_TEST] if (series := self._read(path, kernel, vectors))]

    def vectors_of(self, failure: Failure, factory: VectorFactory) -> list[TestVector]:
        if failure.file:
            return saved.load(self._project.home / failure.file).vectors(factory)
        return [factory.of(case) for case in (failure.after, failure.case) if case]

    def _read(self, path: Path, kernel: Kernel, vectors: VectorFactory) -> VectorSeries | None:
        try:
            case = saved.load(path)
            saved_for = (case.origin.kernel, case.case.op, case.case.type)
            if saved_for == (kernel.name, kernel.op, vectors.fmt.name):
                return case.series(vectors)
        except UsageError as error:
            self._warn(f"skipped the saved case {path.name}: {error}")
        return None

    def keep(self, verdict: TrialResult, device: Device) -> TrialResult:
        """Save each failure's case, and name the file in its result."""
        further = [self._keep(each, device).result for each in verdict.further]
        first = self._keep(verdict, device)
        return replace(first, result=first.result.model_copy(update={"further": further}))

    def _keep(self, verdict: TrialResult, device: Device) -> TrialResult:
        result, evidence = verdict.result, verdict.evidence
        if not (evidence and result.failure):
            return verdict
        message = evidence.finding.message
        origin = saved.Origin(
            format=1,
            suite=self._suite_from_the_root(),
            kernel=result.kernel,
            backend=result.backend,
            kind=evidence.finding.kind,
            flaky=result.outcome == "flaky",
            sanitizer=message.partition(":")[0] if evidence.finding.kind == "sanitizer" else "",
            cases=[vector.case for vector in evidence.vectors],
            failed_in=failure_environment(self._code, self._suite, device),
            symptom=saved.Symptom(
                is_steady=evidence.is_steady,
                error_names=error_names(message),
                exception=exception_in(message),
            ),
        )
        output = evidence.finding.got if evidence.is_steady else None
        case = saved.SavedCase(origin, [vector.inputs for vector in evidence.vectors], output)
        try:
            self._project.make_state_folder()
            path = saved.save(self._project.cases, case)
        except OSError as error:
            self._warn(f"cannot save the failing case in {self._project.cases}: {error.strerror}")
            return verdict
        failure = result.failure.model_copy(update={"file": path.relative_to(self._project.home).as_posix()})
        return replace(verdict, result=result.model_copy(update={"failure": failure}))

    @cached_property
    def _code(self) -> Code:
        return code_of(self._project, self._suite)

    def _suite_from_the_root(self) -> str:
        """The suite's whole path. The run file's short name for an outside build could not be replayed."""
        prefix = f"{GGML}:" if self._suite.startswith(GGML) else ""
        return prefix + self._project.portable_name(self._suite.removeprefix(prefix))
