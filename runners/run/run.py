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
from gate.engine.case import Case
from gate.engine.errors import Interrupted
from gate.engine.ops.base import Inputs
from gate.engine.records import FORMAT, JUDGED, Code, DeclaredPart, OpCoverage, Result, Run, Untested
from gate.engine.selection import matcher
from gate.engine.text import PLACEHOLDER
from gate.reference.floats import Interval
from gate.reference.precision import Precision
from gate.runners.config.project import BUNDLED, CONFIG_FILE
from gate.runners.config.schema import Config
from gate.runners.external import run
from gate.runners.job import Job, Observer, Part
from gate.runners.run.case_store import CaseStore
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
        self._job = job
        self._started_at, self._clock = datetime.now(UTC), time.monotonic()

    def run(self, code: Code, parts: list[Part], kernels: Sequence[Kernel] = ()) -> Run:
        job = self._job
        config, bundled = job.project.config, job.suite == BUNDLED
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
            sanitizer=job.sanitizer,
            source="measured",
            complete=all(part.complete for part in parts),
            declared=[] if bundled else _declared(config, kernels),
            optional_backends=config.cards.optional_backends,
            devices=list({device.id: device for part in parts for device in part.devices}.values()),
            untested=[backend for part in parts for backend in part.untested],
            untested_types=[name for part in parts for name in part.untested_types],
            op_coverage=[entry for part in parts for entry in part.op_coverage],
            results=[result for part in parts for result in part.results],
            compilations=[entry for part in parts for entry in part.compilations],
        ).counted()


def _declared(config: Config, kernels: Sequence[Kernel]) -> list[DeclaredPart]:
    backends = dict.fromkeys(kernel.backend for kernel in kernels if kernel.name != PLACEHOLDER)
    declared = [DeclaredPart(kind="kernels", backend=backend) for backend in backends]
    for test in config.test:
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
    with job.project.noting_products():
        parts = [run.build(job, context, observer) if job.build and job.suite != BUNDLED else Part()]
        built = parts[0].complete and not parts[0].results
        plan = plan_suite(job, job.suite, context) if built and job.suite else None
    code = job.project.describe_code(plan.declarations.files if plan else {})
    if plan and job.suite:
        parts.append(_run_suite(job, job.suite, plan, context, observer))
    if plan and job.suite and job.model and parts[-1].complete:
        from gate.runners.run.model import judge_model  # it loads all of ggml's ops

        part = judge_model(job, job.suite, job.model, context, observer)
        reported = {untested.backend for untested in plan.untested}
        parts.append(replace(part, untested=[u for u in part.untested if u.backend not in reported]))
    if built and job.commands and parts[-1].complete:
        try:
            parts.append(excused(run.run_tests(job, context, observer), job.project.config.known_failure))
        except Interrupted:
            parts.append(Part(complete=False))

    if built and all(part.complete for part in parts):
        parts.append(Part(untested=list(_unjudged_backends(job, plan, parts))))
    return recorder.run(code, parts, plan.declarations.kernels if plan else ()), plan


def _run_suite(job: Job, suite: str, plan: Plan, context: WorkerContext, observer: Observer) -> Part:
    identify = partial(stacks.identify, extra_env=context.extra_env, card_name=job.card)
    devices = [identify(backend.device) for backend in plan.backends]
    counts = Counter(test.backend for test in plan.tests)
    observer.planned(devices, {backend.device.id: counts[backend] for backend in plan.backends})
    case_store = CaseStore(job.project, suite, observer.warn)
    catalog = plan.declarations.catalog
    results: list[Result] = []
    try:
        # References are small, and idle BLAS threads would spin on the workers' cores.
        with (
            threadpool_limits(1),
            closing(WorkerReferences(context, suite)) as suites_own,
        ):

            def reference(
                case: Case, precisions: Sequence[Precision], inputs: Inputs | None = None
            ) -> tuple[Inputs, list[Interval]]:
                other = job.references and job.references(case, plan.declarations)
                return (other or suites_own)(case, precisions, inputs)

            supervisor = Supervisor(job, catalog, case_store, observer, context, reference)
            results += supervisor.run(plan.tests)
        complete = len(results) == len(plan.tests)
    except BaseException:
        context.stop.set()
        raise
    finally:
        results += [late for backend in plan.backends if (late := _late_report(backend))]
    return _with_ggml_coverage(Part(devices, results, plan.untested, complete), plan, context)


def _with_ggml_coverage(part: Part, plan: Plan, context: WorkerContext) -> Part:
    """Add what a libggml build has and the run did not judge."""
    if not (backends := [backend for backend in plan.backends if backend.route.module == "ggml"]):
        return part
    from gate.runners.backends.ggml.build import find_build
    from gate.runners.backends.ggml.library import op_names, unknown_types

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
        outcomes = [result.outcome for result in results if wanted in (result.backend, result.device)]
        explained = any(entry.required and entry.backend == name for entry in untested)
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
