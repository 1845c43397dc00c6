#include "common.cuh"
#include "../shared/scalars.h"

#if defined(TO_BF16) && defined(PLAIN)
FUNCTION unsigned short narrowed(float value) { return bfloat16_bits(__float_as_uint(value)); }
#elif defined(PLAIN)
FUNCTION unsigned short narrowed(float value) { return float16_bits(__float_as_uint(value)); }
#elif defined(TO_BF16)
FUNCTION unsigned short narrowed(float value) {
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#else
FUNCTION unsigned short narrowed(float value) { return float_to_half(value); }
#endif

extern "C" __global__ void convert(const float* x, unsigned short* out, size_t count) {
    FOR_EACH(i, count) out[i] = narrowed(x[i]);
}

extern "C" __global__ void gelu(const float* x, uint x_stride, float* out, uint out_stride, uint rows, uint cols) {
    FOR_EACH(i, size_t(rows) * cols) out[i / cols * out_stride + i % cols] = gelu_of(x[i / cols * x_stride + i % cols]);
}

extern "C" __global__ void silu(const float* x, uint x_stride, float* out, uint out_stride, uint rows, uint cols) {
    FOR_EACH(i, size_t(rows) * cols) out[i / cols * out_stride + i % cols] = silu_of(x[i / cols * x_stride + i % cols]);
}
