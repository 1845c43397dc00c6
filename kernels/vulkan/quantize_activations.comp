#version 450
// One invocation for each block of 32 activations: eight words of codes, then the scale.
#include "common.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { uint result[]; };
layout(push_constant) uniform Arguments { Place in_x; uint blocks; };

void main() {
    FOR_EACH(block, blocks) {
        uint first = row_of(in_x, gl_WorkGroupID.y) + 32u * block, at = 9u * (gl_WorkGroupID.y * blocks + block);
        float peak = 0.0;
        for (uint i = 0u; i < 32u; i++) peak = max(peak, abs(x[first + i]));
        float steps = peak > 1e-36 ? 127.0 / peak : 0.0;
        for (uint word = 0u; word < 8u; word++) {
            uint codes = 0u;
            UNROLL for (uint i = 0u; i < 4u; i++) codes |= (uint(int(round(x[first + 4u * word + i] * steps))) & 255u) << (8u * i);
            result[at + word] = codes;
        }
        result[at + 8u] = floatBitsToUint(peak / 127.0);
    }
}
