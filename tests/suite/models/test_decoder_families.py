"""Small seeded decoders of recent families give transformers' logits, as GenAI and Optimum export
them: when they are run a token at a time with their own states carried along, and in generation."""

import json
import sys

import numpy as np
import onnx
import pytest
from harness import CASES, ROOT, execute, generate_with, relative_error
from test_generate import generate

pytestmark = [pytest.mark.slow, pytest.mark.targets("cpu", "gpu")]

COMMON = ["qwen3", "gemma2", "gemma3", "phi3-longrope", "gpt-oss"]
HEAD_SIZE, WINDOW = 32, 8


def exported(exporter, family):
    """Exports take long, and are kept."""
    root = ROOT / "build/exports" / exporter
    if not (root / family / "done").exists():
        if exporter == "optimum":
            generate_with("optimum", "make_families.py", root, exporter, family)
        else:
            pytest.importorskip("onnxruntime_genai")
            execute(sys.executable, CASES / "generators/make_families.py", root, exporter, family)
        (root / family / "done").touch()
    return root / family, np.load(root / family / "expected.npz")


def empty_states(path):
    """Zeros, by the inputs' names. A windowed cache has its whole capacity from the start."""
    sizes = {"batch_size": 1, "kv_cache_dim": HEAD_SIZE, "past_sliding_length": WINDOW}
    return {
        info.name: np.zeros(
            [d.dim_value or sizes.get(d.dim_param, 0) for d in info.type.tensor_type.shape.dim],
            onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type),
        )
        for info in onnx.load(path, load_external_data=False).graph.input
        if info.name.startswith("past")
    }


def logits_of(program, states, pieces):
    positions = next((x.shape for x in program.inputs if x.name == "position_ids"), None)
    logits, total = [], 0
    for piece in pieces:
        total += len(piece)
        inputs = states | {
            "input_ids": piece[None],
            "attention_mask": np.ones((1, total), np.int64),
        }
        if positions:
            streams = (3, 1, 1) if len(positions) == 3 else (1, 1)
            inputs["position_ids"] = np.tile(np.arange(total - len(piece), total), streams)
        outputs = program.run(inputs)
        logits.append(outputs["logits"][0])
        states = {name: outputs["present." + name.split(".", 1)[1]] for name in states}
    return np.concatenate(logits)


def check_logits(got, want, tolerance):
    # A near tie between two experts may go either way in fewer bits, which moves that one token.
    errors = sorted(map(relative_error, got, want))
    assert errors[-1 if tolerance <= 1e-3 else len(errors) * 3 // 4] < tolerance


def check_generation(engine, folder, expected, tolerance, count=None):
    """In one batch, from transformers' prompt and from two longer starts of its text."""
    prompt, tokens = (
        x.tolist()
        for x in (expected["tokens"][: expected["prompt"]], expected["generated"][:count])
    )
    starts, flags = (0, 3, 9), ["--stop-tokens", "", "--disable-pass", "quantise_inputs"]
    if tolerance > 1e-3:
        # In 16 bits a near tie may go the other way, so biases keep the text to transformers'.
        biases = [[prompt[1:] + tokens[: step + 1], 1000] for step in range(len(tokens))]
        flags += ["--set", f"sequence_bias={json.dumps(biases)}"]
    length = len(prompt) + len(tokens)
    prompts = [prompt + tokens[:start] for start in starts]
    report = generate(engine, folder, prompts, "--capacity", length - 1, *flags)
    assert "a token at a time" not in report["messages"]
    assert report["tokens"] == [tokens[start:] for start in starts]
    for row, start in enumerate(starts):
        check_logits(report["logits"][:, row], expected["steps"][start : len(tokens)], tolerance)


def check_steps(target, path, expected, tolerance):
    import graphkiln

    # GenAI's int4 files for the CPU allow activations in 8 bits, whose noise would hide a fault.
    program = graphkiln.compile(path, target=target, disable_passes=["quantise_inputs"])
    tokens, prompt = expected["tokens"], expected["prompt"]
    assert len(set(tokens[prompt:])) > 4
    got = logits_of(program, empty_states(path), np.split(tokens, range(prompt, len(tokens))))
    check_logits(got, expected["logits"], tolerance)
    return program


def tolerance_for(family, export):
    if export.endswith("cuda"):
        return 0.01
    # GenAI rounds the scale of Gemma's embeddings to two decimals.
    return 1e-3 if family.startswith("gemma") else 1e-4


GENAI = [
    (family, export)
    for family in [*COMMON, "qwen3.5", "qwen3.5-moe", "lfm2"]
    for export in ["fp32-cpu", "int4-cpu", "fp16-cuda", "int4-cuda"]
]
OPTIMUM = [*COMMON, "qwen3-moe"]


@pytest.mark.parametrize(("family", "export"), GENAI)
def test_genai(target, family, export):
    folder, expected = exported("genai", family)
    path, tolerance = folder / f"genai-{export}/model.onnx", tolerance_for(family, export)
    program = check_steps(target, path, expected, tolerance)
    if export == "fp32-cpu":
        longer = logits_of(program, empty_states(path), [np.tile(expected["tokens"], 2)])
        assert relative_error(longer, expected["longer"]) < tolerance


@pytest.mark.parametrize(("family", "export"), GENAI)
def test_genais_folder_generates(engine, family, export):
    folder, expected = exported("genai", family)
    check_generation(engine, folder / f"genai-{export}", expected, tolerance_for(family, export))


@pytest.mark.parametrize("family", OPTIMUM)
def test_optimum(target, family):
    folder, expected = exported("optimum", family)
    check_steps(target, folder / "optimum/model.onnx", expected, 1e-4)


@pytest.mark.parametrize("family", [*OPTIMUM, "bloom", "mpt"])
def test_optimums_folder_generates(engine, family):
    folder, expected = exported("optimum", family)
    # The export has only longrope's short factors, which serve for as long as `tokens` is.
    count = len(expected["tokens"]) - expected["prompt"] if family == "phi3-longrope" else None
    check_generation(engine, folder / "optimum", expected, 1e-4, count)
