"""Static quantization: every activation gets a grid from calibration data."""

import itertools
from collections import Counter
from collections.abc import Mapping

import torch

from lowerdeck import ops
from lowerdeck.errors import InputError
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.ir.quant import Quant
from lowerdeck.ir.rewrite import substitute
from lowerdeck.quantize import equalize, pieces
from lowerdeck.quantize.convert import Converter
from lowerdeck.quantize.groups import scale_groups
from lowerdeck.quantize.plan import Plan, make_plan
from lowerdeck.quantize.prepare import prepare
from lowerdeck.quantize.result import Findings, Quantized, Support
from lowerdeck.quantize.rounding import round_in_order
from lowerdeck.quantize.samples import Calibration
from lowerdeck.quantize.sites import Sites, find_sites
from lowerdeck.quantize.statistics import measure_ranges, measure_sensitivity, telling_samples
from lowerdeck.quantize.widths import Widths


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
        groups = scale_groups(graph)
        by_channel = dict.fromkeys(sites.members, False) | {
            n: True for g in groups for n in g.nodes if n in sites.members
        }
        found, output_sizes = measure_ranges(graph, by_channel, itertools.chain([first], stream))
        calibration.progress("Measuring sensitivity")
        shares = telling_samples(output_sizes, calibration.kept_indices)
        telling = [(calibration.in_graph_order(calibration.kept[place]), share) for place, share in shares.items()]
        measure_sensitivity(graph, found, telling)
        widths = Widths(graph, sites, support)
        plan = make_plan(widths, groups, found, preset, precision, calibration.count, all_wide)

    calibration.progress("Rounding weights")
    original: dict[Node, Node] = {}

    def equalized(old: Node, node: Node) -> Node:
        node = pieces.reordered(old, node, plan.orders)
        node = node.replace(needs_fine_table=True) if old in plan.fine_tables else node
        is_wide = bool(old.inputs) and sites.owner.get(old.inputs[0]) in plan.reasons
        if old in plan.cut_gates and isinstance(node, ops.Chain):
            parts = pieces.cut(node, plan.scales[old])
            for part in parts:
                original.update({part: old, part.x: old.inputs[0]})
                original.update({x: old.inputs[0].inputs[0] for x in part.x.inputs if isinstance(x, ops.Slice)})
            node = ops.Concat(tuple(parts), node.rank - 1, source=node.source)
        else:
            node = equalize.rescaled(old, node, plan.scales, 16 if is_wide and not support.has_float else 8)
        original[node] = old
        return node

    graph = substitute(graph, equalized)
    converter = Converter(
        {node: plan.grids[sites.owner[old]] for node, old in original.items() if old in sites.owner},
        {node for node, old in original.items() if old in plan.compensated},
        {node: plan.weight_bits.get(old, 8) for node, old in original.items() if old not in plan.float_layers},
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


def _findings(plan: Plan, sites: Sites) -> Findings:
    findings = Findings()
    total = sum(plan.errors.values()) or 1
    for site, error in plan.errors.items():
        findings.error_shares[id(site.source)] = findings.error_shares.get(id(site.source), 0) + error / total
    for site, reason in plan.reasons.items():
        findings.reasons |= {id(node.source): reason for node in sites.members[site] if reason}
    return findings
