"""The project's own code."""

import numpy as np


def silu(x):
    return x / (1 + np.exp(np.minimum(-x, 80)))


def rms_norm(x, weight, eps):
    return x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + eps) * weight
