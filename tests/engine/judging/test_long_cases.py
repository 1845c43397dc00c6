"""Judging an output of millions of elements, which is not copied and repeats a few rows."""

import numpy as np
import pytest

from gate.engine.case import Case
from gate.engine.cases.vectors import VectorFactory
from gate.engine.judging.judge import judge, repeated
from gate.engine.ops.registry import Catalog
from gate.reference.precision import Precision

CASE = Case("silu", "F32", {"rows": 1001, "cols": 3001}, profile="ordinary")


@pytest.fixture
def judged():
    vector = VectorFactory(Catalog(), CASE.op, CASE.type).of(CASE)
    allowed, frame = vector.accepts(Precision()), vector.frame()
    (buffer,) = frame.outputs

    def after_edit(edit):
        after = frame.data.copy()
        buffer.view(after)[...] = repeated(allowed.answer, buffer.shape)
        edit(after, buffer, frame.data)
        return judge(vector, allowed, frame, after)

    return after_edit


def test_rows_may_differ_within_the_bound(judged):
    def round_up(after, out, before):
        out.view(after)[900] = np.nextafter(out.view(after)[900], np.inf)

    assert judged(round_up) is None


@pytest.mark.parametrize("rows", [0, 500, 1000, slice(5, None, 61)])
def test_a_wrong_value_is_found_in_any_row_or_in_every_period(judged, rows):
    def spoil(after, out, before):
        out.view(after)[rows, -1] += 1

    finding = judged(spoil)

    assert finding.kind == "wrong_value"
    assert finding.wrong.sum() == np.arange(1001)[rows].size


def test_the_last_element_must_be_written(judged):
    def skip(after, out, before):
        out.view(after)[-1, -1] = out.view(before)[-1, -1]

    assert judged(skip).message.startswith("out[1000, 3000] was never written")


@pytest.mark.parametrize(("is_behind", "message"), [(False, "1 element before"), (True, "just past the end")])
def test_one_stray_byte_beside_the_output_is_found_and_the_values_are_kept(judged, is_behind, message):
    def stray(after, out, before):
        after[out.end_of_elements if is_behind else out.first_byte - 1] ^= 1

    finding = judged(stray)

    assert (finding.kind, finding.stray_words) == ("stray_write", 1)
    assert message in finding.message
    assert np.isfinite(finding.got).all()
    assert not finding.wrong.any()
