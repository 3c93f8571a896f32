"""The whole `lowerdeck compile` process, verification on, beside a minimal ExecuTorch script that verifies nothing."""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "mobilenetv2_100.ra_in1k"
PEER = f"""
import timm, torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
exported = torch.export.export(timm.create_model("{MODEL}", pretrained=True).eval(), (torch.randn(1, 3, 224, 224),))
program = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch()
open("peer.pte", "wb").write(program.buffer)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with imagenet/")
    images = sorted((parser.parse_args().data / "imagenet").resolve().glob("*.jpg"))
    with tempfile.TemporaryDirectory() as folder:

        def report(label, *arguments, rounds=1):
            durations = []
            for _ in range(rounds):
                start = time.perf_counter()
                subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
                durations.append(time.perf_counter() - start)
            print(f"| {label} | {statistics.median(durations):.2f} |", flush=True)

        ours = ["-m", "lowerdeck", "compile", "--target", "xnnpack", "-o", "ours.pte"]
        print("| Command | Seconds |\n|---|---|")
        report("MobileNetV2, ExecuTorch script", "-c", PEER, rounds=3)
        report("MobileNetV2, `lowerdeck compile`", *ours, f"timm:{MODEL}", rounds=3)
        for count in (1, 64, 1000):
            (pictures := Path(folder, str(count))).mkdir()
            for index, image in zip(range(count), itertools.cycle(images)):
                (pictures / f"{index}.jpg").symlink_to(image)
            report(
                f"The same in int8, {count} images",
                *ours,
                f"timm:{MODEL}",
                "--quantize=int8",
                f"--calibration={pictures}",
            )
        report("DistilGPT2, `lowerdeck compile`", *ours, "hf:distilbert/distilgpt2")
        report("`lowerdeck inspect` on that file", "-m", "lowerdeck", "inspect", "ours.pte", rounds=5)
        report("`lowerdeck --help`", "-m", "lowerdeck", "--help", rounds=5)


if __name__ == "__main__":
    main()
