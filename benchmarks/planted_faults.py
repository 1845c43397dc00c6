"""Faults to plant in the Triton kernels of liger-kernel 0.8.7 and fla-core 0.6.2. See planted.py.

A model wrote them from the kernels' source, without reading how gate chooses cases or tolerances.
"""

import ast
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

MASK, LOOP, NARROW, GRADIENT = "dropped mask", "short loop", "narrow accumulator", "wrong gradient term"
KINDS = (MASK, LOOP, NARROW, GRADIENT)
PACKAGES = {"liger": "liger_kernel", "fla": "fla"}


@dataclass(frozen=True)
class Check:
    suite: str
    selection: str  # a -k expression; with `[F16]` after it, a test's id
    file: str  # within the package

    @property
    def package(self) -> Path:
        spec = find_spec(PACKAGES[self.suite])
        assert spec and spec.origin, f"{PACKAGES[self.suite]} is not installed"
        return Path(spec.origin).parent

    def test(self, dtype: str) -> str:
        return f"{self.selection}[{dtype.upper()}]"


@dataclass(frozen=True)
class Fault:
    """One edit of one kernel. `...` stands for the rest of the anchor's line."""

    kind: str
    label: str
    check: Check
    function: str
    anchor: str
    replacement: str
    other_file: str = ""  # if the function is not in the check's file

    @property
    def name(self) -> str:
        return f"{self.check.suite}/{self.check.selection.split('/')[1]}/{self.label}"

    @property
    def file(self) -> str:
        return self.other_file or self.check.file

    def edited(self, function_source: str) -> str:
        pattern = re.escape(self.anchor).replace(re.escape("..."), "(.*)")
        matches = list(re.finditer(pattern, function_source))
        if len(matches) != 1:
            raise ValueError(f"{self.name}: {self.anchor!r} matches {len(matches)} times in {self.function}")
        (match,) = matches
        replacement = self.replacement.replace("...", "".join(match.groups()))
        return function_source[: match.start()] + replacement + function_source[match.end() :]

    def mutated_file(self) -> str:
        source = (self.check.package / self.file).read_text(encoding="utf-8")
        functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
        (function,) = [node for node in functions if node.name == self.function]
        lines, span = source.splitlines(keepends=True), slice(function.lineno - 1, function.end_lineno)
        lines[span] = [self.edited("".join(lines[span]))]
        ast.parse(mutated := "".join(lines))
        return mutated


RMS = Check("liger", "cuda/rms_norm/LigerRMSNormFunction", "ops/rms_norm.py")
GEMMA = Check("liger", "cuda/rms_norm/gemma", "ops/rms_norm.py")
ADD_RMS = Check("liger", "cuda/add_rms_norm/LigerFusedAddRMSNormFunction", "ops/fused_add_rms_norm.py")
LAYER = Check("liger", "cuda/layer_norm/LigerLayerNormFunction", "ops/layer_norm.py")
POLY = Check("liger", "cuda/poly_norm/LigerPolyNormFunction", "ops/poly_norm.py")
SOFTMAX = Check("liger", "cuda/softmax/LigerSoftmaxFunction", "ops/softmax.py")
SWIGLU = Check("liger", "cuda/swiglu/LigerSiLUMulFunction", "ops/swiglu.py")
GEGLU = Check("liger", "cuda/geglu/LigerGELUMulFunction", "ops/geglu.py")
RELU = Check("liger", "cuda/relu_squared/LigerReLUSquaredFunction", "ops/relu_squared.py")
ROPE = Check("liger", "cuda/rope/LigerRopeFunction", "ops/rope.py")
ENTROPY = Check("liger", "cuda/cross_entropy/liger_cross_entropy", "ops/cross_entropy.py")
LINEAR = Check("liger", "cuda/linear_cross_entropy/LigerFusedLinearCrossEntropyFunction", ENTROPY.file)
KL = Check("liger", "cuda/kl_div/LigerKLDivLossFunction", "ops/kl_div.py")
TVD = Check("liger", "cuda/total_variation/LigerTVDLossFunction", "ops/tvd.py")
L2 = Check("fla", "cuda/l2_norm/l2norm", "modules/norm/l2norm.py")
ATTENTION = Check("fla", "cuda/attention/parallel_attn", "ops/attn/parallel.py")
HGRN = Check("fla", "cuda/hgrn/fused_recurrent_hgrn", "ops/hgrn/fused_recurrent.py")

# Where a kernel has several loops over its columns, the indentation tells them apart.
OUTER_LOOP, INNER_LOOP = "\n    for i in range(0, ", "\n        for i in range(0, "
WITHOUT_TAIL = "max(n_cols // BLOCK_SIZE, 1) * BLOCK_SIZE"

# fmt: off
FAULTS = (
    Fault(MASK, "x_load", RMS, "_rms_norm_forward_kernel",
          "x_base + col_offsets, ...", "x_base + col_offsets)"),
    Fault(MASK, "gemma_dx_store", GEMMA, "_rms_norm_backward_kernel", "(X_dtype), mask=mask", "(X_dtype)"),
    Fault(MASK, "sum_store", ADD_RMS, "_fused_add_rms_norm_forward_kernel", "S_row, mask=mask", "S_row"),
    Fault(MASK, "padding_in_variance", LAYER, "_layer_norm_forward_kernel",
          "tl.where(mask, ...", "X_centered"),
    Fault(MASK, "dy_load", POLY, "_poly_norm_backward_kernel",
          "dy_base + col_offsets, mask=mask, other=0.0", "dy_base + col_offsets"),
    Fault(MASK, "x_load", SOFTMAX, "_softmax_single_block_forward_kernel",
          'mask=mask, other=-float("inf"), ', ""),
    Fault(MASK, "out_store", SWIGLU, "_swiglu_forward_kernel", "c_row, mask=mask", "c_row"),
    Fault(MASK, "dx_store", RELU, "_relu_squared_backward_kernel", "dx_row, mask=mask", "dx_row"),
    Fault(MASK, "padded_k_heads", ROPE, "_triton_rope", "< n_kh", "< pad_n_kh"),
    Fault(MASK, "ignored_row_store", ENTROPY, "liger_cross_entropy_kernel", "0.0, mask=...", "0.0)"),
    Fault(MASK, "q_load", TVD, "_tv_distance_kernel", "q_ptr + offsets, ...", "q_ptr + offsets)"),
    Fault(MASK, "lse_store", ATTENTION, "parallel_attn_fwd_kernel", "element_ty), mask=m_q)", "element_ty))"),

    Fault(LOOP, "last_row_of_each_program", RMS, "_rms_norm_backward_kernel", "row_end):", "row_end - 1):"),
    Fault(LOOP, "last_row", ADD_RMS, "_fused_add_rms_norm_backward_kernel", ", n_rows)", ", n_rows - 1)"),
    Fault(LOOP, "partial_last_program", LAYER, "_layer_norm_backward_kernel",
          ", n_rows)", ", n_rows // rows_per_program * rows_per_program)"),
    Fault(LOOP, "one_row_per_program", POLY, "_poly_norm_backward_kernel",
          "row_end):", "min(row_start + 1, row_end)):"),
    Fault(LOOP, "tail_of_logsumexp", ENTROPY, "liger_cross_entropy_kernel",
          OUTER_LOOP + "n_cols", OUTER_LOOP + WITHOUT_TAIL),
    Fault(LOOP, "one_block_of_gradient", ENTROPY, "liger_cross_entropy_kernel",
          INNER_LOOP + "n_cols", INNER_LOOP + "BLOCK_SIZE"),
    Fault(LOOP, "whole_blocks_scaled", LINEAR, "element_mul_kernel",
          "range(0, n_cols", "range(0, n_cols - BLOCK_SIZE + 1", other_file="ops/utils.py"),
    Fault(LOOP, "bound_off_by_one", KL, "_kldiv_kernel_forward", "range(0, n_cols", "range(0, n_cols - 1"),
    Fault(LOOP, "tail", TVD, "_tv_distance_kernel", OUTER_LOOP + "n_cols", OUTER_LOOP + WITHOUT_TAIL),
    Fault(LOOP, "block_before_diagonal", ATTENTION, "parallel_attn_fwd_kernel",
          "i_start, i_t * BT,", "i_start, i_t * BT - BS,"),
    Fault(LOOP, "first_step_of_backward", HGRN, "fused_recurrent_hgrn_bwd_kernel", "-1, -1)", "0, -1)"),

    Fault(NARROW, "squares_in_own_dtype", RMS, "_rms_norm_forward_kernel",
          "X_row * X_row, axis=0)", "(X_row * X_row).to(X_row_dtype), axis=0).to(tl.float32)"),
    Fault(NARROW, "dw_in_own_dtype", RMS, "_rms_norm_backward_kernel", "dtype=tl.float32", "dtype=X_dtype"),
    Fault(NARROW, "gemma_dot_in_bf16", GEMMA, "_rms_norm_backward_kernel",
          "m * X_row, axis=0)", "(m * X_row).to(tl.bfloat16), axis=0).to(tl.float32)"),
    Fault(NARROW, "squares_in_f16", ADD_RMS, "_fused_add_rms_norm_forward_kernel",
          "S_row * S_row, axis=0)", "(S_row * S_row).to(tl.float16), axis=0).to(tl.float32)"),
    Fault(NARROW, "mean_in_own_dtype", LAYER, "_layer_norm_forward_kernel",
          "sum(X_f32, axis=0)", "sum(X_row, axis=0).to(tl.float32)"),
    Fault(NARROW, "db_in_bf16", LAYER, "_layer_norm_backward_kernel",
          "db_row += ...", "db_row = (db_row + ...).to(tl.bfloat16).to(tl.float32)"),
    Fault(NARROW, "dw_in_f16", POLY, "_poly_norm_backward_kernel",
          "dW0_acc += ...", "dW0_acc = (dW0_acc + ...).to(tl.float16).to(tl.float32)"),
    Fault(NARROW, "denominator_in_f16", SOFTMAX, "_softmax_single_block_forward_kernel",
          "sum(e, axis=0)", "sum(e.to(tl.float16), axis=0).to(tl.float32)"),
    Fault(NARROW, "denominator_in_bf16", ENTROPY, "liger_cross_entropy_kernel",
          "d = d * ...", "d = (d * ...).to(tl.bfloat16).to(tl.float32)"),
    Fault(NARROW, "loss_in_f16", KL, "_kldiv_kernel_forward",
          "loss_sum += ...", "loss_sum = (loss_sum + ...).to(tl.float16).to(tl.float32)"),
    Fault(NARROW, "squares_in_bf16", L2, "l2norm_fwd_kernel_row",
          "sum(b_x * b_x)", "sum((b_x * b_x).to(tl.bfloat16)).to(tl.float32)"),
    Fault(NARROW, "state_in_own_dtype", HGRN, "fused_recurrent_hgrn_fwd_kernel",
          "b_h = exp...", "b_h = (exp...).to(p_o.dtype.element_ty).to(tl.float32)"),

    Fault(GRADIENT, "mean_over_padded_width", RMS, "_rms_norm_backward_kernel",
          "(1 / n_cols)", "(1 / BLOCK_SIZE)"),
    Fault(GRADIENT, "gemma_without_offset", GEMMA, "_rms_norm_backward_kernel",
          " + tl.cast(offset, tl.float32)", ".to(tl.float32)"),
    Fault(GRADIENT, "residual_scaled", ADD_RMS, "_fused_add_rms_norm_backward_kernel",
          "+= dS_out_row", "+= rstd_row * dS_out_row"),
    Fault(GRADIENT, "without_mean_term", LAYER, "_layer_norm_backward_kernel", "c1 + c2", "c1"),
    Fault(GRADIENT, "without_power", POLY, "_poly_norm_backward_kernel", "2.0 / n_cols", "1.0 / n_cols"),
    Fault(GRADIENT, "diagonal_only", SOFTMAX, "_softmax_single_block_backward_kernel",
          "= y * (dy - dot)", "= y * (dy - dy * y)"),
    Fault(GRADIENT, "sigmoid_for_silu", SWIGLU, "_swiglu_backward_kernel", "(silu_a * (1", "(sig_a * (1"),
    Fault(GRADIENT, "cubic_without_3", GEGLU, "_geglu_tanh_backward_kernel",
          "3 * 0.044715 * a_row", "0.044715 * a_row"),
    Fault(GRADIENT, "sign_in_dk", ROPE, "_triton_rope", "k_tile_2 * cos_row -", "k_tile_2 * cos_row +"),
    Fault(GRADIENT, "without_smoothing", ENTROPY, "liger_cross_entropy_kernel", "X_block += -...", "pass"),
    Fault(GRADIENT, "mean_over_chunk", LINEAR, "liger_cross_entropy_kernel",
          "dx_y / n_non_ignore", "dx_y / tl.num_programs(0)"),
    Fault(GRADIENT, "projection_unscaled", L2, "l2norm_bwd_kernel_row", "* b_y * b_rstd", "* b_y"),
)
# fmt: on
