#version 450
#include "common.glsl"
#include "reduce.glsl"

layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer Weight { float weight[]; };
layout(binding = 2) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { Place in_x, in_weight, in_out; uint rows, cols; float eps; };

void main() {
    FOR_EACH_ROW(row, rows) {
        uint first = row_of(in_x, row);
        float sum = 0.0;
        FOR_EACH_COL(col, cols) sum += x[first + col] * x[first + col];
        float scale = inversesqrt(workgroup_sum(sum) / float(cols) + eps);
        FOR_EACH_COL(col, cols) result[row_of(in_out, row) + col] = x[first + col] * scale * weight[in_weight.offset + col];
    }
}
