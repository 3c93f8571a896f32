"""The benchmark models. Each builder returns an eval-mode module and its example inputs."""

from functools import partial

import timm
import torch
import torchvision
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


def settled(model, inputs):
    """Gives a model with random weights batch-norm statistics, so that its activations keep a usual size."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.train().momentum = 1.0
            # Some start at zero, which would let a compiler drop whole branches that a trained model has.
            nn.init.uniform_(module.weight, 0.5, 1.0)
    with torch.no_grad():
        model(torch.randn(4, *inputs[0].shape[1:]))
    return model.eval(), inputs


def untrained_timm(name, size=224):
    return settled(*image_model(name, pretrained=False, size=size))


def untrained_torchvision(name):
    return settled(torchvision.models.get_model(name).eval(), (torch.randn(1, 3, 224, 224),))


def segmenter(name):
    model = torchvision.models.get_model(name, weights_backbone=None)
    return settled(FirstOutput(model), (torch.randn(1, 3, 256, 256),))


def t5_encoder():
    return FirstOutput(transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")), tokens(128)


def wav2vec2():
    config = transformers.Wav2Vec2Config(num_hidden_layers=4, hidden_size=384, intermediate_size=1536)
    return FirstOutput(transformers.Wav2Vec2Model(config)), (torch.randn(1, 16000),)


OTHERS = {
    "ShuffleNetV2": partial(untrained_torchvision, "shufflenet_v2_x1_0"),
    "SqueezeNet": partial(untrained_torchvision, "squeezenet1_1"),
    "GhostNet": partial(untrained_timm, "ghostnet_100"),
    "MixNet-S": partial(untrained_timm, "mixnet_s"),
    "RegNetY": partial(untrained_timm, "regnety_002"),
    "ConvNeXt-atto": partial(untrained_timm, "convnext_atto"),
    "EdgeNeXt": partial(untrained_timm, "edgenext_xx_small", 256),
    "MobileViT-XXS": partial(untrained_timm, "mobilevit_xxs", 256),
    "LeViT-128S": partial(untrained_timm, "levit_128s"),
    "PoolFormer-S12": partial(untrained_timm, "poolformer_s12"),
    "Swin-T": partial(untrained_timm, "swin_tiny_patch4_window7_224"),
    "LR-ASPP": partial(segmenter, "lraspp_mobilenet_v3_large"),
    "DistilBERT": partial(text_encoder, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "T5-encoder": t5_encoder,
    "Wav2Vec2": wav2vec2,
}


def build(name):
    torch.manual_seed(0)
    return (MAIN | OTHERS)[name]()
