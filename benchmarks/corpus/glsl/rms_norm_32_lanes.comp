#version 450
#extension GL_KHR_shader_subgroup_arithmetic : require
#include "loops.glsl"

layout(local_size_x = 32) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer Weight { float weight[]; };
layout(binding = 2) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { uint rows, cols; float eps; };

void main() {
    EACH_ROW(row) {
        float total = 0.0;
        EACH_IN_ROW(i, row) total += x[i] * x[i];
        float scale = inversesqrt(subgroupAdd(total) / cols + eps);
        EACH_IN_ROW(i, row) result[i] = x[i] * scale * weight[i - row * cols];
    }
}
