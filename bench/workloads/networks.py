"""Architectures that no installed library defines."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    layers = [x for a, b in pairwise(widths) for x in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def upscaler(width: int, depth: int) -> nn.Module:
    """Doubles an image's sides, as ESPCN does."""
    layers = [nn.Conv2d(3, width, 5, padding=2), nn.ReLU()]
    for _ in range(depth):
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, 12, 3, padding=1), nn.PixelShuffle(2))


class ResidualDenseBlock(nn.Module):
    """ESRGAN's: each convolution reads the block's input and every output before it."""

    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv2d(width + growth * k, growth, 3, padding=1) for k in range(4)
        )
        self.last = nn.Conv2d(width + growth * 4, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        seen = [x]
        for layer in self.layers:
            seen.append(functional.leaky_relu(layer(torch.cat(seen, 1)), 0.2))
        return self.last(torch.cat(seen, 1)) * 0.2 + x


def esrgan(blocks: int) -> nn.Module:
    """Multiplies an image's sides by four."""
    layers = [nn.Conv2d(3, 64, 3, padding=1), *(ResidualDenseBlock() for _ in range(blocks))]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1))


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


class WordModel(nn.Module):
    """The next word's scores, for tokens [length, batch]."""

    def __init__(self, kind: type[nn.RNNBase], width: int, words: int) -> None:
        super().__init__()
        self.words, self.scores = nn.Embedding(words, width), nn.Linear(width, words)
        self.layers = kind(width, width, num_layers=2)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.scores(self.layers(self.words(tokens))[0]).log_softmax(-1)


class Recommender(nn.Module):
    """DLRM, with an index for each of 26 tables."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(26))
        self.bottom = perceptron(13, 4 * width, 2 * width, width)
        self.top = perceptron(width + 27 * 13, 8 * width, 8 * width, 4 * width, 2 * width, 1)
        self.register_buffer("pairs", torch.tril_indices(27, 27, -1))

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        x = self.bottom(dense).relu()
        features = torch.stack(
            [x, *(table(sparse[:, i]) for i, table in enumerate(self.tables))], 1
        )
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, products], 1)).sigmoid()


def convolution(before: int, after: int, size: int = 1, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(before, after, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after), nn.SiLU())


class CrossStage(nn.Module):
    """YOLOv5's C3."""

    def __init__(self, before: int, after: int, depth: int = 1, *, adds: bool = True) -> None:
        super().__init__()
        half, self.adds = after // 2, adds
        self.deep, self.short = convolution(before, half), convolution(before, half)
        self.blocks = nn.ModuleList(
            nn.Sequential(convolution(half, half), convolution(half, half, 3)) for _ in range(depth)
        )
        self.join = convolution(after, after)

    def forward(self, x: Tensor) -> Tensor:
        y = self.deep(x)
        for block in self.blocks:
            y = y + block(y) if self.adds else block(y)
        return self.join(torch.cat([y, self.short(x)], 1))


class Detector(nn.Module):
    """YOLOv5 on one image, up to the boxes, labels and scores that suppression leaves."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        _, _, low, middle, high = widths = [width << i for i in range(5)]
        self.stem = convolution(3, width, 6, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(convolution(a, b, 3, 2), CrossStage(b, b, depth))
            for (a, b), depth in zip(pairwise(widths), (1, 2, 3, 1), strict=True)
        )
        self.narrow, self.pooled = convolution(high, middle), convolution(2 * high, high)
        self.lateral = nn.ModuleList(convolution(2 * x, x) for x in (middle, low))
        self.rising = nn.ModuleList(CrossStage(2 * x, x, adds=False) for x in (middle, low))
        self.shrink = nn.ModuleList(convolution(x, x, 3, 2) for x in (low, middle))
        self.falling = nn.ModuleList(CrossStage(x, x, adds=False) for x in (middle, high))
        self.heads = nn.ModuleList(nn.Conv2d(x, 3 * (5 + classes), 1) for x in (low, middle, high))
        self.register_buffer("anchors", torch.tensor([[2, 3], [4, 4], [5, 3]]).view(3, 1, 1, 2))

    def features(self, image: Tensor) -> list[Tensor]:
        levels = [self.stem(image)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pools = [self.narrow(levels.pop())]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        x, sides = self.pooled(torch.cat(pools, 1)), []
        for lateral, block in zip(self.lateral, self.rising, strict=True):
            sides.append(lateral(x))
            x = block(
                torch.cat([functional.interpolate(sides[-1], scale_factor=2), levels.pop()], 1)
            )
        features = [x]
        for shrink, block in zip(self.shrink, self.falling, strict=True):
            features.append(block(torch.cat([shrink(features[-1]), sides.pop()], 1)))
        return features

    def decoded(self, raw: Tensor, stride: int) -> Tensor:
        height, width = raw.shape[2:]
        cells = raw.reshape(3, -1, height, width).permute(0, 2, 3, 1).float().sigmoid()
        lines = (torch.arange(size, device=raw.device) for size in (height, width))
        grid = torch.stack(torch.meshgrid(*lines, indexing="ij")[::-1], -1)
        centres = (2 * cells[..., :2] - 0.5 + grid) * stride
        halves = 2 * cells[..., 2:4] ** 2 * self.anchors * stride
        scores = cells[..., 4:5] * cells[..., 5:]
        return torch.cat([centres - halves, centres + halves, scores], -1).flatten(0, 2)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        from torchvision.ops import nms

        levels = zip(self.heads, self.features(image), (8, 16, 32), strict=True)
        found = torch.cat([self.decoded(head(x), stride) for head, x, stride in levels])
        found = found[found[:, 4:].amax(1) > 0.4]
        scores, labels = found[:, 4:].max(1)
        # Each class has a region of its own, so that only its own boxes suppress it.
        kept = nms(found[:, :4] + 4096 * labels[:, None], scores, 0.45)[:300]
        return found[kept, :4], labels[kept], scores[kept]


class Segmenter(nn.Module):
    """torchvision's Mask R-CNN on one image: boxes, labels, scores and masks."""

    def __init__(self, **options: int) -> None:
        from torchvision.models.detection import maskrcnn_resnet50_fpn

        super().__init__()
        self.model = maskrcnn_resnet50_fpn(weights_backbone=None, **options)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        (found,) = self.model([image])
        return tuple(found[key] for key in ("boxes", "labels", "scores", "masks"))


class Stream(nn.Module):
    """One side's half of a FLUX block. With `is_parallel`, attention and the MLP read one input."""

    def __init__(self, width: int, head: int, *, is_parallel: bool = False) -> None:
        super().__init__()
        self.head, self.is_parallel = head, is_parallel
        self.modulation = nn.Linear(width, (3 if is_parallel else 6) * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norms = nn.ModuleList(nn.RMSNorm(head, 1e-6) for _ in "qk")
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def modulated(self, x: Tensor, context: Tensor, part: int) -> tuple[Tensor, Tensor]:
        shift, scale, gate = self.modulation(context).split(x.shape[-1], -1)[3 * part :][:3]
        return functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift, gate

    def heads(self, x: Tensor) -> list[Tensor]:
        q, k, v = self.qkv(x).unflatten(2, (3, -1, self.head)).permute(2, 0, 3, 1, 4)
        return [self.norms[0](q), self.norms[1](k), v]


class DiffusionTransformer(nn.Module):
    """FLUX: blocks in which text and image have their own weights, and then blocks with one set."""

    def __init__(self, width: int, head: int, double: int, single: int) -> None:
        super().__init__()
        self.patches, self.words = nn.Linear(64, width), nn.Linear(64 * head // 2, width)
        self.times = perceptron(256, width, width, activation=nn.SiLU)
        self.blocks = nn.ModuleList(
            [nn.ModuleList(Stream(width, head) for _ in "ti") for _ in range(double)]
            + [nn.ModuleList([Stream(width, head, is_parallel=True)]) for _ in range(single)]
        )
        self.final, self.head = nn.Linear(width, 64), head

    @staticmethod
    def angles(places: Tensor, count: int) -> Tensor:
        rates = 10000 ** -(torch.arange(count, device=places.device) / count)
        return places.float()[..., None] * rates

    @staticmethod
    def rotated(x: Tensor, angles: Tensor) -> Tensor:
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([-odd, even], -1).flatten(-2)
        return (x.float() * angles.cos() + turned.float() * angles.sin()).to(x.dtype)

    def run_block(
        self, block: nn.ModuleList, sides: list[Tensor], context: Tensor, angles: Tensor
    ) -> list[Tensor]:
        sides = [torch.cat(sides, 1)] if len(block) < len(sides) else sides
        inputs = [stream.modulated(x, context, 0) for stream, x in zip(block, sides, strict=True)]
        heads = [stream.heads(x) for stream, (x, _) in zip(block, inputs, strict=True)]
        q, k, v = (torch.cat(parts, 2) for parts in zip(*heads, strict=True))
        mixed = functional.scaled_dot_product_attention(
            self.rotated(q, angles), self.rotated(k, angles), v
        )
        parts = mixed.transpose(1, 2).flatten(2).split([x.shape[1] for x in sides], 1)
        results = []
        for stream, x, (normal, gate), part in zip(block, sides, inputs, parts, strict=True):
            y = x + gate * stream.out(part)
            normal, gate = (normal, gate) if stream.is_parallel else stream.modulated(y, context, 1)
            results.append(y + gate * stream.mlp(normal))
        return results

    def forward(self, patches: Tensor, words: Tensor, time: Tensor) -> Tensor:
        phases = self.angles(1000 * time.float().sigmoid(), 128)
        context = self.times(torch.cat([phases.cos(), phases.sin()], -1).to(time.dtype))
        places = torch.arange(words.shape[1] + patches.shape[1], device=time.device)
        angles = self.angles(places, self.head // 2).repeat_interleave(2, -1)
        sides = [self.words(words), self.patches(patches)]
        for block in self.blocks:
            sides = self.run_block(block, sides, functional.silu(context), angles)
        x = sides[0][:, words.shape[1] :]
        return self.final(functional.layer_norm(x, x.shape[-1:], eps=1e-6))
