// Reductions over a block of whole warps. Every thread gets the result.
#pragma once
#include "common.cuh"

#define MINUS_INFINITY bits_to_float(0xFF800000u)

template <float (*over_warp)(float)>
FUNCTION float over_block(float value, float neutral) {
    __shared__ float of_warp[WARP];
    value = over_warp(value);
    __syncthreads();  // the last reduction may still be reading
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    return over_warp(threadIdx.x % WARP < blockDim.x / WARP ? of_warp[threadIdx.x % WARP] : neutral);
}

FUNCTION float block_sum(float value) { return over_block<warp_sum>(value, 0.0f); }
FUNCTION float block_max(float value) { return over_block<warp_max>(value, MINUS_INFINITY); }
