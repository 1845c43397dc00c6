#version 450

layout(local_size_x = 128) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer W { float weight[]; };
layout(binding = 2) writeonly buffer Y { float y[]; };
layout(push_constant) uniform Sizes { uint rows; uint cols; float eps; };

shared float sums[128];

void main() {
    uint thread = gl_LocalInvocationID.x;
    uint workers = cols > 1024 ? 128 : 16;
    for (uint row = gl_WorkGroupID.x; row < rows; row += gl_NumWorkGroups.x) {
        uint base = row * cols;
        float sum = 0.0;
        if (thread < workers) {
            for (uint i = thread; i < cols; i += workers) sum += x[base + i] * x[base + i];
        }
        sums[thread] = sum;
        barrier();
        if (workers == 128) {
            if (thread < 64) sums[thread] += sums[thread + 64];
            barrier();
            // The fault: the first 32 threads are trusted to run in lockstep.
            if (thread < 32) sums[thread] += sums[thread + 32];
            memoryBarrierShared();
            if (thread < 16) sums[thread] += sums[thread + 16];
        }
        barrier();
        sum = 0.0;
        for (uint i = 0; i < 16; i++) sum += sums[i];

        float scale = inversesqrt(sum / float(cols) + eps);
        for (uint i = thread; i < cols; i += 128) y[base + i] = x[base + i] * scale * weight[i];
        barrier();
    }
}
