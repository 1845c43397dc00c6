"""What a reader finds in a benchmark program's output."""

from dataclasses import dataclass, field

from gate.engine.records.timings import Direction


class Unreadable(Exception):
    """The output is not in the format, or is cut short. The message names the cause and the line."""


@dataclass(frozen=True, kw_only=True)
class Metric:
    """One row. Its name and axes together tell it from every other row of the output."""

    name: str  # such as "pp512" or "BM_matmul/4096"
    axes: dict[str, str] = field(default_factory=dict)  # such as {"model": "llama 7B Q4_0", "fa": "1"}
    unit: str
    better: Direction
    samples: tuple[float, ...] = ()  # each finite and above zero; empty only with a problem
    problem: str = ""  # why the row has no value, in words that follow its name: "is NaN"
    skipped: bool = False  # the problem is that the program chose not to time it
    deviation: float | None = None  # the standard deviation, where the one sample is a mean of several

    @property
    def key(self) -> tuple[str, frozenset[tuple[str, str]]]:
        return self.name, frozenset(self.axes.items())


@dataclass(frozen=True, kw_only=True)
class BenchmarkReport:
    """The figures, and whatever the output says of its surroundings. Unknown fields are empty."""

    figures: list[Metric]
    backend: str = ""  # in lower case; "cpu" where a GPU build shows that it found no device
    device: str = ""  # the card's name, as printed
    uuid: str = ""
    driver: str = ""
    compiler: str = ""
    build_flags: str = ""
    architecture: str = ""
    commit: str = ""  # of the program that was timed, as printed
    time: str = ""  # when it ran, as printed
    clock_mhz: int = 0  # the highest that it printed
    rated_clock_mhz: int = 0
    env: dict[str, str] = field(default_factory=dict)  # set on a command line that the text shows
    crash: str = ""  # the line that shows that the program died before its end
