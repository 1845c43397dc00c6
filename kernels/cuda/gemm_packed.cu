// The product of two float16 matrices of whole tiles, for sm_80 and later.
//
// A block sums a tile of 128 rows by 128 tokens, and each of its four warps a quarter of that. Slices of
// 64 columns pass through a ring of three in shared memory: cp.async fills two while the tensor cores
// work on the third. Likewise, a warp loads its next fragments while it multiplies the last.
#include "common.cuh"

#define TILE 128u
#define QUARTER 64u  // the side of a warp's part
#define DEPTH 64u    // columns in a slice
#define STAGES 3u
#define THREADS 128u

#define PIECES (DEPTH / 8)  // of 16 bytes, in a line of a slice
#define STEPS (DEPTH / 16)  // an mma takes 16 columns
#define LANE (threadIdx.x % WARP)

// A line is one row or token. Its pieces are permuted, so that eight lines put a piece on different banks.
struct Lines {
    uint4 pieces[TILE][PIECES];

    FUNCTION uint address(uint line, uint piece) const {
        return uint(__cvta_generic_to_shared(pieces)) + 16 * (line * PIECES + (piece ^ line % 8));
    }

    FUNCTION void start_copy(Address from, size_t stride) {
        uint line = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
        from += line * stride + 16 * piece;
        UNROLL for (uint i = 0; i < TILE; i += THREADS / PIECES) {
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address(line, piece) + 16 * PIECES * i), "l"(from + i * stride));
        }
    }

    // A warp's 64 lines by 16 columns, as four fragments. Each lane names eight of their values.
    FUNCTION void load(uint (&to)[4][4], uint line, uint piece) const {
        UNROLL for (uint i = 0; i < 4; i++) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(to[i][0]), "=r"(to[i][1]), "=r"(to[i][2]), "=r"(to[i][3])
                         : "r"(address(line, piece) + 16 * PIECES * 16 * i));
        }
    }
};

struct Slice {
    Lines w, x;
};

struct Fragments {
    uint w[4][4], x[4][4];
};

FUNCTION uint warp_row() { return threadIdx.x / WARP % 2 * QUARTER; }
FUNCTION uint warp_token() { return threadIdx.x / WARP / 2 * QUARTER; }

FUNCTION Fragments fragments_of(const Slice& slice, uint step) {
    Fragments fragments;
    slice.w.load(fragments.w, warp_row() + LANE % 16, 2 * step + LANE / 16);
    slice.x.load(fragments.x, warp_token() + LANE % 8 + LANE / 16 * 8, 2 * step + LANE / 8 % 2);
    return fragments;
}

// Waits until only the latest slice is still on its way, and every warp has left the one before.
FUNCTION void await_slice() {
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
    __syncthreads();
}

// 4 by 8 products, each of 16 rows by 8 tokens.
struct Accumulator {
    float sums[4][8][4] = {};

    FUNCTION void add(const Fragments& fragments) {
        UNROLL for (uint i = 0; i < 4; i++) {
            UNROLL for (uint turn = 0; turn < 8; turn++) {
                uint j = i % 2 ? 7 - turn : turn;  // to and fro, so that one operand always stays
                const uint *a = fragments.w[i], *b = fragments.x[j / 2] + j % 2 * 2;
                float* c = sums[i][j];
                asm volatile(
                    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                    : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
            }
        }
    }

    // Of each 8 rows by 8 tokens, a lane holds one row and two tokens.
    FUNCTION void store(float* out, size_t stride, uint first_row, uint first_token, uint rows, uint batch) const {
        uint row = first_row + warp_row() + LANE / 4;
        UNROLL for (uint j = 0; j < 16; j++) {
            uint token = first_token + warp_token() + j / 2 * 8 + LANE % 4 * 2 + j % 2;
            float* line = out + token * stride + row;
            UNROLL for (uint i = 0; i < 8; i++) {
                if (token < batch && row + 8 * i < rows) line[8 * i] = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
            }
        }
    }
};

// Both operands have `cols` columns, a multiple of DEPTH, and no gap between their lines.
extern "C" __global__ void __launch_bounds__(THREADS, 2) gemm_packed(
    Address w, Address x, float* out, uint out_stride, uint rows, uint cols, uint batch
) {
    extern __shared__ __align__(128) Slice ring[];
    uint across = (rows + TILE - 1) / TILE, slices = cols / DEPTH;
    uint first_row = blockIdx.x % across * TILE, first_token = blockIdx.x / across * TILE;
    size_t stride = size_t(2) * cols;

    // Past the end it fetches the last slice again, which costs less than a branch in the loop.
    auto start_slice = [&](uint slice, uint slot) {
        uint skipped = 2 * DEPTH * min(slice, slices - 1);
        ring[slot].w.start_copy(w + first_row * stride + skipped, stride);
        ring[slot].x.start_copy(x + first_token * stride + skipped, stride);
        asm volatile("cp.async.commit_group;");
    };

    UNROLL for (uint slice = 0; slice < STAGES - 1; slice++) start_slice(slice, slice);
    await_slice();

    Accumulator accumulator;
    Fragments next = fragments_of(ring[0], 0);
    uint slot = 0, spare = STAGES - 1;
    NO_UNROLL for (uint slice = 0; slice < slices; slice++) {
        UNROLL for (uint step = 0; step < STEPS; step++) {
            if (step == STEPS - 1) {
                await_slice();
                spare = slot;
                slot = slot + 1 == STAGES ? 0 : slot + 1;
            }
            Fragments current = next;
            next = fragments_of(ring[slot], (step + 1) % STEPS);
            if (step == 0) start_slice(slice + STAGES - 1, spare);
            accumulator.add(current);
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    accumulator.store(out, out_stride, first_row, first_token, rows, batch);
}
