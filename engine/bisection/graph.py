"""The commits between a good one and a bad one, and which of them holds whose changes."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from gate.reference.floats import Array

ELSEWHERE = 0  # the suspect that is no commit of the range: every commit holds it, the good one too
_ROWS_AT_ONCE = 500


class CommitGraph:
    """`parents` has the commits of the range, each after its parents, and so the bad one last."""

    def __init__(self, good: str, parents: Mapping[str, Sequence[str]]) -> None:
        self.good, self.bad, self.parents = good, list(parents)[-1], parents
        outside = [parent for own in parents.values() for parent in own if parent not in parents]
        self.commits = list(dict.fromkeys([good, *outside, *parents]))  # all that may be probed
        self.suspects = ["", *parents]
        self.row = {commit: row for row, commit in enumerate(self.commits)}
        self.holds = np.zeros((len(self.commits), len(self.suspects)), bool)
        self.holds[:, ELSEWHERE] = True
        for column, (commit, own) in enumerate(parents.items(), 1):
            self.holds[self.row[commit]] = self.holds[[0, *(self.row[parent] for parent in own)]].any(axis=0)
            self.holds[self.row[commit], column] = True

    @classmethod
    def line(cls, names: Sequence[str]) -> "CommitGraph":
        """From the good one to the bad one."""
        return cls(names[0], {name: [before] for before, name in pairwise(names)})

    def held_by(self, commit: str) -> Array:
        held: Array = self.holds[self.row[commit]]
        return held

    def sums(self, weights: Array) -> Array:
        """For each commit, the sum of the weights of the suspects that it holds."""
        starts = range(0, len(self.commits), _ROWS_AT_ONCE)  # NumPy widens what it multiplies
        return np.concatenate([self.holds[start : start + _ROWS_AT_ONCE] @ weights for start in starts])

    def alike(self, suspect: int, testable: Array) -> Array:
        """The suspects that no testable commit tells from this one."""
        holding = self.holds[:, suspect]
        return np.flatnonzero(
            self.holds[testable & holding].all(axis=0) & ~self.holds[testable & ~holding].any(axis=0)
        )
