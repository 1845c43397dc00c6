"""A libggml build, loaded into this process: its version, its types and its backends."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import psutil

from gate.engine.errors import DeviceUnavailable, InfrastructureError, UsageError
from gate.reference.formats import GGUF_TYPES, Format
from gate.runners.backends.ggml.api import Api, Handle, MissingSymbol, text
from gate.runners.backends.ggml.files import RPC, Build, backend_name, find_build, is_ggml_library
from gate.runners.backends.ggml.formats import INDEX_TYPES, Type, find_types, mismatch


@cache
def load(folder: str) -> "Library":
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # an assertion would otherwise start a debugger
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # idle threads would spin while gate judges
    return Library(find_build(Path(folder)))


class Library:
    def __init__(self, build: Build) -> None:
        self.build = build
        self._errors: dict[Path, str] = {}
        # Each part is opened by its path before libggml asks for it by name. The loader would otherwise
        # follow LD_LIBRARY_PATH, or the run path of a build that was copied, into another build.
        parts = [build.base, *(path for paths in build.backends.values() for path in paths), build.main]
        self._opened = {path: opened for path in parts if (opened := self._open(path))}
        if build.base not in self._opened:
            raise UsageError(f"{build.base.name} does not load: {self._errors[build.base]}")
        self.api = Api([self._opened[path] for path in (build.base, build.main) if path in self._opened])

    def _open(self, path: Path) -> ctypes.CDLL | None:
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            self._errors[path] = str(error).replace(f"{path}: ", "")
            return None

    @cached_property
    def version(self) -> str:
        """Such as "0.12.0", or nothing in builds that do not say."""
        with suppress(MissingSymbol):
            return text(self.api.version())
        return ""

    @property
    def description(self) -> str:
        with suppress(MissingSymbol):
            if (commit := text(self.api.commit())) not in ("", "unknown"):
                return f"ggml {self.version} ({commit})"
        return f"ggml {self.version}".strip()

    @cached_property
    def types(self) -> dict[str, Type]:
        """By gate's names for them."""
        types = find_types(self.build.base, [*GGUF_TYPES, *INDEX_TYPES])
        if "F32" not in types:
            name = self.build.base.name
            raise UsageError(f"{name} does not list ggml's types, so it is not a libggml that gate knows")
        return types

    def add_types(self, formats: Sequence[Format]) -> None:
        """A suite's own formats, each of which the build must have."""
        found = find_types(self.build.base, [fmt.name for fmt in formats]) if formats else {}
        for fmt in formats:
            if fmt.name not in found:
                raise UsageError(f"this libggml has no type that ggml_type_name calls {fmt.name}")
            if problem := mismatch(fmt, found[fmt.name]):
                raise UsageError(problem)
        self.types.update(found)

    def backends(self) -> list[str]:
        """Every backend in the build, whether or not it loads here."""
        registered: dict[str, Handle] = {}
        with suppress(DeviceUnavailable):
            registered = self._registries
        return sorted({*self.build.backends, *registered} - {RPC})

    def registry(self, backend: str) -> Handle:
        """Raises DeviceUnavailable if the backend does not start."""
        if backend in self._registries:
            return self._registries[backend]
        paths = self.build.backends.get(backend, [])
        errors = [
            f"{path.name} does not load: {self._errors[path]}" for path in paths if path in self._errors
        ]
        raise DeviceUnavailable(errors[0] if errors else "it found no device, or libggml could not start it")

    @cached_property
    def _registries(self) -> dict[str, Handle]:
        """Reading this starts the backends, which then no longer look at the environment."""
        api, main = self.api, self.build.main
        if main in self._errors:
            raise DeviceUnavailable(f"{main.name} does not load: {self._errors[main]}")
        try:
            linked = [api.backend_reg_get(index) for index in range(api.backend_reg_count())]
            found = {backend_name(text(api.backend_reg_name(handle))): handle for handle in linked}
            for backend, paths in self.build.backends.items():
                if backend not in (*found, RPC) and (handle := self._load_best(paths)):
                    found[backend] = handle
        except MissingSymbol as missing:
            raise UsageError(f"{missing}: gate needs a version that has the backend registry") from None
        self._refuse_other_builds()
        return found

    def _load_best(self, paths: list[Path]) -> Handle | None:
        """Choose as llama.cpp does: the variant that scores itself highest, else one that has no score."""
        modules = {path: self._opened.get(path) for path in paths}
        scores = {
            path: module.ggml_backend_score() if hasattr(module, "ggml_backend_score") else 0.5
            for path, module in modules.items()
            if module and hasattr(module, "ggml_backend_init")
        }
        best = max(scores, key=scores.__getitem__, default=None)
        return self.api.backend_load(os.fsencode(best)) if best and scores[best] > 0 else None

    def _refuse_other_builds(self) -> None:
        with suppress(AttributeError, psutil.Error):  # macOS does not list a process's libraries
            for mapped in psutil.Process().memory_maps():
                path = Path(mapped.path)
                if is_ggml_library(path) and path not in self._opened:
                    raise InfrastructureError(f"this build loads {path}, which is not part of it")
