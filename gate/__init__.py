"""A CI gate for GPU kernels. This module is the API that suites use."""

# The pytest plugin imports this package in every pytest run, so each name loads on first use.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gate.engine.api.custom_ops import block_format, op
    from gate.engine.api.declaration import Limit, Override
    from gate.engine.api.kernel import kernel
    from gate.engine.api.launch import Buffer, Launch, Scratch, Unsupported, device, variant
    from gate.engine.api.program import program
    from gate.engine.case import Case
    from gate.engine.ops.base import Tensor
    from gate.reference.ops.custom import Answer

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
    "Answer": "reference.ops.custom",
    "Buffer": "engine.api.launch",
    "Case": "engine.case",
    "Launch": "engine.api.launch",
    "Limit": "engine.api.declaration",
    "Override": "engine.api.declaration",
    "Scratch": "engine.api.launch",
    "Tensor": "engine.ops.base",
    "Unsupported": "engine.api.launch",
    "block_format": "engine.api.custom_ops",
    "device": "engine.api.launch",
    "kernel": "engine.api.kernel",
    "op": "engine.api.custom_ops",
    "program": "engine.api.program",
    "variant": "engine.api.launch",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gate' has no attribute {name!r}; it has {', '.join(__all__)}")
    return getattr(import_module(f"gate.{_MODULES[name]}"), name)
