"""Registers, spills and compile checks on both sides."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gate.engine.judging.error_messages import compare_messages
from gate.engine.records import Compilation
from gate.engine.records.comparison import Change, Resources
from gate.runners.compare.baseline import TestedRevision
from gate.runners.config.schema import Config
from gate.runners.job import Observer
from gate.runners.run.compile import compile_job


def compilations(tested: TestedRevision, policy: Config, observer: Observer) -> list[Compilation]:
    """Those of its build, of the architectures that must compile, and of its kernels on the cards here."""
    job, context, found = tested.job, tested.side.context, list(tested.run.compilations)
    if tested.failed_build:
        return found
    if owed := policy.compile.architectures:
        found += compile_job(job, owed, context, observer).compilations
    here = {
        test.backend.device.architecture
        for test in tested.plan.tests
        if test.kernel.source and test.kernel.backend == "cuda"
    }
    if here := here - set(owed):  # their tests have already shown whether they compile
        compiled = compile_job(replace(job, commands=False), sorted(here), context, observer).compilations
        found += [one for one in compiled if one.status == "compiles"]
    return found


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
            yield change(kind="undecided", reason=f"on the base its check ended in an error: {before.reason}")
        elif before and before.status != "error" and after.status == "error":
            yield change(kind="undecided", reason=f"the base could be checked, and now {after.reason}")
        elif after.status == "compile_error":
            yield change(kind="new_failure", reason=after.reason)
        elif before and statuses == ("compile_error", "compiles"):
            yield change(kind="fixed", reason=before.reason.partition("\n")[0])
        elif statuses == ("compiles", "needs"):
            yield change(kind="unsupported", reason=f"it compiled on the base, and now {after.reason}")


def _paired(
    base: list[Compilation], head: list[Compilation]
) -> Iterator[tuple[Compilation | None, Compilation]]:
    before = {(one.test, one.architecture): one for one in base}
    for key, after in {(one.test, one.architecture): one for one in head}.items():
        yield before.get(key), after
