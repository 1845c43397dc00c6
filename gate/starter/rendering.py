"""The starter's text. A name from the project enters it only through a filter that keeps it text."""

import json
import re

import jinja2

from gate.engine.ops import BUILT_IN_OPS
from gate.engine.words import PLACEHOLDER, counted
from gate.starter.drafts import drafts
from gate.starter.survey import Survey


def python_string(text: str) -> str:
    """A literal in plain ASCII, so that no character can end the comment that it stands in."""
    return '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'


def workflow_string(text: str) -> str:
    """A YAML scalar in which GitHub finds no expression either."""
    literal = text.replace("${{", "${{ '${{' }}")
    return '"' + "".join(_yaml_character(character) for character in literal) + '"'


def workflow_pattern(text: str) -> str:
    """A filter for a workflow's branches or paths that matches only this."""
    return workflow_string(re.sub(r"^!|[*?+\[\\]", r"\\\g<0>", text))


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
    templates.filters |= {
        "python": python_string,
        "workflow": workflow_string,
        "pattern": workflow_pattern,
        "counted": counted,
    }
    return templates.get_template(f"{template}.j2").render(
        found=found,
        drafts=drafts(found.sources),
        ops=list(BUILT_IN_OPS),
        placeholder=PLACEHOLDER,
        **values,
    )
