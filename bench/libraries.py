"""Five libraries that call ONNX Runtime, each used as its own documents show.

A Worker runs this file in their environment, with or without Graphkiln in ONNX Runtime's place.
The libraries get local files, and their own downloads and telemetry are switched off.
"""

import json
import os
import subprocess
import sys
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bench.paths import ROOT

Use = Callable[[], Any]

LINES = [
    "The kiln was fired at dawn",
    "Invoice 20417 is due on March 3",
    "Please close the gate behind you",
    "Trains to the coast leave every hour",
]
# From 7 to about 70 tokens, as in a search index.
SENTENCES = [". ".join((LINES * 3)[i % 4 :][: 1 + i % 9]) for i in range(64)]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SAMPLE_RATE = 16000
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


def gather_files(name: str, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    def link(repository: str, file: str, own_name: str = "") -> None:
        (folder / (own_name or file)).symlink_to(hf_hub_download(repository, file))

    folder.mkdir()
    if name in ("sentence-transformers", "fastembed"):
        link("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "model.onnx")
        for stem in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
            link("Xenova/all-MiniLM-L6-v2", f"{stem}.json")
    elif name == "piper":
        for ending in ("", ".json"):
            link("rhasspy/piper-voices", VOICE + ending, f"voice.onnx{ending}")
    elif name == "silero-vad":
        subprocess.run(["espeak-ng", "-w", folder / "speech.wav", LINES[-1]], check=True)


def sentence_transformers(folder: Path) -> Use:
    from sentence_transformers import SentenceTransformer

    options = {"provider": "CPUExecutionProvider"}
    model = SentenceTransformer(str(folder), device="cpu", backend="onnx", model_kwargs=options)
    return lambda: model.encode(SENTENCES)


def fastembed(folder: Path) -> Use:
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, str(folder), cuda=False, specific_model_path=str(folder))
    return lambda: np.stack(list(model.embed(SENTENCES)))


def rapidocr(_folder: Path) -> Use:
    import rapidocr
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (800, 400), "white")
    ImageDraw.Draw(page).text((40, 40), "\n".join(LINES), "black", font_size=36, spacing=44)
    models = Path(rapidocr.__file__).parent / "models"
    paths = {
        f"{stage}.model_path": str(next(models.glob(f"*_{stage.lower()}_*.onnx")))
        for stage in ("Det", "Cls", "Rec")
    }
    engine = rapidocr.RapidOCR(params=paths)
    return lambda: engine(page).txts


def silero_vad(folder: Path) -> Use:
    """Gives the start and end of each of three sentences, with silence between them."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    with wave.open(str(folder / "speech.wav")) as file:
        spoken = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        times = np.arange(0, len(spoken), file.getframerate() / SAMPLE_RATE)
    speech = np.interp(times, np.arange(len(spoken)), spoken)
    audio = torch.tensor(np.tile(np.pad(speech, SAMPLE_RATE), 3), dtype=torch.float32)
    model = load_silero_vad(onnx=True)
    return lambda: [[x["start"], x["end"]] for x in get_speech_timestamps(audio, model)]


def piper(folder: Path) -> Use:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(folder / "voice.onnx", download_dir=folder)
    # Each engine would draw its own noise.
    settings = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    text = ". ".join(LINES)
    return lambda: np.concatenate([x.audio_float_array for x in voice.synthesize(text, settings)])


LIBRARIES: dict[str, Callable[[Path], Use]] = {
    "sentence-transformers": sentence_transformers,
    "fastembed": fastembed,
    "rapidocr": rapidocr,
    "silero-vad": silero_vad,
    "piper": piper,
}


def agree(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    if ours.dtype.kind != "f" or ours.shape != theirs.shape:
        return np.array_equal(ours, theirs)
    return bool(np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs))


class Worker:
    """A process in which one library has run once, on one engine."""

    def __init__(
        self, python: Path, name: str, folder: Path, on_graphkiln: bool, threads: int = 0
    ) -> None:
        runner = ["-m", "graphkiln.onnxruntime"] if on_graphkiln else []
        self._process = subprocess.Popen(
            [python, *runner, "-m", "bench.libraries", name, folder, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | OFFLINE,
        )
        first = self._ask()
        self.result = np.array(first["result"])
        self.has_loaded_onnxruntime: bool = first["has_loaded_onnxruntime"]

    def _ask(self, request: str = "") -> Any:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        print(request, end="", file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        raise RuntimeError(f"the worker has ended with status {self._process.wait()}")

    def milliseconds(self, clock: str) -> float:
        """Of one more use, by the function of `time` with this name."""
        return float(self._ask(f"{clock}\n"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def _limit_threads(count: int) -> None:
    """Piper has no setting for this, so each session is given it behind its library's back."""
    import onnxruntime

    start = onnxruntime.InferenceSession.__init__

    def limited(session: Any, model: Any, sess_options: Any = None, **options: Any) -> None:
        sess_options = sess_options or onnxruntime.SessionOptions()
        sess_options.intra_op_num_threads = count
        start(session, model, sess_options, **options)

    onnxruntime.InferenceSession.__init__ = limited


def _serve(name: str, folder: Path, threads: int) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    if threads:
        _limit_threads(threads)
    use = LIBRARIES[name](folder)
    result = np.asarray(use()).tolist()
    has_loaded = "onnxruntime_pybind11_state" in Path("/proc/self/maps").read_text()
    print(json.dumps({"result": result, "has_loaded_onnxruntime": has_loaded}), file=answers)
    answers.flush()
    for request in sys.stdin:
        clock = getattr(time, request.strip())
        start = clock()
        use()
        print(1e3 * (clock() - start), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
