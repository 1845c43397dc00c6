import gate

gate.program(
    command=["build/kernels"],
    op="matmul",
    backend="cpu",
    name="matmul_q4_0",
    types="Q4_0",
    layouts=["contiguous", "strided", "offset"],
)
