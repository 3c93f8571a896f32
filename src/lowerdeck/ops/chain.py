"""Several elementwise steps on one tensor, as one function."""

from torch import Tensor

from lowerdeck.ir.graph import Graph
from lowerdeck.ir.interpret import evaluate
from lowerdeck.ir.node import Node, op
from lowerdeck.ops.elementwise import Elementwise
from lowerdeck.ops.movement import reshape


@op
class Chain(Elementwise):
    """`body` has one input and one output, of a single element. Quantized targets make it one table."""

    x: Node
    body: Graph
    needs_fine_table: bool = False
    """Whether it bends too sharply near zero for one table over its input's 16-bit grid."""

    def eval(self, x: Tensor) -> Tensor:
        values = {self.body.inputs[0]: x}
        for node in self.body.nodes[1:]:
            value = evaluate(node, values)
            values[node] = value if node.inputs else value.reshape(())
        return values[self.body.outputs[0]]

    def expand(self) -> Node:
        inlined = {self.body.inputs[0]: self.x}
        for node in self.body.nodes[1:]:
            inlined[node] = node.replace(**node.operands(inlined)) if node.inputs else reshape(node, (1,) * self.rank)
        return inlined[self.body.outputs[0]]

    @property
    def label(self) -> str:
        return "+".join(node.label for node in self.body.nodes if node.inputs)
