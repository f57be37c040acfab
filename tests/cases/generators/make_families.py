"""Exports small seeded decoders of recent families, and records what transformers makes of them.

usage: make_families.py FOLDER EXPORTER FAMILY...

EXPORTER is "genai" or "optimum". FOLDER/FAMILY gets a folder for each export, and expected.npz,
with the tokens of a greedy text and the logits after each. The weights of all matmuls lie on a
grid that 4 bits hold exactly, so the same logits serve for the quantised exports.
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as tr
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

PROMPT, LENGTH, WINDOW, BLOCK = 12, 28, 8, 32
SMALL = {
    "vocab_size": 160,  # GenAI takes any layer of this width for the head.
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 64,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
LONGROPE = {
    "original_max_position_embeddings": LENGTH,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": np.linspace(1, 2, 16).tolist(),
        "long_factor": np.linspace(2, 9, 16).tolist(),
    },
}
ALIBI = {"vocab_size": 160, "num_hidden_layers": 2, "tie_word_embeddings": False}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
FAMILIES = {
    "qwen3": lambda: tr.Qwen3ForCausalLM(tr.Qwen3Config(**SMALL)),
    "qwen3-moe": lambda: tr.Qwen3MoeForCausalLM(
        tr.Qwen3MoeConfig(**SMALL, **EXPERTS, norm_topk_prob=True)
    ),
    "qwen3.5": lambda: tr.Qwen3_5ForConditionalGeneration(
        tr.Qwen3_5Config(text_config=SMALL | LINEAR, vision_config=VISION)
    ),
    "qwen3.5-moe": lambda: tr.Qwen3_5MoeForConditionalGeneration(
        tr.Qwen3_5MoeConfig(
            text_config=SMALL | LINEAR | EXPERTS | {"shared_expert_intermediate_size": 64},
            vision_config=VISION,
        )
    ),
    "gemma2": lambda: tr.Gemma2ForCausalLM(
        tr.Gemma2Config(**SMALL, **SLIDING, query_pre_attn_scalar=32)
    ),
    "gemma3": lambda: tr.Gemma3ForCausalLM(
        tr.Gemma3TextConfig(**SMALL, **SLIDING, query_pre_attn_scalar=32)
    ),
    "phi3-longrope": lambda: tr.Phi3ForCausalLM(tr.Phi3Config(**SMALL, **LONGROPE)),
    "lfm2": lambda: tr.Lfm2ForCausalLM(
        tr.Lfm2Config(
            **SMALL, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False
        )
    ),
    # These two take no position_ids, and make ALiBi's biases of the mask.
    "bloom": lambda: tr.BloomForCausalLM(tr.BloomConfig(**ALIBI, hidden_size=128, n_head=4)),
    "mpt": lambda: tr.MptForCausalLM(tr.MptConfig(**ALIBI, d_model=128, n_heads=4, max_seq_len=64)),
    "gpt-oss": lambda: tr.GptOssForCausalLM(
        tr.GptOssConfig(**SMALL, **SLIDING, num_local_experts=6, num_experts_per_tok=2)
    ),
}
GENAI_EXPORTS = [("fp32", "cpu"), ("int4", "cpu"), ("fp16", "cuda"), ("int4", "cuda")]


def on_the_grid(weights):
    """Multiples of 1/32 that both int4 and MXFP4 hold. A ±8 in each block fixes its scale."""
    steps = (weights * 32).round().clamp(-4, 4)
    rows, columns = torch.arange(weights.shape[-2]), torch.arange(weights.shape[-1])
    is_largest = (rows[:, None] - columns) % BLOCK == torch.randint(BLOCK, ())
    return torch.where(is_largest, 8 * weights.sign(), steps) / 32


def seeded(family):
    torch.manual_seed(0)
    model = FAMILIES[family]().eval()
    model.set_attn_implementation("eager")
    for weights in model.parameters():
        if weights.ndim == 1:
            weights += 0.1 * torch.randn_like(weights)
        elif weights.shape[-1] >= BLOCK:
            weights.copy_(on_the_grid(0.08 * torch.randn_like(weights)))
    # Otherwise attention's mean drowns each token, and the greedy text repeats itself.
    model.get_input_embeddings().weight *= 8
    return model


def record(model, folder):
    """`longer` is for the text twice over, which is past longrope's switch of tables.

    `generated` follows the prompt, and goes past that switch too. `steps` has its tokens' logits.
    """

    def logits_of(text):
        return model(torch.tensor([text]), use_cache=False).logits[0]

    text, steps = list(range(5, 5 + PROMPT)), []
    while len(text) < LENGTH + WINDOW:
        steps.append(logits_of(text)[-1])
        text.append(int(steps[-1].argmax()))
    np.savez(
        folder / "expected.npz",
        prompt=PROMPT,
        tokens=text[:LENGTH],
        logits=logits_of(text[:LENGTH]),
        longer=logits_of(text[:LENGTH] * 2),
        generated=text[PROMPT:],
        steps=torch.stack(steps),
    )


def add_mxfp4_experts(path):
    """GenAI quantises gpt-oss from the blocks that its published checkpoints have."""
    tensors = load_file(path)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        steps = (tensors[name] * 32).mT.unflatten(-1, (-1, BLOCK))
        codes = (steps.abs().clamp(max=6) + 8 * (steps < 0)).to(torch.uint8)
        tensors[f"{name}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()
        tensors[f"{name}_scales"] = torch.full(steps.shape[:-1], 127 - 4, dtype=torch.uint8)
    save_file(tensors, path, {"format": "pt"})


def flatten_rope(config):
    """GenAI reads Gemma 3's settings where transformers 4 kept them."""
    config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
    config.rope_parameters = config.rope_parameters["full_attention"]


def export_with_genai(model, folder):
    import onnxruntime_genai

    sys.path.insert(0, str(Path(onnxruntime_genai.__file__).parent / "models"))
    import builder

    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        add_mxfp4_experts(f"{source}/model.safetensors")
        words = Tokenizer(models.WordLevel({str(k): k for k in range(SMALL["vocab_size"])}, "0"))
        tr.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2"
        ).save_pretrained(source)
        for precision, provider in GENAI_EXPORTS:
            output = str(folder / f"genai-{precision}-{provider}")
            where = (None, source, output, precision, provider, f"{source}/cache")
            options = builder.parse_extra_options(*where, ["hf_token=false"])
            if model.config.model_type == "gemma3_text":
                flatten_rope(options["hf_details"]["hf_config"])
            builder.create_model(*where, **options)


def export_with_optimum(model, folder):
    # Optimum imports diffusers if it can, whose newest release needs a newer hub than Optimum's.
    sys.modules["diffusers"] = None
    from optimum.exporters.onnx import onnx_export_from_model

    task = "text-generation-with-past"
    onnx_export_from_model(model, folder / "optimum", task=task, do_validation=False)


def main(root, exporter, *families):
    for family in families:
        folder = root / family
        folder.mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            model = seeded(family)
            record(model, folder)
        {"genai": export_with_genai, "optimum": export_with_optimum}[exporter](model, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
