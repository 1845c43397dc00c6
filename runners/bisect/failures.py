"""Finding a new failure at the bad commit, and looking for that same failure at other commits."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from gate.engine.bisect.records import BisectTarget, Probe, Signature, headline, probe_from
from gate.engine.cases import saved
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.records import BUILD, FAILING, Result, Run, Stack
from gate.engine.selection import matcher
from gate.runners.bisect.builds import BuildCache, Unbuildable
from gate.runners.checkout.revision import BuiltRevision, with_repository
from gate.runners.config.schema import Config
from gate.runners.external.device_evidence import device_suffix
from gate.runners.job import Job, Observer, Quiet
from gate.runners.run.plan import NamedCard, Plan, Test, plan_suite
from gate.runners.run.replay import replay_one
from gate.runners.run.run import run_job
from gate.runners.worker.references import WorkerReferences, vectors_of

REPEATS = 3


class FailureProber:
    def __init__(
        self, builds: BuildCache, observer: Observer, keep: Callable[[Run], None], card: NamedCard
    ) -> None:
        self._builds, self._job, self._observer, self._keep = builds, builds.job, observer, keep
        self._card = card
        self._plans: dict[str, Plan] = {}
        self._kept: set[object] = set()
        self._at_good: Run | None = None
        self.old: set[str] = set()  # the tests that fail in the same way at both ends

    def broken_build(self, error: Unbuildable) -> BisectTarget | None:
        """A bad commit that does not build is itself the failure, unless the machine is at fault."""
        revision, selected = error.revision, matcher(self._job.selection)
        if not (revision.has_config and error.failure.outcome in FAILING and selected(BUILD)):
            return None
        return BisectTarget(failure=Signature.of(error.failure, revision.build.devices[0].stack))

    def run(self, commit: str) -> Run:
        """Run every selected test. Raises Unbuildable."""
        built = self._builds.get(commit)
        return self._run(built, built.job)

    def new_failure(self, run: Run, good: str) -> BisectTarget | None:
        """The first failure that the good commit does not show. Raises Unbuildable."""
        config = self._builds.get(run.commit or "").config
        failures = [signature_in(run, result, config) for result in run.results if result.outcome in FAILING]
        for index, first in enumerate(failures):
            if not self._is_old(first, good):
                # Each saved case would cost a process to try, so those are listed untried.
                later = failures[index + 1 :]
                others = [other.test for other in later if other.case or not self._is_old(other, good)]
                return BisectTarget(failure=first, others=list(dict.fromkeys(others)))
        return None

    def probe(self, commit: str, signature: Signature) -> Probe:
        try:
            built = self._builds.get(commit)
            if signature.test == BUILD:
                return Probe(commit=commit)
            return self._replay(built, signature) if signature.case else self._rerun(built, signature)
        except Unbuildable as error:
            if signature.test == BUILD and error.revision.has_config:
                return signature.probe_of(commit, [error.failure])
            return error.skip
        except UsageError as error:  # such as a suite that cannot be imported
            return Probe(commit=commit, skip=headline(str(error)))

    def _is_old(self, signature: Signature, good: str) -> bool:
        if signature.case:
            shown = signature.test in self.old or self.probe(good, signature).failed
        else:
            built = self._builds.get(good)
            self._at_good = self._at_good or self._run(built, replace(built.job, suite=None))
            shown = signature.probe_of(good, self._at_good.results).failed
        if shown:
            self.old.add(signature.test)
        return shown

    def _run(self, built: BuiltRevision, job: Job) -> Run:
        run = run_job(job, built.context, Quiet(self._observer.warn))
        if not run.complete or built.context.stop.is_set():
            raise Interrupted
        self._card.check(run.devices)
        # Hundreds of reruns with the same outcomes would only crowd the database.
        outcomes = (run.commit, hash(tuple((result.test, result.outcome) for result in run.results)))
        if (
            run.results
            and built.commit not in self._builds.ignores_known_failures
            and outcomes not in self._kept
        ):
            self._kept.add(outcomes)
            self._keep(with_repository(run, self._job.project))
        return run

    def _rerun(self, built: BuiltRevision, signature: Signature) -> Probe:
        job = built.job
        if signature.command:
            tests = [test for test in built.config.test if test.name.lower() == signature.command.lower()]
            project = replace(job.project, config=job.project.config.model_copy(update={"test": tests}))
            backends = tuple(
                name for name in job.backends if name.partition(":")[0] == signature.stack.backend
            )
            job = replace(job, project=project, suite=None, selection="", backends=backends)
        run = self._run(built, job)
        for device in run.devices:
            _check_driver(device.stack, signature)
        return signature.probe_of(built.commit, run.results)

    def _replay(self, built: BuiltRevision, signature: Signature) -> Probe:
        commit, job, context = built.commit, built.job, built.context
        if job.suite is None:
            return Probe(commit=commit, absent=True)
        if commit not in self._plans:
            on_backend = replace(job, backends=(signature.stack.backend,), selection="")
            self._plans[commit] = plan_suite(on_backend, job.suite, context)
        plan = self._plans[commit]
        test = _planned(plan, signature)
        if isinstance(test, Probe):
            return test.model_copy(update={"commit": commit})
        case = self._saved_case(signature)
        repeats = saved.REPEATS_OF_A_FLAKE if case.origin.flaky else REPEATS
        with closing(WorkerReferences(context, job.suite)) as reference:
            vectors = vectors_of(plan.declarations.catalog, case.case.op, case.case.type, reference)
            try:
                seen = replay_one(
                    test, test.subject(vectors, job.limits.case_s), case.vectors(vectors), repeats
                )
            finally:
                for backend in plan.backends:
                    backend.finish()
        _check_driver(seen.device.stack, signature)
        if seen.outcome == "error":
            del self._plans[commit]  # its device may have been set aside
        return probe_from(commit, seen.outcome, seen.reason, same_failure=seen.kind == signature.kind)

    def _saved_case(self, signature: Signature) -> saved.SavedCase:
        try:
            return saved.load(self._job.project.home / (signature.case or ""))
        except UsageError as error:
            raise InfrastructureError(f"{error}; use --fresh to restart the search") from None


def _planned(plan: Plan, signature: Signature) -> Test | Probe:
    """The test, or what its absence means."""
    for test in plan.tests:
        if (test.id, test.backend.device.id) == (signature.test, signature.device):
            return test
    declared = (kernel.test_id(type) for kernel in plan.declarations.kernels for type in kernel.types)
    if signature.test not in declared:
        return Probe(commit="", absent=True)
    reason = "; ".join(untested.reason for untested in plan.untested) or "the device is missing"
    return probe_from("", "error", f"{signature.device} cannot run: {reason}", same_failure=False)


def signature_in(run: Run, result: Result, config: Config) -> Signature:
    names = (test.name for test in config.test if result.device.endswith(f"/{device_suffix(test)}"))
    return Signature.of(result, run.stack_of(result), next(names, ""))


def _check_driver(now: Stack, signature: Signature) -> None:
    then = signature.stack
    same_card = (now.card, now.backend) == (then.card, then.backend)
    if same_card and now.driver_version and then.driver_version and now.driver != then.driver:
        raise InfrastructureError(
            f"the driver is now {now.driver}, and was {then.driver}; use --fresh to restart the search"
        )


def why_nothing_was_judged(run: Run) -> str:
    reasons = [f"{untested.backend}: {untested.reason}" for untested in run.untested]
    reasons += [f"{result.test}: {headline(result.reason or '')}" for result in run.results]
    return "; ".join(reasons[:3]) or "there is no test, or none is selected"
