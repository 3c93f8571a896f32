"""Every case, saved and loaded, gives PyTorch's answer on each vendor's runtime."""

import pytest
import torch
from cases import CASES
from support import FLOAT_TARGETS, INT8_TARGETS, assert_matches, eager, sqnr

import lowerdeck


@pytest.mark.parametrize("target", FLOAT_TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_float(name, target, tmp_path):
    model, inputs = CASES[name]()
    program = lowerdeck.compile(model, inputs, target, fallback=not CASES[name].core, verify=False)
    program.save(path := tmp_path / f"model{program.suffix}")
    assert_matches(lowerdeck.load(path).run(*inputs), eager(model, *inputs))


@pytest.mark.parametrize("target", INT8_TARGETS)
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.int8])
def test_int8(name, target, tmp_path):
    model, inputs = CASES[name]()
    program = lowerdeck.compile(model, inputs, target, "int8", [inputs], fallback=not CASES[name].core)
    program.save(path := tmp_path / f"model{program.suffix}")
    for ours, theirs in zip(lowerdeck.load(path).run(*inputs), eager(model, *inputs), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.is_floating_point():
            assert sqnr(ours, theirs) > 25
        else:  # rounding may turn a near tie
            assert torch.eq(ours, theirs).float().mean() >= 0.9
