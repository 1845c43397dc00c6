"""Testing one commit, and what the head is compared with: the base's results, tests and references."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

from gate.engine.case import split_op_key
from gate.engine.cases.vectors import ReferenceProvider, VectorFactory
from gate.engine.errors import InfrastructureError
from gate.engine.records import FAILING, Outcome, Result, Run
from gate.runners.checkout.revision import Builder, BuiltRevision
from gate.runners.compare.kept_results import ResultFiles
from gate.runners.compare.request import CompareRequest
from gate.runners.config.schema import Config
from gate.runners.job import Job, Observer
from gate.runners.run.plan import Plan, Test
from gate.runners.run.run import Recorder, run_with_plan
from gate.runners.system.git import git
from gate.runners.worker.backend import Limits
from gate.runners.worker.discovery import BrokenSuite, Declarations, read_suite
from gate.runners.worker.references import WorkerReferences, vectors_of

MAX_ANCESTORS = 5  # each costs a build
NO_PLAN = Plan(Declarations(), [], [])

ResultKey = tuple[str, str]  # a test and a device


def key_of(result: Result) -> ResultKey:
    return result.test, result.device


@dataclass(frozen=True)
class TestedRevision:
    """A built revision with its test results."""

    __test__ = False  # not a pytest class

    built: BuiltRevision
    run: Run
    plan: Plan = NO_PLAN  # its workers have ended, and start again when they are needed

    @property
    def job(self) -> Job:
        return self.built.job

    @property
    def failed_build(self) -> Outcome | None:
        return self.run.failed_build

    @property
    def build_error(self) -> str | None:
        return self.built.failure.reason if self.built.failure else None

    @cached_property
    def tests(self) -> dict[ResultKey, Test]:
        return {test.key: test for test in self.plan.tests}

    def end_workers(self) -> None:
        for backend in self.plan.backends:
            backend.finish()


def build_and_test(
    builder: Builder,
    commit: str,
    name: str,
    job: Job,
    policy: Config,
    configure: Callable[[Job], Job] = lambda job: job,
) -> TestedRevision:
    """Build a commit, and test it with the policy's known failures and cards."""

    def under_policy(job: Job) -> Job:
        config = job.project.config
        job = replace(job, limits=Limits(config.timeout_s, config.compile_timeout_s), commands=True)
        job = configure(job)
        config = config.model_copy(update={"known_failure": policy.known_failure, "cards": policy.cards})
        return replace(job, project=replace(job.project, config=config))

    began = datetime.now(UTC), time.monotonic()
    built = builder.build(commit, name, job, under_policy)
    if job.is_base and built.key and builder.project_cache:
        built = replace(built, job=replace(built.job, kept=ResultFiles.of(built, builder.project_cache)))
    tested = _test(built, builder.observer)
    return replace(tested, run=with_duration(tested.run, *began))


def _test(built: BuiltRevision, observer: Observer) -> TestedRevision:
    """A suite that does not load, or an asset that was overwritten, counts as a failed build."""
    try:
        if built.build.complete and not built.failure:
            run, plan = run_with_plan(built.job, built.context, observer)
            built.assets.check_unchanged()
            run = run.model_copy(update={"compilations": [*built.build.compilations, *run.compilations]})
            if plan:
                built = replace(built, job=replace(built.job, scope=plan.scope))
            return TestedRevision(built, run, plan or NO_PLAN)
        built.assets.check_unchanged()
    except InfrastructureError as error:
        built = built.failed("error", error)
    except BrokenSuite as error:
        built = built.failed("fail", error)
    return TestedRevision(built, Recorder(built.job).run(built.job.project.describe_code({}), [built.build]))


def with_duration(run: Run, started_at: datetime, clock_s: float) -> Run:
    return run.model_copy(
        update={"started_at": started_at, "duration_s": round(time.monotonic() - clock_s, 2)}
    )


@dataclass(frozen=True)
class Baseline:
    """What coverage is measured against. If the base does not build, an ancestor fills in what it lacks."""

    base: TestedRevision
    test_ancestor: Callable[[str], TestedRevision]

    @cached_property
    def ancestor(self) -> TestedRevision | None:
        """The nearest first parent that builds, if the base does not."""
        if self.base.failed_build not in FAILING:
            return None
        ancestors = map(self.test_ancestor, self._first_parents[:MAX_ANCESTORS])
        return next((ancestor for ancestor in ancestors if not ancestor.failed_build), None)

    @property
    def tested(self) -> TestedRevision | None:
        """The commit whose tests ran, which shows what tests each command contains."""
        return self.ancestor if self.base.failed_build else self.base

    @property
    def config(self) -> Config:
        tested = self.base if self.base.built.has_config else self.ancestor or self.base
        return tested.built.config

    @property
    def suite_revision(self) -> TestedRevision:
        """The commit whose suite gives the kernels and the references."""
        return self._loaded or self.ancestor or self.base

    @property
    def declarations(self) -> Declarations:
        return self.suite_revision.plan.declarations

    @property
    def is_incomplete(self) -> bool:
        """Whether the base may have tests that cannot be listed."""
        if self.base.failed_build not in FAILING or self.ancestor:
            return False
        if not self._loaded:
            return True
        # A command that no commit could ever run has had no tests to lose.
        shallow = git(self.base.job.project.home, "rev-parse", "--is-shallow-repository") != "false"
        may_have_run = shallow or len(self._first_parents) > MAX_ANCESTORS
        return may_have_run and bool(self.config.test or self.config.bench)

    @cached_property
    def _loaded(self) -> TestedRevision | None:
        """The base with its declarations. A suite may load although the build has failed."""
        base = self.base
        if not base.built.has_config:
            return None
        if not (base.failed_build and base.job.suite):
            return base
        with suppress(BrokenSuite, InfrastructureError):
            declarations = read_suite(base.job.suite, base.built.context)
            if declarations.kernels:
                return replace(base, plan=Plan(declarations, [], []))
        return None

    @cached_property
    def _first_parents(self) -> list[str]:
        """Nearest first, and one more than are tried."""
        limits = ("--first-parent", "--skip=1", f"--max-count={MAX_ANCESTORS + 1}")
        return (git(self.base.job.project.home, "rev-list", *limits, self.base.built.commit) or "").split()


class References:
    """A suite's own ops and formats are judged by the base's references, which a change cannot edit."""

    def __init__(self, base: TestedRevision, request: CompareRequest, cleanup: ExitStack) -> None:
        self._base, self._request, self._cleanup = base, request, cleanup
        self._on_base = self._provider(base)
        self._on_head: WorkerReferences | None = None
        self._factories: dict[tuple[str, str], VectorFactory] = {}

    def of_base(self, op: str, type: str, head: Declarations) -> ReferenceProvider | None:
        """The base's reference. None if it has no such op, or a maintainer has accepted the head's."""
        kernels = (kernel for kernel in head.kernels if kernel.op == op and type in kernel.types)
        accepted = any(self._request.accepts(kernel.test_id(type)) for kernel in kernels)
        return self._on_base if self.agree(head, op, type) and not accepted else None

    def agree(self, head: Declarations, op: str, type: str) -> bool:
        """Whether both sides mean the same arrays by this op and type."""
        return _descriptions(self._base.plan.declarations, op, type) == _descriptions(head, op, type)

    def vectors(self, head: TestedRevision, test: Test) -> VectorFactory:
        key, declarations = (test.kernel.op, test.type), head.plan.declarations
        if key not in self._factories:
            self._on_head = self._on_head or self._provider(head)
            provider = self.of_base(*key, declarations) or self._on_head
            self._factories = {
                key: vectors_of(declarations.catalog, *key, provider)
            }  # only one is kept: each may be large
        return self._factories[key]

    def _provider(self, tested: TestedRevision) -> WorkerReferences:
        return self._cleanup.enter_context(closing(WorkerReferences(tested.built.context, tested.job.suite)))


def _descriptions(declarations: Declarations, op: str, type: str) -> list[object]:
    return [
        *(described for described in declarations.ops if described.name == split_op_key(op)[0]),
        *(described for described in declarations.formats if described.name == type),
    ]
