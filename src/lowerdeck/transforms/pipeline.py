"""The order of the target-neutral stages."""

from lowerdeck.ir.graph import Graph
from lowerdeck.transforms.affine import fold_norm_affines
from lowerdeck.transforms.chains import name_activations
from lowerdeck.transforms.demand import narrow_to_demand
from lowerdeck.transforms.fuse import attach_grids, fuse
from lowerdeck.transforms.layout import optimize_layout


def optimize(graph: Graph, for_static_quantization: bool) -> Graph:
    graph = name_activations(optimize_layout(graph))
    # Twice, because a layer that was split can then take its part's scale.
    graph = fuse(narrow_to_demand(fuse(graph)))
    return attach_grids(fold_norm_affines(graph, even_if_shared=for_static_quantization))
