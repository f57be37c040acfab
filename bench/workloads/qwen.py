"""Qwen3-MoE and Qwen3.5 in float16, written straight as ONNX with the operators of GenAI's builder.

Their weights are windows on one file of random numbers, each at its own offset. So a model of many
gigabytes takes a second to write, and each of its matrices is still a copy of its own on the GPU.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor
from torch.nn import functional

DEVIATION, EPSILON, POSITIONS, TAPS = 0.02, 1e-6, 32768, 4
WEIGHTS_FILE, SHIFT = "weights.bin", 4096  # Each window starts so many numbers after the last.


@dataclass(frozen=True)
class QwenShape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    rotated: int  # Of a head's elements.
    mlp: int  # Of one expert, in a mixture.
    vocabulary: int
    experts: int = 0
    chosen: int = 0
    # In a hybrid, every so many layers have attention, with a gate, and the rest linear attention.
    attention_interval: int = 1
    linear_key_heads: int = 16
    linear_heads: int = 32
    linear_size: int = 128


# Eight of its 48 layers. With so few tokens, the vocabulary's product takes no time to speak of.
QWEN3_30B_A3B = QwenShape(8, 2048, 32, 4, 128, 128, 768, vocabulary=512, experts=128, chosen=8)
QWEN3_5_4B = QwenShape(32, 2560, 16, 4, 256, 64, 9216, vocabulary=248_320, attention_interval=4)


def rotary_tables(shape: QwenShape) -> tuple[Tensor, Tensor]:
    rates = 1e6 ** -(torch.arange(0, shape.rotated, 2) / shape.rotated)
    angles = torch.outer(torch.arange(POSITIONS), rates)
    return angles.cos().half(), angles.sin().half()


class QwenWriter:
    def __init__(self, shape: QwenShape) -> None:
        self.shape = shape
        self.graph = onnx.GraphProto(name="qwen")
        self.windows: dict[str, tuple[int, tuple[int, ...]]] = {}  # Their starts and shapes.
        self.step_bytes = 0  # Of the weights that one token meets in the layers.

        ids = self.input("input_ids", TensorProto.INT64, ["batch", "length"])
        mask = self.input("attention_mask", TensorProto.INT64, ["batch", "total"])
        lengths = self.node("Sub", self.node("ReduceSum", mask, [1]), np.int64(1))
        total = self.node("Gather", self.node("Shape", mask), np.int64(1))
        self.lengths = [self.node("Cast", x, to=TensorProto.INT32) for x in (lengths, total)]
        self.tables = [self.constant(x.numpy()) for x in rotary_tables(shape)]
        # Each token's own embedding must outweigh what the layers add, or all choose alike.
        words = self.node("Gather", self.weight("words", shape.vocabulary, shape.width), ids)
        x = self.node("Mul", words, np.float16(1 / DEVIATION))
        mlp = self.mixture if shape.experts else self.mlp
        for layer in range(shape.layers):
            is_linear = (layer + 1) % shape.attention_interval != 0
            mixer = self.linear_attention if is_linear else self.attention
            x = self.node("Add", x, mixer(layer, self.norm(x)))
            x = self.node("Add", x, mlp(layer, self.norm(x)))
        head = self.weight("head", shape.width, shape.vocabulary)
        self.output("logits", self.node("MatMul", self.norm(x), head))

    def constant(self, value: Any) -> str:
        name = f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weight(self, name: str, *shape: int) -> str:
        start = SHIFT * len(self.windows)
        self.windows[name] = start, shape
        tensor = self.graph.initializer.add(
            name=name, dims=shape, data_type=TensorProto.FLOAT16, data_location=TensorProto.EXTERNAL
        )
        place = {"location": WEIGHTS_FILE, "offset": 2 * start, "length": 2 * math.prod(shape)}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return name

    def input(self, name: str, element: int, shape: list[int | str]) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def output(self, name: str, value: str) -> None:
        self.graph.node.append(helper.make_node("Identity", [value], [name]))
        self.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT16, None))

    def results(self, count: int, operator: str, *operands: Any, **attributes: Any) -> list[str]:
        """An operand that is no name becomes a constant."""
        domain, _, op_type = operator.rpartition(".")
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        names = [f"{op_type}{len(self.graph.node)}:{i}" for i in range(count)]
        node = helper.make_node(op_type, inputs, names, domain=domain, **attributes)
        self.graph.node.append(node)
        return names

    def node(self, operator: str, *operands: Any, **attributes: Any) -> str:
        return self.results(1, operator, *operands, **attributes)[0]

    def past(self, name: str, *shape: int | str) -> str:
        return self.input(f"past.{name}", TensorProto.FLOAT16, ["batch", *shape])

    def project(self, name: str, x: str, rows: int, columns: int) -> str:
        self.step_bytes += 2 * rows * columns
        return self.node("MatMul", x, self.weight(name, rows, columns))

    def norm(self, x: str) -> str:
        ones = np.ones(self.shape.width, np.float16)
        return self.node("SimplifiedLayerNormalization", x, ones, epsilon=EPSILON)

    def mlp(self, layer: int, x: str) -> str:
        s = self.shape
        gate, up = (self.project(f"{layer}.{name}", x, s.width, s.mlp) for name in ("gate", "up"))
        gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.project(f"{layer}.down", gated, s.mlp, s.width)

    def mixture(self, layer: int, x: str) -> str:
        s = self.shape
        logits = self.project(f"{layer}.router", x, s.width, s.experts)
        self.step_bytes += 2 * s.chosen * 3 * s.mlp * s.width
        return self.node(
            "com.microsoft.MoE",
            x,
            self.node("Reshape", logits, [-1, s.experts]),
            self.weight(f"{layer}.gate_up", s.experts, 2 * s.mlp, s.width),
            "",
            self.weight(f"{layer}.down", s.experts, s.width, s.mlp),
            k=s.chosen,
            normalize_routing_weights=1,
            activation_type="swiglu",
            swiglu_fusion=2,
        )

    def attention(self, layer: int, x: str) -> str:
        s = self.shape
        inner, shared = s.heads * s.head_size, s.kv_heads * s.head_size
        caches = f"{layer}.key", f"{layer}.value"
        y, *presents = self.results(
            3,
            "com.microsoft.GroupQueryAttention",
            self.project(f"{layer}.qkv", x, s.width, inner + 2 * shared),
            *["", ""],
            *(self.past(name, s.kv_heads, "past", s.head_size) for name in caches),
            *self.lengths,
            *self.tables,
            *[""] * 5,
            *[np.ones(s.head_size, np.float16)] * 2,  # The norms of the queries and the keys.
            num_heads=s.heads,
            kv_num_heads=s.kv_heads,
            do_rotary=1,
        )
        for name, present in zip(caches, presents, strict=True):
            self.output(f"present.{name}", present)
        if s.attention_interval > 1:
            gate = self.project(f"{layer}.attention_gate", x, s.width, inner)
            y = self.node("Mul", y, self.node("Sigmoid", gate))
        return self.project(f"{layer}.out", y, inner, s.width)

    def unit_heads(self, x: str) -> str:
        heads = self.node("Reshape", x, [0, 0, -1, self.shape.linear_size])
        return self.node("Reshape", self.node("LpNormalization", heads), [0, 0, -1])

    def linear_attention(self, layer: int, x: str) -> str:
        s = self.shape
        size, heads = s.linear_size, s.linear_heads
        keys, values = s.linear_key_heads * size, heads * size
        channels = 2 * keys + values
        mixed, z, b, a = (
            self.project(f"{layer}.{name}", x, s.width, columns)
            for name, columns in {"qkv": channels, "z": values, "b": heads, "a": heads}.items()
        )
        mixed, window = self.results(
            2,
            "com.microsoft.CausalConvWithState",
            self.node("Transpose", mixed, perm=[0, 2, 1]),
            np.float16(np.random.default_rng(layer).normal(0, 0.5, (channels, 1, TAPS))),
            np.zeros(channels, np.float16),
            self.past(f"{layer}.conv", channels, TAPS - 1),
            activation="silu",
        )
        mixed = self.node("Transpose", mixed, perm=[0, 2, 1])
        q, k, v = self.results(3, "Split", mixed, [keys, keys, values], axis=-1)
        rates = -np.geomspace(0.001, 1, heads, dtype=np.float32)
        y, state = self.results(
            2,
            "com.microsoft.LinearAttention",
            self.node("Mul", self.unit_heads(q), np.float16(size**-0.5)),
            self.unit_heads(k),
            v,
            self.past(f"{layer}.recurrent", heads, size, size),
            *self.results(2, "com.microsoft.LinearAttentionGate", a, 0 * rates, rates, b),
            q_num_heads=s.linear_key_heads,
            kv_num_heads=heads,
            scale=1.0,
        )
        self.output(f"present.{layer}.conv", window)
        self.output(f"present.{layer}.recurrent", state)
        ones = np.ones(size, np.float16)
        y = self.node("com.microsoft.GatedRMSNorm", y, ones, z, epsilon=EPSILON)
        return self.project(f"{layer}.out", y, values, s.width)

    def write(self, folder: Path, device: str) -> dict[str, Tensor]:
        """Returns the weights, by name."""
        count = max(start + math.prod(shape) for start, shape in self.windows.values())
        numbers = torch.empty(count, dtype=torch.float16, device=device).normal_(0, DEVIATION)
        numbers.cpu().numpy().tofile(folder / WEIGHTS_FILE)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(self.graph, opset_imports=opsets, ir_version=10)
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return {
            name: numbers[start : start + math.prod(shape)].view(shape)
            for name, (start, shape) in self.windows.items()
        }


def grouped_experts(x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor, k: int) -> Tensor:
    """A mixture of experts by PyTorch's grouped matmul, as transformers calls it."""
    count = len(gate_up)
    best, chosen = logits.topk(k)
    experts, order = chosen.flatten().sort()
    ends = torch.histc(experts.float(), count, 0, count - 1).cumsum(0, dtype=torch.int32)
    gate, up = torch._grouped_mm(x[order // k], gate_up.mT, ends).chunk(2, -1)
    results = torch._grouped_mm(functional.silu(gate) * up, down.mT, ends)
    results = results * best.softmax(-1).flatten()[order, None]
    return results[order.argsort()].view(-1, k, x.shape[-1]).sum(1)


class EagerMixture:
    """What a QwenWriter's mixture makes of a prompt: the logits after its last token.

    It is in bfloat16, as PyTorch's fast grouped matmul takes nothing else.
    """

    def __init__(self, shape: QwenShape, weights: dict[str, Tensor]) -> None:
        self.shape, self.weights = shape, {name: x.bfloat16() for name, x in weights.items()}
        self.tables = [x.repeat(1, 2).to(self.weights["words"]) for x in rotary_tables(shape)]

    def attention(self, layer: int, x: Tensor) -> Tensor:
        s = self.shape
        cos, sin = (table[: len(x)] for table in self.tables)

        def rotated(heads: Tensor) -> Tensor:
            heads = normalised(heads)
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat([-second, first], -1) * sin

        heads = (x @ self.weights[f"{layer}.qkv"]).view(1, len(x), -1, s.head_size).transpose(1, 2)
        q, k, v = heads.split([s.heads, s.kv_heads, s.kv_heads], 1)
        mixed = functional.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        return mixed[0].transpose(0, 1).flatten(1) @ self.weights[f"{layer}.out"]

    def __call__(self, tokens: Tensor) -> Tensor:
        x = self.weights["words"][tokens] / DEVIATION
        for layer in range(self.shape.layers):
            x = x + self.attention(layer, normalised(x))
            rows = normalised(x)
            router, *experts = (self.weights[f"{layer}.{x}"] for x in ("router", "gate_up", "down"))
            x = x + grouped_experts(rows, rows @ router, experts[0], experts[1], self.shape.chosen)
        return normalised(x[-1]) @ self.weights["head"]


def normalised(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=EPSILON)
