"""Published models, as PyTorch exports them or as they come, agree with ONNX Runtime."""

import numpy as np
import onnx
import pytest
from encoders import ZEROS, padding_of
from harness import minilm_path, normal, onnxruntime_session, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.targets("cpu")]


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(1000, 9000, (batch, length))
    mask = np.int64(np.arange(length) < length - 2 * np.arange(batch)[:, None])
    return {"input_ids": ids, "attention_mask": mask}


def pictures(*sizes):
    return [{"pixel_values": normal(batch, 3, height, width)} for batch, height, width in sizes]


TEXTS = [tokens(2, 9), tokens(3, 21)]
# The class in transformers, and inputs of two sizes. The first is traced.
PRETRAINED = {
    "sentence-transformers/all-mpnet-base-v2": ("AutoModel", TEXTS),
    "intfloat/e5-small-v2": ("AutoModel", TEXTS),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("AutoModelForSequenceClassification", TEXTS),
    "distilbert/distilbert-base-cased-distilled-squad": ("AutoModelForQuestionAnswering", TEXTS),
    "dslim/bert-base-NER": ("AutoModelForTokenClassification", TEXTS),
    "FacebookAI/roberta-base": ("AutoModelForMaskedLM", TEXTS),
    "google-t5/t5-small": ("T5EncoderModel", TEXTS),
    "microsoft/resnet-50": (
        "AutoModelForImageClassification",
        pictures((2, 64, 96), (1, 224, 224)),
    ),
    "google/vit-base-patch16-224": (
        "AutoModelForImageClassification",
        pictures((2, 224, 224), (1, 224, 224)),
    ),
    "facebook/dinov2-small": ("AutoModel", pictures((2, 112, 112), (1, 224, 154))),
    "facebook/detr-resnet-50": (
        "AutoModelForObjectDetection",
        pictures((2, 96, 128), (1, 224, 160)),
    ),
    "facebook/wav2vec2-base-960h": (
        "AutoModelForCTC",
        [{"input_values": normal(*x)} for x in ((2, 4000), (1, 16000))],
    ),
}


def download(repository, name):
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download(repository, name))


def check_without_padding(engine, path, inputs, peer):
    """A model that pools needs no option."""
    want, flags = peer(inputs)[0], []
    if want.shape[:2] == inputs[1].shape:
        want, flags = (want.T * np.float32(inputs[1].T)).T, ZEROS
    assert padding_of(engine, path, *flags, inputs=inputs) == ["removed"]
    assert relative_error(engine.run(path, inputs, *flags)[0], want) < 1e-4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PRETRAINED)
def test_an_exported_model(engine, name):
    import torch
    import transformers

    kind, (first, second) = PRETRAINED[name]

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, kind).from_pretrained(name)

        def forward(self, *inputs):
            return self.model(**dict(zip(first, inputs, strict=True)))[0]

    axes = {
        key: [i for i in range(x.ndim) if x.shape[i] != second[key].shape[i]]
        for key, x in first.items()
    }
    path, sample = engine.folder / "model.onnx", tuple(map(torch.tensor, first.values()))
    torch.onnx.export(
        Positional().eval(), sample, path, input_names=list(first), dynamic_axes=axes, dynamo=False
    )
    peer = onnxruntime_session(onnx.load(path))
    for inputs in ([*first.values()], [*second.values()]):
        assert relative_error(engine.run(path, inputs)[0], peer(inputs)[0]) < 1e-4
    if "attention_mask" in second:
        check_without_padding(engine, path, [*second.values()], peer)
    path.unlink()


def test_quantised_minilm_is_as_near_to_float32(engine):
    proto = download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    inputs = [*tokens(8, 24).values(), np.zeros((8, 24), np.int64)]
    truth, theirs = (onnxruntime_session(x)(inputs)[0] for x in (onnx.load(minilm_path()), proto))
    assert relative_error(engine.run(proto, inputs)[0], truth) < 1.25 * relative_error(
        theirs, truth
    )


def test_a_piper_voice(engine):
    proto = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = np.random.default_rng(0).integers(14, 60, (1, 120))

    def both(noise):
        inputs = [phonemes, np.int64([120]), np.float32([noise, 1, 0])]
        return engine.run(proto, inputs)[0], onnxruntime_session(proto)(inputs)[0]

    assert relative_error(*both(0)) < 1e-3
    ours, theirs = both(0.667)
    assert ours.shape == theirs.shape
    assert 0.7 < ours.std() / theirs.std() < 1.4


KOKORO_INPUTS = [
    np.int64([[0, 50, 83, 54, 156, 57, 135, 0]]),
    np.zeros((1, 256), np.float32),
    np.float32([1]),
]


def test_kokoro_on_each_side_of_its_spectrum(engine):
    """It takes the phases of bins that hold only rounding errors, on which no two engines agree."""
    proto = download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    (transform,) = [node for node in proto.graph.node if node.op_type == "STFT"]
    spectrum = onnx.helper.make_tensor_value_info(
        transform.output[0], onnx.TensorProto.FLOAT, [1, "frames", 11, 2]
    )
    proto.graph.output.append(spectrum)
    sound, bins = onnxruntime_session(proto)(KOKORO_INPUTS)
    # They are of sines of a running sum.
    assert relative_error(engine.run(proto, KOKORO_INPUTS)[1], bins) < 1e-2
    proto.graph.input.append(proto.graph.output.pop())
    proto.graph.node.remove(transform)
    assert relative_error(engine.run(proto, [*KOKORO_INPUTS, bins])[0], sound) < 1e-4
