"""A maintainer's word that a slowdown or lost coverage is intended. It never excuses a new failure."""

from collections.abc import Callable, Sequence

from gate.engine.records import Run
from gate.engine.records.changes import LOST_COVERAGE
from gate.engine.records.timings import Benchmark
from gate.engine.selection import matcher

ACCEPTED = "accepted for this commit"


def any_of(expressions: Sequence[str]) -> Callable[[str], bool]:
    matchers = [matcher(expression) for expression in expressions]
    return lambda name: any(matches(name) for matches in matchers)


def accepting(run: Run, expressions: Sequence[str]) -> Run:
    """The comparison as it stands once whatever these -k expressions select is accepted."""
    if not (compared := run.comparison) or not expressions:
        return run
    accepts = any_of(expressions)
    changes = [
        one.model_copy(update={"accepted": True}) if one.kind in LOST_COVERAGE and accepts(one.test) else one
        for one in compared.changes
    ]
    ratios = [
        one.model_copy(update={"blocking": False}) if accepts(one.name) else one for one in compared.ratios
    ]
    accepted = list(dict.fromkeys([*compared.accepted, *expressions]))
    return run.model_copy(
        update={
            "comparison": compared.model_copy(
                update={"accepted": accepted, "changes": changes, "ratios": ratios}
            ),
            "benchmarks": [
                _accepted(one) if one.blocking and accepts(one.name) else one for one in run.benchmarks
            ],
        }
    )


def _accepted(cell: Benchmark) -> Benchmark:
    return cell.model_copy(update={"blocking": False, "note": "; ".join(filter(None, [cell.note, ACCEPTED]))})
