"""Classifies a picture with Microsoft's ResNet-50.

pip install pillow torch transformers onnxscript
python classify.py cat.jpg
"""

import argparse
from pathlib import Path

import graphkiln
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModelForImageClassification

REPOSITORY = "microsoft/resnet-50"
SIZE, MARGIN = 224, 16
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def export(path: Path) -> None:
    """The weights are published for PyTorch. Batch, height and width all stay open."""
    model = AutoModelForImageClassification.from_pretrained(REPOSITORY).eval()
    axes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    sample = (torch.zeros(2, 3, SIZE, SIZE),)
    torch.onnx.export(
        model, sample, path, output_names=["logits"], dynamic_shapes=[axes], verbose=False
    )


def pixels_of(picture: Path) -> NDArray[np.float32]:
    """Its middle, as the model was trained to see it."""
    square = ImageOps.fit(Image.open(picture).convert("RGB"), (SIZE + 2 * MARGIN,) * 2)
    colours = np.asarray(ImageOps.crop(square, MARGIN)) / 255
    return np.array([((colours - MEAN) / DEVIATION).transpose(2, 0, 1)], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument(
        "--model", type=Path, default=Path("resnet-50.onnx"), help="made if missing"
    )
    arguments = parser.parse_args()
    pixels = pixels_of(arguments.picture)
    if not arguments.model.exists():
        export(arguments.model)

    logits = graphkiln.compile(arguments.model).run({"pixel_values": pixels})["logits"][0]
    odds = np.exp(logits - logits.max())
    labels = AutoConfig.from_pretrained(REPOSITORY).id2label
    for number in np.argsort(-odds)[:5]:
        print(f"{odds[number] / odds.sum():.3f}  {labels[number]}")


if __name__ == "__main__":
    main()
