"""The `gate.check` calls that `gate init` drafts from a project's Python."""

import os

from gate.scaffold.checks import draft_check
from gate.scaffold.detect import survey
from gate.scaffold.write import write_starter

KERNELS = """
import triton
from triton import jit as compiled

raise SystemExit("imported")

@triton.autotune(configs=[], key=[])
@triton.heuristics({})
@triton.jit(do_not_specialize=["n"])
def norm_kernel(x, n): ...

@compiled
def add_kernel(x): ...

def norm_rows(x):
    norm_kernel[(1,)](x)

def _launch(x):
    add_kernel[(1,)](x)

def add(x, alpha: float, y, *, out=None):
    _launch(x)

def lookup(table, x):
    return table["norm"](x)
"""
NORM = """
import torch
from torch.autograd import Function
from .kernels import norm_rows

class RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale: torch.Tensor, eps, bias=None, offset=-1.0, mode="llama"):
        return norm_rows(x)

    @staticmethod
    def backward(ctx, dy): ...

class Round(Function):
    def forward(x): ...
    def setup_context(ctx, inputs, output): ...

class ScanFunction(Function):
    def forward(ctx, q, reverse): ...
    def backward(ctx, dy): ...

def chunk_scan(q: "torch.Tensor", reverse: bool = False):
    return ScanFunction.apply(q, reverse)
"""
LIBRARY = {
    "src/lib/__init__.py": "",
    "src/lib/kernels.py": KERNELS,
    "src/lib/norm.py": NORM,
    "src/lib/naive.py": "def naive_recurrent_scan(q): ...\ndef rms_norm_gated_ref(x): ...",
    "tests/test_norm.py": "def rms_norm_ref(x): ...\n" + KERNELS,
}


def drafts_of(project, files):
    for name, text in files.items():
        project.write(name, text)
    return {entry.definition.full_name: draft_check(entry) for entry in survey(project.root).entry_points}


def test_each_public_entry_point_is_drafted_and_no_helper_is(project, snapshot):
    drafts = drafts_of(project, LIBRARY)

    write_starter(project.root, force=False)

    assert {
        name: (draft.inputs, [*draft.params], draft.entry.backward) for name, draft in drafts.items()
    } == {
        "lib.kernels.add": (["x", "y"], ["alpha"], False),
        "lib.norm.RMSNormFunction": (["x", "scale"], ["eps", "offset", "mode"], True),
        "lib.norm.Round": (["x"], [], False),
        "lib.norm.chunk_scan": (["q"], ["reverse"], True),
    }
    references = [draft.entry.reference and draft.entry.reference.name for draft in drafts.values()]
    assert references == [None, "rms_norm_ref", None, "naive_recurrent_scan"]
    assert (project.root / "gate_suite.py").read_text() == snapshot


def test_a_helper_that_the_package_exports_is_an_entry_point_too(project):
    drafts = drafts_of(project, LIBRARY | {"src/lib/__init__.py": "from .kernels import norm_rows"})

    assert "lib.kernels.norm_rows" in drafts


def test_python_that_cannot_be_parsed_or_imported_is_passed_over(project):
    os.mkfifo(project.root / "pipe.py")
    files = {
        "invalid.py": KERNELS + "def (",
        "null.py": KERNELS + "\0",
        "deep.py": KERNELS + "x = " + "-" * 100_000 + "1",
        "huge.py": KERNELS + "x = [" + "1, " * 100_000 + "]",
        "my-scripts/kernels.py": KERNELS,
    }

    assert drafts_of(project, files) == {}
