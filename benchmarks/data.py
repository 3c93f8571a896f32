"""Labelled evaluation data, read from a folder that the caller names."""

import csv
from pathlib import Path

import timm
import torch
from PIL import Image

CALIBRATION_SIZE = 64


def imagenet(folder, model):
    """(calibration images, test images, test labels). A file's name starts with its class index."""
    paths = sorted(Path(folder, "imagenet").glob("*.jpg"))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = [transform(Image.open(path).convert("RGB"))[None] for path in paths]
    chosen = set(torch.linspace(0, len(paths) - 1, CALIBRATION_SIZE).round().int().tolist())
    rest = [index for index in range(len(paths)) if index not in chosen]
    labels = torch.tensor([int(paths[index].name.partition("_")[0]) for index in rest])
    return [images[index] for index in sorted(chosen)], [images[index] for index in rest], labels


def sst2(folder):
    """(sentences, labels) of the SST-2 validation set."""
    with Path(folder, "sst2_dev.tsv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [row["text"] for row in rows], torch.tensor([int(row["label"]) for row in rows])
