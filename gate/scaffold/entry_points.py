"""Finding a Python project's autograd functions and the functions that launch its Triton kernels.

The code is parsed and never imported. The results only go into drafts, so names are resolved loosely.
"""

import ast
import keyword
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath

_REFERENCE = re.compile(r"_?(?:(?:naive|ref|reference|torch)_(\w+)|(\w+)_(?:naive|ref|reference|torch))")
WORTH_PARSING = re.compile(r"triton|autograd|\bdef \w{0,80}(naive|ref|torch)")
_NOT_THE_LIBRARY = re.compile(r"tests?|testing|bench(mark)?s?|test_.*|.*_test|conftest|setup")
_ONE_PASS = re.compile(r"(^|_)(fwd|bwd|forward|backward)(_|$)")
_WRAPPER_WORDS = {"function", "func", "fn", "triton", "fwd", "forward"}
_ALGORITHM_WORDS = {"fused", "chunk", "recurrent", "parallel", "flash", "fast"}


@dataclass(frozen=True)
class Module:
    folder: str  # from the project's root: where Python must look for it, such as "src"
    name: str
    is_package: bool
    is_library: bool  # and not a test or a benchmark
    imports: dict[str, tuple[str, str]]  # by local name: the module that it comes from, and its name there


@dataclass(frozen=True, eq=False)
class Definition:
    """A function or class at the top of a module."""

    module: Module
    name: str
    function: ast.FunctionDef | None  # of an autograd function, its `forward`
    takes_context: bool
    is_autograd: bool
    has_backward: bool
    is_jit: bool
    launches: bool  # it has a call of the form `kernel[grid](...)`
    uses: frozenset[str]  # names, and attributes such as "ops.softmax"

    @property
    def full_name(self) -> str:
        return f"{self.module.name}.{self.name}"


@dataclass(frozen=True)
class EntryPoint:
    definition: Definition
    backward: bool
    uses_triton: bool
    reference: Definition | None  # a guess from its name


def entry_points(texts: Iterable[tuple[str, str]], paths: set[str]) -> list[EntryPoint]:
    """The most promising come first. `texts` has each Python file's path and text, and `paths` every file."""
    by_name: dict[str, list[Definition]] = {}
    exported: set[str] = set()
    for path, text in texts:
        if (tree := _parse(text)) and (module := _module(PurePosixPath(path), tree, paths)):
            for definition in _definitions(module, tree):
                by_name.setdefault(definition.name, []).append(definition)
            exported.update(_exports(module, tree))
    everything = [definition for namesakes in by_name.values() for definition in namesakes]
    used = {
        each: [other for name in each.uses for other in _resolve(name, each.module, by_name)]
        for each in everything
        if each.module.is_library
    }
    references = [each for each in everything if _REFERENCE.fullmatch(each.name) and not each.launches]
    found = [
        EntryPoint(
            definition,
            backward,
            uses_triton=any(each.is_jit for each in _reachable([definition], used)),
            reference=_reference(definition, references),
        )
        for definition, backward in _public(used, exported).items()
    ]
    return sorted(found, key=_rank)


def _rank(entry: EntryPoint) -> tuple[bool, bool, bool, int, str]:
    """Lone passes, private modules and plain PyTorch come last, and deep modules after shallow ones."""
    name = entry.definition.full_name
    is_one_pass = bool(_ONE_PASS.search(entry.definition.name))
    return is_one_pass, "._" in name, not entry.uses_triton, name.count("."), name


def _public(used: Mapping[Definition, list[Definition]], exported: set[str]) -> dict[Definition, bool]:
    """Each entry point, and whether it has a backward pass."""
    classes = [each for each in used if each.is_autograd]
    helpers = _reachable(classes, used)
    public, wrapped = {}, set()
    for each in used:
        if each.is_autograd or each.is_jit or each.name.startswith("_") or not each.function:
            continue
        # A class's own wrapper is what users call, and has the defaults.
        applied = [other for other in used[each] if other.is_autograd and f"{other.name}.apply" in each.uses]
        own = [other for other in applied if other.module is each.module]
        is_only_a_helper = each in helpers and (each.name not in exported or _ONE_PASS.search(each.name))
        if own and each.function.args.args:
            public[each] = all(other.has_backward for other in own)
            wrapped.update(own)
        elif not is_only_a_helper and _launches(each, used):
            public[each] = False
    alone = [each for each in classes if each not in wrapped and not each.name.startswith("_")]
    return public | {each: each.has_backward for each in alone}


def _launches(function: Definition, used: Mapping[Definition, list[Definition]]) -> bool:
    """Whether it launches a kernel, itself or through a private function."""
    callers = [function, *(other for other in used[function] if other.name.startswith("_"))]
    return any(caller.launches and any(other.is_jit for other in used.get(caller, ())) for caller in callers)


def _reachable(starts: list[Definition], used: Mapping[Definition, list[Definition]]) -> set[Definition]:
    seen, waiting = set(starts), list(starts)
    while waiting:
        new = set(used.get(waiting.pop(), ())) - seen
        seen |= new
        waiting += new
    return seen


def _resolve(name: str, module: Module, by_name: Mapping[str, list[Definition]]) -> list[Definition]:
    first, _, attribute = name.partition(".")
    if own := [each for each in by_name.get(name, ()) if each.module is module]:
        return own
    if first not in module.imports:
        return []
    origin, original = module.imports[first]
    namesakes = by_name.get(attribute or original, [])
    origin = f"{origin}.{original}".strip(".") if attribute else origin
    # A package may pass on a name from any module below it.
    exact = [each for each in namesakes if each.module.name == origin]
    return exact or [each for each in namesakes if each.module.name.startswith(f"{origin}.")]


def _reference(entry: Definition, references: list[Definition]) -> Definition | None:
    """The nearest function whose name is the entry point's, but for words that say how it computes."""
    package = entry.module.name.split(".")
    for ignored in (_WRAPPER_WORDS, _WRAPPER_WORDS | _ALGORITHM_WORDS | set(words(package[0]))):
        wanted = _subject(entry.name, ignored)
        matches = [
            each
            for each in references
            if each is not entry and wanted and _subject(_referred_to(each.name), ignored) == wanted
        ]
        if matches:
            return max(matches, key=lambda each: len(set(package) & set(each.module.name.split("."))))
    return None


def _referred_to(name: str) -> str:
    return _REFERENCE.sub(r"\1\2", name)


def _subject(name: str, ignored: set[str]) -> str:
    return "".join(word for word in words(name) if word not in ignored)


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """The words of a name in snake case or camel case."""
    snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?=[A-Z][a-z])", "_", name).lower()
    return tuple(re.findall(r"[a-z0-9]+", snake_case))


def _parse(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as invalid escapes
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _module(path: PurePosixPath, tree: ast.Module, paths: set[str]) -> Module | None:
    """None for a file that no import statement can name."""
    folder = next((parent for parent in path.parents if _holds_packages(parent, paths)), PurePosixPath())
    parts = path.relative_to(folder).with_suffix("").parts
    names = parts[:-1] if path.stem == "__init__" else parts
    if not names or not all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        return None
    imports: dict[str, tuple[str, str]] = {}
    for node in _statements(tree.body):
        if isinstance(node, ast.ImportFrom):
            above = parts[: -node.level] if node.level else ()
            origin = ".".join([*above, *filter(None, [node.module])])
            imports |= {alias.asname or alias.name: (origin, alias.name) for alias in node.names}
        elif isinstance(node, ast.Import):
            imports |= {alias.asname or alias.name: ("", alias.name) for alias in node.names}
    is_library = not any(_NOT_THE_LIBRARY.fullmatch(part) for part in path.with_suffix("").parts)
    return Module(str(folder), ".".join(names), path.stem == "__init__", is_library, imports)


def _holds_packages(folder: PurePosixPath, paths: set[str]) -> bool:
    if str(folder / "__init__.py") in paths:
        return False
    is_project = any(str(folder / name) in paths for name in ("pyproject.toml", "setup.py"))
    return is_project or folder.name in ("src", "python")


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A module's statements, with those under `if HAS_TRITON:` or `try:`."""
    waiting = body[::-1]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.If | ast.Try):
            waiting += [*node.body, *node.orelse][::-1]
        else:
            yield node


def _exports(module: Module, tree: ast.Module) -> Iterator[str]:
    if module.is_package:
        yield from (original for _, original in module.imports.values())
    for node in tree.body:
        if isinstance(node, ast.Assign) and _dotted(node.targets[0]) == "__all__":
            yield from (str(item.value) for item in ast.walk(node.value) if isinstance(item, ast.Constant))


def _definitions(module: Module, tree: ast.Module) -> Iterator[Definition]:
    named = {n.name: n for n in _statements(tree.body) if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    for name, node in named.items():
        bases = [_imported(base, module) for base in getattr(node, "bases", ())]
        is_autograd = any(re.search(r"\bautograd(\.function)?\.Function$", base) for base in bases)
        if isinstance(node, ast.ClassDef) and not is_autograd:
            continue
        methods = {each.name: each for each in node.body if is_autograd and isinstance(each, ast.FunctionDef)}
        decorators = [_imported(getattr(each, "func", each), module) for each in node.decorator_list]
        is_jit = any(re.fullmatch(r"triton\.(\w+\.)*jit", decorator) for decorator in decorators)
        inside = [] if is_jit else list(ast.walk(node))
        yield Definition(
            module,
            name,
            node if isinstance(node, ast.FunctionDef) else methods.get("forward"),
            takes_context=is_autograd and "setup_context" not in methods,
            is_autograd=is_autograd,
            has_backward="backward" in methods,
            is_jit=is_jit,
            launches=any(isinstance(n, ast.Call) and isinstance(n.func, ast.Subscript) for n in inside),
            uses=frozenset(_dotted(n) for n in inside if isinstance(n, ast.Name | ast.Attribute)),
        )


def _dotted(node: ast.expr) -> str:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    return ".".join([node.id, *attributes]) if isinstance(node, ast.Name) else ""


def _imported(node: ast.expr, module: Module) -> str:
    """The full name behind one that the module may have imported under another."""
    first, dot, rest = _dotted(node).partition(".")
    return ".".join(module.imports.get(first, ("", first))).strip(".") + dot + rest
