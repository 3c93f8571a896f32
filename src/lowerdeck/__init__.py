"""A compiler from PyTorch to ExecuTorch (XNNPACK, Ethos-U) and TOSA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowerdeck.errors import InputError, LowerdeckError, RuntimeFailure, UnsupportedError, VerificationError
from lowerdeck.options import Method, NpuOptions

if TYPE_CHECKING:
    from lowerdeck.compiler import compile
    from lowerdeck.frontend.custom import register_decomposition, register_lowering
    from lowerdeck.program import Program, load

__all__ = [
    "InputError",
    "LowerdeckError",
    "Method",
    "NpuOptions",
    "Program",
    "RuntimeFailure",
    "UnsupportedError",
    "VerificationError",
    "compile",
    "load",
    "register_decomposition",
    "register_lowering",
]

# These import torch, which takes seconds that `lowerdeck --help` and `inspect` must not pay.
_LAZY = {
    "compile": "compiler",
    "load": "program",
    "Program": "program",
    "register_decomposition": "frontend.custom",
    "register_lowering": "frontend.custom",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'lowerdeck' has no attribute '{name}'")
    return getattr(import_module(f"lowerdeck.{_LAZY[name]}"), name)
