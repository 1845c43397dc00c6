#version 450
// Matrix times a few vectors, decoding the weights on the way. The workgroup's y is the token.
// A subgroup shares each row; with PLAIN, an invocation has it alone and needs no feature.
// With INT8, x holds the blocks of quantize_activations.comp.
#ifndef PLAIN
#extension GL_KHR_shader_subgroup_arithmetic : require
#ifdef INT8
#extension GL_EXT_integer_dot_product : require
#endif
#endif
#include "common.glsl"
#include "weights.glsl"

layout(local_size_x = 64) in;
layout(binding = 1) readonly buffer X { uint x[]; };
layout(binding = 2) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { Place in_w, in_x, in_out; uint rows, cols; };

#if defined(INT8) && defined(PLAIN)
int dot4(uint a, uint b) { return plain_dot4(a, b); }
#elif defined(INT8)
int dot4(uint a, uint b) { return dotPacked4x8EXT(int(a), int(b)); }
#endif

float run_times_x(Address row, uint index) {
    uint token = row_of(in_x, gl_WorkGroupID.y);
#ifdef INT8
    Run run = load_run(row, index);
    uint block = token + 9u * (index / 2u);
    int products = 0, activations = 0;
    UNROLL for (uint i = 0u; i < 4u; i++) {
        uint codes = x[block + 4u * (index % 2u) + i];
        products += dot4(run.codes[i], codes);
        activations += dot4(0x01010101u, codes);
    }
    return uintBitsToFloat(x[block + 8u]) * (run.scale * float(products) + run.bias * float(activations));
#else
    Weights weights = load_weights(row, index, cols);
    float sum = 0.0;
    UNROLL for (uint i = 0u; i < RUN; i++) {
        if (TYPE > BF16 || RUN * index + i < cols) sum += weights.at[i] * uintBitsToFloat(x[token + RUN * index + i]);
    }
    return sum;
#endif
}

void main() {
#ifdef PLAIN
    uint lanes = 1u, lane = 0u, teams = gl_WorkGroupSize.x, team = gl_LocalInvocationID.x;
#else
    // Counted, since some drivers run fewer lanes than gl_SubgroupSize says.
    uint lanes = subgroupAdd(1u), lane = subgroupExclusiveAdd(1u), teams = gl_NumSubgroups, team = gl_SubgroupID;
#endif
    for (uint row = gl_WorkGroupID.x * teams + team; row < rows; row += gl_NumWorkGroups.x * teams) {
        float sum = 0.0;
        for (uint run = lane; RUN * run < cols; run += lanes) sum += run_times_x(row_of(in_w, row), run);
#ifndef PLAIN
        sum = subgroupAdd(sum);
#endif
        if (lane == 0u) result[row_of(in_out, gl_WorkGroupID.y) + row] = sum;
    }
}
