#version 450
// One invocation for each Q8_0 block: a float16 scale, then 32 codes. Blocks share words with their
// neighbours, so each half word is written atomically, which needs no 16-bit storage.
#include "common.glsl"
#include "../shared/scalars.h"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) buffer Out { uint result[]; };
layout(push_constant) uniform Arguments { Place in_x, in_out; uint rows, cols; };

void store16(uint at, uint bits) {
    uint shift = 8u * (at & 2u);
    atomicAnd(result[at >> 2], ~(0xFFFFu << shift));
    atomicOr(result[at >> 2], bits << shift);
}

uint code(float scaled) { return uint(int(round(scaled))) & 255u; }

void main() {
    uint blocks = cols / 32u;
    FOR_EACH(block, rows * blocks) {
        uint first = row_of(in_x, block / blocks) + block % blocks * 32u, at = row_of(in_out, block / blocks) + block % blocks * 34u;
        float peak = 0.0;
        for (uint i = 0u; i < 32u; i++) peak = max(peak, abs(x[first + i]));
        float steps = peak > 1e-36 ? 127.0 / peak : 0.0;
        store16(at, float16_bits(floatBitsToUint(peak / 127.0)));
        for (uint i = 0u; i < 32u; i += 2u) store16(at + 2u + i, code(x[first + i] * steps) | code(x[first + i + 1u] * steps) << 8);
    }
}
