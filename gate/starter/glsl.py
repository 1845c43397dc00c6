"""What a GLSL shader's text shows of how it is launched. This only drafts, so macros are not expanded."""

import re
from dataclasses import dataclass

_COMMENT = re.compile(r"//.*|/\*(?s:.*?)(?:\*/|\Z)")
_BLOCK = re.compile(
    r"\blayout\s{0,9}\(([^()]{0,200})\)([\w\s]{0,200})\{([^{}]{0,4000})\}",
    re.A,
)
_MEMBER = re.compile(r"\b([A-Za-z_]\w{0,60})\s{0,9}(?:\[\w{0,60}\]\s{0,9})?[,;]", re.A)


@dataclass(frozen=True)
class Binding:
    name: str
    written: bool


@dataclass(frozen=True)
class Interface:
    buffers: tuple[Binding, ...]  # by binding
    push_constants: tuple[str, ...]
    has_uniform_block: bool
    local_size: int | None
    local_size_id: int | None  # the specialisation constant that sets it
    by_workgroup: bool  # it finds its work from the workgroup's index, and not the invocation's
    includes: tuple[str, ...]


def interface_of(text: str) -> Interface:
    text = _COMMENT.sub("", text)
    buffers: dict[int, Binding] = {}
    pushed: list[str] = []
    has_uniform_block = False
    for layout, qualifiers, body in _BLOCK.findall(text):
        members, words, binding = _MEMBER.findall(body), qualifiers.split(), _number("binding", layout)
        if "push_constant" in layout:
            pushed = members
        elif "uniform" in words:
            has_uniform_block = True
        elif binding is not None and members:
            buffers.setdefault(binding, Binding(members[-1], written="readonly" not in words))
    return Interface(
        buffers=tuple(buffers[binding] for binding in sorted(buffers)),
        push_constants=tuple(pushed),
        has_uniform_block=has_uniform_block,
        local_size=_number("local_size_x", text),
        local_size_id=_number("local_size_x_id", text),
        by_workgroup="gl_WorkGroupID" in text and "gl_GlobalInvocationID" not in text,
        includes=tuple(re.findall(r'#[ \t]{0,9}include[ \t]{0,9}["<]([\w./-]{1,200})[">]', text, re.A)),
    )


def _number(key: str, text: str) -> int | None:
    found = re.search(rf"\b{key}\s{{0,9}}=\s{{0,9}}([0-9]{{1,9}})", text)
    return int(found[1]) if found else None
