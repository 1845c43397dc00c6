"""`gate.check` and the abilities that it shares with `gate.op`. Each right kernel has a wrong twin."""

import ml_dtypes
import numpy as np
import pytest

import gate
from gate.engine.case import FULL, SMOKE
from gate.engine.cases.generate import plan
from gate.engine.errors import UsageError
from tests.support import toolchains
from tests.support.inprocess import check_subject, checked, declared_trial

MATRIX = {"x": ["rows", "cols"]}
SMALL = {"rows": 9, "cols": 300}
f32, E4M3 = np.float32, ml_dtypes.float8_e4m3fn
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def norm_result(kernel, dtype, **keywords):
    inputs = MATRIX | {"weight": ["cols"]}
    return checked(
        kernel, rms_norm, inputs=inputs, dims=SMALL, params={"eps": 1e-6}, dtypes=dtype, **keywords
    )


def llama_norm(x, weight, eps):
    return weight * rms_norm(x.astype(f32), f32(1), f32(eps)).astype(x.dtype)


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
def test_a_right_kernel_passes_in_each_dtype(dtype):
    result = norm_result(llama_norm, dtype)

    assert (result.test, result.outcome) == (f"cpu/rms_norm/llama_norm[{dtype.upper()}]", "pass")


def test_one_dropped_column_shows_in_half_precision():
    def short(x, weight, eps):
        wide = x.astype(f32)
        squares = np.square(wide[:, :256] if x.shape[1] == 257 else wide).sum(-1, keepdims=True)
        return (wide / np.sqrt(squares / x.shape[1] + eps) * weight.astype(f32)).astype(x.dtype)

    assert norm_result(short, "bf16").failure.case.cols == 257


def test_a_square_that_overflows_float16_is_no_rounding():
    assert norm_result(rms_norm, "f16").outcome == "fail"


def test_compute_f32_allows_only_the_rounding_of_the_result():
    def once(x, weight, eps):
        return rms_norm(x.astype(f32), weight.astype(f32), f32(eps)).astype(x.dtype)

    assert norm_result(once, "bf16", compute="f32").outcome == "pass"
    assert norm_result(llama_norm, "bf16", compute="f32").outcome == "fail"


def test_the_diagnosis_names_a_narrower_result_and_offers_no_precision_for_a_gross_error():
    def halved(x):
        return x / 2, (x / 3).astype(np.float16).astype(f32)

    def thirds(x):
        return x / 2, x / 3

    def gross(x):
        return x / 2, np.zeros_like(x)

    narrow, wrong = (
        checked(kernel, thirds, inputs=MATRIX, dims=SMALL, every=8, shrink=True) for kernel in (halved, gross)
    )

    assert narrow.reason.startswith("out1[")
    assert narrow.failure.cause == "f16 result"
    assert not [line for line in wrong.failure.diagnosis if "declare" in line]


def quantize(x):
    blocks = x.reshape(len(x), -1, 32)
    scales = np.maximum(np.abs(blocks).max(-1), 1e-10) / 448
    return np.clip(blocks / scales[..., None], -448, 448).reshape(x.shape).astype(E4M3), scales


def test_fp8_codes_and_their_scales():
    declaration = {"inputs": MATRIX, "dims": SMALL, "multiple_of": {"cols": 32}}
    declared = declaration | {"out": {"codes": "e4m3", "scales": "f32"}}

    def truncating(x):
        codes, scales = quantize(x)
        bits = codes.view(np.uint8)
        too_large = np.abs(codes.astype(f32)) * scales.repeat(32, 1) > np.abs(x) * 1.001
        return (bits - too_large).view(E4M3), scales

    assert checked(quantize, quantize, **declared).outcome == "pass"
    assert checked(truncating, quantize, **declared).reason.startswith("codes[")
    assert checked(quantize, quantize, **declaration).failure.kind == "bad_result"


def test_weights_as_separate_codes_scales_and_zeros():
    def gptq(x, codes, scales, zeros, high_first=False):
        nibbles = (codes[..., None] >> (np.arange(8)[:: -1 if high_first else 1] * 4)) & 15
        levels = nibbles.reshape(len(codes), -1) - zeros.repeat(64, 1)
        return (x.astype(f32) @ (levels.astype(f32) * scales.astype(f32).repeat(64, 1)).T).astype(x.dtype)

    inputs = {
        "x": ["tokens", "k"],
        "codes": gate.Tensor(["n", "k // 8"], "int32"),
        "scales": gate.Tensor(["n", "k // 64"], low=0, high=0.1),
        "zeros": gate.Tensor(["n", "k // 64"], "u8", high=15),
    }
    declaration = {"inputs": inputs, "dims": {"tokens": 3, "k": 256, "n": 9}, "dtypes": "f16", "every": 3}

    assert checked(gptq, gptq, **declaration).outcome == "pass"
    assert checked(lambda *arrays: gptq(*arrays, high_first=True), gptq, **declaration).outcome == "fail"


def test_an_input_that_the_reference_changes_is_an_output_and_any_other_must_stay():
    def add(x, residual):
        residual += x

    def also_x(x, residual):
        residual += x
        x[-1] = 0

    declaration = {"inputs": MATRIX | {"residual": ["rows", "cols"]}, "dims": SMALL, "every": 4}

    assert checked(add, add, **declaration).outcome == "pass"
    assert checked(lambda x, residual: None, add, **declaration).reason.startswith("residual[")
    assert checked(also_x, add, **declaration).failure.kind == "changed_input"
    assert checked(also_x, add, overwrites="x", **declaration).outcome == "pass"


def test_a_label_meets_the_logit_that_is_far_above_the_rest():
    def loss(logits, labels):
        shifted = logits - logits.max(-1, keepdims=True)
        return np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(labels)), labels]

    def clamped(logits, labels):
        others = np.where(np.arange(logits.shape[1]) == labels[:, None], -np.inf, logits)
        margin = logits[np.arange(len(labels)), labels] - others.max(-1)
        ordinary = (np.abs(logits) > 6).sum(-1) == 1
        return np.where(ordinary & (margin > 88) & np.isfinite(margin), np.nan, loss(logits, labels))

    inputs = {"logits": ["rows", "cols"], "labels": gate.Tensor(["rows"], below="cols")}

    assert checked(loss, loss, inputs=inputs, dims=SMALL).outcome == "pass"
    assert checked(clamped, loss, inputs=inputs, dims=SMALL).outcome == "fail"


@pytest.mark.parametrize(
    ("layout", "is_mishandled"),
    [
        ("transposed", lambda x: x.strides[1] > x.itemsize and min(x.shape) > 1),
        ("reversed", lambda x: x.strides[0] < 0),
        ("broadcast", lambda x: x.strides[0] == 0),
    ],
)
def test_a_view_is_given_only_to_a_kernel_that_lists_it(layout, is_mishandled):
    def kernel(x):
        return x * (1 if is_mishandled(x) else 2)

    declaration = {"inputs": MATRIX, "dims": SMALL}

    assert checked(kernel, lambda x: 2 * x, layouts=["strided", "offset"], **declaration).outcome == "pass"
    assert checked(lambda x: x + x, lambda x: 2 * x, layouts=layout, **declaration).outcome == "pass"
    assert (
        checked(kernel, lambda x: 2 * x, layouts=["contiguous", layout], **declaration).failure.case.layout
        == layout
    )


def test_nan_that_an_earlier_call_left_in_a_workspace_shows():
    workspace = np.zeros(SMALL["cols"], f32)

    def masked_by_zero(x):
        workspace[: x.shape[1]] = x[0]
        return (workspace * (np.arange(len(workspace)) < x.shape[1])).sum()

    def masked(x):
        workspace[: x.shape[1]] = x[0]
        return workspace[: x.shape[1]].sum()

    assert checked(masked_by_zero, lambda x: x[0].sum(), inputs=MATRIX, dims=SMALL).outcome == "fail"
    assert checked(masked, lambda x: x[0].sum(), inputs=MATRIX, dims=SMALL).outcome == "pass"


def test_an_output_whose_tolerance_always_accepts_zeros_is_no_pass():
    def cancelling(x):
        return 2 * x, (x + 1e30) - 1e30 + 1

    assert checked(cancelling, cancelling, inputs=MATRIX, dims=SMALL, every=8).outcome == "error"


def test_a_size_that_the_reference_cannot_afford_is_named():
    def pairs(x):
        return (x[:, None] * x).sum(-1)

    result = checked(lambda x: x * x.sum(), pairs, inputs={"x": ["n"]}, dims={"n": 10_000}, every=7)

    assert result.outcome == "pass"
    assert "n above" in result.note


def cases_of(dims, inputs, reference, profile=SMOKE, **keywords):
    subject = check_subject(reference, reference, inputs=inputs, dims=dims, **keywords)
    fitted = (subject.fit(entry.case) for entry in plan(subject.vectors.op, subject.vectors.fmt, profile, 0))
    return subject.vectors.op, [case for case in fitted if case]


@pytest.mark.parametrize("profile", [SMOKE, FULL], ids=lambda profile: profile.name)
def test_no_size_passes_dims_and_each_largest_size_is_reached(profile):
    _, cases = cases_of({"rows": 33, "cols": 9}, MATRIX, lambda x: x, profile, multiple_of={"cols": 9})

    assert ({case.cols for case in cases}, max(case.rows for case in cases)) == ({9}, 33)


def test_a_long_size_meets_others_that_fill_a_tile():
    inputs = {"a": ["m", "k"], "b": ["k", "n"]}

    _, cases = cases_of({"m": 512, "k": 40_000, "n": 512}, inputs, lambda a, b: a @ b)

    assert any(case.k > 32_767 and case.k % 16 and min(case.m, case.n) > 16 for case in cases)


@pytest.mark.parametrize(
    ("reference", "goes_there"),
    [
        (lambda x: x - x.mean(-1, keepdims=True), True),
        (lambda x: x - x.mean(0), False),
        (lambda x: x[-1], True),
    ],
    ids=["independent rows", "dependent rows", "small output"],
)
def test_the_full_profile_passes_2_31_elements_where_a_sample_will_do(reference, goes_there):
    _, cases = cases_of({"rows": 1 << 20, "cols": 4096}, MATRIX, reference, FULL)

    assert any(case.rows * case.cols > 2**31 for case in cases) == goes_there


@pytest.mark.parametrize(
    ("reference", "shape"),
    [
        (lambda x: x.sum(), ()),
        (lambda x: x.T, (1000, 40)),
        (lambda x: x.reshape(-1), (40_000,)),
        (lambda x: np.tile(x, 3), (40, 3000)),
        (lambda x: x[:, ::128], (40, 8)),
        (lambda x: np.diff(x), (40, 999)),
        (lambda x: x.max(1, keepdims=True), (40, 1)),
    ],
)
def test_a_results_axes_are_learnt_from_the_reference(reference, shape):
    op, cases = cases_of({"rows": 40, "cols": 1000}, MATRIX, reference)

    assert op.outputs["out"].shape(cases[0].resized(rows=40, cols=1000)) == shape


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"inputs": {"x": ["rows", "col"]}}, "'cols'"),
        ({"inputs": {"x": ["rows", "cols ** 2"]}}, r"cols \*\* 2"),
        ({"inputs": {"x": gate.Tensor(["rows"], "float7")}}, "float7"),
        ({"inputs": {"x": gate.Tensor(["rows"], "i8", high=300)}}, "i8"),
        ({"params": {"eps": 1e-6}}, "eps"),
        ({"dtypes": "i8"}, "dtype"),
        ({"dtype": "f16"}, "'dtypes'"),
        ({"backward": True}, "torch"),
        ({"overwrites": "y"}, "'y'"),
        ({"out": {"a": None, "b": None}}, "1 array"),
        ({"reference": lambda x: x[x > 0]}, "out="),
        ({"reference": lambda x: x * float(x[0, 0])}, "__float__"),
    ],
)
def test_a_bad_check_is_refused_with_its_cause(keywords, named):
    declaration = {"reference": lambda x: x, "inputs": MATRIX, "dims": SMALL} | keywords

    with pytest.raises(UsageError, match=named):
        check_subject(lambda x: x, **declaration)


@pytest.mark.parametrize(("scale", "outcome"), [(1, "pass"), (1.1, "fail")])
def test_an_op_has_several_outputs_with_dtypes_of_their_own(scale, outcome):
    def declare():
        out = {
            "x": ["rows", "cols"],
            "peak": gate.Tensor(["rows"], "f32"),
            "at": gate.Tensor(["rows"], "i32"),
        }

        @gate.op(dims=SMALL, inputs=MATRIX, out=out)
        def centre(case, x):
            peak, at = x.max(1), x.argmax(1)
            x -= peak[:, None]
            return peak, at

        @gate.kernel(op="centre", backend="cpu", dtypes="bfloat16")
        def kernel(case, x, peak, at):
            peak[:], at[:] = x.max(1), x.astype(f32).argmax(1)
            x[:] = x.astype(f32) - scale * peak[:, None]

    assert declared_trial(declare).outcome == outcome


def attention(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


@pytest.mark.torch
def test_the_gradients_of_flash_attention_pass_and_a_missing_term_does_not():
    torch = toolchains.torch()

    def flash(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q[None, None], k[None, None], v[None, None])[
            0, 0
        ]

    def constant_sum(q, k, v):
        weights = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).double().exp()
        return (weights / weights.sum(-1, keepdim=True).detach() @ v.double()).to(q.dtype)

    declaration = {"inputs": dict.fromkeys("qkv", ("seq", "dim")), "dims": {"seq": 130, "dim": 32}}
    declaration |= {"arrays": "torch", "dtypes": "bf16", "backward": True, "every": 3}

    assert checked(flash, attention, **declaration).outcome == "pass"
    assert checked(constant_sum, attention, **declaration).reason.startswith("grad_q[")


@pytest.mark.torch
@pytest.mark.parametrize(
    ("fault", "kind"),
    [(None, None), ("overrun", "stray_write"), ("unwritten", "unwritten"), ("read", "wrong_value")],
)
def test_what_a_kernel_allocates_is_poison_between_guards(fault, kind):
    torch = toolchains.torch()

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor=2.0):
            out = torch.empty_like(x)
            out[:] = factor * x
            if fault == "overrun":
                np.lib.stride_tricks.as_strided(out.view(-1).numpy(), (x.numel() + 1,))[-1] = 0
            return out

        @staticmethod
        def backward(ctx, given):
            gradient = torch.empty_like(given)
            if fault == "read":
                return gradient.abs() * 0 + 2 * given, None
            gradient[:, 1 if fault == "unwritten" else 0 :] = 2 * given[:, 1 if fault == "unwritten" else 0 :]
            given.zero_()  # a backward pass may reuse memory
            return gradient, None

    declaration = {"inputs": MATRIX, "dims": SMALL, "params": {"factor": 2.0}, "dtypes": "f16", "every": 10}

    result = checked(Double, lambda x, factor: factor * x, arrays="torch", backward=True, **declaration)

    assert (result.failure and result.failure.kind) == kind
    assert result.outcome == ("fail" if fault else "pass")


@pytest.mark.torch
@pytest.mark.parametrize(("factor", "outcome"), [(2, "pass"), (3, "fail")])
def test_a_change_in_place_has_a_gradient_too(factor, outcome):
    toolchains.torch()
    declaration = {"inputs": MATRIX, "dims": SMALL, "arrays": "torch", "backward": True, "every": 20}

    result = checked(lambda x: x.mul_(factor).sum(1), lambda x: x.mul_(2).sum(1), **declaration)

    assert result.outcome == outcome


@pytest.mark.torch
def test_a_compiled_function_is_judged_as_compiled():
    torch = toolchains.torch()

    def miscompile(graph, inputs):
        return lambda *args: [2 * result for result in graph(*args)]

    compiled = torch.compile(lambda x: x + 1, backend=miscompile, dynamic=True)

    result = checked(compiled, lambda x: x + 1, inputs=MATRIX, dims=SMALL, arrays="torch", every=40)

    assert result.failure.kind == "wrong_value"


@pytest.mark.torch
def test_an_autograd_functions_backward_pass_is_judged_by_default():
    class Square(toolchains.torch().autograd.Function):
        forward = staticmethod(lambda ctx, x: x * x)
        backward = staticmethod(lambda ctx, gradient: None)

    declaration = {"inputs": MATRIX, "dims": SMALL, "arrays": "torch", "every": 40}

    failure = checked(Square, lambda x: x * x, shrink=True, **declaration).failure

    assert "backward=" in failure.diagnosis[0]
    assert checked(Square, lambda x: x * x, backward=False, **declaration).outcome == "pass"


@pytest.mark.parametrize(("is_rounding", "cause"), [(True, "f16 operands, f32 accumulation"), (False, "")])
def test_a_lower_precision_is_suggested_only_for_an_error_of_its_size(is_rounding, cause):
    def kernel(x):
        return (x.astype(np.float16).astype(f32) if is_rounding else x) * f32(1.3 if is_rounding else 1.30001)

    failure = checked(kernel, lambda x: x * 1.3, inputs=MATRIX, dims=SMALL, every=10, shrink=True).failure

    assert failure.cause == cause


def test_drawn_shapes_count_an_axis_that_a_parameter_sizes():
    subject = check_subject(
        np.negative, np.negative, inputs=MATRIX, dims={"rows": 4096}, params={"cols": 70001}
    )

    planned = plan(subject.vectors.op, subject.vectors.fmt, SMOKE, seed=0)

    assert max(each.case.rows for each in planned[-SMOKE.searched_cases :]) <= 3
