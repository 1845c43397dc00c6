#pragma once

__device__ inline float warp_sum(float value) {
    for (int mask = 16; mask; mask /= 2) value += __shfl_xor_sync(0xFFFFFFFFu, value, mask);
    return value;
}

__device__ inline float warp_max(float value) {
    for (int mask = 16; mask; mask /= 2) value = fmaxf(value, __shfl_xor_sync(0xFFFFFFFFu, value, mask));
    return value;
}
