#version 450
#include "loops.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { uint count; };

void main() {
    EACH_ELEMENT(i, count) {
        float grown = exp(2.0 * gelu_argument(x[i]));
        result[i] = 0.5 * x[i] * (1.0 + (grown - 1.0) / (grown + 1.0));
    }
}
