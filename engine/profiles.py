"""How much testing a run does."""

from dataclasses import dataclass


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
