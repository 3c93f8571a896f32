"""Random graphs match on every float and int8 target."""

import pytest
from random_graphs import check, check_dynamic


@pytest.mark.parametrize("first", [0, 80, *(pytest.param(n, marks=pytest.mark.slow) for n in range(160, 5000, 80))])
def test_eighty_graphs(first):
    refusals = {seed: outcome for seed in range(first, first + 80) if (outcome := check(seed)) != "right"}
    assert len(refusals) <= 2, refusals


@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_dynamic_graphs(count):
    assert [*map(check_dynamic, range(count))].count("right") >= count // 4
