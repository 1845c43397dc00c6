"""Tracing keeps a reference's answer, adds the noise of its roundings, and refuses what it cannot see."""

import math

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from gate.reference.dtypes import DTYPES
from gate.reference.floats import truncated
from gate.reference.precision import Precision
from gate.reference.tracing import numpy_tracer
from gate.reference.tracing.estimate import estimate
from gate.reference.tracing.noise import Noise, TooLarge, Untraceable
from tests.support import toolchains

X = np.random.default_rng(0).standard_normal((4, 8))
IDS = [0, 3, 3, 1]
BF16 = Precision(("bf16",), compute="bf16")


def noise(precision=None):
    return Noise(precision, seed=0, rerun=0, max_elements=1 << 16)


def bounds(function, x=X, precision=None):
    def run(noise):
        return numpy_tracer.run(function, [x.copy()], noise)

    return estimate(run, precision or Precision(), seed=0, max_elements=1 << 20)[0]


def recurrence(x):
    state, states = np.zeros(x.shape[1], np.float32), np.empty_like(x)
    for step, row in enumerate(x):
        state = 0.9 * np.tanh(state) + row
        states[step] = state
    return states


def scattered(x):
    np.add.at(total := np.zeros_like(x), IDS, x)
    return total


NUMPY_REFERENCES = {
    "variance": lambda x: x.var(axis=1),
    "norm": lambda x: np.linalg.norm(x, axis=-1),
    "einsum": lambda x: np.einsum("ab,cb->ac", x, x),
    "dot": lambda x: x.dot(x.T),
    "scipy": lambda x: scipy.special.softmax(x, -1) + scipy.special.erf(x),
    "a cast to float32": lambda x: np.asarray(x, np.float32).astype(np.float32) * 3,
    "one element": lambda x: x[0, 0] * x[1, 1],
    "a table": lambda x: np.array([1.0, 2, 3, 4])[IDS][:, None] * x,
    "recurrence": recurrence,
    "scatter": scattered,
}


@pytest.mark.parametrize("name", NUMPY_REFERENCES)
def test_a_numpy_reference_keeps_its_answer_and_gets_a_float32_tolerance(name):
    function = NUMPY_REFERENCES[name]

    allowed = bounds(function)

    np.testing.assert_allclose(allowed.answer, function(X), rtol=1e-5)
    assert allowed.contains(function(X.astype(np.float32))).all()
    assert (allowed.high - allowed.low).max() < 1e-4 * np.abs(allowed.answer).max()


def test_a_float16_product_may_store_subnormal_partial_sums_but_not_flush_them():
    rng = np.random.default_rng(0)
    a, b = (
        (1e-6 * rng.standard_normal((4, 512))).astype("f2"),
        (rng.standard_normal((512, 32)) / 8).astype("f2"),
    )
    a, b = a.astype(float), b.astype(float)
    slices = [(a[:, k : k + 16] @ b[k : k + 16]).astype("f2") for k in range(0, 512, 16)]

    allowed = bounds(lambda x: x @ b, a, Precision(("f16",), compute="f16"))

    assert allowed.contains(np.sum(slices, axis=0, dtype=float)).all()
    assert allowed.contains(np.zeros((4, 32))).mean() < 0.5


def test_a_cast_to_float32_loses_no_digit():
    assert np.array_equal(bounds(lambda x: np.asarray(x, np.float32).astype(np.float32)).answer, X)


def test_moving_values_gets_no_tolerance():
    allowed = bounds(lambda x: np.maximum(x.T, 0)[::-1], precision=BF16)

    assert (allowed.high - allowed.low).max() < 1e-30


def test_a_long_recurrence_keeps_a_useful_tolerance():
    x = np.random.default_rng(0).standard_normal((500, 4))

    allowed = bounds(recurrence, x)

    assert (allowed.high - allowed.low)[-1].max() < 1e-4
    assert allowed.contains(recurrence(x.astype(np.float32))).all()


def test_quantising_accepts_either_side_of_a_tie_and_nothing_else():
    x = np.array([1.0625 / 3, 1.1 / 3])

    allowed = bounds(lambda x: (3 * x).astype(ml_dtypes.float8_e4m3fn), x)

    assert list(allowed.contains(np.array([1.0, 1.0]))) == [True, False]
    assert allowed.contains(np.array([1.125, 1.125])).all()


def test_any_of_the_tied_indices_is_accepted():
    allowed = bounds(lambda x: x.argmax(axis=1), np.array([[0.0, 2, 2, 1], [0, 1, 2, 1]]))

    assert (list(allowed.low), list(allowed.high)) == ([1, 2], [2, 2])


def test_a_wide_tie_behind_a_rounding_accepts_each_valid_index_and_no_other():
    x = np.array([np.zeros(200), np.arange(200.0) / 100])

    allowed = bounds(lambda x: np.exp(x).argsort(axis=1)[:, -2], x)

    assert (list(allowed.low), list(allowed.high)) == ([0, 198], [199, 198])


def test_a_value_that_a_wide_tie_chooses_may_be_any_of_them():
    table = np.random.default_rng(0).standard_normal((200, 50))

    allowed = bounds(lambda x: np.array(table)[np.exp(x).argmax()], np.zeros(200), Precision(thorough=True))

    assert allowed.contains(table).all()


def test_a_stable_sort_keeps_its_ties_in_order():
    allowed = bounds(lambda x: np.argsort(x, kind="stable"), np.array([1.0, 0, 1, 0]))

    assert list(allowed.low) == list(allowed.high) == [1, 3, 0, 2]


def test_a_constant_that_the_dtype_cannot_hold_is_infinite_or_saturated():
    allowed = bounds(lambda x: np.where(x < 0, -1e9, x), -np.ones(4)).stored_as(DTYPES["f16"])

    assert list(allowed.contains(np.array([-np.inf, -65504, 0, np.nan]))) == [True, True, False, False]


def test_special_values_follow_the_reference():
    allowed = bounds(np.log, np.array([0.0, -1.0]))

    assert allowed.contains(np.array([-np.inf, np.nan])).all()
    assert not allowed.contains(np.array([-1e30, np.nan]))[0]


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x * x.sum().item(), "item"),
        (lambda x: x * math.sqrt(abs(x[0, 0])), "__float__"),
        (lambda x: np.linalg.inv(x[:, :4]), "inv"),
        (lambda x: x.view(np.int32), "bits"),
        (lambda x: np.where(x < 0, np.finfo(x.dtype).min, x), "finfo"),
        (lambda x: np.frombuffer(x.tobytes()), "outside NumPy"),
    ],
)
def test_what_leaves_numpy_is_refused_by_name(function, named):
    with pytest.raises(Untraceable, match=named):
        numpy_tracer.run(function, [X.copy()], noise())

    assert type(np.zeros(1)) is np.ndarray


def test_a_huge_intermediate_is_left_out():
    with pytest.raises(TooLarge):
        numpy_tracer.run(lambda x: np.outer(x, x).sum(), [np.ones(1000)], noise())


TORCH_REFERENCES = {
    "layer_norm": "F.layer_norm(x, (8,), x[0], x[1])",
    "gelu": "F.gelu(x) + F.gelu(x, approximate='tanh') + F.silu(x) + F.softplus(x)",
    "cross_entropy": "F.cross_entropy(x, ids, label_smoothing=0.1)",
    "attention": "F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)",
    "convolution": "F.conv1d(x[None], x[:, None, :3], x[:, 0], padding=2, groups=4)",
    "in place": "x.clone().mul_(2).add_(x).exp_()",
    "a cast to float32": "(x.float() * torch.arange(8, dtype=torch.float32)).to(x.dtype)",
    "scatter": "torch.zeros_like(x).index_add(0, ids, x) * x.topk(1).values",
}


def torch_function(source):
    torch = toolchains.torch()
    return eval(f"lambda x: {source}", {"torch": torch, "F": torch.nn.functional, "ids": torch.tensor(IDS)})


@pytest.mark.torch
@pytest.mark.parametrize("name", TORCH_REFERENCES)
def test_a_pytorch_reference_bounds_its_own_float32_result_and_gradient(name):
    function, torch = torch_function(TORCH_REFERENCES[name]), toolchains.torch()
    from gate.reference.tracing import torch_tracer

    x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    result = function(x)
    upstream = np.cos(np.arange(result.numel())).astype(np.float32).reshape(result.shape)
    results = [result.detach(), *torch.autograd.grad(result, x, torch.tensor(upstream))]

    def run(noise):
        inputs, given = [x.detach().double().numpy()], [upstream.astype(np.float64)]
        return torch_tracer.run(function, inputs, noise, differentiate=[0], upstream=lambda _: given)

    for allowed, got in zip(estimate(run, Precision(), seed=0, max_elements=1 << 16), results, strict=True):
        assert allowed.contains(got.numpy()).all()
        assert (allowed.high - allowed.low).max() < 1e-3 * np.abs(allowed.answer).max()


@pytest.mark.torch
@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("x * x.sum().item()", "item"),
        ("torch.from_numpy(x.numpy() * 2)", "numpy"),
        ("F.dropout(x)", "random"),
        ("torch.linalg.inv(x[:, :4])", "linalg_inv"),
        ("x.view(torch.int32)", "bits"),
        ("x.masked_fill(x < 0, torch.finfo(x.dtype).min)", "finfo"),
        ("F.rms_norm(x, (8,))", "eps"),
    ],
)
def test_what_leaves_pytorch_is_refused_by_name(source, named):
    function = torch_function(source)
    from gate.reference.tracing import torch_tracer

    with pytest.raises(Untraceable, match=named):
        torch_tracer.run(function, [X.copy()], noise())


@pytest.mark.torch
@pytest.mark.parametrize("source", ["x.softmax(-1)", "x.log_softmax(-1).exp()"])
def test_a_softmax_may_go_through_a_rounded_logsumexp(source):
    function = torch_function(source)
    from gate.reference.tracing import torch_tracer

    x = np.float32(X[:, :2] + [1000, 994])
    lse = np.float32(scipy.special.logsumexp(np.float64(x), axis=1, keepdims=True))

    def run(noise):
        return torch_tracer.run(function, [np.float64(x)], noise)

    (allowed,) = estimate(run, Precision(), seed=0, max_elements=1 << 16)
    assert allowed.contains(np.exp(x - lse)).all()


@pytest.mark.torch
def test_an_einsum_over_one_term_is_still_a_matrix_product():
    function = torch_function("torch.einsum('...ak,kb->...ab', x[:, :1], x[:1])")
    from gate.reference.tracing import torch_tracer

    def run(noise):
        return torch_tracer.run(function, [X.copy()], noise)

    (allowed,) = estimate(run, Precision(("tf32",)), seed=0, max_elements=1 << 16)

    np.testing.assert_allclose(allowed.answer, X[:, :1] @ X[:1])
    assert allowed.contains(truncated(X[:, :1], "f16") @ truncated(X[:1], "f16")).all()
