#version 450
#include "common.glsl"
#include "../shared/scalars.h"

layout(local_size_x = 64) in;
layout(constant_id = 0) const bool GELU = false;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { Place in_x, in_out; uint rows, cols; };

void main() {
    FOR_EACH(i, rows * cols) {
        float value = x[row_of(in_x, i / cols) + i % cols];
        result[row_of(in_out, i / cols) + i % cols] = GELU ? gelu_of(value) : silu_of(value);
    }
}
