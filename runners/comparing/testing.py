"""Checking out, building and testing one side."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gate.engine.cases import Case
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.problems import ReferenceProvider
from gate.engine.records import Outcome, Run
from gate.engine.timing.cells import Sweeps
from gate.runners.checkouts.sides import Checkout, has_file, with_config
from gate.runners.commands.running import unbuilt
from gate.runners.comparing.request import CompareRequest
from gate.runners.config import Config
from gate.runners.discovery import BrokenSuite, Declarations
from gate.runners.git import git
from gate.runners.jobs import Job, Observer
from gate.runners.known_failures import load_pinned
from gate.runners.planning import Plan, Test
from gate.runners.project import CONFIG_FILE
from gate.runners.remote import Limits
from gate.runners.running import Recorder, run_with_plan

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
