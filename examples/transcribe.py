"""Transcribes a WAV file of 16-bit samples with Whisper, half a minute at a time.

optimum-cli export onnx --model openai/whisper-tiny whisper-tiny
python transcribe.py whisper-tiny speech.wav
"""

import argparse
import wave

import graphkiln
import numpy as np
from numpy.typing import NDArray
from transformers import WhisperFeatureExtractor

RATE = 16000


def read_sound(path: str) -> NDArray[np.float64]:
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path}: its samples must have 16 bits")
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        samples = frames.reshape(-1, file.getnchannels()).mean(1) / 32768
        times = np.arange(0, len(samples), file.getframerate() / RATE)
    return np.asarray(np.interp(times, np.arange(len(samples)), samples))


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribes speech.")
    parser.add_argument("folder", help="an exported Whisper")
    parser.add_argument("sound", help="a WAV file")
    options = parser.parse_args()

    sound, spectrum_of = read_sound(options.sound), WhisperFeatureExtractor()
    whisper = graphkiln.Generator(options.folder)
    for start in range(0, len(sound), 30 * RATE):
        features = spectrum_of(
            sound[start : start + 30 * RATE], sampling_rate=RATE, return_tensors="np"
        )
        for token in graphkiln.generate(
            whisper, inputs={"input_features": features.input_features}
        ):
            print(token.text, end="", flush=True)
    print()


if __name__ == "__main__":
    main()
