"""Ethos-U compile time, and Vela's estimates of cycles and SRAM: lowerdeck beside ExecuTorch."""

import argparse

import data
import measure
import models
import peer
import torch
import transformers

import lowerdeck


def real_samples(name, model, folder):
    if name in models.CLASSIFIERS:
        return [(image,) for image in data.imagenet(folder, model)[0]]
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    sentences = data.sst2(folder)[0]
    texts = [" ".join(sentences[start : start + 13]) for start in range(0, 13 * data.CALIBRATION_SIZE, 13)]
    encoded = tokenizer(texts, truncation=True, max_length=128, padding="max_length", return_tensors="pt")
    return [(row[None],) for row in encoded["input_ids"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("data", help="a folder with imagenet/ and sst2_dev.tsv")
    parser.add_argument("models", nargs="*")
    options = parser.parse_args()
    torch.set_num_threads(1)
    small = torch.nn.Conv2d(3, 4, 3).eval(), (torch.randn(1, 3, 8, 8),)
    lowerdeck.compile(*small, options.target, calibration=[small[1]], verify=False)
    peer.ethos_u(*small, options.target, [small[1]])

    table = measure.Table("Compile, s", "Million cycles", "SRAM, KiB")
    for name in options.models or [*models.CLASSIFIERS, "MiniLM"]:
        model, inputs = models.build(name)
        samples = real_samples(name, model, options.data)

        def ours(samples, model=model, inputs=inputs):
            return lowerdeck.compile(model, inputs, options.target, calibration=samples, verify=False).report.npu

        # Both are timed on one sample. The peer's graph does not depend on the data; ours does.
        _, our_seconds, _ = measure.cost_of(lambda samples=samples: ours(samples[:1]))
        estimate = ours(samples)
        (cycles, sram), seconds, _ = measure.cost_of(
            lambda model=model, inputs=inputs, samples=samples: peer.ethos_u(model, inputs, options.target, samples[:1])
        )
        table.add(
            name,
            (our_seconds, seconds),
            (estimate.cycles / 1e6, cycles / 1e6),
            (estimate.sram_bytes / 1024, sram / 1024),
        )
    table.mean()


if __name__ == "__main__":
    main()
