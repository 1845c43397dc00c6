"""The starter's text. A name from the project enters it only through a filter that keeps it text."""

import json
from dataclasses import dataclass, replace
from itertools import zip_longest

import jinja2

from gate.engine.ops import BUILT_IN_OPS
from gate.engine.words import counted
from gate.starter import PLACEHOLDER
from gate.starter.survey import Source, Survey

MOST_DRAFTS = 8


@dataclass(frozen=True)
class Draft:
    """A declaration for the user to finish."""

    source: Source
    function: str
    op: str
    types: list[str]
    arrays: list[str]
    dims: list[str]


def drafts(sources: list[Source]) -> list[Draft]:
    """Each backend gets its turn, and sources whose op could be guessed go first."""
    likely = sorted(sources, key=lambda source: source.op is None)
    by_backend = [[s for s in likely if s.backend == b] for b in dict.fromkeys(s.backend for s in likely)]
    chosen = [source for turn in zip_longest(*by_backend) for source in turn if source][:MOST_DRAFTS]
    made: list[Draft] = []
    for number, draft in enumerate(map(_draft, chosen), 1):
        taken = any(draft.function == other.function for other in made)
        made.append(replace(draft, function=f"{draft.function}_{number}") if taken else draft)
    return made


def _draft(source: Source) -> Draft:
    op = BUILT_IN_OPS[source.op or "silu"]
    types = [] if op.types == ("F32",) else list(op.types[:1] or ["Q4_0"])
    return Draft(source, source.name, op.name, types, [*op.inputs, "out"], [dim.name for dim in op.dims])


def python_string(text: str) -> str:
    """A literal in plain ASCII, so that no character can end the comment that it stands in."""
    return '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'


def workflow_string(text: str) -> str:
    """A YAML scalar in which GitHub finds no expression either."""
    literal = text.replace("${{", "${{ '${{' }}")
    return '"' + "".join(_yaml_character(character) for character in literal) + '"'


def _yaml_character(character: str) -> str:
    return json.dumps(character)[1:-1] if character < "\x7f" else f"\\U{ord(character):08x}"


def render(template: str, found: Survey, **values: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gate.starter"),
        # GitHub's own expressions use double braces.
        variable_start_string="<<",
        variable_end_string=">>",
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"python": python_string, "workflow": workflow_string, "counted": counted}
    return templates.get_template(f"{template}.j2").render(
        found=found,
        drafts=drafts(found.sources),
        ops=list(BUILT_IN_OPS),
        placeholder=PLACEHOLDER,
        **values,
    )
