"""Whole architectures compile, and match PyTorch on the vendors' runtimes."""

import pytest
from architectures import ARCHITECTURES, build
from support import FLOAT_TARGETS, eager, sqnr

import lowerdeck


@pytest.mark.slow
@pytest.mark.parametrize("target", FLOAT_TARGETS[:2])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, target):
    model, inputs = build(name)
    actual = lowerdeck.compile(model, inputs, target, verify=False).run(*inputs)
    for ours, theirs in zip(actual, eager(model, *inputs), strict=True):
        assert ours.shape == theirs.shape
        assert sqnr(ours, theirs) > 80
