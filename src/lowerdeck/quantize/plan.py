"""Chooses each site's grid, the channel scales and the weights' precision, from what was measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.ir.node import Node
from lowerdeck.ir.quant import Quant
from lowerdeck.quantize import equalize, pieces
from lowerdeck.quantize.groups import Group, order_groups
from lowerdeck.quantize.ranges import (
    HEADROOM,
    Range,
    best_range,
    full_range,
    rare_value_risk,
    table_error,
    wide_error,
    wide_reach,
)
from lowerdeck.quantize.statistics import Statistics
from lowerdeck.quantize.widths import Widths, requested_widths

_ERROR_WORTH_COMPENSATING = 1e-4
_LONGEST_COMPENSATED_ROW = 1200
_STEPS_PER_GATE = 2.5
_STEPS_PER_FINE_TABLE = 10  # by Vela's estimates for U55
_NEGLIGIBLE_ERROR = 1e-6


@dataclass
class Plan:
    """By node of the float graph."""

    grids: dict[Node, Quant | None]
    scales: dict[Node, Tensor] = field(default_factory=dict)
    orders: dict[Node, Tensor] = field(default_factory=dict)
    cut_gates: set[Node] = field(default_factory=set)
    fine_tables: set[Node] = field(default_factory=set)
    compensated: set[Node] = field(default_factory=set)
    weight_bits: dict[Node, int] = field(default_factory=dict)
    float_layers: set[Node] = field(default_factory=set)
    errors: dict[Node, float] = field(default_factory=dict)
    reasons: dict[Node, str] = field(default_factory=dict)


def _choose_range(widths: Widths, site: Node, found: dict[Node, Statistics], sample_count: int) -> Range:
    graph, readers = widths.graph, widths.readers[site]
    # Clipped outputs would tie, and a table's rows may be rare without being unimportant.
    if None in readers or isinstance(site, ops.Cast | ops.Take) or any(isinstance(r, ops.ArgMax) for r in readers):
        return full_range(found[site])
    reader, function, after = graph.sole_user(site), None, found[site]
    if isinstance(reader, ops.Chain | ops.Clamp | ops.Unary) and reader in found:
        function, after = reader.eval, found[reader]
    # One element of one sample did reach the extreme, which counts in a small and sensitive tensor.
    span = float(after.high.max() - after.low.min())
    one_element = float(after.sensitivity.sum()) * span**2 / max(site.numel * sample_count, 1)
    return best_range(found[site], function, after, max(rare_value_risk(site), one_element))


def make_plan(
    widths: Widths,
    groups: list[Group],
    found: dict[Node, Statistics],
    preset: dict[Node, Quant],
    precision: Mapping[str, str],
    sample_count: int,
    all_wide: bool,
) -> Plan:
    graph, sites, support = widths.graph, widths.sites, widths.support
    ranges = {site: _choose_range(widths, site, found, sample_count) for site in sites.members if site not in preset}
    requested = requested_widths(graph, sites, precision, support)
    forced = {site: "as requested" if wide else None for site, wide in requested.items()}
    if support.has_float:
        forced |= {site: "it holds infinities" for site in ranges if not found[site].is_finite}

    plan = Plan(dict(preset))
    open_groups = [group for group in groups if not any(forced.get(node) for node in group.nodes)]
    _equalize(plan, widths, open_groups, found, ranges, sample_count, all_wide)
    plan.reasons = widths.choose({site: chosen.error for site, chosen in ranges.items()}, forced, all_wide)
    for site, chosen in ranges.items():
        if site not in plan.reasons:
            plan.grids[site], plan.errors[site] = Quant.covering(chosen.low, chosen.high), chosen.error
        else:
            plan.grids[site] = None if support.has_float else _wide_grid(widths, site, chosen, found[site], plan)
    total_error = sum(plan.errors.values())
    for layer in graph.nodes:
        if isinstance(layer, ops.Conv | ops.Linear) and isinstance(layer.weight, ops.Const) and layer.x in sites.owner:
            error = _weight_error(layer, found[sites.owner[layer.x]], found[sites.owner[layer]])
            if support.has_float and (site := sites.owner[layer.x]) in plan.reasons:
                by_row = ranges[site].error * found[site].share_left_by_row
                is_requested = requested.get(site) and requested.get(sites.owner[layer])
                if is_requested or by_row > widths.price_of_float_readers(site):
                    plan.float_layers.add(layer)
            is_chosen = all_wide or sites.owner[layer] in requested or not error
            plan.weight_bits[layer] = bits = 8 if is_chosen else widths.weight_bits(layer, error)
            error *= 4 ** (8 - bits)
            total_error += error
            is_short = layer.weight.value[0].numel() <= _LONGEST_COMPENSATED_ROW
            if error > _ERROR_WORTH_COMPENSATING and is_short:
                plan.compensated.add(layer)
    plan.fine_tables = {node for node in graph.nodes if _needs_fine_table(node, plan, widths, found, total_error)}
    return plan


def _needs_fine_table(
    node: Node, plan: Plan, widths: Widths, found: dict[Node, Statistics], other_error: float
) -> bool:
    """Where one table's error outweighs the time of a second, or all the model's other errors together."""
    if not isinstance(node, ops.Chain) or node not in found or node in plan.scales:
        return False
    site = widths.sites.owner[node.x]
    grid = plan.grids[site]
    if not grid or grid.bits != 16:
        return False
    price = widths.as_error(_STEPS_PER_FINE_TABLE * widths.cost(node))
    error = table_error(grid.reach * grid.scale, found[site], node.eval, found[node])
    return error > min(price, max(other_error, _NEGLIGIBLE_ERROR))


def _equalize(
    plan: Plan,
    widths: Widths,
    groups: list[Group],
    found: dict[Node, Statistics],
    ranges: dict[Node, Range],
    sample_count: int,
    all_wide: bool,
) -> None:
    """Gives scales to the groups that gain by them, and updates `ranges`."""
    graph, block = widths.graph, widths.support.channel_block
    movable = {node: group for group in (order_groups(graph) if block else ()) for node in group.nodes}
    chosen: dict[Group, equalize.Equalization] = {}
    offers = []
    for group in groups:
        gated = equalize.best_equalization(graph, group, found, ranges, sample_count)
        price = widths.as_error(_STEPS_PER_GATE * sum(map(widths.cost, group.gates)))
        benefit = _benefit(widths, gated, ranges, found, all_wide, has_table=False) - price if gated else 0
        if gated and benefit > 0:
            chosen[group] = gated
        if (gate := pieces.divisible_gate(graph, group, block)) and gate in movable and gate in found:
            coarsen = partial(pieces.in_pieces, sensitivity=found[gate].sensitivity, block=block)
            if cut := equalize.best_equalization(graph, group, found, ranges, sample_count, coarsen):
                lead = _benefit(widths, cut, ranges, found, all_wide, has_table=True) - max(benefit, 0)
                offers.append((lead, gate, group, cut))
    # Neighbouring layers may share one order of channels, and the one that gains most sets it.
    for lead, gate, group, cut in sorted(offers, key=lambda offer: -offer[0]):
        if lead > 0 and gate not in plan.orders:
            plan.orders |= dict.fromkeys(movable[gate].nodes, cut.scales.argsort(descending=True, stable=True))
            plan.cut_gates.add(gate)
            chosen[group] = cut
    for group, best in chosen.items():
        plan.scales |= {n: best.scales[plan.orders[n]] if n in plan.orders else best.scales for n in group.nodes}
        ranges |= best.ranges


def _benefit(
    widths: Widths,
    best: equalize.Equalization,
    ranges: dict[Node, Range],
    found: dict[Node, Statistics],
    all_wide: bool,
    has_table: bool,
) -> float:
    """Against leaving the group as it is, with each site widened or not as suits it."""

    def loss(site: Node, chosen: Range, has_table: bool) -> float:
        by_row = min(chosen.error * found[site].share_left_by_row, widths.price_of_float_readers(site))
        left = by_row if widths.support.has_float else wide_error(chosen)
        table = widths.graph.sole_user(site)
        if isinstance(table, ops.Chain) and table in found and has_table and not widths.support.has_float:
            left += table_error(wide_reach(chosen), found[site], table.eval, found[table])
        return left if all_wide else min(chosen.error, left + widths.as_error(widths.widening_cost(site)))

    in_weights = sum(ranges[site].error - best.ranges[site].error for site in best.ranges) - best.gain
    saved = sum(loss(site, ranges[site], True) - loss(site, best.ranges[site], has_table) for site in best.ranges)
    return saved - in_weights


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
