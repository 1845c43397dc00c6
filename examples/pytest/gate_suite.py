import activations

import gate


@gate.kernel(op="silu", backend="cpu")
def silu(case, x, out):
    out[:] = activations.silu(x)


@gate.kernel(op="rms_norm", backend="cpu")
def rms_norm(case, x, weight, out):
    out[:] = activations.rms_norm(x, weight, case.eps)


# NumPy's functions take CuPy's arrays too. Without an NVIDIA GPU, this test is skipped.
@gate.kernel(op="silu", backend="cuda", name="silu")
def silu_on_cuda(case, x, out):
    out[:] = activations.silu(x)
