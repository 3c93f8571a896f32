"""MiniLM with a dynamic length and a padding mask: one file from lowerdeck, one from ExecuTorch.

python benchmarks/dynamic.py [--threads 1] [--rounds 40]
"""

import argparse
import statistics
import time

import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.configs import get_transform_passes
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from torch import nn

import lowerdeck

LENGTHS = (8, 32, 64, 128, 256)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, tokens, mask):
        return self.model(tokens, attention_mask=mask).last_hidden_state


def padded(length):
    mask = (torch.arange(length) < length * 3 // 4).long()[None]
    return torch.randint(1000, 20000, (1, length)) * mask, mask


def with_executorch(model, shapes):
    exported = torch.export.export(model, padded(16), dynamic_shapes=shapes)
    lowered = to_edge_transform_and_lower(exported, get_transform_passes(), [XnnpackPartitioner()])
    return lowered.to_executorch().buffer


def milliseconds(module, inputs):
    start = time.perf_counter()
    module.forward(inputs)
    return (time.perf_counter() - start) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    portable_lib._unsafe_reset_threadpool(options.threads)
    model, shapes = Encoder().eval(), ({1: torch.export.Dim("length", min=2, max=max(LENGTHS))},) * 2
    files = [bytes(lowerdeck.compile(model, padded(16), dynamic_shapes=shapes).data), with_executorch(model, shapes)]
    modules = [portable_lib._load_for_executorch_from_buffer(file) for file in files]

    print("| Length | lowerdeck, ms | ExecuTorch, ms | Speed-up |\n|---|---|---|---|")
    for length in LENGTHS:
        inputs = padded(length)
        for module in modules:
            torch.testing.assert_close(module.forward(inputs)[0], model(*inputs), rtol=1e-3, atol=1e-3)
        rounds = [[milliseconds(module, inputs) for module in modules] for _ in range(options.rounds)]
        ours, theirs = map(statistics.median, zip(*rounds))
        print(f"| {length} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}x |")


if __name__ == "__main__":
    main()
