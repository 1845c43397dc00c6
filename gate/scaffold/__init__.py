"""`gate init`: a starter gate.toml, suite and workflow that fit a project."""

from gate.engine.text import PLACEHOLDER

__all__ = ["PLACEHOLDER", "PLACEHOLDER_NOTE"]

PLACEHOLDER_NOTE = "The placeholder from `gate init` is none of your kernels: declare yours in gate_suite.py."
