"""The workloads: real architectures at full size, with seeded random weights.

Each is a PyTorch module with its inputs, so that one definition serves both the peer, which runs
it as it is, and Graphkiln, which gets it as ONNX. Nothing is downloaded.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Inputs = tuple[Tensor, ...]
Built = tuple[nn.Module, Inputs]


@dataclass(frozen=True)
class Workload:
    build: Callable[[], Built]
    dtype: torch.dtype = torch.float16
    tf32: bool = False
    compiles: bool = True  # Whether torch.compile could change anything.
    replays: bool = True  # Whether a CUDA graph can hold it: no shape depends on the data.


class PackedAttention(nn.Module):
    """What com.microsoft.Attention computes, with a bias and a 2-D key mask."""

    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(hidden, 3 * hidden)
        self.heads = heads

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        batch, length, hidden = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        bias = ((1 - mask) * -10000.0).to(x.dtype)[:, None, None, :]
        out = functional.scaled_dot_product_attention(q, k, v, attn_mask=bias)
        return out.transpose(1, 2).reshape(batch, length, hidden)


class BareAttention(nn.Module):
    """The kernel alone, on [batch, heads, length, size]. PyTorch is held to cuDNN's."""

    def __init__(self, *, causal: bool) -> None:
        super().__init__()
        self.causal = causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        # cuDNN has no float32, which the check of answers needs.
        backend = SDPBackend.CUDNN_ATTENTION if q.itemsize == 2 else SDPBackend.EFFICIENT_ATTENTION
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal)


class FirstOutput(nn.Module):
    """Calls a Hugging Face model with positional inputs, and keeps its main output."""

    def __init__(self, model: nn.Module, *names: str, **fixed: object) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


class Recurrent(nn.Module):
    """Two layers on [length, batch, width], from a state of zeros."""

    def __init__(self, kind: type[nn.RNNBase], width: int) -> None:
        super().__init__()
        self.layers = kind(width, width, num_layers=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)[0]


class Suppression(nn.Module):
    """torchvision's non-maximum suppression, for one image and one class."""

    threshold = 0.45

    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        from torchvision.ops import nms

        return nms(boxes[0], scores[0, 0], self.threshold)


class UNet(nn.Module):
    """Ronneberger's, with padding and batch norms, as it is usually built today."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512, 1024)) -> None:
        super().__init__()
        self.down = nn.ModuleList(self.block(a, b) for a, b in pairwise((3, *widths)))
        rising = list(pairwise(reversed(widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in rising)
        self.up = nn.ModuleList(self.block(a, b) for a, b in rising)
        self.classify = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def block(before: int, after: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in (before, after):
            convolution = nn.Conv2d(channels, after, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(after), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skipped: list[Tensor] = []
        for block in self.down:
            skipped.append(block(functional.max_pool2d(skipped[-1], 2) if skipped else x))
        x = skipped.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), enlarge(x)], 1))
        return self.classify(x)


def key_mask(batch: int, length: int) -> Tensor:
    """Hides a few trailing tokens, so that no engine can drop the mask."""
    lengths = torch.randint(length - 8, length, (batch, 1))
    return (torch.arange(length) < lengths).int()


def attention() -> Built:
    return PackedAttention(1024, 16), (torch.randn(32, 512, 1024), key_mask(32, 512))


def kernel(*shape: int, masked: bool = False, causal: bool = False) -> Workload:
    def build() -> Built:
        inputs = tuple(torch.randn(shape) for _ in range(3))
        bias = (1 - key_mask(shape[0], shape[2]))[:, None, None] * -10000.0
        return BareAttention(causal=causal), (*inputs, bias) if masked else inputs

    return Workload(build, compiles=False)


def layer_norm(*shape: int) -> Built:
    return nn.LayerNorm(shape[-1]), (torch.randn(shape),)


def bert(layers: int, hidden: int, batch: int, length: int, head_size: int = 64) -> Built:
    from transformers import BertConfig, BertModel

    config = BertConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=hidden // head_size,
        intermediate_size=4 * hidden,
    )
    model = FirstOutput(BertModel(config), "input_ids", "attention_mask")
    tokens = torch.randint(config.vocab_size, (batch, length))
    return model, (tokens, key_mask(batch, length).long())


def distilgpt2(batch: int, length: int) -> Built:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = FirstOutput(GPT2LMHeadModel(GPT2Config(n_layer=6)), "input_ids", use_cache=False)
    return model, (torch.randint(50257, (batch, length)),)


def whisper_tiny_encoder() -> Built:
    from transformers import WhisperConfig, WhisperModel

    model = FirstOutput(WhisperModel(WhisperConfig()).encoder, "input_features")
    return model, (torch.randn(1, 80, 3000),)


def vit_base(batch: int) -> Built:
    from transformers import ViTConfig, ViTModel

    model = FirstOutput(ViTModel(ViTConfig(), add_pooling_layer=False), "pixel_values")
    return model, (torch.randn(batch, 3, 224, 224),)


def t5_base_encoder(batch: int, length: int) -> Built:
    from transformers import T5Config, T5EncoderModel

    config = T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12)
    model = FirstOutput(T5EncoderModel(config), "input_ids", "attention_mask")
    tokens = torch.randint(config.vocab_size, (batch, length))
    return model, (tokens, key_mask(batch, length).long())


def classifier(name: str, batch: int, size: int = 224, **options: object) -> Workload:
    def build() -> Built:
        from torchvision.models import get_model

        return get_model(name, **options), (torch.randn(batch, 3, size, size),)

    return Workload(build)


def recurrent(kind: type[nn.RNNBase], batch: int) -> Workload:
    return Workload(lambda: (Recurrent(kind, 650), (torch.randn(35, batch, 650),)), compiles=False)


def suppression(count: int) -> Built:
    """Boxes of 8 to 256 pixels on an image of 640, all of them candidates."""
    centres, sizes = 640 * torch.rand(1, count, 2), 2 ** (3 + 5 * torch.rand(1, count, 2))
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 2)
    return Suppression(), (boxes, torch.randperm(count)[None, None] / count)


WORKLOADS = {
    "attention-fp16": Workload(attention),
    "attention-fp32": Workload(attention, torch.float32),
    "attention-tf32": Workload(attention, torch.float32, tf32=True),
    "kernel-512-masked": kernel(32, 16, 512, 64, masked=True),
    "kernel-512": kernel(32, 16, 512, 64),
    "kernel-4096": kernel(4, 16, 4096, 128),
    "kernel-4096-causal": kernel(4, 16, 4096, 128, causal=True),
    "layernorm-long": Workload(lambda: layer_norm(1, 32, 8388608)),
    "layernorm-rows": Workload(lambda: layer_norm(128, 512, 1024)),
    "layernorm-tiny": Workload(lambda: layer_norm(2, 16, 256)),
    "bert-base-b1": Workload(lambda: bert(12, 768, 1, 128)),
    "bert-base-b64": Workload(lambda: bert(12, 768, 64, 384)),
    "bert-large-b1": Workload(lambda: bert(24, 1024, 1, 384)),
    "bert-large-b32": Workload(lambda: bert(24, 1024, 32, 384)),
    "distilgpt2-b16": Workload(lambda: distilgpt2(16, 384)),
    "distilgpt2-b1": Workload(lambda: distilgpt2(1, 128)),
    "minilm-b1": Workload(lambda: bert(6, 384, 1, 32, head_size=32)),
    "minilm-b32": Workload(lambda: bert(6, 384, 32, 128, head_size=32)),
    "whisper-tiny-encoder": Workload(whisper_tiny_encoder),
    "vit-base-b1": Workload(lambda: vit_base(1)),
    "vit-base-b32": Workload(lambda: vit_base(32)),
    "t5-base-encoder-b1": Workload(lambda: t5_base_encoder(1, 128)),
    "t5-base-encoder-b32": Workload(lambda: t5_base_encoder(32, 384)),
    "resnet50-b1": classifier("resnet50", 1),
    "resnet50-b8": classifier("resnet50", 8),
    "resnet50-b64": classifier("resnet50", 64),
    "resnet50-b64-fp32": replace(classifier("resnet50", 64), dtype=torch.float32),
    "resnet50-b64-tf32": replace(classifier("resnet50", 64), dtype=torch.float32, tf32=True),
    "resnext101-b1": classifier("resnext101_32x8d", 1),
    "densenet121-b32": classifier("densenet121", 32),
    "inception-v3-b32": classifier("inception_v3", 32, 299, aux_logits=False, init_weights=False),
    "unet-b2": Workload(lambda: (UNet(), (torch.randn(2, 3, 256, 256),))),
    "mobilenet-v2-b1": classifier("mobilenet_v2", 1),
    "mobilenet-v2-b8": classifier("mobilenet_v2", 8),
    "mobilenet-v2-b64": classifier("mobilenet_v2", 64),
    "lstm-b1": recurrent(nn.LSTM, 1),
    "lstm-b20": recurrent(nn.LSTM, 20),
    "gru-b1": recurrent(nn.GRU, 1),
    "gru-b20": recurrent(nn.GRU, 20),
    "nms-25200": Workload(lambda: suppression(25200), torch.float32, compiles=False, replays=False),
}


def instantiate(workload: Workload, device: str) -> Built:
    """The workload's module and inputs on `device`, in its precision."""
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = workload.build()
    return enliven(model, inputs).to(workload.dtype), cast_floats(inputs, workload.dtype)


def enliven(model: nn.Module, inputs: Inputs, norm_bias: float = 0) -> nn.Module:
    """As initialised, biases are zero and norm scales one, which would hide wrong answers."""
    model = model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.normal_(0.0 if "bias" in name else 1.0, 0.1)
    calibrate_batch_norms(model, inputs, norm_bias)
    return model


def calibrate_batch_norms(model: nn.Module, inputs: Inputs, bias: float) -> None:
    """With the statistics that they start with, activations would die out or blow up."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
        norm.bias += bias
    if norms:
        model(*inputs)
    model.eval()


def cast_floats(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
