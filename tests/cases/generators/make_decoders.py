"""Exports a decoder with Optimum, and records what transformers generates with it.

usage: make_decoders.py FOLDER NAME [WAV]

NAME is a published model, or one of SEEDED. The folder gets the export and expected.npz, with the
prompts, the greedy tokens and the logits of each step. Whisper's input goes to features.npy.
A published model also answers a request with the settings of its own folder.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
import torch
import transformers as tr
from optimum.exporters.onnx import onnx_export_from_model

CAPACITY = 48
SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CAPACITY,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SEEDED = {
    "llama": lambda: tr.LlamaForCausalLM(tr.LlamaConfig(**SMALL)),
    "mistral": lambda: tr.MistralForCausalLM(tr.MistralConfig(**SMALL, sliding_window=12)),
    "qwen2": lambda: tr.Qwen2ForCausalLM(tr.Qwen2Config(**SMALL)),
    "phi3": lambda: tr.Phi3ForCausalLM(tr.Phi3Config(**SMALL)),
    "gpt2": lambda: tr.GPT2LMHeadModel(tr.GPT2Config(**SMALL)),
    "whisper": lambda: tr.WhisperForConditionalGeneration(
        tr.WhisperConfig(
            vocab_size=128,
            d_model=64,
            encoder_layers=2,
            decoder_layers=2,
            encoder_ffn_dim=96,
            decoder_ffn_dim=96,
            encoder_attention_heads=4,
            decoder_attention_heads=4,
            init_std=0.2,
            max_target_positions=CAPACITY,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
            decoder_start_token_id=3,
            begin_suppress_tokens=None,
        )
    ),
}
TEXTS = [
    "Translate to German: The kiln is hot, and the clay will be ready by tomorrow.",
    "Once upon a time",
]
ARTICLE = (
    "Summarize: The town's last pottery closed on Friday after ninety years. Its owner said that "
    "the price of gas had tripled, and that firing the old kiln cost more than the plates could "
    "fetch. Twelve people have lost their jobs. The council hopes to turn the building into a "
    "museum, and has asked the government for money. Former workers plan to open a small studio "
    "with an electric kiln next spring."
)


def features_of(name, path):
    with wave.open(path) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        times = np.arange(0, len(samples), file.getframerate() / 16000)
    sound = np.interp(times, np.arange(len(samples)), samples)
    extractor = tr.AutoFeatureExtractor.from_pretrained(name)
    options = {"truncation": False, "padding": "longest", "return_tensors": "pt"}
    return extractor(sound, sampling_rate=16000, **options).input_features


def without_cache(model, prompt, steps, features):
    """Greedy tokens and their logits, running the whole prefix again for each."""
    text, logits = list(prompt), []
    for _ in range(steps):
        ids = torch.tensor([text])
        inputs = (
            {"input_ids": ids}
            if features is None
            else {"input_features": features, "decoder_input_ids": ids}
        )
        logits.append(model(**inputs, use_cache=False).logits[0, -1])
        text.append(int(logits[-1].argmax()))
    return text[len(prompt) :], torch.stack(logits).numpy()


def record_seeded(model, folder):
    prompts, features = [list(range(5, 22)), [9, 8, 7]], [None, None]
    if model.config.is_encoder_decoder:
        prompts, features = [[3, 5], [3, 9]], torch.randn(2, 1, 80, 3000)
        np.save(folder / "features.npy", features[:, 0])
    steps = CAPACITY + 1 - len(prompts[0])
    tokens, logits = zip(
        *map(without_cache, [model] * 2, prompts, [steps] * 2, features), strict=True
    )
    prompts = [",".join(map(str, prompt)) for prompt in prompts]
    np.savez(folder / "expected.npz", prompts=prompts, tokens=tokens, logits=np.stack(logits, 1))


def answer_of(model, tokenizer):
    """The new tokens. T5's folder has no beams, so it is given some."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": ARTICLE}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        ids = tokenizer(ARTICLE, return_tensors="pt").input_ids
    options = {"t5": {"num_beams": 4, "max_new_tokens": 64}, "bart": {}}.get(
        model.config.model_type, {"max_new_tokens": 64}
    )
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    return tokens[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()


def record_published(model, name, folder, sound):
    tokenizer = tr.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)
    if sound:
        np.save(folder / "features.npy", features := features_of(name, sound))
        tr.AutoFeatureExtractor.from_pretrained(name).save_pretrained(folder)
        result = model.generate(features, return_timestamps=True, return_segments=True)
        segments = [
            {key: x[key].tolist() for key in ("start", "end", "tokens")}
            for x in result["segments"][0]
        ]
        text = tokenizer.batch_decode(result["sequences"], skip_special_tokens=True)
        return np.savez(folder / "expected.npz", text=text, segments=json.dumps(segments))
    request = {"request": ARTICLE, "answer": answer_of(model, tokenizer)}
    if model.config.model_type == "bart":
        return np.savez(folder / "expected.npz", **request)
    # Without a stop token, so that there are 64.
    config = tr.GenerationConfig(
        max_new_tokens=64,
        pad_token_id=0,
        eos_token_id=-1,
        decoder_start_token_id=model.generation_config.decoder_start_token_id,
    )
    tokens = [
        model.generate(**tokenizer(text, return_tensors="pt"), generation_config=config)[
            0, -64:
        ].tolist()
        for text in TEXTS
    ]
    return np.savez(folder / "expected.npz", prompts=TEXTS, tokens=tokens, **request)


def main(folder, name, sound=None):
    torch.manual_seed(0)
    if name in SEEDED:
        model = SEEDED[name]().eval()
    else:
        config = tr.AutoConfig.from_pretrained(name)
        kind = (
            tr.AutoModelForSpeechSeq2Seq
            if sound
            else tr.AutoModelForSeq2SeqLM
            if config.is_encoder_decoder
            else tr.AutoModelForCausalLM
        )
        model = kind.from_pretrained(name, dtype=torch.float32).eval()
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        record_seeded(model, folder) if name in SEEDED else record_published(
            model, name, folder, sound
        )
    task = "text2text-generation" if model.config.is_encoder_decoder else "text-generation"
    if model.config.model_type == "whisper":
        task = "automatic-speech-recognition"
    onnx_export_from_model(model, folder, task=f"{task}-with-past", do_validation=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
