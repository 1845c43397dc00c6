// One block for each output. Each kernel has one deliberate fault, which faulty_cuda.py describes.
#include <cuda_fp16.h>

#include "warp.cuh"

struct Q8_0 {
    __half scale;
    signed char codes[32];
};

// The product of one column's weight and activation, for this block's row and token.
__device__ inline float term(const Q8_0* w, const float* x, int rows, int cols, int col) {
    const Q8_0& block = w[size_t(blockIdx.x % rows) * (cols / 32) + col / 32];
    return __half2float(block.scale) * block.codes[col % 32] * x[size_t(blockIdx.x / rows) * cols + col];
}

extern "C" __global__ void matmul_block_pairs(const Q8_0* w, const float* x, float* out, int rows, int cols) {
    float total = 0.0f;
    for (int pair = 0; pair < cols / 64; pair++) {
        int col = 64 * pair + threadIdx.x;
        total += term(w, x, rows, cols, col) + term(w, x, rows, cols, col + 32);
    }
    total = warp_sum(total);
    if (threadIdx.x == 0) out[blockIdx.x] = total;
}

extern "C" __global__ void matmul_wave64(const Q8_0* w, const float* x, float* out, int rows, int cols) {
    float total = 0.0f;
    for (int col = threadIdx.x; col < cols; col += 64) total += term(w, x, rows, cols, col);
    for (int mask = warpSize / 2; mask; mask /= 2) total += __shfl_xor_sync(0xFFFFFFFFu, total, mask);
    if (threadIdx.x == 0) out[blockIdx.x] = total;
}
