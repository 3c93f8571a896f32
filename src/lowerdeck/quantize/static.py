"""Static quantization: every activation gets a grid from calibration data."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.errors import InputError
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.ir.quant import Quant
from lowerdeck.ir.rewrite import substitute
from lowerdeck.quantize import equalize
from lowerdeck.quantize.prepare import prepare
from lowerdeck.quantize.ranges import HEADROOM, Range, best_range, full_range, rare_value_risk, table_error, wide_error
from lowerdeck.quantize.result import Findings, Quantized, Support
from lowerdeck.quantize.rounding import round_in_order
from lowerdeck.quantize.samples import Calibration
from lowerdeck.quantize.sites import Sites, find_sites, is_activation, is_entry
from lowerdeck.quantize.statistics import Statistics, measure_ranges, measure_sensitivity
from lowerdeck.quantize.weights import compensate, quantize_rows
from lowerdeck.quantize.widths import Widths, requested_widths

_SENSITIVITY_SAMPLES = 8
_ERROR_WORTH_COMPENSATING = 1e-4
_LONGEST_COMPENSATED_ROW = 1200


@dataclass
class Plan:
    """By node of the float graph."""

    grids: dict[Node, Quant | None]
    scales: dict[Node, Tensor] = field(default_factory=dict)
    compensated: set[Node] = field(default_factory=set)
    weight_bits: dict[Node, int] = field(default_factory=dict)
    errors: dict[Node, float] = field(default_factory=dict)
    reasons: dict[Node, str] = field(default_factory=dict)


def quantize_statically(
    graph: Graph, support: Support, calibration: Calibration, precision: Mapping[str, str], all_wide: bool
) -> Quantized:
    came_quantized = any(node.quant for node in graph.nodes)
    stream = calibration.stream() if calibration.is_given else iter([calibration.in_graph_order(calibration.example)])
    first = next(stream)
    graph = prepare(graph, support, first)
    sites = find_sites(graph)
    preset = {site: grid for site in sites.members if (grid := _preset_grid(site))}
    if not calibration.is_given:
        _require_all_preset(sites, preset, came_quantized, support)
        plan = Plan({site: preset.get(site) for site in sites.members})
    else:
        groups = equalize.find_groups(graph)
        by_channel = dict.fromkeys(sites.members, False) | {
            n: True for g in groups for n in g.nodes if n in sites.members
        }
        found = measure_ranges(graph, by_channel, itertools.chain([first], stream))
        calibration.progress("Measuring sensitivity")
        measure_sensitivity(graph, found, [*map(calibration.in_graph_order, calibration.kept[:_SENSITIVITY_SAMPLES])])
        widths = Widths(graph, sites, support)
        plan = _plan(widths, groups, found, preset, precision, calibration.count, all_wide)

    calibration.progress("Rounding weights")
    original: dict[Node, Node] = {}

    def equalized(old: Node, node: Node) -> Node:
        is_wide = bool(old.inputs) and sites.owner.get(old.inputs[0]) in plan.reasons
        original[node := equalize.rescaled(old, node, plan.scales, 16 if is_wide and not support.has_float else 8)] = (
            old
        )
        return node

    graph = substitute(graph, equalized)
    converter = _Converter(
        {node: plan.grids[sites.owner[old]] for node, old in original.items() if old in sites.owner},
        {node for node, old in original.items() if old in plan.compensated},
        {node: plan.weight_bits.get(old, 8) for node, old in original.items()},
        support,
        keeps_float_layers=not calibration.is_given,
    )
    quantized = round_in_order(graph, [*map(calibration.in_graph_order, calibration.kept)], converter.convert)
    result = Quantized(quantized.with_results(converter.as_result), calibration.kept, _findings(plan, sites))
    result.blamed = [str(site.source or site.label) for site, _ in Counter(plan.errors).most_common(3)]
    return result


def _preset_grid(site: Node) -> Quant | None:
    if isinstance(site, ops.Cast) and site.x.dtype == torch.bool:
        return site.quant or Quant.covering(0, 1)
    return site.quant


def _require_all_preset(sites: Sites, preset: dict[Node, Quant], came_quantized: bool, support: Support) -> None:
    if not came_quantized:
        raise InputError(
            "static quantization needs `calibration`: some typical inputs, about 64. "
            "Ranges taken from a random example would give a bad model without a sign."
        )
    missing = [site for site in sites.members if site not in preset and site.inputs]
    if missing and not support.has_float:
        names = ", ".join(dict.fromkeys(str(site.source or site.label) for site in missing[:5]))
        raise InputError(f"this target has no floats, and the model leaves {names} in float; pass `calibration`")


def _choose_range(widths: Widths, site: Node, found: dict[Node, Statistics]) -> Range:
    graph, readers = widths.graph, widths.readers[site]
    # Clipped outputs would tie; a table's rows and a sum's terms may be rare without being unimportant.
    if None in readers or isinstance(site, ops.Cast | ops.Take) or any(isinstance(r, ops.ArgMax) for r in readers):
        return full_range(found[site])
    reader, risk = graph.sole_user(site), rare_value_risk(site)
    if isinstance(reader, ops.Chain | ops.Clamp | ops.Unary) and reader in found:
        return best_range(found[site], reader.eval, found[reader], risk)
    return best_range(found[site], None, found[site], risk)


def _plan(
    widths: Widths,
    groups: list[equalize.Group],
    found: dict[Node, Statistics],
    preset: dict[Node, Quant],
    precision: Mapping[str, str],
    sample_count: int,
    all_wide: bool,
) -> Plan:
    graph, sites, support = widths.graph, widths.sites, widths.support
    ranges = {site: _choose_range(widths, site, found) for site in sites.members if site not in preset}
    requested = requested_widths(graph, sites, precision, support)
    forced = {site: "as requested" if wide else None for site, wide in requested.items()}
    if support.has_float:
        forced |= {site: "it holds infinities" for site in ranges if not found[site].is_finite}

    def errors() -> dict[Node, float]:
        return {site: chosen.error for site, chosen in ranges.items()}

    plan = Plan(dict(preset))
    for group in groups:
        best = equalize.best_equalization(graph, group, found, ranges, sample_count)
        if (
            best
            and not any(forced.get(node) for node in group.nodes)
            and _is_worth(widths, group, best, ranges, found, all_wide)
        ):
            plan.scales |= dict.fromkeys(group.nodes, best.scales)
            ranges |= best.ranges
    plan.reasons = widths.choose(errors(), forced, all_wide)
    for site, chosen in ranges.items():
        if site not in plan.reasons:
            plan.grids[site], plan.errors[site] = Quant.covering(chosen.low, chosen.high), chosen.error
        else:
            plan.grids[site] = None if support.has_float else _wide_grid(widths, site, chosen, found[site], plan)
    for layer in graph.nodes:
        if isinstance(layer, ops.Conv | ops.Linear) and isinstance(layer.weight, ops.Const) and layer.x in sites.owner:
            error = _weight_error(layer, found[sites.owner[layer.x]], found[sites.owner[layer]])
            is_chosen = all_wide or sites.owner[layer] in requested or not error
            plan.weight_bits[layer] = bits = 8 if is_chosen else widths.weight_bits(layer, error)
            is_short = layer.weight.value[0].numel() <= _LONGEST_COMPENSATED_ROW
            if error * 4 ** (8 - bits) > _ERROR_WORTH_COMPENSATING and is_short:
                plan.compensated.add(layer)
    return plan


def _is_worth(
    widths: Widths,
    group: equalize.Group,
    best: equalize.Equalization,
    ranges: dict[Node, Range],
    found: dict[Node, Statistics],
    all_wide: bool,
) -> bool:
    """Against leaving the group as it is, with each site widened or not as suits it."""

    def loss(site: Node, chosen: Range, gated: bool) -> float:
        left = 0 if widths.support.has_float else wide_error(chosen)
        table = widths.graph.sole_user(site)
        if isinstance(table, ops.Chain) and table in found and not (gated or widths.support.has_float):
            left += table_error(chosen, found[site], table.eval, found[table])
        return left if all_wide else min(chosen.error, left + widths.as_error(widths.widening_cost(site)))

    in_weights = sum(ranges[site].error - best.ranges[site].error for site in best.ranges) - best.gain
    price = in_weights + widths.as_error(2.5 * sum(map(widths.cost, group.gates)))
    return price < sum(loss(site, ranges[site], False) - loss(site, best.ranges[site], True) for site in best.ranges)


def _wide_grid(widths: Widths, site: Node, narrow: Range, seen: Statistics, plan: Plan) -> Quant:
    low, high, _ = narrow if site in plan.scales else full_range(seen)
    # A table spreads its 512 segments over the grid, so that a flat tail would only coarsen it.
    if isinstance(widths.graph.sole_user(site), ops.Chain):
        low, high = narrow.low, narrow.high
    match site:
        case ops.Clamp(ops.Reduce("sum", terms)) if terms.label == "exp":
            high = max(high, terms.numel / site.numel / HEADROOM)  # attention can always be spread evenly
    return Quant.covering(low * HEADROOM, high * HEADROOM, 16)


def _weight_error(layer: ops.Weighted, before: Statistics, after: Statistics) -> float:
    if not before.probes:
        return 0
    weight = layer.weight.eval()
    axes = tuple(range(1, weight.dim()))
    steps = torch.maximum(weight.amax(axes), -weight.amin(axes)) / 127
    power = (
        before.variance
        if len(before.variance) == len(weight) and weight.shape[-1] == 1
        else before.probes[0].square().mean()
    )
    sensitivity = after.sensitivity if len(after.sensitivity) == len(weight) else after.sensitivity.sum() / len(weight)
    return float((steps.square() * sensitivity * power).sum()) * weight[0].numel() / 12


def _findings(plan: Plan, sites: Sites) -> Findings:
    findings = Findings()
    total = sum(plan.errors.values()) or 1
    for site, error in plan.errors.items():
        findings.error_shares[id(site.source)] = findings.error_shares.get(id(site.source), 0) + error / total
    for site, reason in plan.reasons.items():
        findings.reasons |= {id(node.source): reason for node in sites.members[site] if reason}
    return findings


def _as_float(node: Node) -> Node:
    return ops.Requantize(node, source=node.source) if node.quant else node


def _on_own_grid(constant: ops.Const, bits: int) -> Node:
    if constant.quant or not constant.numel:
        return constant
    low, high = constant.value.nan_to_num(0, 0, 0).aminmax()
    return constant.replace(quant=Quant.covering(float(low), float(high), bits))


@dataclass
class _Converter:
    grids: dict[Node, Quant | None]
    compensated: set[Node]
    weight_bits: dict[Node, int]
    support: Support
    keeps_float_layers: bool

    def convert(self, old: Node, node: Node, values_of: Callable[[Node], list[Tensor]]) -> Node:
        grid = self.grids.get(old, old.quant) if is_activation(old) else None
        if isinstance(node, ops.Cast) and node.is_float and node.x.quant:
            return node.replace(x=_as_float(node.x))
        if is_activation(old) and is_entry(old):
            return ops.Requantize(node, quant=grid, source=old.source) if grid else node
        if isinstance(node, ops.Weighted):
            return self._layer(old, node.replace(quant=grid), values_of)
        if not node.inputs:
            return node
        if isinstance(node, ops.Clamp) and grid and node.x.quant == grid:
            saturates_alike = [*map(grid.code, node.bounds)] == [grid.lowest, grid.highest]
            return node.x if saturates_alike else node.replace(quant=grid)
        if node.keeps_values:
            return node.map_inputs(
                lambda x: self._moved_to(grid, x, old) if x.dtype == torch.float32 else x, quant=grid
            )
        grids = [x.quant for x in node.inputs if is_activation(x)] + [grid] * is_activation(node)
        if not grids or not all(grids):
            return node.replace(quant=grid)
        bits = max(each.bits for each in grids if each)
        # A constant that is selected goes on the result's own grid, where minus infinity saturates.
        if isinstance(node, ops.Where):
            return node.map_inputs(
                lambda x: x.replace(quant=grid) if isinstance(x, ops.Const) and x.is_float else x, quant=grid
            )
        if isinstance(node, ops.MatMul) and not self.support.wide_matmul:
            bits = 8
        return node.map_inputs(
            lambda x: _on_own_grid(x, bits) if isinstance(x, ops.Const) and x.is_float else x, quant=grid
        )

    def as_result(self, node: Node) -> Node:
        if isinstance(node, ops.Const) and node.dtype == torch.float32 and not self.support.has_float:
            node = _on_own_grid(node, 8)
        return _as_float(node)

    @staticmethod
    def _moved_to(grid: Quant | None, operand: Node, user: Node) -> Node:
        if operand.quant == grid:
            return operand
        if isinstance(operand, ops.Const | ops.Weights):
            return ops.Const(operand.value, quant=grid)
        return ops.Requantize(operand, quant=grid, source=user.source)

    def _layer(self, old: Node, layer: ops.Weighted, values_of: Callable[[Node], list[Tensor]]) -> Node:
        source, result = layer.x.quant, layer.quant
        if not isinstance(layer.weight, ops.Const) or (self.keeps_float_layers and not (source and result)):
            return layer
        if source and result:
            # The bias must fit the accumulator, and the rescaling must not be vanishingly small.
            unit = source.scale * 2 ** (source.bits - 8)
            reach = torch.zeros(1) if layer.bias is None else layer.bias.eval().abs()
            smallest = (reach * 2**-28).clamp(min=result.scale * 2**-30) / unit
            weights = quantize_rows(layer.weight.value, smallest, self.weight_bits[old])
        elif isinstance(layer, ops.Linear):
            weights, layer = quantize_rows(layer.weight.value), layer.replace(dynamic=True)
        else:
            return layer
        if old in self.compensated:
            weights = compensate(layer, weights, values_of(layer.x))
        return layer.replace(weight=weights)
