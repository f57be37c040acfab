"""Generation follows the settings in a model's folder, and the caller's over those."""

import json
import subprocess

import decoders
import numpy as np
import pytest
from test_generate import tokens_of, words_for

# After each token the likeliest is the next one, then the one after that, and so on round.
COUNTING = [np.roll(np.arange(8, 0, -1), token + 1) for token in range(8)]
WHISPER = {
    "decoder_start_token_id": 0,
    "lang_to_id": {"<|en|>": 5, "<|de|>": 3},
    "task_to_id": {"transcribe": 1, "translate": 6},
    "forced_decoder_ids": [[1, None], [2, 1]],
}


def folder_with(engine, encoder=None, logits=COUNTING, **files):
    folder = decoders.write_chain(engine.folder / "export", logits, encoder)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("settings", "prompts", "want"),
    [
        ({"repetition_penalty": 3.0}, [[2, 4, 0]], [[1, 3, 5, 6]]),
        ({"no_repeat_ngram_size": 1}, [[2, 4, 1], [6]], [[3, 5, 6, 7], [7, 0, 1, 2]]),
        ({"no_repeat_ngram_size": 3}, [[1, 2, 3, 0], [2, 3, 1]], [[1, 2, 4, 5], [2, 3, 4, 5]]),
        ({"eos_token_id": 2, "min_length": 3}, [[0], [5, 0]], [[1, 3, 4, 5], [1, 2]]),
        ({"eos_token_id": [2, 4], "min_new_tokens": 2, "min_length": 9}, [[0, 0]], [[1, 3, 4]]),
        ({"bad_words_ids": [[2], [1, 3, 4]]}, [[0], [7, 7, 3]], [[1, 3, 5, 6], [4, 5, 6, 7]]),
        ({"bad_words_ids": [[2], [1]], "eos_token_id": 2}, [[0]], [[2]]),
        ({"sequence_bias": [[[1, 5], 3.5], [[6], -1.5]]}, [[0]], [[1, 5, 7, 0]]),
        ({"forced_eos_token_id": 0, "bad_words_ids": [[3, 0]]}, [[0]], [[1, 2, 3, 0]]),
        (
            {"forced_bos_token_id": 5, "begin_suppress_tokens": [6]},
            [[0], [0, 5]],
            [[5, 7, 0, 1], [7, 0, 1, 2]],
        ),
    ],
)
def test_what_changes_the_likeliest_token(engine, settings, prompts, want):
    folder = folder_with(engine, generation_config=settings)
    assert tokens_of(engine, folder, prompts, "-n", 4) == want


def test_a_summariser(engine):
    settings = {
        "decoder_start_token_id": 2,
        "eos_token_id": 2,
        "forced_bos_token_id": 0,
        "forced_eos_token_id": 2,
        "min_length": 4,
        "max_length": 7,
        "encoder_no_repeat_ngram_size": 2,
    }
    folder = folder_with(engine, "text", config=settings)
    assert tokens_of(engine, folder, [[7, 3, 4], [6]]) == [[0, 1, 3, 5, 6, 2], [0, 1, 3, 4, 5, 2]]
    assert tokens_of(engine, folder, [[6]], "-n", 3, "--set", "forced_bos_token_id=4") == [
        [4, 5, 2]
    ]


def test_a_forced_token_wins_whatever_its_logit(engine):
    logits = [[1, 2, -np.inf, 3]] * 4
    folder = folder_with(engine, logits=logits, config={"forced_eos_token_id": 2, "max_length": 4})
    assert tokens_of(engine, folder, [[0], [1, 1]]) == [[3, 3, 2], [3, 2]]
    assert tokens_of(engine, folder, [[0]], "--temperature", 2)[0][2:] == [2]


def test_the_caller_overrides_the_folder(ref):
    settings = {"repetition_penalty": 3, "max_new_tokens": 2, "min_new_tokens": 5}
    folder = folder_with(ref, generation_config=settings, config={"no_repeat_ngram_size": 1})
    assert tokens_of(ref, folder, [[2, 0]]) == [[1, 3]]
    plain = ["--repetition-penalty", 1]
    assert tokens_of(ref, folder, [[2, 0]], *plain, "--set", "max_length=5") == [[1, 2, 3]]
    assert tokens_of(ref, folder, [[2, 0]], *plain, "--capacity", 4) == [[1, 2, 3]]
    stops = ["-n", 3, "--stop-tokens", 2]
    assert tokens_of(ref, folder, [[0]], *stops) == [[1, 3, 4]]
    assert tokens_of(ref, folder, [[0]], *stops, "--set", "min_length=0") == [[1, 2]]


@pytest.mark.parametrize(
    "settings", [{"max_length": 20}, {"max_length": 4096, "max_position_embeddings": 4096}]
)
def test_a_max_length_that_nobody_chose(ref, settings):
    assert len(tokens_of(ref, folder_with(ref, config=settings), [[0]])[0]) == 256


@pytest.mark.parametrize(
    ("settings", "flags", "start"),
    [
        ({}, [], [0, 3, 1]),
        ({"language": "English"}, [], [0, 5, 1]),
        ({"task": "translate"}, [], [0, 3, 6]),
        ({"forced_decoder_ids": [[1, 5], [2, 6]]}, [], [0, 5, 6]),
        ({"language": "<|de|>", "no_timestamps_token_id": 4}, [], [0, 3, 1, 4]),
        ({"language": "german"}, ["--set", "language=en", "--set", "task=translate"], [0, 5, 6]),
    ],
)
def test_whispers_first_tokens(engine, settings, flags, start):
    """No token may come twice, so the new ones are those that the start leaves over."""
    folder = folder_with(
        engine, "sound", generation_config=WHISPER | settings | {"no_repeat_ngram_size": 1}
    )
    np.save(folder / "sound.npy", np.zeros((2, 3, 4), np.float32))
    words = ["--input", f"input_features={folder}/sound.npy", "-n", 8 - len(start), *flags]
    rest = [token for token in np.roll(range(8), -start[-1]) if token not in start]
    assert tokens_of(engine, folder, [], *words) == [rest] * 2


@pytest.mark.parametrize("section", ["text_config", "decoder"])
def test_the_settings_of_a_model_of_several_parts(ref, section):
    config = {"eos_token_id": None, section: {"eos_token_id": [7, 3], "bad_words_ids": [[2]]}}
    assert tokens_of(ref, folder_with(ref, config=config), [[0]]) == [[1, 3]]


def test_a_folder_from_onnx_runtime_genai(ref):
    config = {
        "model": {"eos_token_id": [5], "context_length": 6, "decoder": {"filename": "int4.onnx"}},
        "search": {"no_repeat_ngram_size": 1, "num_beams": None, "top_k": 50},
    }
    folder = folder_with(ref, genai_config=config, config={"eos_token_id": 4})
    (folder / "model.onnx").rename(folder / "int4.onnx")
    assert tokens_of(ref, folder, [[3, 1]]) == [[2, 4, 5]]
    assert "the capacity is 6" in ref("generate", folder, *words_for([[0] * 7]), status=2).stderr


@pytest.mark.parametrize("name", ["model.onnx", "./model.onnx", ".", "../onnx/"])
def test_a_model_that_is_named_from_within_its_folder(ref, name):
    folder = decoders.write_chain(ref.folder / "onnx", COUNTING)
    (ref.folder / "config.json").write_text('{"eos_token_id": 2}')
    words = [ref.binary, "generate", "--ref", name, "--tokens", "0"]
    assert subprocess.check_output(words, cwd=folder, text=True) == "1 2\n"


def test_json_as_python_writes_it(ref):
    config = {
        "time_step_limit": [-np.inf, np.inf],
        'a "NaN" \\': np.nan,
        "sequence_bias": [[[1], -np.inf]],
        "eos_token_id": 3.0,
    }
    assert tokens_of(ref, folder_with(ref, config=config), [[0]]) == [[2, 3]]


def test_what_is_not_supported_is_refused_by_name(ref):
    settings = {"penalty_alpha": 0.6, "do_sample": True, "typical_p": 0.5, "eta_cutoff": 0.0}
    words = ["generate", folder_with(ref, generation_config=settings), "--tokens", 0]
    assert "supported: penalty_alpha=0.6; set" in ref(*words, status=2).stderr
    words += ["--set", "penalty_alpha=null"]
    assert "supported: typical_p=0.5; set" in ref(*words, "--top-p", 0.5, status=2).stderr
    assert "no token stops the text" in ref(*words).stderr


def test_the_folder_supplies_the_sampling_that_the_caller_leaves_out(ref):
    settings = {"do_sample": True, "temperature": 50.0, "top_k": 2}
    folder = folder_with(ref, logits=[[9, 8, 7, 6]] * 4, generation_config=settings)

    def drawn(*flags):
        return set(tokens_of(ref, folder, [[0]], "-n", 80, "--seed", 1, *flags)[0])

    assert drawn() == drawn("--temperature", 0) == {0}
    assert drawn("--set", "do_sample=true") == drawn("--top-p", 1) == {0, 1}
    assert drawn("--top-k", 3) == {0, 1, 2}


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({}, [1, 0, 1, 0]),
        ({"num_beams": 2}, [2, 3]),
        ({"num_beams": 2, "length_penalty": 4.0, "early_stopping": "never"}, [1, 0, 2, 3]),
    ],
)
def test_the_folders_beams(engine, settings, want):
    shares = [[0, 0.5, 0.45, 0.05], [0.6, 0.2, 0.1, 0.1], [0, 0, 0.01, 0.99], [0.25] * 4]
    folder = folder_with(
        engine,
        logits=np.log(np.maximum(shares, 1e-9)),
        generation_config=settings | {"eos_token_id": 3},
    )
    assert tokens_of(engine, folder, [[0]], "-n", 4) == [want]


def test_whisper_starts_each_window_where_speech_was_cut_off(engine):
    """Tokens 5 to 9 are timestamps. Each window says <0> word <2><2> word, and is then cut off."""
    logits = np.full((10, 10), -20.0)
    for token, following in [(0, 5), (5, 1), (1, 7), (7, 2), (2, 2)]:
        logits[token, following] = 0
    logits[7, 7] = -5
    settings = {"decoder_start_token_id": 0, "no_timestamps_token_id": 4, "eos_token_id": 3}
    folder = folder_with(
        engine, "sound", logits, generation_config=settings, config={"max_source_positions": 4}
    )
    np.save(folder / "sound.npy", np.zeros((1, 3, 10), np.float32))
    words = ["generate", folder, "--input", f"input_features={folder}/sound.npy", "-n", 6, "--json"]
    assert json.loads(engine(*words).stdout)["segments"] == [
        [{"start": x / 100, "end": (x + 4) / 100, "tokens": [5, 1, 7, 7]} for x in (0, 4, 8)]
    ]


def test_long_rope_ends_where_its_factors_change(ref):
    config = {
        "max_position_embeddings": 64,
        "original_max_position_embeddings": 4,
        "rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [2]},
    }
    folder = folder_with(ref, config=config)
    assert tokens_of(ref, folder, [[0]]) == [[1, 2, 3, 4]]
    assert "beyond 4 tokens" in ref("generate", folder, "--tokens", 0, "--capacity", 5).stderr


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("min_length", "--set takes NAME=VALUE"),
        ("min_lenght=3", "there is no setting 'min_lenght'"),
        ("min_length=few", "'min_length' must hold whole numbers, found \"few\""),
        ("guidance_scale=2", "'guidance_scale' is not supported with the value 2"),
        ("num_beams=0", "'num_beams' must be at least 1"),
        ("early_stopping=soon", "must be true, false or"),
        ("min_p=2", "'min_p' must be from 0 to 1"),
        ("return_timestamps=true", "needs Whisper's generation_config.json"),
        ("forced_eos_token_id=8", "the forced token 8 is outside the vocabulary"),
        ("repetition_penalty=NaN", "must be positive"),
        ("max_length=2", "the prompt has 3 tokens, and max_length is 2"),
        ("language=klingon", "lang_to_id, such as 'de' or 'german', found 'klingon'"),
        ("task=sing", "[transcribe, translate], found 'sing'"),
    ],
)
def test_a_bad_setting(ref, setting, cause):
    is_whisper = setting.startswith(("language", "task"))
    settings = WHISPER if is_whisper else {}
    folder = folder_with(ref, "text" if is_whisper else None, generation_config=settings)
    assert cause in ref("generate", folder, "--tokens", "1,2,3", "--set", setting, status=2).stderr
