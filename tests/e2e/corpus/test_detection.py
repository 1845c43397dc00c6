"""One seed of the corpus under gate's smoke profile.

The simulated races draw their luck from each case's seed, so they are caught or missed alike in every run.
"""

import pytest

from tests.e2e.corpus.scoring import scores
from tests.support import toolchains

KNOWN_MISSES = {
    "cpu/dequantize/index_overflow.offset_in_32_bits[Q4_0]": "only the full profile passes 2^31 elements",
}
MIN_KERNELS = {"cpu": {"faulty": 50, "correct": 20}, "vulkan": {"faulty": 10, "correct": 2}}


@pytest.mark.vulkan
@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
@pytest.mark.parametrize("name", ["faulty", "correct"])
def test_faulty_kernels_are_caught_and_correct_ones_pass(name, backend, tmp_path):
    env = toolchains.new_mesa() | toolchains.with_glslc() if backend == "vulkan" else {}
    results = scores(tmp_path, "--method=gate", f"--set={name}", f"--backend={backend}", "--jobs=2", env=env)

    expected = "alarm" if name == "faulty" else "pass"
    surprises = {
        score["test"]: score["detail"]
        for score in results
        if score["verdict"] != ("pass" if score["test"] in KNOWN_MISSES else expected)
    }
    assert surprises == {}
    assert len(results) >= MIN_KERNELS[backend][name]
