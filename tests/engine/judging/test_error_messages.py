import pytest

from gate.engine.judging.error_messages import compare_messages, errors_in


def in_pytest(*lines, statement="assert ok(t)", line=4, source="def test_it():"):
    error = "".join(f"E       {text}\n" for text in lines)
    return f"{source}\n>       {statement}\n{error}\ntest_k.py:{line}: AssertionError"


def in_torch(mismatched, difference, index):
    return in_pytest(
        "AssertionError: Tensor-likes are not close!",
        f"Mismatched elements: {mismatched} / 100 ({mismatched}.0%)",
        f"Greatest absolute difference: {difference} at index ({index},) (up to 1e-05 allowed)",
    )


def in_rust(thread, line, message):
    return f"thread 'rounds' ({thread}) panicked at tests/kernels.rs:{line}:39:\n{message}"


def in_ggml(error):
    return f"[MUL_MAT] ERR = {error} > 0.000500000"


def in_numpy(values):
    return in_pytest("assert False", rf" +  where False = allclose(array([[{values}]], dtype=float32), y)")


def cut_short(error):
    explanation = "".join(f"E    +    where array([{error}, {n}.5, 0.25]) = f(x)\n" for n in range(30))
    return f"AssertionError: assert np.float32({error}) < 1e-06\n[cut]\n0.5]) = g(x)\n{explanation}"


GTEST = "/src/k_test.cc:12\nExpected equality of these values:\n  rounds(x)\n  y\n"
GTEST_TOO = "/src/k_test.cc:30\nValue of: in_bounds()\n  Actual: false\n"

SAME = {
    "lines and source": (in_pytest("assert False"), in_pytest("assert False", line=9, source="def other():")),
    "addresses": ("<Buffer at 0x7f1c2a3b4c50> leaked", "<Buffer at 0x55d0c0ffee00> leaked"),
    "folders": ("cannot open /tmp/a1/base/k.so", "cannot open /tmp/b2/head/k.so"),
    "threads": (in_rust(8952, 2, "differs"), in_rust(17, 40, "differs")),
    "times": ("12:00:01.5 pid 12: failed (3 ms)", "13:10:59.25 pid 3456: failed (1200 ms)"),
    "random inputs": (in_ggml("0.002"), in_ggml("0.011")),
    "random NaN": (
        "[ADD] NaN at index 3 (CUDA0=nan CPU=0.5)",
        "[ADD] NaN at index 70 (CUDA0=nan CPU=-1.25)",
    ),
    "rounding": (in_torch(3, 0.0021, 5), in_torch(4, 0.0023, 77)),
    "a partial fix": (in_torch(60, 2.5, 5), in_torch(2, 0.001, 7)),
    "an error under a limit": (in_pytest("assert 0.0021 < 0.001"), in_pytest("assert 0.0015 < 0.001")),
    "shortened arrays": (
        in_numpy(r"0.39671093, 1.5, ..., 5.8866563 ,\n 1.07...130315"),
        in_numpy(r"0.3967109 , 1.5, ..., 5.886656  ,\n 1.073...0313 "),
    ),
    "a long explanation": (cut_short(0.0117), cut_short(0.0118)),
    "one error fewer": (GTEST + GTEST_TOO, GTEST_TOO),
}
UNSURE = {
    "another number": ("CUDA error 700", "CUDA error 719"),
    "another value": (in_pytest("assert 0.999 == 1.0"), in_pytest("assert 0.5 == 1.0")),
    "a larger error": (in_ggml("0.002"), in_ggml("0.1")),
    "more wrong elements": (in_torch(3, 0.002, 5), in_torch(90, 0.002, 5)),
    "other arrays": (in_numpy("0.39, 1.5"), in_numpy("0., 0.")),
    "another statement": (in_pytest("assert False"), in_pytest("assert False", statement="assert fits(t)")),
}
DIFFERENT = {
    "another exception": (in_pytest("AssertionError: q4_0"), in_pytest("MemoryError: q4_0")),
    "another type": (in_pytest("AssertionError: q4_0"), in_pytest("AssertionError: q8_0")),
    "another file": ("cannot open /tmp/a/model.gguf", "cannot open /tmp/a/kernel.so"),
    "another panic": (in_rust(1, 2, "rounding differs"), in_rust(1, 2, "index out of bounds")),
    "orders of magnitude": (in_ggml("0.0006"), in_ggml("1.0")),
    "NaN": (in_torch(3, 0.002, 5), in_torch(3, "nan", 5)),
    "an overrun too": (in_ggml("0.002"), f"{in_ggml('0.002')} sentinel mismatch: sent_1"),
    "behind a long explanation": (cut_short(0.0117), cut_short(5.5)),
    "one error more": (GTEST, GTEST + GTEST_TOO),
}


@pytest.mark.parametrize(
    ("base", "head", "similarity"),
    [
        pytest.param(*pair, similarity, id=name)
        for similarity, pairs in {"same": SAME, "unsure": UNSURE, "different": DIFFERENT}.items()
        for name, pair in pairs.items()
    ],
)
def test_what_makes_two_errors_the_same(base, head, similarity):
    assert compare_messages(head, [base]) == similarity


def test_reruns_of_the_base_show_which_numbers_are_random():
    base = ["n=33: got 0.25", "n=33: got 0.71"]

    assert compare_messages("n=33: got 0.4", base[:1]) == "unsure"
    assert compare_messages("n=33: got 0.4", base) == "same"
    assert compare_messages("n=1: got 0.4", base) == "unsure"
    assert compare_messages("n=33: got 12345.0", base) == "different"


def test_a_base_whose_words_vary_blames_nobody():
    assert compare_messages("no key c", ["no key a", "no key b"]) == "unsure"


def test_a_failing_teardown_is_a_second_error_and_a_cause_is_not():
    first, second = in_pytest("KeyError: 1"), in_pytest("OSError: 2")
    cause = "The above exception was the direct cause of the following exception:"

    assert len(errors_in(f"{first}\n{second}")) == 2
    assert len(errors_in(f"{first}\n\n{cause}\n\n{second}")) == 1
