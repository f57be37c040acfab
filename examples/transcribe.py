"""Transcribes a WAV file of 16-bit samples and any length with Whisper, with the times.

optimum-cli export onnx --model openai/whisper-tiny whisper-tiny
python transcribe.py whisper-tiny speech.wav
"""

import argparse
import itertools
import wave

import graphkiln
import numpy as np
from numpy.typing import NDArray
from transformers import WhisperFeatureExtractor


def read_sound(path: str, rate: int) -> NDArray[np.float64]:
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path}: its samples must have 16 bits")
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        samples = frames.reshape(-1, file.getnchannels()).mean(1) / 32768
        times = np.arange(0, len(samples), file.getframerate() / rate)
    return np.asarray(np.interp(times, np.arange(len(samples)), samples))


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribes speech.")
    parser.add_argument("folder", help="an exported Whisper")
    parser.add_argument("sound", help="a WAV file")
    options = parser.parse_args()

    extractor = WhisperFeatureExtractor.from_pretrained(options.folder)
    sound = read_sound(options.sound, extractor.sampling_rate)
    # A short recording is padded with silence, and a long one is left whole.
    features = extractor(
        sound,
        sampling_rate=extractor.sampling_rate,
        truncation=False,
        padding="longest" if len(sound) > extractor.n_samples else "max_length",
        return_tensors="np",
    )
    tokens = graphkiln.generate(
        options.folder, inputs={"input_features": features.input_features}, return_timestamps=True
    )
    for times, segment in itertools.groupby(tokens, lambda token: token.segment):
        if times:
            text = "".join(token.text or "" for token in segment)
            print(f"[{times[0]:7.2f} {times[1]:7.2f}]{text}", flush=True)


if __name__ == "__main__":
    main()
