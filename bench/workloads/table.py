"""The one table of workloads. A row's type says which commands take it."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from bench.workloads import builders as build
from bench.workloads import popular
from bench.workloads import zoo_builders as zoo
from bench.workloads.builders import BertShape
from bench.workloads.decoders import DecoderShape
from bench.workloads.kinds import Decoder, Workload, ZooGraph, ZooModel

Kind = TypeVar("Kind")

BERT_BASE = BertShape(12, 768)
BERT_LARGE = BertShape(24, 1024)
MINILM = BertShape(6, 384, head_size=32)
TINYLLAMA = DecoderShape("Llama", 22, 2048, 5632, 32, 4, 32000)
LLAMA2_7B = DecoderShape("Llama", 32, 4096, 11008, 32, 32, 32000)
LLAMA3_8B = DecoderShape("Llama", 32, 4096, 14336, 32, 8, 128256)
RESNET50_B64 = build.classifier("resnet50", 64)

# Rows of different types may share a name.
TABLE: list[tuple[str, Workload | Decoder | ZooModel | ZooGraph]] = [
    # Popular architectures, of twenty families.
    ("convnext-base-b32", popular.timm_classifier("convnext_base", 32)),
    ("swin-base-b32", popular.timm_classifier("swin_base_patch4_window7_224", 32)),
    ("efficientnet-b0-b64", popular.timm_classifier("efficientnet_b0", 64)),
    ("mobilenet-v3-b64", popular.timm_classifier("mobilenetv3_large_100", 64)),
    ("regnety-b32", popular.timm_classifier("regnety_040", 32)),
    ("vit-base-b32", build.vit_base(32)),
    ("dinov2-base-b8", popular.image_model("Dinov2Model", 8, 518, image_size=518)),
    ("sam-encoder-b2", popular.image_model("SamVisionModel", 2, 1024, initializer_range=0.02)),
    (
        "segformer-b8",
        popular.image_model("SegformerForSemanticSegmentation", 8, 512, num_labels=150),
    ),
    ("rt-detr-b8", popular.rt_detr(8, 640)),
    ("sd15-unet-b2", popular.diffusion_unet(2)),
    ("sd-vae-decoder-b2", popular.diffusion_decoder(2)),
    ("esrgan-b2", popular.super_resolution(2, 256)),
    ("r2plus1d-b8", popular.r2plus1d(8)),
    ("minilm-b256", build.bert(MINILM, 256, 128)),
    ("modernbert-b16", popular.text_model("ModernBertModel", 16, 1024)),
    ("deberta-v3-b32", popular.deberta_v3(32, 256)),
    ("qwen3-embed-b16", popular.qwen3_embedder(16, 512)),
    ("wav2vec2-b8", popular.wav2vec2(8, 160000)),
    ("hifigan-b4", popular.hifigan(4, 600)),
    # Attention and LayerNorm alone.
    ("attention-fp16", build.attention_block(torch.float16)),
    ("attention-fp32", build.attention_block(torch.float32)),
    ("attention-tf32", build.attention_block(torch.float32, tf32=True)),
    ("kernel-512-masked", build.attention_kernel(32, 16, 512, 64, masked=True)),
    ("kernel-512", build.attention_kernel(32, 16, 512, 64)),
    ("kernel-4096", build.attention_kernel(4, 16, 4096, 128)),
    ("kernel-4096-causal", build.attention_kernel(4, 16, 4096, 128, causal=True)),
    ("layernorm-long", build.layer_norm(1, 32, 8388608)),
    ("layernorm-rows", build.layer_norm(128, 512, 1024)),
    ("layernorm-tiny", build.layer_norm(2, 16, 256)),
    # Transformers.
    ("bert-base", zoo.bert(BERT_BASE, 64)),
    ("bert-base-b1", build.bert(BERT_BASE, 1, 128)),
    ("bert-base-b64", build.bert(BERT_BASE, 64, 384)),
    ("bert-large", zoo.bert(BERT_LARGE, 32)),
    ("bert-large-b1", build.bert(BERT_LARGE, 1, 384)),
    ("bert-large-b32", build.bert(BERT_LARGE, 32, 384)),
    ("distilgpt2", ZooModel("text", zoo.distilgpt2)),
    ("distilgpt2-b16", build.distilgpt2(16, 384)),
    ("distilgpt2-b1", build.distilgpt2(1, 128)),
    ("minilm-b1", build.bert(MINILM, 1, 32)),
    ("minilm-b32", build.bert(MINILM, 32, 128)),
    ("whisper-tiny-encoder", build.whisper_tiny_encoder()),
    ("whisper-tiny-encoder", zoo.whisper("encoder", 4, 384, 80)),
    ("whisper-tiny-decoder", zoo.whisper("decoder", 4, 384, 80)),
    ("whisper-large-encoder", zoo.whisper("encoder", 32, 1280, 128)),
    ("whisper-large-decoder", zoo.whisper("decoder", 32, 1280, 128)),
    ("vit-base-b1", build.vit_base(1)),
    ("t5-base-encoder-b1", build.t5_base_encoder(1, 128)),
    ("t5-base-encoder-b32", build.t5_base_encoder(32, 384)),
    # On a GPU, its RMSNorm becomes an operator that the exporter lacks.
    ("flux", ZooModel("other", zoo.flux, is_exported_on_cpu=True)),
    # Decoders.
    ("tinyllama", build.decoder(TINYLLAMA)),
    ("tinyllama", zoo.prefill(TINYLLAMA)),
    ("llama2-7b", build.decoder(LLAMA2_7B)),
    ("llama2-7b", zoo.prefill(LLAMA2_7B)),
    ("llama3-8b", zoo.prefill(LLAMA3_8B, rope_theta=500000.0)),
    ("qwen-7b", zoo.prefill(DecoderShape("Qwen2", 32, 4096, 11008, 32, 32, 151936))),
    ("phi3", zoo.prefill(DecoderShape("Phi3", 32, 3072, 8192, 32, 32, 32064))),
    ("mistral-7b", zoo.prefill(DecoderShape("Mistral", 32, 4096, 14336, 32, 8, 32000))),
    # Convolutional networks.
    ("resnet50", zoo.classifier(zoo.small_resnet, "resnet50", 64)),
    (
        "resnet50-v2",
        zoo.classifier(zoo.from_timm("resnetv2_50", layers=zoo.SHALLOW), "resnetv2_50", 64),
    ),
    ("resnet50-int8", replace(zoo.classifier(zoo.small_resnet, "resnet50", 16), is_int8=True)),
    ("resnet50-b1", build.classifier("resnet50", 1)),
    ("resnet50-b8", build.classifier("resnet50", 8)),
    ("resnet50-b64", RESNET50_B64),
    ("resnet50-b64-fp32", replace(RESNET50_B64, dtype=torch.float32)),
    ("resnet50-b64-tf32", replace(RESNET50_B64, dtype=torch.float32, tf32=True)),
    ("resnext101", zoo.classifier(zoo.small_resnext, "resnext101_64x4d", 16)),
    ("resnext101-b1", build.classifier("resnext101_32x8d", 1)),
    ("densenet121", zoo.classifier(zoo.small_densenet, "densenet121", 32)),
    ("densenet121-b32", build.classifier("densenet121", 32)),
    ("inception-v3", zoo.classifier(zoo.from_timm("inception_v3"), "inception_v3", 32, 299, 203)),
    (
        "inception-v3-b32",
        build.classifier("inception_v3", 32, 299, aux_logits=False, init_weights=False),
    ),
    (
        "inception-v4",
        replace(
            zoo.classifier(zoo.from_timm("inception_v4"), "inception_v4", 16, 299, 203),
            norm_bias=0.25,
        ),
    ),
    ("dpn92", zoo.classifier(zoo.from_timm("dpn92", k_sec=(2, 2, 1, 1)), "dpn92", 32)),
    (
        "nasnet-a",
        zoo.classifier(
            zoo.from_timm("nasnetalarge", stem_size=16, num_features=768), "nasnetalarge", 16, 331
        ),
    ),
    ("unet", zoo.dense(zoo.unet, (2, 3, 256, 256), (1, 3, 128, 192))),
    ("unet-b2", build.unet(2, 256)),
    ("mobilenet", zoo.classifier(zoo.small_mobilenet, "mobilenet_v2", 64)),
    ("mobilenet-v2-b1", build.classifier("mobilenet_v2", 1)),
    ("mobilenet-v2-b8", build.classifier("mobilenet_v2", 8)),
    ("mobilenet-v2-b64", build.classifier("mobilenet_v2", 64)),
    ("upscaler", zoo.dense(zoo.upscaler, (1, 3, 1080, 1920), (2, 3, 270, 480))),
    # Recurrent networks.
    ("lstm-words", zoo.word_model(nn.LSTM)),
    ("lstm-b1", build.recurrent(nn.LSTM, 1)),
    ("lstm-b20", build.recurrent(nn.LSTM, 20)),
    ("gru-words", zoo.word_model(nn.GRU)),
    ("gru-b1", build.recurrent(nn.GRU, 1)),
    ("gru-b20", build.recurrent(nn.GRU, 20)),
    # Detection.
    ("nms-25200", build.suppression(25200)),
    (
        "yolov5",
        zoo.dense(zoo.yolov5, (1, 3, 640, 640), (1, 3, 384, 512), finds_boxes=True, norm_bias=1),
    ),
    # Its export resizes in float32, which loses a pixel at some sizes, such as 500 x 375.
    (
        "mask-rcnn",
        zoo.dense(
            zoo.mask_rcnn,
            (3, 480, 640),
            (3, 500, 400),
            dtype=torch.float32,
            finds_boxes=True,
            is_exported_on_cpu=True,
        ),
    ),
    # Perceptrons.
    ("dlrm", ZooModel("other", zoo.dlrm)),
    ("policy", ZooModel("other", zoo.policy)),
    # Frozen TensorFlow graphs.
    ("tf-bert", ZooGraph("bert", "bert-base")),
    ("tf-mobilenet", ZooGraph("mobilenet-small", "mobilenet")),
    ("tf-resnet50-v2", ZooGraph("resnet-v2-small", "resnet50-v2")),
    ("tf-nasnet", ZooGraph("nasnet-small", "nasnet")),
]


def rows_of(kind: type[Kind]) -> dict[str, Kind]:
    return {name: row for name, row in TABLE if isinstance(row, kind)}


WORKLOADS = rows_of(Workload)
DECODERS = rows_of(Decoder)
ZOO: dict[str, ZooModel | ZooGraph] = {**rows_of(ZooModel), **rows_of(ZooGraph)}
