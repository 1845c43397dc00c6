"""Lost coverage: what a change has stopped testing. Each kind could otherwise turn a red test green."""

from collections.abc import Iterator

from gate.engine.api.declaration import Kernel, Limit
from gate.engine.case import Case
from gate.engine.records import JUDGED, Result
from gate.engine.records.comparison import ChangeKind
from gate.reference.floats import ULP
from gate.reference.precision import Precision

Loss = tuple[ChangeKind, str]

# For each operand type, the finer types that may replace it without loosening a test.
_COARSER_THAN = {
    "bf16": {"tf32", "f16"},
    "int8": {"tf32", "f16"},
    "q8_1": {"tf32", "f16", "int8"},
}


def lost_result(base: Result, head: Result | None) -> Loss | None:
    if base.outcome not in JUDGED:
        return None
    if head is None:
        return "vanished", "it ran on the base, and the head has no such test"
    if head.outcome in ("unsupported", "skipped"):
        return "unsupported", f"it ran on the base, and is now {head.outcome}: {head.reason}"
    if head.outcome == "pass" and head.mode not in ("", base.mode):
        return "loosened", f"it is now marked `{head.mode}`"
    return None


def lost_declaration(base: Kernel, head: Kernel, type: str) -> Iterator[Loss]:
    for case in _boundary_cases(base, head, type):
        before, after = base.precision(case), head.precision(case)
        if _is_looser(after, before):
            where = f" at batch {case.batch}" if base.overrides or head.overrides else ""
            block = f", blocks of {after.activation_block}" if str(before) == str(after) else ""
            yield "loosened", f"its precision{where} went from {before} to {after}{block}"
            break
    if declined := [name for name in head.declines if name not in base.declines]:
        yield "loosened", f"it now declines {', '.join(declined)}"
    if overwritten := [name for name in head.overwrites if name not in base.overwrites]:
        yield "loosened", f"it may now overwrite {', '.join(overwritten)}"
    if narrowed := list(_narrowed(base, head)):
        yield "narrowed", f"it takes fewer cases: {'; '.join(narrowed)}"


def lost_devices(base: Kernel, head: Kernel) -> Iterator[Loss]:
    """New `needs` of a kernel that did not run here, so that no result shows what they rule out."""
    if added := [feature for feature in head.needs if feature not in base.needs]:
        yield "narrowed", f"it runs on fewer devices: it now needs {', '.join(added)}"


def _boundary_cases(base: Kernel, head: Kernel, type: str) -> list[Case]:
    """A case at each batch size where the precision can change: where an override begins or ends."""
    overrides = (*base.overrides, *head.overrides)
    batches = {1, *(o.min_batch for o in overrides), *((o.max_batch or 0) + 1 for o in overrides)}
    limit = base.limits.get("batch", Limit())
    taken = {nearest for batch in batches if (nearest := limit.nearest(batch, 1))}
    return [Case(base.op, type, {"batch": batch}) for batch in sorted(taken)]


def _is_looser(after: Precision, before: Precision) -> bool:
    added = set(after.operands) - {"f32", *before.operands}
    dropped = set(before.operands) - set(after.operands)
    return (
        bool(added.difference(*(_COARSER_THAN.get(kind, ()) for kind in dropped)))
        or (before.accumulate, after.accumulate) == ("f32", "f16")
        or ULP[after.compute] > ULP[before.compute]
        or (after.fast_math and not before.fast_math)
        or (after.quantises and after.activation_block > before.activation_block)
    )


def _narrowed(base: Kernel, head: Kernel) -> Iterator[str]:
    for dim, after in head.limits.items():
        before = base.limits.get(dim, Limit())
        if after.min > before.min:
            yield f"{dim} must be at least {after.min}"
        if after.max is not None and (before.max is None or after.max < before.max):
            yield f"{dim} must be at most {after.max}"
        if before.multiple_of % after.multiple_of:
            yield f"{dim} must be a multiple of {after.multiple_of}"
    yield from (f"no {layout} layout" for layout in base.layouts if layout not in head.layouts)
    for name, values in base.params.items():
        yield from (f"no {name}={value}" for value in values if value not in head.params.get(name, values))
