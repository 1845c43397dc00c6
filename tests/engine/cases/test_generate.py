import subprocess
import sys

import pytest

from gate.engine.case import FULL, NAN_VALUES, SMOKE
from gate.engine.cases.generate import plan
from gate.engine.ops.registry import BUILT_IN_OPS, Catalog
from tests.support.inprocess import subject_of
from tests.support.numpy_kernels import matmul

pytestmark = pytest.mark.slow

PRINT_CASES = """
from gate.engine.ops.registry import Catalog
from gate.engine.case import FULL
from gate.engine.cases.generate import plan
print(*plan(Catalog().op("matmul"), Catalog().format("F32"), FULL, 3), sep="\\n")
"""


def cases(op="matmul", type="Q4_0", profile=SMOKE, seed=0):
    return [planned.case for planned in plan(Catalog().op(op), Catalog().format(type), profile, seed)]


def test_a_seed_gives_the_same_cases_whatever_the_project_holds(tmp_path):
    (tmp_path / "numbers_of_ours.py").write_text(f"SIZES = {[*range(101, 9000, 37), 123456789]}")
    profile = "from hypothesis import settings; settings.load_profile('ci')"

    def printed(preamble):
        return subprocess.check_output([sys.executable, "-B", "-c", preamble + PRINT_CASES], cwd=tmp_path)

    assert printed("") == printed(f"import numbers_of_ours; {profile}")
    assert [path.name for path in tmp_path.iterdir()] == ["numbers_of_ours.py"]


def test_another_seed_searches_elsewhere_and_keeps_the_edges():
    first, second = ([case.shape for case in cases(seed=seed)] for seed in (0, 1))

    assert first[: -SMOKE.searched_cases] == second[: -SMOKE.searched_cases]
    assert sum(a != b for a, b in zip(first, second, strict=True)) > SMOKE.searched_cases / 2


def test_the_edges_cover_each_tail_the_batch_thresholds_and_a_launch_limit():
    edges = cases()[: -SMOKE.searched_cases]

    assert {case.cols % 256 for case in edges} == set(range(0, 256, 32))
    assert {1, 8, 9, 32, 33, 64, 65, 512} <= {case.batch for case in edges}
    assert max(case.rows for case in edges) > 65_535
    assert any(case.cols == 4096 and case.rows % 256 == 0 and case.batch == 1 for case in edges)


@pytest.mark.parametrize("op", BUILT_IN_OPS.values(), ids=BUILT_IN_OPS)
def test_no_case_cuts_off_a_block_and_each_distribution_has_an_edge(op):
    for type in op.types or ("Q4_0", "Q4_K"):
        planned = cases(op.name, type)
        block = Catalog().format(type).block

        assert all(case.cols % block == 0 for case in planned)
        assert {case.profile for case in planned[: -SMOKE.searched_cases]} - {NAN_VALUES} == set(
            op.distributions
        )


def test_the_full_profile_goes_past_2_to_the_31_only_where_memory_allows():
    (huge,) = [case for case in cases(profile=FULL) if case.rows * case.cols > 2**31]
    subject = subject_of(matmul, "matmul", "Q4_0")
    subject.backend.device = type(subject.backend.device)("cuda", 0, "small", "gpu", 1 << 30, 1 << 30)

    assert not subject.has_room(huge)
    assert subject.has_room(huge.resized(rows=4096))
    assert sum(array.nbytes for array in subject.vectors.of(huge).inputs.values()) < 1 << 20
