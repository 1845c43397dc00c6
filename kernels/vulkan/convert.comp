#version 450
// The device's own conversion to float16.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define ROUND_FLOAT16_TO_NEAREST
#include "common.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { float16_t result[]; };
layout(push_constant) uniform Arguments { uint x_offset, out_offset, count; };

void main() {
    FOR_EACH(i, count) result[out_offset + i] = float16_t(x[x_offset + i]);
}
