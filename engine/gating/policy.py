"""The policy that a commit is held to, and acceptances of regressions and lost coverage."""

from collections.abc import Callable, Sequence

from gate.engine.benchmark.ratios import RatioRange
from gate.engine.hardware import cards
from gate.engine.hardware.devices import UNIDENTIFIED, parse_range
from gate.engine.records import BUILD, Record, Run, Stack
from gate.engine.records.benchmark import Benchmark, Ratio
from gate.engine.records.comparison import ACCEPTABLE
from gate.engine.selection import matcher


class CardRequirement(Record):
    """A card on which every change must be tested."""

    card: str
    backend: str = ""  # any, if empty
    driver: str = ""  # a range, such as "NVIDIA >= 535, < 580"

    @property
    def label(self) -> str:
        backend = f" on {self.backend}" if self.backend else ""
        driver = f" with {self.driver}" if self.driver else ""
        return self.card + backend + driver

    def met_by(self, stack: Stack) -> bool:
        if not _is_card(stack, self.card) or self.backend not in ("", stack.backend):
            return False
        return not self.driver or parse_range(self.driver).contains(stack.driver_family, stack.driver_version)


class DriftPolicy(Record):
    """`[drift]` in gate.toml."""

    anchor: str = ""
    tags: str = "*[0-9]*"
    days: int = 30
    every_days: int = 7


class Reporting(Record):
    """The part of gate.toml that pages and scheduled jobs read."""

    ratios: list[RatioRange] = []
    stale_after_days: int = 90
    stale_after_commits: int | None = None
    drift: DriftPolicy = DriftPolicy()


class Policy(Record):
    """The part of the base branch's gate.toml that a commit's check reads."""

    folder: str = ""  # the project's folder, from the top of the repository
    required: list[CardRequirement] = []
    optional_backends: list[str] = []
    wanted: list[str] = []
    cards: int = 1  # the least number of jobs that share a change's error rate
    settings_digest: str | None = ""  # of the settings that a comparison must use; None if any will do
    problems: list[str] = []  # why it cannot be read
    accepted: list[str] = []  # for a merge queue's commit: what its pull requests had accepted
    reporting: Reporting = Reporting()

    @property
    def requirements(self) -> "Policy":
        """The policy without the fields that require nothing of a commit."""
        return self.model_copy(update={"wanted": [], "accepted": [], "reporting": Reporting()})


def _is_card(stack: Stack, name: str) -> bool:
    """Whether the stack is this card. A CPU or a software device is never a GPU, whatever its name."""
    if stack.card == UNIDENTIFIED or stack.backend == BUILD or not cards.matching(name, [stack.card]):
        return False
    if stack.kind == "cpu":
        return stack.card.endswith(" CPU")
    return stack.kind == "gpu" or cards.resolve(name).vendor == "software"


def any_of(expressions: Sequence[str]) -> Callable[[str], bool]:
    matchers = [matcher(expression) for expression in expressions]
    return lambda name: any(matches(name) for matches in matchers)


def accepting(run: Run, expressions: Sequence[str]) -> Run:
    """The run with exactly what these -k expressions select accepted. A new failure never is."""
    comparison = run.comparison
    if not comparison or not (expressions or comparison.accepted or run.has_accepted):
        return run
    selects = any_of(expressions)
    changes = [
        change.model_copy(update={"accepted": change.kind in ACCEPTABLE and selects(change.test)})
        for change in comparison.changes
    ]
    ratios = [_ratio(ratio, selects(ratio.name)) for ratio in comparison.ratios]
    benchmarks = [_benchmark(bench, selects(bench.name)) for bench in run.benchmarks]
    accepted = list(dict.fromkeys(expressions))
    comparison = comparison.model_copy(update={"accepted": accepted, "changes": changes, "ratios": ratios})
    return run.model_copy(update={"comparison": comparison, "benchmarks": benchmarks})


def _ratio(ratio: Ratio, selected: bool) -> Ratio:
    blocking = ratio.verdict == "outside" and not selected
    return ratio.model_copy(update={"blocking": blocking, "accepted": selected and ratio.looks_outside})


def _benchmark(bench: Benchmark, selected: bool) -> Benchmark:
    blocks = bench.blocking or (bench.accepted and bench.verdict == "slower")
    accepted = selected and (blocks or bench.is_likely_regression)
    return bench.model_copy(update={"blocking": blocks and not selected, "accepted": accepted})
