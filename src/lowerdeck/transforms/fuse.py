"""Folds scales, shifts, padding and clamps into the layers beside them."""

import torch

from lowerdeck import ops
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.ir.rewrite import Builder, Rules, rewrite
from lowerdeck.ir.size import Dim, is_static, product, static
from lowerdeck.ops import UNBOUNDED, Binary, Const, Linear, Reshape, Slice, Transpose, Weighted
from lowerdeck.transforms.layout import settle
from lowerdeck.transforms.simplify import simplify

_MOST_PROJECTIONS = 8

_fuse = Rules(simplify, settle, on_grids=False)
_attach_grids = Rules(simplify)


def fuse(graph: Graph) -> Graph:
    return rewrite(graph, _fuse)


def attach_grids(graph: Graph) -> Graph:
    """Lets each operator of a graph that came quantized round its own result."""
    return rewrite(graph, _attach_grids) if any(node.quant for node in graph.nodes) else graph


@_attach_grids.on(ops.Requantize)
def round_in_place(builder: Builder, node: ops.Requantize) -> Node | None:
    x = node.x
    if x.quant is None and x.inputs and not x.keeps_values and builder.used_once(x):
        return x.replace(quant=node.quant)
    return None


def _channel_values(node: Node) -> torch.Tensor | None:
    """The values of a finite constant that varies along its last axis at most."""
    if isinstance(node, Const) and product(node.shape[:-1]) == 1 and bool(node.value.isfinite().all()):
        return node.value.reshape(-1)
    return None


def _is_open(builder: Builder, node: Node) -> bool:
    """Whether more can be folded into the end of this layer."""
    return isinstance(node, Weighted) and node.bounds == UNBOUNDED and not node.quant and builder.used_once(node)


@_fuse.on(Binary)
def into_layer(builder: Builder, node: Binary) -> Node | None:
    layer, values = node.a, _channel_values(node.b)
    if values is None or node.shape != layer.shape or not node.is_float:
        return None
    if isinstance(layer, Reshape | Transpose) and builder.used_once(layer):
        keeps_channels = isinstance(layer, Reshape) and layer.shape[-1:] == layer.x.shape[-1:]
        inner = layer.x
        while isinstance(inner, Reshape | Transpose) and builder.used_once(inner):
            inner = inner.x
        if _is_open(builder, inner) and (len(values) == 1 or keeps_channels) and node.kind in ("add", "mul", "div"):
            return layer.replace(x=ops.binary(node.kind, layer.x, Const(values)))
    if not (isinstance(layer, Weighted) and _is_open(builder, layer) and isinstance(layer.bias, Const | None)):
        return None
    values = values.expand(static(layer.shape[-1:]))
    if node.kind == "add":
        return layer.replace(bias=Const(values.contiguous() if layer.bias is None else layer.bias.value + values))
    if node.kind == "div" and bool(values.all()):
        values = 1 / values
    elif node.kind != "mul":
        return None
    if not (isinstance(layer.weight, Const) and builder.used_once(layer.weight)):
        return None  # a tied weight would be stored twice
    weight = layer.weight.value * values.reshape(-1, *[1] * (layer.weight.rank - 1))
    return layer.replace(weight=Const(weight), bias=layer.bias and Const(layer.bias.value * values))


@_fuse.on(Binary, ops.Clamp)
def into_joined_layers(builder: Builder, node: Binary | ops.Clamp) -> Node | None:
    """A batch norm or clamp after a concatenation of layers goes into each of them."""
    joined = node.inputs[0]
    if not (isinstance(joined, ops.Concat) and joined.axis == node.rank - 1 and builder.used_once(joined)):
        return None
    if joined.shape != node.shape or not all(_is_open(builder, part) for part in joined.parts):
        return None
    if isinstance(node, ops.Clamp):
        return joined.replace(parts=tuple(node.replace(x=part) for part in joined.parts))
    if node.kind not in ("add", "mul") or (values := _channel_values(node.b)) is None:
        return None
    shares = values.expand(static(node.shape[-1:])).split(static(part.shape[-1] for part in joined.parts))
    return joined.replace(parts=tuple(ops.binary(node.kind, x, Const(share)) for x, share in zip(joined.parts, shares)))


@_fuse.on(ops.Clamp)
def into_bounds(builder: Builder, node: ops.Clamp) -> Node | None:
    layer = node.x
    if isinstance(layer, Reshape) and builder.used_once(layer) and _is_open(builder, layer.x):
        return layer.replace(x=node.replace(x=layer.x))
    if _is_open(builder, layer) and node.is_float and node.bounds[0] < node.bounds[1]:
        return layer.replace(bounds=node.bounds)
    return None


@_fuse.on(ops.Conv)
def absorb_padding(_: Builder, node: ops.Conv) -> Node | None:
    match node.x:
        case ops.Pad(x, ((0, 0), rows, columns, (0, 0)), 0):
            (top, bottom), (left, right) = node.pad
            return node.replace(x=x, pad=((top + rows[0], bottom + rows[1]), (left + columns[0], right + columns[1])))
    return None


@_fuse.on(Linear)
def linear_over_any_rank(builder: Builder, node: Linear) -> Node | None:
    """A model flattens its batch axes for `addmm`; we need not."""
    x = node.x
    if isinstance(x, Reshape) and x.x.rank > x.rank and x.shape[-1:] == x.x.shape[-1:] and builder.used_once(x):
        return ops.reshape(node.replace(x=x.x), node.shape)
    return None


@_fuse.on(Slice)
def split_layer(builder: Builder, node: Slice) -> Node | None:
    """A fused projection that is only ever cut apart, as into query, key and value, becomes several."""
    whole = node.x
    layer = whole.x if isinstance(whole, Reshape) and builder.used_once(whole.x) else whole
    is_dense = isinstance(layer, Linear) or (isinstance(layer, ops.Conv) and layer.groups == 1)
    if not (
        is_dense and isinstance(layer, Weighted) and isinstance(layer.weight, Const) and builder.used_once(layer.weight)
    ):
        return None
    if product(whole.shape[node.axis :]) != layer.shape[-1] or len(builder.users(whole)) > _MOST_PROJECTIONS:
        return None
    cuts = [
        user for user in builder.users(whole) if isinstance(user, Slice) and user.axis == node.axis and user.step == 1
    ]
    if not cuts or len(cuts) < len(builder.users(whole)) or not is_static(cut.start + cut.length for cut in cuts):
        return None
    if sum(cut.length for cut in cuts) > whole.shape[node.axis]:
        return None
    inner = product(whole.shape[node.axis + 1 :])
    weight, bias = (
        part and Slice(part, 0, node.start * inner, node.length * inner) for part in (layer.weight, layer.bias)
    )
    return ops.reshape(layer.replace(weight=weight, bias=bias), node.shape)


@_fuse.on(ops.Attention)
def share_key_heads(_: Builder, node: ops.Attention) -> Node | None:
    """Where heads share keys and values, nothing is repeated."""
    match node.key_, node.value:
        case Reshape(ops.Broadcast(keys) as spread), Reshape(ops.Broadcast(values) as other) if (
            spread.rank == node.rank + 1
            and spread.shape[:-1] == other.shape[:-1]
            and spread.shape[-2:] == node.key_.shape[-2:]
            and spread.shape[:-4] == node.key_.shape[:-3]
            and keys.shape[:-1] == values.shape[:-1] == ops.with_axis(spread.shape, spread.rank - 3, 1)[:-1]
            and node.query.shape[:-2] == node.key_.shape[:-2]
            and (node.mask is None or node.mask.shape[-3] == 1)
        ):
            return ops.reshape(_grouped_attention(node, keys, values, spread.shape[-3]), node.shape)
    return None


def _grouped_attention(node: ops.Attention, keys: Node, values: Node, group: Dim) -> Node:
    """A group's queries become more rows of one product, unless that would enlarge a stored mask."""
    heads, (rows, depth), mask = keys.shape[:-3], node.query.shape[-2:], node.mask
    if isinstance(mask, Const):
        query = ops.reshape(node.query, (*heads, group, rows, depth))
        return ops.Attention(query, keys, values, ops.unsqueeze(mask, -3))
    if mask is not None and mask.shape[-2] != 1:
        mask = ops.Concat((mask,) * group, mask.rank - 2)
    query = ops.reshape(node.query, (*heads, group * rows, depth))
    return ops.Attention(query, ops.squeeze(keys, len(heads)), ops.squeeze(values, len(heads)), mask)
