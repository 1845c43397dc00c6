import pytest
from pydantic import ValidationError

from gate.engine.records import Result, Untested
from tests.support.records import run_of


@pytest.mark.parametrize(
    ("outcomes", "fields", "code"),
    [
        (["pass", "unsupported", "skipped", "known_failure"], {}, 0),
        (["pass"], {"untested": [Untested(backend="cuda", reason="no driver")]}, 3),
        (["pass"], {"untested": [Untested(backend="cuda", reason="no driver")], "bundled": True}, 0),
        (["pass"], {"untested": [Untested(backend="cuda", reason="none")], "optional_backends": ["cuda"]}, 0),
        (["pass"], {"result_counts": {"vulkan:0": 2}}, 3),
        *[(["pass", failing], {}, 1) for failing in ("fail", "crash", "timeout", "flaky")],
        (["fail", "error"], {"complete": False}, 1),
        ([], {}, 3),
        (["unsupported", "skipped"], {}, 3),
        (["pass", "error"], {}, 3),
        (["pass"], {"complete": False}, 3),
        (["pass"], {"untested": [Untested(backend="cuda", reason="no driver", required=True)]}, 3),
    ],
)
def test_the_exit_code_follows_from_the_record(outcomes, fields, code):
    assert run_of({f"test{i}": outcome for i, outcome in enumerate(outcomes)}, **fields).exit_code == code


@pytest.mark.parametrize(("outcome", "evidence"), [("pass", {"cases": 1}), ("fail", {"reason": "why"})])
def test_a_pass_needs_a_case_and_anything_else_a_reason(outcome, evidence):
    fields = {"test": "t", "backend": "cpu", "device": "cpu:0", "outcome": outcome, "cases": 0}

    assert Result(**fields | evidence).outcome == outcome
    with pytest.raises(ValidationError):
        Result(**fields)
