#version 450
// One workgroup for each tile of 2M tokens by 2N rows. Weights are decoded into shared memory 32 columns
// at a time: to float16 for cooperative matrices or, with PLAIN, to float32 for ordinary arithmetic.
#ifndef PLAIN
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#pragma use_vulkan_memory_model
#define ROUND_FLOAT16_TO_NEAREST
#define Operand float16_t
#else
#define Operand float
#endif
#include "common.glsl"
#include "weights.glsl"

layout(local_size_x_id = 1) in;  // one subgroup; with PLAIN, one invocation for each row of the tile
layout(constant_id = 2) const uint M = 16u;
layout(constant_id = 3) const uint N = 16u;
layout(constant_id = 4) const uint K = 16u;
layout(binding = 1) readonly buffer X { float x[]; };
layout(binding = 2) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { Place in_w, in_x, in_out; uint rows, cols, batch; };

const uint TOKENS = 2u * M, ROWS = 2u * N, DEPTH = 32u;
shared Operand x_tile[TOKENS * DEPTH];
shared Operand w_tile[ROWS * DEPTH];
shared float out_tile[TOKENS * ROWS];

#define FOR_EACH_IN_TILE(index, count) for (uint index = gl_LocalInvocationID.x; index < (count); index += gl_WorkGroupSize.x)

void load_tiles(uint first_token, uint first_row, uint first_col) {
    FOR_EACH_IN_TILE(item, 2u * ROWS) {
        uint row = first_row + item / 2u, run = first_col / RUN + item % 2u;
        Weights weights;
        UNROLL for (uint i = 0u; i < RUN; i++) weights.at[i] = 0.0;
        if (row < rows && RUN * run < cols) weights = load_weights(row_of(in_w, row), run, cols);
        UNROLL for (uint i = 0u; i < RUN; i++) w_tile[RUN * item + i] = Operand(weights.at[i]);
    }
    // Tokens past the batch keep what they held: they reach only outputs that are not stored.
    FOR_EACH_IN_TILE(i, min(TOKENS, batch - first_token) * DEPTH) {
        float value = 0.0;
        if (first_col + i % DEPTH < cols) value = x[row_of(in_x, first_token + i / DEPTH) + first_col + i % DEPTH];
        x_tile[i] = Operand(value);
    }
}

#ifdef PLAIN

void multiply_tile(uint first_token, uint first_row) {
    uint row = gl_LocalInvocationID.x, tokens = min(TOKENS, batch - first_token);
    for (uint token = 0u; token < tokens; token++) out_tile[token * ROWS + row] = 0.0;
    for (uint first_col = 0u; first_col < cols; first_col += DEPTH) {
        barrier();
        load_tiles(first_token, first_row, first_col);
        barrier();
        float weights[DEPTH];
        UNROLL for (uint k = 0u; k < DEPTH; k++) weights[k] = w_tile[row * DEPTH + k];
        for (uint token = 0u; token < tokens; token++) {
            float sum = 0.0;
            UNROLL for (uint k = 0u; k < DEPTH; k++) sum += weights[k] * x_tile[token * DEPTH + k];
            out_tile[token * ROWS + row] += sum;
        }
    }
}

#else

#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

void multiply_tile(uint first_token, uint first_row) {
    Sums sums[4];
    UNROLL for (uint part = 0u; part < 4u; part++) sums[part] = Sums(0.0);
    for (uint first_col = 0u; first_col < cols; first_col += DEPTH) {
        barrier();
        load_tiles(first_token, first_row, first_col);
        barrier();
        for (uint k = 0u; k < DEPTH; k += K) {
            UNROLL for (uint part = 0u; part < 4u; part++) {
                if (first_token + part / 2u * M >= batch || first_row + part % 2u * N >= rows) continue;
                coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> a;
                coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> b;
                coopMatLoad(a, x_tile, part / 2u * M * DEPTH + k, DEPTH, gl_CooperativeMatrixLayoutRowMajor);
                coopMatLoad(b, w_tile, part % 2u * N * DEPTH + k, DEPTH, gl_CooperativeMatrixLayoutColumnMajor);
                sums[part] = coopMatMulAdd(a, b, sums[part]);
            }
        }
    }
    UNROLL for (uint part = 0u; part < 4u; part++) {
        coopMatStore(sums[part], out_tile, part / 2u * M * ROWS + part % 2u * N, ROWS, gl_CooperativeMatrixLayoutRowMajor);
    }
}

#endif

void main() {
    uint across = (rows + ROWS - 1u) / ROWS, tiles = across * ((batch + TOKENS - 1u) / TOKENS);
    for (uint tile = gl_WorkGroupID.x; tile < tiles; tile += gl_NumWorkGroups.x) {
        uint first_token = tile / across * TOKENS, first_row = tile % across * ROWS;
        multiply_tile(first_token, first_row);
        barrier();
        FOR_EACH_IN_TILE(i, min(TOKENS, batch - first_token) * ROWS) {
            if (first_row + i % ROWS < rows) result[row_of(in_out, first_token + i / ROWS) + first_row + i % ROWS] = out_tile[i];
        }
        barrier();
    }
}
