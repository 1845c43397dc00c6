#version 450
// Matrix times a few vectors, with no optional feature. An invocation has a row to itself, and the
// workgroup's y is the token. With INT8, x holds the blocks of quantize_activations.comp.
#include "common.glsl"
#include "weights.glsl"

layout(local_size_x = 64) in;
layout(binding = 1) readonly buffer X { uint x[]; };
layout(binding = 2) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { Place in_w, in_x, in_out; uint rows, cols; };

float run_times_x(Address row, uint index) {
    uint token = row_of(in_x, gl_WorkGroupID.y);
#ifdef INT8
    Run run = load_run(row, index);
    uint block = token + 9u * (index / 2u);
    int products = 0, activations = 0;
    UNROLL for (uint i = 0u; i < 4u; i++) {
        uint codes = x[block + 4u * (index % 2u) + i];
        products += plain_dot4(run.codes[i], codes);
        activations += plain_dot4(0x01010101u, codes);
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
    FOR_EACH(row, rows) {
        float sum = 0.0;
        for (uint run = 0u; RUN * run < cols; run++) sum += run_times_x(row_of(in_w, row), run);
        result[row_of(in_out, gl_WorkGroupID.y) + row] = sum;
    }
}
