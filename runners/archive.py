"""A project's saved cases: each failure adds one, and later runs try them first."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PureWindowsPath

from gate.engine import saved
from gate.engine.attempts import KernelUnderTest
from gate.engine.declaration import Kernel
from gate.engine.devices import Device
from gate.engine.error_messages import error_names, exception_in
from gate.engine.errors import UsageError
from gate.engine.known import PinnedFailure
from gate.engine.problems import VectorFactory, VectorSeries
from gate.engine.records import Code, Stack
from gate.engine.trial import TrialResult
from gate.runners import sanitizers
from gate.runners.circumstances import circumstances, code_of
from gate.runners.known_failures import applies, as_known, load_pinned
from gate.runners.project import CONFIG_FILE, STATE_FOLDER, Project
from gate.runners.suites import GGML

MAX_PER_TEST = 20  # the newest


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
                    f"{PureWindowsPath(path).name} does not hold how it failed, so its known failure excuses "
                    "any of that kind; run once without the entry, and pin the case that is saved"
                )
            if STATE_FOLDER in PureWindowsPath(path).parts:  # which splits at either slash
                warn(f"{CONFIG_FILE} pins {path}, which git ignores; copy it to a folder that you commit")

    def known_failures(self, subject: KernelUnderTest, stack: Stack) -> list[PinnedFailure]:
        entries = [e for e in self._project.config.known_failure if applies(e, subject.test_id, stack)]
        return list(filter(None, (as_known(e, self._pinned[e.case], subject) for e in entries if e.case)))

    def series_for(self, kernel: Kernel, vectors: VectorFactory) -> list[VectorSeries]:
        """The cases on which this kernel has failed, on any backend."""
        named = [path for path in self._files if path.name.startswith(f"{kernel.name}-{vectors.fmt.name}-")]
        return [series for path in named[:MAX_PER_TEST] if (series := self._read(path, kernel, vectors))]

    def _read(self, path: Path, kernel: Kernel, vectors: VectorFactory) -> VectorSeries | None:
        try:
            case = saved.load(path)
            if (case.origin.kernel, case.case.op, case.case.type) == (
                kernel.name,
                kernel.op,
                vectors.fmt.name,
            ):
                return case.series(vectors)
        except UsageError as error:
            self._warn(f"left out the saved case {path.name}: {error}")
        return None

    def keep(self, verdict: TrialResult, device: Device) -> TrialResult:
        """Save a failure's case, and name the file in its result."""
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
            sanitizer=sanitizers.tool_in(message) if evidence.finding.kind == "sanitizer" else "",
            cases=[vector.case for vector in evidence.vectors],
            failed_in=circumstances(self._code, self._suite, device),
            symptom=saved.Symptom(
                is_steady=evidence.is_steady,
                error_names=error_names(message),
                exception=exception_in(message),
            ),
        )
        output = evidence.finding.got if evidence.is_steady else None
        try:
            self._project.make_state_folder()
            path = saved.save(
                self._project.cases, saved.SavedCase(origin, [p.inputs for p in evidence.vectors], output)
            )
        except OSError as error:
            self._warn(f"cannot save the failing case in {self._project.cases}: {error.strerror}")
            return verdict
        failure = result.failure.model_copy(update={"file": path.relative_to(self._project.home).as_posix()})
        return replace(verdict, result=result.model_copy(update={"failure": failure}))

    @cached_property
    def _code(self) -> Code:
        return code_of(self._project, self._suite)

    def _suite_from_the_root(self) -> str:
        """A run file names an outside libggml build by its last part, which is too little to find it."""
        prefix = f"{GGML}:" if self._suite.startswith(GGML) else ""
        return prefix + self._project.portable_name(self._suite.removeprefix(prefix))
