"""Seeded random small graphs: fan-out, views, in-place writes, broadcasting, layouts and fusable neighbours.

python tests/random_graphs.py FIRST_SEED COUNT
"""

import random
import sys
import warnings
from collections import Counter

import torch
from support import assert_matches, eager
from torch import nn
from torch.nn import functional as F

import lowerdeck
from lowerdeck.verify import Mismatch

CONFIGURATIONS = [
    ("xnnpack", None),
    ("TOSA-1.0+FP", None),
    ("xnnpack", "int8"),
    ("TOSA-1.0+INT", "int8"),
    ("xnnpack", None),
    ("TOSA-0.80+MI", None),
    ("xnnpack", "int8"),
    ("TOSA-0.80+BI", "int8"),
]
STEPS = []
step = lambda function: STEPS.append(function) or function  # noqa: E731

# A step looks at an example `x` and returns a module or a function of `x` and any other value `y`.


@step
def activation(pick, x):
    functions = [F.relu, F.relu6, F.silu, F.gelu, F.hardswish, F.hardsigmoid, F.leaky_relu, F.elu, F.hardtanh]
    function = pick([*functions, torch.tanh, torch.sigmoid, torch.abs, torch.neg, torch.square])
    return lambda x, y: function(x)


@step
def with_constant(pick, x):
    shape = [pick([1, size]) for size in x.shape][pick(range(x.dim() + 1)) :]
    constant = pick([pick([-2, 0.5, 1, 3]), torch.rand(shape) + 0.5, (torch.rand(()) + 0.5).expand(shape)])
    function = pick([torch.add, torch.sub, torch.mul, torch.div, torch.rsub])
    return lambda x, y: function(x, constant)


@step
def of_two(pick, x):
    return pick([torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, lambda x, y: x.add(y, alpha=2)])


@step
def gated(pick, x):
    axes = [pick(range(x.dim())), pick(range(x.dim()))]
    return lambda x, y: x * x.mean(sorted(set(axes)), keepdim=True).sigmoid()


@step
def in_place(pick, x):
    return pick([
        lambda x, y: x.relu_(),
        lambda x, y: x.mul_(0.5),
        lambda x, y: x.add_(y.clone()),
        lambda x, y: x.clamp_(-1, 0.5),
        lambda x, y: (x[..., :1].mul_(2), x)[1],
        lambda x, y: (x[0].copy_(x[-1] + 1), x)[1],
    ])  # fmt: skip


@step
def permute(pick, x):
    order = sorted(range(x.dim()), key=lambda _: pick(range(99)))
    return lambda x, y: x.permute(order)


@step
def regroup(pick, x):
    axis = pick(range(x.dim()))
    return pick([
        lambda x, y: x.flatten(axis, axis + 1),
        lambda x, y: x.unflatten(axis, (2, -1)),
        lambda x, y: x.unsqueeze(axis),
        lambda x, y: x.squeeze(axis),
        lambda x, y: x.reshape(x.shape[::-1]),
        lambda x, y: x.contiguous(memory_format=torch.channels_last),
        lambda x, y: x.unsqueeze(axis).expand(*x.shape[:axis], 2, *x.shape[axis:]),
    ])  # fmt: skip


@step
def along_an_axis(pick, x):
    axis, pads = pick(range(x.dim())), [pick([-1, 0, 0, 1, 2]) for _ in range(pick([2, 4]))]
    at, stride, value = pick(range(x.shape[axis])), pick([1, 2, 3]), pick([0, 0, 0.5])
    return pick([
        lambda x, y: x[(slice(None),) * axis + (slice(at, None, stride),)],
        lambda x, y: x.select(axis, at),
        lambda x, y: torch.mul(*x.chunk(2, axis)),
        lambda x, y: torch.cat((x, y), axis),
        lambda x, y: torch.stack((x, y), axis),
        lambda x, y: x.flip(axis),
        lambda x, y: x.roll(at, axis),
        lambda x, y: x.index_select(axis, torch.tensor([at, 0, at])),
        lambda x, y: F.pad(x, pads, value=value),
    ])  # fmt: skip


@step
def reduction(pick, x):
    axis, keep = pick(range(x.dim())), pick([False, True])
    function = pick([torch.mean, torch.sum, torch.amax, torch.amin])
    return pick([lambda x, y: function(x, axis, keep), lambda x, y: x.softmax(axis)])


@step
def convolution(pick, x):
    channels, count = x.shape[1], x.dim() - 2
    groups = pick([1, 1, channels, 2 - channels % 2])
    layer = getattr(nn, pick(["Conv", "Conv", "ConvTranspose"]) + f"{count}d")
    kernel, stride = ([pick(choices) for _ in range(count)] for choices in ([1, 2, 3], [1, 1, 2]))
    options = {"padding": pick([0, 1]), "dilation": pick([1, 1, 2]), "bias": pick([False, True])}
    return layer(channels, groups * pick([1, 2, 3]), kernel, stride, groups=groups, **options)


@step
def linear(pick, x):
    return nn.Linear(x.shape[-1], pick([2, 4, 6, x.shape[-1]]), bias=pick([False, True]))


@step
def product(pick, x):
    return pick([lambda x, y: x @ y.mT, lambda x, y: x.mT @ y, lambda x, y: F.scaled_dot_product_attention(x, y, y)])


@step
def norm(pick, x):
    batch_norm = getattr(nn, f"BatchNorm{max(x.dim() - 2, 1)}d")(x.shape[1])
    layer = pick([batch_norm, batch_norm, nn.LayerNorm(x.shape[-1], 0.01), nn.GroupNorm(1, x.shape[1], 0.01)])
    for tensor in layer.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return layer


@step
def window(pick, x):
    kernel, stride, padding, ceil = pick([2, 3]), pick([1, 2]), pick([0, 1]), pick([False, True])
    return pick([
        nn.MaxPool2d(kernel, stride, padding, ceil_mode=ceil),
        nn.AvgPool2d(kernel, stride, padding, ceil, pick([False, True])),
        nn.AdaptiveAvgPool2d(pick([1, 2])),
        nn.Upsample(scale_factor=2, mode=pick(["nearest", "bilinear"])),
    ])  # fmt: skip


class RandomGraph(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        pick = random.Random(seed).choice
        shape = [pick([1, 2]), *(pick([1, 2, 3, 4, 4, 6]) for _ in range(pick([1, 2, 3, 3, 3, 4])))]
        self.shapes = [shape, [pick([1, size, size]) for size in shape]][: pick([1, 2])]
        self.layout = pick([torch.contiguous_format, torch.channels_last if len(shape) == 4 else None])
        self.layers, self.steps, self.outputs = nn.ModuleList(), [], []
        inputs, length = self.sample(), pick(range(3, 10))
        values = self.values(*inputs)
        while len(self.steps) < length:
            x, y = pick([len(values) - 1] * 2 + [pick(range(len(values)))]), pick(range(len(values)))
            try:
                function = pick(STEPS)(pick, values[x])
                with torch.no_grad():
                    trial = self.values(*inputs, extra=[(function, x, y)])
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
                continue  # the step does not fit these shapes
            if 0 < trial[-1].numel() <= 4096 and trial[-1].dim() <= 6 and trial[-1].abs().max() < 100:
                values = trial
                self.steps.append((function, x, y))
                self.layers.extend([function] if isinstance(function, nn.Module) else [])
        self.outputs = sorted({len(values) - 1, pick(range(len(values)))})
        self.eval()

    def sample(self):
        inputs = map(torch.randn, self.shapes)
        return tuple(x.contiguous(memory_format=self.layout or torch.contiguous_format) for x in inputs)

    def values(self, *inputs, extra=()):
        values = [x.clone() for x in inputs]
        for function, x, y in (*self.steps, *extra):
            is_layer = isinstance(function, nn.Module)
            values.append(function.eval()(values[x]) if is_layer else function(values[x], values[y]))
        return values

    def forward(self, *inputs):
        values = self.values(*inputs)
        return [values[index] for index in self.outputs]


def check(seed):
    """Returns "right" or "refused"; a mismatch raises. Int8 is held to its planned graph by `verify`."""
    target, quantize = CONFIGURATIONS[seed % len(CONFIGURATIONS)]
    model = RandomGraph(seed)
    inputs = model.sample()
    calibration = quantize and [inputs, *(model.sample() for _ in range(7))]
    try:
        program = lowerdeck.compile(model, inputs, target, quantize, calibration, verify=bool(quantize))
    except (lowerdeck.UnsupportedError, lowerdeck.InputError) as refusal:
        return f"refused: {refusal}"
    except lowerdeck.VerificationError as error:
        if isinstance(error, Mismatch) or error.__cause__:
            raise
        return f"refused: {error}"
    if not quantize:
        assert_matches(program.run(*inputs), eager(model, *inputs), 2e-4)
    return "right"


def check_dynamic(seed):
    """As `check`, in float on XNNPACK, with up to two dynamic axes. Most steps pin a size, and export refuses."""
    model, choices = RandomGraph(seed), random.Random(seed)
    inputs, first = model.sample(), model.shapes[0]
    free = [axis for axis, size in enumerate(first) if size > 1]
    axes = choices.sample(free, min(len(free), choices.choice([1, 2])))
    sizes = {axis: torch.export.Dim(f"axis{axis}", min=first[axis], max=first[axis] + 3) for axis in axes}
    dynamic = tuple({axis: size for axis, size in sizes.items() if shape[axis] > 1} for shape in model.shapes)
    try:
        program = lowerdeck.compile(model, inputs, dynamic_shapes=(dynamic,), verify=False)
    except (lowerdeck.UnsupportedError, lowerdeck.InputError) as refusal:
        return f"refused: {refusal}"
    for growth in ([1, 2], [3, 3], [0, 0], [3, 0]):
        extra = dict(zip(axes, growth))
        inputs = [torch.randn([n + extra.get(a, 0) * (n > 1) for a, n in enumerate(shape)]) for shape in model.shapes]
        assert_matches(program.run(*inputs), eager(model, *inputs), 2e-4)
    return "right"


def main(first, count):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    counts = Counter()
    for seed in range(first, first + count):
        try:
            outcome = check(seed)
        except Exception as error:
            outcome = f"failed: {error!r}"
        target, quantize = CONFIGURATIONS[seed % len(CONFIGURATIONS)]
        counts[target, quantize or "float", outcome.partition(":")[0]] += 1
        if outcome != "right":
            print(seed, target, quantize or "float", " ".join(outcome.split())[:240], flush=True)
    for key, number in sorted(counts.items()):
        print(*key, number)
    return any(verdict == "failed" for _, _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
