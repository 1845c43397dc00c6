import pytest

from tests.support.external import outcomes

ROUNDS = "k_test.cc:12\nrounding differs\n"
OVERRUNS = "k_test.cc:30\nwrote past the end\n"
QUOTED = (
    ">   assert close(x), 'rounding differs'\nE   MemoryError: illegal address\n\ntest_k.py:4: MemoryError"
)


@pytest.mark.parametrize(
    ("failure", "messages", "outcome"),
    [
        (ROUNDS, ["rounding"], "known_failure"),
        (ROUNDS + OVERRUNS, ["rounding"], "fail"),
        (ROUNDS + OVERRUNS, ["rounding", "past the end"], "known_failure"),
        (QUOTED, ["rounding"], "fail"),
        (QUOTED, ["MemoryError"], "known_failure"),
    ],
)
def test_each_error_of_a_test_must_be_a_known_one(commands, failure, messages, outcome):
    report = f'<testsuite><testcase name="rounds"><failure>{failure}</failure></testcase></testsuite>'
    entries = (f"[[known_failure]]\ntest='rounds'\nreason='old'\nmessage='{text}'\n" for text in messages)

    assert outcomes(commands.printing(report, "".join(entries), format="junit")) == {
        "cpu/unit/rounds": outcome
    }


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("mul: fine", "known_failure"),
        ("mul: max error 1e-7 OK", "known_failure"),
        ("1 of 2 tests failed", "known_failure"),
        ("mul: mismatch", "fail"),
        ("mul: CUDA error 700", "fail"),
    ],
)
def test_each_complaint_in_a_programs_output_must_be_a_known_one(commands, line, outcome):
    output = f'<failure message="Failed"/><system-out>add: mismatch\n{line}</system-out>'
    report = f'<testsuite><testcase name="all">{output}</testcase></testsuite>'
    entry = "[[known_failure]]\ntest='all'\nreason='old'\nmessage='add: mismatch'\n"

    assert outcomes(commands.printing(report, entry, format="junit")) == {"cpu/unit/all": outcome}
