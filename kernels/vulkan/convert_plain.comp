#version 450
// Rounds in integers. Each invocation owns one word of the output, which holds two values.
#include "common.glsl"
#include "../shared/scalars.h"

layout(local_size_x = 64) in;
layout(constant_id = 0) const bool TO_BF16 = false;
layout(binding = 0) readonly buffer X { uint x[]; };
layout(binding = 1) buffer Out { uint result[]; };
layout(push_constant) uniform Arguments { uint x_offset, out_offset, count; };

void main() {
    FOR_EACH(word, (out_offset + count + 1u) / 2u) {
        UNROLL for (uint part = 0u; part < 2u; part++) {
            uint i = 2u * word + part - out_offset;  // wraps before the array's start
            if (i < count) {
                uint bits = TO_BF16 ? bfloat16_bits(x[x_offset + i]) : float16_bits(x[x_offset + i]);
                result[word] = bitfieldInsert(result[word], bits, int(16u * part), 16);
            }
        }
    }
}
