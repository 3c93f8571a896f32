"""What quantization promises: accuracy by default, scales kept, and no silent collapse."""

import gc
import weakref

import pytest
import torch
from cases import CASES
from support import Net, eager, sqnr
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lowerdeck
from lowerdeck import InputError, VerificationError

STATIC_TARGETS = ["xnnpack", "TOSA-1.0+INT", "TOSA-0.80+BI", "ethos-u55-128"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def images(count=16):
    return [torch.randn(1, 3, 8, 8) for _ in range(count)]


def small_cnn():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(*layers).eval()


def quality(program, model, samples):
    return sqnr(*(torch.cat([run(x)[0] for x in samples]) for run in (program.run, lambda x: eager(model, x))))


@pytest.mark.parametrize("target", STATIC_TARGETS)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU, nn.Hardswish])
def test_channels_a_hundred_times_apart_survive(target, activation):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), activation(), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 1)).eval()
    gains = torch.tensor([100.0, *[1.0] * 7])
    with torch.no_grad():
        model[0].weight *= gains[:, None, None, None]
        model[2].weight /= gains[:, None, None, None]
    program = lowerdeck.compile(model, (images()[0],), target, "int8", images(64))
    assert quality(program, model, images()) > 24  # one grid for all channels gives under 10 dB


@pytest.mark.parametrize("target", STATIC_TARGETS)
def test_scores_survive_beside_boxes(target):
    model, inputs = CASES["boxes_and_scores_concat"]()
    samples = [torch.randn_like(inputs[0]) for _ in range(8)]
    program = lowerdeck.compile(model, inputs, target, "int8", samples)
    assert sqnr(program.run(*inputs)[0][:, 4:], eager(model, *inputs)[0][:, 4:]) > 30


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("loud_layer", ["expand", "depthwise"])
def test_an_npu_equalizes_wide_layers_by_cutting_them(target, loud_layer, tmp_path):
    def block(self, x):
        x = self.depthwise(self.expand(x).relu() if loud_layer == "depthwise" else nn.functional.silu(self.expand(x)))
        x = nn.functional.silu(x) if loud_layer == "depthwise" else x
        return self.project(x * self.excite(x.mean((2, 3), keepdim=True)).sigmoid())

    sizes = {"expand": (3, 56, 1), "depthwise": (56, 56, 3, 1, 1, 1, 56), "excite": (56, 56, 1), "project": (56, 4, 1)}
    model = Net(block, **{name: nn.Conv2d(*each) for name, each in sizes.items()})
    gains = torch.ones(56).index_fill(0, torch.tensor([3, 20, 41, 55]), 12).reshape(-1, 1, 1, 1)
    with torch.no_grad():
        getattr(model, loud_layer).weight *= gains
        getattr(model, loud_layer).bias.zero_()
        for reader in (model.excite, model.project):
            reader.weight /= gains.transpose(0, 1)
    samples = images(32)
    program = lowerdeck.compile(model, (samples[0],), target, "int8", samples, dump_dir=tmp_path)
    assert "Concat" in (tmp_path / "forward.quantized.txt").read_text()
    assert quality(program, model, images(4)) > 20


@pytest.mark.parametrize("target", ["TOSA-1.0+INT+int16", "TOSA-0.80+BI", "ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize(("width", "epsilon"), [(24, 1e-12), (768, 1e-12), (768, 0.5), (2048, 1e-5)])
def test_a_norm_keeps_faint_rows_beside_an_outlying_token(target, norm, width, epsilon):
    model = norm(width, eps=epsilon).eval()
    x = (torch.randn(1, 10, width) + 0.3) * 2 ** torch.arange(10.0)[:, None] / 2
    x[0, -1, 3] = 1000
    program = lowerdeck.compile(model, (x,), target, "int16x8", [x])
    for ours, exact, faintness in zip(program.run(x)[0][0], model(x)[0].detach(), range(10)):
        assert sqnr(ours, exact) > min(27 + 6 * faintness, 45)  # the input's own rounding leaves about 30 dB


def test_rare_samples_in_doubt_decide_what_is_widened():
    model = nn.Sequential(nn.Linear(8, 1), nn.Tanh()).eval()
    pool = torch.randn(8000, 1, 8) * 30
    confidence = model(pool).abs().flatten()
    sure, doubtful = pool[confidence > 0.99999], pool[(confidence > 0.2) & (confidence < 0.45)]
    program = lowerdeck.compile(model, (sure[0],), "TOSA-1.0+INT+int16", "int8", [*sure[:28], *doubtful[:4]])
    assert program.inputs[0].dtype == "int16"
    assert quality(program, model, doubtful[4:]) > 12  # 8 dB if only the sure samples are heard


@pytest.mark.parametrize("target", ["TOSA-1.0+INT", "TOSA-1.0+INT+int16", "ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("function", [nn.GELU, nn.SiLU, nn.Hardswish, nn.Softsign])
@pytest.mark.parametrize("outlier", [600, 3000])
def test_a_table_follows_a_bend_that_an_outlier_dwarfs(target, function, outlier):
    x = torch.cat([torch.linspace(-4, 4, 254), torch.tensor([-outlier, outlier])])[None]
    program = lowerdeck.compile(function(), (x,), target, "int8", [x], precision={"": "int16"})
    step = outlier * 1.5 / 32767
    assert (program.run(x)[0] - function()(x)).abs().max() < 3 * step


def test_a_collapse_is_refused_and_names_the_concatenation():
    model, inputs = CASES["boxes_and_scores_concat"]()
    with pytest.raises(VerificationError, match=r"destroys.*part 1 of the concatenation aten\.cat"):
        lowerdeck.compile(model, inputs, "TOSA-1.0+INT", calibration=[inputs], precision={"": "int8"})


def test_a_collapse_is_not_judged_on_the_example():
    program = lowerdeck.compile(small_cnn(), (1000 * images()[0],), quantize="int8", calibration=images())
    assert program.report.outputs[0].sqnr_db > 25


@pytest.mark.parametrize("target", ["TOSA-1.0+INT", "ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("mask_kind", ["bool", "minus infinity", "scaled"])
def test_a_mask_works_though_calibration_hid_nothing(target, mask_kind):
    def attend(q, k, v, keep):
        if mask_kind == "scaled":
            return (q @ k.mT + (1 - keep.float()) * torch.finfo(torch.float32).min).softmax(-1) @ v
        mask = keep if mask_kind == "bool" else torch.where(keep, 0, -torch.inf)
        return nn.functional.scaled_dot_product_attention(q, k, v, mask)

    qkv = tuple(torch.randn(3, 1, 2, 6, 4))
    everything, first_half = torch.ones(1, 1, 1, 6, dtype=torch.bool), (torch.arange(6) < 3).view(1, 1, 1, 6)
    program = lowerdeck.compile(Net(attend), (*qkv, everything), target, calibration=[(*qkv, everything)])
    assert sqnr(program.run(*qkv, first_half)[0], attend(*qkv, first_half)) > 15


@pytest.mark.parametrize(
    ("target", "mode", "least_db", "most_size"),
    [
        ("xnnpack", "int8-dynamic", 35, 0.3),
        ("xnnpack", "int4-weights", 17, 0.25),
        ("xnnpack", "fp16", 55, 0.55),
        ("TOSA-1.0+FP", "fp16", 55, 0.55),
        ("TOSA-1.0+INT+int16", "int16x8", 38, 0.35),
    ],
)
def test_modes_shrink_weights_and_embeddings(target, mode, least_db, most_size):
    model = nn.Sequential(nn.Embedding(500, 128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)).eval()
    tokens = [torch.randint(500, (1, 32)) for _ in range(16)]
    program = lowerdeck.compile(model, (tokens[0],), target, mode, tokens if mode == "int16x8" else None)
    assert quality(program, model, tokens[:4]) > least_db
    assert len(program.data) < most_size * sum(p.nbytes for p in model.parameters())


def test_calibration_data_improves_int4():
    model, basis = nn.Linear(128, 256).eval(), torch.randn(16, 128)
    samples = [torch.randn(64, 16) @ basis for _ in range(12)]
    plain, informed = (
        lowerdeck.compile(model, (samples[0],), "xnnpack", "int4-weights", c) for c in (None, samples[:8])
    )
    assert quality(informed, model, samples[8:]) > quality(plain, model, samples[8:]) + 4


@pytest.mark.parametrize(
    ("target", "wide", "stored"), [("xnnpack", "float", "float32"), ("TOSA-1.0+INT", "int16", "int16")]
)
def test_precision_by_module(target, wide, stored):
    program = lowerdeck.compile(small_cnn(), (images()[0],), target, "int8", images(), precision={"2": wide})
    (layer,) = [layer for layer in program.report.layers if layer.module == "2"]
    assert (layer.precision, layer.precision_reason) == (stored, "as requested")
    with pytest.raises(InputError, match="unknown module 'head'"):
        lowerdeck.compile(small_cnn(), (images()[0],), target, "int8", images(), precision={"head": wide})


@pytest.mark.parametrize("layer", [nn.Linear(8, 8), nn.Conv2d(3, 8, 1)])
def test_a_module_held_in_float_is_exact(layer):
    model, samples = nn.Sequential(layer).eval(), images()
    program = lowerdeck.compile(model, (samples[0],), "xnnpack", "int8", samples, precision={"0": "float"})
    assert quality(program, model, samples) > 100


def test_a_layer_stays_float_where_one_channel_drowns_each_row():
    model = nn.Sequential(Net(lambda x: x.tanh() + 1000 * torch.eye(64)[0]), nn.Linear(64, 8)).eval()
    nn.init.zeros_(model[1].weight[:, 0])
    samples = [torch.randn(4, 64) for _ in range(16)]
    program = lowerdeck.compile(model, (samples[0],), "xnnpack", "int8", samples)
    assert quality(program, model, samples) > 30


@pytest.mark.parametrize("target", ["xnnpack", "TOSA-1.0+INT"])
def test_int8_inputs_and_outputs_keep_their_scales_in_the_file(target, tmp_path):
    model, samples = small_cnn(), images()
    program = lowerdeck.compile(model, (samples[0],), target, "int8", samples, quantized_io=True)
    program.save(path := tmp_path / f"model{program.suffix}")
    loaded = lowerdeck.load(path)
    assert [spec.dtype for spec in (*loaded.inputs, *loaded.outputs)] == ["int8", "int8"]
    assert loaded.inputs == program.inputs
    assert quality(loaded, model, samples) > 25


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "needs `calibration`"),
        ([], "is empty"),
        ([torch.full((1, 3, 8, 8), torch.nan)], "sample 0: input 'input.*' holds NaN"),
        ([torch.zeros(1, 3, 8, 8), torch.zeros(1, 3, 9, 8)], r"sample 1: .*\[1, 3, 9, 8\], expected \[1, 3, 8, 8\]"),
        ("folder", "iterable of inputs"),
    ],
)
def test_bad_calibration_data(calibration, message):
    with pytest.raises(InputError, match=message):
        lowerdeck.compile(small_cnn(), (images()[0],), quantize="int8", calibration=calibration)


def test_loaders_give_the_same_file_as_a_list():
    model, samples = small_cnn(), images(10)
    stacked = torch.cat(samples)
    forms = [samples, iter(samples), stacked, DataLoader(TensorDataset(stacked, torch.arange(10)), batch_size=4)]
    files = {
        bytes(lowerdeck.compile(model, (samples[0],), "xnnpack", "int8", form, verify=False).data) for form in forms
    }
    assert len(files) == 1


def test_calibration_streams():
    alive = []

    def samples():
        for _ in range(200):
            alive.append(weakref.ref(sample := torch.randn(1, 3, 8, 8)))
            yield sample
        gc.collect()
        assert sum(reference() is not None for reference in alive) < 5

    lowerdeck.compile(small_cnn(), (images()[0],), quantize="int8", calibration=samples(), verify=False)
    assert len(alive) == 200


def pt2e_model(per_channel, trained):
    """Quantized by torchao, with annotations as a user's own quantizer would make them."""
    from torchao.quantization.pt2e import observer, quantize_pt2e, quantizer
    from torchao.quantization.pt2e.fake_quantize import FakeQuantize

    def spec(observes, **options):
        made = FakeQuantize.with_args(observer=observes) if trained else observes
        return quantizer.QuantizationSpec(torch.int8, made, quant_max=127, **options)

    activation = spec(observer.MinMaxObserver, quant_min=-128, qscheme=torch.per_tensor_affine)
    weight = spec(observer.MinMaxObserver, quant_min=-127, qscheme=torch.per_tensor_symmetric)
    if per_channel:
        weight = spec(observer.PerChannelMinMaxObserver, quant_min=-127, qscheme=torch.per_channel_symmetric, ch_axis=0)

    class Layers(quantizer.Quantizer):
        def annotate(self, module):
            for node in module.graph.nodes:
                if node.target in (torch.ops.aten.conv2d.default, torch.ops.aten.linear.default):
                    last = next((user for user in node.users if user.target is torch.ops.aten.relu.default), node)
                    last.meta["quantization_annotation"] = quantizer.QuantizationAnnotation(output_qspec=activation)
                    annotation = node.meta.setdefault("quantization_annotation", quantizer.QuantizationAnnotation())
                    annotation.input_qspec_map = {node.args[0]: activation, node.args[1]: weight}
            return module

        def validate(self, module):
            pass

    prepare = quantize_pt2e.prepare_qat_pt2e if trained else quantize_pt2e.prepare_pt2e
    prepared = prepare(torch.export.export(small_cnn(), (images()[0],)).module(check_guards=False), Layers())
    for sample in images():
        prepared(sample)
    return quantize_pt2e.convert_pt2e(prepared)


@pytest.mark.parametrize("target", ["xnnpack", "TOSA-1.0+INT", "ethos-u85-256"])
@pytest.mark.parametrize(("per_channel", "trained"), [(False, False), (True, False), (True, True)])
def test_pt2e_scales_are_kept(target, per_channel, trained):
    model, x = pt2e_model(per_channel, trained), images()[0]
    program = lowerdeck.compile(torch.export.export(model, (x,)), target=target, quantized_io=True)
    rounding = torch.ops.quantized_decomposed.quantize_per_tensor.default
    first, *_, last = [node.args[1:3] for node in model.graph.nodes if node.target is rounding]
    assert [(spec.scale, spec.zero_point) for spec in (*program.inputs, *program.outputs)] == [first, last]
    assert (program.run(x)[0] - model(x)).abs().max() < 2.01 * last[0]
    assert {layer.precision for layer in program.report.layers} == {"int8"}
