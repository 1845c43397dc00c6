"""Writing the starter files, with a draft declaration for each kernel source that the user then finishes.

A name from the project enters a template only through a filter that quotes it.
"""

import json
import os
import re
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

import jinja2

from gate.engine.errors import UsageError
from gate.engine.ops.base import Op
from gate.engine.ops.registry import BUILT_IN_OPS
from gate.engine.text import PLACEHOLDER, counted
from gate.runners.config.load import read_config
from gate.runners.config.project import CONFIG_FILE, SUITE_FILE
from gate.runners.system.git import main_names, top_level
from gate.scaffold import ggml_backend
from gate.scaffold.checks import draft_check
from gate.scaffold.detect import BLANK, KernelSource, ShaderInterface, Survey, survey, usable_name

MAX_DRAFTS = 8
MAX_CHECKS = 300
MAX_WORKGROUPS = 65_535  # along one axis: the least that a Vulkan device may allow
USUAL_LOCAL_SIZE = 64

# an attribute of a case: the names that push constants give it
_PUSH_CONSTANT_NAMES = {
    "cols": r"(n|num)?_?col(umn)?s|k|dim|hidden(_size|_dim)?|width|n_embd",
    "rows": r"(n|num)?_?rows|m",
    "batch": r"(n|num)?_?(batch(_size)?|tokens)",
    "eps": r"eps(ilon)?",
}
_ELEMENT_COUNT_NAMES = r"n|count|size|len(gth)?|total|(n|num)_?elem(ent)?s"

WORKFLOW_FILE = ".github/workflows/gate.yml"
REQUEST_FILE = ".github/workflows/gate-request.yml"
RUNNER_FILE = ".github/workflows/gate-runner.yml"
_WORKFLOWS = {WORKFLOW_FILE: "workflow.yml", REQUEST_FILE: "request.yml", RUNNER_FILE: "runner.yml"}
# The outputs of `gate plan` that a runner's jobs need.
_PLAN_OUTPUTS = ["test", "head", "base", "fork", "cards", "main", "group", "calibrate", "drift", "margins"]


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A commented-out declaration in the starter suite."""

    source: KernelSource
    function: str
    op: str | None  # None if the user must define it, from `inputs` and `outputs`
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    types: list[str] = field(default_factory=list)
    arrays: list[str]
    args: list[str]
    grid: str = f"-(-out.size // {USUAL_LOCAL_SIZE})"
    max_sizes: dict[str, int] = field(default_factory=dict)  # by dimension
    in_place: bool = False

    @property
    def block(self) -> str | None:
        """The workgroup size, for a shader that leaves it to specialisation constants."""
        shader = self.source.shader
        if not (shader and shader.has_size_constants):
            return None
        x, y, z = (str(size or BLANK) for size in shader.local_size)
        return f"({x}, {y}, {z})" if (y, z) != ("1", "1") else str(shader.local_size[0] or USUAL_LOCAL_SIZE)


def drafts(sources: list[KernelSource]) -> list[Draft]:
    """Take sources from each backend in turn, starting with those whose op could be guessed."""
    likely = sorted(sources, key=lambda source: source.op is None)
    by_backend = [[s for s in likely if s.backend == b] for b in dict.fromkeys(s.backend for s in likely)]
    chosen = [source for turn in zip_longest(*by_backend) for source in turn if source][:MAX_DRAFTS]
    result: list[Draft] = []
    for number, draft in enumerate(map(_draft, chosen), 1):
        taken = any(draft.function == other.function for other in result)
        result.append(replace(draft, function=f"{draft.function}_{number}") if taken else draft)
    return result


def _draft(source: KernelSource) -> Draft:
    if not source.op:
        return _with_own_op(source)
    op = BUILT_IN_OPS[source.op]
    arrays, types = list(op.arrays), op.types or (source.quantized_type or "Q4_0",)
    draft = Draft(
        source=source,
        function=source.name,
        op=op.name,
        types=[] if op.types == ("F32",) else [types[0]],
        arrays=arrays,
        args=arrays + [f"case.{dim.name}" for dim in op.dims],
    )
    return _fitted_to_shader(draft, op, source.shader) if source.shader and source.shader.buffers else draft


def _with_own_op(source: KernelSource) -> Draft:
    """A draft that takes only the names of the arrays from the source, and leaves the rest blank."""
    shader = source.shader
    parameters = shader.buffers if shader else source.parameters
    inputs = [each.name for each in parameters if each.is_array and not each.written]
    outputs = [each.name for each in parameters if each.written]
    if not inputs:  # nothing is marked as read-only, and one array alone must change in place
        inputs, outputs = outputs[:-1] or outputs or ["x"], outputs[-1:]
    outputs = outputs or ["out"]
    names = {name: usable_name(name) for name in inputs + outputs}
    if "out" in outputs and "out" not in inputs:  # the name is kept for just this
        names["out"] = "out"
    args = [names[each.name] if each.is_array else BLANK for each in parameters]
    if shader:
        args += [BLANK] * len(shader.push_constants)
    return Draft(
        source=source,
        function=source.name,
        op=None,
        inputs=[names[name] for name in inputs],
        outputs=[names[name] for name in outputs],
        arrays=list(names.values()),
        args=args or [BLANK],
        grid=BLANK,
    )


def _fitted_to_shader(draft: Draft, op: Op, shader: ShaderInterface) -> Draft:
    scalars = [_scalar(op, name) for name in shader.push_constants]
    local_size = shader.local_size[0] or USUAL_LOCAL_SIZE
    by_row = shader.by_workgroup and any(dim.name == "rows" for dim in op.dims)
    max_sizes = {"rows": MAX_WORKGROUPS} if by_row else {}
    is_for_one_token = any(re.search(alias, draft.function, re.I) for alias in op.single_token_aliases)
    if is_for_one_token and "case.batch" not in scalars:
        max_sizes["batch"] = 1
    buffers = _buffers(op, shader)
    return replace(
        draft,
        args=buffers + scalars,
        grid="case.rows" if by_row else f"-(-out.size // {local_size})",
        max_sizes=max_sizes,
        in_place=len(buffers) == len(op.inputs) and "out" in buffers,
    )


def _buffers(op: Op, shader: ShaderInterface) -> list[str]:
    """`out` goes to the last that the shader may write, and the op's inputs to the others in order."""
    out = max((at for at, buffer in enumerate(shader.buffers) if buffer.written), default=None)
    inputs = iter(op.inputs)
    if len(shader.buffers) == len(op.inputs):  # it works in place, so `out` stands for the first input
        next(inputs)
    return ["out" if at == out else next(inputs, BLANK) for at in range(len(shader.buffers))]


def _scalar(op: Op, name: str) -> str:
    for attribute in [*(dim.name for dim in op.dims), *op.params]:
        if re.fullmatch(_PUSH_CONSTANT_NAMES.get(attribute, attribute), name, re.I):
            return f"case.{attribute}"
    is_count = re.fullmatch(_ELEMENT_COUNT_NAMES, name, re.I)
    if is_count and op.elementwise:
        return "out.size"
    return "case.cols" if is_count and len(op.dims) == 2 else BLANK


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


def render(template: str, project: Survey, **values: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gate.scaffold"),
        # GitHub's own expressions use double braces.
        variable_start_string="<<",
        variable_end_string=">>",
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters.update(
        python=python_string, workflow=workflow_string, pattern=workflow_pattern, counted=counted
    )
    templates.globals.update(ops=list(BUILT_IN_OPS), placeholder=PLACEHOLDER)
    checks = [draft_check(entry) for entry in project.entry_points[:MAX_CHECKS]]
    values.update(project=project, drafts=drafts(project.sources), checks=checks)
    return templates.get_template(f"{template}.j2").render(values)


def write_starter(root: Path, *, force: bool, tests_only: bool = False) -> str:
    """Write the starter files into `root`, and return the message for the user."""
    root = root.resolve()
    top = (top_level(root) or root).resolve()  # GitHub reads workflows only there
    project = survey(root)
    keeps_config = not force and os.path.lexists(root / CONFIG_FILE)
    if tests_only:
        _check_tests_only(project, root, keeps_config=keeps_config)
        project = replace(project, ggml=False)  # its CTest suite is run like any other
    needs_ggml_option = project.ggml and keeps_config and not read_config(root / CONFIG_FILE).ggml
    backend, possible = ggml_backend.for_this_machine() if project.ggml else (None, [])
    files = {
        root / CONFIG_FILE: render("gate.toml", project, tests_only=tests_only, ggml_backend=backend),
        root / SUITE_FILE: render("gate_suite.py", project),
        **_workflows(project, root, top, needs_ggml_option=needs_ggml_option),
    }
    has_suite = os.path.lexists(root / SUITE_FILE)
    if tests_only or project.ggml or (keeps_config and not has_suite and _has_own_tests(root)):
        del files[root / SUITE_FILE]  # a placeholder would only add a pass that means nothing
    kept = [path for path in files if not force and os.path.lexists(path)]
    written = [path for path in files if path not in kept]
    if not written:
        raise UsageError(f"{', '.join(_names(kept, root))} are already there; --force overwrites them")
    for path in written:
        _write(path, files[path], root)
    return render(
        "next_steps.txt",
        project,
        written=_names(written, root),
        kept=_names(kept, root),
        tests_only=tests_only,
        has_suite=has_suite,
        below_the_top=root != top,
        needs_ggml_option=needs_ggml_option,
        ggml_backend=backend,
        possible_backends=possible,
        shadows_a_suite=project.ggml and has_suite and not keeps_config,
        wrote_suite=root / SUITE_FILE in written,
        wrote_config=root / CONFIG_FILE in written,
        wrote_workflow=top / WORKFLOW_FILE in written,
    )


def _check_tests_only(project: Survey, root: Path, *, keeps_config: bool) -> None:
    if keeps_config:
        if not read_config(root / CONFIG_FILE).test:
            raise UsageError(f"{CONFIG_FILE} is already there and has no [[test]]; --force overwrites it")
    elif not project.test_suites:
        raise UsageError(
            "--tests-only found no tests here. It looks for pytest's test_*.py, for #[test] in a Cargo "
            "project, and for enable_testing() in CMakeLists.txt. Run it in the project's root, "
            f"or write a [[test]] in {CONFIG_FILE} first"
        )


def _workflows(project: Survey, root: Path, top: Path, *, needs_ggml_option: bool) -> dict[Path, str]:
    folder = os.path.relpath(root, top)
    values = {
        "folder": folder,
        "prefix": "" if root == top else f"{folder}/",
        "branches": main_names(top),
        "planned": _PLAN_OUTPUTS,
        "needs_ggml_option": needs_ggml_option,
    }
    return {top / name: render(template, project, **values) for name, template in _WORKFLOWS.items()}


def _has_own_tests(root: Path) -> bool:
    config = read_config(root / CONFIG_FILE)
    return bool(config.suite or config.ggml or config.test)


def _names(paths: list[Path], root: Path) -> list[str]:
    return [os.path.relpath(path, root) for path in paths]


def _write(path: Path, text: str, root: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():  # replace the link, and not the file that it leads to
            path.unlink()
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {os.path.relpath(path, root)}: {error.strerror}") from None
