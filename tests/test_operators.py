"""Every case, saved and loaded, gives PyTorch's answer on each vendor's runtime."""

import pytest
from cases import CASES
from support import FLOAT_TARGETS, assert_matches, eager

import lowerdeck


@pytest.mark.parametrize("target", FLOAT_TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_float(name, target, tmp_path):
    model, inputs = CASES[name]()
    program = lowerdeck.compile(model, inputs, target, fallback=not CASES[name].core, verify=False)
    program.save(path := tmp_path / f"model{program.suffix}")
    assert_matches(lowerdeck.load(path).run(*inputs), eager(model, *inputs))
