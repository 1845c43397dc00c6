"""What a commit is held to.

A maintainer's word that a slowdown or lost coverage is intended. It never excuses a new failure.
"""

from collections.abc import Callable, Sequence

from gate.engine.hardware import cards, devices
from gate.engine.hardware.devices import UNIDENTIFIED
from gate.engine.records import Record, Run, Stack
from gate.engine.records.benchmark import Benchmark, Ratio
from gate.engine.records.comparison import LOST_COVERAGE
from gate.engine.selection import matcher


class CardRequirement(Record):
    """A card on which every change must be tested."""

    card: str
    backend: str = ""  # any, if empty
    driver: str = ""  # a range, such as "NVIDIA >= 535, < 580"

    @property
    def label(self) -> str:
        return (
            self.card
            + f" on {self.backend}" * bool(self.backend)
            + f" with {self.driver}" * bool(self.driver)
        )

    def met_by(self, stack: Stack) -> bool:
        return (
            _is_card(stack, self.card)
            and self.backend in ("", stack.backend)
            and (
                not self.driver
                or devices.parse_range(self.driver).contains(stack.driver_family, stack.driver_version)
            )
        )


class Policy(Record):
    """The part of the base branch's gate.toml that a commit's check reads."""

    folder: str = ""  # the project's, from the top of the repository
    required: list[CardRequirement] = []
    optional_backends: list[str] = []
    wanted: list[str] = []
    cards: int = 1  # how many jobs at least share a change's error rate
    settings_digest: str | None = ""  # of those that a comparison must have used; None if any will do
    problems: list[str] = []  # why it cannot be read
    accepted: list[str] = []  # in the pull requests of which a merge queue made the commit

    @property
    def demands(self) -> "Policy":
        """Without what changes no verdict."""
        return self.model_copy(update={"wanted": [], "accepted": []})


def _is_card(stack: Stack, name: str) -> bool:
    """A processor or a software device never stands in for a card, whatever it has been called."""
    if stack.card == UNIDENTIFIED or stack.backend == "build" or not cards.matching(name, [stack.card]):
        return False
    if stack.kind == "cpu":
        return stack.card.endswith(" CPU")
    return stack.kind == "gpu" or cards.resolve(name).vendor == "software"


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
