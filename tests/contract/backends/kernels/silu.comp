#version 450
// SiLU, with a fault at each of the widths in entries.py. lavapipe cuts endless loops short, so the
// launch makes the timeout, with billions of invocations.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require

layout(local_size_x = 64) in;
layout(binding = 0) buffer X { float x[]; };
layout(binding = 1) buffer Out { float result[]; };
layout(buffer_reference) buffer Pointer { float value; };
layout(push_constant) uniform Arguments { uint count; uint cols; uvec2 bad_address; };

void main() {
    const uint i = gl_GlobalInvocationID.x;
    if (i >= count) return;
    result[i] = x[i] / (1 + exp(min(-x[i], 80)));
    if (i != 0) return;
    if (cols == WRONG_VALUE) result[0] += 1;
    if (cols == STRAY_WRITE) result[count] = 0;
    if (cols == CHANGED_INPUT) x[0] += 1;
    if (cols == CRASH) Pointer(bad_address).value = 1;
}
