"""Our fixed-point arithmetic is bit-exact against Arm's reference model, and never leaves its defined region."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lowerdeck.formats import tosa_writer
from lowerdeck.ir.graph import post_order
from lowerdeck.lowering.placement import CONSTANT, Assembly, Value
from lowerdeck.runtime.sessions import TosaSession
from lowerdeck.targets.tosa.build import tosa_graph
from lowerdeck.targets.tosa.emitter import Emitter
from lowerdeck.targets.tosa.fixed_point import FixedPoint
from lowerdeck.targets.tosa.integer import table16
from lowerdeck.targets.tosa.profile import Profile

BITS = {"INT8": 8, "INT16": 16, "INT32": 32, "INT48": 48}
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
scales = st.floats(-70, 34).map(lambda exponent: 2.0**exponent) | st.sampled_from([1 - 2**-40, 0.5, 1.0, 0.25])


def emitter(*extensions):
    return Emitter(Profile("test", "1.0", frozenset({"INT", *extensions})))


def on_reference_model(result, version="1.0"):
    """An undefined result makes the session raise."""
    graph, _ = tosa_graph(Assembly(post_order([result], Value.operands), {}, [result]), [], ["y"])
    return TosaSession(tosa_writer.encode(graph, version)).run("forward", [])[0].long()


@quick
@given(scales, st.sampled_from([16, 32]))
def test_multiplier_and_shift_are_legal_and_nearest(scale, bits):
    multiplier, shift = FixedPoint.nearest(scale, bits)
    assert 0 <= multiplier < 2 ** (bits - 1)
    assert 2 <= shift <= 62
    if scale < 2 ** (bits - 4):
        assert abs(multiplier - math.ldexp(scale, shift)) <= 0.5
        assert multiplier >= 2 ** (bits - 2) or shift == 62


@quick
@given(
    st.sampled_from(list(BITS)),
    st.sampled_from(["INT8", "INT16"]),
    st.lists(scales, min_size=1, max_size=3),
    st.integers(-128, 127),
    st.booleans(),
    st.sampled_from(["1.0", "0.80"]),
    st.integers(0, 2**32),
)
def test_rescale(source, result, factors, zero_point, double_round, version, seed):
    generator = torch.Generator().manual_seed(seed)
    limit = 2 ** (BITS[source] - 1) - 1
    shifts = torch.randint(BITS[source], (40, len(factors)), generator=generator)
    values = torch.randint(-limit, limit, shifts.shape, generator=generator) >> shifts
    values[:2] = torch.tensor([[limit], [-limit]])
    input_zp, output_zp = (zero_point * (dtype == "INT8") for dtype in (source, result))
    t = emitter("int16", *["doubleround"] * double_round)
    rescaled = t.rescale(t.const(values, source, bound=limit + abs(input_zp)), factors, result, input_zp, output_zp)
    actual, top = on_reference_model(rescaled, version), 2 ** (BITS[result] - 1)

    if rescaled.inputs[0].op == CONSTANT:  # one step
        points = [*map(FixedPoint, rescaled.attributes["multiplier"], rescaled.attributes["shift"])]
        rounds_twice = rescaled.attributes["double_round"]
        exact = [[p.apply(v - input_zp, rounds_twice) for p, v in zip(points, row)] for row in values.tolist()]
        assert actual.tolist() == [[min(max(v + output_zp, -top), top - 1) for v in row] for row in exact]
    real = ((values - input_zp).double() * torch.tensor(factors, dtype=torch.float64) + output_zp).clamp(-top, top - 1)
    # A 16-bit multiplier is good to 15 bits; two steps are as fine as the largest scale's step.
    if rescaled.inputs[0].op == CONSTANT or (len(factors) == 1 and source != "INT48"):
        assert ((actual - real).abs() <= 1 + real.abs() * 2**-14).all()


@pytest.mark.parametrize("seed", range(3))
def test_table_without_the_int16_extension_is_the_same_table(seed):
    generator = torch.Generator().manual_seed(seed)
    entries = torch.randint(-16000, 16000, (513,), generator=generator)
    x = torch.cat([torch.randint(-32768, 32768, (500,), generator=generator), torch.tensor([-32768, 32767, 0])])
    native, emulated = (table16(t, t.const(x, "INT16"), entries) for t in (emitter("int16"), emitter()))
    assert (native.op, emulated.op) == ("TABLE", "RESHAPE")
    assert torch.equal(on_reference_model(native), on_reference_model(emulated))
