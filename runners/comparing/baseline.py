"""What a change's coverage is measured against, even when its base does not build."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from gate.engine.errors import InfrastructureError
from gate.engine.records import FAILING
from gate.runners.comparing.testing import TestedRevision
from gate.runners.config import Config
from gate.runners.discovery import BrokenSuite, Declarations, read_suite
from gate.runners.git import git
from gate.runners.planning import Plan

MAX_ANCESTORS = 5  # each costs a build


@dataclass(frozen=True)
class Baseline:
    """The base's own declarations, as far as they can be read. An ancestor that builds supplies the rest."""

    base: TestedRevision
    test_ancestor: Callable[[str], TestedRevision]

    @cached_property
    def ancestor(self) -> TestedRevision | None:
        """The nearest first parent that builds, if the base does not."""
        if self.base.failed_build not in FAILING:
            return None
        tested = map(self.test_ancestor, self._first_parents[:MAX_ANCESTORS])
        return next((one for one in tested if not one.failed_build), None)

    @property
    def ran(self) -> TestedRevision | None:
        """The commit whose results show which tests there are inside a command."""
        return self.ancestor if self.base.failed_build else self.base

    @property
    def config(self) -> Config:
        side = self.base if self.base.has_config else self.ancestor or self.base
        return side.job.project.config

    @property
    def suite_side(self) -> TestedRevision:
        """The commit whose suite gives the kernels and the references."""
        return self._loaded or self.ancestor or self.base

    @property
    def declarations(self) -> Declarations:
        return self.suite_side.plan.declarations

    @property
    def is_incomplete(self) -> bool:
        """Whether the base may have tests that nothing here shows."""
        if self.base.failed_build not in FAILING or self.ancestor:
            return False
        if not self._loaded:
            return True
        # A command that no commit could ever run has had no tests to lose.
        shallow = git(self.base.side.project.home, "rev-parse", "--is-shallow-repository") != "false"
        may_have_run = shallow or len(self._first_parents) > MAX_ANCESTORS
        return may_have_run and bool(self.config.test or self.config.bench)

    @cached_property
    def _loaded(self) -> TestedRevision | None:
        """The base with its declarations. A suite may load although the build has failed."""
        base = self.base
        if not base.has_config:
            return None
        if not (base.failed_build and base.job.suite):
            return base
        with suppress(BrokenSuite, InfrastructureError):
            declarations = read_suite(base.job.suite, base.side.context)
            if declarations.kernels:
                return replace(base, plan=Plan(declarations, [], []))
        return None

    @cached_property
    def _first_parents(self) -> list[str]:
        """Nearest first, and one more than are tried."""
        limits = ("--first-parent", "--skip=1", f"--max-count={MAX_ANCESTORS + 1}")
        return (git(self.base.side.project.home, "rev-list", *limits, self.base.side.commit) or "").split()
