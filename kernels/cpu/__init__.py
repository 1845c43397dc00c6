"""Float32 NumPy kernels. They share no code with the reference, which decodes with `gguf`."""
