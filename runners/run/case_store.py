"""The code and the device on which a saved case failed, and how those of a replay differ.

A project's saved cases: each failure adds one, and later runs try them first.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path, PureWindowsPath

from gate.engine.api.declaration import Kernel
from gate.engine.cases import saved
from gate.engine.cases.saved import FailureEnvironment
from gate.engine.cases.vectors import VectorFactory, VectorSeries
from gate.engine.errors import UsageError
from gate.engine.hardware.devices import Device
from gate.engine.judging.error_messages import error_names, exception_in
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.records import Code, Stack
from gate.engine.testing.trial import PinnedFailure, TrialResult
from gate.runners.backends import sanitizers
from gate.runners.config.project import BUNDLED, CONFIG_FILE, GGML, STATE_FOLDER, Project
from gate.runners.run.known_failures import applies, as_known, load_pinned
from gate.runners.system import stacks
from gate.runners.system.git import git

MAX_PER_TEST = 20  # the newest


def code_of(project: Project, suite: str) -> Code:
    """The project's commit says nothing of gate's own kernels."""
    return Code() if suite == BUNDLED else project.describe_code({project.portable_name(suite): ""})


def circumstances(code: Code, suite: str, device: Device) -> FailureEnvironment:
    """The card is named as the device names itself, since a replay has no --card."""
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


def where_it_failed(then: FailureEnvironment | None) -> str:
    if then is None:
        return "The file does not say where it failed, so a pass here may show no fix."
    code = [f"at commit {_revision(then)}"] * bool(then.commit) + [f"in {then.library}"] * bool(then.library)
    return ", ".join([f"It failed on {then.card}", f"driver {then.driver}", *code]) + "."


def differences(then: FailureEnvironment, now: FailureEnvironment) -> list[str]:
    pairs = {
        "card": (then.card, now.card),
        "driver": (then.driver, now.driver),
        "compiler": (then.compiler, now.compiler),
        "library": (then.library, now.library),
        "commit": (_revision(then), _revision(now)),
    }
    found = [
        f"The {name} differs: {here or 'unknown'} here, {there} where it failed"
        for name, (there, here) in pairs.items()
        if there and there != here
    ]
    edited = then.commit and pairs["commit"][0] == pairs["commit"][1] and then.changes != now.changes
    return found + ["The uncommitted changes differ from those with which it failed"] * bool(edited)


def doubt_of_a_fix(then: FailureEnvironment, now: FailureEnvironment, project: Project) -> str | None:
    """Why a pass here need not mean that the fault is gone."""
    if (then.card, then.driver, then.compiler) != (now.card, now.driver, now.compiler):
        return "This pass shows no fix: replay it on the card, driver and compiler where it failed"
    if then.commit and git(project.root, "merge-base", "--is-ancestor", then.commit, "HEAD") is None:
        return (
            f"This pass may show no fix: commit {then.commit[:12]} is not in this checkout's history, "
            "so this code may never have had the fault"
        )
    if then == now and then.commit and not then.dirty:
        return "This pass may show no fix: it failed at this very commit, on this card and driver"
    return None


def _revision(one: FailureEnvironment) -> str:
    return one.commit[:12] + " with uncommitted changes" * bool(one.commit and one.dirty)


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
