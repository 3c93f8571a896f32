"""Top-1 accuracy of saved, quantized files on the vendors' runtimes."""

import argparse
import statistics
import tempfile
from pathlib import Path

import data
import models
import torch
import transformers

import lowerdeck

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def accuracy(run, samples, labels):
    with torch.no_grad():
        predictions = torch.cat([run(*sample)[0].argmax(-1).reshape(1) for sample in samples])
    return 100 * float((predictions == labels).float().mean())


def saved(program):
    """An Ethos-U file needs an NPU, so there the graphs given to Vela run instead."""
    if program.report.npu:
        return program.run
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "model" + program.suffix))
        return lowerdeck.load(path).run


def images(options):
    losses = []
    print("| Model | Float | lowerdeck | ExecuTorch |\n|---|---|---|---|")
    for name in options.models or models.CLASSIFIERS:
        model, inputs = models.build(name)
        calibration, tests, labels = data.imagenet(options.data, model)
        samples = [(image,) for image in tests]
        program = lowerdeck.compile(model, inputs, options.target, "int8", calibration)
        scores = [accuracy(run, samples, labels) for run in (model, saved(program))]
        if options.target == "xnnpack":
            import measure
            import peer

            file = peer.xnnpack(model, inputs, "int8", [(image,) for image in calibration])
            scores.append(accuracy(measure.load(file), samples, labels))
        losses.append(scores[0] - scores[1])
        print(f"| {name} | " + " | ".join(f"{score:.1f}" for score in scores) + " |", flush=True)
    print(f"Points lost: mean {statistics.mean(losses):.2f}, worst {max(losses):.2f}")


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT_MODEL)
        self.eval()

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask).logits


def sentences(options):
    texts, labels = data.sst2(options.data)
    encoded = transformers.AutoTokenizer.from_pretrained(SENTIMENT_MODEL)(texts, padding=True, return_tensors="pt")
    samples = list(zip(encoded["input_ids"][:, None], encoded["attention_mask"][:, None]))
    model = Logits()
    # Static quantization calibrates on some of the sentences, without their labels.
    calibration = samples[: data.CALIBRATION_SIZE] if options.text in ("int8", "int16x8") else None
    program = lowerdeck.compile(model, samples[0], options.target, options.text, calibration)
    unpadded = [(ids[:, : int(mask.sum())], mask[:, : int(mask.sum())]) for ids, mask in samples]
    before, after = accuracy(model, unpadded, labels), accuracy(saved(program), samples, labels)
    print(f"SST-2 on {options.target}, {options.text}: float {before:.2f}, lowerdeck {after:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("data", help="a folder with imagenet/ and sst2_dev.tsv")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--text", metavar="MODE", help="measure DistilBERT on SST-2 in this mode, not the classifiers")
    arguments = parser.parse_args()
    (sentences if arguments.text else images)(arguments)
