"""Rewrites the tables of docs/operators.md from a sweep's outcomes, and by trying the int8 targets.

python tests/opinfo.py --json outcomes.json && python tests/operator_table.py outcomes.json
"""

import json
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import torch
from opinfo import KINDS, RIGHT, TARGETS, Outcome, as_model, is_listed, operators, samples_of

import lowerdeck

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARK = "<!-- What follows is generated. -->"
INT8_TARGETS = ("TOSA-1.0+INT", "ethos-u55-128", "ethos-u85-256")


def float_cell(outcomes):
    right = [outcome for outcome in outcomes if outcome.verdict == RIGHT]
    on_cpu = sum(outcome.on_cpu for outcome in right)
    return f"{len(right)}/{len(outcomes)}" + (f", {on_cpu} CPU" if on_cpu else "")


def int8_cell(model, inputs, target):
    for fallback, cell in ((False, "yes"), (True, "CPU")):
        try:
            lowerdeck.compile(model, inputs, target, "int8", [inputs], fallback=fallback, verify=False)
        except lowerdeck.LowerdeckError:
            continue
        return cell
    return "no"


def row(op, by_target):
    samples = samples_of(op)
    tried = [as_model(op, samples[o.sample]) for o in by_target["TOSA-1.0+FP"] if o.verdict == RIGHT]
    typical = max(tried, key=lambda case: (min(case[1][0].numel(), 16), -abs(case[1][0].dim() - 4)), default=None)
    int8 = [int8_cell(*typical, target) if typical else "no" for target in INT8_TARGETS]
    return [f"`{short(op.full_name)}`", *(float_cell(by_target[target]) for target in TARGETS), *int8]


def short(name):
    return name.removeprefix("nn.functional.")


def table(rows):
    header = ["Operator", *TARGETS, *INT8_TARGETS]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def main(paths):
    torch.set_num_threads(1)
    found = defaultdict(lambda: defaultdict(list))
    for line in (line for path in paths for line in Path(path).read_text().splitlines()):
        outcome = Outcome(**json.loads(line))
        found[outcome.operator][outcome.target].append(outcome)
    known, names = operators(torch.float32), sorted(found, key=short)
    sections = {}
    for kind, patterns in KINDS.items():
        members = [name for name in names if re.fullmatch("|".join(patterns.split()), short(name).partition(".")[0])]
        sections[f"## {kind.capitalize()}"] = table(row(known[name], found[name]) for name in members)
    others = defaultdict(list)
    for name in (name for name in names if not is_listed(name)):
        working = [target for target in TARGETS if any(o.verdict == RIGHT for o in found[name][target])]
        others[" and ".join(working) or "no target"].append(f"`{short(name)}`")
    for targets, members in sorted(others.items(), reverse=True):
        sections[f"## Other operators with a right sample on {targets}"] = textwrap.fill(", ".join(members), 120)
    prose = PAGE.read_text().partition(MARK)[0]
    PAGE.write_text(prose + "\n\n".join([MARK, *(part for section in sections.items() for part in section)]) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
