"""`gate compile`: which architectures the kernels compile for. It needs no GPU, and tests nothing."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain

from gate.engine.api.declaration import Kernel
from gate.engine.case import Case
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.hardware import cards
from gate.engine.records import BUILD, Compilation, Run
from gate.engine.selection import matcher
from gate.runners.backends import spec_of, triton_compiler
from gate.runners.external.shell import run_shell
from gate.runners.job import Job, Observer, Part
from gate.runners.parsers.register_usage import most_in
from gate.runners.run.plan import Plan
from gate.runners.run.run import Recorder
from gate.runners.system import locks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import WorkerBackend
from gate.runners.worker.client import Worker, WorkerDied, WorkerTimedOut
from gate.runners.worker.discovery import LOAD_TIMEOUT_S, Declarations, read_suite

# The first that suits a kernel of the suite is the default.
DEFAULT_ARCHITECTURES = (
    ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"),  # all in CUDA 13
    ("gfx1030", "gfx1100"),
)
MAX_WORKERS = 8


@dataclass(frozen=True)
class _Target:
    architecture: str
    tests: list[tuple[str, list[Case]]]  # each with the cases whose launches name its variants
    card: WorkerBackend | None = None  # whose driver compiles them


def compile_job(job: Job, architectures: Sequence[str], context: WorkerContext, observer: Observer) -> Run:
    recorder = Recorder(job)
    settings = job.project.config.compile
    command = settings.command if job.commands and matcher(job.selection)(BUILD) else None
    declarations = read_suite(job.suite, context) if job.suite else Declarations()
    code = job.project.describe_code(declarations.files)
    selected = matcher(job.selection)
    chosen = [(k, type) for k in declarations.kernels for type in k.types if selected(k.test_id(type))]
    suited = (names for names in DEFAULT_ARCHITECTURES if _compilable(chosen, names[0]))
    default = DEFAULT_ARCHITECTURES[0] if command else next(suited, DEFAULT_ARCHITECTURES[0])
    architectures = list(dict.fromkeys(architectures or settings.architectures or default))
    targets = [
        _Target(name, _with_cases(job, declarations, _compilable(chosen, name))) for name in architectures
    ]
    for kernel in {k.id: k for k, _ in chosen if k.arrays != "torch" and not k.source}.values():
        if kernel.route.module == "cuda":
            observer.warn(f"{kernel.id} has no source file, so it cannot be compiled without its card")
    for target in targets:
        if not (target.tests or command):
            observer.warn(f"no kernel can be compiled for {target.architecture}")

    compilations = _compile_all(job, targets, context, observer)
    if command:
        with suppress(Interrupted):
            for architecture in architectures:  # one at a time: they may share a build folder
                observer.note(f"building for {architecture}")
                compilations.append(_project_build(job, command, architecture, context))
    expected = sum(len(target.tests) + bool(command) for target in targets)
    run = recorder.run(code, [Part(complete=len(compilations) == expected)])
    return run.model_copy(update={"profile": "compile", "compilations": compilations})


def compile_here(
    job: Job, planned: Plan, done: Sequence[Compilation], context: WorkerContext, observer: Observer
) -> list[Compilation]:
    """The usage of each source file that was tested, on the cards here, unless `done` has it."""
    seen = {(entry.test, entry.architecture) for entry in done}
    groups: dict[tuple[str, WorkerBackend | None], list[tuple[Kernel, str]]] = {}
    for test in planned.tests:
        device, spec = test.backend.device, spec_of(test.kernel.route.module)
        architecture = (
            device.architecture or cards.architecture_of(device.name) or cards.resolve(device.name).name
        )
        if test.must_match or not test.kernel.source or (test.id, architecture) in seen:
            continue
        seen.add((test.id, architecture))
        if spec.card_compiler(device):
            groups.setdefault((architecture, test.backend), []).append((test.kernel, test.type))
        elif device.architecture and spec.offline_compiler(test.kernel, architecture):
            groups.setdefault((architecture, None), []).append((test.kernel, test.type))
    targets = [
        _Target(architecture, _with_cases(job, planned.declarations, tests), card)
        for (architecture, card), tests in groups.items()
    ]
    return _compile_all(job, targets, context, observer)


def _compilable(chosen: Sequence[tuple[Kernel, str]], architecture: str) -> list[tuple[Kernel, str]]:
    """A function that is declared for both `cuda` and `rocm` is compiled for AMD only as the second."""
    able = {
        kernel.test_id(type): (kernel, type)
        for kernel, type in chosen
        if spec_of(kernel.route.module).offline_compiler(kernel, architecture)
    }
    twins = {f"cuda/{test.removeprefix('rocm/')}" for test in able}
    return [able[test] for test in able if test not in twins]


def _with_cases(
    job: Job, declarations: Declarations, tests: Sequence[tuple[Kernel, str]]
) -> list[tuple[str, list[Case]]]:
    return [(kernel.test_id(type), _cases(job, declarations, kernel, type)) for kernel, type in tests]


def _cases(job: Job, declarations: Declarations, kernel: Kernel, type: str) -> list[Case]:
    vectors = VectorFactory(declarations.catalog, kernel.op, type)
    planned = plan(vectors.op, vectors.fmt, job.profile, job.seed)
    return [case for entry in planned if (case := vectors.fit(kernel, entry.case))]


def _compile_all(
    job: Job, targets: Sequence[_Target], context: WorkerContext, observer: Observer
) -> list[Compilation]:
    context = replace(context, variables=context.variables | triton_compiler.VARIABLES)
    compile_for = partial(_compile_kernels, job, context=context, observer=observer)
    with ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1)) as pool:
        return list(chain.from_iterable(pool.map(compile_for, targets)))


def _compile_kernels(
    job: Job, target: _Target, context: WorkerContext, observer: Observer
) -> list[Compilation]:
    architecture, tests, card = target.architecture, target.tests, target.card
    done: list[Compilation] = []
    with suppress(Interrupted), locks.holding([locks.key_of(card.device)] if card else [], context):
        while len(done) < len(tests):  # a worker that dies is replaced
            with Worker(context) as worker:
                try:
                    if card:
                        opening = asdict(card.route) | {"index": card.device.index, "sanitized": False}
                        worker.ask("open", **opening, timeout_s=LOAD_TIMEOUT_S)
                    worker.ask("load", suite=job.suite, timeout_s=LOAD_TIMEOUT_S)
                    for test, cases in tests[len(done) :]:
                        request = {
                            "test": test,
                            "architecture": architecture,
                            "cases": list(map(vars, cases)),
                            "on_card": card is not None,
                        }
                        reply = worker.ask("compile", **request, timeout_s=job.limits.compile_s)
                        reply["reason"] = context.clean(reply.get("reason", ""))
                        done.append(Compilation(test=test, architecture=architecture, **reply))
                except (InfrastructureError, UsageError) as error:  # no compiler for this architecture
                    done += [_error(test, architecture, str(error)) for test, _ in tests[len(done) :]]
                except (WorkerDied, WorkerTimedOut) as error:
                    done.append(_error(tests[len(done)][0], architecture, f"the compiler's process {error}"))
        if tests:
            observer.note(f"compiled for {architecture}")
    return done


def _error(test: str, architecture: str, reason: str) -> Compilation:
    return Compilation(test=test, architecture=architecture, status="error", reason=reason)


def _project_build(job: Job, command: str, architecture: str, context: WorkerContext) -> Compilation:
    """Run the project's own build, which shows what a single kernel cannot, such as a link error."""
    number = architecture.removeprefix("sm_").removeprefix("gfx")
    command = command.replace("{architecture}", architecture).replace("{number}", number)
    done = run_shell(command, context, timeout_s=job.project.config.build_timeout_s, merge_output=True)
    compilation = partial(Compilation, test=BUILD, architecture=architecture)
    if done.status == 0:
        registers, spills = most_in(done.stdout)
        return compilation(status="compiles", registers=registers, spill_bytes=spills)
    lines = done.stdout.strip().splitlines()
    errors = [line for line in lines if re.search(r"error|undefined|unresolved|fatal", line, re.I)]
    summary = f"the command {done.ending}.{done.advice}"
    reason = context.clean("\n".join([summary, *(errors[:5] or lines[-5:])]))
    return compilation(status="error" if done.machine_at_fault else "compile_error", reason=reason)
