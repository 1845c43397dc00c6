#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_EXT_spirv_intrinsics : require
#include "loops.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { float16_t result[]; };
layout(push_constant) uniform Arguments { uint count; };

spirv_execution_mode(capabilities = [4468], 4463, 16);  // RoundingModeRTZ

void main() {
    EACH_ELEMENT(i, count) result[i] = float16_t(x[i]);
}
