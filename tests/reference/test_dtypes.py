import ml_dtypes
import numpy as np
import pytest

from gate.engine.cases.guarded_buffers import HUGE_POISON, NAN_POISON
from gate.reference.dtypes import DTYPES, FLOAT_DTYPES, dtype_named
from gate.reference.floats import Interval


def filled(name, word):
    dtype = DTYPES[name]
    return dtype.decode(np.full(4, word, np.uint16).view(dtype.storage))


@pytest.mark.parametrize("name", FLOAT_DTYPES)
def test_the_table_agrees_with_ml_dtypes(name):
    dtype = DTYPES[name]
    facts = ml_dtypes.finfo(dtype.numpy)

    assert (dtype.digits, dtype.largest, dtype.smallest) == (facts.nmant, facts.max, facts.smallest_subnormal)


@pytest.mark.parametrize("name", FLOAT_DTYPES)
def test_poison_works_in_each_float(name):
    assert np.isnan(filled(name, DTYPES[name].poison)).all()
    assert np.isnan(filled(name, NAN_POISON)).all()
    assert (np.isfinite(huge := filled(name, HUGE_POISON)) & (huge > 300)).all()


def test_poison_is_no_boolean():
    assert (filled("bool", DTYPES["bool"].poison) > 1).all()


@pytest.mark.parametrize("spelling", ["bf16", "BF16", "bfloat16", "torch.bfloat16", ml_dtypes.bfloat16])
def test_a_dtype_has_one_meaning_however_it_is_spelt(spelling):
    assert dtype_named(spelling) is DTYPES["bf16"]


def test_a_stored_result_may_round_to_nearest_but_not_toward_zero():
    allowed = Interval.exactly(np.array([1 + 0.75 * 2**-7, 1e5, -np.inf])).stored_as(DTYPES["bf16"])

    assert allowed.contains(np.array([1 + 2**-7, 99840, -np.inf])).all()
    assert not allowed.contains(np.array([1, 99328, -3e38])).any()


def test_an_answer_past_its_dtypes_range_is_not_judged():
    computed = Interval.around(np.array([1e5, 6e4]), np.ones(2)).stored_as(DTYPES["f16"])

    assert list(computed.unbounded) == [True, False]


def test_a_copied_value_past_its_dtypes_range_saturates_or_is_infinite():
    copied = Interval.exactly(np.array([1e5])).stored_as(DTYPES["f16"])

    assert list(copied.contains(np.array([65504, np.inf, 6e4, np.nan]))) == [True, True, False, False]
