"""Helpers that every test shares."""

import runpy
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils import _pytree as pytree

from lowerdeck.formats import identify

FLOAT_TARGETS = ["xnnpack", "TOSA-1.0+FP", "TOSA-0.80+MI"]
INT8_TARGETS = ["xnnpack", "TOSA-1.0+INT", "TOSA-0.80+BI"]


class Net(nn.Module):
    """Runs `body(*inputs)`, or `body(self, *inputs)` if it has parts: submodules, parameters or buffers."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        self.has_parts = bool(parts)
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, *inputs):
        return self.body(self, *inputs) if self.has_parts else self.body(*inputs)


def eager(model, *inputs, **kwargs):
    with torch.no_grad():
        outputs = model(*pytree.tree_map_only(torch.Tensor, torch.clone, inputs), **kwargs)
    return [torch.as_tensor(leaf).clone() for leaf in pytree.tree_leaves(outputs) if leaf is not None]


def assert_matches(actual, expected, tolerance=2e-5, absolute=None):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=absolute or tolerance, equal_nan=True)


def sqnr(actual, expected):
    return float(20 * torch.log10(expected.double().norm() / (actual.double() - expected.double()).norm()))


def kernel_calls(program):
    """How often a .pte's first method calls each CPU kernel on tensors."""
    plan = identify.read_contents(program.data).file.program["execution_plan"][0]
    calls = (instruction["instr_args"] for instruction in plan["chains"][0]["instructions"])
    names = (plan["operators"][call["op_index"]]["name"] for kind, call in calls if kind == "KernelCall")
    return Counter(name for name in names if name != "aten::sym_size" and not name.startswith("executorch_prim"))


@cache
def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py")))
