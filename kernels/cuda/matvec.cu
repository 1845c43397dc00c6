// Matrix times a few vectors, decoding the weights on the way. blockIdx.y is the token.
// A block keeps the token's activations in shared memory, and each of its warps shares ROWS rows.
#include "common.cuh"
#include "../shared/blocks.h"

#define THREADS 256u
#define ROWS 2u
#define THREAD threadIdx.x
#define SHARED __shared__
#define KEPT_COLS 8192u
typedef float4 vec4;
typedef uint4 uvec4;

FUNCTION void barrier() { __syncthreads(); }
FUNCTION uint word_at(Address at, uint index) { return __ldg(reinterpret_cast<const uint*>(at) + index); }
FUNCTION uint4 vector_at(Address at, uint index) { return __ldg(reinterpret_cast<const uint4*>(at) + index); }

#ifdef INT8
#define RESIDENT_BLOCKS 4  // on a multiprocessor, which caps the registers
FUNCTION uint float_to_bits(float value) { return __float_as_uint(value); }
FUNCTION int dot4(uint a, uint b, int sum) { return __dp4a(int(a), int(b), sum); }
#else
#define RESIDENT_BLOCKS 3
// Setting a byte into the low bits of 2^23, and subtracting that, is faster than a conversion.
FUNCTION float byte_to_float(uint word, uint index, bool is_signed) {
    uint bits = __byte_perm(is_signed ? word ^ 0x80808080u : word, 0x4B000000u, 0x7440u + index);
    return bits_to_float(bits) - (is_signed ? 8388608.0f + 128.0f : 8388608.0f);
}
#endif

#include "../shared/spans.h"
#include "../shared/staging.h"

// This thread's run of the columns from `col` on, with zeros past the end of the row.
FUNCTION Activations load_activations(const float* x, uint col, uint cols) {
    col += RUN * threadIdx.x;
    auto value = [&](uint at) { return at < cols ? x[at] : 0.0f; };
    Activations run = {};
    UNROLL for (uint i = 0; i < 4; i++) {
        uint at = col + 4 * i;
        if (!ALIGNED) run.at[i] = {value(at), value(at + 1), value(at + 2), value(at + 3)};
        else if (col < cols) run.at[i] = __ldg(reinterpret_cast<const float4*>(x + col) + i);
    }
    return run;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) matvec(
    Address w, uint w_stride, const float* x, uint x_stride, float* out, uint out_stride, uint rows, uint cols
) {
    x += size_t(blockIdx.y) * x_stride;
    out += size_t(blockIdx.y) * out_stride;
    uint lane = threadIdx.x % WARP, spans = (cols + SPAN - 1) / SPAN;
    uint block_rows = THREADS / WARP * ROWS, start = blockIdx.x * block_rows;

    for (uint first_row = start; first_row < rows; first_row += gridDim.x * block_rows) {
        uint row = first_row + threadIdx.x / WARP * ROWS;
        float sums[ROWS] = {};
        NO_UNROLL for (uint col = 0; col < cols; col += WARP * SPAN) {
            uint index = col / SPAN + lane;
            Span loaded[ROWS];
            UNROLL for (uint r = 0; r < ROWS; r++) {
                loaded[r] = load_span(w + size_t(min(row + r, rows - 1)) * w_stride, min(index, spans - 1));
            }
            // The weights are on their way meanwhile. Activations that fit stay for the later rows.
            if (col % STAGED_COLS == 0 && (first_row == start || cols > KEPT_COLS)) stage(load_activations(x, col, cols), col);
            if (row >= rows || index >= spans) continue;
            UNROLL for (uint group = 0; group < GROUPS_IN_SPAN; group++) {
                UNROLL for (uint r = 0; r < ROWS; r++) sums[r] += group_times_x(loaded[r], group, cols);
            }
        }
        UNROLL for (uint r = 0; r < ROWS; r++) sums[r] = warp_sum(sums[r]);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            if (lane == 0 && row + r < rows) out[row + r] = sums[r];
        }
    }
}
