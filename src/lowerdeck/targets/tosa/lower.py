"""TOSA lowerings of movement, and of arithmetic on floats and plain integers."""

import math

import torch

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import static
from lowerdeck.lowering.placement import Lowerings, Value
from lowerdeck.targets.tosa.emitter import Emitter, dtype_of
from lowerdeck.targets.tosa.profile import MOST_CONCATENATED

common = Lowerings("TOSA")
"""Lowerings that hold for quantized tensors too."""
plain = Lowerings("TOSA", common)

_UNARY = {
    "neg": "NEGATE",
    **{kind: kind.upper() for kind in "abs exp log rsqrt reciprocal sin cos tanh sigmoid erf floor ceil".split()},
}
_BINARY = {
    "add": "ADD", "sub": "SUB", "mul": "MUL", "min": "MINIMUM", "max": "MAXIMUM", "truncdiv": "INTDIV",
    "lshift": "LOGICAL_LEFT_SHIFT", "rshift": "ARITHMETIC_RIGHT_SHIFT",
}  # fmt: skip
COMPARISONS = {"eq": "EQUAL", "gt": "GREATER", "ge": "GREATER_EQUAL"}


@common.on(ops.Reshape)
def reshape(t: Emitter, node: ops.Reshape) -> Value:
    return t.reshape(t[node.x], node.shape)


@common.on(ops.Transpose)
def transpose(t: Emitter, node: ops.Transpose) -> Value:
    return t.transpose(t[node.x], *node.perm)


@common.on(ops.Slice)
def slice_axis(t: Emitter, node: ops.Slice) -> Value | None:
    return t.slice(t[node.x], node.axis, *static((node.start, node.length))) if node.step == 1 else None


@common.on(ops.Concat)
def concat(t: Emitter, node: ops.Concat) -> Value | Node:
    if len(node.parts) > MOST_CONCATENATED:
        return node.in_groups(MOST_CONCATENATED)
    return t.concat([t.on_grid_of(part, node) for part in node.parts], node.axis)


@common.on(ops.Pad)
def pad(t: Emitter, node: ops.Pad) -> Value:
    padding = tuple(amount for pair in node.pads for amount in pair)
    value = node.quant.code(node.value) if node.quant else node.value
    return t.op("PAD", t[node.x], shape=node.shape, padding=padding, pad_const=value)


@common.on(ops.Broadcast)
def broadcast(t: Emitter, node: ops.Broadcast) -> Value:
    return t.broadcast(t[node.x], node.shape)


@common.on(ops.Flip)
def flip(t: Emitter, node: ops.Flip) -> Value:
    return t.move("REVERSE", [t[node.x]], shape=node.shape, axis=node.axis)


@common.on(ops.Take)
def take(t: Emitter, node: ops.Take) -> Value:
    before, length, after = static(ops.around(node.x, node.axis).shape)
    count, indices = node.indices.numel, t[node.indices]
    indices.bound = length
    indices = t.broadcast(t.reshape(indices, (1, count)), (before, count))
    taken = t.move("GATHER", [t.reshape(t[node.x], (before, length, after))], indices, shape=(before, count, after))
    return t.reshape(taken, node.shape)


@common.on(ops.Where)
def where(t: Emitter, node: ops.Where) -> Value:
    return t.op("SELECT", t[node.condition], t.on_grid_of(node.a, node), t.on_grid_of(node.b, node))


@common.on(ops.ArgMax)
def argmax(t: Emitter, node: ops.ArgMax) -> Value:
    kept = ops.with_axis(node.x.shape, node.axis, 1)
    x = t[node.x]
    if node.x.rank == 1:  # 0.80 has no ARGMAX to rank 0
        x, kept = t.reshape(x, (*x.shape, 1)), (1, 1)
    shape = kept[: node.axis] + kept[node.axis + 1 :]
    return t.reshape(t.op("ARGMAX", x, shape=shape, dtype="INT32", bound=node.x.numel, axis=node.axis), node.shape)


@common.on(ops.Reduce)
def reduce(t: Emitter, node: ops.Reduce) -> Value | None:
    if node.kind == "mean" or (node.quant and not node.keeps_values):
        return None
    names = {"max": "ANY", "min": "ALL"} if node.dtype == torch.bool else {"prod": "PRODUCT"}
    x = t[node.x]
    for axis in node.axes:
        x = t.reduce("REDUCE_" + names.get(node.kind, node.kind.upper()), x, axis)
    return x if node.keeps_values else _wrapped(t, x, node)


def _wrapped(t: Emitter, x: Value, node: Node) -> Value:
    """Integers narrower than 32 bits wrap around, as they do in PyTorch."""
    if x.dtype != "INT32" or node.dtype.itemsize >= 4:
        return x
    spare, offset = 32 - 8 * node.dtype.itemsize, -torch.iinfo(node.dtype).min
    kept = t.op("LOGICAL_RIGHT_SHIFT", t.op("LOGICAL_LEFT_SHIFT", t.op("ADD", x, offset), spare), spare)
    return t.op("SUB", kept, offset)


@plain.on(ops.Unary)
def unary(t: Emitter, node: ops.Unary) -> Value | None:
    x = t[node.x]
    if node.kind == "square":
        return _wrapped(t, t.op("MUL", x, x), node)
    if node.kind == "not":
        return t.op("LOGICAL_NOT", x) if node.dtype == torch.bool else None
    return _wrapped(t, t.op(_UNARY[node.kind], x), node) if node.kind in _UNARY else None


def _ordered_as_floats(t: Emitter, a: Value, b: Value) -> tuple[Value, Value]:
    """Two floats that compare as these integers do."""
    if min(a.bound, b.bound) < 2**24:  # one is exact, and rounding cannot carry the other past it
        return t.cast(a, "FP32"), t.cast(b, "FP32")
    # By halves, whose differences neither overflow nor round.
    highs = [t.op("INTDIV", x, 2**16) for x in (a, b)]
    low_a, low_b = (t.op("SUB", x, t.op("MUL", high, 2**16)) for x, high in zip((a, b), highs))
    return t.op("MUL", t.cast(t.op("SUB", *highs), "FP32"), 2**16), t.cast(t.op("SUB", low_b, low_a), "FP32")


@plain.on(ops.Binary)
def binary(t: Emitter, node: ops.Binary) -> Value | None:
    a, b = t[node.a], t[node.b]
    if node.kind in COMPARISONS:
        if a.dtype == "BOOL":
            a, b = t.cast(a, "INT32"), t.cast(b, "INT32")
        if a.dtype == "INT32" and not t.profile.allows("EQUAL", "INT32"):
            a, b = _ordered_as_floats(t, a, b)
        return t.op(COMPARISONS[node.kind], a, b, dtype="BOOL")
    if node.kind in ("and", "or", "xor"):
        return t.op(f"{'LOGICAL' if a.dtype == 'BOOL' else 'BITWISE'}_{node.kind.upper()}", a, b)
    if node.kind == "div":
        return t.op(
            "MUL", a, t[ops.Const(1 / node.b.value)] if isinstance(node.b, ops.Const) else t.op("RECIPROCAL", b)
        )
    return _wrapped(t, t.op(_BINARY[node.kind], a, b), node) if node.kind in _BINARY else None


def clamped(t: Emitter, x: Value, bounds: tuple[float, float], node: Node) -> Value:
    low, high = map(node.quant.code, bounds) if node.quant else bounds
    if (low, high) == ((node.quant.lowest, node.quant.highest) if node.quant else ops.UNBOUNDED):
        return x
    if x.dtype == "INT16" and not t.profile.allows("CLAMP", x.dtype):
        return t.cast(t.op("MINIMUM", t.op("MAXIMUM", t.cast(x, "INT32"), low), high), x.dtype)
    return t.op("CLAMP", x, min_val=low, max_val=high)


@common.on(ops.Clamp)
def clamp(t: Emitter, node: ops.Clamp) -> Value:
    return clamped(t, t.on_grid_of(node.x, node), node.bounds, node)


@plain.on(ops.Cast)
def cast(t: Emitter, node: ops.Cast) -> Value:
    x, dtype = t[node.x], dtype_of(node)
    if node.x.is_float and dtype == "INT32":  # CAST rounds, where PyTorch truncates
        upward = t.op("CEIL", t.op("CLAMP", x, min_val=-math.inf, max_val=0))
        x = t.op("ADD", upward, t.op("FLOOR", t.op("CLAMP", x, min_val=0, max_val=math.inf)))
    require(not node.is_float or t.profile.allows("IDENTITY", dtype), f"{t.profile.name} has no floats")
    return _wrapped(t, t.cast(x, dtype), node) if node.dtype.itemsize <= node.x.dtype.itemsize else t.cast(x, dtype)
