#version 450
// One workgroup for each row. The host chooses its size, a power of two.
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
layout(local_size_x_id = 0) in;
#include "reduce.glsl"

struct Block { float16_t scale; uint8_t nibbles[16]; };
layout(binding = 0) readonly buffer W { Block w[]; };
layout(binding = 1) readonly buffer X { float x[]; };
layout(binding = 2) writeonly buffer Y { float y[]; };
layout(push_constant) uniform Arguments { uint ncols; };

void main() {
    uint blocks = ncols / 32, first = gl_WorkGroupID.x * blocks;
    float sum = 0.0;
    for (uint b = gl_LocalInvocationID.x; b < blocks; b += gl_WorkGroupSize.x) {
        float scale = float(w[first + b].scale);
        for (uint j = 0; j < 16; j++) {
            uint pair = uint(w[first + b].nibbles[j]);
            sum += scale * (float(pair & 15u) - 8.0) * x[b * 32 + j];
            sum += scale * (float(pair >> 4) - 8.0) * x[b * 32 + j + 16];
        }
    }
    sum = workgroup_sum(sum);
    if (gl_LocalInvocationID.x == 0) y[gl_WorkGroupID.x] = sum;
}
