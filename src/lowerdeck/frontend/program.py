"""Imports an exported program: its inputs, weights, state and outputs around the translated graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from lowerdeck import ops
from lowerdeck.errors import InputError, Problem
from lowerdeck.formats.signature import DynamicAxis, Signature, TensorSpec
from lowerdeck.frontend.sizes import Symbols
from lowerdeck.frontend.translate import Translator, is_lost, working_dtype
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node, Source, dtype_name
from lowerdeck.ir.size import Size, is_static, upper

_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Imported:
    graph: Graph
    signature: Signature
    """As PyTorch sees it; a target may store other dtypes and layouts."""
    problems: list[Problem]
    program: ExportedProgram
    precision: torch.dtype
    """The coarsest float type that PyTorch computes in."""

    def reference(self, inputs: Sequence[Tensor], state: dict[str, Tensor]) -> list[Tensor]:
        """PyTorch's outputs, then its mutated inputs. `state` holds changed buffers, and is updated."""
        program, remaining = self.program, iter(inputs)
        arguments = []
        for spec in program.graph_signature.input_specs:
            if spec.kind != InputKind.USER_INPUT:
                arguments.append(state.get(_state_name(spec.target), _stored(program, spec.target)))
            else:
                arguments.append(spec.arg.value if hasattr(spec.arg, "value") else next(remaining).clone())
        with torch.no_grad():
            results = torch.fx.Interpreter(program.graph_module).run(*arguments, enable_io_processing=False)
        outputs, mutated = [], {}
        for result_spec, result in zip(program.graph_signature.output_specs, results):
            if result_spec.kind == OutputKind.USER_INPUT_MUTATION:
                mutated[result_spec.target] = result
            elif result_spec.kind != OutputKind.USER_OUTPUT:
                state[_state_name(result_spec.target)] = result
            elif result is not None:
                outputs.append(torch.as_tensor(result))
        return outputs + [mutated[spec.name] for spec in self.signature.inputs if spec.mutated]


def _state_name(target: str | None) -> str:
    return "state:" + (target or "").removeprefix("model_with_method.")


def _stored(program: ExportedProgram, target: str | None) -> Any:
    return program.state_dict[target] if target in program.state_dict else program.constants[target or ""]


def mutated_buffers(program: ExportedProgram) -> set[str]:
    kinds = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    return {_state_name(spec.target) for spec in program.graph_signature.output_specs if spec.kind in kinds}


def _layout(example: Any) -> str:
    """A tensor that is both (one channel, or one pixel) counts as contiguous, as it does for the runtime."""
    if not isinstance(example, Tensor) or example.dim() != 4 or not is_static(example.shape):
        return "contiguous"
    last = example.is_contiguous(memory_format=torch.channels_last) and not example.is_contiguous()
    return "channels_last" if last else "contiguous"


def _spec(
    name: str, node: Node, example: Any, dynamic: tuple[DynamicAxis, ...] = (), mutated: bool = False
) -> TensorSpec:
    dtype = dtype_name(node.dtype)
    layout = "contiguous" if mutated else _layout(example)
    return TensorSpec(name, tuple(map(upper, node.shape)), dtype, None, None, dtype, layout, dynamic, mutated)


def import_program(program: ExportedProgram, state_names: set[str]) -> Imported:
    """`state_names` are the buffers that any method of the model writes."""
    signature = program.graph_signature
    placeholders = program.graph.find_nodes(op="placeholder")
    stored_dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in placeholders}
    symbols = Symbols(program.range_constraints)
    translator = Translator(symbols, keeps_half_rounding=stored_dtypes.isdisjoint(_HALVES))
    add = translator.builder.add
    written = {spec.target for spec in signature.output_specs if spec.kind == OutputKind.USER_INPUT_MUTATION}
    arguments: list[Any] = []
    inputs: list[Node] = []
    constants: list[tuple[int, Any]] = []
    input_specs, initial = [], {}
    for spec, placeholder in zip(signature.input_specs, placeholders):
        example = placeholder.meta.get("val")
        if spec.kind != InputKind.USER_INPUT:
            value = _stored(program, spec.target)
            _check_on_cpu(f"'{spec.target}'", value)
            node = translator.constant(value)
            if (name := _state_name(spec.target)) in state_names:
                initial[name] = node.eval()
                node = add(ops.State(name, initial[name]))
            arguments.append(node)
        elif isinstance(example, Tensor):
            _check_on_cpu(f"input '{placeholder.name}'", example)
            shape, dynamic = symbols.declare(placeholder.name, example.shape)
            node = add(ops.Input(placeholder.name, shape, example.dtype), Source("input", placeholder.name))
            inputs.append(node)
            input_specs.append(_spec(placeholder.name, node, example, dynamic, placeholder.name in written))
            arguments.append(add(ops.cast(node, working_dtype(node.dtype)), node.source))
        elif hasattr(spec.arg, "value"):
            constants.append((len(inputs) + len(constants), spec.arg.value))
            arguments.append(spec.arg.value)
        else:
            raise InputError(f"input '{placeholder.name}' is a dynamic Python number; pass it as a tensor")

    results = translator.run(program.graph_module, arguments)
    outputs: list[Node] = []
    output_specs, updates = [], {}
    names = iter(_output_names(program))
    for result_spec, result, traced in zip(signature.output_specs, results, program.graph.output_node().args[0]):
        example = traced.meta.get("val") if isinstance(traced, torch.fx.Node) else traced
        name = next(names) if result_spec.kind == OutputKind.USER_OUTPUT else ""
        if result is None or is_lost(result):
            continue
        if not isinstance(result, Node | Size | int | float):
            raise InputError(f"output '{name}' is a {type(result).__name__}; only tensors and numbers can be returned")
        node = add(ops.const(result))
        if result_spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            updates[_state_name(result_spec.target)] = node
            continue
        node = add(ops.cast(node, getattr(example, "dtype", node.dtype)), node.source)
        if result_spec.kind == OutputKind.USER_INPUT_MUTATION:
            updates[str(result_spec.target)] = node
        else:
            outputs.append(node)
            output_specs.append(_spec(name, node, example))
    if not outputs and not updates and not translator.problems:
        raise InputError("the model returns no tensor and changes none")
    keywords = list(program.call_spec.in_spec.child(1).context)
    computed = {getattr(node.meta.get("val"), "dtype", None) for node in program.graph.nodes}
    precision = next((half for half in reversed(_HALVES) if half in computed), torch.float32)
    graph = Graph(inputs, outputs, updates, initial)
    return Imported(
        graph, Signature(input_specs, output_specs, keywords, constants), translator.problems, program, precision
    )


def _check_on_cpu(what: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_complex() or value.is_quantized:
        raise InputError(f"{what} is not a dense tensor of real numbers")
    if value.device.type != "cpu":
        raise InputError(f"{what} is on the '{value.device}' device; move the model and its inputs to the CPU")


def _output_names(program: ExportedProgram) -> list[str]:
    """Keys and field names where the model returns a dict or a dataclass; positions otherwise."""
    structure = program.call_spec.out_spec
    try:
        leaves = pytree.tree_leaves_with_path(pytree.tree_unflatten(range(structure.num_leaves), structure))
    except Exception:  # a user's container may refuse anything but tensors
        leaves = []
    paths = {leaf: ".".join(str(key).strip("[].'") for key in path) for path, leaf in leaves}
    names = [paths.get(index, "") for index in range(structure.num_leaves)]
    return [name if name[:1].isalpha() else f"output_{index}" for index, name in enumerate(names)]
