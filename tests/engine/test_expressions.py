"""The three small languages: -k, conditions on cases, and driver ranges."""

import re

import pytest
from _pytest.mark.expression import Expression
from hypothesis import given
from hypothesis import strategies as st

from gate.engine.case import Case
from gate.engine.cases.filter import parse
from gate.engine.errors import UsageError
from gate.engine.hardware.devices import parse_range
from gate.engine.selection import matcher

TEST = "cuda/matmul/matvec_int8[Q4_K]"
expressions = st.recursive(
    st.sampled_from(["cuda", "CPU", "q4_k", "[Q4_0]", "matmul/matvec", "int8[", "note", "order"]),
    lambda inner: st.one_of(
        inner.map("not {}".format),
        inner.map("({})".format),
        st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or"]), inner),
    ),
    max_leaves=8,
)


@given(expressions)
def test_k_reads_as_it_does_in_pytest(expression):
    assert matcher(expression)(TEST) == Expression.compile(expression).evaluate(
        lambda word: word.lower() in TEST.lower()
    )


@pytest.mark.parametrize(
    "expression", ["a b", "(a", "a)", "not", "or a", "a*", "(" * 99 + "a" + ")" * 99, "a" * 5000]
)
def test_a_malformed_k_is_refused(expression):
    with pytest.raises(UsageError, match="-k"):
        matcher(expression)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("cols % 256 != 0 and batch > 8", True),
        ("1 < rows <= 2", False),
        ('layout == "strided" or not batch in (9, 33)', False),
        ("cols // 64 - rows + -1 == 1 and batch not in [1, 8]", True),
        ('type == "Q4_0" and values == "ordinary" and rows * cols == 960', True),
        ("(rows, cols) in [[3, 320]]", True),
        ("(rows and cols) > 5", False),
    ],
)
def test_conditions_read_a_case(text, holds):
    assert parse(text).holds(Case("matmul", "Q4_0", {"rows": 3, "cols": 320, "batch": 9})) == holds


@pytest.mark.parametrize(
    "text",
    [
        "open('x')",
        "cols.real",
        "9 ** 9 ** 9",
        "cols >",
        "[x for x in cols]",
        "cols / 2",
        "type[0]",
        "a; b",
        "",
    ],
)
def test_other_python_is_refused_when_a_condition_is_read(text):
    with pytest.raises(UsageError, match=re.escape(repr(text))):
        parse(text)


@pytest.mark.parametrize(
    "text", ["rows > 0 or colz", "list", "cols // 0", "type > 1", "type * 9999999999", "'%9999999999d' % 1"]
)
def test_a_condition_that_cannot_be_evaluated_is_bad_usage(text):
    condition = parse(text)

    with pytest.raises(UsageError, match=re.escape(repr(text))):
        condition.holds(Case("silu", "F32", {"rows": 3, "cols": 320}))


@pytest.mark.parametrize(
    ("text", "family", "version", "inside"),
    [
        ("NVIDIA >= 535.54, < 580", "NVIDIA", "535.309.01", True),
        ("NVIDIA >= 535.54, < 580", "NVIDIA", "580.95.05", False),
        ("nvidia 580", "NVIDIA", "580.95.05", True),
        ("Mesa >= 26", "Mesa llvmpipe", "26.2.3", True),
        ("Mesa >= 26.0.0", "Mesa radv", "26.0.0-devel", False),
        ("Mesa radv", "Mesa llvmpipe", "26.2.3", False),
        ("Mesa >= 24", "AMD proprietary driver", "24.12.1", False),
        ("NVIDIA != 1", "NVIDIA", "", False),
    ],
)
def test_versions_are_ordered_as_integers_within_one_family(text, family, version, inside):
    assert parse_range(text).contains(family, version) == inside


def test_a_driver_range_needs_its_family(snapshot):
    with pytest.raises(UsageError) as error:
        parse_range(">= 535")

    assert str(error.value) == snapshot
