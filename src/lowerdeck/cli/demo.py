"""`lowerdeck demo`: a real model and real data, with no download."""

import statistics
import time

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from lowerdeck.cli.terminal import progress, say, say_table
from lowerdeck.compiler import compile
from lowerdeck.errors import install_hint
from lowerdeck.options import parse_target
from lowerdeck.report.text import byte_count

_BUILDS = (
    ("xnnpack", None),
    ("xnnpack", "int8"),
    ("TOSA-1.0+FP", None),
    ("TOSA-1.0+INT", "int8"),
    ("TOSA-0.80+MI", None),
    ("TOSA-0.80+BI", "int8"),
    ("ethos-u55-128", "int8"),
    ("ethos-u85-256", "int8"),
)
_HELD_OUT, _CALIBRATION = 300, 100


def _trained(images: Tensor, labels: Tensor) -> nn.Module:
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(6):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval().requires_grad_(False)


def _accuracy(scores: Tensor, labels: Tensor) -> str:
    return f"{(scores.argmax(1) == labels).float().mean():.1%}"


def _row(model: nn.Module, name: str, mode: str | None, training: Tensor, images: Tensor, labels: Tensor) -> list[str]:
    target, row = parse_target(name), [name, mode or "float"]
    if target.family == "ethos-u" and not target.is_installed:
        return [*row, "", "", "", "", f"needs the '{target.extra}' extra"]
    start = time.perf_counter()
    calibration = training[:_CALIBRATION].split(1) if mode else None
    program = compile(model, (images[:1],), name, mode, calibration, verify=target.is_installed)
    row += [byte_count(len(program.data)), f"{time.perf_counter() - start:.2f} s"]
    if not target.is_installed:
        return [*row, "", "", f"not run: needs the '{target.extra}' extra"]
    accuracy = _accuracy(torch.cat([program.run(image)[0] for image in images.split(1)]), labels)
    if npu := program.report.npu:
        return [*row, accuracy, f"{npu.milliseconds:.3f} ms", "reference model; time is Vela's estimate"]
    latency = statistics.median(program.time(seconds=0.1))
    return [*row, accuracy, f"{1000 * latency:.3f} ms", "ExecuTorch" if name == "xnnpack" else "reference model"]


def run_demo() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small to share out
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]
    training, held_out = images[_HELD_OUT:], (images[:_HELD_OUT], labels[:_HELD_OUT])
    with progress() as stage:
        stage("Training")
        model = _trained(training, labels[_HELD_OUT:])
        size = byte_count(sum(parameter.nbytes for parameter in model.parameters()))
        rows = [["PyTorch", "float", size, "", _accuracy(model(held_out[0]), held_out[1]), "", ""]]
        for name, mode in _BUILDS:
            stage(f"Compiling and running {name}, {mode or 'float'}")
            rows.append(_row(model, name, mode, training, *held_out))
    say(f"A small CNN, trained on {len(training):,} of scikit-learn's handwritten digits and tested on {_HELD_OUT}.\n")
    say_table(["Target", "Mode", ">Size", ">Compile", ">Accuracy", ">Latency", "Run on"], rows)
    if missing := sorted({target.extra for name, _ in _BUILDS if not (target := parse_target(name)).is_installed}):
        say(f"\n{install_hint(','.join(missing))}")
    say("\nNext: lowerdeck compile timm:resnet18 --target xnnpack --report resnet18.html")
