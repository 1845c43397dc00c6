from typing import get_args

import gguf
import numpy as np
import pytest

from gate.kernels.cpu.blocks import decode
from gate.kernels.shared import TYPES
from gate.reference.block_formats import GGUF_TYPES, WeightDistribution, gguf_format, random_weights


def weights(type, distribution, rows=64):
    fmt = gguf_format(type)
    return fmt, random_weights(fmt, rows, 512, distribution, np.random.default_rng(1))


def decodes(type):
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[type][1]), np.uint8), type)
    except NotImplementedError:
        return False
    return True


def test_every_type_that_gguf_decodes_is_known():
    assert {type.name for type in gguf.GGMLQuantizationType if decodes(type)} <= set(GGUF_TYPES)


@pytest.mark.parametrize("type", GGUF_TYPES)
def test_every_distribution_gives_finite_weights_of_the_size_it_promises(type):
    values = {
        distribution: gguf_format(type).decode(weights(type, distribution)[1])
        for distribution in get_args(WeightDistribution)
    }

    assert all(np.isfinite(array).all() and array.any() for array in values.values())
    assert 0.25 < np.abs(values["ordinary"]).max() < 4
    assert np.abs(values["large"]).max() > 256
    assert np.abs(values["subnormal"]).max() < np.abs(values["ordinary"]).max() / 2
    assert not values["zero_blocks"].reshape(-1, 32).any(axis=1).all()
    assert np.count_nonzero(values["banded"], axis=1).max() <= max(32, gguf_format(type).block)
    assert values["banded"].any(axis=0).mean() > 0.9


@pytest.mark.parametrize(
    ("type", "centre"), [("Q4_0", 8), ("Q5_0", 16), ("Q3_K", 4), ("Q6_K", 32), ("TQ2_0", 1)]
)
def test_the_offset_is_the_value_of_code_zero(type, centre):
    fmt, packed = weights(type, "exact")
    offsets = fmt.offsets(packed)

    codes = (fmt.decode(packed) - offsets)[offsets != 0] / -offsets[offsets != 0] * centre

    assert set(np.unique(codes)) == set(range(max(4, 2 * centre)))


@pytest.mark.parametrize("type", TYPES)
def test_gguf_and_the_bundled_decoder_agree_on_exact_weights(type):
    fmt, packed = weights(type, "exact")

    assert np.array_equal(fmt.decode(packed), decode(type, packed))


def test_a_cut_off_block_is_refused():
    with pytest.raises(ValueError, match=r"320.*Q4_K.*256"):
        random_weights(gguf_format("Q4_K"), 1, 320, "ordinary", np.random.default_rng(0))
