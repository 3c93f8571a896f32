"""How users lower their own `torch.library` operators."""

from collections.abc import Callable
from typing import Any

from lowerdeck.frontend.registry import DECOMPOSITIONS, F, importer


def _qualified_name(operator: Any) -> str:
    for attribute in ("_qualname", "_qualified_op_name"):
        if hasattr(operator, attribute):
            return str(getattr(operator, attribute))
    return operator if isinstance(operator, str) else str(operator._schema.name)


def register_decomposition(operator: Any) -> Callable[[F], F]:
    """Registers a function that computes the operator with other PyTorch operators."""

    def register(function: F) -> F:
        DECOMPOSITIONS[_qualified_name(operator)] = function
        return function

    return register


def register_lowering(operator: Any) -> Callable[[F], F]:
    """Registers a function that builds the operator from `lowerdeck.ops`. It gets the arguments by name."""
    return importer(_qualified_name(operator))
