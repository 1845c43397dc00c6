"""The functions of libggml that gate calls. Tensors stay opaque: their struct changes between versions."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from itertools import product
from typing import Any

Handle = int  # a pointer to any of ggml's structs


class InitParams(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


class Feature(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("value", c_char_p)]


_P = c_void_p

# name without "ggml_": (result, *arguments)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "commit": (c_char_p,),
    "init": (_P, InitParams),
    "free": (None, _P),
    "new_tensor_4d": (_P, _P, c_int, *[c_int64] * 4),
    "view_4d": (_P, _P, _P, *[c_int64] * 4, *[c_size_t] * 4),
    "nbytes": (c_size_t, _P),
    "new_graph": (_P, _P),
    "build_forward_expand": (None, _P, _P),
    "cpy": (_P, _P, _P, _P),
    "get_rows": (_P, _P, _P, _P),
    "set_rows": (_P, _P, _P, _P, _P),
    "mul": (_P, _P, _P, _P),
    "mul_mat": (_P, _P, _P, _P),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "soft_max": (_P, _P, _P),
    "rms_norm": (_P, _P, _P, c_float),
    "gelu": (_P, _P, _P),
    "silu": (_P, _P, _P),
    "rope_ext": (_P, _P, _P, _P, _P, *[c_int] * 3, *[c_float] * 6),
    "flash_attn_ext": (_P, _P, _P, _P, _P, _P, *[c_float] * 3),
    "prec_set_acc": (None, _P, c_int),
    "backend_load": (_P, c_char_p),
    "backend_reg_count": (c_size_t,),
    "backend_reg_get": (_P, c_size_t),
    "backend_reg_name": (c_char_p, _P),
    "backend_reg_dev_count": (c_size_t, _P),
    "backend_reg_dev_get": (_P, _P, c_size_t),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_dev_description": (c_char_p, _P),
    "backend_dev_type": (c_int, _P),
    "backend_dev_memory": (None, _P, _P, _P),
    "backend_dev_init": (_P, _P, c_char_p),
    "backend_supports_op": (c_bool, _P, _P),
    "backend_alloc_buffer": (_P, _P, c_size_t),
    "backend_buffer_free": (None, _P),
    "backend_buffer_get_base": (_P, _P),
    "backend_buffer_get_alloc_size": (c_size_t, _P, _P),
    "backend_tensor_alloc": (None, _P, _P, _P),  # this and the next return a status only in later versions
    "backend_view_init": (None, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
    "backend_synchronize": (None, _P),
}
_FORMER_NAMES = {"prec_set_acc": "flash_attn_ext_set_prec"}  # gate calls it only for attention


class MissingSymbol(Exception):
    """This version or fork of libggml lacks a function."""


class Api:
    """`api.mul_mat` is `ggml_mul_mat`, from the first library that has it."""

    def __init__(self, libraries: Sequence[ctypes.CDLL]) -> None:
        self._libraries = libraries

    def __getattr__(self, name: str) -> Callable[..., Any]:
        for spelling, library in product((name, _FORMER_NAMES.get(name, name)), self._libraries):
            if (function := getattr(library, f"ggml_{spelling}", None)) is not None:
                function.restype, *arguments = _SIGNATURES[name]
                function.argtypes = arguments
                setattr(self, name, function)
                return function  # type: ignore[no-any-return]
        raise MissingSymbol(f"this libggml has no ggml_{name}")


def text(characters: bytes | None) -> str:
    return (characters or b"").decode(errors="replace").strip()
