"""The zoo: a model of each family, with seeded weights, at a small size and at its full one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import networks
import timm
import torch
import transformers
from decoders import WithPast
from torch import nn
from torchvision import models
from workloads import FirstOutput, Inputs, UNet, key_mask

T = TypeVar("T")
# A module, and its inputs at two sizes. The first is timed. Axes that differ stay open.
Specimen = tuple[nn.Module, list[Inputs]]


@dataclass(frozen=True)
class Size:
    is_full: bool

    def __call__(self, small: T, full: T) -> T:
        return full if self.is_full else small


@dataclass(frozen=True)
class FromTorch:
    kind: str
    build: Callable[[Size], Specimen]
    is_traced: bool = False  # By PyTorch's older exporter.
    is_exported_on_cpu: bool = False
    dtype: torch.dtype = torch.float16  # At full size.
    finds_boxes: bool = False
    is_int8: bool = False
    # The mean bias of its batch norms in float16. Around 0 each magnifies rounding, and with
    # enough of them no limit tells a right answer from a wrong one.
    norm_bias: float = 0


@dataclass(frozen=True)
class FromTensorFlow:
    """The names of its small and its full graph in make_tensorflow.py."""

    small: str
    full: str
    kind: str = "tensorflow"


def classifier(
    small: Callable[[], nn.Module], full: str, batch: int, side: int = 224, least: int = 128
) -> FromTorch:
    """On smaller images than `least`, the last batch norms would have too few samples."""

    def build(size: Size) -> Specimen:
        library = timm.create_model if timm.is_model(full) else models.get_model
        shapes = size(
            [(4, 3, least, least + 32), (3, 3, least + 45, least + 8)],
            [(batch, 3, side, side), (3, 3, side, side)],
        )
        model = library(full) if size.is_full else small()
        return model, [(torch.randn(x),) for x in shapes]

    return FromTorch("images", build, is_traced=True)


def dense(make: Callable[[Size], nn.Module], *full: tuple[int, ...], **options: Any) -> FromTorch:
    def build(size: Size) -> Specimen:
        small = [(*full[0][:-2], 256, 320), (*full[1][:-2], 288, 224)]
        return make(size), [(torch.rand(shape),) for shape in size(small, list(full))]

    return FromTorch("dense prediction", build, is_traced=True, **options)


def mask_rcnn(size: Size) -> nn.Module:
    few = {"min_size": 96, "max_size": 192, "rpn_post_nms_top_n_test": 50, "num_classes": 5}
    model = networks.Segmenter(**size(few | {"box_detections_per_img": 20}, {}))
    if not size.is_full:
        # Sixteen seeded blocks magnify rounding, and one mask of 20 that moves a pixel is too many.
        stages = model.model.backbone.body
        stages.update({name: x[:1] for name, x in stages.items() if name.startswith("layer")})
    # As initialised, every class is as likely as the next, and none is likely enough.
    model.model.roi_heads.box_predictor.cls_score.weight.data *= 4
    return model


def tokens(words: int, *shapes: tuple[int, int], masked: bool = True) -> list[Inputs]:
    return [(torch.randint(words, x), key_mask(*x).long())[: 1 + masked] for x in shapes]


def bert(layers: int, width: int, batch: int, size: Size) -> Specimen:
    width = size(width // 8, width)
    config = transformers.BertConfig(
        vocab_size=size(128, 30522),
        num_hidden_layers=size(layers // 12, layers),
        hidden_size=width,
        num_attention_heads=width // size(32, 64),
        intermediate_size=4 * width,
    )
    model = FirstOutput(transformers.BertModel(config), "input_ids", "attention_mask")
    return model, tokens(128, size((2, 17), (batch, 384)), (3, 70))


def distilgpt2(size: Size) -> Specimen:
    small = {"vocab_size": 131, "n_embd": 96, "n_layer": 2, "n_head": 3}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**size(small, {"n_layer": 6})))
    inputs = tokens(128, size((2, 17), (16, 384)), (3, 70), masked=False)
    return FirstOutput(model, "input_ids", use_cache=False), inputs


def word_model(kind: type[nn.RNNBase], size: Size) -> Specimen:
    model = networks.WordModel(kind, size(40, 650), size(131, 33278))
    return model, tokens(128, (35, 20), (9, 3), masked=False)


def decoder(family: str, *full: int, **options: Any) -> FromTorch:
    """Reads a prompt after a short past. decode.py times single tokens."""

    def build(size: Size) -> Specimen:
        layers, width, mlp, heads, groups, words = size(
            (2, 64, 96, 4, 4 * full[4] // full[3] or 1, 128), full
        )
        config = getattr(transformers, f"{family}Config")(
            num_hidden_layers=layers,
            hidden_size=width,
            intermediate_size=mlp,
            num_attention_heads=heads,
            num_key_value_heads=groups,
            vocab_size=words,
            pad_token_id=0,
            **options,
        )

        def draw(batch: int, length: int, past: int) -> Inputs:
            mask = torch.ones(batch, past + length, dtype=torch.long)
            mask[:, 0] = 0
            cache = (torch.randn(batch, groups, past, width // heads) for _ in range(2 * layers))
            return torch.randint(128, (batch, length)), mask, mask.cumsum(1)[:, past:], *cache

        model = WithPast(getattr(transformers, f"{family}ForCausalLM")(config))
        return model, [draw(1, size(19, 512), 16), draw(2, 3, 7)]

    return FromTorch("decoders", build)


def whisper(side: str, layers: int, width: int, bands: int) -> FromTorch:
    def build(size: Size) -> Specimen:
        hidden, frames = size(width // 4, width), size(40, 1500)
        sizes = {"layers": size(2, layers), "attention_heads": width // 64, "ffn_dim": 4 * hidden}
        config = transformers.WhisperConfig(
            d_model=hidden,
            num_mel_bins=bands,
            max_source_positions=frames,
            **size({"vocab_size": 131, "pad_token_id": 0}, {}),
            **{f"{x}_{key}": value for x in ("encoder", "decoder") for key, value in sizes.items()},
        )
        model = transformers.WhisperModel(config)
        if side == "encoder":
            sounds = [(torch.randn(batch, bands, 2 * frames),) for batch in (1, 2)]
            return FirstOutput(model.encoder, "input_features"), list(sounds)
        texts = [
            (torch.randint(128, x), torch.randn(x[0], frames, hidden)) for x in ((1, 64), (2, 5))
        ]
        names = "input_ids", "encoder_hidden_states"
        return FirstOutput(model.decoder, *names, use_cache=False), list(texts)

    return FromTorch("other", build)


def dlrm(size: Size) -> Specimen:
    rows = size(50, 600_000)
    inputs = [(torch.randn(n, 13), torch.randint(rows, (n, 26))) for n in (size(9, 2048), 3)]
    return networks.Recommender(rows, size(16, 128)), list(inputs)


def flux(size: Size) -> Specimen:
    model = networks.DiffusionTransformer(*size((64, 16, 1, 1), (3072, 128, 3, 6)))
    width = model.words.in_features
    return model, [
        (torch.randn(batch, patches, 64), torch.randn(batch, words, width), torch.randn(batch, 1))
        for batch, patches, words in [size((1, 36, 11), (1, 4096, 512)), (2, 16, 7)]
    ]


def policy(size: Size) -> Specimen:
    model = networks.perceptron(48, *size((32, 16), (256, 128, 64)), 12, activation=nn.ELU)
    return model, [(torch.randn(batch, 48),) for batch in (1, 4)]


SHALLOW, BOTTLENECK = [1, 1, 1, 1], models.resnet.Bottleneck
SMALL_RESNET = partial(models.ResNet, BOTTLENECK, SHALLOW)

ZOO: dict[str, FromTorch | FromTensorFlow] = {
    "resnet50": classifier(SMALL_RESNET, "resnet50", 64),
    "resnet50-v2": classifier(
        partial(timm.create_model, "resnetv2_50", layers=SHALLOW), "resnetv2_50", 64
    ),
    "resnet50-int8": replace(classifier(SMALL_RESNET, "resnet50", 16), is_int8=True),
    "densenet121": classifier(partial(models.DenseNet, 16, (2, 2, 2), 32), "densenet121", 32),
    "inception-v3": classifier(
        partial(timm.create_model, "inception_v3"), "inception_v3", 32, 299, 203
    ),
    "inception-v4": replace(
        classifier(partial(timm.create_model, "inception_v4"), "inception_v4", 16, 299, 203),
        norm_bias=0.25,
    ),
    "resnext101": classifier(
        partial(SMALL_RESNET, groups=32, width_per_group=4),
        "resnext101_64x4d",
        16,
    ),
    "dpn92": classifier(partial(timm.create_model, "dpn92", k_sec=(2, 2, 1, 1)), "dpn92", 32),
    "mobilenet": classifier(partial(models.MobileNetV2, 10, 0.25), "mobilenet_v2", 64),
    "nasnet-a": classifier(
        partial(timm.create_model, "nasnetalarge", stem_size=16, num_features=768),
        "nasnetalarge",
        16,
        331,
    ),
    "unet": dense(lambda size: UNet(*size([(8, 16, 32)], [])), (2, 3, 256, 256), (1, 3, 128, 192)),
    "upscaler": dense(
        lambda size: networks.upscaler(size(8, 32), 3), (1, 3, 1080, 1920), (2, 3, 270, 480)
    ),
    "yolov5": dense(
        lambda size: networks.Detector(size(8, 32), size(3, 80)),
        (1, 3, 640, 640),
        (1, 3, 384, 512),
        finds_boxes=True,
        norm_bias=1,
    ),
    # Its export resizes in float32, and at some sizes, such as 500 x 375, loses a pixel by that.
    "mask-rcnn": dense(
        mask_rcnn,
        (3, 480, 640),
        (3, 500, 400),
        dtype=torch.float32,
        finds_boxes=True,
        is_exported_on_cpu=True,
    ),
    "bert-base": FromTorch("text", partial(bert, 12, 768, 64)),
    "bert-large": FromTorch("text", partial(bert, 24, 1024, 32)),
    "distilgpt2": FromTorch("text", distilgpt2),
    "gru-words": FromTorch("text", partial(word_model, nn.GRU), is_traced=True),
    "lstm-words": FromTorch("text", partial(word_model, nn.LSTM), is_traced=True),
    "tinyllama": decoder("Llama", 22, 2048, 5632, 32, 4, 32000),
    "llama2-7b": decoder("Llama", 32, 4096, 11008, 32, 32, 32000),
    "llama3-8b": decoder("Llama", 32, 4096, 14336, 32, 8, 128256, rope_theta=500000.0),
    "qwen-7b": decoder("Qwen2", 32, 4096, 11008, 32, 32, 151936),
    "phi3": decoder("Phi3", 32, 3072, 8192, 32, 32, 32064),
    "mistral-7b": decoder("Mistral", 32, 4096, 14336, 32, 8, 32000),
    "whisper-tiny-encoder": whisper("encoder", 4, 384, 80),
    "whisper-tiny-decoder": whisper("decoder", 4, 384, 80),
    "whisper-large-encoder": whisper("encoder", 32, 1280, 128),
    "whisper-large-decoder": whisper("decoder", 32, 1280, 128),
    "dlrm": FromTorch("other", dlrm),
    # On a GPU, RMSNorm becomes an operator that the exporter lacks.
    "flux": FromTorch("other", flux, is_exported_on_cpu=True),
    "policy": FromTorch("other", policy),
    "tf-bert": FromTensorFlow("bert", "bert-base"),
    "tf-mobilenet": FromTensorFlow("mobilenet-small", "mobilenet"),
    "tf-resnet50-v2": FromTensorFlow("resnet-v2-small", "resnet50-v2"),
    "tf-nasnet": FromTensorFlow("nasnet-small", "nasnet"),
}
