"""Checking out, building and testing one side.

What a change's coverage is measured against, even when its base does not build.

A suite's own ops and formats are judged by the base's references, which a change cannot edit.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from gate.engine.benchmark.sweeps import Sweeps
from gate.engine.case import Case
from gate.engine.cases.vectors import ReferenceProvider, VectorFactory
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.records import FAILING, Outcome, Run
from gate.runners.checkout.revision import Checkout, has_file, with_config
from gate.runners.compare.request import CompareRequest
from gate.runners.config.project import CONFIG_FILE
from gate.runners.config.schema import Config
from gate.runners.external.run import unbuilt
from gate.runners.job import Job, Observer
from gate.runners.run.known_failures import load_pinned
from gate.runners.run.plan import Plan, Test
from gate.runners.run.run import Recorder, run_with_plan
from gate.runners.system.git import git
from gate.runners.worker.backend import Limits
from gate.runners.worker.discovery import BrokenSuite, Declarations, read_suite
from gate.runners.worker.references import WorkerReferences, vectors_of

MAX_ANCESTORS = 5  # each costs a build


NO_PLAN = Plan(Declarations(), [], [])


@dataclass(frozen=True)
class TestedRevision:
    __test__ = False  # not a pytest class

    side: Checkout
    job: Job
    run: Run
    plan: Plan = NO_PLAN  # its workers have ended, and start again when they are needed
    has_config: bool = True  # if not, its gate.toml could not be read

    @property
    def failed_build(self) -> Outcome | None:
        return self.run.failed_build

    @property
    def tests(self) -> dict[tuple[str, str], Test]:
        return {(test.id, test.backend.device.id): test for test in self.plan.tests}

    def end_workers(self) -> None:
        for backend in self.plan.backends:
            backend.finish()


def test_side(
    side: Checkout,
    request: CompareRequest,
    policy: Config,
    observer: Observer,
    *,
    sweeps: Callable[[Config], Sweeps | None],
    references: Callable[[Case, Declarations], ReferenceProvider | None] | None = None,
) -> TestedRevision:
    """A gate.toml or a suite that does not load counts as a build that fails."""
    job = Job(project=side.project, suite=None, profile=request.profile, limits=Limits(), seed=request.seed)
    try:
        side = with_config(side)
        if references:
            _check_pinned_cases(side, request)
    except UsageError as error:
        return replace(_unbuilt(side, job, "fail", str(error)), has_config=False)
    config = side.project.config.model_copy(
        update={"known_failure": policy.known_failure, "cards": policy.cards}
    )
    side = replace(side, project=replace(side.project, config=config))
    job = replace(
        job,
        project=side.project,
        suite=side.suite(ggml=request.ggml),
        limits=Limits(request.timeout_s or config.timeout_s, config.compile_timeout_s),
        backends=request.backends,
        selection=request.selection,
        card=request.card,
        build=True,
        commands=True,
        sweeps=sweeps(config),
        references=references,
        is_base=references is None,
    )
    try:
        run, plan = run_with_plan(job, side.context, observer)
        side.assets.check_unchanged()
    except (BrokenSuite, InfrastructureError) as error:
        return _unbuilt(side, job, "error" if isinstance(error, InfrastructureError) else "fail", str(error))
    return TestedRevision(side, job, run, plan or NO_PLAN)


def _check_pinned_cases(head: Checkout, request: CompareRequest) -> None:
    """The head's known failures apply once it is merged. A case that the base had lost is not its fault."""
    origin, base = request.origin, request.commits.base
    settings_on_base = git(origin.root, "cat-file", "blob", f"{base}:./{CONFIG_FILE}") or ""
    for entry in head.project.config.known_failure:
        if entry.case and (entry.case not in settings_on_base or has_file(origin, base, entry.case)):
            load_pinned(head.project, entry)


def _unbuilt(side: Checkout, job: Job, outcome: Outcome, reason: str) -> TestedRevision:
    part = unbuilt(outcome, reason, side.context)
    return TestedRevision(side, job, Recorder(job).run(side.project.describe_code({}), [part]))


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


class References:
    def __init__(self, base: TestedRevision, request: CompareRequest, owned: ExitStack) -> None:
        self._base, self._request, self._owned = base, request, owned
        self._solver = self._solver_of(base)
        self._heads: WorkerReferences | None = None
        self._makers: dict[tuple[str, str], VectorFactory] = {}

    def of_base(self, case: Case, head: Declarations) -> ReferenceProvider | None:
        """None where the base has no such reference, or a maintainer has accepted the head's."""
        kernels = (one for one in head.kernels if one.op == case.op and case.type in one.types)
        accepted = any(self._request.accepts(kernel.test_id(case.type)) for kernel in kernels)
        return self._solver if self.agree(head, case.op, case.type) and not accepted else None

    def agree(self, head: Declarations, op: str, type: str) -> bool:
        """Whether both sides mean the same arrays by this op and type."""
        return _descriptions(self._base.plan.declarations, op, type) == _descriptions(head, op, type)

    def maker(self, head: TestedRevision, test: Test) -> VectorFactory:
        key, declarations = (test.kernel.op, test.type), head.plan.declarations
        if key not in self._makers:
            self._heads = self._heads or self._solver_of(head)
            solver = self.of_base(Case(*key, {}), declarations) or self._heads
            self._makers = {key: vectors_of(declarations.catalog, *key, solver)}  # each may hold much
        return self._makers[key]

    def _solver_of(self, tested: TestedRevision) -> WorkerReferences:
        return self._owned.enter_context(closing(WorkerReferences(tested.side.context, tested.job.suite)))


def _descriptions(declarations: Declarations, op: str, type: str) -> list[object]:
    return [
        *(one for one in declarations.ops if one.name == op),
        *(f for f in declarations.formats if f.name == type),
    ]
