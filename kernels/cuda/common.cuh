#pragma once

typedef unsigned int uint;
typedef const unsigned char* Address;

#define FUNCTION __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define WARP 32u
#define ALL_LANES 0xFFFFFFFFu

// Loops over `count` items with all the threads of the grid.
#define FOR_EACH(index, count)                                                       \
    for (size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x; index < (count); \
         index += size_t(gridDim.x) * blockDim.x)

FUNCTION uint load8(Address at) { return *at; }
FUNCTION uint load16(Address at) { return *reinterpret_cast<const unsigned short*>(at); }
FUNCTION uint load32(Address at) { return *reinterpret_cast<const uint*>(at); }
FUNCTION float bits_to_float(uint bits) { return __uint_as_float(bits); }

FUNCTION float half_to_float(uint bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
    return value;
}

FUNCTION unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

FUNCTION float warp_sum(float value) {
    UNROLL for (uint step = WARP / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

FUNCTION float warp_max(float value) {
    UNROLL for (uint step = WARP / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}
