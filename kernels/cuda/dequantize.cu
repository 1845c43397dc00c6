#include "common.cuh"
#include "../shared/blocks.h"

// One thread for each run.
extern "C" __global__ void dequantize(Address w, uint w_stride, float* out, uint out_stride, uint rows, uint cols) {
    uint runs = (cols + RUN - 1) / RUN;
    FOR_EACH(item, size_t(rows) * runs) {
        size_t row = item / runs;
        uint run = item % runs;
        Weights weights = load_weights(w + row * w_stride, run, cols);
        UNROLL for (uint i = 0; i < RUN; i++) {
            if (RUN * run + i < cols) out[row * out_stride + RUN * run + i] = weights.at[i];
        }
    }
}
