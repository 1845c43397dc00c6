#version 450
// Converts float32 to float16. Compiled with -DTOWARD_ZERO, it asks the driver to truncate.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_EXT_spirv_intrinsics : require

#ifdef TOWARD_ZERO
spirv_execution_mode(capabilities = [4468], 4463, 16);  // RoundingModeRTZ
#else
spirv_execution_mode(capabilities = [4467], 4462, 16);  // RoundingModeRTE; left open, a driver may truncate
#endif

layout(local_size_x = 256) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { float16_t result[]; };
layout(push_constant) uniform Arguments { uint count; };

void main() {
    for (uint i = gl_GlobalInvocationID.x; i < count; i += gl_NumWorkGroups.x * 256) result[i] = float16_t(x[i]);
}
