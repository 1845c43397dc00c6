#version 450
#include "common.glsl"
#include "reduce.glsl"

layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { Place in_x, in_out; uint rows, cols; };

float weight(uint at, float peak) { return is_minus_infinity(x[at]) ? 0.0 : exp(x[at] - peak); }

void main() {
    FOR_EACH_ROW(row, rows) {
        uint first = row_of(in_x, row);
        float peak = LOWEST, sum = 0.0;
        FOR_EACH_COL(col, cols) peak = is_minus_infinity(x[first + col]) ? peak : max(peak, x[first + col]);
        peak = workgroup_max(peak);
        FOR_EACH_COL(col, cols) sum += weight(first + col, peak);
        sum = max(workgroup_sum(sum), 1.0);
        FOR_EACH_COL(col, cols) result[row_of(in_out, row) + col] = weight(first + col, peak) / sum;
    }
}
