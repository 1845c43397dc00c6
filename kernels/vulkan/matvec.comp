#version 450
// Matrix times a few vectors, decoding the weights on the way. The workgroup's y is the token.
// A workgroup keeps the token's activations in shared memory, and each of its subgroups shares ROWS rows.
#extension GL_KHR_shader_subgroup_arithmetic : require
#ifdef INT8
#extension GL_EXT_integer_dot_product : require
#endif
#include "common.glsl"
#include "weights.glsl"

layout(local_size_x_id = 1) in;  // STAGERS or more
layout(constant_id = 2) const uint ROWS = 1u;
layout(constant_id = 3) const bool ALIGNED = false;
layout(binding = 0) readonly buffer PackedVectors { uvec4 vectors[]; };
layout(binding = 1) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer XVectors { vec4 x_vectors[]; };
layout(binding = 2) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { Place in_w, in_x, in_out; uint rows, cols; float one; };

#define THREAD gl_LocalInvocationID.x
#define SHARED shared

uint word_at(Address at, uint index) { return words[at / 4u + index]; }
uvec4 vector_at(Address at, uint index) { return vectors[at / 16u + index]; }

#ifdef INT8
#define KEPT_COLS 8192u  // 10 KiB in all: an H200 runs four workgroups on a multiprocessor only below about 12
uint float_to_bits(float value) { return floatBitsToUint(value); }
int dot4(uint a, uint b, int sum) { return sum + dotPacked4x8EXT(int(a), int(b)); }
#else
#define KEPT_COLS 4096u
// Two bytes of a word are converted. The other two are set into a power of two whose low bits they fill,
// which is then subtracted, so that two kinds of arithmetic unit share the work. A multiple of the pushed
// `one` stays in a register, where NVIDIA's compiler would spend an instruction on a second literal.
float byte_to_float(uint word, uint index, bool is_signed) {
    if (index >= 2u) return is_signed ? float(signed_byte(word, index)) : float((word >> (8u * index)) & 255u);
    float power = index == 0u ? 8388608.0 : 32768.0;
    uint bits = ((is_signed ? word ^ 0x80808080u : word) & (255u << (8u * index))) | floatBitsToUint(one * power);
    precise float value = uintBitsToFloat(bits) - (is_signed ? power + 128.0 : power);
    return value;
}
#endif

#include "../shared/spans.h"
#include "../shared/staging.h"

// A stager's run of the columns from `col` on, with zeros past the end of the row.
Activations load_activations(uint col) {
    col = THREAD < STAGERS ? col + RUN * THREAD : cols;
    uint first = row_of(in_x, gl_WorkGroupID.y) + col;
    Activations run;
    UNROLL for (uint i = 0u; i < 4u; i++) {
        run.at[i] = vec4(0.0);
        if (ALIGNED && col < cols) run.at[i] = x_vectors[first / 4u + i];
        UNROLL for (uint j = 0u; j < 4u; j++) {
            if (!ALIGNED && col + 4u * i + j < cols) run.at[i][j] = x[first + 4u * i + j];
        }
    }
    return run;
}

void main() {
    // Some drivers run fewer lanes than gl_SubgroupSize says.
    uint lanes = gl_WorkGroupSize.x / gl_NumSubgroups, spans = (cols + SPAN - 1u) / SPAN;
    uint group_rows = gl_NumSubgroups * ROWS, start = gl_WorkGroupID.x * group_rows;

    for (uint first_row = start; first_row < rows; first_row += gl_NumWorkGroups.x * group_rows) {
        uint row = first_row + gl_SubgroupID * ROWS;
        float sums[ROWS];
        UNROLL for (uint r = 0u; r < ROWS; r++) sums[r] = 0.0;
        [[dont_unroll]] for (uint col = 0u; col < cols; col += lanes * SPAN) {
            uint index = col / SPAN + gl_SubgroupInvocationID;
            Span loaded[ROWS];
            UNROLL for (uint r = 0u; r < ROWS; r++) {
                loaded[r] = load_span(row_of(in_w, min(row + r, rows - 1u)), min(index, spans - 1u));
            }
            // Activations that fit stay for the later rows.
            if (col % STAGED_COLS == 0u && (first_row == start || cols > KEPT_COLS)) stage(load_activations(col), col);
            if (row < rows && index < spans) {
                UNROLL for (uint group = 0u; group < GROUPS_IN_SPAN; group++) {
                    UNROLL for (uint r = 0u; r < ROWS; r++) sums[r] += group_times_x(loaded[r], group, cols);
                }
            }
        }
        UNROLL for (uint r = 0u; r < ROWS; r++) {
            float sum = subgroupAdd(sums[r]);
            if (gl_SubgroupInvocationID == 0u && row + r < rows) result[row_of(in_out, gl_WorkGroupID.y) + row + r] = sum;
        }
    }
}
