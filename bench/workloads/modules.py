"""Single operators as PyTorch modules, and wrappers for Hugging Face's models."""

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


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


class NamedOutputs(nn.Module):
    """Calls a Hugging Face model on an image, and keeps the outputs that are named."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(pixel_values=image)
        return tuple(outputs[name] for name in self.names)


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
