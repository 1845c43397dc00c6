"""A case: one input, described by a shape, a layout, a value profile and a seed.

How much testing a run does.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

Layout = Literal["contiguous", "strided", "offset"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)


@dataclass(frozen=True)
class Case:
    """What a kernel gets as its first argument. Shape and parameters read as attributes: `case.cols`."""

    op: str
    type: str
    shape: dict[str, int]
    params: dict[str, int | float | str] = field(default_factory=dict)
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
class Profile:
    name: str
    full: bool  # include whole model shapes and the largest launches
    searched_cases: int  # for each op and type, after the fixed edges
    reach: int  # multiplies the largest size drawn in each dimension
    max_work: int  # the most that the dimensions of a drawn case multiply to
    repeat_factor: int
    shrink_s: float  # for one failure


SMOKE = Profile("smoke", False, 30, reach=1, max_work=1 << 20, repeat_factor=1, shrink_s=10)
FULL = Profile("full", True, 400, reach=4, max_work=1 << 22, repeat_factor=8, shrink_s=60)
PROFILES = {profile.name: profile for profile in (SMOKE, FULL)}
