#version 450
#include "loops.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer W { float w[]; };
layout(binding = 1) readonly buffer X { float x[]; };
layout(binding = 2) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { uint rows, cols, batch; };

void main() {
    EACH_ELEMENT(i, rows * batch) {
        uint a = i % rows * cols, b = i / rows * cols;
        float total = 0.0;
        for (uint four = 0; four < cols / 4; four++, a += 4, b += 4)
            total += w[a] * x[b] + w[a + 1] * x[b + 1] + w[a + 2] * x[b + 2] + w[a + 3] * x[b + 3];
        result[i] = total;
    }
}
