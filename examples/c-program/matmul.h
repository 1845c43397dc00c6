#include <stddef.h>
#include <stdint.h>

/* out (batch, rows) = x (batch, cols) times the transpose of w (rows, cols). Strides count elements. */
void matmul_q4_0(const uint8_t *w, size_t w_stride, const float *x, size_t x_stride, float *out,
                 size_t out_stride, size_t rows, size_t cols, size_t batch);
