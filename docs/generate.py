"""Write the reference pages that come from the code. `make docs` runs this.

Each page keeps its prose above MARKER, and everything below that line is replaced.
"""

import ast
import dataclasses
import inspect
import io
import json
import textwrap
import tokenize
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import typer
from pydantic import BaseModel, TypeAdapter

import gate
import gate.ggml
from gate.cli import app
from gate.engine.records import Run
from gate.runners.config.schema import Config

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs/reference"
MARKER = "<!-- `make docs` writes the rest of this page from the code. -->"
COMMON_FROM = 3  # an option that this many commands share is described once
SCALARS = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "datetime": "timestamp"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


# Descriptions in the source


@cache
def parse(path: Path) -> tuple[ast.Module, dict[int, str]]:
    """A file's syntax tree, and the comment that ends each line of code."""
    source = path.read_text()
    comments = {
        token.start[0]: token.string.removeprefix("#").strip()
        for token in tokenize.generate_tokens(io.StringIO(source).readline)
        if token.type == tokenize.COMMENT and not token.line.lstrip().startswith("#")
    }
    return ast.parse(source), comments


def field_descriptions(model: type) -> dict[str, str]:
    """The string below each field, else its trailing comment. A subclass's replaces its parent's."""
    descriptions = {}
    for cls in reversed(model.__mro__):
        if not cls.__module__.startswith("gate."):
            continue
        tree, comments = parse(Path(inspect.getfile(cls)))
        body = next(n.body for n in tree.body if isinstance(n, ast.ClassDef) and n.name == cls.__name__)
        for field, below in pairwise([*body, None]):
            if not isinstance(field, ast.AnnAssign):
                continue
            lines = range(field.lineno, (field.end_lineno or field.lineno) + 1)
            text = " ".join(comments[line] for line in lines if line in comments)
            if isinstance(below, ast.Expr):
                text = ast.literal_eval(below.value)
            if text:
                descriptions[ast.unparse(field.target)] = text
    return descriptions


def literal_aliases() -> Iterator[tuple[str, dict[str, str]]]:
    """Each of the engine's `Literal` aliases that has a comment for each of its values."""
    for path in sorted(ROOT.glob("engine/**/*.py")):
        tree, comments = parse(path)
        for alias in tree.body:
            if isinstance(alias, ast.Assign) and ast.unparse(alias.value).startswith("Literal["):
                values = [node for node in ast.walk(alias.value) if isinstance(node, ast.Constant)]
                if len({node.lineno for node in values} & comments.keys()) == len(values):
                    meanings = {str(node.value): comments[node.lineno] for node in values}
                    yield ast.unparse(alias.targets[0]), meanings


# Commands


def commands(group: Any, name: str) -> Iterator[tuple[str, Any]]:
    for word, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} {word}")
        else:
            yield f"{name} {word}", command


def is_option(parameter: Any) -> bool:
    return bool(parameter.opts[0].startswith("-"))


def parameter_row(parameter: Any) -> tuple[str, str]:
    notes = [parameter.help or ""]
    if is_option(parameter):
        flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
        usage = f"{flags} {parameter.metavar or ''}".strip()
        if parameter.required:
            notes.append("Required.")
    else:
        usage = parameter.metavar or parameter.name.upper()
    default = parameter.default
    if parameter.secondary_opts:
        notes.append(f"Default: `{(parameter.opts if default else parameter.secondary_opts)[0]}`.")
    elif parameter.show_default and default not in (None, "") and default is not False:
        notes.append(f"Default: `{getattr(default, 'value', default)}`.")
    if parameter.envvar:
        notes.append(f"Variable: `{parameter.envvar}`.")
    return f"`{usage}`", " ".join(notes)


def commands_page() -> Iterator[str]:
    every = dict(commands(typer.main.get_command(app), "gate"))
    rows = {name: [parameter_row(p) for p in cmd.params if not p.hidden] for name, cmd in every.items()}
    uses = Counter(row for listed in rows.values() for row in listed if row[0].startswith("`-"))
    # Where commands describe one option differently, the commonest description is the shared one.
    common = {usage: text for (usage, text), count in reversed(uses.most_common()) if count >= COMMON_FROM}
    yield "## Common options"
    yield table(["Option", "Meaning"], sorted(common.items()))
    for name, command in every.items():
        arguments = [parameter_row(p)[0].strip("`") for p in command.params if not is_option(p)]
        yield f"## {name}"
        if arguments:
            yield f"`{name} {' '.join(arguments)}`"
        yield inspect.cleandoc(command.help)
        shared = [row for row in rows[name] if row in common.items()]
        if specific := [row for row in rows[name] if row not in shared and row[1].strip()]:
            yield table(["Argument", "Meaning"], specific)
        if shared:
            yield "Common options: " + ", ".join(usage for usage, _ in shared)


# gate.toml and the run file


def is_model(hint: Any) -> bool:
    return inspect.isclass(hint) and (dataclasses.is_dataclass(hint) or issubclass(hint, BaseModel))


def fields(model: Any) -> dict[str, tuple[Any, Any]]:
    """The type and default of each stored field. A required field's default is `...`."""
    if dataclasses.is_dataclass(model):
        hints = get_type_hints(model)
        return {field.name: (hints[field.name], ...) for field in dataclasses.fields(model)}
    return {
        name: (field.annotation, ... if field.is_required() else field.get_default(call_default_factory=True))
        for name, field in model.model_fields.items()
        if not field.exclude
    }


def types_within(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in get_args(hint):
        yield from types_within(argument)


def type_name(hint: Any, links: dict[Any, str]) -> str:
    """`links` has the text for each model and `Literal` that has a section of its own."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return type_name(arguments[0], links)
    if origin is Literal:
        return links.get(frozenset(arguments)) or ", ".join(f"`{value}`" for value in arguments)
    names = [type_name(argument, links) for argument in arguments if argument is not ...]
    if origin in (Union, UnionType):
        return " or ".join(filter(None, names))
    if origin is tuple and ... not in arguments:
        return f"[{', '.join(names)}]"
    if origin in (list, tuple, dict):
        items = f"{names[-1]}s" if names[-1] in SCALARS.values() else names[-1]
        return f"map of {items}" if origin is dict else f"list of {items}"
    return links[hint] if hint in links else SCALARS[hint.__name__]


def link(title: str) -> str:
    anchor = title.strip("`[]").replace(".", "").lower()
    return f"[{title}](#{anchor})"


def toml_tables(model: Any, path: str = "") -> Iterator[tuple[Any, str]]:
    """The model of each table inside this one, and the table's header in gate.toml."""
    for key, (hint, _) in fields(model).items():
        for inner in filter(is_model, types_within(hint)):
            yield inner, f"`[[{path}{key}]]`" if get_origin(hint) is list else f"`[{path}{key}]`"
            yield from toml_tables(inner, f"{path}{key}.")


def toml_default(default: Any) -> str:
    if default is ...:
        return "required"
    if default in (None, "", [], {}) or isinstance(default, BaseModel):
        return ""
    return f"`{default:g}`" if isinstance(default, float) else f"`{json.dumps(default)}`"


def gate_toml_page() -> Iterator[str]:
    titles = dict(toml_tables(Config))
    links = {model: link(title) for model, title in titles.items()} | {NoneType: ""}
    for model, title in {Config: "Top-level keys", **titles}.items():
        descriptions = field_descriptions(model)
        rows = [
            (f"`{key}`", type_name(hint, links), toml_default(default), descriptions.get(key, ""))
            for key, (hint, default) in fields(model).items()
        ]
        yield f"## {title}"
        yield inspect.cleandoc(model.__doc__ or "")
        yield table(["Key", "Type", "Default", "Meaning"], rows)


def run_file_page() -> Iterator[str]:
    models, hints = [Run], []
    for model in models:  # the list grows as the records inside each one are found
        hints += [inner for hint, _ in fields(model).values() for inner in types_within(hint)]
        models += [hint for hint in dict.fromkeys(filter(is_model, hints)) if hint not in models]
    literals = [set(get_args(hint)) for hint in hints if get_origin(hint) is Literal]
    aliases = {name: meanings for name, meanings in literal_aliases() if meanings.keys() in literals}
    links: dict[Any, str] = {model: link(model.__name__) for model in models}
    links |= {frozenset(meanings): link(name) for name, meanings in aliases.items()} | {NoneType: "null"}
    for model in models:
        descriptions = field_descriptions(model)
        rows = [
            (f"`{name}`", type_name(hint, links), descriptions.get(name, ""))
            for name, (hint, _) in fields(model).items()
        ]
        yield f"## {model.__name__}"
        yield inspect.cleandoc(model.__doc__ or "")
        yield table(["Field", "Type", "Meaning"], rows)
    for name, meanings in aliases.items():
        yield f"## {name}"
        yield table(["Value", "Meaning"], [(f"`{value}`", text) for value, text in meanings.items()])


# The Python API


def signature(name: str, public: Any) -> str:
    """Without annotations, whose aliases would mean nothing to a reader."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(public).parameters.values()]
    call = f"{name}{inspect.Signature(parameters)}".replace("'", '"').replace("<factory>", "{}")
    return textwrap.fill(call, 100, subsequent_indent="    ")


def python_api_page() -> Iterator[str]:
    names = sorted(vars(gate)["__all__"], key=lambda name: (name != "kernel", name[0].isupper(), name))
    api = {f"gate.{name}": getattr(gate, name) for name in names} | {"gate.ggml.declare": gate.ggml.declare}
    for name, public in api.items():
        yield f"## {name}"
        if inspect.isfunction(public) or dataclasses.is_dataclass(public):
            yield f"```text\n{signature(name, public)}\n```"
        yield inspect.cleandoc(public.__doc__ or "")


PAGES: dict[str, Callable[[], Iterator[str]]] = {
    "commands.md": commands_page,
    "gate-toml.md": gate_toml_page,
    "python-api.md": python_api_page,
    "run-file.md": run_file_page,
}


def generate() -> dict[Path, str]:
    """What each generated file should hold."""
    schema = TypeAdapter(Run).json_schema(mode="serialization")
    files = {REFERENCE / "run-file.schema.json": json.dumps(schema, indent=2) + "\n"}
    for name, page in PAGES.items():
        prose = (REFERENCE / name).read_text().partition(MARKER)[0].rstrip()
        files[REFERENCE / name] = "\n\n".join([prose, MARKER, *filter(None, page())]) + "\n"
    return files


if __name__ == "__main__":
    for path, text in generate().items():
        path.write_text(text)
