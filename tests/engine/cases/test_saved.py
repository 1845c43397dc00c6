import gzip
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from gate.engine.case import Case
from gate.engine.cases import saved
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import UsageError
from gate.engine.ops.registry import Catalog

FACTORY = VectorFactory(Catalog(), "matmul", "Q4_0")
CASES = [Case("matmul", "Q4_0", {"rows": rows, "cols": 64, "batch": 1}, seed=rows) for rows in (3, 65_537)]


@pytest.fixture
def path(tmp_path):
    origin = saved.Origin(
        format=1, suite="gate_suite.py", kernel="k", backend="cpu", kind="crash", cases=CASES
    )
    return saved.save(tmp_path, saved.SavedCase(origin, [FACTORY.of(case).inputs for case in CASES]))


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
    assert case.origin.failed_in is None
    assert saved.load(path).origin.failed_in == failed_in


def test_a_saved_case_gives_back_the_same_frames(path):
    for vector, case in zip(saved.load(path).vectors(FACTORY), CASES, strict=True):
        assert np.array_equal(vector.frame().data, FACTORY.of(case).frame().data)
    assert path.stat().st_size < 10_000


def test_an_earlier_case_with_the_same_values_is_saved_too(path):
    cases = [replace(CASES[0], layout="strided"), CASES[0]]
    origin = saved.load(path).origin.model_copy(update={"cases": cases})

    both = saved.save(path.parent, saved.SavedCase(origin, [FACTORY.of(case).inputs for case in cases]))

    assert [vector.case for vector in saved.load(both).vectors(FACTORY)] == cases


def test_the_saved_input_counts_and_not_its_seed(path):
    rewrite(path, x=np.ones((1, 64), np.float32))

    assert (saved.load(path).vectors(FACTORY)[-1].inputs["x"] == 1).all()


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "zipped": zipped,
    "gzipped": lambda path: path.write_bytes(gzip.compress(path.read_bytes())),
    "no origin": lambda path: np.savez(path, x=np.zeros(1)),
    "newer format": lambda path: rewrite(path, {"format": 2}),
    "no case": lambda path: rewrite(path, {"cases": []}),
    "wrong array": lambda path: rewrite(path, x=np.zeros((1, 32), np.float32)),
    "partial block": lambda path: rewrite(path, {"cases": [vars(CASES[1].resized(cols=48))]}),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_refused_with_its_cause(path, damage, snapshot):
    damage(path)

    with pytest.raises(UsageError) as error:
        saved.load(path).vectors(FACTORY)

    assert str(error.value).replace(str(path), "FILE") == snapshot


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "zip"),
        (lambda path: rewrite(path, {"failed_in": {"commit": "--help"}}), "failed_in.commit"),
        (lambda path: rewrite(path, x=np.array([print], object)), "allow_pickle"),
    ],
)
def test_a_librarys_error_is_passed_on_with_the_files_name(path, damage, cause):
    damage(path)

    with pytest.raises(UsageError, match=f"{path.name}.*{cause}"):
        saved.load(path)
