"""The least time that work can take: its operations or its bytes, at a device's best rates."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from bench import timing


@dataclass(frozen=True)
class Roofline:
    flops_per_ms: float
    bytes_per_ms: float

    def least_ms(self, flops: float, moved_bytes: float) -> float:
        return max(flops / self.flops_per_ms, moved_bytes / self.bytes_per_ms)


# What an H100 sustains: cuBLAS in float16 on 8192 cubed, and a plain copy.
H100 = Roofline(705e9, 3e9)


def best_ms(call: Callable[[], object]) -> float:
    return min(timing.waited_ms(call) for _ in range(5))


def flops_per_ms(device: str) -> float:
    if device == "cuda":
        matrix = torch.randn(8192, 8192, dtype=torch.float16, device=device)
        return 2 * 8192**3 / best_ms(lambda: matrix @ matrix.T)
    # PyTorch's GEMM uses AVX-512 only on Intel's processors. Its convolution does so on all.
    image, weights = torch.randn(4, 256, 32, 32), torch.randn(256, 256, 3, 3)
    flops = 2 * image.numel() * 256 * 3 * 3
    return float(flops / best_ms(lambda: torch.conv2d(image, weights, padding=1)))


def measured_roofline(device: str) -> Roofline:
    """PyTorch's best rates. It copies more bytes than any cache holds."""
    size = 2**30 if device == "cuda" else 2**28
    source, copy = torch.ones(2, size, dtype=torch.uint8, device=device)
    return Roofline(flops_per_ms(device), 2 * size / best_ms(lambda: copy.copy_(source)))
