"""The one table of operator cases that every target runs."""

import math
from dataclasses import dataclass

import torch
from support import Net
from torch import nn
from torch.nn import functional as F


@dataclass
class Case:
    build: object
    core: bool = False
    """It must stay wholly in the delegate."""
    int8: bool = True
    """Eight bits can represent it."""

    def __call__(self):
        torch.manual_seed(0)
        model, *inputs = self.build()
        inputs = [torch.randn(x) if isinstance(x, tuple) else x for x in inputs]
        return (model.eval() if isinstance(model, nn.Module) else Net(model)), tuple(inputs)


def nhwc(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def trained(norm):
    for tensor in (norm.weight, norm.bias, *(b for b in norm.buffers() if b.is_floating_point())):
        nn.init.uniform_(tensor, 0.5, 2)
    return norm


def tied(*shape):
    return torch.randint(3, shape).float()


def with_dead_row():
    mask = torch.rand(1, 1, 5, 5) > 0.3
    mask[..., 2, :] = False
    return mask


def additive(mask):
    return torch.where(mask, torch.randn(mask.shape), -math.inf)


def squeeze_excite(m, x):
    x = F.silu(m.norm(m.depthwise(F.hardswish(m.expand(x)))))
    return m.project(x * F.hardsigmoid(m.gate(x.mean((2, 3), keepdim=True))))


def shuffle(m, x):
    left, right = m.first(x).chunk(2, 1)
    joined = torch.cat((left, m.branch(right).relu()), 1)
    return m.last(joined.view(1, 2, 4, 6, 6).transpose(1, 2).reshape(1, 8, 6, 6))


def assign_slice(x):
    y = x * 2
    y[:, 1:3] = x[:, :2]
    return y


def read_view_after_write(x):
    y = x + 1
    row = y[0]
    y.mul_(3)
    return row + 0


def spelled_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


sdpa = F.scaled_dot_product_attention
QKV = [(1, 2, 5, 8)] * 3

CORE = {
    "bmm": lambda: (torch.bmm, (2, 3, 6), (2, 6, 4)),
    "matmul_broadcast": lambda: (torch.matmul, (2, 1, 3, 6), (4, 6, 5)),
    "matmul_shared_right": lambda: (torch.matmul, (2, 3, 4, 6), (2, 1, 6, 5)),
    "matmul_vectors": lambda: (lambda a, b, v: (v @ a, b @ v), (2, 6, 5), (3, 4, 6), (6,)),
    "matmul_by_repeated_constant": lambda: (lambda a: a @ torch.full((1, 1), 0.5).expand(6, 4), (3, 6)),
    "antialias": lambda: (lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True), (1, 2, 7, 9)),
    "avg_pool_counted": lambda: (nn.AvgPool2d(3, 2, 1), (1, 3, 8, 9)),
    "avg_pool_uncounted": lambda: (nn.AvgPool2d((3, 2), (2, 3), 1, True, False), (2, 3, 8, 9)),
    "avg_pool_divisor": lambda: (nn.AvgPool2d(3, 2, 1, True, divisor_override=5), (3, 8, 6)),
    "amax": lambda: (lambda x: (x.amax((0, 2)), x.amax(-1, True), x.amax()), (3, 4, 5)),
    "max_ties": lambda: (lambda x: (*x.max(1), *x.max(0, True), *x.max(-1)), tied(3, 7, 4)),
    "max_indices_only": lambda: (lambda x: x.max(2)[1], tied(2, 1, 3, 2, 2, 3)),
    "max_of_vector": lambda: (lambda x: tuple(x.max(0)), tied(9)),
    "to_channels_last": lambda: (lambda x: x.to(memory_format=torch.channels_last) * 2, (1, 3, 4, 5)),
    "from_channels_last": lambda: (lambda x: x.contiguous() + 1, nhwc(2, 3, 4, 5)),
    "channels_last_conv": lambda: (nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), nhwc(1, 3, 6, 5)),
    "layer_norm": lambda: (nn.Sequential(trained(nn.LayerNorm(16)), nn.Linear(16, 8)), (2, 5, 16)),
    "attention": lambda: (sdpa, *QKV),
    "attention_causal": lambda: (lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=0.3), *QKV),
    "attention_dead_row": lambda: (Net(lambda m, q, k, v: sdpa(q, k, v, m.mask), mask=with_dead_row()), *QKV),
    "attention_additive_input": lambda: (sdpa, *QKV, additive(with_dead_row())),
    "attention_long": lambda: (lambda *x: sdpa(*x, is_causal=True), *[(1, 2, 1200, 4)] * 3),
    "last_position_only": lambda: (
        Net(lambda m, x: m.layer(x)[:, -1], layer=nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)),
        (1, 6, 16),
    ),
    "attention_grouped": lambda: (lambda *x: sdpa(*x, enable_gqa=True), (1, 4, 5, 8), *QKV[1:]),
    "attention_grouped_masked": lambda: (
        lambda q, k, v, mask: (sdpa(q, k, v, mask, enable_gqa=True), sdpa(q, k, v, is_causal=True, enable_gqa=True)),
        (1, 6, 5, 8),
        *QKV[1:],
        additive(with_dead_row()),
    ),
    "gelus": lambda: (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), spelled_gelu(x)), (4, 16)),
    "means": lambda: (lambda x: (x.mean(-1), x.mean((0, 2)), x.mean((2, 3)), x.sum(1)), torch.rand(2, 3, 4, 5)),
    "conv_batch_norm": lambda: (
        nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), trained(nn.BatchNorm2d(8)), nn.ReLU6(), nn.MaxPool2d(3, 2, 1)),
        (1, 3, 12, 11),
    ),
    "conv_grouped_dilated": lambda: (nn.Conv2d(4, 6, (3, 2), padding="same", dilation=(2, 1), groups=2), (2, 4, 7, 6)),
    "depthwise_7x7": lambda: (nn.Sequential(nn.Conv2d(4, 4, 7, 2, 3, groups=4), nn.ReLU()), (1, 4, 9, 10)),
    "depthwise_unpadded_9x6": lambda: (nn.Conv2d(3, 3, (9, 6), (2, 1), 0, (1, 2), groups=3), (1, 3, 14, 13)),
    "depthwise_1d_31": lambda: (nn.Conv1d(3, 3, 31, padding=15, groups=3), (1, 3, 20)),
    "conv_depth_multiplier": lambda: (nn.Conv2d(3, 6, 3, 2, groups=3), (1, 3, 8, 8)),
    "conv1d_reflect": lambda: (nn.Conv1d(3, 4, 3, padding=2, padding_mode="reflect"), (2, 3, 9)),
    "conv3d": lambda: (nn.Conv3d(4, 4, (3, 2, 2), (2, 1, 1), 1, groups=2), (1, 4, 5, 4, 4)),
    "deconv": lambda: (nn.ConvTranspose2d(3, 4, 3, 2, 1, 1), (1, 3, 4, 5)),
    "deconv_dilated": lambda: (nn.ConvTranspose1d(2, 4, 3, 3, 0, 2, 2, dilation=2), (1, 2, 5)),
    "deconv3d": lambda: (nn.ConvTranspose3d(2, 3, 2, 2), (1, 2, 2, 3, 3)),
    "squeeze_excite": lambda: (
        Net(
            squeeze_excite,
            expand=nn.Conv2d(4, 8, 1),
            depthwise=nn.Conv2d(8, 8, 3, 1, 1, groups=8),
            norm=trained(nn.BatchNorm2d(8)),
            gate=nn.Conv2d(8, 8, 1),
            project=nn.Conv2d(8, 4, 1),
        ),
        (1, 4, 6, 6),
    ),
    "norm_after_joined_convs": lambda: (
        Net(
            lambda m, x: m.norm(
                torch.cat([conv(part) for conv, part in zip(m.convs, m.first(x).split((2, 4), 1))], 1)
            ).relu(),
            first=nn.Conv2d(3, 6, 1),
            convs=nn.ModuleList([nn.Conv2d(2, 3, 3, 1, 1), nn.Conv2d(4, 4, 1)]),
            norm=trained(nn.BatchNorm2d(7)),
        ),
        (1, 3, 5, 5),
    ),
    "layer_norm_before_conv": lambda: (
        Net(
            lambda m, x: m.conv(m.norm(x).permute(0, 3, 1, 2)),
            norm=trained(nn.LayerNorm(8)),
            conv=nn.Conv2d(8, 4, 2, 2),
        ),
        (1, 4, 6, 8),
    ),
    "channel_shuffle": lambda: (
        Net(shuffle, first=nn.Conv2d(3, 8, 1), branch=nn.Conv2d(4, 4, 3, 1, 1), last=nn.Conv2d(8, 4, 1)),
        (1, 3, 6, 6),
    ),
    "max_pool_ceil_dilated": lambda: (nn.MaxPool2d(3, 2, 1, 2, ceil_mode=True), (1, 2, 9, 10)),
    "pool3d": lambda: (lambda x: (F.max_pool3d(x, 2), F.avg_pool3d(x, 2, 1, 1)), (1, 2, 4, 4, 5)),
    "adaptive_avg_pool": lambda: (nn.AdaptiveAvgPool2d((3, 2)), (1, 2, 7, 6)),
    "bilinear": lambda: (
        lambda x: [F.interpolate(x, (7, 10), mode="bilinear", align_corners=a) for a in (False, True)],
        (1, 2, 4, 5),
    ),
    "nearest": lambda: (lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 3))), (1, 2, 4, 5)),
    "bicubic": lambda: (lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic"), (1, 2, 4, 5)),
    "pixel_shuffle": lambda: (nn.Sequential(nn.Conv2d(2, 8, 1), nn.PixelShuffle(2)), (1, 2, 3, 4)),
    "group_norm": lambda: (trained(nn.GroupNorm(2, 6)), (2, 6, 4, 4)),
    "rms_norm": lambda: (nn.RMSNorm(16), (3, 16)),
    "softmaxes": lambda: (lambda x: (x.softmax(1), x.log_softmax(-1)), (2, 5, 6)),
    "activations": lambda: (
        lambda x: (F.elu(x), F.selu(x), F.celu(x, 0.5), F.leaky_relu(x, 0.2), F.mish(x), F.softplus(x), x.tanh()),
        (4, 16),
    ),
    "slices": lambda: (lambda x: (x[:, 1::2], x[1, :, ::3], x.flip(1), x.roll(2, 2), x.repeat(1, 2, 1)), (2, 6, 7)),
    "cumsum": lambda: (lambda x: x.cumsum(1), (2, 7, 3)),
    "einsum": lambda: (lambda a, b: torch.einsum("bij,bkj->bki", a, b), (2, 3, 6), (2, 4, 6)),
    "lstm": lambda: (nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3), (4, 2, 4)),
    "slice_assignment": lambda: (assign_slice, (3, 5)),
    "view_read_after_write": lambda: (read_view_after_write, (3, 5)),
    "rank_7": lambda: (lambda x: x.view(2, 3, 2, 2, 2, 2, 2).permute(6, 4, 2, 0, 5, 3, 1).flatten() * 2, (12, 16)),
    "outputs_are_inputs": lambda: (lambda x, unused: (x, x, torch.ones(2), x.sum()), torch.rand(2, 3), (4,)),
    "transformer_layer": lambda: (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 6, 16)),
}

WITH_KERNELS = {
    "embedding": lambda: (nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 4)), torch.randint(20, (2, 5))),
    "attention_mask_input": lambda: (sdpa, *QKV, with_dead_row()),
    "masked_softmax": lambda: (
        lambda x, keep: x.masked_fill(keep == 0, -1e9).softmax(-1),
        (3, 6),
        torch.tensor([[1, 1, 1, 1, 0, 0]]),
    ),
    "where": lambda: (lambda c, a, b: torch.where(c, a, b * 2), torch.rand(3, 4) > 0.5, (3, 4), (4,)),
    "gather": lambda: (lambda x, i: (x.gather(1, i), x[:, i[0] - 2]), (3, 5), torch.randint(5, (3, 2))),
    "top_k": lambda: (
        lambda x: (*(x * 2).topk(2, 1), *x.topk(1, 0, largest=False)),
        torch.randperm(36).view(3, 6, 2) / 36,
    ),
    "max_pool_indices": lambda: (nn.MaxPool2d(3, 2, 1, return_indices=True), tied(1, 2, 6, 6)),
}

FLOAT_ONLY = {
    "comparisons": lambda: (lambda a, b: (a > b, a <= 0, (a != b) & ~(a < 1), (a > 0).any(1)), (3, 4), (4,)),
    "integers": lambda: (
        lambda a, b: (a + b * 3, a // b, a % b, a.abs().max(1)[0], a.t().float() / 2, a.cumsum(0), a > b),
        torch.randint(-9, 9, (3, 4)),
        torch.tensor([2, -3, 5, 1]),
    ),
    "large_integers_move": lambda: (lambda a: a.t().flip(0), torch.randint(-(2**30), 2**30, (3, 4))),
    "large_integers_compare": lambda: (
        lambda a: (a > a[:, None], a == a[:, None], a.maximum(a.flip(0))),
        torch.tensor([2**31 - 1, 2**31 - 2, -(2**31), 2**24 + 1, 2**24, -65536, -65537, 0]),
    ),
    "integer_layers": lambda: (
        lambda x: (F.max_pool2d(x, 2, 1, 1, 2), F.linear(x, torch.arange(10).view(2, 5))),
        torch.randint(-9, 9, (1, 2, 4, 5)),
    ),
    "unsigned": lambda: (lambda a: (a.abs(), a % a.flip(0), a // a.flip(0)), torch.tensor([200, 7, 31, 255]).byte()),
    "rounding": lambda: (
        lambda x: (x.round(), x.trunc(), x.floor(), x.sign(), x.long(), x.bool(), x % 0.75),
        torch.arange(-12, 12) / 4,
    ),
    "trigonometry": lambda: (lambda x: ((x * 9).sin(), (x * 9).cos(), x.atan(), x.sinh(), x.expm1()), (64,)),
    "powers": lambda: (lambda x: (x**3, x.abs() ** 1.3, 2**x, x.abs().rsqrt(), x.abs().log1p(), x.erf()), (16,)),
    "scatter": lambda: (
        lambda x, i, v: (x.scatter(1, i, v), x.scatter_add(1, i // 2, v), x.index_put((i[0] % 3,), x[:1])),
        (3, 5),
        torch.tensor([[0, 4], [2, 1], [3, 0]]),
        (3, 2),
    ),
    "scatter_reductions": lambda: (
        lambda x, i, v: [
            x.scatter_reduce(1, i, v, kind, include_self=own)
            for kind in ("sum", "prod", "mean", "amax", "amin")
            for own in (False, True)
        ],
        (3, 5),
        torch.tensor([[0, 4, 0], [2, 2, 2]]),
        (3, 3),
    ),
    "masked_scatter": lambda: (lambda x, v: x.masked_scatter(x[0] > 0, v), (3, 4), (12,)),
    "sort_with_ties": lambda: (lambda x: (*x.sort(dim=0, stable=True), *x.cummax(1), *x.cummin(0)), tied(6, 4)),
    "composites": lambda: (
        lambda a, b: (
            *(torch.cdist(a, b, 1), a.fmax(b), a.fmin(b), a.median(1).values),
            *(torch.searchsorted(torch.linspace(-1, 1, 5), a), a.diagonal_scatter(b[0, :2], 2)),
            *(F.bilinear(a, b, torch.arange(32.0).view(2, 4, 4) / 32), a[:, :3].addbmm(a[None], b.t()[None])),
        ),
        (3, 4),
        (3, 4),
    ),
    "embedding_bags": lambda: (
        lambda table, *bags: [F.embedding_bag(bags[0], table, bags[1], mode=m) for m in ("sum", "mean", "max")],
        (9, 4),
        torch.randint(9, (7,)),
        torch.tensor([0, 2, 2, 5]),
    ),
    "max_unpool": lambda: (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), (1, 2, 4, 6)),
    "grid_sample": lambda: (lambda x, grid: F.grid_sample(x, grid, align_corners=False), (1, 2, 4, 5), (1, 3, 3, 2)),
    "cond": lambda: (
        lambda x: [torch.cond(sign * x.sum() > 0, torch.sin, torch.cos, (x,)) for sign in (1, -1)],
        (3, 4),
    ),
    "position_from_tensor": lambda: (lambda x, i: (x[i], x.take(i)), (4, 3), torch.tensor(-2)),
    "computed_weights": lambda: (lambda x, w, b: F.conv2d(x, w, b, 2, 1), (1, 2, 6, 6), (3, 2, 3, 3), (3,)),
    "decomposed": lambda: (
        lambda a, b: (torch.lerp(a, b, 0.3), F.glu(a), a.logsumexp(1), F.normalize(a)),
        (3, 4),
        (3, 4),
    ),
}


def conv_relu_two_users(m, x):
    raw = m.conv(x)
    return raw.relu() + raw


def attention_block(m, x):
    normed = m.norm(x)
    return (x + m.attention(normed, normed, normed, need_weights=False)[0]).mean(1)


# Shaped after faults that users of on-device compilers report.
REPORTED = {
    "add_sub_alpha": lambda: (lambda a, b: (a.add(b, alpha=0.25), a.sub(b, alpha=3)), (2, 6), (2, 6)),
    "gelu_tanh": lambda: (nn.GELU(approximate="tanh"), torch.linspace(-4, 4, 48).reshape(3, 16)),
    "conv_relu_two_users": lambda: (Net(conv_relu_two_users, conv=nn.Conv2d(2, 3, 3)), (1, 2, 6, 6)),
    "grouped_deconv_batchnorm": lambda: (
        nn.Sequential(nn.ConvTranspose2d(4, 6, 2, stride=2, groups=2), trained(nn.BatchNorm2d(6))),
        (1, 4, 3, 3),
    ),
    "permute_two_consumers": lambda: (lambda x: ((y := x.permute(0, 2, 1)).sum(1), y.reshape(3, 24)), (3, 4, 6)),
    "channels_last_one_channel": lambda: (nn.Conv2d(1, 3, 1), torch.randn(1, 4, 6, 1).permute(0, 3, 1, 2)),
    "channels_last_parameter": lambda: (
        Net(lambda m, x: x + m.offset, offset=nn.Parameter(nhwc(1, 3, 4, 5))),
        nhwc(1, 3, 4, 5),
    ),
    "avg_pool_ceil_count_pad": lambda: (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=True), (1, 2, 6, 8)),
    "pool_short_arguments": lambda: (lambda x: (F.max_pool2d(x, 3), F.avg_pool2d(x, [2])), (1, 2, 6, 6)),
    "negative_pad": lambda: (lambda x: F.pad(x, (1, -2, -1, 1)), (1, 2, 5, 6)),
    "max_dim_with_indices": lambda: (Net(lambda m, x: tuple(m.conv(x).max(1)), conv=nn.Conv2d(2, 5, 1)), (1, 2, 4, 4)),
    "prelu_constant_slope": lambda: (
        Net(lambda m, x: F.prelu(x, m.slope), slope=torch.linspace(0.1, 0.7, 4)),
        (1, 4, 5, 5),
    ),
    "attention_block": lambda: (
        Net(attention_block, norm=nn.LayerNorm(8), attention=nn.MultiheadAttention(8, 2, batch_first=True)),
        (1, 5, 8),
    ),
    "gru_sequence": lambda: (Net(lambda m, x: m.gru(x)[0], gru=nn.GRU(3, 4, batch_first=True)), (1, 3, 3)),
    "mean_over_many_elements": lambda: (lambda x: x.mean((1, 2), keepdim=True), torch.rand(1, 260, 260)),
    "matmul_of_activations": lambda: (lambda a, b: a @ b, (2, 3, 6), (2, 6, 4)),
    "boxes_and_scores_concat": lambda: (
        Net(
            lambda m, x: torch.cat((m.box(x).sigmoid() * 512.0, m.score(x).sigmoid()), 1),
            box=nn.Conv2d(3, 4, 1),
            score=nn.Conv2d(3, 2, 1),
        ),
        (1, 3, 4, 4),
    ),
    "integer_index_arithmetic": lambda: (
        Net(lambda m, x: m.project(x)[:, torch.arange(3) + 2], project=nn.Linear(5, 6)),
        (3, 5),
    ),
}

CASES = {
    **{name: Case(build, core=True) for name, build in (CORE | REPORTED).items()},
    **{name: Case(build) for name, build in WITH_KERNELS.items()},
    **{name: Case(build, int8=False) for name, build in FLOAT_ONLY.items()},
}
