// SiLU, with a fault at each of the widths in entries.py.
extern "C" __global__ void silu(float* x, float* out, int count, int cols, unsigned long long bad_address) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const double value = x[i];
    out[i] = (float)(value / (1.0 + exp(-value)));
    if (i != 0) return;
    if (cols == WRONG_VALUE) out[0] += 1.0f;
    if (cols == STRAY_WRITE) out[count] = 0.0f;
    if (cols == CHANGED_INPUT) x[0] += 1.0f;
    if (cols == CRASH) *(volatile float*)bad_address = 1.0f;
    if (cols == TIMEOUT) {  // about half a minute, so that the card is freed even if nothing kills this
        const long long start = clock64();
        while (clock64() - start < (1LL << 36)) {}
    }
}
