"""PyTorch's own samples are right or refused. `python tests/opinfo.py` runs them all."""

import pytest
import torch
from opinfo import CRASHED, RIGHT, WRONG, is_listed, operators, sweep


def outcomes(dtype, listed, most, every=1):
    chosen = [op for name, op in operators(dtype).items() if is_listed(name) == listed][::every]
    found = [outcome for op in chosen for outcome in sweep(op, dtype, most)]
    assert found
    assert [outcome for outcome in found if outcome.verdict in (WRONG, CRASHED)] == []
    return found


@pytest.mark.parametrize("most", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_the_common_kinds(most):
    on_xnnpack = [o.verdict == RIGHT for o in outcomes(torch.float32, True, most) if o.target == "xnnpack"]
    assert sum(on_xnnpack) >= 0.95 * len(on_xnnpack)


@pytest.mark.parametrize(("most", "every"), [(1, 6), pytest.param(12, 1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8, torch.bool], ids=str)
def test_other_kinds_and_dtypes(dtype, most, every):
    outcomes(dtype, dtype != torch.float32, most, every)
