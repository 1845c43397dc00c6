"""Which folder may import which, however the import is spelt."""

import ast
import pkgutil
import tomllib
from importlib.util import resolve_name

import pytest

import gate
from tests.support import toolchains

API = "the public API"
ANYTHING = "a module that is named at run time"
MAY_IMPORT = {
    "reference": set(),
    "engine": {"reference"},
    "kernels": {"engine", API},  # they are declared as anyone's kernels are
    "runners": {"engine", "reference"},
    "db": {"engine"},
}
# Runners load the bundled kernels by name, as they load any suite.
BY_NAME = {"runners/suites.py": {"kernels"}, "runners/worker/loading.py": {"kernels", ANYTHING}}

PARTS = {
    *MAY_IMPORT,
    *(module.name for module in pkgutil.iter_modules([str(toolchains.REPOSITORY / "gate")])),
}
CHECKOUT_ONLY = {*MAY_IMPORT, "tests", "benchmarks", "examples"}  # no installed gate has these names
IMPORTERS = {"import_module", "__import__", "run_module", "resolve_name"}


def statements(tree, package):
    """The dotted names that import statements reach, at any depth, and that follow an `import gate`."""
    aliases = {"gate"} | {
        node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.name == "gate"
    }
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                start = resolve_name("." * level + (module or ""), package)
                yield from (f"{start}.{alias.name}" for alias in names)
            case ast.Attribute(value=ast.Name(id=name), attr=attribute) if name in aliases:
                yield f"gate.{attribute}"


def part_of(name):
    """None for another's module, and for the top package alone, which loads nothing until it is asked."""
    top, part, *_ = (*name.split("."), "")
    if top != "gate":
        return f"{top} without gate" if top in CHECKOUT_ONLY else None
    return part if part in PARTS else API if part in (*gate.__all__, "*") else None


def by_name(tree):
    """The parts that strings name. A call that imports must say at least which part it imports from."""
    for node in ast.walk(tree):
        match node:
            case ast.Constant(value=str(text)) if text.startswith("gate."):
                yield part_of(text.partition(":")[0])
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in IMPORTERS:
                match node.args:
                    case [ast.Constant(value=text), *_] if text != "gate" and text[0] != ".":
                        yield part_of(text)
                    case [ast.JoinedStr(values=[ast.Constant(value=text), *_]), *_] if text.count(".") > 1:
                        yield part_of(text)
                    case _:
                        yield ANYTHING


def forbidden(name, source):
    """The parts that this file reaches and must not."""
    folders, tree = name.split("/")[:-1], ast.parse(source)
    imported = set(map(part_of, statements(tree, ".".join(["gate", *folders]))))
    named = set(by_name(tree)) - BY_NAME.get(name, set())
    return (imported | named) - {None, folders[0], *MAY_IMPORT[folders[0]]}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_go_one_way(folder):
    files = {
        path.relative_to(toolchains.REPOSITORY).as_posix(): path.read_text()
        for path in (toolchains.REPOSITORY / folder).rglob("*.py")
    }

    assert files
    assert {name: parts for name, source in files.items() if (parts := forbidden(name, source))} == {}


def test_every_installed_folder_has_a_rule():
    settings = tomllib.loads((toolchains.REPOSITORY / "pyproject.toml").read_text())

    assert set(settings["tool"]["setuptools"]["package-dir"].values()) == {"gate", *MAY_IMPORT}


@pytest.mark.parametrize(
    ("name", "source", "part"),
    [
        ("reference/a.py", "import gate.engine.cases", "engine"),
        ("engine/a.py", "from gate.runners.git import git", "runners"),
        ("engine/a.py", "from gate import db", "db"),
        ("engine/a.py", "from .. import db", "db"),
        ("engine/ops/__init__.py", "from ...runners import git", "runners"),
        ("db/a.py", "def late():\n    from gate.reports import documents", "reports"),
        ("db/a.py", "if TYPE_CHECKING:\n    from gate.reference.floats import Array", "reference"),
        ("db/a.py", "import gate\ngate.cli.main()", "cli"),
        ("kernels/a.py", "from gate.reference import matmul", "reference"),
        ("kernels/a.py", "import gate as top\ntop.runners", "runners"),
        ("reference/a.py", "from gate import Case", API),
        ("engine/a.py", "from gate import *", API),
        ("runners/a.py", "import gate\ngate.kernel", API),
        ("runners/a.py", "SUITE = 'gate.kernels.suite'", "kernels"),
        ("runners/suites.py", "import gate.kernels.suite", "kernels"),
        ("runners/a.py", "importlib.import_module('gate.db.runs')", "db"),
        ("runners/a.py", "__import__(f'gate.service.{name}')", "service"),
        ("runners/a.py", "import_module(f'gate.{name}')", ANYTHING),
        ("runners/a.py", "import_module('.db', 'gate')", ANYTHING),
        ("runners/a.py", "import_module(name)", ANYTHING),
        ("runners/a.py", "from engine import cases", "engine without gate"),
        ("engine/a.py", "from tests import rigs", "tests without gate"),
    ],
)
def test_a_wrong_import_is_caught(name, source, part):
    assert forbidden(name, source) == {part}


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("engine/ops/a.py", "from . import base\nfrom .. import cases\nfrom ...reference import floats"),
        ("kernels/a.py", "import gate\nfrom gate import Case\ngate.kernel"),
        ("runners/a.py", "import gate\ngate.__file__, 'gate.toml'"),
        ("runners/a.py", "import_module('cupy'), import_module(f'gate.runners.backends.{name}')"),
    ],
)
def test_a_right_import_is_allowed(name, source):
    assert not forbidden(name, source)
