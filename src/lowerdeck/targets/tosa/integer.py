"""TOSA lowerings of arithmetic on quantized tensors, integer from end to end."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.ir.node import Node
from lowerdeck.ir.quant import Quant
from lowerdeck.ir.size import product, static
from lowerdeck.lowering.placement import Lowerings, Value
from lowerdeck.targets.tosa import layers  # noqa: F401  (registers its lowerings)
from lowerdeck.targets.tosa.emitter import INT32_MAX, Emitter, dtype_of, grid, zero_point
from lowerdeck.targets.tosa.lower import COMPARISONS, common

integer = Lowerings("integer TOSA", common)

_TABLE_GAIN = 128  # a 16-bit table's result has seven fractional bits
_MOST_ROW_GAIN = 8  # in bits


@integer.on(ops.Requantize)
def requantize(t: Emitter, node: ops.Requantize) -> Value:
    if node.quant and node.x.quant:
        return t.on_grid_of(node.x, node)
    if node.x.quant:
        return t.op("MUL", t.cast(t.in_units(node.x, node.x.quant.scale), "FP32"), node.x.quant.scale)
    steps = t.op("CLAMP", t.op("MUL", t[node.x], 1 / grid(node).scale), min_val=-65536, max_val=65536)
    steps.bound = 65536
    return t.to_grid(t.cast(steps, "INT32"), grid(node).scale, node)


def _as_int16(t: Emitter, node: Node) -> tuple[Value, float]:
    """The tensor in 16 bits, and its unit."""
    source = grid(node)
    if source.bits == 16:
        return t[node], source.scale
    return t.rescale(t[node], 128.0, "INT16", source.zero_point), source.scale / 128


def _in_one_unit(t: Emitter, a: Node, b: Node) -> tuple[Value, Value, float]:
    """Whole multipliers of at most 14 bits, on operands of one width: an NPU applies those exactly, for free."""
    operands = [(t[x], grid(x).scale) if grid(a).bits == grid(b).bits else _as_int16(t, x) for x in (a, b)]
    unit = max(scale for _, scale in operands) / 2**13
    left, right = (
        t.rescale(value, float(round(scale / unit)) or scale / unit, "INT32", zero_point(x) * (value.dtype == "INT8"))
        for (value, scale), x in zip(operands, (a, b))
    )
    return left, right, unit


@integer.on(ops.Binary)
def binary(t: Emitter, node: ops.Binary) -> Value | None:
    if node.kind == "mul":
        return _multiply(t, node)
    if node.kind == "div":
        return _divide(t, node)
    if node.kind in ("min", "max") and node.quant:
        a, b = (t.rescale(t.on_grid_of(operand, node), 1.0, "INT32", zero_point(node)) for operand in node.inputs)
        return t.to_grid(
            t.op("MINIMUM" if node.kind == "min" else "MAXIMUM", a, b, bound=a.bound), node.quant.scale, node
        )
    if node.kind not in ("add", "sub", *COMPARISONS):
        return None
    a, b, unit = _in_one_unit(t, node.a, node.b)
    if node.kind in COMPARISONS:
        return t.op(COMPARISONS[node.kind], a, b, dtype="BOOL")
    return t.to_grid(t.op(node.kind.upper(), a, b, bound=a.bound + b.bound), unit, node)


def _multiply(t: Emitter, node: ops.Binary) -> Value:
    a, b = node.a, node.b
    if isinstance(b, ops.Const) and node.shape == a.shape and product(b.shape[:-1]) == 1:
        factors = (b.quant.snap(b.value) if b.quant else b.value).reshape(-1).double()
        if bool((factors >= 0).all()):
            return t.to_grid(t[a], (factors * grid(a).scale).tolist(), node, zero_point(a))
    return product_of(t, node)


def product_of(t: Emitter, node: ops.Binary) -> Value:
    a, b = node.a, node.b
    both_wide = grid(a).bits == grid(b).bits == 16
    left, right = (t[x] if both_wide else t.in_units(x, grid(x).scale) for x in (a, b))
    return t.to_grid(
        t.op("MUL", left, right, dtype="INT32", bound=left.bound * right.bound), grid(a).scale * grid(b).scale, node
    )


def table16(t: Emitter, x: Value, entries: Tensor) -> Value:
    """Interpolates 513 entries over the range of int16, giving int32."""
    bound = int(entries.abs().max()) * _TABLE_GAIN
    if t.profile.allows("TABLE", "INT16"):
        return t.op("TABLE", x, dtype="INT32", bound=bound, table=tuple(entries.tolist()))
    count = math.prod(static(x.shape))
    position = t.op("ADD", t.cast(t.reshape(x, (1, count)), "INT32"), 32768)
    segment, fraction = t.op("ARITHMETIC_RIGHT_SHIFT", position, 7), t.op("BITWISE_AND", position, 127)
    base, slope = (
        t.op("GATHER", t.const(column.reshape(1, -1, 1), "INT32"), segment, shape=(1, count, 1))
        for column in (entries[:-1] * _TABLE_GAIN, entries.diff())
    )
    return t.reshape(t.op("ADD", base, t.op("MUL", slope, t.reshape(fraction, slope.shape)), bound=bound), x.shape)


def _fine_table(exact: Tensor, entries: Tensor) -> tuple[int, Tensor]:
    """The best zoom on the middle of a table, and entries for what that table's straight lines miss there.

    The fine table ends on points of the coarse one, so it adds nothing where the zoomed input saturates.
    """

    def lines_through(points: Tensor, length: int) -> Tensor:
        return F.interpolate(points.float()[None, None], length, mode="linear", align_corners=True)[0, 0]

    missed = exact - lines_through(entries, len(exact))
    candidates = []
    for zoom in (2**bits for bits in range(1, 8)):
        middle = missed[32768 - 32768 // zoom : 32769 + 32768 // zoom]
        corrections = middle[:: 128 // zoom].round().clamp(-16383, 16383)
        left = (middle - lines_through(corrections, len(middle))).square().sum() - middle.square().sum()
        candidates.append((float(left), zoom, corrections.long()))
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def lookup(t: Emitter, x: Node, function: Callable[[Tensor], Tensor], node: Node) -> Value:
    source, result = grid(x), grid(node)
    if source.bits == result.bits == 8:
        codes = result.quantize(function(source.dequantize(torch.arange(-128, 128))).nan_to_num())
        return t.op("TABLE", t[x], table=tuple(codes.tolist()))
    # Each 8-bit code lands on an entry of its own, so that nothing is interpolated.
    wide = Quant(source.scale / _TABLE_GAIN, 0, 16) if source.bits == 8 else source
    limits = result.dequantize(torch.tensor([result.lowest, result.highest])).tolist()

    def exact(codes: Tensor) -> Tensor:
        return function(wide.dequantize(codes)).nan_to_num().clamp(*limits)

    values = exact(torch.arange(-32768, 32769, 128))
    # Neighbouring entries may differ by no more than 16 bits can hold.
    unit = max(result.reach * result.scale, float(values.diff().abs().max()) * 1.001) / 32767
    unit = result.scale if result.bits == 16 and unit <= result.scale * 1.0001 else unit
    entries = (values / unit).round().clamp(-32767, 32767).long()
    position = t.on_grid_of(x, x.replace(quant=wide))

    def look_up(position: Value, entries: Tensor) -> Value:
        # Narrowed to 16 bits at once, since an NPU's table does exactly that by itself.
        return t.rescale(table16(t, position, entries), 1 / _TABLE_GAIN, "INT16")

    found = look_up(position, entries)
    if isinstance(node, ops.Chain) and node.needs_fine_table:
        zoom, corrections = _fine_table(exact(torch.arange(-32768, 32769)) / unit, entries)
        fine = look_up(t.rescale(position, float(zoom), "INT16"), corrections)
        parts = (t.rescale(part, 1.0, "INT32") for part in (found, fine))
        return t.to_grid(t.op("ADD", *parts, bound=2**16), unit, node)
    return found if unit == result.scale else t.to_grid(found, unit, node)


@integer.on(ops.Chain, ops.Unary, ops.Elu)
def table(t: Emitter, node: ops.Chain | ops.Unary | ops.Elu) -> Value:
    return lookup(t, node.x, node.eval, node)


@integer.on(ops.Cast)
def cast(t: Emitter, node: ops.Cast) -> Value:
    if node.quant:
        x = t[node.x]
        wide = t.cast(x, "INT32")
        wide.bound = 1 if x.dtype == "BOOL" else x.bound
        return t.to_grid(wide, 1.0, node)
    if node.dtype == torch.bool:
        return t.cast(t.in_units(node.x, grid(node.x).scale), "BOOL")
    require(not node.is_float, f"{t.profile.name} has no floats")
    # A value within half a step of a whole number is that number, not the one below it.
    unit = min(grid(node.x).scale, 1.0) / 2
    whole = round(1 / unit)
    steps = t.in_units(node.x, 1 / whole)
    return t.op("INTDIV", t.op("ADD", steps, t.limited(steps, 1)), whole)


@integer.on(ops.Reduce)
def total(t: Emitter, node: ops.Reduce) -> Value | None:
    if node.kind not in ("sum", "mean"):
        return None
    count = math.prod(static(node.x.shape[axis] for axis in node.axes))
    unit = grid(node.x).scale * max(1, count * (grid(node.x).reach + 1) / 2**30)
    x = t.in_units(node.x, unit)
    for axis in node.axes:
        x = t.reduce("REDUCE_SUM", x, axis)
    return t.to_grid(x, unit / count if node.kind == "mean" else unit, node)


def _inverse_root(t: Emitter, x: Value, root: int) -> tuple[Value, Value]:
    """For x >= 1, (m, s) such that x ** (-1 / root) = m / (32767 * 128) * 2 ** (s - (31 - root) / root)."""
    headroom = t.op("SUB", t.op("CLZ", x), 1)
    steps = t.op("ARITHMETIC_RIGHT_SHIFT", headroom, 1) if root == 2 else headroom
    normalized = t.op("LOGICAL_LEFT_SHIFT", x, t.op("ADD", steps, steps) if root == 2 else steps)
    position = t.op("SUB", t.op("ARITHMETIC_RIGHT_SHIFT", normalized, 15), 32768, bound=32768)
    mantissas = (torch.arange(513, dtype=torch.float64) * 2.0 ** (root - 9)).clamp(min=1)
    entries = (32767 * mantissas ** (-1 / root)).round().long()
    return table16(t, t.rescale(position, 1.0, "INT16"), entries), steps


def _divide(t: Emitter, node: ops.Binary) -> Value:
    a, b = (t.in_units(operand, grid(operand).scale) for operand in node.inputs)
    unit = grid(node.a).scale / grid(node.b).scale
    least = grid(node.b).code(node.b.bounds[0]) - zero_point(node.b) if isinstance(node.b, ops.Clamp) else 0
    if least * 256 >= grid(node.b).reach // 2:
        # The divisor spans little, so one 16-bit factor for each of its elements serves.
        mantissa, steps = _inverse_root(t, b, 1)
        factor = t.op(
            "ARITHMETIC_RIGHT_SHIFT", t.op("LOGICAL_LEFT_SHIFT", mantissa, 8), t.op("SUB", 30, steps), round=True
        )
        factor.bound = 2**30 // least
        factor = t.rescale(t.rescale(factor, least / 2**15, "INT16"), 1.0, "INT32")
        return t.to_grid(t.op("MUL", a, factor, bound=a.bound * factor.bound), unit / least / 32767, node)
    mantissa, steps = _inverse_root(t, t.op("MAXIMUM", t.op("ABS", b), 1), 1)
    signed = t.op("MUL", t.op("ARITHMETIC_RIGHT_SHIFT", mantissa, 7, round=True), t.limited(b, 1))
    product = t.op("MUL", a, signed)
    quotient = t.op("ARITHMETIC_RIGHT_SHIFT", product, t.op("SUB", 30, steps), round=True, bound=a.bound * 32767)
    return t.to_grid(quotient, unit / 32767, node)


def _deviations(t: Emitter, node: ops.Normalize, x: Value, extra_bits: int) -> Value:
    """In int32: each element less its row's mean, if the norm is centered, with more fractional bits."""
    (width,), gain = static(x.shape[-1:]), 2.0**extra_bits
    if not node.centered:
        return t.rescale(x, gain, "INT32")
    total = t.reduce("REDUCE_SUM", t.rescale(x, 1.0, "INT32"), node.rank - 1)
    if extra_bits:
        mean = t.rescale(total, gain / width, "INT32")
    else:  # operands of one width take an NPU one step
        mean = t.rescale(t.rescale(total, 1 / width, "INT16"), 1.0, "INT32")
    return t.op("SUB", t.rescale(x, gain, "INT32"), mean, bound=2 ** (16 + extra_bits))


@integer.on(ops.Normalize)
def normalize(t: Emitter, node: ops.Normalize) -> Value:
    (width,) = static(node.shape[-1:])
    require(width <= 16384, "its rows are too long for 32-bit sums")
    shift = max((width - 1).bit_length(), 2)
    x, unit = _as_int16(t, node.x)
    halved = int(node.centered)  # a difference takes one bit more
    floor = node.epsilon / (unit * 2**halved) ** 2 * width / 2**shift
    require(floor < 2**30, "its epsilon dwarfs its input")

    def narrowed(wide: Value, bits: int) -> Value:
        return t.rescale(t.rescale(wide, 2.0**-bits, "INT16"), 1.0, "INT32")

    def energy(values: Value, epsilon: Value | int) -> Value:
        squares = t.rescale(t.op("MUL", values, values, bound=2**30), 2.0**-shift, "INT32")
        return t.op("ADD", t.reduce("REDUCE_SUM", squares, node.rank - 1), epsilon)

    most_gain = min(_MOST_ROW_GAIN, int(math.log(2**30 / max(floor, 1), 4))) * node.has_faint_rows
    fine = _deviations(t, node, x, max(most_gain - halved, 0))
    deviations = narrowed(fine, max(most_gain, halved)) if most_gain or halved else fine
    total = energy(deviations, max(round(floor), 1))
    if most_gain > halved:
        # A faint row's squares round to nothing. That first sum shows how far each row can be amplified.
        spare_bits = t.op("ARITHMETIC_RIGHT_SHIFT", t.op("SUB", t.op("CLZ", total), shift + 2), 1)
        dropped = t.op("SUB", most_gain, t.op("MINIMUM", t.op("MAXIMUM", spare_bits, 0), most_gain))
        deviations = narrowed(t.op("ARITHMETIC_RIGHT_SHIFT", fine, dropped, round=True, bound=fine.bound), 0)
        finest_floor = t.const(torch.full([1] * node.rank, round(floor * 4**most_gain)), "INT32")
        epsilon = t.op("ARITHMETIC_RIGHT_SHIFT", finest_floor, t.op("ADD", dropped, dropped), round=True)
        total = energy(deviations, t.op("MAXIMUM", epsilon, 1))
    mantissa, steps = _inverse_root(t, total, 2)
    # No deviation exceeds the root of the sum of squares, so the product below stays inside 32 bits. The
    # result's scale goes into each row's factor, which leaves a plain shift: an NPU applies that for free.
    per_gain = 32767 * _TABLE_GAIN * 2**-0.5 * math.sqrt(2**shift / width) * grid(node).scale
    output_shift = math.floor(math.log2(per_gain * 2.0 ** min(2, 8 - (shift + 1) // 2)))
    scaled = t.rescale(mantissa, 2.0**output_shift / per_gain, "INT32")
    factor = t.op("ARITHMETIC_RIGHT_SHIFT", scaled, t.op("SUB", 15, steps), round=True)
    bound = min(int(2.0**output_shift / grid(node).scale * math.sqrt(1.6 * width)), INT32_MAX)
    product = t.op("MUL", deviations, factor, bound=bound)
    return t.rescale(product, 2.0**-output_shift, dtype_of(node), 0, zero_point(node))
