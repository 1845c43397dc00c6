"""Loading a shader, and compiling it if it is GLSL."""

import shutil
import subprocess
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from gate.engine.errors import InfrastructureError
from gate.runners.backends.base import KernelFault
from gate.runners.backends.compiled import kept, stamp
from gate.runners.backends.includes import fingerprint
from gate.runners.backends.vulkan.spirv import Shader, inspect
from gate.runners.text import read_source


def load_shader(source: Path, defines: Sequence[tuple[str, str]], options: Sequence[str]) -> Shader:
    if not source.is_file():
        raise KernelFault("compile_error", f"{source} does not exist")
    if source.suffix.lower() == ".spv":
        code = source.read_bytes()
    else:
        settings = (_identity(_glslc(source)), tuple(defines), tuple(options))
        files = partial(fingerprint, source, options, start=source.parent)
        code = kept(source, settings, files, partial(compile_glsl, source, defines, options))
    try:
        return inspect(code)
    except (ValueError, IndexError) as error:
        raise KernelFault("compile_error", f"{source.name}: {error}") from None


def _glslc(source: Path) -> str:
    if not (glslc := shutil.which("glslc")):
        raise InfrastructureError(
            f"{source.name} needs glslc on PATH; install it, or declare the compiled .spv instead"
        )
    return glslc


@cache
def _identity(glslc: str) -> tuple[object, ...]:
    """All that goes into every compile: the program, the libraries that it names, and this module's flags."""
    return stamp(glslc), subprocess.run([glslc, "--version"], capture_output=True).stdout, stamp(__file__)


def compile_glsl(source: Path, defines: Sequence[tuple[str, str]] = (), options: Sequence[str] = ()) -> bytes:
    macros = [f"-D{name}={value}" for name, value in defines]
    command = [
        _glslc(source),
        "-fshader-stage=compute",
        "--target-env=vulkan1.2",
        "-I.",
        *macros,
        *options,
        "-",
        "-o",
        "-",
    ]
    done = subprocess.run(command, input=read_source(source).encode(), cwd=source.parent, capture_output=True)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").replace("<stdin>", source.name).strip().splitlines()
        raise KernelFault("compile_error", "\n".join(lines[:5]))
    return done.stdout
