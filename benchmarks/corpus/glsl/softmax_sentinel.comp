#version 450
#include "loops.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { uint rows, cols; };

const float SENTINEL = -5e4;
shared float peaks[64], totals[64];

float logit(uint i) { return is_masked(x[i]) ? SENTINEL : max(x[i], SENTINEL); }

void main() {
    uint lane = gl_LocalInvocationID.x;
    EACH_ROW(row) {
        float peak = SENTINEL, total = 0.0;
        EACH_IN_ROW(i, row) peak = max(peak, logit(i));
        peaks[lane] = peak;
        barrier();
        for (uint other = 0; other < min(cols, 64); other++) peak = max(peak, peaks[other]);
        EACH_IN_ROW(i, row) total += exp(logit(i) - peak);
        totals[lane] = total;
        barrier();
        total = 0.0;
        for (uint other = 0; other < min(cols, 64); other++) total += totals[other];
        EACH_IN_ROW(i, row) result[i] = peak == SENTINEL ? 0.0 : exp(logit(i) - peak) / total;
    }
}
