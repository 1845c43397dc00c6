"""The evidence that a run needs in order to pass. Each piece that is missing is a `Gap`.

A run with a failure exits 1. Otherwise, one with a gap has no answer and exits 3: see `Run.exit_code`.
`gaps_of` checks, in order, that:

1. the file holds every result that the run produced, and the run finished;
2. no test ended in an error;
3. for `gate compile`, something was compiled (the other steps do not apply to it);
4. every required backend was tested;
5. for `gate compare` and `gate drift`, every test and benchmark is accounted for;
6. something of the project's own was judged or timed, unless the change cannot affect it.
"""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gate.engine.records.base import FAILING, JUDGED, Gap
from gate.engine.records.benchmark import DECIDED, Benchmark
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
            gaps += _test_gaps(run, run.comparison)
            gaps += _timing_gaps(run, run.comparison)
    if run.drift:
        gaps += run.drift.gaps
        gaps += _timing_gaps(run, Comparison(base_commit=run.drift.anchor, gaps=run.drift.gaps))
    if run.judged_only_the_placeholder:
        message = "only the placeholder from `gate init` was tested: declare your kernels in gate_suite.py"
        gaps.append(Gap(kind="placeholder", message=message))
    elif not (gaps or run.judged or run.timed or _may_be_empty(run)):
        gaps.append(Gap(kind="nothing_tested", message="nothing was tested"))
    return gaps


def _may_be_empty(run: "Run") -> bool:
    """A shard passes no commit by itself, and the merged run is asked again."""
    return run.affects_nothing or bool(run.shard) or any(result.unaffected for result in run.results)


def _missing_results(run: "Run") -> Iterator[Gap]:
    counts = run.count_results()
    for device, expected in run.result_counts.items():
        if counts.get(device, 0) < expected:
            message = f"the run file has {counts.get(device, 0):,} of the {expected:,} results on {device}"
            yield Gap(kind="missing_results", message=message)
    if run.comparison and run.comparison.base_run:
        base = run.base
        if not (base and base.id == run.comparison.base_run and base.complete) or any(_missing_results(base)):
            yield Gap(kind="missing_results", message="the run file is missing baseline results")


def _errors(run: "Run") -> Iterator[Gap]:
    totals = Counter(result.device for result in run.results)
    errors = Counter(result.device for result in run.results if result.outcome == "error")
    for device, count in errors.items():
        message = f"{count} of {totals[device]} tests ended in an error"
        if len(totals) > 1:
            message += f" on {device}"
        yield Gap(kind="errors", message=message, device=device)


def _compile_gaps(run: "Run") -> Iterator[Gap]:
    statuses = Counter(compilation.status for compilation in run.compilations)
    if statuses["error"]:
        yield Gap(kind="errors", message=f"{counted(statuses['error'], 'compile check')} could not run here")
    if not (statuses["compiles"] or statuses["compile_error"]):
        yield Gap(kind="nothing_compiled", message="nothing was compiled")


def _untested_backends(run: "Run") -> Iterator[Gap]:
    for untested in run.untested:
        if untested.required:
            yield Gap(kind="backend_failed", message=f"{untested.backend} could not run: {untested.reason}")
        elif run.requires(untested.backend):
            message = f"{untested.backend} was not tested, because {untested.reason}"
            yield Gap(kind="backend_untested", message=message, backend=untested.backend)
    active = {result.backend for result in run.results if result.outcome in (*JUDGED, "error")}
    idle = {result.backend for result in run.results if not result.unaffected} - active
    idle -= {untested.backend for untested in run.untested}
    for backend in sorted(filter(run.requires, idle)) if not run.shard else ():
        message = f"every {backend} test is unsupported or skipped here"
        yield Gap(kind="backend_untested", message=message, backend=backend)


def _test_gaps(run: "Run", comparison: Comparison) -> Iterator[Gap]:
    for change in comparison.changes:
        if change.kind == "undecided":
            message = f"{change.test} is undecided: {change.reason}"
            yield Gap(kind="undecided_test", message=message, device=change.device, test=change.test)
    passing = {result.device for result in run.results if result.outcome == "pass"}
    for device in sorted({result.device for result in run.judged} - passing):
        yield Gap(kind="nothing_passes", message=f"no test passes on {device}", device=device)
    yield from _mostly_failing(run, comparison, passing)
    if unexplained := _unexplained_tests(run, comparison):
        message = f"{counted(len(unexplained), 'test')} did not pass, and the comparison does not say why"
        yield Gap(kind="unexplained", message=f"{message}: {unexplained[0]}", test=unexplained[0])


def _mostly_failing(run: "Run", comparison: Comparison, devices: set[str]) -> Iterator[Gap]:
    """A command's failures are compared only by their messages, so many old ones can hide a new one."""
    old = {(change.test, change.device) for change in comparison.changes if change.kind == "already_failing"}
    for device in sorted(devices):
        tests = [result.test for result in run.judged if result.device == device and not result.kernel]
        failing = sum((test, device) in old for test in tests)
        if failing > len(tests) / 2:
            message = f"{failing:,} of {len(tests):,} tests already fail on {device}"
            advice = "fix them, or declare known failures"
            yield Gap(kind="mostly_failing", message=f"{message}; {advice}", device=device)


def _unexplained_tests(run: "Run", comparison: Comparison) -> list[str]:
    """Each test that fails, or that passed only on the base, must be among the comparison's changes."""
    outcomes = {(result.test, result.device): result.outcome for result in run.results}
    explained = {(change.test, change.device) for change in comparison.changes if change.kind != "fixed"}
    failing = [key[0] for key, outcome in outcomes.items() if outcome in FAILING and key not in explained]
    if run.failed or "error" in outcomes.values():
        return failing  # a command may have stopped early, and its failure or error explains the rest
    changed = {change.test for change in comparison.changes}
    return failing + [
        result.test
        for result in (run.base.results if run.base else ())
        if result.outcome == "pass"
        and result.kernel != PLACEHOLDER
        and outcomes.get((result.test, result.device)) not in JUDGED
        and result.test not in changed
    ]


def _timing_gaps(run: "Run", comparison: Comparison) -> Iterator[Gap]:
    if comparison.calibration or any(gap.kind == "timings_discarded" for gap in comparison.gaps):
        return
    explained = {gap.test for gap in comparison.gaps} | {change.test for change in comparison.changes}
    for bench in run.benchmarks:
        # A control that gate.toml names is one of the project's benchmarks, and the change may have hit it.
        if bench.name in explained or (bench.control and not bench.is_likely_regression):
            continue
        if problem := _benchmark_problem(bench, comparison):
            message = f"{bench.name} {problem}"
            yield Gap(kind="undecided_benchmark", message=message, device=bench.device, test=bench.name)
    for ratio in comparison.ratios:
        if ratio.looks_outside and not (ratio.blocking or ratio.accepted):
            message = f"the ratio {ratio.name!r} looks outside its range, but is undecided"
            yield Gap(kind="undecided_benchmark", message=message, test=ratio.name)


def _benchmark_problem(bench: Benchmark, comparison: Comparison) -> str | None:
    """Why a benchmark that does not block cannot pass either."""
    if bench.blocking or bench.accepted or bench.outcome in ("skipped", "unsupported"):
        return None
    if bench.outcome != "pass":
        return f"could not be timed: {bench.reason}"
    if bench.verdict == "slower":
        in_range = any(ratio.cell == bench.name and ratio.verdict == "inside" for ratio in comparison.ratios)
        return None if in_range else "is slower, and that was not accepted"
    if bench.verdict in DECIDED or (bench.verdict == "not_comparable" and bench.is_new):
        return None
    if bench.change is None:
        return f"has no verdict: {bench.reason}"
    if bench.is_likely_regression:
        return f"looks {abs(bench.change):.0%} slower, but {bench.reason}"
    return None
