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
    macs_per_element: float = 24
    """An elementwise step takes as long as this many multiply-adds."""
    macs_per_weight_byte: float = 0
    """Where compressed weights stream from slow memory: the multiply-adds that fit in one byte's time."""
    channel_block: int = 0
    """Tensors join along their channels for nothing, at multiples of this many. Zero if they never do."""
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
    blamed: list[str] = field(default_factory=list)
    """The layers that lose most accuracy, worst first."""
