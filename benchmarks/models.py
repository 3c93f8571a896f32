"""The benchmark models. Each builder returns an eval-mode module and its example inputs."""

from functools import partial

import timm
import torch
import transformers
from torch import nn

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

CLASSIFIERS = {
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "MobileNetV3-S": "mobilenetv3_small_100.lamb_in1k",
    "ResNet-18": "resnet18.a1_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "DeiT-tiny": "deit_tiny_patch16_224.fb_in1k",
}
TRANSFORMERS = ["DeiT-tiny", "MiniLM", "DistilGPT2", "Whisper"]


class FirstOutput(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model = model
        self.options = options
        self.eval()

    def forward(self, x):
        outputs = self.model(x, **self.options)
        return next(iter(outputs.values()))


def image_model(name, pretrained=True, size=224):
    return timm.create_model(name, pretrained=pretrained).eval(), (torch.randn(1, 3, size, size),)


def tokens(length):
    return (torch.randint(1000, 20000, (1, length)),)


def text_encoder(name, length=128):
    return FirstOutput(transformers.AutoModel.from_pretrained(name)), tokens(length)


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return FirstOutput(model, use_cache=False), tokens(64)


def whisper():
    encoder = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    return FirstOutput(encoder), (torch.randn(1, 80, 3000),)


MAIN = {
    **{label: partial(image_model, name) for label, name in CLASSIFIERS.items()},
    "MiniLM": partial(text_encoder, "sentence-transformers/all-MiniLM-L6-v2"),
    "DistilGPT2": distilgpt2,
    "Whisper": whisper,
}


def build(name):
    torch.manual_seed(0)
    return MAIN[name]()
