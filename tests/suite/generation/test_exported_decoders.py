"""Decoders as Optimum exports them generate what transformers does."""

import json
import sys

import numpy as np
import pytest
from harness import ROOT, execute, generate_with, read_tensors, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.targets("cpu", "gpu")]


def export(name, *sound):
    """Exports take long, and are kept."""
    folder = ROOT / "build/exports" / name
    if not (folder / "done").exists():
        generate_with("optimum", "make_decoders.py", folder, name, *sound)
        (folder / "done").touch()
    return folder, np.load(folder / "expected.npz")


def seeded_request(name):
    """The words for `generate`, and what transformers answers."""
    folder, expected = export(name)
    words = [word for prompt in expected["prompts"] for word in ("--tokens", prompt)]
    if name == "whisper":
        words += ["--input", f"input_features={folder}/features.npy"]
    return [folder, *words, "--stop-tokens", ""], expected


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "phi3", "gpt2", "whisper"])
def test_each_step_of_a_seeded_model(engine, name):
    words, expected = seeded_request(name)
    printed = engine("generate", *words, "--json", "--outputs", engine.folder).stdout
    assert json.loads(printed)["endings"] == ["capacity"] * 2
    steps = len(expected["logits"])  # Those of the longer prompt.
    assert [row[:steps] for row in json.loads(printed)["tokens"]] == expected["tokens"].tolist()
    logits = read_tensors(engine.folder, "output")[0][:steps]
    for got, want in zip(logits, expected["logits"], strict=True):
        assert relative_error(got, want) < 1e-4


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "phi3", "gpt2", "whisper"])
def test_each_step_in_float16(engine, name):
    """A row is compared for as long as rounding has not changed its tokens."""
    words, expected = seeded_request(name)
    engine("generate", *words, "--fp16", "--outputs", engine.folder)
    logits, compared = read_tensors(engine.folder, "output")[0], 0
    for row in range(2):
        for got, want in zip(logits[:, row], expected["logits"][:, row], strict=False):
            assert relative_error(got, want) < 0.02
            compared += 1
            if got.argmax() != want.argmax():
                break
    assert compared > 10


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"]
)
def test_the_greedy_tokens_of_a_published_model(engine, name):
    folder, expected = export(name)
    words = [word for prompt in expected["prompts"] for word in ("--prompt", prompt)]
    printed = execute(
        sys.executable,
        "-m",
        "graphkiln",
        "generate",
        engine.flag,
        folder,
        *words,
        "-n",
        64,
        "--stop-tokens",
        "",
        "--json",
    )
    assert json.loads(printed)["tokens"] == expected["tokens"].tolist()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ["--chat", "-n", 64]),
        ("google/flan-t5-small", ["--set", "num_beams=4", "-n", 64]),
        ("facebook/bart-large-cnn", []),
    ],
)
def test_the_folders_own_settings(engine, name, flags):
    folder, expected = export(name)
    command = [sys.executable, "-m", "graphkiln", "generate", engine.flag, folder, "--json"]
    printed = execute(*command, "--prompt", expected["request"].item(), *flags)
    assert json.loads(printed)["tokens"] == [expected["answer"].tolist()]


def test_the_completion_example(target):
    from tokenizers import Tokenizer

    folder, expected = export("distilbert/distilgpt2")
    prompt, tokens = expected["prompts"][1], expected["tokens"][1].tolist()
    text = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens)
    printed = execute(
        sys.executable, ROOT / "examples/complete.py", folder, prompt, "--temperature", 0
    )
    assert printed == f"{prompt}{text}\n"


def test_whisper_transcribes_over_a_minute(engine, tmp_path):
    sound = tmp_path / "speech.wav"
    things = ["weather", "garden", "music", "river", "window", "morning", "station", "letter"]
    speech = " ".join(
        f"The {thing} is very {word} today, and we will talk about it tomorrow."
        for thing in things
        for word in ("nice", "strange")
    )
    execute("espeak-ng", "-s", 140, "-w", sound, speech)
    folder, expected = export("openai/whisper-tiny", sound)
    want = json.loads(expected["segments"].item())
    assert want[-1]["end"] > 60
    words = ["generate", folder, "--input", f"input_features={folder}/features.npy", "--json"]
    (got,) = json.loads(engine(*words).stdout)["segments"]
    assert [x["tokens"] for x in got] == [x["tokens"] for x in want]
    for key in ("start", "end"):
        np.testing.assert_allclose([x[key] for x in got], [x[key] for x in want], atol=1e-6)
    lines = execute(sys.executable, ROOT / "examples/transcribe.py", folder, sound).splitlines()
    assert "".join(line.partition("]")[2] for line in lines).strip() == expected["text"][0].strip()
