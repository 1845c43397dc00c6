// Tiles of 64 tokens by 64 rows, on 128 threads. Weights are decoded into shared memory 32 columns at a
// time: to float16 for the tensor cores or, with PLAIN, to float32 for ordinary arithmetic.
// From sm_80 on, gemm_packed.cu takes over for all but a few tokens.
#include "common.cuh"
#include "../shared/blocks.h"

#define TILE 64u
#define DEPTH 32u
#define THREADS 128u

#ifdef PLAIN

typedef float Operand;
#define PITCH (DEPTH + 1)
FUNCTION Operand to_operand(float value) { return value; }

// Each thread sums 4 tokens by 8 rows.
struct Accumulator {
    float sums[4][8] = {};

    FUNCTION void add(const Operand* x, const Operand* w) {
        x += 4 * (threadIdx.x / 8) * PITCH;
        w += threadIdx.x % 8 * PITCH;
        for (uint k = 0; k < DEPTH; k++) {
            UNROLL for (uint i = 0; i < 4; i++) {
                UNROLL for (uint j = 0; j < 8; j++) sums[i][j] += x[i * PITCH + k] * w[8 * j * PITCH + k];
            }
        }
    }

    FUNCTION void store(float* tile) {
        UNROLL for (uint i = 0; i < 4; i++) {
            UNROLL for (uint j = 0; j < 8; j++) tile[(4 * (threadIdx.x / 8) + i) * TILE + 8 * j + threadIdx.x % 8] = sums[i][j];
        }
    }
};

#else

typedef unsigned short Operand;
#define PITCH (DEPTH + 16)  // wmma wants each fragment on a 32-byte boundary
FUNCTION Operand to_operand(float value) { return float_to_half(value); }

#define EIGHT(constraint, r) \
    constraint(r[0]), constraint(r[1]), constraint(r[2]), constraint(r[3]), \
    constraint(r[4]), constraint(r[5]), constraint(r[6]), constraint(r[7])
#define LOAD_FRAGMENT(kind, fragment, from)                                                                \
    asm volatile("wmma.load." kind ".m16n16k16.f16 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;" \
                 : EIGHT("=r", fragment) : "l"(from), "r"(PITCH) : "memory")

// Each warp sums 2 by 2 fragments of 16 by 16.
struct Accumulator {
    float sums[2][2][8] = {};

    FUNCTION uint token(uint i) { return 32 * (threadIdx.x / WARP / 2) + 16 * i; }
    FUNCTION uint row(uint j) { return 32 * (threadIdx.x / WARP % 2) + 16 * j; }

    FUNCTION void add(const Operand* x, const Operand* w) {
        UNROLL for (uint k = 0; k < DEPTH; k += 16) {
            uint a[2][8], b[2][8];
            UNROLL for (uint i = 0; i < 2; i++) {
                LOAD_FRAGMENT("a.sync.aligned.row", a[i], x + token(i) * PITCH + k);
                LOAD_FRAGMENT("b.sync.aligned.col", b[i], w + row(i) * PITCH + k);
            }
            UNROLL for (uint f = 0; f < 4; f++) {
                asm volatile(
                    "wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
                    "{%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19, %20, %21, %22, %23}, "
                    "{%0, %1, %2, %3, %4, %5, %6, %7};"
                    : EIGHT("+f", sums[f / 2][f % 2]) : EIGHT("r", a[f / 2]), EIGHT("r", b[f % 2]));
            }
        }
    }

    FUNCTION void store(float* tile) {
        UNROLL for (uint f = 0; f < 4; f++) {
            asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.f32 [%8], {%0, %1, %2, %3, %4, %5, %6, %7}, %9;"
                         :: EIGHT("f", sums[f / 2][f % 2]), "l"(tile + token(f / 2) * TILE + row(f % 2)), "r"(TILE) : "memory");
        }
    }
};

#endif

extern "C" __global__ void __launch_bounds__(THREADS) gemm(
    Address w, uint w_stride, const float* x, uint x_stride, float* out, uint out_stride, uint rows, uint cols, uint batch
) {
    __shared__ __align__(32) Operand x_tile[TILE * PITCH];
    __shared__ __align__(32) Operand w_tile[TILE * PITCH];
    __shared__ __align__(32) float out_tile[TILE * TILE];

    size_t across = (rows + TILE - 1) / TILE, tiles = across * ((batch + TILE - 1) / TILE);
    for (size_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        size_t first_row = tile % across * TILE, first_token = tile / across * TILE;
        Accumulator accumulator;
        for (uint first_col = 0; first_col < cols; first_col += DEPTH) {
            size_t row = first_row + threadIdx.x / 2;
            uint run = first_col / RUN + threadIdx.x % 2;
            Weights weights = {};
            if (row < rows && RUN * run < cols) weights = load_weights(w + row * w_stride, run, cols);
            __syncthreads();
            UNROLL for (uint i = 0; i < RUN; i++) w_tile[threadIdx.x / 2 * PITCH + threadIdx.x % 2 * RUN + i] = to_operand(weights.at[i]);
            for (uint i = threadIdx.x; i < TILE * DEPTH; i += THREADS) {
                size_t token = first_token + i / DEPTH;
                uint col = first_col + i % DEPTH;
                x_tile[i / DEPTH * PITCH + i % DEPTH] = to_operand(token < batch && col < cols ? x[token * x_stride + col] : 0.0f);
            }
            __syncthreads();
            accumulator.add(x_tile, w_tile);
        }
        accumulator.store(out_tile);
        __syncthreads();
        for (uint i = threadIdx.x; i < TILE * TILE; i += THREADS) {
            size_t token = first_token + i / TILE, row = first_row + i % TILE;
            if (token < batch && row < rows) out[token * out_stride + row] = out_tile[i];
        }
    }
}
