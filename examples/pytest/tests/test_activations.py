import activations
import numpy as np


def test_silu_keeps_the_shape():
    assert activations.silu(np.zeros((2, 3))).shape == (2, 3)
