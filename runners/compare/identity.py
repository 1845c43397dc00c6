"""Which kernels are byte for byte the same on both sides, and so need no timing.

That is known only where gate can list all that a kernel runs: a libggml backend, or a source file that gate
compiles itself. A Python callable or a program may load anything.
"""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gate.engine.api.declaration import Kernel
from gate.runners.backends import compile_cache, ggml_folders
from gate.runners.checkout.changed_files import changed_files
from gate.runners.checkout.documents import documents
from gate.runners.compare.baseline import TestedRevision
from gate.runners.run.plan import Test
from gate.runners.system import cache

# The others read shaders or kernels from files beside the library.
_SELF_CONTAINED = ("ggml-cpu", "ggml-cuda", "ggml-rocm", "ggml-vulkan")
_BUILD_ID = re.compile(rb"(\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0).{20}", re.S)


@dataclass(frozen=True)
class Identity:
    base: TestedRevision
    head: TestedRevision

    def is_same(self, test: Test) -> bool:
        if not (on_base := self.base.tests.get(test.key)):
            return False
        if test.kernel.route.module == "ggml":
            return test.kernel.backend in self._same_ggml_backends
        return bool(test.kernel.source and on_base.kernel.source) and self._is_untouched(test.kernel)

    @cached_property
    def _same_ggml_backends(self) -> set[str]:
        base, head = _ggml_digests(self.base), _ggml_digests(self.head)
        return {backend for backend in head if base.get(backend) == head[backend]}

    def _is_untouched(self, kernel: Kernel) -> bool:
        """Whether every changed file is a source or header of other kernels alone."""
        changed, own = self._changed_sources, self._includes(kernel)
        return changed is not None and own is not None and not changed & own

    @cached_property
    def _changed_sources(self) -> set[Path] | None:
        """None if anything else has changed, or a build step may have made something from them."""
        built = self.head.built
        changed = changed_files(built.context.root, self.base.built.commit, built.commit)
        names = changed.keys() - documents(built.context.root, built.commit, changed, built.config)
        paths = {_checkout(self.head) / name for name in names}
        sources = (kernel for kernel in self.head.plan.declarations.kernels if kernel.source)
        known = {path for kernel in sources for path in self._includes(kernel) or ()}
        is_plain = all(changed[name] == "edited" for name in names) and not built.config.build
        return paths if paths and is_plain and paths <= known else None

    def _includes(self, kernel: Kernel) -> set[Path] | None:
        source = Path(kernel.source or "")
        if source.suffix == ".spv":
            return {source.resolve()}
        # NVRTC looks for a relative folder from the project's root, and glslc from the source.
        start = self.head.built.context.root if source.suffix == ".cu" else source.parent
        with suppress(compile_cache.Untraceable, OSError):
            return {path.resolve() for path in compile_cache.trace(source, kernel.options, start=start)[1]}
        return None


def _checkout(tested: TestedRevision) -> Path:
    return Path(tested.built.context.variables["GATE_CHECKOUT"])


def _ggml_digests(tested: TestedRevision) -> dict[str, str]:
    """For each backend: its libraries, and every other file of the project that a worker loads."""
    from gate.runners.backends.ggml.build import find_build

    declared, root = tested.plan.declarations, tested.built.context.root
    if len(folders := ggml_folders(declared.kernels)) != 1:
        return {}
    build = find_build(Path(folders.pop()))
    backends = {path for paths in build.backends.values() for path in paths}
    outside = {name: sha for name, sha in declared.files.items() if name.startswith("../")}
    inside = (root / name for name in declared.files if name not in outside)
    common = [
        outside,
        *(_content(path, tested) for path in sorted({build.main, build.base, *inside} - backends)),
    ]
    return {
        backend: cache.digest(common, [_content(path, tested) for path in paths])
        for backend, paths in build.backends.items()
        if backend in _SELF_CONTAINED
    }


def _content(path: Path, tested: TestedRevision) -> bytes:
    """A file's hash, without the three things that differ between two builds of the same code."""
    content = path.read_bytes().replace(bytes(_checkout(tested)), b"CHECKOUT")
    content = re.sub(rb"%b[0-9a-f]*\0" % tested.built.commit[:7].encode(), b"COMMIT\0", content)
    return hashlib.sha256(_BUILD_ID.sub(rb"\1", content, count=1)).digest()
