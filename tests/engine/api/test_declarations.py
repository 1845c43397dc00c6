import numpy as np
import pytest

import gate
from gate.engine.api.kernel import collecting
from gate.engine.case import SMOKE
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import UsageError


def declare(function=lambda case, w, x, out: None, **keywords):
    with collecting() as suite:
        gate.kernel(**{"op": "matmul", "backend": "cpu", "types": ["Q4_0"], "name": "k"} | keywords)(function)
    return suite


def test_names_read_in_any_letter_case():
    assert list(declare(types=["q4_k", "Q4_K", "f16"], backend="CPU", operands="F16").kernels) == [
        "cpu/matmul/k[Q4_K]",
        "cpu/matmul/k[F16]",
    ]


def test_the_decorator_returns_the_function_so_that_other_tests_can_call_it():
    def silu(case, x, out): ...

    assert gate.kernel(op="silu", backend="cpu")(silu) is silu


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"types": None}, "needs types"),
        ({"types": ["Q4_K_M"]}, "did you mean 'Q4_K'"),
        ({"op": "convert", "types": ["Q4_0"]}, "unknown convert type"),
        ({"operands": "fp16"}, "did you mean 'f16'"),
        ({"op": "silu", "types": None, "operands": "int8"}, "unknown operands 'int8'"),
        ({"layouts": []}, "layout is empty"),
        ({"limits": {"k": gate.Limit(max=8)}}, "unknown matmul dimension 'k'"),
        ({"limits": {"cols": 256}}, "must be gate.Limit"),
        ({"limits": {"cols": gate.Limit(min=9, max=8)}}, "no size of cols"),
        ({"op": "moe", "params": {"ids": "negative"}}, "distinct or duplicated or skipping"),
        ({"source": "missing.cu"}, "missing.cu does not exist"),
        ({"name": "a|b"}, "letters, digits"),
        ({"name": None}, "pass name="),
        ({"function": lambda w, x, out: None}, r"takes \(case, w, x, out\)"),
    ],
)
def test_a_wrong_declaration_says_what_is_wrong(keywords, message):
    with pytest.raises(UsageError, match=message):
        declare(**keywords)


def test_two_kernels_cannot_share_a_test():
    with collecting(), pytest.raises(UsageError, match="already declared"):
        for _ in range(2):
            gate.kernel(op="silu", backend="cpu", name="k")(lambda case, x, out: None)


@pytest.mark.parametrize("declared", [{}, {"ids": ["distinct", "skipping"]}])
def test_ids_of_minus_one_reach_only_kernels_that_declare_them(declared):
    suite = declare(lambda case, w, x, ids, out: None, op="moe", params=declared)
    kernel = suite.kernels["cpu/moe/k[Q4_0]"].kernel
    vectors = VectorFactory(suite.catalog, "moe", "Q4_0")

    fitted = [vectors.fit(kernel, one.case) for one in plan(vectors.op, vectors.fmt, SMOKE, 0)]
    ids = [vectors.of(case).inputs["ids"] for case in fitted]

    assert any((one == -1).any() for one in ids) == bool(declared)
    assert all(len(set(row[row >= 0])) == np.count_nonzero(row >= 0) for one in ids for row in one)
