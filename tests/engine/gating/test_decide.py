from itertools import permutations

import pytest

from gate.engine.errors import UsageError
from gate.engine.gating.decide import PendingJob
from gate.engine.gating.policy import CardRequirement
from gate.engine.hardware.devices import UNIDENTIFIED
from gate.engine.records import Untested
from gate.runners.config.load import parse_config
from tests.support.records import on, run_of
from tests.support.runs import beside, broken, cell, change, compared, decided, slowed

TURING = CardRequirement(card="2080 ti")
CPU = {"kind": "cpu", "backend": "cpu"}


def state(runs, owed=(), required=(TURING,), **options):
    return decided(runs, owed, required, **options).state


def job(how, card="RTX 2080 Ti"):
    return PendingJob(how, [on(card)[0].stack])


@pytest.mark.parametrize(
    ("entry", "card", "stack", "met"),
    [
        ('"NVIDIA GeForce RTX 2080 Ti"', "RTX 2080 Ti", {}, True),
        ('"RTX 2080"', "RTX 2080 Ti", {}, False),
        ('"V100"', "V100 SXM2 16GB", {}, True),
        ('{ Card = "V100", backend = "CUDA" }', "V100 PCIe", {}, False),
        ('{ card = "V100", backend = "Vulkan", driver = "NVIDIA >= 600" }', "V100 PCIe", {}, True),
        ('{ card = "V100", driver = "NVIDIA < 600" }', "V100 PCIe", {}, False),
        ('{ card = "V100", driver = "Mesa" }', "V100 PCIe", {}, False),
        ('"lavapipe"', "llvmpipe", {"kind": "software"}, True),
        ('"RTX 4090"', "RTX 4090", {"kind": "software"}, False),
        ('"RTX 4090"', "RTX 4090", CPU, False),
        ('"cpu"', "AMD EPYC CPU", CPU, True),
        (f'"{UNIDENTIFIED}"', UNIDENTIFIED, {}, False),
    ],
)
def test_which_stack_meets_a_required_card(entry, card, stack, met):
    (required,) = parse_config(f"[cards]\nrequired = [{entry}]").cards.required

    assert required.met_by(on(card, **stack)[0].stack) == met


BAD_ENTRIES = {
    "a misspelt key": '{ card = "V100", drivr = "x" }',
    "no card": '{ backend = "cuda" }',
    "a number": "3090",
    "no driver family": '{ card = "V100", driver = ">= 535" }',
}


@pytest.mark.parametrize("name", BAD_ENTRIES)
def test_a_bad_entry_is_explained(name, snapshot):
    with pytest.raises(UsageError, match=r"gate\.toml:2: ") as refused:
        parse_config(f"[cards]\nrequired = [{BAD_ENTRIES[name]}]")

    assert str(refused.value) == snapshot


NO_EVIDENCE = {
    "errors": compared({"matmul": "pass", "softmax": "error"}),
    "only unsupported": compared({"matmul": "unsupported"}),
    "only known failures": run_of({"matmul": "known_failure"}),
    "no results": compared({}),
    "another commit": compared(commit="2" * 40),
    "reported": compared(source="reported"),
    "dirty": compared(dirty=True),
    "bundled": compared(bundled=True),
    "incomplete": compared(complete=False),
    "narrowed": compared(selection="matmul"),
    "discarded timings": compared(gaps=["a control was unstable"]),
    "a calibration": compared(comparison={"calibration": True}),
    "a missing backend": compared(untested=[Untested(backend="cuda", reason="no driver", required=True)]),
    "timed but not tested": compared({"matmul": "skipped"}, benchmarks=[cell(verdict="same")]),
    "an error on no known device": beside(compared(), "error", UNIDENTIFIED, backend="cuda"),
}


@pytest.mark.parametrize("name", NO_EVIDENCE)
def test_a_run_that_shows_nothing_never_passes_and_a_rerun_replaces_it(name):
    run = NO_EVIDENCE[name]

    assert state([run]) == state([run], required=[]) == "no_answer"
    assert state([run, compared(card="V100")]) == "no_answer"
    assert state([run], [job("running")]) == "pending"
    assert state([run, compared()]) == state([compared(), run]) == "success"


def test_a_pass_on_the_machines_cpu_is_not_one_on_its_card():
    assert state([beside(compared({"matmul": "unsupported"}), "pass", "AMD EPYC CPU", **CPU)]) == "no_answer"
    assert state([compared(devices=on("AMD EPYC CPU", kind="cpu"))]) == "no_answer"


def test_a_project_with_only_benchmarks_can_pass():
    assert state([compared({}, benchmarks=[cell(verdict="same")])]) == "success"


@pytest.mark.parametrize(
    ("how", "required", "optional"),
    [
        ("running", "pending", "pending"),
        ("waiting", "pending", "pending"),
        ("offline", "pending", "success"),
        ("given_up", "no_answer", "success"),
        ("approval", "approval", "approval"),
    ],
)
def test_a_job_with_no_run(how, required, optional):
    assert state([compared(card="V100")], [job(how)]) == required
    assert state([compared()], [job(how, "V100")]) == optional


def test_nothing_at_all_is_no_pass():
    assert state([]) == state([], required=[]) == state([compared()], problems=["no policy"]) == "no_answer"
    assert state([], [job("offline")], required=[]) == "pending"


def test_an_optional_cards_error_does_not_block_but_its_failure_does():
    idle = beside(compared(), "unsupported", "GTX 1080 Ti", backend="cuda")

    assert state([compared(), compared({"matmul": "error"}, card="V100")]) == "success"
    assert state([beside(compared(), "error", "V100")]) == state([idle]) == "success"
    assert state([compared(), broken(card="V100")], [job("running", "A100")]) == "failure"


def test_an_error_on_the_required_cards_other_backend_blocks_unless_a_backend_is_named():
    run = beside(compared(), "error", "RTX 2080 Ti", backend="cuda")

    assert state([run]) == "no_answer"
    assert state([run], required=[CardRequirement(card="RTX 2080 Ti", backend="vulkan")]) == "success"


@pytest.mark.parametrize("bad", [broken(), slowed(), broken(selection="matmul"), run_of({"matmul": "flaky"})])
def test_no_pass_erases_a_failure(bad):
    for runs in permutations([bad, compared(), compared({"matmul": "error"})]):
        decision = decided(runs, required=[TURING])
        assert (decision.state, decision.obligations[0].progress.run) == ("failure", bad)


def test_only_what_is_new_fails_a_change_but_anything_fails_main():
    outcomes = {"matmul": "fail", "softmax": "pass"}

    assert state([compared(outcomes, changes=[change("already_failing")])]) == "success"
    assert state([run_of(outcomes)]) == "failure"
    assert state([run_of({"matmul": "pass"})]) == "success"


def test_acceptance_covers_what_it_selects_and_never_a_new_failure():
    run = slowed(changes=[change("vanished", "rope")])

    assert [state([run], accepted=given) for given in ([], ["prefill"], ["prefill", "rope"], [""])] == [
        "failure",
        "failure",
        "success",
        "success",
    ]
    assert state([broken()], accepted=[""]) == "failure"
