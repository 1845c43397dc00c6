// Matrix times a few vectors, with no special instruction and no cooperation between threads.
// A thread has a row to itself, and blockIdx.y is the token.
#include "common.cuh"
#include "../shared/blocks.h"

template <typename RunTimesX>
FUNCTION void for_each_row(Address w, uint w_stride, float* out, uint rows, uint cols, RunTimesX run_times_x) {
    FOR_EACH(row, rows) {
        float sum = 0.0f;
        for (uint run = 0; RUN * run < cols; run++) sum += run_times_x(w + row * w_stride, run);
        out[row] = sum;
    }
}

#ifndef INT8

extern "C" __global__ void matvec_plain(
    Address w, uint w_stride, const float* x, uint x_stride, float* out, uint out_stride, uint rows, uint cols
) {
    x += size_t(blockIdx.y) * x_stride;
    for_each_row(w, w_stride, out + size_t(blockIdx.y) * out_stride, rows, cols, [&](Address row, uint run) {
        Weights weights = load_weights(row, run, cols);
        float sum = 0.0f;
        UNROLL for (uint i = 0; i < RUN; i++) {
            if (TYPE > BF16 || RUN * run + i < cols) sum += weights.at[i] * x[RUN * run + i];
        }
        return sum;
    });
}

#else

struct Int8Block {
    uint codes[8];
    float scale;
};

// One thread for each block of 32 activations.
extern "C" __global__ void quantize_activations(const float* x, uint x_stride, Int8Block* out, uint blocks) {
    FOR_EACH(index, blocks) {
        const float* values = x + size_t(blockIdx.y) * x_stride + 32 * index;
        float peak = 0.0f;
        UNROLL for (uint i = 0; i < 32; i++) peak = fmaxf(peak, fabsf(values[i]));
        float steps = peak > 1e-36f ? 127.0f / peak : 0.0f;
        Int8Block block = {{}, peak / 127.0f};
        UNROLL for (uint i = 0; i < 32; i++) block.codes[i / 4] |= (__float2int_rn(values[i] * steps) & 255u) << 8 * (i % 4);
        out[size_t(blockIdx.y) * blocks + index] = block;
    }
}

extern "C" __global__ void matvec_int8_plain(
    Address w, uint w_stride, const Int8Block* x, float* out, uint out_stride, uint rows, uint cols
) {
    x += size_t(blockIdx.y) * (cols / 32);
    for_each_row(w, w_stride, out + size_t(blockIdx.y) * out_stride, rows, cols, [&](Address row, uint index) {
        Run run = load_run(row, index);
        int products = 0, activations = 0;
        UNROLL for (uint i = 0; i < 4; i++) {
            uint codes = x[index / 2].codes[4 * (index % 2) + i];
            products += plain_dot4(run.codes[i], codes);
            activations += plain_dot4(0x01010101u, codes);
        }
        return x[index / 2].scale * (run.scale * products + run.bias * activations);
    });
}

#endif
