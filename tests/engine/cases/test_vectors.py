from dataclasses import replace

from gate.engine.case import Case
from gate.engine.cases.vectors import VectorFactory
from gate.engine.ops.registry import Catalog

A, B, C = (Case("silu", "F32", {"rows": 2, "cols": 64}, seed=seed) for seed in range(3))


def factory_with_room_for(count, monkeypatch):
    nbytes = VectorFactory(Catalog(), "silu", "F32").nbytes(A)
    monkeypatch.setattr("gate.engine.cases.vectors.CACHE_BYTES", count * nbytes)
    return VectorFactory(Catalog(), "silu", "F32")


def test_a_full_cache_drops_the_least_recently_used_vector(monkeypatch):
    vectors = factory_with_room_for(2, monkeypatch)
    a, b = vectors.of(A), vectors.of(B)

    assert vectors.of(replace(A, layout="strided")).inputs is a.inputs
    vectors.of(C)

    assert vectors.of(A) is a
    assert vectors.of(B) is not b


def test_a_vector_larger_than_the_cache_is_still_made(monkeypatch):
    vectors = factory_with_room_for(1, monkeypatch)

    assert vectors.of(A.resized(cols=4096)).inputs["x"].shape == (2, 4096)
