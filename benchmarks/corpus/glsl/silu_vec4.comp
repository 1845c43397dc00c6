#version 450
#include "loops.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { vec4 x[]; };
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { uint x_offset, out_offset, count; };

void main() {
    EACH_ELEMENT(i, count) result[out_offset + i] = silu(x[x_offset / 4 + i / 4][i % 4]);
}
