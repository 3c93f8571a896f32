"""Sorting and cutting a layer's channels keeps the answer, whatever reads them afterwards."""

import random
import re

import torch
from support import Net, eager, sqnr
from torch import nn
from torch.nn import functional as F

import lowerdeck

WIDTH = 40
STEPS = {
    "depthwise": lambda parts, x: F.hardswish(parts.depthwise(x)),
    "residual": lambda parts, x: x + parts.depthwise(x),
    "excite": lambda parts, x: x * parts.dense(x.mean((2, 3), keepdim=True) / 8).sigmoid(),
    "grouped": lambda parts, x: parts.grouped(x),
    "constant": lambda parts, x: x * parts.factors,
    "pool": lambda _, x: F.max_pool2d(x, 3, 1, 1),
    "pad": lambda _, x: F.pad(x, (1, 0, 0, 1)),
    "swap": lambda _, x: x.transpose(2, 3),
    "roll": lambda _, x: torch.cat([x[:, 8:], x[:, :8]], 1),
    "flip": lambda _, x: x.flip(1),
    "shift": lambda _, x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    "shuffle": lambda _, x: F.channel_shuffle(x, 2),
    "across": lambda _, x: x - x.mean(1, keepdim=True),
}


def uneven_model(steps):
    def body(self, x):
        x = F.silu(self.first(x))
        for step in steps:
            x = STEPS[step](self, x)
        return self.last(x)

    gains = torch.ones(WIDTH).index_fill(0, torch.randperm(WIDTH)[:3], 8).reshape(-1, 1, 1, 1)
    model = Net(
        body,
        first=nn.Conv2d(3, WIDTH, 1),
        depthwise=nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
        dense=nn.Conv2d(WIDTH, WIDTH, 1),
        grouped=nn.Conv2d(WIDTH, WIDTH, 1, groups=2),
        factors=torch.rand(WIDTH, 1, 1) + 0.5,
        last=nn.Conv2d(WIDTH, 4, 1),
    )
    model.first.weight.data *= gains
    model.last.weight.data /= gains.transpose(0, 1)
    return model


def test_random_readers(tmp_path):
    cut = set()
    for seed, first_step in enumerate([*STEPS] * 2):
        torch.manual_seed(seed)
        steps = [first_step, *random.Random(seed).sample([*STEPS], seed // len(STEPS))]
        model, samples = uneven_model(steps), list(torch.randn(16, 1, 3, 8, 8))
        program = lowerdeck.compile(model, (samples[0],), "ethos-u85-256", calibration=samples, dump_dir=tmp_path)
        assert sqnr(program.run(samples[0])[0], eager(model, samples[0])[0]) > 18, steps
        if len(re.findall(r"= Conv\(.*# first", (tmp_path / "forward.quantized.txt").read_text())) > 1:
            cut.update(steps)
    assert cut >= {"residual", "pool", "swap"}
