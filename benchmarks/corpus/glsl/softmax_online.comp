#version 450
#include "loops.glsl"

layout(local_size_x = 32) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { uint rows, cols; };

shared vec2 partial[32];  // a maximum, and the sum relative to it

float decay(float from, float to) { return exp2(max(from - to, -200.0) * 1.4426950409); }

vec2 merged(vec2 a, vec2 b) {
    float peak = max(a.x, b.x);
    return vec2(peak, a.y * decay(a.x, peak) + b.y * decay(b.x, peak));
}

void main() {
    EACH_ROW(row) {
        vec2 state = vec2(-1e38, 0.0);
        EACH_IN_ROW(i, row) if (!is_masked(x[i])) state = merged(state, vec2(x[i], 1.0));
        partial[gl_LocalInvocationID.x] = state;
        barrier();
        state = partial[0];
        for (uint other = 1; other < min(cols, 32); other++) state = merged(state, partial[other]);
        barrier();
        EACH_IN_ROW(i, row) result[i] = is_masked(x[i]) ? 0.0 : decay(x[i], state.x) / state.y;
    }
}
