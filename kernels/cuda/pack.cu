// Decodes a matrix of any type into float16, padded with zeros to the whole tiles that gemm_packed.cu takes.
#include "common.cuh"
#include "../shared/blocks.h"

template <typename Value>
struct __align__(16) Vector {
    Value at[RUN];
};

template <typename Value>
FUNCTION Weights through_vectors(Address row, uint run) {
    Vector<Value> copy = reinterpret_cast<const Vector<Value>*>(row)[run];
    return load_weights(Address(copy.at), 0, RUN);
}

// As load_weights, but a whole run of floats on a 16-byte boundary comes in vectors.
FUNCTION Weights load_quickly(Address row, uint run, uint cols) {
    if (TYPE > BF16 || size_t(row) % 16 || RUN * run + RUN > cols) return load_weights(row, run, cols);
    return TYPE == F32 ? through_vectors<uint>(row, run) : through_vectors<unsigned short>(row, run);
}

// One thread for each run of the padded matrix.
extern "C" __global__ void pack(
    Address from, uint stride, Vector<unsigned short>* to, uint rows, uint cols, uint padded_rows, uint padded_cols
) {
    uint runs = padded_cols / RUN;
    FOR_EACH(item, size_t(padded_rows) * runs) {
        size_t row = item / runs;
        uint run = item % runs;
        Weights values = {};
        if (row < rows && RUN * run < cols) values = load_quickly(from + row * stride, run, cols);
        Vector<unsigned short> halves;
        UNROLL for (uint i = 0; i < RUN; i++) halves.at[i] = float_to_half(values.at[i]);
        to[item] = halves;
    }
}
