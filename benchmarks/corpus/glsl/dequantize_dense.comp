#version 450
#include "loops.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer W { float w[]; };
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { uint out_stride, cols, count; };

void main() {
    EACH_ELEMENT(i, count) result[i / cols * out_stride + i % cols] = w[i];
}
