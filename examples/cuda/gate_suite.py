"""A `.cu` file with its launch. `gate run` tests it on an NVIDIA card; `gate compile` needs none."""

import gate

WARPS = 4


@gate.kernel(
    op="matmul",
    backend="cuda",
    types=["Q8_0"],
    source="matvec.cu",
    needs="sm_30",
    limits={"batch": gate.Limit(max=8)},
)
def matvec(case, w, x, out):
    return gate.Launch(
        entry=f"matvec<{WARPS}>",
        grid=(-(-case.rows // WARPS), case.batch),
        block=(32, WARPS),
        args=[w, x, out, case.rows, case.cols],
    )
