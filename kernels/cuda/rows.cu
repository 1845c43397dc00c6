// One block for each row.
#include "reduce.cuh"

#define FOR_EACH_COL(col) for (uint col = threadIdx.x; col < cols; col += blockDim.x)

extern "C" __global__ void softmax(const float* x, uint x_stride, float* out, uint out_stride, uint rows, uint cols) {
    for (size_t row = blockIdx.x; row < rows; row += gridDim.x) {
        const float* logits = x + row * x_stride;
        float peak = MINUS_INFINITY, sum = 0.0f;
        FOR_EACH_COL(col) peak = fmaxf(peak, logits[col]);
        peak = block_max(peak);
        if (peak == MINUS_INFINITY) peak = 0.0f;  // all masked: every weight is exp(-inf)
        FOR_EACH_COL(col) sum += expf(logits[col] - peak);
        sum = fmaxf(block_sum(sum), 1.0f);
        FOR_EACH_COL(col) out[row * out_stride + col] = expf(logits[col] - peak) / sum;
    }
}

extern "C" __global__ void rms_norm(
    const float* x, uint x_stride, const float* weight, float* out, uint out_stride, uint rows, uint cols, float eps
) {
    for (size_t row = blockIdx.x; row < rows; row += gridDim.x) {
        const float* values = x + row * x_stride;
        float sum = 0.0f;
        FOR_EACH_COL(col) sum += values[col] * values[col];
        float scale = rsqrtf(block_sum(sum) / cols + eps);
        FOR_EACH_COL(col) out[row * out_stride + col] = values[col] * scale * weight[col];
    }
}
