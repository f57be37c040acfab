"""Further architectures, freshly exported by both of PyTorch's exporters."""

import json
import warnings

import numpy as np
import onnx
import pytest
from harness import normal, onnxruntime_outputs

TEXT = {"vocab_size": 128, "pad_token_id": 0}
DECODER = TEXT | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 5,
    "use_cache": False,
}
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 128}.items()
}
VIT = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "image_size": 32,
    "patch_size": 8,
}

# By the name in transformers: its configuration, and how many attentions that gives it.
ARCHITECTURES = {
    # A learned position bias, and cross-attention.
    "T5": (
        TEXT
        | {
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 128,
            "num_layers": 2,
            "num_heads": 4,
            "use_cache": False,
        },
        6,
    ),
    # A sliding window, and repeated key and value heads.
    "Mistral": (DECODER, 2),
    # Soft-capping, which only the eager implementation applies.
    "Gemma2": (
        DECODER
        | {
            "attn_logit_softcapping": 0.05,
            "query_pre_attn_scalar": 16,
            "attn_implementation": "eager",
        },
        2,
    ),
    "Bart": (TEXT | BART | {"d_model": 64, "use_cache": False}, 3),
    # Image patches.
    "ViT": (VIT, 2),
}


def inputs_for(name, batch, length):
    if name == "ViT":
        return {"pixel_values": normal(batch, 3, 32, 32)}
    ids = np.random.default_rng(length).integers(4, 128, (batch, length))
    mask = np.int64(np.arange(length) < length - 3 * np.arange(batch)[:, None])
    decoded = {"decoder_input_ids": ids[:, : length // 2].copy()} if name in ("T5", "Bart") else {}
    return {"input_ids": ids, "attention_mask": mask} | decoded


def export(name, path, *, dynamo):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = getattr(transformers, f"{name}Config")(**ARCHITECTURES[name][0])
    sample = {key: torch.from_numpy(x) for key, x in inputs_for(name, 2, 14).items()}

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, f"{name}Model")(config)

        def forward(self, *inputs):
            return self.model(**dict(zip(sample, inputs, strict=True)))[0]

    module, arguments = Positional().eval().requires_grad_(False), tuple(sample.values())
    axes = [0] if name == "ViT" else [0, 1]
    options = {
        "opset_version": 17,
        "dynamic_axes": {key: {axis: f"{key}{axis}" for axis in axes} for key in sample},
    }
    if dynamo:
        shapes = torch.export.ShapesCollection()
        for x in arguments:
            shapes[x] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": shapes.dynamic_shapes(module, arguments), "verbose": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, arguments, path, input_names=list(sample), dynamo=dynamo, **options
        )


@pytest.mark.targets("cpu", "emulated", "gpu")
@pytest.mark.slow("emulated")
@pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "dynamo"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_attention_is_fused_and_right(engine, name, dynamo):
    path = engine.folder / "model.onnx"
    export(name, path, dynamo=dynamo)
    all_inputs = [list(inputs_for(name, *size).values()) for size in [(3, 10), (1, 140)]]
    # The file is the authority: for a row with no visible key, an export can differ from PyTorch.
    proto = onnx.load(path)
    engine.check(path, [(x, onnxruntime_outputs(proto, x)) for x in all_inputs], atol=1e-4)

    flags = ["--inputs", path.parent / "test_data_set_0", "--fp16"]
    engine("verify", path, *flags)
    report = json.loads(engine("perf", path, *flags, "--json", "-d", "-n", 1).stdout)
    assert report["unfused"] == []
    assert sum("attention" in step["name"] for step in report["steps"]) == ARCHITECTURES[name][1]
