"""Made-up runners, for the server's tests and its benchmark. They run nothing."""

from gate.engine.gating.jobs import JobResult, Offer, Slot
from gate.engine.records.comparison import Change, Comparison
from tests.support.records import on, run_of

NAME = "team/kernels"
TURING, AMPERE = "RTX 2080 Ti", "RTX 3090"


def offer_of(card=TURING, *, forks=True, repositories=(NAME,), free=True, **stack):
    slot = Slot(name="gpu", stacks=[on(card, **stack)[0].stack], free=free)
    return Offer(gate_version="0.1.0", repositories=list(repositories), takes_forks=forks, slots=[slot])


def answer(spec, offer, outcome="pass", *, changes=(), **fields):
    """What a runner would report for the job, with one test that passes and one that has the outcome."""
    devices = [on()[0].model_copy(update={"stack": offer.slots[0].stacks[0]})]
    common = {"repository": spec.repository, "devices": devices, "profile": spec.profile}
    own = {"commit": spec.head, "event": spec.event, "pr": spec.pr}
    if spec.kind == "compare":
        broken = [
            Change(test="convert[F16]", device="vulkan:0", kind="new_failure", reason="it passed before")
        ]
        own["comparison"] = Comparison(
            base_commit=spec.base, changes=[*changes, *(broken if outcome == "fail" else [])]
        )
        own["base"] = run_of({"silu": "pass"}).model_copy(update=common | {"commit": spec.base})
    run = run_of({"silu": "pass", "convert[F16]": outcome})
    return JobResult(run=run.model_copy(update=common | own | fields))
