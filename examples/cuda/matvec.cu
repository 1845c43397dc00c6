// Q8_0 weights times a vector: one warp for each row, and one lane for each weight of a block.
#include <cuda_fp16.h>
#include <stdint.h>

struct Block {
    half scale;
    int8_t codes[32];
};

template <int WARPS>
__global__ void matvec(const Block* w, const float* x, float* out, int rows, int cols) {
    int row = blockIdx.x * WARPS + threadIdx.y, lane = threadIdx.x, blocks = cols / 32;
    if (row >= rows) return;
    w += size_t(row) * blocks;
    x += size_t(blockIdx.y) * cols;
    float sum = 0.0f;
    for (int b = 0; b < blocks; b++) sum += __half2float(w[b].scale) * w[b].codes[lane] * x[32 * b + lane];
    for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(0xFFFFFFFF, sum, step);
    if (lane == 0) out[size_t(blockIdx.y) * rows + row] = sum;
}
