"""Judged cases a second, over complete `gate run` commands.

    python benchmarks/throughput.py small --backend cuda         # or vulkan
    python benchmarks/throughput.py small --ggml DIR             # libggml's CPU backend
    python benchmarks/throughput.py smoke [--keep FOLDER]        # the bundled suite on CUDA and Vulkan

`small` tests one matmul kernel on 15 types with the full profile, at 16 rows, 256 columns and batches to 9.
No two cases share inputs or a reference. Each command runs with empty caches, and then warm.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import measure

SMALL_SUITE = """
from dataclasses import replace

import gate
from gate.engine.api.kernel import collecting, current_suite

with collecting() as everything:
    {declare}
from gate.kernels.shared import TYPES

limits = dict(rows=gate.Limit(min=16, max=16), cols=gate.Limit(min=256, max=256), batch=gate.Limit(max=9))
for type in TYPES:
    declared = everything.kernels[f"{kernel}[{{type}}]"]
    current_suite().add(replace(declared, kernel=replace(declared.kernel, types=(type,), limits=limits)))
"""


def small_suite(backend: str, ggml: Path | None) -> str:
    if ggml:
        declare = f"from gate.runners.backends.ggml.suite import declare; declare({str(ggml.resolve())!r})"
        return SMALL_SUITE.format(declare=declare, kernel="ggml-cpu/matmul/mul_mat")
    return SMALL_SUITE.format(declare="import gate.kernels.suite", kernel=f"{backend}/matmul/gemm_f16")


def empty_caches(folder: Path) -> dict[str, str]:
    """gate's own, ccache's, and those of NVIDIA's and Mesa's drivers."""
    variables = ("GATE_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "XDG_CACHE_HOME", "CCACHE_DIR")
    for name in variables:
        (folder / name).mkdir()
    return {name: str(folder / name) for name in variables}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["small", "smoke"])
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--ggml", type=Path)
    parser.add_argument("--warm-runs", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder for the run files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        arguments = ["--backend", "cuda", "--backend", "vulkan"]
        if args.what == "small":
            (root / "gate_suite.py").write_text(small_suite(args.backend, args.ggml))
            arguments = ["--profile", "full"]
        caches = empty_caches(root)
        for number in range(1 + args.warm_runs):
            measured = measure("run", *arguments, cwd=root, env=caches)
            cards = ", ".join(dict.fromkeys(device["stack"]["card"] for device in measured.run["devices"]))
            print(f"{args.what}, {'warm' if number else 'cold'}, on {cards}: {measured}", flush=True)
            if args.keep:
                (args.keep / f"{args.what}-{number}.json").write_text(json.dumps(measured.run, indent=1))


if __name__ == "__main__":
    main()
