"""Makes each Python that starts in a checkout import that checkout's code.

An editable install points at the working tree, so base and head would both load it. This folder comes
first on PYTHONPATH. The project's own interpreter runs this file, so it imports nothing of gate.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

OUTSIDE = "comes from outside the checkout"
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
INSTALLED = {"site-packages", "dist-packages"}
_SOURCE_FOLDERS = (".", "src", "python")
_INSTALLED_BY_MISTAKE = {"test", "tests", "examples", "benchmarks", "docs", "scripts"}


class _OutsideImportError(ImportError):
    # Python and gate each import this file, so the class exists twice, and is known by this attribute.
    outside_the_checkout = True


def was_refused(error: BaseException | None) -> bool:
    """Whether an import from outside the checkout led to this error. The project may have wrapped it."""
    seen = set()
    while error is not None and id(error) not in seen:
        if hasattr(error, "outside_the_checkout"):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def refusal_in(traceback: str) -> str:
    """The message of a refused import that a command's test printed, found by the error's type."""
    return traceback.partition(f"{_OutsideImportError.__name__}: ")[2].partition("\n")[0]


def counterpart(path: Path, checkout: Path, working_tree: Path) -> Path | None:
    """Where the checkout has this, if it is the project's code in the working tree or another checkout."""
    path = path.resolve()
    side, scratch = checkout.parents[:2]
    if path.is_relative_to(side):
        return None
    if path.is_relative_to(scratch):
        return checkout.joinpath(*path.relative_to(scratch).parts[2:])
    if not path.is_relative_to(working_tree):
        return None
    if is_installed(inside := path.relative_to(working_tree), working_tree):
        return None
    moved = checkout / inside
    return None if moved.resolve() == path else moved  # an asset is linked, and so is the same file


def is_installed(inside: Path, root: Path) -> bool:
    """Whether a path from the root leads into an environment, such as .venv."""
    folders = [root / folder for folder in (inside, *inside.parents)][:-1]
    has_a_mark = any((folder / mark).exists() for folder in folders for mark in _ENVIRONMENT_MARKS)
    return has_a_mark or not INSTALLED.isdisjoint(inside.parts)


def normalised(name: str) -> str:
    """A package's name, as its .dist-info folder spells it."""
    return name.lower().replace("-", "_").replace(".", "_")


def name_of(dist_info: Path) -> str:
    return normalised(dist_info.name.partition("-")[0])


def source_of(dist_info: Path) -> tuple[Path | None, bool]:
    """The folder that pip installed a package from, unless it was a wheel, and whether it is editable."""
    if not (direct_url := dist_info / "direct_url.json").exists():
        return None, False
    import json
    from urllib.parse import unquote

    source = json.loads(direct_url.read_text())
    if "dir_info" not in source:
        return None, False
    folder = Path(unquote(source["url"]).removeprefix("file://"))
    return folder.resolve(), bool(source["dir_info"].get("editable"))


class ProjectPackages:
    """Tells the project's installs from those of other projects."""

    def __init__(self, names: list[str], roots: list[Path]) -> None:
        self._names, self._roots = names, roots

    def owns(self, dist_info: Path) -> bool:
        """A name may be computed, or differ as a nightly's does. So a package with our modules counts too."""
        if name_of(dist_info) in self._names:
            return True
        if not (top_level := dist_info / "top_level.txt").exists():
            return False
        for package in set(top_level.read_text("utf-8").split()) - _INSTALLED_BY_MISTAKE:
            if ours := _modules(package, self._roots):
                clone, is_editable = source_of(dist_info)
                theirs = _modules(package, [clone if clone and is_editable else dist_info.parent])
                if 2 * len(ours & theirs) > len(theirs):
                    return True
        return False


def _modules(package: str, roots: list[Path]) -> set[str]:
    """The package's own modules and subpackages."""
    folders = (root / name / package for root in roots for name in _SOURCE_FOLDERS)
    files = (file for folder in folders if folder.is_dir() for file in folder.iterdir())
    return {file.name for file in files if file.suffix == ".py" or (file / "__init__.py").exists()}


class _Redirect:
    def __init__(self, checkout: Path, working_tree: Path, packages: ProjectPackages) -> None:
        self._checkout, self._working_tree, self._packages = checkout, working_tree, packages
        self._copied: dict[str, set[str]] = {}
        sites = [Path(entry) for entry in sys.path if Path(entry).name in INSTALLED]
        direct = (url.parent for site in sites for url in site.glob("*.dist-info/direct_url.json"))
        sources = map(source_of, filter(packages.owns, direct))
        self._editable = [folder for folder, is_editable in sources if folder and is_editable]

    def moved(self, location: str) -> str:
        return str(counterpart(Path(location), self._checkout, self._working_tree) or location)

    def find_spec(self, name: str, path: list[str] | None = None, target: None = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "gate":
            return None
        others = (f for f in sys.meta_path if id(f) != id(self) and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None:
            return None
        folders = spec.submodule_search_locations
        moved = None if folders is None else [self.moved(folder) for folder in folders]
        if not (spec.has_location and spec.origin):
            if moved != (folders and list(folders)):
                spec.submodule_search_locations = moved
            return spec
        if path is None and name in self._installed_copies(spec.origin):
            advice = "install it with pip's --editable"
            raise _OutsideImportError(f"{name} {OUTSIDE}: it is an installed copy; {advice}")
        if (origin := self.moved(spec.origin)) == spec.origin:
            if path is None and self._is_in_another_clone(Path(origin)):
                advice = "install this clone with pip's --editable"
                raise _OutsideImportError(f"{name} {OUTSIDE}: it is installed from another clone; {advice}")
            return spec
        if not Path(origin).exists():
            advice = "add its build step"
            raise _OutsideImportError(f"{name} {OUTSIDE}, which has no {Path(origin).name}; {advice}")
        return spec_from_file_location(name, origin, submodule_search_locations=moved)

    def _installed_copies(self, origin: str) -> set[str]:
        """The top-level names of the project's copies in the site-packages that holds this file."""
        site = next((folder for folder in Path(origin).parents if folder.name in INSTALLED), None)
        if site and str(site) not in self._copied:
            records = [info / "RECORD" for info in site.glob("*.dist-info") if self._is_copy(info)]
            lines = [line for file in records if file.exists() for line in file.read_text().splitlines()]
            self._copied[str(site)] = {line.split("/")[0].split(".")[0] for line in lines}
        return self._copied.get(str(site), set())

    def _is_copy(self, dist_info: Path) -> bool:
        """A wheel or an index leaves no trace of its source, so its copy is known by its name or modules."""
        folder, is_editable = source_of(dist_info)
        if is_editable:
            return False
        if folder and self.moved(str(folder)) != str(folder):
            return True
        return self._packages.owns(dist_info) and not self._is_on_this_side(folder or dist_info)

    def _is_in_another_clone(self, origin: Path) -> bool:
        for clone in self._editable:
            path = origin.resolve()
            if path.is_relative_to(clone) and not path.is_relative_to(self._working_tree):
                return not (self._is_on_this_side(path) or is_installed(path.relative_to(clone), clone))
        return False

    def _is_on_this_side(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self._checkout.parent)


def packages_in(variables: Mapping[str, str]) -> ProjectPackages:
    """The packages of the checkout that these variables are for."""
    checkout = Path(variables["GATE_CHECKOUT"])
    roots = [checkout, checkout / variables.get("GATE_PROJECT_FOLDER", "")]
    return ProjectPackages(variables.get("GATE_PACKAGES", "").split(), roots)


def _start() -> None:
    checkout, working_tree = Path(os.environ["GATE_CHECKOUT"]), Path(os.environ["GATE_WORKING_TREE"])
    redirect = _Redirect(checkout, working_tree, packages_in(os.environ))
    here = str(Path(__file__).parent)
    # The working tree's folders stay, last, so that a module which only it has is refused with the cause.
    entries = [entry for entry in sys.path if entry != here]
    sys.path[:] = dict.fromkeys([*(entry and redirect.moved(entry) for entry in entries), *entries])
    sys.meta_path.insert(0, redirect)  # type: ignore[arg-type]
    if (shadowed := PathFinder.find_spec("sitecustomize")) and shadowed.loader:
        shadowed.loader.exec_module(module_from_spec(shadowed))


if __name__ == "sitecustomize" and "GATE_CHECKOUT" in os.environ:
    _start()
