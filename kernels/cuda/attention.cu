// One block for each query of each head, with an online softmax over 128 keys at a time.
// Each thread scores one key; then each of the first threads sums one run of the output's columns.
#include "reduce.cuh"
#include "../shared/blocks.h"

#define THREADS 128u

extern "C" __global__ void __launch_bounds__(THREADS) attention(
    const float* q, uint q_stride, Address k, uint k_stride, Address v, uint v_stride, const float* mask, uint mask_stride,
    float* out, uint out_stride, uint kv_heads, uint group, uint batch, uint keys, uint cols
) {
    __shared__ float weight_of[THREADS];
    uint runs = (cols + RUN - 1) / RUN;
    for (size_t query = blockIdx.x; query < size_t(kv_heads) * group * batch; query += gridDim.x) {
        size_t first_slot = query / batch / group * keys;
        const float* biases = mask + query % batch * mask_stride;
        float peak = MINUS_INFINITY, total = 0.0f, sums[RUN] = {};
        for (uint first = 0; first < keys; first += THREADS) {
            uint key = first + threadIdx.x;
            float logit = key < keys ? biases[key] : MINUS_INFINITY;
            if (logit != MINUS_INFINITY) {  // a masked slot is never read: it may hold anything
                float score = 0.0f;
                for (uint run = 0; run < runs; run++) {
                    Weights weights = load_weights(k + (first_slot + key) * k_stride, run, cols);
                    UNROLL for (uint i = 0; i < RUN; i++) {
                        if (RUN * run + i < cols) score += weights.at[i] * q[query * q_stride + RUN * run + i];
                    }
                }
                logit += score * rsqrtf(cols);
            }
            float higher = fmaxf(peak, block_max(logit));
            if (higher == MINUS_INFINITY) continue;
            float fade = expf(peak - higher);
            peak = higher;
            weight_of[threadIdx.x] = expf(logit - peak);
            total = total * fade + block_sum(weight_of[threadIdx.x]);
            if (threadIdx.x >= runs) continue;
            UNROLL for (uint i = 0; i < RUN; i++) sums[i] *= fade;
            for (uint slot = 0; slot < THREADS; slot++) {
                if (weight_of[slot] == 0.0f) continue;
                Weights values = load_weights(v + (first_slot + first + slot) * v_stride, threadIdx.x, cols);
                UNROLL for (uint i = 0; i < RUN; i++) sums[i] += weight_of[slot] * values.at[i];
            }
        }
        UNROLL for (uint i = 0; i < RUN; i++) {
            if (RUN * threadIdx.x + i < cols) out[query * out_stride + RUN * threadIdx.x + i] = sums[i] / fmaxf(total, 1.0f);
        }
    }
}
