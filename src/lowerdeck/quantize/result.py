"""What the quantizer is told about a target, and what it gives back."""

from dataclasses import dataclass, field

from torch import Tensor

from lowerdeck.ir.graph import Graph
from lowerdeck.ir.rewrite import Rules


@dataclass(frozen=True)
class Support:
    """How a target computes on quantized tensors."""

    has_float: bool
    """If so, a tensor that needs more than 8 bits stays float. If not, it gets 16 bits."""
    wide_matmul: bool = True
    """Whether products of two activations, and argmax, take wide operands."""
    integer_ends: bool = False
    """Whether the file's inputs and outputs are integers even though the target has floats."""
    rules: tuple[Rules, ...] = ()
    """The target's own rewrites of the expanded graph, whose new tensors must be calibrated too."""


@dataclass
class Findings:
    """Keyed by the `id` of a node's source, which later stages keep."""

    reasons: dict[int, str] = field(default_factory=dict)
    error_shares: dict[int, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass
class Quantized:
    graph: Graph
    """It takes and returns floats, like the graph that it was made from."""
    samples: list[list[Tensor]] = field(default_factory=list)
    """A few of the calibration samples."""
    findings: Findings = field(default_factory=Findings)
    comparisons: list[tuple[list[Tensor], list[Tensor]]] = field(default_factory=list)
    """For some calibration samples, the outputs of the quantized graph and of the float one."""
    blamed: list[str] = field(default_factory=list)
    """The layers that lose most accuracy, worst first."""
