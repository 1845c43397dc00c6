// Each kernel has one deliberate fault, which faulty_cuda.py describes.
#include <cuda_fp16.h>

__device__ inline int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline float silu(float x) { return x / (1.0f + expf(-x)); }

extern "C" __global__ void gelu_unguarded(const float* x, float* out, int count) {
    int i = thread_index();
    float v = x[i];
    out[i] = 0.5f * v * (1.0f + tanhf(0.7978845608f * v * (1.0f + 0.044715f * v * v)));
}

extern "C" __global__ void silu_float4(const float* x, float* out, int count) {
    int i = 4 * thread_index();
    if (i + 4 <= count) {
        float4 v = *reinterpret_cast<const float4*>(x + i);
        *reinterpret_cast<float4*>(out + i) = make_float4(silu(v.x), silu(v.y), silu(v.z), silu(v.w));
    } else {
        for (; i < count; i++) out[i] = silu(x[i]);
    }
}

extern "C" __global__ void convert_toward_zero(const float* x, __half* out, int count) {
    int i = thread_index();
    if (i < count) out[i] = __float2half_rz(x[i]);
}

extern "C" __global__ void silu_listed_architectures(const float* x, float* out, int count) {
#if __CUDA_ARCH__ == 610 || __CUDA_ARCH__ == 700 || __CUDA_ARCH__ == 750
    int i = thread_index();
    if (i < count) out[i] = silu(x[i]);
#endif
}

extern "C" __global__ void silu_by_rows(const float* x, float* out, int cols) {
    int col = thread_index();
    size_t i = size_t(blockIdx.y) * cols + col;
    if (col < cols) out[i] = silu(x[i]);
}
