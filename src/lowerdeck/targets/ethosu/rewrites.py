"""Rewrites for an NPU's limits and costs. They run before calibration, so their new tensors get grids."""

from torch.nn import functional as F

from lowerdeck import ops
from lowerdeck.ir.node import Node
from lowerdeck.ir.rewrite import Builder, Rules
from lowerdeck.ir.size import static
from lowerdeck.targets.ethosu.limits import NpuEmitter

_LARGEST_STRIDE = 3
_CHANNELS_PER_STEP = 8  # the MAC array reads this many input channels at once
_LARGEST_DIRECT_MEAN = 36

_every_npu = Rules(on_grids=False)
_u55 = Rules(_every_npu, on_grids=False)


def rewrites_for(t: NpuEmitter) -> tuple[Rules, ...]:
    return (_every_npu if t.is_u85 else _u55,)


@_every_npu.on(ops.Conv)
def stride_into_channels(_builder: Builder, node: ops.Conv) -> Node | None:
    """Vela unrolls a large stride into one convolution per output pixel, and three channels idle most MACs."""
    if node.groups != 1 or node.dilation != (1, 1) or not isinstance(node.weight, ops.Const):
        return None
    (channels,) = static(node.x.shape[3:])
    is_large = max(node.stride) > _LARGEST_STRIDE
    if not is_large and (node.stride[1] == 1 or node.kernel[1] == 1 or channels * node.stride[1] > _CHANNELS_PER_STEP):
        return None
    blocks = node.stride if is_large else (1, node.stride[1])
    x, weight, pads = node.x, node.weight.value, []
    for axis, block, (before, _) in zip((1, 2), blocks, node.pad):
        size, positions = static((x.shape[axis], node.shape[axis]))
        # Zeros extend the kernel until its windows start and end on whole blocks.
        lead = -before % block
        weight = F.pad(weight, (0, 0) * (3 - axis) + (lead, -(lead + weight.shape[axis]) % block))
        x = ops.pad_axis(x, axis, 0, -size % block)
        reach = (positions - 1) * node.stride[axis - 1] + weight.shape[axis] - before - lead
        pads.append(((before + lead) // block, (reach - size - -size % block) // block))
    # The channel comes first in a block if it does in memory, so that the transpose moves whole runs.
    order = (0, 1, 3, 5, 2, 4) if is_large and isinstance(node.x, ops.Transpose) else (0, 1, 3, 2, 4, 5)

    def packed(image: Node) -> Node:
        count, height, width, _ = static(image.shape)
        sizes = height // blocks[0], width // blocks[1]
        split = ops.reshape(image, (count, sizes[0], blocks[0], sizes[1], blocks[1], channels))
        return ops.reshape(ops.Transpose(split, order), (count, *sizes, -1))

    x = packed(x)
    for axis, (_, after) in enumerate(pads, 1):
        x = ops.pad_axis(x, axis, 0, min(after, 0))
    stride = (node.stride[0] // blocks[0], 1)
    pad = tuple((before, max(after, 0)) for before, after in pads)
    return node.replace(x=x, weight=packed(ops.Const(weight)), stride=stride, pad=pad)


@_every_npu.on(ops.Reduce)
def mean_by_columns(_: Builder, node: ops.Reduce) -> Node | None:
    """A window with one position keeps one row of the MAC array busy; a row of positions keeps all."""
    if node.kind != "mean" or len(node.axes) < 2 or node.x.numel <= _LARGEST_DIRECT_MEAN * node.numel:
        return None
    return node.replace(x=node.replace(axes=node.axes[:1]), axes=node.axes[1:])


@_every_npu.on(ops.Attention)
def heads_as_batch(_: Builder, node: ops.Attention) -> Node | None:
    """At MATMUL's own rank, so that Vela copies nothing between the products and the softmax."""
    if node.rank <= 3 or any(size != 1 for size in node.shape[:-3]):
        return None
    return ops.reshape(node.map_inputs(lambda x: ops.reshape(x, x.shape[-3:])), node.shape)


@_u55.on(ops.Conv)
def stride_by_slicing(_: Builder, node: ops.Conv) -> Node | None:
    """For the grouped and dilated convolutions whose stride cannot go into the channels."""
    if max(node.stride) <= _LARGEST_STRIDE:
        return None
    stride = tuple(max(step for step in range(1, _LARGEST_STRIDE + 1) if s % step == 0) for s in node.stride)
    x: Node = node.replace(stride=stride)
    for axis in (1, 2):
        x = ops.Slice(x, axis, 0, node.shape[axis], node.stride[axis - 1] // stride[axis - 1])
    return x


@_u55.on(ops.Resize)
def resize_by_weights(_: Builder, node: ops.Resize) -> Node:
    return node.expand()


@_u55.on(ops.AvgPool)
def large_average_by_convolution(_: Builder, node: ops.AvgPool) -> Node | None:
    is_large = max(node.kernel) > 8 or max(node.stride) > _LARGEST_STRIDE
    return node.expand() if is_large and node.pad != ops.NO_PADDING else None
