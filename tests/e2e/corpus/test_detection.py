"""One seed of the corpus under gate's smoke profile."""

import pytest

from tests.e2e.corpus.scoring import scores
from tests.support import toolchains

KNOWN_MISSES = {
    "cpu/dequantize/index_overflow.offset_in_32_bits[Q4_0]": "only the full profile passes 2^31 elements",
}
# These go wrong by chance, so no single run is sure to catch them.
BY_CHANCE = {
    "cpu/attention/race.long_cache_skips_a_barrier[F16]",
    "cpu/matmul/race.split_k_loses_updates[Q4_0]",
    "cpu/rms_norm/race.starts_before_its_producer_ends[F32]",
}
FEWEST = {"cpu": {"faulty": 50, "correct": 20}, "vulkan": {"faulty": 10, "correct": 2}}


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
@pytest.mark.parametrize("name", ["faulty", "correct"])
def test_faulty_kernels_are_caught_and_correct_ones_pass(name, backend, tmp_path):
    env = toolchains.new_mesa() | toolchains.with_glslc() if backend == "vulkan" else {}
    found = scores(tmp_path, "--method=gate", f"--set={name}", f"--backend={backend}", "--jobs=2", env=env)

    expected = "alarm" if name == "faulty" else "pass"
    surprises = {
        score["test"]: score["detail"]
        for score in found
        if score["verdict"] != ("pass" if score["test"] in KNOWN_MISSES else expected)
        and score["test"] not in BY_CHANCE
    }
    assert surprises == {}
    assert len(found) >= FEWEST[backend][name]
