from functools import partial

import gate

# Both kernels name one command, so one process serves them.
rust = partial(
    gate.program,
    command=["target/release/kernels"],
    backend="cpu",
    layouts=["contiguous", "strided", "offset"],
)

rust(op="matmul", name="matmul_q8_0", types="Q8_0")
rust(op="rms_norm")
