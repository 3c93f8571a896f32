"""Decides which sites are held wider than eight bits, by the error that saves against the time it costs."""

from collections.abc import Mapping
from dataclasses import dataclass

from lowerdeck import ops
from lowerdeck.errors import InputError
from lowerdeck.ir.graph import Graph, post_order
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import upper
from lowerdeck.options import PRECISIONS, unknown
from lowerdeck.quantize.result import Support
from lowerdeck.quantize.sites import Sites, is_entry

# Removing this much relative squared error from the outputs is worth doubling the model's run time.
_ERROR_WORTH_DOUBLING = 0.04
# Callers expect int8 at a file's ends, so those are widened only to avoid an error this large.
_ERROR_AT_ENDS = 0.01
_DEPTHWISE_SLOWDOWN = 6
_FLOAT_SLOWDOWN = 2.0

SENSITIVE = "sensitive to rounding"


def module_of(node: Node) -> str:
    return node.source.module if node.source else ""


def requested_widths(graph: Graph, sites: Sites, precision: Mapping[str, str], support: Support) -> dict[Node, bool]:
    """Whether each site that a named module reads or writes is wide. The longest matching path decides."""
    wide: dict[Node, bool] = {}
    for path, name in sorted(precision.items(), key=lambda item: len(item[0])):
        for node in nodes_in_module(graph, path, name, "float" if support.has_float else "int16"):
            wide |= {sites.owner[n]: name != "int8" for n in (node, *node.inputs) if n in sites.owner}
    return wide


def nodes_in_module(graph: Graph, path: str, name: str, wide_name: str) -> list[Node]:
    if name not in PRECISIONS:
        raise unknown("precision", name, PRECISIONS)
    if name not in ("int8", wide_name):
        raise InputError(f"this target cannot run '{path}' in {name}; its wider precision is {wide_name}")
    found = [node for node in graph.nodes if node.inputs and (not path or f"{module_of(node)}.".startswith(f"{path}."))]
    if not found:
        modules = dict.fromkeys(module_of(node) for node in graph.nodes if node.inputs)
        hint = str(unknown("module", path, modules)).partition("Choose from")[0]
        raise InputError(f"{hint}(A batch norm or activation that was fused goes by its layer's path.)")
    return found


@dataclass
class Widths:
    graph: Graph
    sites: Sites
    support: Support

    def __post_init__(self) -> None:
        self.total_cost = sum(max(self.cost(node), self.fetch_cost(node, 8)) for node in self.graph.nodes) or 1
        self.readers = {site: self.sites.readers(self.graph, site) for site in self.sites.members}

    def cost(self, node: Node) -> float:
        """Run time in int8 multiply-adds, roughly."""
        per_element = self.support.macs_per_element
        if isinstance(node, ops.Weighted):
            depth = node.weight.numel / upper(node.weight.shape[0])
            macs = node.numel * max(per_element, depth * _DEPTHWISE_SLOWDOWN ** getattr(node, "is_depthwise", False))
            # With few positions, a layer takes as long as decoding its weights.
            return max(macs, 0 if self.support.macs_per_weight_byte else node.weight.numel * per_element / 2)
        if isinstance(node, ops.MatMul | ops.Attention):
            return node.numel * (per_element + upper(node.inputs[1].shape[-2]))
        if isinstance(node, ops.Reshape) or not node.inputs:
            return 0
        return per_element * max(node.numel, node.inputs[0].numel)

    def as_error(self, extra_cost: float) -> float:
        """The error that is as bad as this much more run time."""
        return _ERROR_WORTH_DOUBLING * extra_cost / self.total_cost

    def fetch_cost(self, node: Node, bits: int) -> float:
        """The time to read a layer's weights, which an NPU keeps compressed to about their entropy."""
        return (
            node.weight.numel * (bits - 1.3) / 8 * self.support.macs_per_weight_byte
            if isinstance(node, ops.Weighted)
            else 0
        )

    def weight_bits(self, layer: Node, error: float) -> int:
        """Fewer than eight, where the layer waits for its weights and feels little of their `error` at eight."""

        def loss(bits: int) -> float:
            return error * 4 ** (8 - bits) + self.as_error(max(self.cost(layer), self.fetch_cost(layer, bits)))

        return min(range(8, 3, -1), key=loss)

    def neighbours(self, site: Node) -> list[Node]:
        return [node for node in (*self.sites.members[site], *self.readers[site]) if node and node.inputs]

    def is_end(self, site: Node) -> bool:
        readers = self.readers[site]
        leaves = None in readers or any(isinstance(reader, ops.Cast) and reader.is_float for reader in readers)
        return leaves or any(isinstance(n, ops.Input | ops.Cast) and is_entry(n) for n in self.sites.members[site])

    def widening_cost(self, site: Node) -> float:
        if self.support.has_float:
            # Linear layers stay fast beside floats, by quantizing each row at run time.
            slowed = (node for node in self.neighbours(site) if not isinstance(node, ops.Linear))
            return _FLOAT_SLOWDOWN * sum(map(self.cost, slowed)) + self.support.macs_per_element * site.numel
        moved: float = sum(node.numel for node in self.sites.members[site] if not isinstance(node, ops.Reshape))
        # Beside a narrow operand or result, a wide one takes a step of its own.
        meets = any(isinstance(r, ops.Binary) and r.a.numel == r.b.numel for r in self.readers[site])
        moved *= 0.3 + 2.5 * (meets or any(isinstance(node, ops.Chain) for node in self.neighbours(site)))
        slowed = (reader for reader in self.readers[site] if reader and not isinstance(reader, ops.Chain))
        return sum(map(self.cost, slowed)) + self.support.macs_per_element * moved

    def price_of_float_readers(self, site: Node) -> float:
        """As an error: the linear layers that read the site run in float, and do not round it by row."""
        layers = (reader for reader in self.readers[site] if isinstance(reader, ops.Linear))
        return self.as_error(_FLOAT_SLOWDOWN * sum(map(self.cost, layers)))

    def choose(self, errors: dict[Node, float], forced: dict[Node, str | None], all_wide: bool) -> dict[Node, str]:
        """The wide sites, each with its reason. In `forced`, None keeps a site at eight bits."""
        reasons: dict[Node, str | None] = {}
        integer_ends = self.support.integer_ends or not self.support.has_float
        for site, error in errors.items():
            if not self.support.wide_matmul and any(isinstance(r, ops.MatMul | ops.ArgMax) for r in self.readers[site]):
                reasons[site] = None
            elif site in forced:
                reasons[site] = forced[site]
            elif all_wide:
                reasons[site] = ""
            elif integer_ends and self.is_end(site):
                reasons[site] = SENSITIVE if error > _ERROR_AT_ENDS and not self.support.has_float else None
            elif error > self.as_error(self.widening_cost(site)):
                reasons[site] = SENSITIVE
            elif not self.support.has_float and self._is_unbounded(site):
                reasons[site] = "an operand of a division"
        if self.support.has_float:
            self._leave_float_regions_alone(reasons, errors)
        else:
            self._match_operands(reasons, errors)
        return {site: reason for site, reason in reasons.items() if reason is not None}

    def _match_operands(self, reasons: dict[Node, str | None], errors: dict[Node, float]) -> None:
        """An NPU combines operands of one width in one step, and of two widths in three."""
        for node in self.graph.nodes:
            operands = [self.sites.owner[x] for x in node.inputs if x in self.sites.owner]
            if isinstance(node, ops.Binary) and any(reasons.get(site) for site in operands):
                for site in operands:
                    if site in errors and self.readers[site] == [node]:
                        reasons.setdefault(site, "combined with a 16-bit tensor")

    def _is_unbounded(self, site: Node) -> bool:
        """A quotient's error is relative to its divisor, which one grid of eight bits cannot follow."""
        return any(
            isinstance(reader, ops.Binary) and reader.kind == "div" for reader in self.readers[site]
        ) and not any(isinstance(reader, ops.Reduce) for reader in self.readers[site])

    def _leave_float_regions_alone(self, reasons: dict[Node, str | None], errors: dict[Node, float]) -> None:
        """Rounding costs accuracy, and saves time only on the way into or out of an int8 layer."""
        for site in errors:
            neighbours = self.neighbours(site)
            blocker = next((node for node in neighbours if not _has_int8_form(node)), None)
            if blocker and not any(isinstance(node, ops.Conv | ops.ConvTranspose) for node in neighbours):
                reasons.setdefault(site, f"beside {blocker.label}, which has no int8 form here")

        def sites_of(node: Node) -> list[Node]:
            return [self.sites.owner[n] for n in (node, *node.inputs) if n in self.sites.owner]

        def runs_in_int8(node: Node) -> bool:
            return _has_int8_form(node) and not any(reasons.get(site) for site in sites_of(node))

        def linked(site: Node) -> list[Node]:
            return [other for node in self.neighbours(site) if runs_in_int8(node) for other in sites_of(node)]

        layers = [node for node in self.graph.nodes if isinstance(node, ops.Weighted) and runs_in_int8(node)]
        anchors = [site for node in layers for site in sites_of(node)] + [s for s, why in reasons.items() if not why]
        useful = set(post_order(anchors, linked))
        for site in errors.keys() - useful:
            reasons.setdefault(site, "no int8 layer is beside it")


def _has_int8_form(node: Node) -> bool:
    """On a target that has floats too."""
    if isinstance(node, ops.Binary | ops.Reduce):
        return node.kind in ("add", "sub", "mul", "mean", "max") and not (
            isinstance(node, ops.Binary) and node.kind == "max"
        )
    if isinstance(node, ops.Weighted):
        return isinstance(node.weight, ops.Const | ops.Weights)
    if isinstance(node, ops.Take):
        return not isinstance(node.x, ops.Const)
    return node.keeps_values or isinstance(node, ops.Chain | ops.Unary | ops.Clamp | ops.Requantize | ops.AvgPool)
