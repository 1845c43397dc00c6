#version 450
#include "loops.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { uint count; };

void main() {
    EACH_ELEMENT(i, count) {
        float grown = exp(min(2.0 * gelu_argument(x[i]), 80.0));
        result[i] = 0.5 * x[i] * (2.0 - 2.0 / (grown + 1.0));
    }
}
