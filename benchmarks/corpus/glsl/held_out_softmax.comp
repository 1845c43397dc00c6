#version 450
#extension GL_KHR_shader_subgroup_arithmetic : require

layout(local_size_x = 128) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Y { float y[]; };
layout(push_constant) uniform Sizes { uint rows; uint cols; };

shared float peaks[128];
shared float sums[128];

void main() {
    float lowest = uintBitsToFloat(0xff800000u);
    uint thread = gl_LocalInvocationID.x;
    for (uint row = gl_WorkGroupID.x; row < rows; row += gl_NumWorkGroups.x) {
        uint base = row * cols;
        float peak = lowest;
        for (uint i = thread; i < cols; i += 128) peak = max(peak, x[base + i]);
        peak = subgroupMax(peak);
        if (subgroupElect()) peaks[gl_SubgroupID] = peak;
        barrier();
        // The fault: there may be more subgroups than lanes.
        peak = subgroupMax(gl_SubgroupInvocationID < gl_NumSubgroups ? peaks[gl_SubgroupInvocationID] : lowest);
        if (peak == lowest) peak = 0.0;

        float sum = 0.0;
        for (uint i = thread; i < cols; i += 128) sum += exp(x[base + i] - peak);
        sum = subgroupAdd(sum);
        if (subgroupElect()) sums[gl_SubgroupID] = sum;
        barrier();
        sum = 0.0;
        for (uint i = 0; i < gl_NumSubgroups; i++) sum += sums[i];
        if (sum == 0.0) sum = 1.0;

        for (uint i = thread; i < cols; i += 128) y[base + i] = exp(x[base + i] - peak) / sum;
        barrier();
    }
}
