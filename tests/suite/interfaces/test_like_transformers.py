"""Seeded settings give the tokens that transformers generates from the same folder.

On both sides the logits are a row of one table, by the last token, so only the settings are tested.
"""

import json

import decoders
import graphkiln
import numpy as np
import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.targets("cpu", "gpu"),
    pytest.mark.filterwarnings("ignore:Unfeasible length"),
]
VOCABULARY = 12
SIZES = {
    "vocab_size": VOCABULARY,
    "d_model": 4,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 1,
    "decoder_attention_heads": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 3,
}


def peer_of(encoder, table):
    torch, tr = pytest.importorskip("torch"), pytest.importorskip("transformers")
    if encoder == "sound":
        config = tr.WhisperConfig(**SIZES, num_mel_bins=2, max_source_positions=2)
        peer = tr.WhisperForConditionalGeneration(config)
    else:
        kind = tr.BartForConditionalGeneration if encoder else tr.BartForCausalLM
        peer = kind(tr.BartConfig(**SIZES))

    def look_up(_module, _arguments, keywords, output):
        output.logits = torch.tensor(table)[keywords[f"{'decoder_' if encoder else ''}input_ids"]]

    peer.register_forward_hook(look_up, with_kwargs=True)
    return peer.eval()


def draw_settings(random, encoder):
    def tokens(most):
        return random.integers(1, VOCABULARY, random.integers(1, most + 1)).tolist()

    options = {
        "repetition_penalty": random.choice([0.7, 1.3, 4.0]),
        "no_repeat_ngram_size": int(random.integers(1, 4)),
        "min_length": int(random.integers(12)),
        "min_new_tokens": int(random.integers(8)),
        "max_new_tokens": int(random.integers(1, 12)),
        "bad_words_ids": [tokens(3) for _ in range(9)] + [[1, 1]],
        "sequence_bias": [[[*tokens(2)[1:], token], random.normal()] for token in range(1, 9)],
        "forced_bos_token_id": tokens(1)[0],
        "forced_eos_token_id": tokens(2),
        "suppress_tokens": tokens(2),
        "begin_suppress_tokens": tokens(4),
        "num_beams": int(random.integers(2, 5)),
    }
    beams = {
        "length_penalty": random.choice([-1.0, 0.0, 1.0, 2.0]),
        "early_stopping": [False, True, "never"][random.integers(3)],
    }
    # A forced token must not be suppressed too.
    forced = [options["forced_bos_token_id"], *options["forced_eos_token_id"]]
    options["suppress_tokens"] = [x for x in options["suppress_tokens"] if x not in forced] or [0]
    always = {"eos_token_id": [2, *tokens(1)], "max_length": 14, "decoder_start_token_id": 3}
    if encoder == "sound":
        options["language"] = random.choice(["French", "en", "<|de|>"])
        options["task"] = random.choice(["translate", "transcribe"])
        options["forced_decoder_ids"] = [[1, random.choice([None, 5])], [2, 8]]
        always |= {
            "eos_token_id": 2,
            "lang_to_id": {"<|en|>": 4, "<|fr|>": 5, "<|de|>": 6},
            "task_to_id": {"transcribe": 7, "translate": 8},
            "no_timestamps_token_id": 11,
        }
    else:
        options["encoder_no_repeat_ngram_size"] = int(random.integers(1, 4))
    chosen = {key: value for key, value in options.items() if random.random() < 0.35}
    return always | chosen | (beams if "num_beams" in chosen else {})


@pytest.mark.parametrize("encoder", [None, "text", "sound"])
def test_seeded_settings(tmp_path, target, encoder):
    torch, tr = pytest.importorskip("torch"), pytest.importorskip("transformers")
    random = np.random.default_rng(0)
    table = np.float32(random.normal(size=(VOCABULARY, VOCABULARY)))
    peer, folder = peer_of(encoder, table), decoders.write_chain(tmp_path, table, encoder)
    for _ in range(60):
        settings = draw_settings(random, encoder)
        (folder / "generation_config.json").write_text(json.dumps(settings))
        peer.generation_config = tr.GenerationConfig.from_pretrained(folder)
        generator = graphkiln.Generator(folder, target=target)
        if encoder == "sound":
            features = torch.zeros(1, 2, 4)
            got = list(graphkiln.generate(generator, inputs={"input_features": features}))
            # It leaves out the tokens that it starts with, and the stop token.
            want = peer.generate(features)[0].tolist()
            assert [x.id for x in got if x.ending != "stop"] == want, settings
            continue
        prompts = [random.integers(VOCABULARY, size=size).tolist() for size in (1, 6, 3)]
        got = list(graphkiln.generate(generator, prompts))
        for row, prompt in enumerate(prompts):
            ids = torch.tensor([prompt])
            whole = peer.generate(ids, attention_mask=torch.ones_like(ids))[0].tolist()
            want = whole[1 if encoder else len(prompt) :]
            assert [x.id for x in got if x.row == row] == want, (settings, prompt)
