/* The kernel under test. It knows nothing of gate. */
#include "matmul.h"

#include <string.h>

/* A Q4_0 block is a float16 scale and 32 codes of 4 bits: the low nibbles first, then the high ones. */
enum { BLOCK = 32, BLOCK_BYTES = 18 };

static float finite_half(const uint8_t *bytes) {
    uint32_t half = bytes[0] | (uint32_t)bytes[1] << 8;
    uint32_t bits = (half & 0x8000) << 16 | (half & 0x7FFF) << 13;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value * 0x1p112f; /* moves the exponent's bias, and normalises a subnormal */
}

static float dot(const uint8_t *row, const float *x, size_t cols) {
    float sum = 0;
    for (size_t block = 0; block < cols / BLOCK; block++, row += BLOCK_BYTES, x += BLOCK) {
        float scale = finite_half(row);
        for (int i = 0; i < BLOCK / 2; i++) {
            sum += scale * (float)((row[2 + i] & 15) - 8) * x[i];
            sum += scale * (float)((row[2 + i] >> 4) - 8) * x[i + BLOCK / 2];
        }
    }
    return sum;
}

void matmul_q4_0(const uint8_t *w, size_t w_stride, const float *x, size_t x_stride, float *out,
                 size_t out_stride, size_t rows, size_t cols, size_t batch) {
    for (size_t token = 0; token < batch; token++)
        for (size_t row = 0; row < rows; row++)
            out[token * out_stride + row] = dot(w + row * w_stride, x + token * x_stride, cols);
}
