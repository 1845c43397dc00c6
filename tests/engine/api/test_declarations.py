import inspect
import re
import subprocess
import sys
from operator import attrgetter

import numpy as np
import pytest

import gate
import gate.ggml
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


WRONG_DECLARATIONS = {
    "no types": {"types": None},
    "misspelt type": {"types": ["Q4_K_M"]},
    "type of another op": {"op": "convert", "types": ["Q4_0"]},
    "misspelt operands": {"operands": "f61"},
    "operands of another op": {"op": "silu", "types": None, "operands": "int8"},
    "no layout": {"layouts": []},
    "unknown dimension": {"limits": {"k": gate.Limit(max=8)}},
    "number for a limit": {"limits": {"cols": 256}},
    "empty limit": {"limits": {"cols": gate.Limit(min=9, max=8)}},
    "unknown parameter value": {"op": "moe", "params": {"ids": "negative"}},
    "bad name": {"name": "a|b"},
    "no name": {"name": None},
    "wrong signature": {"function": lambda w, x, out: None},
}


@pytest.mark.parametrize("keywords", WRONG_DECLARATIONS.values(), ids=WRONG_DECLARATIONS)
def test_a_wrong_declaration_says_what_is_wrong(keywords, snapshot):
    with pytest.raises(UsageError) as error:
        declare(**keywords)

    assert str(error.value) == snapshot


def test_a_missing_source_is_named():
    with pytest.raises(UsageError, match=r"api/missing\.cu"):
        declare(source="missing.cu")


def test_two_kernels_cannot_share_a_test():
    with collecting(), pytest.raises(UsageError, match=r"cpu/silu/k\[F32\].*test_declarations\.py:\d+"):
        for _ in range(2):
            gate.kernel(op="silu", backend="cpu", name="k")(lambda case, x, out: None)


@pytest.mark.parametrize("name", [*gate.__all__, "ggml.declare"])
def test_each_public_name_describes_each_of_its_parameters(name):
    public = attrgetter(name)(gate)
    parameters = () if public is gate.Unsupported else inspect.signature(public).parameters

    terms = " ".join(re.findall(r"^- ((?:`\w+`,?\s*)+):", inspect.getdoc(public), re.M))

    assert sorted(re.findall(r"\w+", terms)) == sorted(parameters)


def test_importing_gate_loads_none_of_the_engine():
    code = "import sys, gate; print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()

    assert [name for name in modules if name.startswith(("gate.", "numpy"))] == []


@pytest.mark.parametrize("declared", [{}, {"ids": ["distinct", "skipping"]}])
def test_ids_of_minus_one_reach_only_kernels_that_declare_them(declared):
    suite = declare(lambda case, w, x, ids, out: None, op="moe", params=declared)
    kernel = suite.kernels["cpu/moe/k[Q4_0]"].kernel
    vectors = VectorFactory(suite.catalog, "moe", "Q4_0")

    fitted = [vectors.fit(kernel, planned.case) for planned in plan(vectors.op, vectors.fmt, SMOKE, 0)]
    ids = [vectors.of(case).inputs["ids"] for case in fitted if case]

    assert any((array == -1).any() for array in ids) == bool(declared)
    assert all(len(set(row[row >= 0])) == np.count_nonzero(row >= 0) for array in ids for row in array)
