"""A CI gate for GPU kernels. This module is the API that suites use."""

# The pytest plugin imports this package in every pytest run, so each name loads on first use.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gate.engine.cases import Case
    from gate.engine.context import Unsupported, device, variant
    from gate.engine.declaration import Limit, Override
    from gate.engine.extending import block_format, op
    from gate.engine.launch import Buffer, Launch, Scratch
    from gate.engine.ops.base import Tensor
    from gate.engine.programs import program
    from gate.engine.suite import kernel
    from gate.reference.custom import Answer

__all__ = [
    "Answer",
    "Buffer",
    "Case",
    "Launch",
    "Limit",
    "Override",
    "Scratch",
    "Tensor",
    "Unsupported",
    "block_format",
    "device",
    "kernel",
    "op",
    "program",
    "variant",
]

_MODULES = {
    "Answer": "reference.custom",
    "Buffer": "engine.launch",
    "Case": "engine.cases",
    "Launch": "engine.launch",
    "Limit": "engine.declaration",
    "Override": "engine.declaration",
    "Scratch": "engine.launch",
    "Tensor": "engine.ops.base",
    "Unsupported": "engine.context",
    "block_format": "engine.extending",
    "device": "engine.context",
    "kernel": "engine.suite",
    "op": "engine.extending",
    "program": "engine.programs",
    "variant": "engine.context",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gate' has no attribute {name!r}; it has {', '.join(__all__)}")
    return getattr(import_module(f"gate.{_MODULES[name]}"), name)
