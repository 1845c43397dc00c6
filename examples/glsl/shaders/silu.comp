#version 450
// Works in place, and takes its size from a uniform block.
layout(local_size_x = 256) in;
layout(binding = 0) buffer X { float x[]; };
#ifdef GATE
layout(push_constant) uniform Arguments { uint count; };
#else
layout(binding = 1) uniform Arguments { uint count; };
#endif

void main() {
    for (uint i = gl_GlobalInvocationID.x; i < count; i += gl_NumWorkGroups.x * 256)
        x[i] /= 1.0 + exp(min(-x[i], 80.0));
}
