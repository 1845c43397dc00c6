"""The tests that the base declares or ran, and the head no longer has in full.

The benchmarks that the head has dropped, where timing both sides would not show it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gate.engine.api.declaration import Kernel
from gate.engine.benchmark.sweeps import with_axes
from gate.engine.gating import lost_coverage
from gate.engine.hardware import devices
from gate.engine.records import BUILD, DeclaredPart, Result
from gate.engine.records.benchmark import Benchmark
from gate.engine.records.comparison import Change
from gate.engine.selection import matcher
from gate.engine.text import PLACEHOLDER
from gate.runners.benchmark.kernels import command_timers
from gate.runners.compare.baseline import Baseline, References, TestedRevision
from gate.runners.compare.correctness import ResultKey
from gate.runners.config.schema import Config
from gate.runners.external.run import reachable_from
from gate.runners.parsers.logs import NOT_RUN
from gate.runners.run.known_failures import is_whole_command
from gate.runners.system import locks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.discovery import Declarations

UNKNOWN_TESTS = "baseline"  # the name under which a maintainer accepts that they cannot be listed


def lost_tests(baseline: Baseline, head: TestedRevision, references: References) -> list[Change]:
    """A loss that only the declarations show has no device, since it holds on every machine."""
    seen = list(_lost_results(baseline, head))
    told = {change.test for change in seen}
    declared = [*_lost_kernels(baseline, head, references), *_lost_commands(baseline, head, seen)]
    changes = [*seen, *(change for change in declared if change.test not in told)]
    if baseline.is_incomplete:
        reason = (
            "neither the base nor a recent commit before it builds, so its tests cannot all be listed; "
            "check that the change removes none"
        )
        changes.append(Change(test=UNKNOWN_TESTS, device="", kind="vanished", reason=reason))
    return changes


def lost_compile_checks(
    baseline: Baseline, head: TestedRevision, architectures: Sequence[str]
) -> Iterator[Change]:
    """Those of a kernel that has vanished go with that kernel."""
    before, after = _kernels(baseline.declarations), _kernels(head.plan.declarations)
    lost = {
        test: "the base compiles its .cu source, and the head has none"
        for test, (kernel, _) in before.items()
        if kernel.backend == "cuda" and kernel.source and test in after and not after[test][0].source
    }
    if baseline.config.compile.command and not head.job.project.config.compile.command:
        lost[BUILD] = "the base has a [compile] command, and the head has none"
    for test in filter(matcher(head.job.selection), lost):
        for architecture in architectures:
            yield Change(test=f"{test}@{architecture}", device="", kind="vanished", reason=lost[test])


def _lost_results(baseline: Baseline, head: TestedRevision) -> Iterator[Change]:
    after = {(result.test, result.device): result for result in head.run.results}
    # The machine may be at fault, and the head has no answer as it is.
    cut_short = tuple(
        f"{result.test.removesuffix(f'/{NOT_RUN}')}/"
        for result in head.run.results
        if result.outcome == "error" and (is_whole_command(result) or result.test.endswith(f"/{NOT_RUN}"))
    )
    without_device = {one.backend for one in head.run.untested}
    for before in _results(baseline):
        key = before.test, before.device
        if key not in after and (before.test.startswith(cut_short) or before.backend in without_device):
            continue
        loss = lost_coverage.lost_result(before, after.get(key))
        if loss and (key in after or not _stands_for_a_command(before, after)):
            yield Change(test=before.test, device=before.device, kind=loss[0], reason=loss[1])


def _results(baseline: Baseline) -> list[Result]:
    """An ancestor's count only for the kernels and commands that the base still declares."""
    if not (ran := baseline.ran):
        return []
    results = [result for result in ran.run.results if result.kernel != PLACEHOLDER]
    if ran is baseline.base:
        return results
    kernels = {*_kernels(baseline.declarations), *_matches(baseline.declarations)}
    names = [test.name for test in baseline.config.test]
    return [
        result
        for result in results
        if result.test in kernels or any(_is_within(result.test, f"{result.backend}/{n}") for n in names)
    ]


def _stands_for_a_command(before: Result, after: dict[ResultKey, Result]) -> bool:
    """A command that crashed as a whole has such a result, which rightly goes once its tests run."""
    return any(test.startswith(f"{before.test}/") and device == before.device for test, device in after)


def _lost_kernels(baseline: Baseline, head: TestedRevision, references: References) -> Iterator[Change]:
    selected, declarations = matcher(head.job.selection), head.plan.declarations
    after, matches = _kernels(declarations), _matches(declarations)
    judged_on: dict[str, list[str]] = {}
    for result in head.run.judged:
        judged_on.setdefault(result.test, []).append(result.device)
    chosen = {test: one for test, one in _kernels(baseline.declarations).items() if selected(test)}
    for test, (before, type) in chosen.items():
        losses: list[lost_coverage.Loss] = [("vanished", "the base declares it, and the head does not")]
        if test in after:
            kernel, _ = after[test]
            losses = list(lost_coverage.lost_declaration(before, kernel, type))
            if not references.agree(declarations, kernel.op, type):
                losses.append(("loosened", "the suite has redefined its op or format"))
            if test not in judged_on:
                losses += lost_coverage.lost_devices(before, kernel)
        for device in judged_on.get(test, [""]):
            yield from (Change(test=test, device=device, kind=kind, reason=why) for kind, why in losses)
    for match, test in _matches(baseline.declarations).items():
        if test in chosen and test in after and match not in matches:
            reason = "the base declares this match, and the head does not"
            yield Change(test=match, device="", kind="vanished", reason=reason)


def _kernels(declarations: Declarations) -> dict[str, tuple[Kernel, str]]:
    """Each kernel and type, by test id."""
    own = (kernel for kernel in declarations.kernels if kernel.name != PLACEHOLDER)
    return {kernel.test_id(type): (kernel, type) for kernel in own for type in kernel.types}


def _matches(declarations: Declarations) -> dict[str, str]:
    """The id of each bit-for-bit test, with that of the kernel's own test."""
    kernels = _kernels(declarations)
    return {
        kernel.match_id(type, other[0]): test
        for test, (kernel, type) in kernels.items()
        if kernel.matches and (other := kernels.get(f"{kernel.matches}[{type}]"))
    }


def _lost_commands(baseline: Baseline, head: TestedRevision, seen: Sequence[Change]) -> Iterator[Change]:
    after = {test.name: test.owed for test in head.job.project.config.test}
    for test in baseline.config.test:
        for backend in test.owed or [""]:
            if test.name in after and (not backend or backend in after[test.name]):
                continue
            command = DeclaredPart(kind="test", name=test.name, backend=backend)
            if not (
                any(_is_of(command, change.test) for change in seen) or _is_deselected(command, baseline)
            ):
                name = f"{backend}/{test.name}" if backend else test.name
                reason = f"the base declares {command.label}, and the head does not"
                yield Change(test=name, device="", kind="vanished", reason=reason)


def _is_deselected(command: DeclaredPart, baseline: Baseline) -> bool:
    """Whether the command ran on the base, and -k took none of its tests."""
    base = baseline.base
    if base.failed_build or not base.job.selection:
        return False
    if base.job.backends and command.backend not in base.job.backends:
        return False
    untested = any(one.backend == command.backend for one in base.run.untested)
    return not (untested or any(_is_of(command, result.test) for result in base.run.results))


def _is_of(command: DeclaredPart, test: str) -> bool:
    return _is_within(test, f"{command.backend or test.partition('/')[0]}/{command.name}")


def _is_within(test: str, prefix: str) -> bool:
    return f"{test}/".startswith(f"{prefix}/")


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
        for timer in command_timers(ran.job, benches, context, reachable_from(context)):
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
