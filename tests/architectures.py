"""Architectures from torchvision, timm and Transformers, with random weights and small inputs."""

from functools import partial

import timm
import torch
import torchvision
import transformers
from support import Net
from torch import nn
from torchvision.models import detection


def images(size):
    return torch.randn(1, 3, size, size)


def tokens(length=12):
    return torch.randint(3, 99, (1, length))


def from_torchvision(name, size=64, **options):
    return torchvision.models.get_model(name, weights=None, **options), images(size)


def from_timm(name, size=64, **options):
    return timm.create_model(name, **options), images(size)


def detector(build, size):
    """Its backbone and heads; box decoding has sizes that depend on the data."""

    def body(m, x):
        return m.head(list(m.backbone(x).values()))

    model = build()
    return Net(body, backbone=model.backbone, head=model.head), images(size)


def from_transformers(name, config, **inputs):
    architecture = getattr(transformers, name)

    def body(m, *values):
        return next(iter(m.model(**dict(zip(inputs, values))).values()))

    model = architecture(architecture.config_class(**config))
    for part in (model.config, *(getattr(model.config, key) for key in model.config.sub_configs)):
        if hasattr(part, "use_cache"):
            part.use_cache = False
    return Net(body, model=model), *(make() for make in inputs.values())


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {**SMALL, "vocab_size": 99, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
TWO_STACKS = {
    "d_model": 32,
    **{
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    },
}
SPEECH = {**SMALL, "conv_dim": (16,) * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
NO_BACKBONE_WEIGHTS = {"weights_backbone": None, "num_classes": 5}


def text(name, config=TEXT, **more):
    mask = lambda: (torch.arange(12) < 9).long()[None]  # noqa: E731
    return partial(from_transformers, name, config, input_ids=tokens, attention_mask=mask, **more)


def vision(name, config, size=64):
    return partial(from_transformers, name, config, pixel_values=partial(images, size))


ARCHITECTURES = {
    **{
        name: partial(from_torchvision, name)
        for name in "resnet18 mobilenet_v2 mobilenet_v3_small shufflenet_v2_x0_5 squeezenet1_1 mnasnet0_5"
        " regnet_y_400mf efficientnet_b0 densenet121".split()
    },
    "googlenet": partial(from_torchvision, "googlenet", aux_logits=False, init_weights=False),
    "swin_v2": lambda: (
        torchvision.models.SwinTransformer(
            [4, 4], 16, [2, 2], [2, 4], [4, 4], block=torchvision.models.swin_transformer.SwinTransformerBlockV2
        ),
        images(56),
    ),
    "lraspp": partial(from_torchvision, "lraspp_mobilenet_v3_large", **NO_BACKBONE_WEIGHTS),
    "deeplabv3": partial(from_torchvision, "deeplabv3_mobilenet_v3_large", **NO_BACKBONE_WEIGHTS),
    "ssdlite": partial(detector, partial(detection.ssdlite320_mobilenet_v3_large, **NO_BACKBONE_WEIGHTS), 96),
    "fcos": partial(
        detector,
        lambda: detection.FCOS(detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None), 5),
        32,
    ),
    "r2plus1d_stem": lambda: (torchvision.models.video.resnet.R2Plus1dStem(), torch.randn(1, 3, 4, 16, 16)),
    **{
        name: partial(from_timm, name)
        for name in "convnextv2_atto ghostnet_050 mobilenetv4_conv_small tf_efficientnet_lite0 mobileone_s0 repvit_m0_9"
        " mobilevit_xxs mobilevitv2_050 edgenext_xx_small efficientvit_b0 fastvit_t8 pvt_v2_b0 resnest14d"
        " xcit_nano_12_p16_224 test_nfnet poolformerv2_s12".split()
    },
    "vit": partial(from_timm, "vit_tiny_patch16_224", img_size=64, depth=2),
    "eva02": partial(from_timm, "eva02_tiny_patch14_224", 56, img_size=56, depth=2),
    "gmlp": partial(from_timm, "gmlp_ti16_224", img_size=64, num_classes=0),
    "swin": partial(from_timm, "swin_tiny_patch4_window7_224", img_size=64, window_size=4, embed_dim=24),
    "maxvit": partial(from_timm, "maxvit_pico_rw_256", img_size=64),
    "bert": text("BertModel"),
    "roberta": text("RobertaModel"),
    "albert": text("AlbertModel"),
    "mpnet": text("MPNetModel"),
    "deberta_v2": text("DebertaV2Model", {**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "modernbert": text("ModernBertModel", {**TEXT, "local_attention": 4}),
    "clip_text": text("CLIPTextModelWithProjection"),
    "gpt2": text("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 99}),
    "llama": text("LlamaForCausalLM", DECODER),
    "qwen3": text("Qwen3ForCausalLM", DECODER),
    "gemma2": text("Gemma2ForCausalLM", {**DECODER, "sliding_window": 4}),
    "t5": text(
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": 99},
        decoder_input_ids=partial(tokens, 5),
    ),
    "bart": text("BartModel", {**TWO_STACKS, "vocab_size": 99}, decoder_input_ids=partial(tokens, 5)),
    "whisper": partial(
        from_transformers,
        "WhisperModel",
        {**TWO_STACKS, "max_source_positions": 20},
        input_features=partial(torch.randn, 1, 80, 40),
        decoder_input_ids=partial(tokens, 5),
    ),
    "wav2vec2": partial(from_transformers, "Wav2Vec2ForCTC", SPEECH, input_values=partial(torch.randn, 1, 4000)),
    "wavlm": partial(from_transformers, "WavLMModel", SPEECH, input_values=partial(torch.randn, 1, 4000)),
    "segformer": vision("SegformerForSemanticSegmentation", {"depths": [1] * 4, "decoder_hidden_size": 32}),
    "dinov2": vision("Dinov2Model", {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}, 56),
    "yolos": vision("YolosForObjectDetection", {**SMALL, "image_size": [96, 96], "num_detection_tokens": 5}),
}


def build(name):
    torch.manual_seed(0)
    model, *inputs = ARCHITECTURES[name]()
    # Fresh statistics would let activations fade to nothing, and any output would match.
    norms = [module for module in model.eval().modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        nn.init.uniform_(norm.weight, 0.8, 1.2)
        nn.init.normal_(norm.bias, 0, 0.2)
        nn.init.normal_(norm.running_mean, 0, 0.2)
    return model, tuple(inputs)
