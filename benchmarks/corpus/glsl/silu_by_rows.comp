#version 450
#include "loops.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { uint cols; };

void main() {
    uint col = gl_GlobalInvocationID.x, i = gl_WorkGroupID.y * cols + col;
    if (col < cols) result[i] = silu(x[i]);
}
