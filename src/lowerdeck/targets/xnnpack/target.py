"""A .pte for the stock ExecuTorch runtime, with XNNPACK as its delegate."""

from lowerdeck.errors import require_extra
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.rewrite import rewrite
from lowerdeck.lowering.partition import Partition
from lowerdeck.lowering.placement import Route
from lowerdeck.options import Options, TargetName
from lowerdeck.pte.method import DelegateCall
from lowerdeck.quantize.result import Support
from lowerdeck.runtime import jobs, sessions
from lowerdeck.runtime.worker import shared_worker
from lowerdeck.targets.base import PteTarget
from lowerdeck.targets.xnnpack import blob, lower
from lowerdeck.targets.xnnpack.rewrites import rewrites


class XnnpackTarget(PteTarget):
    device = "xnnpack"
    runtime = sessions.EXECUTORCH
    most_nodes = blob.MOST_NODES

    def __init__(self, name: TargetName, options: Options) -> None:
        super().__init__(name, options)
        self.support = Support(has_float=True, integer_ends=options.quantized_io)

    def prepare_tools(self, verify: bool) -> None:
        if verify:
            require_extra("executorch", "xnnpack", "Verifying a .pte")
            shared_worker().preload(jobs.EXECUTORCH)

    def prepare(self, graph: Graph) -> Graph:
        return rewrite(graph, rewrites)

    def delegate_route(self) -> Route:
        return lower.lower

    def encode(self, partition: Partition) -> DelegateCall:
        return blob.encode(partition)
