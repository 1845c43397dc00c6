"""Comparing what base and head compile for, and the registers and spills of their kernels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gate.engine.judging.error_messages import compare_messages
from gate.engine.records import Compilation
from gate.engine.records.comparison import Change, Resources
from gate.runners.backends import spec_of
from gate.runners.compare.baseline import TestedRevision
from gate.runners.config.schema import Config
from gate.runners.job import Observer
from gate.runners.run.compile import compile_job


def compilations(tested: TestedRevision, policy: Config, observer: Observer) -> list[Compilation]:
    """The compilations of its build, of the required architectures, and of the cards here."""
    job, context, collected = tested.job, tested.built.context, list(tested.run.compilations)
    if tested.failed_build:
        return collected
    if required := policy.compile.architectures:
        collected += compile_job(job, required, context, observer).compilations
    here = {
        test.backend.device.architecture
        for test in tested.plan.tests
        if test.kernel.source and spec_of(test.kernel.backend).offline_compiler
    }
    here -= set(required)
    if here:  # their tests have already shown whether they compile
        compiled = compile_job(replace(job, commands=False), sorted(here), context, observer).compilations
        collected += [entry for entry in compiled if entry.status == "compiles"]
    return collected


def resources(base: list[Compilation], head: list[Compilation]) -> list[Resources]:
    return [
        Resources(
            test=after.test,
            architecture=after.architecture,
            registers=(before.registers, after.registers),
            spill_bytes=(before.spill_bytes, after.spill_bytes),
        )
        for before, after in _paired(base, head)
        if before
        and before.status == after.status == "compiles"
        and (before.registers, before.spill_bytes) != (after.registers, after.spill_bytes)
    ]


def changes(base: list[Compilation], head: list[Compilation]) -> Iterator[Change]:
    for before, after in _paired(base, head):
        change = partial(Change, test=f"{after.test}@{after.architecture}", device="")
        statuses = (before.status if before else None, after.status)
        if before and statuses == ("compile_error", "compile_error"):
            if compare_messages(after.reason, [before.reason]) == "different":
                yield change(kind="new_failure", reason=after.reason)
            else:  # a compiler stops early, so an old error can hide a new one
                yield change(kind="undecided", reason="it does not compile on the base either")
        elif before and statuses == ("error", "compile_error"):
            yield change(kind="undecided", reason=f"the base's compile check failed to run: {before.reason}")
        elif before and before.status != "error" and after.status == "error":
            yield change(kind="undecided", reason=f"the head's compile check failed to run: {after.reason}")
        elif after.status == "compile_error":
            yield change(kind="new_failure", reason=after.reason)
        elif before and statuses == ("compile_error", "compiles"):
            yield change(kind="fixed", reason=before.reason.partition("\n")[0])
        elif statuses == ("compiles", "needs"):
            yield change(kind="unsupported", reason=f"it compiled on the base, and now {after.reason}")


def _paired(
    base: list[Compilation], head: list[Compilation]
) -> Iterator[tuple[Compilation | None, Compilation]]:
    before = {(entry.test, entry.architecture): entry for entry in base}
    for key, after in {(entry.test, entry.architecture): entry for entry in head}.items():
        yield before.get(key), after
