"""What a run owes and does not show. A run passes only if nothing here is left over."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gate.engine.records.base import FAILING, JUDGED, Gap
from gate.engine.records.benchmark import DECIDED, Benchmark, Ratio
from gate.engine.records.comparison import Comparison
from gate.engine.text import PLACEHOLDER, counted

if TYPE_CHECKING:
    from gate.engine.records.run import Run


def gaps_of(run: "Run") -> list[Gap]:
    gaps = list(_missing_results(run))
    if not run.complete:
        gaps.append(Gap(kind="incomplete", message="the run is incomplete"))
    gaps += _errors(run)
    if run.profile == "compile":
        return [*gaps, *_compile_gaps(run)]
    gaps += _untested_backends(run)
    if run.comparison:
        gaps += run.comparison.gaps
        if run.complete and not run.failed_build:
            gaps += _comparison_gaps(run, run.comparison)
    if run.judged_only_the_placeholder:
        message = "only the placeholder from `gate init` was tested: declare your kernels in gate_suite.py"
        gaps.append(Gap(kind="placeholder", message=message))
    elif not (gaps or run.judged or run.timed):
        gaps.append(Gap(kind="nothing_tested", message="nothing was tested"))
    return gaps


def _missing_results(run: "Run") -> Iterator[Gap]:
    held = run.count_results()
    for device, expected in run.result_counts.items():
        if held.get(device, 0) < expected:
            message = f"the run file has {held.get(device, 0):,} of the {expected:,} results on {device}"
            yield Gap(kind="missing_results", message=message)
    if (compared := run.comparison) and compared.base_run:
        base = run.base
        if not (base and base.id == compared.base_run and base.complete) or any(_missing_results(base)):
            yield Gap(kind="missing_results", message="the run file lacks results of its baseline")


def _errors(run: "Run") -> Iterator[Gap]:
    totals = Counter(result.device for result in run.results)
    errors = Counter(result.device for result in run.results if result.outcome == "error")
    for device, count in errors.items():
        message = f"{count} of {totals[device]} tests ended in an error"
        if len(totals) > 1:
            message += f" on {device}"
        yield Gap(kind="errors", message=message, device=device)


def _compile_gaps(run: "Run") -> Iterator[Gap]:
    statuses = Counter(one.status for one in run.compilations)
    if statuses["error"]:
        yield Gap(kind="errors", message=f"{statuses['error']} could not be compiled here")
    if not (statuses["compiles"] or statuses["compile_error"]):
        yield Gap(kind="nothing_compiled", message="nothing was compiled")


def _untested_backends(run: "Run") -> Iterator[Gap]:
    """The bundled kernels check whatever hardware is here, so they owe only the backends asked for."""
    for one in run.untested:
        if one.required:
            yield Gap(kind="backend_failed", message=f"{one.backend} could not run: {one.reason}")
        elif run.owes(one.backend):
            message = f"{one.backend} was not tested, because {one.reason}"
            yield Gap(kind="backend_untested", message=message, backend=one.backend)
    active = {result.backend for result in run.results if result.outcome in (*JUDGED, "error")}
    idle = {result.backend for result in run.results} - active - {one.backend for one in run.untested}
    for backend in sorted(filter(run.owes, idle)):
        message = f"every {backend} test is unsupported or skipped here"
        yield Gap(kind="backend_untested", message=message, backend=backend)


def _comparison_gaps(run: "Run", compared: Comparison) -> Iterator[Gap]:
    for change in compared.changes:
        if change.kind == "undecided":
            message = f"{change.test} is undecided: {change.reason}"
            yield Gap(kind="undecided_test", message=message, device=change.device, test=change.test)
    passing = {result.device for result in run.results if result.outcome == "pass"}
    for device in sorted({result.device for result in run.judged} - passing):
        yield Gap(kind="nothing_passes", message=f"nothing passes on {device}", device=device)
    yield from _mostly_failing(run, compared, passing)
    if unexplained := _unexplained_tests(run, compared):
        message = f"{counted(len(unexplained), 'test')} did not pass, and the comparison does not say why"
        yield Gap(kind="unexplained", message=f"{message}: {unexplained[0]}", test=unexplained[0])
    if compared.calibration:
        return
    told = {gap.test for gap in compared.gaps} | {change.test for change in compared.changes}
    if not any(gap.kind == "timings_discarded" for gap in compared.gaps):
        # A control that gate.toml names is one of the project's benchmarks, and the change may have hit it.
        owed = (cell for cell in run.benchmarks if not cell.control or cell.is_clear_loss)
        cells = (cell for cell in owed if cell.name not in told)
        yield from filter(None, (_benchmark_gap(cell, compared) for cell in cells))
        yield from filter(None, map(_ratio_gap, compared.ratios))


def _mostly_failing(run: "Run", compared: Comparison, devices: set[str]) -> Iterator[Gap]:
    """A kernel's old failure is compared case by case, but a command's only by its message."""
    old = {(change.test, change.device) for change in compared.changes if change.kind == "already_failing"}
    for device in sorted(devices):
        tests = [result.test for result in run.judged if result.device == device and not result.kernel]
        failing = sum((test, device) in old for test in tests)
        if failing > len(tests) / 2:
            message = f"{failing:,} of {len(tests):,} tests already fail on {device}"
            advice = "fix them, or declare known failures"
            yield Gap(kind="mostly_failing", message=f"{message}; {advice}", device=device)


def _unexplained_tests(run: "Run", compared: Comparison) -> list[str]:
    """Each test that fails, or that passed only on the base, must be among the comparison's changes."""
    outcomes = {(result.test, result.device): result.outcome for result in run.results}
    blamed = {(c.test, c.device) for c in compared.changes if c.kind != "fixed"}
    failing = [key for key, outcome in outcomes.items() if outcome in FAILING and key not in blamed]
    changed = {change.test for change in compared.changes}
    gone = [
        result.test
        for result in (run.base.results if run.base else ())
        if result.outcome == "pass"
        and result.kernel != PLACEHOLDER
        and outcomes.get((result.test, result.device)) not in (*JUDGED, "error")
        and result.test not in changed
    ]
    # A command that stopped early has an error or a new failure, which stands for the tests that it left.
    stopped = run.failed or "error" in outcomes.values()
    return [test for test, _ in failing] + ([] if stopped else gone)


def _benchmark_gap(cell: Benchmark, compared: Comparison) -> Gap | None:
    if cell.blocking or cell.accepted or cell.outcome in ("skipped", "unsupported"):
        return None
    if cell.outcome != "pass":
        problem = f"could not be timed: {cell.reason}"
    elif cell.verdict == "slower":
        if any(ratio.cell == cell.name and ratio.verdict == "inside" for ratio in compared.ratios):
            return None
        problem = "is slower, and nothing excuses that"
    elif cell.verdict in DECIDED or (cell.verdict == "not_comparable" and cell.is_new):
        return None
    elif cell.change is None:
        problem = f"has no verdict: {cell.reason}"
    elif cell.is_clear_loss:
        problem = f"looks {abs(cell.change):.0%} slower, but {cell.reason}"
    else:
        return None
    return Gap(
        kind="undecided_benchmark", message=f"{cell.name} {problem}", device=cell.device, test=cell.name
    )


def _ratio_gap(ratio: Ratio) -> Gap | None:
    if ratio.blocking or ratio.accepted or not ratio.looks_outside:
        return None
    message = f"the ratio {ratio.name!r} looks outside its band, but is undecided"
    return Gap(kind="undecided_benchmark", message=message, test=ratio.name)
