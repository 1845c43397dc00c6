"""A maintainer's word that a slowdown or lost coverage is intended. It never excuses a new failure."""

from collections.abc import Callable, Sequence

from gate.engine.records import Run
from gate.engine.records.changes import LOST_COVERAGE
from gate.engine.records.timings import Benchmark, Ratio
from gate.engine.selection import matcher


def any_of(expressions: Sequence[str]) -> Callable[[str], bool]:
    matchers = [matcher(expression) for expression in expressions]
    return lambda name: any(matches(name) for matches in matchers)


def accepting(run: Run, expressions: Sequence[str]) -> Run:
    """The comparison with exactly what these -k expressions select accepted, whatever was before."""
    if not (compared := run.comparison) or not (expressions or _accepts_anything(run)):
        return run
    accepts = any_of(expressions)
    changes = [
        one.model_copy(update={"accepted": one.kind in LOST_COVERAGE and accepts(one.test)})
        for one in compared.changes
    ]
    ratios = [_ratio(one, accepts(one.name)) for one in compared.ratios]
    changed = {"accepted": list(dict.fromkeys(expressions)), "changes": changes, "ratios": ratios}
    benchmarks = [_benchmark(one, accepts(one.name)) for one in run.benchmarks]
    return run.model_copy(
        update={"comparison": compared.model_copy(update=changed), "benchmarks": benchmarks}
    )


def _accepts_anything(run: Run) -> bool:
    return run.has_accepted or bool(run.comparison and run.comparison.accepted)


def _ratio(ratio: Ratio, selected: bool) -> Ratio:
    blocking = ratio.verdict == "outside" and not selected
    return ratio.model_copy(update={"blocking": blocking, "accepted": selected and ratio.looks_outside})


def _benchmark(cell: Benchmark, selected: bool) -> Benchmark:
    blocks = cell.blocking or (cell.accepted and cell.verdict == "slower")
    accepted = selected and (blocks or cell.is_clear_loss)
    return cell.model_copy(update={"blocking": blocks and not selected, "accepted": accepted})
