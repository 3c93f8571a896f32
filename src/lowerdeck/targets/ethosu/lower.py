"""Lowerings that work around an NPU's limits, or that Vela's estimates show to be cheaper there."""

import math

import torch

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.ir.graph import post_order
from lowerdeck.ir.node import Node, TensorType, op
from lowerdeck.ir.quant import Quant
from lowerdeck.ir.size import static
from lowerdeck.lowering.placement import Lowerings, Value
from lowerdeck.targets.ethosu.limits import NpuEmitter
from lowerdeck.targets.tosa.emitter import grid, zero_point
from lowerdeck.targets.tosa.integer import integer, product_of
from lowerdeck.targets.tosa.layers import matmul
from lowerdeck.targets.tosa.lower import argmax

npu = Lowerings("the NPU", integer)


@op
class NarrowArgMax(ops.ArgMax):
    """With int32 indices, which the runtime can pass back."""

    def infer(self) -> TensorType:
        return self.sizes, torch.int32


npu.on(NarrowArgMax)(argmax)


@npu.on(ops.Reduce)
def spatial_sum(t: NpuEmitter, node: ops.Reduce) -> Value | None:
    """As a depthwise convolution with ones. REDUCE_SUM works along channels only, so Vela would transpose."""
    x, axes = node.x, node.axes
    before, channels = math.prod(static(x.shape[: axes[0]])), math.prod(static(x.shape[axes[-1] + 1 :]))
    count = x.numel // node.numel
    if node.kind not in ("sum", "mean") or channels == 1 or node.numel != before * channels:
        return None
    if x.rank == 4 and set(axes) <= {1, 2}:
        image, width = t[x], static(x.shape)[2] if 2 in axes else 1
    else:
        width = next(w for w in range(min(count, 64), 0, -1) if count % w == 0)
        image = t.reshape(t[x], (before, count // width, width, channels))
    if axes == (2,) and x.rank == 4:  # each row is summed by itself
        image = t.reshape(image, (before, 1, width, channels))
    require(count * grid(x).reach < 2**31 and width <= 4096, "its sum is too long")
    rows, (batch, _, columns, channels) = min(64, 4096 // width), static(image.shape)
    dtype, unit = "INT32" if image.dtype == "INT8" else "INT48", grid(x).scale / (count if node.kind == "mean" else 1)
    total = None
    for start in range(0, count // width, rows):
        height = min(rows, count // width - start)
        ones, zeros = t.const(torch.ones(height, width, channels, 1), "INT8"), t.const(torch.zeros(channels), dtype)
        geometry = {"pad": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1), "input_zp": zero_point(x)}
        part = t.op(
            "DEPTHWISE_CONV2D", t.slice(image, 1, start, height), ones, zeros,
            shape=(batch, 1, columns // width, channels), dtype=dtype, bound=height * width * image.bound, **geometry,
        )  # fmt: skip
        if dtype == "INT48" and count // width > rows:
            part = t.rescale(part, 1.0, "INT32")
        total = part if total is None else t.op("ADD", total, part, bound=total.bound + part.bound)
    assert total
    return t.reshape(t.to_grid(total, unit, node), node.shape)


@npu.on(ops.Reduce)
def maximum_by_halves(_: NpuEmitter, node: ops.Reduce) -> Node | None:
    """REDUCE_MAX along channels takes four cycles for each element, and MAXIMUM a fraction of one."""
    along_channels = math.prod(static(node.x.shape[node.axes[-1] + 1 :])) == 1
    return node.expand() if node.kind == "max" and along_channels and node.numel >= 16 else None


@npu.on(ops.Binary)
def multiply_by_constant(t: NpuEmitter, node: ops.Binary) -> Value | None:
    """A RESCALE by channel runs as a convolution, which U85 does more slowly than a product; U55 does not."""
    return product_of(t, node) if t.is_u85 and node.kind == "mul" and node.b.numel > 1 and node.b.quant else None


@npu.on(ops.Transpose)
def interleave_planes(t: NpuEmitter, node: ops.Transpose) -> Value | None:
    """An image's few planes become channels through a convolution whose weights are a permutation."""
    if not t.is_u85 or node.perm != (0, 2, 3, 1) or grid(node).bits != 8:
        return None
    batch, planes, height, width = static(node.x.shape)
    run = math.gcd(height * width, 16)
    if planes > 4 or run < 8:
        return None
    count = height * width // run
    permutation = torch.eye(planes * run).reshape(-1, run, planes).mT[:, :, None]
    sums = t.op(
        "CONV2D", t.reshape(t[node.x], (batch, planes, count, run)), t.const(permutation, "INT8"),
        t.const(torch.zeros(planes * run), "INT32"), shape=(batch, 1, count, planes * run), dtype="INT32", bound=255,
        pad=(0, 0, 0, 0), stride=(1, 1), dilation=(1, 1), input_zp=zero_point(node),
    )  # fmt: skip
    return t.reshape(t.rescale(sums, 1.0, "INT8", 0, zero_point(node)), node.shape)


@npu.on(ops.Transpose)
def swap_axes_in_turn(t: NpuEmitter, node: ops.Transpose) -> Value | None:
    """Above four axes, Vela's own steps move the innermost axis about, at several cycles for each element."""
    sizes = static(node.x.shape)
    order = [axis for axis in range(node.rank) if sizes[axis] != 1]
    if len(order) <= 4:
        return None
    x, wanted = t[node.x], [axis for axis in node.perm if sizes[axis] != 1]
    for place, axis in enumerate(wanted):
        if (at := order.index(axis)) != place:
            groups = order[:place], order[place:at], [axis], order[at + 1 :]
            x = t.transpose(t.reshape(x, [math.prod(sizes[a] for a in group) for group in groups]), 0, 2, 1, 3)
            order.insert(place, order.pop(at))
    return t.reshape(x, node.shape)


@npu.on(ops.MatMul)
def product_with_transposed_rows(t: NpuEmitter, node: ops.MatMul) -> Value | None:
    """Vela transposes the second operand back. It cancels only a transpose that directly precedes."""
    b = node.b
    moved = b.x if isinstance(b, ops.Reshape) and b.x.shape[-2:] == b.shape[-2:] else b
    if not (isinstance(moved, ops.Transpose) and moved.perm[-2] == moved.rank - 1):
        return None
    product = matmul(t, node)
    operator = next(value for value in post_order([product], Value.operands) if value.op == "MATMUL")
    left, right = operator.operands()
    if right.dtype != t[b].dtype or math.prod(static(right.shape)) != b.numel:
        return None
    rows = t.transpose(t[moved.x], *moved.perm[:-2], moved.perm[-1], moved.perm[-2])
    operator.inputs = left, t.transpose(t.reshape(rows, [static(right.shape)[axis] for axis in (0, 2, 1)]), 0, 2, 1)
    return product


@npu.on(ops.Where)
def select_by_arithmetic(t: NpuEmitter, node: ops.Where) -> Value | Node | None:
    """U55 has no booleans, so the CPU turns the condition into zeros and ones."""
    if t.is_u85:
        return None
    if not node.condition.quant:
        return node.replace(condition=ops.Cast(node.condition, torch.float32, quant=Quant(1.0)))
    a, b = (t.rescale(t.on_grid_of(x, node), 1.0, "INT32", zero_point(node)) for x in (node.a, node.b))
    chosen = t.op("ADD", b, t.op("MUL", t.op("SUB", a, b), t.in_units(node.condition, 1.0)), bound=a.bound)
    return t.to_grid(chosen, grid(node).scale, node)


@npu.on(ops.Cast)
def from_integers(_: NpuEmitter, node: ops.Cast) -> Node | None:
    """The runtime passes the NPU no int64."""
    return node.replace(x=ops.Cast(node.x, torch.int32)) if node.x.dtype == torch.int64 else None


@npu.on(ops.Take)
def narrow_indices(t: NpuEmitter, node: ops.Take) -> Node | None:
    wide = node.indices.dtype == torch.int64 and not isinstance(node.indices, ops.Const)
    return node.replace(indices=ops.Cast(node.indices, torch.int32)) if wide and t.is_u85 else None
