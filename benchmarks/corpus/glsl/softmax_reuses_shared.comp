#version 450
#include "loops.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { uint rows, cols; };

shared float partial[64];

void main() {
    uint lane = gl_LocalInvocationID.x;
    EACH_ROW(row) {
        float peak = LOWEST, total = 0.0;
        EACH_IN_ROW(i, row) if (!is_masked(x[i])) peak = max(peak, x[i]);
        partial[lane] = peak;
        barrier();
        for (uint other = 0; other < 64; other++) peak = max(peak, partial[other]);
        // The fault: a barrier belongs here.
        EACH_IN_ROW(i, row) if (!is_masked(x[i])) total += exp(x[i] - peak);
        partial[lane] = total;
        barrier();
        total = 0.0;
        for (uint other = 0; other < 64; other++) total += partial[other];
        barrier();
        EACH_IN_ROW(i, row) result[i] = is_masked(x[i]) ? 0.0 : exp(x[i] - peak) / total;
    }
}
