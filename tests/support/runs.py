"""Made-up comparisons, for tests of the verdict and its words."""

from gate.engine.gating.decide import RunnerStatus, decide
from gate.engine.gating.policy import Policy
from gate.engine.records import Gap, Result, TestedDevice
from gate.engine.records.comparison import Change, Comparison
from tests.support.records import on, run_of, timing

COMMIT = "1" * 40


def change(kind, test="matmul", reason="its case passes on the base", device="vulkan:0"):
    return Change(test=test, device=device, kind=kind, reason=reason)


def compared(outcomes=None, *, commit=COMMIT, base="b" * 40, changes=(), gaps=(), comparison=None, **fields):
    gaps = [Gap(kind="timings_discarded", message=gap) for gap in gaps]
    comparison = Comparison(base_commit=base, changes=list(changes), gaps=gaps, **comparison or {})
    run = run_of({"matmul": "pass"} if outcomes is None else outcomes, comparison=comparison, **fields)
    return run.model_copy(update={"commit": commit})


def decided(runs, jobs=(), required=(), *, wanted=(), problems=(), **options):
    """As if every run and job were an optional runner's."""
    policy = Policy(required=list(required), wanted=list(wanted), problems=list(problems))
    return decide(COMMIT, policy, [RunnerStatus("", "optional", runs, jobs)], **options)


def broken(**fields):
    return compared({"matmul": "fail", "softmax": "pass"}, changes=[change("new_failure")], **fields)


def cell(name="prefill", verdict="slower", change=-0.05, **fields):
    measured = {"base_value": 100.0, "change": change, "interval": (change - 0.01, change + 0.01)}
    return timing(
        100 * (1 + change), name, verdict=verdict, blocking=verdict == "slower", **measured | fields
    )


def slowed(**fields):
    return compared(benchmarks=[cell()], **fields)


def beside(run, outcome, card, **stack):
    """The run, with one more test on a second device."""
    stack = on(card, **stack)[0].stack
    device = TestedDevice(id=f"{stack.backend}:1", stack=stack)
    result = Result(
        test="other", backend=stack.backend, device=device.id, outcome=outcome, cases=1, reason="why"
    )
    return run.model_copy(update={"devices": [*run.devices, device], "results": [*run.results, result]})
