"""Appends pooling and sentence-transformers' later modules to an encoder's graph.

In the graph they run on the device, only one vector for each text comes back, and the compiler can
prove that padded positions are not needed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln import _core
from graphkiln._arrays import view_array
from graphkiln._core import InputError
from graphkiln._program import TensorInfo
from graphkiln._serve.folder import ModelFolder

OPSET = 20
# From ONNX's TensorProto.DataType.
FLOAT32, INT64, BOOL = 1, 7, 9
LENGTH_AXIS, LAST_AXIS = np.array([1]), np.array([-1])
MASK, POOLED = "attention_mask", "pooling_mask"

# Outputs that are one vector for each text already, and those that have one for each token.
SENTENCE_OUTPUTS = ("sentence_embedding", "text_embeds")
TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
# An older Pooling module has a switch for each mode. Their order is the result's.
POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# PyTorch's classes, as ONNX's operators.
ACTIVATIONS = {
    "Identity": "Identity",
    "Tanh": "Tanh",
    "Sigmoid": "Sigmoid",
    "ReLU": "Relu",
    "GELU": "Gelu",
}


@dataclass(frozen=True)
class Head:
    """Which output of a model to start from, and whether it ends in a score or an embedding."""

    output: str
    pools: bool
    scores: bool


def choose_head(folder: ModelFolder, outputs: Sequence[TensorInfo]) -> Head | None:
    """None for a model that neither embeds nor reranks, such as a classifier or a tagger."""
    config = folder.read("config.json")
    scores = folder.read("config_sentence_transformers.json").get("model_type") == "CrossEncoder"
    names = [info.name for info in outputs]
    for known, pools in ((SENTENCE_OUTPUTS, False), (TOKEN_OUTPUTS, True)):
        if found := next((name for name in known if name in names), None):
            return Head(found, pools, scores)
    first, shape = names[0], outputs[0].shape or ()
    architecture = "".join(config.get("architectures") or ())
    if len(shape) == 2 and (shape[1] == 1 or len(config.get("id2label") or ()) == 1):
        return Head(first, pools=False, scores=True)
    if "logits" in first or architecture.endswith(("Classification", "QuestionAnswering")):
        return None
    return Head(first, pools=len(shape) == 3, scores=False) if len(shape) in (2, 3) else None


class HeadBuilder:
    def __init__(self, source: _core.Source, folder: ModelFolder, inputs: Sequence[str]) -> None:
        self._editor, self._folder = _core.Editor(source, OPSET), folder
        self._has_mask = MASK in inputs

    def build(self, head: Head) -> _core.Source:
        x = self._add("Cast", head.output, to=FLOAT32)
        if head.pools:
            x = self._add_modules(x)
        if head.scores:
            x = self._activate(x, self._score_activation())
        return self._editor.finish(x)

    def _add(self, operator: str, *operands: str | float | NDArray[Any], **attributes: int) -> str:
        def name_of(operand: str | float | NDArray[Any]) -> str:
            if isinstance(operand, str):
                return operand
            dtype = np.float32 if isinstance(operand, float) else None
            return self._editor.constant(view_array(np.asarray(operand, dtype, order="C")))

        return self._editor.add(operator, [*map(name_of, operands)], attributes)

    def _add_modules(self, x: str) -> str:
        builders: dict[str, Callable[[str, PurePosixPath], str]] = {
            "Pooling": self._pooling,
            "Dense": self._dense,
            "LayerNorm": self._layer_norm,
            "Normalize": lambda x, _place: self._add("LpNormalization", x, axis=-1),
        }
        modules = [
            (str(module["type"]).rpartition(".")[2], PurePosixPath(module["path"]))
            for module in self._folder.read("modules.json", list)
        ]
        modules = [module for module in modules if module[0] not in ("Transformer", "Dropout")]
        modules = modules or [("Pooling", PurePosixPath("1_Pooling"))]
        for number, (kind, place) in enumerate(modules):
            if kind not in builders or (kind == "Pooling") != (number == 0):
                raise InputError(
                    f"modules.json: '{kind}' is not supported there; "
                    "a Pooling may be followed by Dense, LayerNorm and Normalize"
                )
            x = builders[kind](x, place)
        return x

    def _config(self, place: PurePosixPath) -> dict[str, Any]:
        name = str(place / "config.json")
        if self._folder.find("modules.json") and not self._folder.find(name):
            raise InputError(f"modules.json needs {name}, which is missing")
        return dict(self._folder.read(name))

    def _weights(self, place: PurePosixPath) -> dict[str, NDArray[np.float32]]:
        import ml_dtypes  # noqa: F401  Gives NumPy the type bfloat16.
        import safetensors.numpy

        name = str(place / "model.safetensors")
        if not (path := self._folder.find(name)):
            raise InputError(f"modules.json needs {name}, which is missing")
        try:
            weights = safetensors.numpy.load_file(path)
        except safetensors.SafetensorError as error:
            raise InputError(f"{path}: {error}") from None
        return {key: weight.astype(np.float32) for key, weight in weights.items()}

    def _pooling(self, tokens: str, place: PurePosixPath) -> str:
        config = self._config(place)
        switched_on = [mode for switch, mode in POOLING_SWITCHES.items() if config.get(switch)]
        modes = config.get("pooling_mode") or switched_on or "mean"
        mask = MASK if self._has_mask else self._editor.input(MASK, "int64", [None, None])
        live = self._add("Unsqueeze", self._add("Cast", mask, to=FLOAT32), LAST_AXIS)
        pooled = None
        if not config.get("include_prompt", True):
            after_prompt = self._editor.input(POOLED, "float32", [None, None])
            pooled = self._add("Unsqueeze", after_prompt, LAST_AXIS)
        parts = [
            self._pool(mode, tokens, live, pooled)
            for mode in ([modes] if isinstance(modes, str) else modes)
        ]
        return self._add("Concat", *parts, axis=1)

    def _pool(self, mode: str, tokens: str, live: str, pooled: str | None) -> str:
        """The masks are [batch, length, 1]. Padding is on the right. `pooled` hides a prompt."""
        add = self._add
        counted = add("Mul", live, pooled) if pooled else live

        def total(x: str) -> str:
            return add("ReduceSum", x, LENGTH_AXIS, keepdims=0)

        def weighted_sum(weights: str | None) -> str:
            # The product with the model's own mask is what shows that padding is not needed.
            masked = add("Mul", tokens, live)
            return total(add("Mul", masked, weights) if weights else masked)

        def divisor(weights: str) -> str:
            return add("Max", total(weights), 1.0)

        def first_counted(reverse: int) -> str:
            ranks = add("CumSum", add("Cast", counted, to=INT64), np.array(1), reverse=reverse)
            return add("Mul", counted, add("Cast", add("Equal", ranks, np.array(1)), to=FLOAT32))

        match mode:
            case "cls" if not pooled:
                return add("Gather", tokens, np.array(0), axis=1)
            case "cls" | "lasttoken":
                return weighted_sum(first_counted(reverse=int(mode == "lasttoken")))
            case "max":
                hidden = add("Where", add("Cast", counted, to=BOOL), tokens, -np.inf)
                return add("ReduceMax", hidden, LENGTH_AXIS, keepdims=0)
            case "mean":
                return add("Div", weighted_sum(pooled), divisor(counted))
            case "mean_sqrt_len_tokens":
                return add("Div", weighted_sum(pooled), add("Sqrt", divisor(counted)))
            case "weightedmean":
                weights = add("Mul", counted, add("CumSum", live, np.array(1)))
                return add("Div", weighted_sum(weights), divisor(weights))
        raise InputError(f"the pooling mode '{mode}' is not one of {[*POOLING_SWITCHES.values()]}")

    def _dense(self, x: str, place: PurePosixPath) -> str:
        config, weights = self._config(place), self._weights(place)
        y = self._add("MatMul", x, weights["linear.weight"].T)
        if "linear.bias" in weights:
            y = self._add("Add", y, weights["linear.bias"])
        y = self._activate(y, config.get("activation_function", "Tanh"))
        if not config.get("use_residual"):
            return y
        if "residual.weight" in weights:
            x = self._add("MatMul", x, weights["residual.weight"].T)
        return self._add("Add", y, x)

    def _layer_norm(self, x: str, place: PurePosixPath) -> str:
        weights = self._weights(place)
        return self._add("LayerNormalization", x, weights["norm.weight"], weights["norm.bias"])

    def _activate(self, x: str, pytorch_class: str) -> str:
        name = pytorch_class.rpartition(".")[2]
        if name == "SiLU":
            return self._add("Mul", x, self._add("Sigmoid", x))
        if name not in ACTIVATIONS:
            raise InputError(f"the activation '{pytorch_class}' is not supported")
        return self._add(ACTIVATIONS[name], x)

    def _score_activation(self) -> str:
        """Where versions of sentence-transformers have kept it, from the newest."""
        config = self._folder.read("config.json")
        return str(
            self._folder.read("config_sentence_transformers.json").get("activation_fn")
            or config.get("sentence_transformers", {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
            or "Sigmoid"
        )
