#version 450
// One invocation for each run.
#include "common.glsl"
#include "weights.glsl"

layout(local_size_x = 64) in;
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { Place in_w, in_out; uint rows, cols; };

void main() {
    uint runs = (cols + RUN - 1u) / RUN;
    FOR_EACH(item, rows * runs) {
        uint row = item / runs, run = item % runs;
        Weights weights = load_weights(row_of(in_w, row), run, cols);
        UNROLL for (uint i = 0u; i < RUN; i++) {
            if (TYPE > BF16 || RUN * run + i < cols) result[row_of(in_out, row) + RUN * run + i] = weights.at[i];
        }
    }
}
