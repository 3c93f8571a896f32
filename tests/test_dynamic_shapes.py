"""One file is right across the declared range of its sizes, and refuses the rest."""

import pytest
import torch
import transformers
from support import Net, assert_matches, eager, kernel_calls, sqnr
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerdeck

BATCH, LENGTH = Dim("batch", min=1, max=4), Dim("length", min=2, max=24)
HEIGHT, WIDTH = Dim("height", min=2, max=8), Dim("width", min=2, max=8)
sdpa = F.scaled_dot_product_attention

# Each takes [batch, length, 8].
SEQUENCES = {
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "causal": lambda: Net(lambda x: sdpa(x, x, x, is_causal=True)),
    "reductions": lambda: Net(lambda x: (x.sum(1), x.mean(1), x.amax(1), x.amin((0, 1)), x.var(1), x.sum())),
    "argmax": lambda: Net(lambda x: (x.argmax(1), x.argmax(2), x.argmin(), *x.max(0))),
    "softmaxes": lambda: Net(lambda x: (x.softmax(1), x.log_softmax(1), x.softmax(-1))),
    "slices": lambda: Net(lambda x: (x[:, -1], x[:, 0], x[:, 1:], x[:, :-1], x[..., ::2], x[..., 2:5])),
    "joins": lambda: Net(lambda x: (torch.cat((x, x * 2), 1), torch.stack((x, -x), 2), F.pad(x, (0, 0, 1, 2)))),
    "movement": lambda: Net(lambda x: (x.flip(1), x.roll(1, 1), x.repeat(1, 2, 1), x.flatten(), x.mT.flatten(1))),
    "scans": lambda: Net(lambda x: (x.cumsum(1), x.cumsum(2))),
    "sizes": lambda: Net(lambda x: (x / x.shape[1], x + torch.arange(x.shape[1])[:, None], x.new_ones(x.shape[:2]))),
    "size_root": lambda: Net(lambda x: x * x.shape[1] ** -0.5 + x.shape[0] / x.shape[1]),
    "positions": lambda: Net(lambda m, x: x + m.table[: x.shape[1]], table=torch.randn(24, 8)),
    "class_token": lambda: Net(
        lambda m, x: torch.cat((m.token.expand(x.shape[0], -1, -1), x), 1), token=torch.randn(1, 1, 8)
    ),
    "triangle": lambda: Net(lambda x: (x @ x.mT).tril()),
    "conv1d": lambda: Net(lambda m, x: m.conv(x.mT).relu().mT, conv=nn.Conv1d(8, 4, 3, padding=1)),
    "group_norm": lambda: Net(lambda x: F.group_norm(x.mT, 2)),
    "gather": lambda: Net(lambda x: x.gather(1, x.argmax(1, keepdim=True))),
    "last_token": lambda: Net(lambda x: x[torch.arange(x.shape[0]), x[..., 0].argmax(1)]),
}

# Each takes [batch, 3, 4 * height, 4 * width].
IMAGES = {
    "classifier": lambda: nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, 1, 1, groups=8)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    ),
    "adaptive_pool": lambda: nn.AdaptiveAvgPool2d((3, 2)),
    "deconv": lambda: nn.Sequential(nn.AvgPool2d(2), nn.ConvTranspose2d(3, 2, 2, 2)),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "nearest_to_input": lambda: Net(lambda x: F.interpolate(F.max_pool2d(x, 3), x.shape[2:])),
    "bilinear_to_fixed": lambda: nn.Upsample((5, 6), mode="bilinear"),
    "resize_to_input": lambda: Net(lambda x: F.interpolate(F.max_pool2d(x, 2), x.shape[2:], mode="bilinear") + x),
    "pixel_shuffle": lambda: nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.PixelShuffle(2)),
    "norms": lambda: nn.Sequential(nn.InstanceNorm2d(3), nn.GroupNorm(1, 3)),
    "patches": lambda: Net(lambda m, x: m.embed(x).flatten(2).mT, embed=nn.Conv2d(3, 8, 4, 4)),
}


def check(build, example, axes, shapes):
    torch.manual_seed(0)
    model = build().eval()
    dynamic = ((axes,),) if isinstance(model, Net) else (axes,)
    program = lowerdeck.compile(model, (torch.randn(example),), dynamic_shapes=dynamic, verify=False)
    for shape in shapes:
        x = torch.randn(shape)
        assert_matches(program.run(x), eager(model, x))


@pytest.mark.parametrize("name", SEQUENCES)
def test_length(name):
    length = Dim("length", min=3, max=24)
    check(SEQUENCES[name], (1, 6, 8), {1: length}, [(1, n, 8) for n in (7, 3, 24, 8)])


@pytest.mark.parametrize("name", SEQUENCES)
def test_batch_and_length(name):
    axes = {0: BATCH, 1: Dim("length", min=3, max=24)}
    check(SEQUENCES[name], (2, 6, 8), axes, [(3, 7, 8), (1, 3, 8), (4, 24, 8), (1, 24, 8), (4, 3, 8)])


@pytest.mark.parametrize("name", IMAGES)
def test_image_size(name):
    axes = {0: BATCH, 2: 4 * HEIGHT, 3: 4 * WIDTH}
    check(IMAGES[name], (2, 3, 12, 16), axes, [(3, 3, 16, 12), (1, 3, 8, 8), (4, 3, 32, 32), (1, 3, 8, 32)])


def test_derived_sizes_and_their_range():
    model = Net(lambda a, b: a + b[1:].view(-1, 2).sum(1))
    shapes = (({0: LENGTH}, {0: 2 * LENGTH + 1}),)
    program = lowerdeck.compile(model, (torch.randn(4), torch.randn(9)), dynamic_shapes=shapes)
    a, b = torch.randn(11), torch.randn(23)
    assert_matches(program.run(a, b), eager(model, a, b))
    for lengths in ((1, 3), (25, 51), (5, 9), (5, 12)):
        with pytest.raises(lowerdeck.InputError, match="has shape"):
            program.run(*map(torch.randn, lengths))


def test_a_size_needs_an_upper_bound():
    with pytest.raises(lowerdeck.InputError, match="no upper bound"):
        lowerdeck.compile(nn.ReLU(), (torch.randn(3),), dynamic_shapes=({0: Dim("n")},))


@pytest.mark.parametrize("target", ["TOSA-1.0+FP", "TOSA-0.80+MI"])
def test_static_targets_refuse(target):
    with pytest.raises(lowerdeck.UnsupportedError, match="only fixed shapes"):
        lowerdeck.compile(nn.ReLU(), (torch.randn(3),), target, dynamic_shapes=({0: LENGTH},))


def check_text_encoder(model, longest):
    def padded(length):
        mask = (torch.arange(length) < max(1, length * 2 // 3)).long()[None]
        return {"input_ids": torch.randint(1, 99, (1, length)) * mask, "attention_mask": mask}

    length = {1: Dim("length", min=2, max=longest)}
    program = lowerdeck.compile(model, example_kwargs=padded(9), dynamic_shapes=dict.fromkeys(padded(9), length))
    for size in range(2, longest + 1):
        inputs = padded(size)
        assert_matches(program.run(**inputs), eager(model, **inputs), 1e-4)
    return program


def test_bert_with_a_padding_mask():
    config = transformers.BertConfig(
        vocab_size=99, hidden_size=16, num_hidden_layers=3, num_attention_heads=2, intermediate_size=32
    )
    program = check_text_encoder(transformers.BertModel(config).eval(), 20)
    assert sum(kernel_calls(program).values()) <= 8


@pytest.mark.slow
def test_minilm_at_every_length():
    check_text_encoder(transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval(), 256)


def test_a_decomposition_that_pins_a_size_is_refused():
    @torch.library.custom_op("tests::halve_if_even", mutates_args=())
    def halve_if_even(x: torch.Tensor) -> torch.Tensor:
        return x / (2 - len(x) % 2)

    halve_if_even.register_fake(torch.empty_like)
    lowerdeck.register_decomposition(halve_if_even)(lambda x: x / 2 if x.shape[0] % 2 == 0 else x * 1)
    with pytest.raises(lowerdeck.UnsupportedError, match="only for some values"):
        lowerdeck.compile(Net(halve_if_even), (torch.randn(4),), dynamic_shapes=(({0: LENGTH},),))


@pytest.mark.parametrize("mode", ["int8", "int8-dynamic", "int4-weights", "fp16"])
def test_quantized(mode):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    calibration = [torch.randn(2, length, 32) for length in range(2, 24, 3)] if mode == "int8" else None
    program = lowerdeck.compile(model, (torch.randn(2, 6, 32),), "xnnpack", mode, calibration, ({0: BATCH, 1: LENGTH},))
    for x in (torch.randn(1, 2, 32), torch.randn(4, 24, 32), torch.randn(3, 7, 32)):
        assert sqnr(program.run(x)[0], eager(model, x)[0]) > 20
