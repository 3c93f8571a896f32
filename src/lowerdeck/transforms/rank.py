"""Restates operators on tensors of high rank with fewer axes."""

from lowerdeck import ops
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import Shape, product, upper
from lowerdeck.ops import Reshape, Transpose


def within_rank(node: Node, limit: int) -> Node | None:
    """The same operator on tensors of at most `limit` axes, between reshapes."""
    if isinstance(node, Transpose):
        return _transpose_within(node, limit)
    if isinstance(node, ops.Slice | ops.Flip | ops.Scan | ops.Concat | ops.ArgMax):
        folded = node.map_inputs(lambda operand: ops.around(operand, node.axis), axis=1)
        return ops.reshape(folded, node.shape)
    if isinstance(node, ops.Reduce):
        x = node.x
        for axis in node.axes:
            x = ops.reshape(node.replace(x=ops.around(x, axis), axes=(1,)), ops.with_axis(x.shape, axis, 1))
        return x
    if isinstance(node, ops.Softmax | ops.Normalize | ops.Linear):
        return ops.reshape(node.replace(x=ops.reshape(node.x, (-1, node.x.shape[-1]))), node.shape)
    if not isinstance(node, ops.Elementwise | ops.Broadcast | ops.MatMul):
        return None
    # Neighbouring axes merge where every operand repeats along both or along neither.
    free = node.rank - 2 * isinstance(node, ops.MatMul)
    runs: list[list[int]] = []
    for axis in (axis for axis in range(free) if node.shape[axis] != 1):
        if runs and all((n.shape[axis] == 1) == (n.shape[runs[-1][-1]] == 1) for n in node.inputs):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    if len(runs) + node.rank - free > limit:
        return None

    def merged(shape: Shape) -> Shape:
        return (*(product(shape[axis] for axis in run) for run in runs), *shape[free:])

    changes = {"sizes": merged(node.shape)} if isinstance(node, ops.Broadcast) else {}
    return ops.reshape(node.map_inputs(lambda n: ops.reshape(n, merged(n.shape)), **changes), node.shape)


def _transpose_within(node: Transpose, limit: int) -> Node | None:
    moved = [axis for axis in node.perm if node.x.shape[axis] != 1]
    stored = sorted(moved)
    runs: list[list[int]] = []
    for axis in moved:
        if runs and stored.index(axis) == stored.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    order, x = sorted(runs), node.x

    def size(group: list[list[int]]) -> int:
        return upper(product(node.x.shape[axis] for run in group for axis in run))

    if len(runs) <= limit:
        merged = ops.reshape(x, (product(x.shape[axis] for axis in run) for run in order))
        return ops.reshape(Transpose(merged, tuple(order.index(run) for run in runs)), node.shape)
    for place, run in enumerate(runs):  # bring one run at a time to its place
        at = order.index(run)
        groups = [order[:place], order[place:at], [run], order[at + 1 :]]
        x = ops.transpose(Reshape(x, tuple(map(size, groups))), 0, 2, 1, 3)
        order.insert(place, order.pop(at))
    return ops.reshape(x, node.shape)
