"""The workloads of the cpu target, where requests mostly come one at a time."""

import dataclasses

import torch
from torch import nn

from bench.workloads import builders as build
from bench.workloads import popular
from bench.workloads.drawn import workload_named
from bench.workloads.kinds import Built, Workload
from bench.workloads.table import MINILM, WORKLOADS
from bench.workloads.weights import instantiate

MOST_DRAWN_WEIGHTS = 15 * 10**7


class Segmentation(nn.Module):
    """One of torchvision's, without the dictionary around its output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.model(image)["out"]
        return scores


def deeplab(batch: int, side: int) -> Workload:
    def built() -> Built:
        from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

        model = Segmentation(deeplabv3_mobilenet_v3_large(weights_backbone=None))
        return model, (torch.randn(batch, 3, side, side),)

    return Workload(built)


FAMILIES = {
    "convnext-base-b1": popular.timm_classifier("convnext_base", 1),
    "swin-base-b1": popular.timm_classifier("swin_base_patch4_window7_224", 1),
    "efficientnet-b0-b1": popular.timm_classifier("efficientnet_b0", 1),
    "mobilenet-v3-b1": popular.timm_classifier("mobilenetv3_large_100", 1),
    "regnety-b1": popular.timm_classifier("regnety_040", 1),
    "shufflenet-b1": build.classifier("shufflenet_v2_x1_0", 1),
    "segformer-b1": popular.image_model("SegformerForSemanticSegmentation", 1, 512, num_labels=150),
    # One of its batch norms sees a single pixel, and needs two images to be calibrated.
    "deeplab-b2": deeplab(2, 512),
    "deberta-v3-b1": popular.deberta_v3(1, 256),
    "minilm-128-b1": build.bert(MINILM, 1, 128),
}
CPU_WORKLOADS = WORKLOADS | FAMILIES
CPU_GROUPS = {
    # What the kernels were first tuned on.
    "core": [
        "minilm-b1",
        "minilm-b32",
        "bert-base-b1",
        "distilgpt2-b1",
        "whisper-tiny-encoder",
        "resnet50-b1",
        "resnet50-b8",
        "mobilenet-v2-b1",
        "mobilenet-v2-b8",
    ],
    "families": list(FAMILIES),
}


def instantiate_on_cpu(name: str) -> Built:
    """In float32. An architecture of timm or transformers gets one item of its batch."""
    if name in CPU_WORKLOADS:
        return instantiate(dataclasses.replace(CPU_WORKLOADS[name], dtype=torch.float32), "cpu")
    workload = workload_named(name, MOST_DRAWN_WEIGHTS)

    def with_two_items() -> Built:
        """Batch norms need two to be calibrated."""
        model, inputs = workload.build()
        return model, tuple(x[:2] for x in inputs)

    small = dataclasses.replace(workload, build=with_two_items, dtype=torch.float32)
    model, inputs = instantiate(small, "cpu")
    return model, tuple(x[:1] for x in inputs)
