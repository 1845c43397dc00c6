import gzip
import json
import zipfile

import numpy as np
import pytest

from gate.engine.case import Case
from gate.engine.cases import saved
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import UsageError
from gate.engine.ops.registry import Catalog

MAKER = VectorFactory(Catalog(), "matmul", "Q4_0")
CASES = [Case("matmul", "Q4_0", {"rows": rows, "cols": 64, "batch": 1}, seed=rows) for rows in (3, 65_537)]


@pytest.fixture
def path(tmp_path):
    origin = saved.Origin(
        format=1, suite="gate_suite.py", kernel="k", backend="cpu", kind="crash", cases=CASES
    )
    return saved.save(tmp_path, saved.SavedCase(origin, [MAKER.of(case).inputs for case in CASES]))


def rewrite(path, origin=None, **arrays):
    with np.load(path) as file:
        content = dict(file) | arrays
    text = json.dumps(json.loads(content["origin"].tobytes()) | (origin or {}))
    np.savez(path, **content | {"origin": np.frombuffer(text.encode(), np.uint8)})


def zipped(path):
    content = path.read_bytes()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("cases/k.npz", content)


def test_where_a_case_failed_has_no_part_in_its_name(path):
    case, failed_in = saved.load(path), saved.FailureEnvironment(commit="ab12", card="T4")
    origin = case.origin.model_copy(update={"failed_in": failed_in})

    assert saved.save(path.parent, saved.SavedCase(origin, case.inputs)) == path
    assert (case.origin.failed_in, saved.load(path).origin.failed_in) == (None, failed_in)


def test_a_saved_case_gives_back_the_same_frames(path):
    for vector, case in zip(saved.load(path).vectors(MAKER), CASES, strict=True):
        assert np.array_equal(vector.frame().data, MAKER.of(case).frame().data)
    assert path.stat().st_size < 10_000


def test_the_saved_input_counts_and_not_its_seed(path):
    rewrite(path, x=np.ones((1, 64), np.float32))

    assert (saved.load(path).vectors(MAKER)[-1].inputs["x"] == 1).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "cannot read"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "not a saved case"),
        (zipped, "unpack it, and name 'cases/k.npz'"),
        (lambda path: path.write_bytes(gzip.compress(path.read_bytes())), "unpack it"),
        (lambda path: rewrite(path, {"failed_in": {"commit": "--help"}}), "failed_in.commit"),
        (lambda path: np.savez(path, x=np.zeros(1)), "no 'origin' entry"),
        (lambda path: rewrite(path, x=np.array([print], object)), "allow_pickle"),
        (lambda path: rewrite(path, {"format": 2}), "upgrade gate"),
        (lambda path: rewrite(path, {"cases": []}), "holds no case"),
        (lambda path: rewrite(path, x=np.zeros((1, 32), np.float32)), "array x is not float32 of shape"),
        (lambda path: rewrite(path, {"cases": [vars(CASES[1].resized(cols=48))]}), "multiple of 32"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(path, damage, message):
    damage(path)

    with pytest.raises(UsageError, match=message):
        saved.load(path).vectors(MAKER)
