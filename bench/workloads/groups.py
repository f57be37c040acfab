"""The groups of workloads whose means are reported. Reading them needs no PyTorch."""

from collections.abc import Iterable

GROUPS = {
    # Twenty architectures of different families. Those that PyTorch is slowest to compile come
    # first, since rows are set up in this order.
    "popular": [
        "sd15-unet-b2",
        "rt-detr-b8",
        "swin-base-b32",
        "modernbert-b16",
        "deberta-v3-b32",
        "efficientnet-b0-b64",
        "mobilenet-v3-b64",
        "regnety-b32",
        "wav2vec2-b8",
        "sam-encoder-b2",
        "convnext-base-b32",
        "segformer-b8",
        "hifigan-b4",
        "qwen3-embed-b16",
        "sd-vae-decoder-b2",
        "esrgan-b2",
        "r2plus1d-b8",
        "dinov2-base-b8",
        "vit-base-b32",
        "minilm-b256",
    ],
    # What the kernels were first tuned on.
    "core": [
        "attention-fp16",
        "attention-tf32",
        "attention-fp32",
        "layernorm-long",
        "layernorm-rows",
        "bert-base-b1",
        "bert-base-b64",
        "bert-large-b1",
        "bert-large-b32",
        "distilgpt2-b16",
        "whisper-tiny-encoder",
        "resnet50-b1",
        "resnet50-b64",
        "densenet121-b32",
        "mobilenet-v2-b64",
    ],
}


def expanded(names: Iterable[str]) -> list[str]:
    """With each group's name replaced by its members."""
    return [member for name in names for member in GROUPS.get(name, [name])]
