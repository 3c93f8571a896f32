"""Models and input files as users really have them."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from PIL import Image
from test_compile import X, cnn

import lowerdeck
from lowerdeck.cli.commands import lowerdeck as command

MODEL = "import torch\ndef build():\n    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Tanh())\n"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(MODEL)


def run(line, status=0):
    result = CliRunner().invoke(command, line.split())
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def outputs(arguments):
    run(f"run {arguments} -o y.npz")
    return next(iter(np.load("y.npz").values()))


def test_shapes_are_spelled_either_way_and_may_be_ranges():
    run("compile net.py:build -t xnnpack --input 1x3x8x8 -o a.pte")
    run("compile net.py:build -t XNNPACK --input 1,3,8,8 -o b.pte")
    assert Path("a.pte").read_bytes() == Path("b.pte").read_bytes()
    run("compile net.py:build -t xnnpack --input 1x3x4..16x8 -o c.pte")
    assert lowerdeck.load("c.pte").run(torch.zeros(1, 3, 5, 8))[0].shape == (1, 4, 3, 6)


def test_every_array_form_gives_the_same_result():
    run("compile net.py:build -t TOSA-1.0+FP --input 1x3x8x8 -o m.tosa")
    np.save("a.npy", X.numpy())
    np.savez("b.npz", X[0].double().numpy())
    np.save("c.npy", np.asfortranarray(X.numpy().astype(">f4")))
    safetensors.torch.save_file({"pixels": X}, "d.safetensors")
    for name in ("a.npy", "b.npz", "c.npy", "d.safetensors"):
        np.testing.assert_array_equal(outputs(f"m.tosa {name}"), lowerdeck.load("m.tosa").run(X)[0])


def test_exif_rotation_is_applied():
    run("compile net.py:build -t xnnpack --input 1x3x8x8 -o m.pte")
    upright, exif = Image.effect_noise((8, 8), 60).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    upright.save("upright.png")
    upright.rotate(90).save("sideways.png", exif=exif)
    np.testing.assert_array_equal(outputs("m.pte sideways.png"), outputs("m.pte upright.png"))


def test_npu_options_and_a_header():
    np.save("samples.npy", torch.randn(8, 3, 8, 8).numpy())
    base = "compile net.py:build -t ethos-u85-256 --input 1x3x8x8 -c samples.npy"
    run(f"{base} --quantized-io --nhwc-inputs --optimize size --precision 0=int8 -o net.h")
    assert "#define NET_INPUT0_SHAPE {1, 8, 8, 3}" in Path("net.h").read_text()
    assert "bytes of SRAM" in run(f"{base} --sram-budget 16", status=1)
    assert "ethos-u85-256" in run("targets")


def test_other_kinds_of_model_file_are_explained():
    torch.save(cnn().state_dict(), "weights.pth")
    torch.jit.script(cnn()).save("script.pt")
    Path("model.onnx").write_bytes(b"\x08\x09\x12\x07pytorch")
    for name, kind in {"weights.pth": "a state dict", "script.pt": "TorchScript", "model.onnx": "an ONNX file"}.items():
        assert kind in run(f"compile {name} -t xnnpack", status=1)
    assert "neither an ExecuTorch program" in run("inspect weights.pth", status=1)


def test_a_transformers_folder_and_text_as_windows_saves_it():
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "cafe", "film"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained("bert")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained("bert")
    Path("clean.txt").write_bytes("good café\nbad film\n".encode())
    Path("windows.txt").write_bytes("\ufeffgood café\r\n\r\nbad film \r\n".encode())
    run("compile bert -t xnnpack -q int8-dynamic -c windows.txt --input 1x8 -o m.pte")
    clean = outputs("m.pte clean.txt")
    assert len(clean) == 2
    Path("sheet.csv").write_bytes('id,Text\r\na-long-identifier,good café\r\n,\r\n2,"bad film"\r\n'.encode())
    Path("sheet.tsv").write_bytes("sentence\tlabel\ngood café\t1\nbad film\t0\n".encode())
    for name in ("windows.txt", "sheet.csv", "sheet.tsv"):
        np.testing.assert_array_equal(outputs(f"m.pte {name}"), clean)
    Path("semicolons.csv").write_text("text;label\ngood film;1\n")
    assert "no column headed 'text'" in run("run m.pte semicolons.csv", status=1)
