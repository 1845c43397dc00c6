"""CUDA kernels. They include no toolkit header, so NVRTC alone compiles them."""
