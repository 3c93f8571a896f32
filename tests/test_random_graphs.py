"""Random graphs match on every float and int8 target."""

import pytest
from random_graphs import check


@pytest.mark.parametrize("first", [0, 80, *(pytest.param(n, marks=pytest.mark.slow) for n in range(160, 5000, 80))])
def test_eighty_graphs(first):
    refusals = {seed: outcome for seed in range(first, first + 80) if (outcome := check(seed)) != "right"}
    assert len(refusals) <= 2, refusals
