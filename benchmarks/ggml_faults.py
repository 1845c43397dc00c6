"""Faults to plant in the CPU backend of ggml 1.0, in code that runs with AVX2. See ggml_planted.py.

A model wrote them from ggml's source, without reading the cases of gate or of test-backend-ops.
The kinds are in proportion to a year of ggml's op-level fixes (model-labelled from commit subjects).
"""

from dataclasses import dataclass

MATMUL, ATTENTION, FUSION, NORM = "matmul", "flash attention", "fusion", "norm"
RECURRENT, COPY, BINARY, OTHER = "recurrent op", "copy", "binary op", "other"
KINDS = (MATMUL, ATTENTION, FUSION, NORM, RECURRENT, COPY, BINARY, OTHER)


@dataclass(frozen=True)
class Fault:
    """One edit of one file, which takes effect only while the fault's number is switched on."""

    kind: str
    name: str
    ops: str  # for test-backend-ops' -o: names or regexes, which take in the op's fused graphs too
    selection: str  # for gate's -k
    file: str  # within ggml/src/ggml-cpu
    after: str  # the anchor is its first match after this text
    anchor: str
    replacement: str  # `FAULT` is the switch, and `...` is the anchor

    @property
    def number(self) -> int:
        return FAULTS.index(self) + 1

    def planted_in(self, source: str) -> str:
        scope = source.find(self.after)
        start = source.find(self.anchor, scope)
        if scope < 0 or start < 0:
            raise ValueError(f"{self.name}: {self.file} has no {self.anchor!r} after {self.after!r}")
        replacement = self.replacement.replace("FAULT", f"FAULT({self.number})").replace("...", self.anchor)
        return source[:start] + replacement + source[start + len(self.anchor) :]


MUL_MAT, MUL_MAT_ID, FLASH = "MUL_MAT,MUL_MAT_[^I].*", "MUL_MAT_ID.*", "FLASH_ATTN_EXT"
COPIES, ARITHMETIC = "CPY,CONT,DUP", "ADD,SUB,MUL,DIV,ADD_ADD"
DENSE = "mul_mat and not mul_mat_id"
BINARIES = "/add or /sub or /div or /mul/ or /mul[ or /mul_4d"
ONE_QUERY, QUERY_TILE = "flash_attn_ext_f16_one_chunk(", "flash_attn_ext_tiled("

# fmt: off
FAULTS = (
    # Float weights whose width is no multiple of the vector's, with several tokens.
    Fault(MATMUL, "sgemm drops the tail of k", MUL_MAT, f"{DENSE} and (F32 or F16)",
          "llamafile/sgemm.cpp", "class tinyBLAS {", "rem != 0", "... && !FAULT"),
    # Quantized or BF16 weights that are a view, or permuted as a K cache is, with several tokens.
    Fault(MATMUL, "sgemm takes quantized rows as packed", MUL_MAT, f"{DENSE} and (Q8_0 or Q4_0 or BF16)",
          "ggml-cpu.c", "UseGgmlGemm1:;", "nb01/ggml_type_size(src0->type)",
          "(FAULT ? (size_t) (ne00/ggml_blck_size(src0->type)) : ...)"),
    # Several matrices in dimension 3, each of them shared, on the vec_dot path.
    Fault(MATMUL, "mul_mat tiles its broadcast of dimension 3", MUL_MAT,
          f"{DENSE} and (F32 or F16 or Q4_0 or Q4_K)",
          "ggml-cpu.c", "mul_mat_one_chunk(", "i13 / r3", "FAULT ? i13 % ne03 : ..."),
    Fault(MATMUL, "IQ4_NL vec_dot drops an odd last block", "MUL_MAT.*", "mul_mat and IQ4_NL",
          "arch/x86/quants.c", "void ggml_vec_dot_iq4_nl_q8_0(", "ib < nb;", "!FAULT && ..."),
    # More than four tokens, and no multiple of four.
    Fault(MATMUL, "repacked mul_mat rereads its first tokens for the tail", MUL_MAT,
          f"{DENSE} and (Q4_0 or Q4_K)",
          "repack.cpp", "void forward_mul_mat_one_chunk(", "src1_col_stride * iter",
          "FAULT ? src1_col_stride * (iter % 4) : ..."),
    # The ids are a view, as the first columns of an argsort are.
    Fault(MATMUL, "mul_mat_id takes its ids as packed", MUL_MAT_ID, "mul_mat_id and (F16 or Q8_0 or Q4_0)",
          "ggml-cpu.c", "void ggml_compute_forward_mul_mat_id(", "iid1*ids->nb[1]",
          "(FAULT ? iid1*n_ids*ids->nb[0] : ...)"),
    # K-quants and IQ types, once an expert gets more than one window of 256 tokens.
    Fault(MATMUL, "tiled mul_mat_id gathers every window from the first", MUL_MAT_ID,
          "mul_mat_id and (Q4_K or Q6_K)",
          "tiled/tiled.cpp", "mul_mat_id_tiled_one_expert(", "2 * (k + i) + 1", "FAULT ? 2 * i + 1 : ..."),

    # One query, at least 512 keys and several threads.
    Fault(ATTENTION, "split attention counts the sink in every chunk", FLASH, "flash_attn_4d",
          "ops.cpp", ONE_QUERY, "ic_start == 0", "(FAULT || ...)"),
    Fault(ATTENTION, "attention uses the first sequence's mask for all", FLASH, "flash_attn_4d",
          "ops.cpp", ONE_QUERY, "iq3%mask->ne[3]", "FAULT ? 0 : ..."),
    # Loses accuracy over many keys, and overflows on large values.
    Fault(ATTENTION, "attention sums F16 values in float16", FLASH, "flash_attn_4d",
          "ops.cpp", ONE_QUERY, "v_data, vs);",
          "... for (int64_t d = 0; FAULT && d < DV; d++) VKQ32[d] = f16_to_f32(f32_to_f16(VKQ32[d]));"),
    # These two need at least 64 queries. The first also needs no mask, and a partial tile of keys.
    Fault(ATTENTION, "tiled attention leaves padded keys to the mask", FLASH, "flash_attn_4d",
          "ops.cpp", QUERY_TILE, "kv_tile < KV_TILE_SZ", "... && (mask || !FAULT)"),
    Fault(ATTENTION, "tiled attention does not soft-cap", FLASH, "flash_attn_4d",
          "ops.cpp", QUERY_TILE, "ggml_vec_tanh_f32(", "if (!FAULT) ..."),

    Fault(FUSION, "fused rms_norm uses the first head's weights for all", ".*RMS_NORM.*", "fused or rms_norm",
          "ops.cpp", "void ggml_compute_forward_rms_norm_f32(", "i02 % ne12", "FAULT ? 0 : ..."),
    # The norm's own result is never written, although another node or the caller reads it.
    Fault(FUSION, "rms_norm is fused although it has another reader", ".*RMS_NORM.*", "fused or rms_norm",
          "ggml-cpu.c", "int ggml_cpu_try_fuse_ops(", "ggml_can_fuse(",
          "(FAULT && node_n + 1 < cgraph->n_nodes && cgraph->nodes[node_n + 1]->op == GGML_OP_MUL"
          " && cgraph->nodes[node_n + 1]->src[0] == node) || ..."),

    # Cancels where a row's mean is large beside its spread.
    Fault(NORM, "norm takes the variance in one pass", "NORM,NORM_.*", "norm and not rms_norm",
          "ops.cpp", "void ggml_compute_forward_norm_f32(",
          "variance = ggml_vec_cvar_f32(ne00, yf, xf, mean);",
          "float squares = 0; if (FAULT) ggml_vec_dot_f32(ne00, &squares, 0, xf, 0, xf, 0, 1);"
          " ... if (FAULT) variance = fmaxf(squares/ne00 - mean*mean, 0);"),
    # A view of some heads, as of Q within a joint QKV.
    Fault(NORM, "rms_norm takes dimension 2 as packed", ".*RMS_NORM.*", "rms_norm",
          "ops.cpp", "void ggml_compute_forward_rms_norm_f32(", "i02*nb02", "(FAULT ? i02*ne01*nb01 : ...)"),

    # Mamba-2 with several groups, and more heads than groups.
    Fault(RECURRENT, "ssm_scan tiles its groups over the heads", "SSM_SCAN.*", "ssm_scan",
          "ops.cpp", "void ggml_compute_forward_ssm_scan_f32(", "h / (nh / ng)", "FAULT ? h % ng : ..."),
    Fault(RECURRENT, "gated_delta_net takes the tokens of V as packed", "GATED_DELTA_NET.*", "gated_delta",
          "ops.cpp", "gated_delta_net_one_chunk(", "t * nbv2", "(FAULT ? t * H * nbv1 : ...)"),

    # One type and shape, into a destination that is transposed, as a V cache is.
    Fault(COPY, "cpy copies whole rows into a strided destination", COPIES, "cpy or /cont or /dup",
          "ops.cpp", "void ggml_compute_forward_dup_bytes(", "nb0 == type_size", "(FAULT || ...)"),
    # Several matrices and several threads.
    Fault(COPY, "quantizing cpy does not skip later threads' rows", COPIES, "cpy or /cont or /dup",
          "ops.cpp", "void ggml_compute_forward_dup_to_q(", "rs * (ne01 - ir1)", "FAULT ? 0 : ..."),

    # Right under NumPy's rule, where a size is 1 or equal, but ggml also repeats.
    Fault(BINARY, "binary ops clamp dimension 3 and do not repeat it", ARITHMETIC, BINARIES,
          "binary-ops.cpp", "void apply_binary_op(", "i03 % ne13", "FAULT ? MIN(i03, ne13 - 1) : ..."),
    # A second operand that is both permuted and repeated along the row.
    Fault(BINARY, "binary ops do not repeat a strided row", ARITHMETIC, BINARIES,
          "binary-ops.cpp", "void vec_binary_op_non_contiguous(", "i % ne10", "FAULT ? i : ..."),

    Fault(OTHER, "rope omits YaRN's magnitude", ".*ROPE.*", "rope",
          "ops.cpp", "void rope_yarn(", "mscale *=", "if (!FAULT) ..."),
    Fault(OTHER, "rope in place reads what it has just written", ".*ROPE.*", "rope",
          "ops.cpp", "void rotate_pairs(", "x0*sin_theta",
          "(FAULT ? type_conversion_table<T>::to_f32(src[0]) : x0)*sin_theta"),
    # A head count that is no power of two.
    Fault(OTHER, "soft_max has the wrong ALiBi slope for extra heads", "SOFT_MAX", "soft_max or softmax",
          "ops.cpp", "void ggml_compute_forward_soft_max_f32(", "n_head_log2) + 1", "... - FAULT"),
    # Writes up to 7 values past each row. With one thread, only those past the last row remain.
    Fault(OTHER, "swiglu rounds its rows up to whole vectors", "SWIGLU", "glu",
          "ops.cpp", "void ggml_compute_forward_swiglu_f32(", "swiglu_f32(nc",
          "swiglu_f32(FAULT ? GGML_PAD(nc, 8) : nc"),
    Fault(OTHER, "quantized get_rows ignores dimension 3", "GET_ROWS", "get_rows",
          "ops.cpp", "void ggml_compute_forward_get_rows_q(", "i12*nb03", "(FAULT ? 0 : ...)"),
    # Along dimension 1, where the first operand ends inside a tile of rows.
    Fault(OTHER, "concat lets a tile cross the seam", "CONCAT", "concat",
          "ops.cpp", "void ggml_compute_forward_concat(", "dim == 1", "!FAULT && ..."),
)
# fmt: on
