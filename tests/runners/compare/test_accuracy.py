import pytest

from tests.support.suites import commit_suite, silu

pytestmark = pytest.mark.slow

ROUNDED = """
@gate.kernel(op="silu", backend="cpu", operands="f16", limits=SMALL)
def rounded(case, x, out):
    with np.errstate(all="ignore"):
        out[:] = (x / (1 + np.exp(np.minimum(-x, 80)))).astype("{}")
"""


def test_a_loss_of_accuracy_blocks_until_it_is_accepted(project):
    commit_suite(project, ROUNDED.format("float32"))
    commit_suite(project, ROUNDED.format("float16"))

    blocked = project.compare("--no-bench")
    accepted = project.compare("--no-bench", "--accept", "rounded")

    assert (blocked.code, blocked.changes) == (1, {silu("rounded"): "less_accurate"}), blocked
    assert set(blocked.outcomes.values()) == {"pass"}
    assert blocked.results[silu("rounded")]["accuracy"]["typical"] > 1e-5
    assert accepted.code == 0, accepted
