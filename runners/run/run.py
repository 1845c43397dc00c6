"""`gate run` from start to end: build, run the suite and the test commands, and make the record."""

import re
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

from threadpoolctl import threadpool_limits

from gate.engine.api.declaration import Kernel
from gate.engine.cases.vectors import LocalReferences, ReferenceProvider, VectorFactory
from gate.engine.errors import Interrupted
from gate.engine.ops.registry import Catalog
from gate.engine.records import (
    FAILING,
    FORMAT,
    JUDGED,
    Code,
    DeclaredPart,
    OpCoverage,
    Result,
    Run,
    TestedDevice,
    Untested,
)
from gate.engine.selection import matcher
from gate.engine.text import PLACEHOLDER
from gate.runners.config.project import BUNDLED, CONFIG_FILE
from gate.runners.external import run
from gate.runners.job import Job, Observer, Part, unaffected
from gate.runners.run.case_store import CaseStore
from gate.runners.run.earlier_build import EarlierBuild
from gate.runners.run.known_failures import excused
from gate.runners.run.plan import Plan, check_backend_names, plan_suite
from gate.runners.run.supervisor import Supervisor
from gate.runners.system import stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import WorkerBackend
from gate.runners.worker.references import WorkerReferences


class Recorder:
    """Made when a job starts, to turn its parts into a run file when it ends."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._started_at, self._clock = datetime.now(UTC), time.monotonic()

    def run(self, code: Code, parts: list[Part], kernels: Sequence[Kernel] = ()) -> Run:
        job = self.job
        bundled = job.suite == BUNDLED
        options = [*sorted(job.backend_names), *([job.model.name] if job.model else [])]
        return Run(
            **dict(code),
            format=FORMAT,
            id=str(uuid.uuid4()),
            gate_version=version("gpu-kernel-gate"),
            started_at=self._started_at,
            duration_s=round(time.monotonic() - self._clock, 2),
            suite=re.sub(r"^\.\./.*/", "../", job.project.portable_name(job.suite or CONFIG_FILE)),
            bundled=bundled,
            profile=job.profile.name,
            seed=job.seed,
            selection=job.selection,
            partial=job.project.is_replaced_by(job.suite, commands=job.commands),
            shard=(job.shard.number, job.shard.count) if job.shard.count > 1 else None,
            shard_options=options if job.shard.count > 1 else [],
            scoped=not job.scope.is_everything,
            sanitizer=job.sanitizer,
            source="measured",
            complete=all(part.complete for part in parts),
            declared=[] if bundled else _declared(job, kernels),
            optional_backends=job.project.config.cards.optional_backends,
            devices=list({device.id: device for part in parts for device in part.devices}.values()),
            untested=[backend for part in parts for backend in part.untested],
            untested_types=[name for part in parts for name in part.untested_types],
            op_coverage=[entry for part in parts for entry in part.op_coverage],
            results=[result for part in parts for result in part.results],
            compilations=[entry for part in parts for entry in part.compilations],
        ).counted()


def _declared(job: Job, kernels: Sequence[Kernel]) -> list[DeclaredPart]:
    """What the commit owes, from all shards together."""
    backends = dict.fromkeys(
        kernel.backend
        for kernel in kernels
        if kernel.name != PLACEHOLDER
        and any(job.scope.has_kernel(kernel.test_id(t), kernel.backend) for t in kernel.types)
    )
    declared = [DeclaredPart(kind="kernels", backend=backend) for backend in backends]
    for test in (test for test in job.project.config.test if job.scope.has_command(test.required_backends)):
        declared += [
            DeclaredPart(kind="test", name=test.name, backend=name) for name in test.required_backends or [""]
        ]
    return declared


def run_job(job: Job, context: WorkerContext, observer: Observer) -> Run:
    with job.project.noting_products():
        return run_with_plan(job, context, observer)[0]


def run_with_plan(job: Job, context: WorkerContext, observer: Observer) -> tuple[Run, Plan | None]:
    recorder = Recorder(job)
    matcher(job.selection)  # bad usage is reported before a long build
    if job.suite is None:
        check_backend_names(job, set())
    earlier_build = EarlierBuild(job)
    with job.project.noting_products():
        parts = [run.build(job, context, observer) if job.build and job.suite != BUNDLED else Part()]
        built = parts[0].complete and not parts[0].results
        plan = plan_suite(job, job.suite, context) if built and job.suite else None
    if plan and plan.scope != job.scope:
        observer.warn("part of an [[affects]] rule's `tests` selects no kernel, so every test runs")
        recorder.job = job = replace(job, scope=plan.scope)
    code = job.project.describe_code(plan.declarations.files if plan else {})
    if plan and job.suite:
        parts.append(_run_suite(job, job.suite, plan, context, observer))
    if plan and job.suite and job.model and job.shard.has(job.model.name) and parts[-1].complete:
        from gate.runners.run.model import judge_model  # it loads all of ggml's ops

        part = judge_model(job, job.suite, job.model, context, observer)
        reported = {untested.backend for untested in plan.untested}
        parts.append(replace(part, untested=[u for u in part.untested if u.backend not in reported]))
    if built and job.commands and parts[-1].complete:
        try:
            parts.append(_run_commands(job, context, observer))
        except Interrupted:
            parts.append(Part(complete=False))

    sites = {site for part in parts for site in part.sites}
    stale = earlier_build.why_it_may_be_stale(plan.declarations if plan else None, sites)
    if stale and built and code.commit and not code.dirty:
        observer.warn(f"this run cannot pass the commit, since it may test another commit's build: {stale}")
        code = code.model_copy(update={"dirty": True})
    if built and all(part.complete for part in parts):
        parts.append(Part(untested=list(_unjudged_backends(job, plan, parts))))
    return recorder.run(code, parts, plan.declarations.kernels if plan else ()), plan


def _run_suite(job: Job, suite: str, plan: Plan, context: WorkerContext, observer: Observer) -> Part:
    identify = partial(stacks.identify, extra_env=context.extra_env, card_name=job.card)
    devices = [identify(backend.device) for backend in plan.backends]
    earlier = _earlier_results(job, devices)
    results = list(_without_running(job, plan, earlier))
    settled = {(result.test, result.device) for result in results}
    tests = [test for test in plan.tests if test.key not in settled]
    counts = Counter(test.backend for test in tests)
    observer.planned(devices, {backend.device.id: counts[backend] for backend in plan.backends})
    case_store = CaseStore(job.project, suite, observer.warn)
    catalog = plan.declarations.catalog
    try:
        # References are small, and idle BLAS threads would spin on the workers' cores.
        with (
            threadpool_limits(1),
            closing(WorkerReferences(context, suite)) as suites_own,
        ):
            vectors_for = partial(_vectors, job, plan, catalog, suites_own)
            supervisor = Supervisor(job, catalog, case_store, observer, context, vectors_for)
            results += supervisor.run(tests)
        complete = len(results) == len(plan.tests)
    except BaseException:
        context.stop.set()
        raise
    finally:
        results += [late for backend in plan.backends if (late := _late_report(backend))]
    if job.kept and tests:
        job.kept.save(
            "kernels", Part(devices, [*earlier, *(r for r in results if _is_lasting(r) and not r.reused)])
        )
    return _with_ggml_coverage(Part(devices, results, plan.untested, complete), plan, context)


def _vectors(
    job: Job, plan: Plan, catalog: Catalog, suites_own: ReferenceProvider, op: str, type: str
) -> VectorFactory:
    is_own = catalog.is_own(op, type)
    of_base = job.references(op, type, plan.declarations) if job.references else None
    provider = (of_base or suites_own) if is_own else LocalReferences(catalog)
    if job.shared and (job.is_base or of_base or not is_own):
        provider = job.shared.around(provider, is_own=is_own)
    return VectorFactory(catalog, op, type, provider)


def _earlier_results(job: Job, devices: list[TestedDevice]) -> list[Result]:
    kept = job.kept.load("kernels") if job.kept else Part()
    same_stack = {device.id for device in kept.devices if device in devices}
    return [result for result in kept.results if result.device in same_stack]


def _without_running(job: Job, plan: Plan, kept: list[Result]) -> Iterator[Result]:
    """The results of the tests that the change cannot affect, and those that an earlier job has."""
    earlier = {(result.test, result.device): result for result in kept}
    for test in plan.tests:
        if not test.is_in(job.scope):
            yield unaffected(test.id, test.kernel.backend, test.backend.device.id, kernel=test.kernel.name)
        elif test.key in earlier:
            yield earlier[test.key]


def _is_lasting(result: Result) -> bool:
    """A failure is never kept: it may have been bad luck, and would then excuse a new one."""
    return result.outcome not in (*FAILING, "error") and not (result.unaffected or result.left_out)


def _run_commands(job: Job, context: WorkerContext, observer: Observer) -> Part:
    def run_them() -> Part:
        return excused(run.run_tests(job, context, observer), job.project.config.known_failure)

    if not (job.kept and job.project.config.test):
        return run_them()
    name = f"commands {job.scope} {run.stacks_for_commands(job, context)}"
    if (kept := job.kept.load(name)).results:
        return kept
    part = run_them()
    if part.complete and all(r.unaffected or (_is_lasting(r) and not r.excused) for r in part.results):
        job.kept.save(name, part)
    return part


def _with_ggml_coverage(part: Part, plan: Plan, context: WorkerContext) -> Part:
    """Add what a libggml build has and the run did not judge."""
    if not (backends := [backend for backend in plan.backends if backend.route.module == "ggml"]):
        return part
    from gate.runners.backends.ggml.build import find_build
    from gate.runners.backends.ggml.listings import op_names, unknown_types

    library, coverage = find_build(Path(backends[0].route.target[0])).base, []
    ops, own_types = op_names(library, context.env), {fmt.name.upper() for fmt in plan.declarations.formats}
    for device in (backend.device.id for backend in backends):
        judged = {op for r in part.results if r.device == device and r.outcome in JUDGED for op in r.variants}
        others = [op for op in ops if op not in judged]
        coverage.append(OpCoverage(device=device, judged=len(ops) - len(others), others=others))
    types = [name for name in unknown_types(library, context.env) if name not in own_types]
    return replace(part, untested_types=types, op_coverage=coverage)


def _unjudged_backends(job: Job, plan: Plan | None, parts: list[Part]) -> Iterator[Untested]:
    """Those that --backend requires, and on which nothing was judged."""
    declared = sorted({kernel.backend for kernel in plan.declarations.kernels}) if plan else []
    results = [result for part in parts for result in part.results]
    untested = [backend for part in parts for backend in part.untested]
    for wanted in job.backends:
        name = wanted.partition(":")[0]
        there = [result for result in results if wanted in (result.backend, result.device)]
        outcomes = [result.outcome for result in there]
        explained = any(entry.required and entry.backend == name for entry in untested)
        explained |= any(result.unaffected for result in there) or (job.shard.count > 1 and name in declared)
        if explained or set(outcomes) - {"unsupported", "skipped"}:
            continue
        reason = "it supports none of the selected tests" if outcomes else "no selected test runs there"
        if not outcomes and declared and name not in declared:
            reason += f"; the suite has {', '.join(declared)}"
        yield Untested(backend=wanted, reason=reason, tests=len(outcomes), required=True)


def _late_report(backend: WorkerBackend) -> Result | None:
    """End a device's worker. A sanitizer's report at exit becomes a failure of its own."""
    if not (report := backend.finish()):
        return None
    name, device = backend.device.backend, backend.device.id
    test = f"{name}/sanitizer"
    return Result(test=test, backend=name, device=device, outcome="fail", cases=0, reason=report)
