"""Helpers that every test shares."""

import torch
from torch import nn
from torch.utils import _pytree as pytree

FLOAT_TARGETS = ["xnnpack", "TOSA-1.0+FP", "TOSA-0.80+MI"]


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
    return [torch.as_tensor(leaf) for leaf in pytree.tree_leaves(outputs) if leaf is not None]


def assert_matches(actual, expected, tolerance=2e-5):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def sqnr(actual, expected):
    return float(20 * torch.log10(expected.double().norm() / (actual.double() - expected.double()).norm()))
