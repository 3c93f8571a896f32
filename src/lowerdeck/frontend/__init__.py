"""From a PyTorch model to the IR."""

from lowerdeck.frontend import (  # noqa: F401  (each registers its importers)
    aten_arithmetic,
    aten_indexing,
    aten_layers,
    aten_pooling,
    aten_recurrent,
    aten_reductions,
    aten_shapes,
    aten_sorting,
    composites,
    pt2e,
)
