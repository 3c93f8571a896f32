"""Walks an FX graph of ATen calls and builds the IR."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from lowerdeck import ops
from lowerdeck.errors import Decline, Problem, require
from lowerdeck.frontend.decompose import Decomposer
from lowerdeck.frontend.registry import IMPORTERS, Call, KeepWhole, bind, importer_name
from lowerdeck.frontend.sizes import Symbols, python_operator
from lowerdeck.ir.node import Node, Source, TensorType
from lowerdeck.ir.rewrite import Builder
from lowerdeck.ir.size import Size
from lowerdeck.transforms.simplify import simplify

_DEEPEST_DECOMPOSITION = 16


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """All floating-point work is done in float32, whatever the model was saved in."""
    return torch.float32 if dtype.is_floating_point else dtype


class _Lost:
    """Stands for a value that could not be imported and whose type is unknown."""


class Translator:
    def __init__(self, symbols: Symbols, keeps_half_rounding: bool) -> None:
        self.builder = Builder(simplify)
        self.symbols = symbols
        self.keeps_half_rounding = keeps_half_rounding
        self.problems: list[Problem] = []
        self._decomposer = Decomposer()
        self._converted: dict[Any, Node] = {}
        self._depth = 0

    def constant(self, tensor: Tensor) -> Node:
        if tensor.dtype == working_dtype(tensor.dtype):
            return self.builder.add(ops.Const(tensor.detach()))
        key = ops.Const(tensor).key()  # tied weights stay tied
        if key not in self._converted:
            self._converted[key] = self.builder.add(ops.Const(tensor.detach().float()))
        return self._converted[key]

    def run(self, module: fx.GraphModule, arguments: Sequence[Any], caller: Source | None = None) -> Any:
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                attribute = fx.graph_module._get_attr(module, str(node.target))
                values[node] = self.constant(attribute) if isinstance(attribute, Tensor) else attribute
            elif node.op == "call_function":
                values[node] = self._call(node, values, caller)
        return fx.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _call(self, node: fx.Node, values: dict[fx.Node, Any], caller: Source | None) -> Any:
        if any(values[operand] is _Lost for operand in node.all_input_nodes):
            return _Lost
        source = caller or source_of(node)
        args: Any = fx.map_arg(node.args, values.__getitem__)
        kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__)
        try:
            if isinstance(node.target, OpOverload):
                return self._operator(node, node.target, args, kwargs, values, source)
            return self._python_call(node, args, source)
        except Decline as why:
            inner = caller and str(node.target) != caller.operator
            return self._foreign(node, args, kwargs, f"it uses {node.target}: {why}" if inner else str(why), source)

    def _python_call(self, node: fx.Node, args: Any, source: Source) -> Any:
        name = getattr(node.target, "__name__", "")
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            at = next(index for index, value in enumerate(args) if isinstance(value, fx.GraphModule))
            return self.run(args[at], args[at + 1 :])
        if name == "cond":
            condition, *branches, operands = args
            if isinstance(condition, bool):
                return self.run(branches[not condition], operands)
            chosen = ops.reshape(ops.cast(condition, torch.bool), ())
            pairs = list(zip(*(self.run(branch, operands) for branch in branches)))
            require(all(a.shape == b.shape for a, b in pairs), "its branches give different shapes")
            return [self.builder.add(ops.where(chosen, a, b), source) for a, b in pairs]
        if isinstance(node.target, type) and issubclass(node.target, tuple):
            return list(args)
        result = python_operator(node.target, args)
        return self.builder.add(result, source) if isinstance(result, Node) else result

    def _operator(
        self, node: fx.Node, operator: OpOverload, args: Any, kwargs: Any, values: dict[fx.Node, Any], source: Source
    ) -> Any:
        name = importer_name(operator)
        reason = None
        if name in IMPORTERS:
            examples = bind(operator, *fx.map_arg((node.args, node.kwargs), lambda n: n.meta.get("val")))
            types = cache(lambda: self._result_types(node))
            call = Call(name.partition("::")[2], types, examples, self.keeps_half_rounding)
            try:
                return self._checked(IMPORTERS[name](operator, bind(operator, args, kwargs), call), call, source)
            except KeepWhole:
                raise
            except Decline as why:
                reason = why
        if torch.Tag.nondeterministic_seeded in operator.tags and not operator._can_decompose():
            raise reason or Decline("it draws random numbers")
        leaves = pytree.tree_leaves((args, kwargs))
        if not any(isinstance(leaf, Node | Size) and not isinstance(leaf, ops.Const) for leaf in leaves):
            return self._fold(node, operator, args, kwargs)
        try:
            require(
                self._depth < _DEEPEST_DECOMPOSITION,
                "PyTorch's decomposition of it is circular",
            )
            module, operands = self._decomposer.trace(node)
            require(not module.graph.find_nodes(op="call_function", target=operator), "it does not decompose")
        except Decline as why:
            raise reason or why from None
        self._depth += 1
        try:
            result = self.run(module, [values[operand] for operand in operands], source)
        finally:
            self._depth -= 1
        return self._checked(result, Call(name, cache(lambda: self._result_types(node)), {}, False), source)

    def _fold(self, node: fx.Node, operator: OpOverload, args: Any, kwargs: Any) -> Any:
        copy = Tensor.clone if operator._schema.is_mutable else Tensor.detach
        args, kwargs = pytree.tree_map_only(ops.Const, lambda const: copy(const.value), (args, kwargs))
        try:
            result = operator(*args, **kwargs)
        except RuntimeError as error:
            raise Decline(f"it fails on its constant operands: {error}") from error
        self._result_types(node)
        return pytree.tree_map_only(Tensor, self.constant, result)

    def _result_types(self, node: fx.Node) -> list[TensorType]:
        value = node.meta.get("val")
        tensors = [x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, Tensor)]
        require(not any(x.is_complex() for x in tensors), "no target has complex numbers")
        return [(self.symbols.shape(x.shape), working_dtype(x.dtype)) for x in tensors]

    def _checked(self, result: Any, call: Call, source: Source) -> Any:
        """Gives each result PyTorch's dtype, and holds its shape against PyTorch's."""
        several = isinstance(result, list | tuple)
        expected = iter(call.result_types())
        checked = []
        for value in result if several else [result]:
            if isinstance(value, Node):
                shape, dtype = next(expected, (value.shape, value.dtype))
                require(value.shape == shape, f"lowerdeck makes it {list(value.shape)}, PyTorch {list(shape)}")
                value = self.builder.add(ops.cast(value, dtype), source)
            checked.append(value)
        return checked if several else checked[0]

    def _foreign(self, node: fx.Node, args: Any, kwargs: Any, reason: str, source: Source) -> Any:
        """Keeps going, so that one error can name every unsupported operator."""
        try:
            types = tuple(self._result_types(node))
        except Decline:
            types = ()
        if not types:
            self.problems.append(Problem(source.operator, reason, source.module, source.line))
            return _Lost
        given = tuple(bind(node.target, args, kwargs).values()) if isinstance(node.target, OpOverload) else args
        operands = tuple(leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, Node))
        results = [
            self.builder.add(ops.Foreign(operands, node.target, _template(given), types, index, reason), source)
            for index in range(len(types))
        ]
        return results if isinstance(node.meta["val"], list | tuple) else results[0]


def _template(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(map(_template, argument))
    return ... if isinstance(argument, Node) else str(argument) if isinstance(argument, dict) else argument


def source_of(node: fx.Node) -> Source:
    modules = node.meta.get("nn_module_stack")
    module = next(reversed(modules.values()))[0] if modules else ""
    name = str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", "")
    return Source(name, module.removeprefix("model_with_method").lstrip("."), node.meta.get("stack_trace") or "")


def is_lost(value: Any) -> bool:
    return value is _Lost
