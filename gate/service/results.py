"""Whether a result is the answer to its order. A lease lets a runner speak of that and nothing else."""

import base64
from collections.abc import Mapping

from pydantic import ValidationError

from gate.engine import cards
from gate.engine.bisection.answers import CommitBisection
from gate.engine.devices import UNIDENTIFIED
from gate.engine.errors import UsageError
from gate.engine.leases import MAX_CASE_BYTES, JobResult, JobSpec
from gate.engine.records import Run
from gate.engine.rigs import HardwareConfig


def check(result: JobResult, order: JobSpec, rig: HardwareConfig) -> None:
    given = {"run": result.run, "bisection": result.bisection, "error": result.error}
    wanted = "bisection" if order.kind == "bisect" else "run"
    if [name for name, part in given.items() if part] not in ([wanted], ["error"]):
        raise UsageError(f"the result must hold either a {wanted} or an error")
    if result.run:
        _require(_fields(result.run, order))
        _check_cards(result.run, rig)
    elif result.bisection:
        try:
            found = CommitBisection.model_validate(result.bisection)
        except ValidationError as error:
            raise UsageError(f"the bisection cannot be read: {error.errors()[0]['msg']}") from None
        _require({"good commit": (found.good, order.base), "bad commit": (found.bad, order.head)})


def _require(fields: Mapping[str, tuple[object, object]]) -> None:
    for name, (found, ordered) in fields.items():
        if found != ordered:
            raise UsageError(f"the result's {name} is {found!r}, and the order's is {ordered!r}")


def _fields(run: Run, order: JobSpec) -> dict[str, tuple[object, object]]:
    compared, base = run.comparison, run.base
    fields: dict[str, tuple[object, object]] = {
        "repository": (run.repository, order.repository),
        "commit": (run.commit, order.head),
        "base": (compared and (compared.policy_commit or compared.base_commit), order.base),
        "event": (run.event, order.event),
        "pull request": (run.pr, order.pr),
        "profile": (run.profile, order.profile),
        "selection": (run.selection, order.selection),
    }
    if compared:
        fields["calibration"] = (compared.calibration, False)
    if base:
        fields["base's repository"] = (base.repository, order.repository)
        fields["base's commit"] = (base.commit, compared and compared.base_commit)
        fields["base's own comparison"] = (bool(base.comparison or base.base), False)
    return fields


def _check_cards(run: Run, rig: HardwareConfig) -> None:
    """A Slurm slot may know its card only by family, such as V100."""
    offered = {stack.card for stack in rig.stacks if stack.kind == "gpu"}
    for stack in (device.stack for device in (*run.devices, *(run.base.devices if run.base else ()))):
        known = stack.card in (*offered, UNIDENTIFIED) or any(
            cards.matching(one, [stack.card]) for one in offered
        )
        if stack.kind == "gpu" and not known:
            raise UsageError(f"the result names the card {stack.card}, and the lease is for {rig.card}")


def cases_of(result: JobResult) -> dict[str, bytes]:
    try:
        files = {name: base64.b64decode(text, validate=True) for name, text in result.cases.items()}
    except ValueError:
        raise UsageError("a saved case is not in base64") from None
    if large := [name for name, content in files.items() if len(content) > MAX_CASE_BYTES]:
        raise UsageError(f"the saved case {large[0]} is larger than {MAX_CASE_BYTES >> 20} MiB")
    return files
