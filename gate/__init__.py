"""A CI gate for GPU kernels. This module is the API that suites use."""

# The pytest plugin imports this package in every pytest run, so each name loads on first use.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gate.engine.cases import Case
    from gate.engine.context import device, variant
    from gate.engine.declaration import Limit, Override
    from gate.engine.launch import Buffer, Launch, Scratch
    from gate.engine.suite import kernel

__all__ = ["Buffer", "Case", "Launch", "Limit", "Override", "Scratch", "device", "kernel", "variant"]

_MODULES = {
    "Buffer": "launch",
    "Case": "cases",
    "Launch": "launch",
    "Limit": "declaration",
    "Override": "declaration",
    "Scratch": "launch",
    "device": "context",
    "kernel": "suite",
    "variant": "context",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gate' has no attribute {name!r}; it has {', '.join(__all__)}")
    return getattr(import_module(f"gate.engine.{_MODULES[name]}"), name)
