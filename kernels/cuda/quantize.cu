// One warp for each Q8_0 block: a float16 scale, then 32 codes.
#include "common.cuh"

extern "C" __global__ void quantize(const float* x, uint x_stride, unsigned char* out, uint out_stride, uint rows, uint cols) {
    FOR_EACH(i, size_t(rows) * cols) {
        size_t row = i / cols;
        uint col = i % cols;
        float value = x[row * x_stride + col], peak = warp_max(fabsf(value));
        unsigned char* block = out + row * out_stride + col / WARP * 34;
        block[2 + col % WARP] = __float2int_rn(peak > 1e-36f ? value * (127.0f / peak) : 0.0f);
        if (col % WARP == 0) *reinterpret_cast<unsigned short*>(block) = float_to_half(peak / 127.0f);
    }
}
