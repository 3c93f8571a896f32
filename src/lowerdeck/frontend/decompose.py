"""Traces PyTorch's own decomposition of one operator that has no importer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from lowerdeck.errors import Decline, require
from lowerdeck.frontend.aliasing import needs_functionalizing
from lowerdeck.frontend.registry import DECOMPOSITIONS, pure_name


def _rule(operator: OpOverload) -> Callable[..., Any] | None:
    if rule := DECOMPOSITIONS.get(pure_name(operator)):
        return rule
    if operator._schema.is_mutable:
        namespace, name = pure_name(operator).split("::")
        pure: Callable[..., Any] | None = getattr(getattr(torch.ops, namespace), name, None)
        return None if pure is operator.overloadpacket else pure
    if operator._can_decompose():
        return operator.decompose
    return decomposition_table.get(operator) or getattr(operator, "impl_aten", None)


class Decomposer:
    def __init__(self) -> None:
        self._traces: dict[str, fx.GraphModule] = {}

    def trace(self, node: fx.Node) -> tuple[fx.GraphModule, list[fx.Node]]:
        """A graph that computes the node, and the nodes that its placeholders stand for."""
        rule = _rule(node.target) if isinstance(node.target, OpOverload) else None
        if rule is None:
            raise Decline("lowerdeck has no lowering for it and PyTorch no decomposition")
        leaves, structure = pytree.tree_flatten((node.args, node.kwargs))
        operands = [leaf for leaf in leaves if isinstance(leaf, fx.Node)]

        def decomposed(*values: Any) -> Any:
            remaining = iter(values)
            filled = [next(remaining) if isinstance(leaf, fx.Node) else leaf for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(filled, structure)
            args = [list(value) if isinstance(value, list) else value for value in args]  # FX's are immutable
            return rule(*args, **kwargs)

        key = repr((node.target, structure, [_describe(leaf) for leaf in leaves]))
        if key not in self._traces:
            try:
                self._traces[key] = _trace(decomposed, [operand.meta["val"] for operand in operands])
            except Exception as error:
                raise Decline(f"its decomposition cannot be traced ({str(error).strip()[:120]})") from error
        return self._traces[key], operands


def _describe(leaf: Any) -> Any:
    value = leaf.meta.get("val") if isinstance(leaf, fx.Node) else leaf
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


def _trace(function: Callable[..., Any], examples: list[Any]) -> fx.GraphModule:
    mode = torch._guards.detect_fake_mode(examples) or FakeTensorMode()
    guards = mode.shape_env.guards if mode.shape_env else []
    known = len(guards)
    with mode, torch.no_grad():
        # Fresh and contiguous, so that the trace holds for any operands of these shapes.
        fresh = [torch.empty(x.shape, dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in examples]
        module: fx.GraphModule = make_fx(function)(*fresh)
        if needs_functionalizing(module):
            module = make_fx(torch.func.functionalize(function))(*fresh)
    require(len(guards) == known, "it holds only for some values of a dynamic size")
    return module
