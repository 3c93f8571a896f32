"""Lowers two `torch.library` operators: one through PyTorch's operators, one through lowerdeck's."""

import torch
from torch import Tensor, nn

import lowerdeck
from lowerdeck import ops


@torch.library.custom_op("example::soft_cap", mutates_args=())
def soft_cap(x: Tensor, cap: float) -> Tensor:
    return torch.from_numpy(x.numpy() / cap).tanh() * cap


@torch.library.custom_op("example::star_relu", mutates_args=())
def star_relu(x: Tensor, scale: float = 0.89, bias: float = -0.45) -> Tensor:
    return torch.from_numpy(x.numpy().clip(0) ** 2 * scale + bias)


for operator in (soft_cap, star_relu):
    operator.register_fake(lambda x, *_: torch.empty_like(x))


@lowerdeck.register_decomposition(soft_cap)
def decompose_soft_cap(x, cap):
    return torch.tanh(x / cap) * cap


@lowerdeck.register_lowering(star_relu)
def lower_star_relu(x, scale, bias):
    return ops.Unary("square", ops.relu(x)) * scale + bias


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 4)

    def forward(self, x):
        return soft_cap(self.linear(star_relu(x)), 3.0)


if __name__ == "__main__":
    print(lowerdeck.compile(Head(), (torch.randn(2, 8),), fallback=False).report)
