"""The project under test: its root, its settings, its suite, and its .gate folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gate.engine.errors import UsageError
from gate.engine.records import Code
from gate.runners.config import uncommitted
from gate.runners.config.load import read_config
from gate.runners.config.schema import Config
from gate.runners.config.uncommitted import with_uncommitted
from gate.runners.system.git import describe_commit, top_level

# The modules of the suites that come with gate.
BUNDLED = "gate.kernels.suite"
GGML = "gate.runners.backends.ggml.suite"  # takes the build's folder after a colon

CONFIG_FILE = "gate.toml"
SUITE_FILE = "gate_suite.py"
STATE_FOLDER = ".gate"
PRODUCTS_FILE = "products.json"
SOURCE_BACKENDS = {
    ".cu": "cuda",
    **dict.fromkeys((".comp", ".glsl", ".spv"), "vulkan"),
    ".hip": "rocm",
    ".metal": "metal",
    ".cl": "opencl",
    ".wgsl": "webgpu",
}


def find_root(start: Path) -> Path:
    """The nearest folder with gate's files, up to the top of the repository. Outside one, here."""
    top = top_level(start)
    for folder in (start, *start.parents):
        if (folder / CONFIG_FILE).exists() or (folder / SUITE_FILE).exists() or folder == top:
            return folder
        if top is None:
            break
    return start


@dataclass(frozen=True)
class Project:
    root: Path
    config: Config
    origin: Path | None = None  # for a temporary checkout, the working tree's root
    borrowed: bool = False  # that checkout has files of the working tree

    @classmethod
    def containing(cls, folder: Path) -> "Project":
        root = find_root(folder.resolve())
        return cls(root, read_config(root / CONFIG_FILE))

    @property
    def home(self) -> Path:
        """The folder that holds .gate."""
        return self.origin or self.root

    @property
    def cases(self) -> Path:
        return self.home / STATE_FOLDER / "cases"

    def describe_code(self, files: dict[str, str]) -> Code:
        """In a temporary checkout, whatever differs from the commit was made by its own build."""
        code = describe_commit(self.root, files)
        if self.origin:
            return code.model_copy(update={"dirty": self.borrowed})
        return with_uncommitted(code, self.sources) if code.commit else code

    @contextmanager
    def noting_products(self) -> Iterator[None]:
        """Remember the files that the enclosed steps write, so that no run takes them for sources."""
        if self.origin:
            yield
            return
        before = uncommitted.stamps(self.root)
        try:
            yield
        finally:
            sources = self.sources
            if (products := sources.products_since(before)) != sources.products:
                with suppress(OSError):  # they then count as sources, which is the safe side
                    uncommitted.write_products(self.make_state_folder() / PRODUCTS_FILE, products)

    @property
    def sources(self) -> uncommitted.Sources:
        products = uncommitted.read_products(self.home / STATE_FOLDER / PRODUCTS_FILE)
        return uncommitted.Sources(self.root, self.config, products)

    def make_state_folder(self) -> Path:
        return make_state_folder(self.home)

    def suite(self, named: Path | None = None) -> str | None:
        """The absolute path of the suite named, else of the project's own.

        A project with test commands needs none. One with neither gets the bundled module.
        """
        if named is not None:
            if named.is_dir() and _holds_libggml(named):
                raise UsageError(f"{named} is a libggml build, not a suite file: use --ggml {named}")
            if not named.is_file():
                problem = "a folder, not a suite file" if named.is_dir() else "not there"
                raise UsageError(f"{named} is {problem}")
            if named.suffix in SOURCE_BACKENDS:
                raise UsageError(
                    f"{named} is a kernel's source, not a suite: declare it in {SUITE_FILE}, "
                    "which `gate init` drafts, and choose among kernels with -k"
                )
            return str(named.resolve())
        if self.config.ggml:
            return ggml_suite(self.root / self.config.ggml)
        path = self.root / (self.config.suite or SUITE_FILE)
        if self.config.suite or path.exists():
            return str(path.resolve())
        return None if self.config.test else BUNDLED

    def is_replaced_by(self, suite: str | None, *, commands: bool) -> bool:
        """Whether running this suite, with or without the test commands, leaves out some of its tests."""
        return self.suite() not in (None, BUNDLED, suite) or bool(self.config.test and not commands)

    def portable_name(self, suite: str) -> str:
        """How records name a suite: by its path from the root."""
        module, _, argument = suite.partition(":")
        if module == GGML:
            inside = Path(argument).is_relative_to(self.root)
            return f"{GGML}:{self.portable_name(argument) if inside else Path(argument).name}"
        return Path(os.path.relpath(suite, self.root)).as_posix() if Path(suite).is_absolute() else suite


def _holds_libggml(folder: Path) -> bool:
    from gate.runners.backends.ggml.build import find_build  # its package loads NumPy

    try:
        find_build(folder)
    except UsageError:
        return False
    return True


def ggml_suite(folder: Path) -> str:
    """The suite that tests a libggml build. The folder need not exist yet: a build step may make it."""
    return f"{GGML}:{folder.resolve()}"


def make_state_folder(root: Path) -> Path:
    """Create .gate. It has a .gitignore of its own, so that running gate never dirties a checkout."""
    folder = root / STATE_FOLDER
    folder.mkdir(exist_ok=True)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text("*\n")
    return folder
