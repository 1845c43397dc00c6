// One block for each row. Each kernel has one deliberate fault, which faulty_cuda.py describes.
#include <cuda_fp16.h>

#include "warp.cuh"

extern "C" __global__ void softmax_cached(const float* x, float* out, int cols) {
    extern __shared__ float cache[];
    size_t row = size_t(blockIdx.x) * cols;
    float peak = -3.4028234e38f, total = 0.0f;
    for (int i = threadIdx.x; i < cols; i += 32) peak = fmaxf(peak, cache[i] = x[row + i]);
    peak = warp_max(peak);
    for (int i = threadIdx.x; i < cols; i += 32) total += cache[i] = expf(cache[i] - peak);
    total = fmaxf(warp_sum(total), 1.0f);
    for (int i = threadIdx.x; i < cols; i += 32) out[row + i] = cache[i] / total;
}

extern "C" __global__ void rms_norm_no_barrier(const float* x, const float* weight, float* out, int cols, float eps) {
    __shared__ float partial[8];
    size_t row = size_t(blockIdx.x) * cols;
    int lane = threadIdx.x % 32;
    float total = 0.0f;
    for (int i = threadIdx.x; i < cols; i += 256) total += x[row + i] * x[row + i];
    total = warp_sum(total);
    if (lane == 0) partial[threadIdx.x / 32] = total;
    __syncwarp();
    float scale = rsqrtf(warp_sum(lane < 8 ? partial[lane] : 0.0f) / cols + eps);
    for (int i = threadIdx.x; i < cols; i += 256) out[row + i] = x[row + i] * scale * weight[i];
}

extern "C" __global__ void rms_norm_half_squares(const float* x, const float* weight, float* out, int cols, float eps) {
    size_t row = size_t(blockIdx.x) * cols;
    float total = 0.0f;
    for (int i = threadIdx.x; i < cols; i += 32) {
        __half value = __float2half_rn(x[row + i]);
        total += __half2float(__hmul(value, value));
    }
    float scale = rsqrtf(warp_sum(total) / cols + eps);
    for (int i = threadIdx.x; i < cols; i += 32) out[row + i] = x[row + i] * scale * weight[i];
}
