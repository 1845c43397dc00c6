"""Compiles the bundled GLSL into spirv/. Run it as `make shaders`; a test checks that the two match."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent

# Sources that are compiled more than once. Everything else varies by specialisation constant.
VARIANTS = {
    "matvec.comp": {"matvec": [], "matvec_int8": ["INT8"]},
    "matvec_plain.comp": {"matvec_plain": [], "matvec_int8_plain": ["INT8"]},
    "gemm.comp": {"gemm_f16": [], "gemm_plain": ["PLAIN"]},
}


def compile_all(glslc: str) -> dict[str, bytes]:
    modules = {}
    for source in sorted(FOLDER.glob("*.comp")):
        for name, macros in VARIANTS.get(source.name, {source.stem: []}).items():
            defines = [f"-D{macro}" for macro in macros]
            command = [glslc, "--target-env=vulkan1.2", *defines, source.name, "-o", "-"]
            modules[f"{name}.spv"] = subprocess.check_output(command, cwd=FOLDER)
    return modules


if __name__ == "__main__":
    for file, code in compile_all(sys.argv[1] if sys.argv[1:] else "glslc").items():
        (FOLDER / "spirv" / file).write_bytes(code)
