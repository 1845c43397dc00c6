"""Lost coverage: the tests, compile checks and benchmarks that the base has and the head weakens or drops."""

from collections.abc import Iterator, Sequence

from gate.engine.api.declaration import Kernel
from gate.engine.benchmark.sweeps import with_axes
from gate.engine.gating import lost_coverage
from gate.engine.hardware import devices
from gate.engine.records import BUILD, DeclaredPart, Result
from gate.engine.records.benchmark import Benchmark
from gate.engine.records.comparison import Change
from gate.engine.selection import matcher
from gate.engine.text import PLACEHOLDER
from gate.runners.backends import spec_of
from gate.runners.benchmark.session import TimingSetup
from gate.runners.compare.baseline import Baseline, References, ResultKey, TestedRevision
from gate.runners.config.schema import Config
from gate.runners.parsers.logs import NOT_RUN
from gate.runners.run.known_failures import is_whole_command
from gate.runners.system import locks
from gate.runners.worker.discovery import Declarations

UNKNOWN_TESTS = "baseline"  # the name to --accept when the base's tests cannot be listed


def lost_tests(baseline: Baseline, head: TestedRevision, references: References) -> list[Change]:
    """A loss that only the declarations show has no device, since it holds on every machine."""
    seen = list(_lost_results(baseline, head))
    reported = {change.test for change in seen}
    declared = [*_lost_kernels(baseline, head, references), *_lost_commands(baseline, head, seen)]
    changes = [*seen, *(change for change in declared if change.test not in reported)]
    if baseline.is_incomplete:
        reason = (
            "neither the base nor a recent commit before it builds, so its tests cannot all be listed; "
            "check that the change removes none"
        )
        changes.append(_vanished(UNKNOWN_TESTS, reason))
    return changes


def lost_compile_checks(
    baseline: Baseline, head: TestedRevision, architectures: Sequence[str]
) -> Iterator[Change]:
    """The compile checks that the head has lost, apart from those of a kernel that is gone altogether."""
    before, after = _kernels(baseline.declarations), _kernels(head.plan.declarations)
    has_lost_command = baseline.config.compile.command and not head.built.config.compile.command
    selected = matcher(head.job.selection)
    for architecture in architectures:
        for test in filter(selected, (test for test in before if test in after)):
            had, has = (
                spec_of(kernel.route.module).offline_compiler(kernel, architecture)
                for kernel, _ in (before[test], after[test])
            )
            if had and before[test][0].source and not (has and after[test][0].source):
                yield _vanished(
                    f"{test}@{architecture}", "the base compiles its source file, and the head has none"
                )
        if has_lost_command and selected(BUILD):
            reason = "the base has a [compile] command, and the head has none"
            yield _vanished(f"{BUILD}@{architecture}", reason)


def _lost_results(baseline: Baseline, head: TestedRevision) -> Iterator[Change]:
    after = {(result.test, result.device): result for result in head.run.results}
    # A command that ended in an error loses no coverage: the machine may be at fault, and it is no pass.
    cut_short = tuple(
        f"{result.test.removesuffix(f'/{NOT_RUN}')}/"
        for result in head.run.results
        if result.outcome == "error" and (is_whole_command(result) or result.test.endswith(f"/{NOT_RUN}"))
    )
    without_device = {untested.backend for untested in head.run.untested}
    for before in _results(baseline):
        key = before.test, before.device
        if key not in after and (before.test.startswith(cut_short) or before.backend in without_device):
            continue
        loss = lost_coverage.lost_result(before, after.get(key))
        if loss and (key in after or not _stands_for_a_command(before, after)):
            yield Change(test=before.test, device=before.device, kind=loss[0], reason=loss[1])


def _results(baseline: Baseline) -> list[Result]:
    """The baseline's results. An ancestor's count only for kernels and commands that the base declares."""
    if not (tested := baseline.tested):
        return []
    results = [result for result in tested.run.results if result.kernel != PLACEHOLDER]
    if tested is baseline.base:
        return results
    kernels = {*_kernels(baseline.declarations), *_matches(baseline.declarations)}
    names = [test.name for test in baseline.config.test]
    return [
        result
        for result in results
        if result.test in kernels or any(_is_within(result.test, f"{result.backend}/{n}") for n in names)
    ]


def _stands_for_a_command(before: Result, after: dict[ResultKey, Result]) -> bool:
    """Whether this is the result of a command that crashed as a whole, and whose tests now run."""
    return any(test.startswith(f"{before.test}/") and device == before.device for test, device in after)


def _lost_kernels(baseline: Baseline, head: TestedRevision, references: References) -> Iterator[Change]:
    selected, declarations = matcher(head.job.selection), head.plan.declarations
    after, matches = _kernels(declarations), _matches(declarations)
    judged_on: dict[str, list[str]] = {}
    for result in head.run.judged:
        judged_on.setdefault(result.test, []).append(result.device)
    chosen = {test: declared for test, declared in _kernels(baseline.declarations).items() if selected(test)}
    chosen = {test: (k, type) for test, (k, type) in chosen.items() if head.job.shard.has_kernel(k.op, type)}
    for test, (before, type) in chosen.items():
        losses: list[lost_coverage.Loss] = [("vanished", "the base declares it, and the head does not")]
        if test in after:
            kernel, _ = after[test]
            losses = list(lost_coverage.lost_declaration(before, kernel, type))
            if not references.agree(declarations, kernel.op, type):
                losses.append(("loosened", "the suite has changed its reference, dims, inputs or format"))
            if test not in judged_on:
                losses += lost_coverage.lost_devices(before, kernel)
        for device in judged_on.get(test, [""]):
            yield from (Change(test=test, device=device, kind=kind, reason=why) for kind, why in losses)
    for match, test in _matches(baseline.declarations).items():
        if test in chosen and test in after and match not in matches:
            yield _vanished(match, "the base declares this bit-exact match, and the head does not")


def _kernels(declarations: Declarations) -> dict[str, tuple[Kernel, str]]:
    """Each kernel and type, by test id."""
    kernels = (kernel for kernel in declarations.kernels if kernel.name != PLACEHOLDER)
    return {kernel.test_id(type): (kernel, type) for kernel in kernels for type in kernel.types}


def _matches(declarations: Declarations) -> dict[str, str]:
    """The id of each bit-for-bit test, with that of the kernel's own test."""
    kernels = _kernels(declarations)
    return {
        kernel.match_id(type, other[0]): test
        for test, (kernel, type) in kernels.items()
        if kernel.matches and (other := kernels.get(kernel.matched_test(type)))
    }


def _lost_commands(baseline: Baseline, head: TestedRevision, seen: Sequence[Change]) -> Iterator[Change]:
    after = {test.name: test.required_backends for test in head.built.config.test}
    for test in (test for test in baseline.config.test if head.job.shard.has(test.name)):
        for backend in test.required_backends or [""]:
            if test.name in after and (not backend or backend in after[test.name]):
                continue
            command = DeclaredPart(kind="test", name=test.name, backend=backend)
            reported = any(_is_of(command, change.test) for change in seen)
            if not (reported or _is_deselected(command, baseline)):
                name = f"{backend}/{test.name}" if backend else test.name
                yield _vanished(name, f"the base declares {command.label}, and the head does not")


def _is_deselected(command: DeclaredPart, baseline: Baseline) -> bool:
    """Whether the command ran on the base, and -k selected none of its tests."""
    base = baseline.base
    if base.failed_build or not base.job.selection:
        return False
    if base.job.backends and command.backend not in base.job.backends:
        return False
    untested = any(part.backend == command.backend for part in base.run.untested)
    return not (untested or any(_is_of(command, result.test) for result in base.run.results))


def _is_of(command: DeclaredPart, test: str) -> bool:
    return _is_within(test, f"{command.backend or test.partition('/')[0]}/{command.name}")


def _is_within(test: str, prefix: str) -> bool:
    return f"{test}/".startswith(f"{prefix}/")


def lost_benchmarks(
    baseline: Baseline, head: TestedRevision, timed: Sequence[Benchmark], setup: TimingSetup | None
) -> Iterator[Change]:
    """The dropped benchmarks that timing both sides does not show. Without `setup`, no command is run."""
    selected, after = matcher(head.job.selection), _backends(head.built.config)
    printed = {benchmark.name for benchmark in timed}
    for name, backend in _backends(baseline.config).items():
        if name not in after or backend not in ("", after[name]):
            # -k selects a command's benchmarks by their own names, which only its output has.
            if selected(name) or (rows := _rows(baseline, name, setup)) is None or any(map(selected, rows)):
                where = f" on {backend}" if name in after else ""
                yield _vanished(name, f"the base has this benchmark command{where}, and the head does not")
        # Timing a base that builds shows the lost rows. A command that failed stands for its own rows.
        elif baseline.ancestor and name not in printed:
            for row in filter(selected, _rows(baseline, name, setup) or ()):
                if row not in printed:
                    yield _vanished(row, "it was timed before the base broke, and the head lacks it")


def _rows(baseline: Baseline, command: str, setup: TimingSetup | None) -> list[str] | None:
    """The benchmarks for which one run of the baseline's command gives a value. None if it cannot run."""
    tested = baseline.tested
    if not (setup and tested and (timer := setup.command_timers(tested.built).get(command))):
        return None
    with locks.holding(timer.locks, tested.built.context):
        measured = timer.measure(None)
    return None if measured.error else [name for name, row in measured.benchmarks.items() if row.samples]


def _backends(config: Config) -> dict[str, str]:
    """The backend of each point of each command's grid, by its name. Empty where it names none."""
    return {
        with_axes(bench.name, point): devices.api_of(bench.backend or "")
        for bench in config.bench
        for point in bench.points
    }


def _vanished(name: str, reason: str) -> Change:
    return Change(test=name, device="", kind="vanished", reason=reason)
