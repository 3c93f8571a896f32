"""The forms in which models take and return values, and operators of the user's own."""

from dataclasses import dataclass

import pytest
import torch
from support import FLOAT_TARGETS, Net, assert_matches, eager, example
from torch import nn

import lowerdeck

pytestmark = pytest.mark.parametrize("target", FLOAT_TARGETS[:2])


@dataclass
class Detection:
    boxes: torch.Tensor
    scores: torch.Tensor


torch.export.register_dataclass(Detection)


class Keywords(nn.Module):
    def forward(self, pair, options, *, gain, shift=None, flip=False):
        total = (pair[0] - pair[1]) * gain + options["bias"] * options["times"]
        return {"total": total.flip(0) if flip else total, "shifted": Detection(total + shift, shift), "none": None}


def test_nested_and_keyword_values(target):
    def arguments():
        a, b, bias, gain, shift = torch.randn(5, 3)
        return ([a, b], {"bias": bias, "times": 3}), {"shift": shift, "flip": True, "gain": gain}

    args, kwargs = arguments()
    program = lowerdeck.compile(Keywords(), args, target, example_kwargs=kwargs)
    assert [spec.name for spec in program.outputs] == ["total", "shifted.boxes", "shifted.scores"]
    args, kwargs = arguments()
    assert_matches(program.run(*args, **dict(reversed(kwargs.items()))), eager(Keywords(), *args, **kwargs))
    with pytest.raises(lowerdeck.InputError, match="compiled in"):
        program.run(*args, **kwargs | {"flip": False})


def test_scalars_and_unused_inputs(target):
    model = Net(lambda x, unused, factor, count: (x * factor + count, x.sum(), count, factor, 7))
    inputs = torch.tensor(2.0), torch.randn(2, 3), 0.5, torch.tensor(4)
    assert_matches(lowerdeck.compile(model, inputs, target).run(*inputs), eager(model, *inputs))


def test_rank_above_six(target):
    def body(x):
        y = x.view(2, 3, 2, 1, 2, 3, 2, 2)
        padded = nn.functional.pad(y, (1, 0, 0, 1))
        taken = y.index_select(1, torch.tensor([2, 0]))
        results = (y * y.sum(2, keepdim=True), y.softmax(1), y @ y, y.cumsum(4), y.amax((1, 5)), padded, taken)
        return [result.flatten() for result in results]

    x = torch.randn(288)
    assert_matches(lowerdeck.compile(Net(body), (x,), target).run(x), eager(body, x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_models_saved_in_other_precisions(target, dtype):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.LayerNorm(64), nn.Linear(64, 5)
    model, x = nn.Sequential(*layers).eval().to(dtype), torch.randn(2, 3, 6, 6, dtype=dtype)
    tolerance = max(4 * torch.finfo(dtype).eps, 2e-5)
    assert_matches(lowerdeck.compile(model, (x,), target).run(x), eager(model, x), tolerance)


def test_registered_operators(target):
    model, x = example("custom_operator").Head(), torch.randn(2, 8)
    assert_matches(lowerdeck.compile(model, (x,), target, fallback=False).run(x), eager(model, x))


@torch.library.custom_op("tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


mystery.register_fake(torch.empty_like)


def test_every_unsupported_operator_is_named(target):
    with pytest.raises(lowerdeck.UnsupportedError) as refusal:
        lowerdeck.compile(Net(lambda x: mystery(x) + torch.rand_like(x)), (torch.ones(3),), target)
    assert {p.operator for p in refusal.value.problems} == {"tests.mystery.default", "aten.rand_like.default"}


def test_a_program_exported_in_training_mode_is_refused(target):
    exported = torch.export.export(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), (torch.ones(2, 3),))
    with pytest.raises(lowerdeck.UnsupportedError, match="training mode"):
        lowerdeck.compile(exported, target=target)
