"""How compile time and memory grow with ten times the nodes, and ten times the weights (torch.export aside)."""

import multiprocessing
import warnings

import measure
import torch
from torch import nn

import lowerdeck


def recurrent(steps):
    return nn.LSTM(32, 32).eval(), (torch.randn(steps, 1, 32),)


def heavy(layers):
    return nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(layers))).eval(), (torch.randn(1, 4096),)


def cost(target, build, size):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    lowerdeck.compile(*recurrent(4), target, verify=False)
    exported = torch.export.export(*build(size))
    runs = [
        measure.cost_of(lambda: len(lowerdeck.compile(exported, target=target, verify=False).data)) for _ in range(3)
    ]
    return runs[0][0], min(run[1] for run in runs), max(run[2] for run in runs)


def cost_alone(*case):
    """In a new process, which has no memory left over from a larger case to hide a small one's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(cost, case)


def main():
    print("| Case | Target | File, MiB | Time, s | Memory, MiB |\n|---|---|---|---|---|")
    cases = [
        ("LSTM, 125 and 1,250 steps (16 nodes each)", recurrent, 125, "xnnpack"),
        ("LSTM, 125 and 1,250 steps", recurrent, 125, "TOSA-1.0+FP"),
        ("5 and 50 layers of 64 MiB", heavy, 5, "xnnpack"),
        ("3 and 30 layers of 64 MiB", heavy, 3, "TOSA-1.0+FP"),
    ]
    for label, build, size, target in cases:
        small, large = (cost_alone(target, build, count) for count in (size, 10 * size))
        growth = [f"{a:.3g} → {b:.4g} ({b / a:.1f}x)" for a, b in zip(small[1:], large[1:])]
        print(
            f"| {label} | {target} | {small[0] / 2**20:.4g} → {large[0] / 2**20:.4g} | {' | '.join(growth)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
