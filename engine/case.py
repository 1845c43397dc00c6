"""A case, which describes one test input, and a profile, which says how much testing a run does."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

Layout = Literal["contiguous", "strided", "offset", "transposed", "reversed", "broadcast"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)
# In the first three, rows lie in order at one stride. Only a kernel that lists a view gets its cases.
ROW_LAYOUTS, VIEWS = LAYOUTS[:3], LAYOUTS[3:]

Param = bool | int | float | str | None
# Every float input is NaN. Such a case is not judged: it leaves NaN in whatever memory the kernel reuses.
NAN_VALUES = "nan"


@dataclass(frozen=True)
class Case:
    """The description of one test input. Kernels, launch functions and references get it first.

    Each size and parameter is an attribute too, as in `case.cols` and `case.eps`.

    - `op`: the op's name. With a dtype other than f32, that follows it, as in `"matmul@bf16"`.
    - `type`: the format under test, such as `"Q4_0"`. For an op with none, it is the dtype, such as `"F32"`.
    - `shape`: the size of each of the op's dimensions.
    - `params`: the value of each of the op's parameters.
    - `layout`: one of the kernel's `layouts`.
    - `profile`: the distribution of the input values, such as `"outliers"`. Reports show it as `values=`.
    - `seed`: the seed from which those values are drawn.
    """

    op: str
    type: str
    shape: dict[str, int]
    params: dict[str, Param] = field(default_factory=dict)
    layout: Layout = "contiguous"
    profile: str = "ordinary"
    seed: int = 0

    def __getattr__(self, name: str) -> Any:
        fields = self.__dict__
        if name in fields.get("shape", ()):
            return fields["shape"][name]
        named = {**fields.get("shape", {}), **fields.get("params", {})}
        if name not in named:
            raise AttributeError(
                f"a {fields.get('op')} case has no {name!r}; it has type, {', '.join(named)}"
            )
        return named[name]

    def __hash__(self) -> int:
        return hash((self.seed, self.profile, self.layout, *self.shape.values()))

    def __str__(self) -> str:
        named = " ".join(f"{name}={value}" for name, value in (self.shape | self.params).items())
        return f"{named} layout={self.layout} values={self.profile} seed={self.seed}"

    def resized(self, **shape: int) -> Self:
        return replace(self, shape=self.shape | shape)


@dataclass(frozen=True)
class CaseError:
    """The error of a case's least accurate float output, relative to the root mean square of its answer."""

    worst: float
    typical: float  # the upper quartile, which a few values that round the other way do not move
    elements: int


def op_key(name: str, dtype: str) -> str:
    """The catalog's name for an op whose float tensors have this dtype."""
    return name if dtype == "f32" else f"{name}@{dtype}"


def split_op_key(key: str) -> tuple[str, str]:
    name, _, dtype = key.partition("@")
    return name, dtype or "f32"


def op_label(key: str) -> str:
    """An op's name in a test's id. Checks may share one, so their keys end in `:backend/kernel`."""
    return split_op_key(key)[0].partition(":")[0]


@dataclass(frozen=True)
class Profile:
    name: str
    full: bool  # include whole model shapes and the largest launches
    searched_cases: int  # for each op and type, after the fixed edges
    reach: int  # multiplies the largest size drawn in each dimension
    max_work: int  # the largest product of a drawn case's sizes
    repeat_factor: int  # multiplies the repeats of the edges that look for races
    shrink_s: float  # the time for shrinking one failure


SMOKE = Profile("smoke", False, 30, reach=1, max_work=1 << 20, repeat_factor=1, shrink_s=10)
FULL = Profile("full", True, 400, reach=4, max_work=1 << 22, repeat_factor=8, shrink_s=60)
PROFILES = {profile.name: profile for profile in (SMOKE, FULL)}
