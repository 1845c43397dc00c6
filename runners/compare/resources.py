"""Comparing what base and head compile for, and the registers and spills of their kernels."""

from collections.abc import Iterator
from functools import partial

from gate.engine.judging.error_messages import compare_messages
from gate.engine.records import Compilation, Note
from gate.engine.records.comparison import Change, Resources
from gate.engine.text import listed
from gate.runners.compare.baseline import TestedRevision
from gate.runners.config.schema import Config
from gate.runners.job import Observer
from gate.runners.run.compile import compile_here, compile_job

MAX_SPILL_NOTES = 10
_COUNTS = ("registers", "spill_bytes", "shared_bytes", "occupancy")


def compilations(tested: TestedRevision, policy: Config, observer: Observer) -> list[Compilation]:
    """The compilations of its build, of the required architectures, and of the cards here."""
    job, context, collected = tested.job, tested.built.context, list(tested.run.compilations)
    if tested.failed_build:
        return collected
    if required := policy.compile.architectures:
        collected += compile_job(job, required, context, observer).compilations
    here = compile_here(job, tested.plan, collected, context, observer)
    # Their tests have already shown whether they compile.
    return collected + [entry for entry in here if entry.status == "compiles"]


def resources(base: list[Compilation], head: list[Compilation]) -> list[Resources]:
    changed = []
    for before, after in _paired(base, head):
        if before and before.status == after.status == "compiles":
            counts = {name: (getattr(before, name), getattr(after, name)) for name in _COUNTS}
            if any(old != new for old, new in counts.values()):
                changed.append(Resources(test=after.test, architecture=after.architecture, **counts))
    return changed


def spill_notes(base: list[Compilation], head: list[Compilation]) -> Iterator[Note]:
    """Name each kernel that starts to spill, where it does, and where it does not."""
    by_kernel: dict[str, list[Resources]] = {}
    for change in resources(base, head):
        if change.starts_to_spill:
            by_kernel.setdefault(change.test.partition("[")[0], []).append(change)
    for kernel, spilling in list(by_kernel.items())[:MAX_SPILL_NOTES]:
        of_kernel = [c for c in head if c.test.partition("[")[0] == kernel and c.spill_bytes is not None]
        free = {c.architecture for c in of_kernel} - {c.architecture for c in of_kernel if c.spill_bytes}
        where = listed(sorted({change.architecture for change in spilling}))
        most = max(change.spill_bytes[1] or 0 for change in spilling)
        message = f"{kernel} starts to spill on {where}, by up to {most:,} bytes for each thread."
        if free:
            message += f" It does not spill on {listed(sorted(free))}."
        yield Note(kind="spill", message=message)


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
