"""Compile time, peak memory, file size and latency: lowerdeck beside ExecuTorch, in one run."""

import argparse
import sys

import data
import measure
import models
import peer
import torch

import lowerdeck


def compilers(options):
    def ours(model, inputs, samples):
        calibration = samples if options.quantize == "int8" else None
        return lowerdeck.compile(model, inputs, options.target, options.quantize, calibration, verify=False).data

    def theirs(model, inputs, samples):
        if options.target == "xnnpack":
            return peer.xnnpack(model, inputs, options.quantize, samples)
        return peer.tosa(model, inputs, options.target)

    return ours, theirs


def attempt(compiler, *arguments):
    """[file, seconds, MiB], or Nones."""
    try:
        return list(measure.cost_of(lambda: compiler(*arguments)))
    except Exception as error:
        print(f"{compiler.__name__}: {type(error).__name__}: {str(error)[:200]}", file=sys.stderr)
        return [None] * 3


def run_time(files, inputs):
    """Rows of (ours, theirs): load ms, run-time MiB, and latency on one thread and on two."""

    def started(file):
        runner = measure.load(file)
        runner(*inputs)
        return runner

    runners, seconds, memory = zip(*(attempt(started, file) if file else [None] * 3 for file in files))
    rows = [[duration and 1000 * duration for duration in seconds], memory]
    for threads in (1, 2):
        usable = [measure.load(file, threads) for file, runner in zip(files, runners) if runner]
        found = iter(measure.latencies(usable, inputs, 1.5 / threads))
        rows.append([runner and next(found) for runner in runners])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names from models.py, or 'others'; the main eight by default")
    parser.add_argument("--target", default="xnnpack", choices=["xnnpack", "TOSA-1.0+FP"])
    parser.add_argument("--quantize", choices=["int8", "int8-dynamic"])
    parser.add_argument("--data", help="calibrate on 64 images from this folder's imagenet/, not on one sample")
    options = parser.parse_args()
    torch.set_num_threads(1)
    sides = compilers(options)
    small = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU()).eval(), (torch.randn(1, 8),)
    for side in sides:  # imports and first-call costs are not the model's
        side(*small, [small[1]])

    runs = options.target == "xnnpack"
    columns = ["Load, ms", "Run memory, MiB", "1 thread, ms", "2 threads, ms"] * runs
    table = measure.Table("Compile, s", "Compile memory, MiB", "File, MiB", *columns)
    for name in models.OTHERS if options.models == ["others"] else options.models or models.MAIN:
        model, inputs = models.build(name)
        sum(parameter.sum() for parameter in model.state_dict().values())  # weights may be mapped, and unread
        samples = [(image,) for image in data.imagenet(options.data, model)[0]] if options.data else [inputs]
        files, seconds, memory = zip(*(attempt(side, model, inputs, samples) for side in sides))
        files = [file and bytes(file) for file in files]
        table.add(
            name,
            seconds,
            memory,
            [file and len(file) / 2**20 for file in files],
            *(run_time(files, inputs) if runs else ()),
        )
    table.mean()
    if not options.models:
        table.mean("Transformers", models.TRANSFORMERS)


if __name__ == "__main__":
    main()
