"""Published models keep their accuracy in lower precision, on real data not calibrated on."""

import random
import re
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import pytest
from harness import ROOT, minilm_path, onnxruntime_session, relative_error
from test_quantize import quantize, samples_in

pytestmark = [pytest.mark.slow, pytest.mark.targets("cpu")]


def sentences(count):
    """Of Python's manual."""
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-zA-Z ,;'-]{30,200}\.", text)))
    return random.Random(0).sample(found, count)


def tokens_of(repository, texts):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.int64([x.ids for x in encodings]),
        "attention_mask": np.int64([x.attention_mask for x in encodings]),
    }


def cosines(got, want):
    got, want = (x.reshape(len(x), -1).astype(np.float64) for x in (got, want))
    return (got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)


def test_minilm_keeps_its_bound_on_other_sentences(engine, tmp_path):
    def inputs_for(texts):
        tokens = tokens_of("Xenova/all-MiniLM-L6-v2", texts)
        return tokens | {"token_type_ids": np.zeros_like(tokens["input_ids"])}

    texts = sentences(296)
    samples = samples_in(tmp_path, [inputs_for(texts[i : i + 8]) for i in range(200, 296, 8)])
    path, printed = quantize(engine, minilm_path(), "--min-cosine", 0.995, "--calibration", samples)
    inputs = list(inputs_for(texts[:200]).values())
    want = onnxruntime_session(onnx.load(minilm_path()), threads=0)(inputs)[0]
    least = cosines(engine.run(path, inputs)[0], want).min()
    print(printed.stdout, f"least cosine of 200 others: {least:.5f}")
    assert least >= 0.995
    assert float(re.search(r"int8: .* with ([\d.]+)%", printed.stdout)[1]) >= 50


def test_resnet_keeps_its_logits_on_other_photographs(engine, tmp_path):
    skimage = pytest.importorskip("skimage")
    example = runpy.run_path(str(ROOT / "examples/classify.py"))
    example["export"](tmp_path / "resnet.onnx")

    def photographs(*names):
        folder = Path(skimage.__file__).parent / "data"
        return np.concatenate(
            [example["pixels_of"](next(folder.glob(f"{name}.*"))) for name in names]
        )

    shown = photographs(
        "astronaut",
        "brick",
        "coins",
        "hubble_deep_field",
        "motorcycle_left",
        "retina",
        "grass",
        "moon",
    )
    others = [photographs("camera", "chelsea", "coffee", "rocket", "gravel", "clock_motion")]
    samples = samples_in(tmp_path, [{"pixel_values": shown}])
    path, _ = quantize(engine, tmp_path / "resnet.onnx", "--int8", "--calibration", samples)
    want = onnxruntime_session(onnx.load(tmp_path / "resnet.onnx"), threads=0)(others)[0]
    found = cosines(engine.run(path, others)[0], want)
    print(f"cosines of the logits: {found}")
    assert found.min() >= 0.99


def test_flan_t5_is_finite_and_right_in_float16(engine, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    repository, texts = "google/flan-t5-base", sentences(12)
    encoder = transformers.T5EncoderModel.from_pretrained(
        repository, attn_implementation="eager"
    ).eval()
    shown, others = tokens_of(repository, texts[:8]), tokens_of(repository, texts[8:])
    tensors = tuple(map(torch.tensor, others.values()))
    axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    path = tmp_path / "encoder.onnx"
    torch.onnx.export(encoder, tensors, path, dynamic_shapes=[axes, axes], verbose=False)
    want = encoder(*tensors)[0].detach().numpy()

    inputs = list(others.values())
    unchecked = engine.run(path, inputs, "--fp16", "--no-overflow-check")[0]
    # The cpu target narrows only weights.
    assert (relative_error(unchecked, want) < 0.1) == (engine.target == "cpu")
    for flags in ([], ["--calibration", samples_in(tmp_path, [shown])]):
        got = engine.run(path, inputs, "--fp16", *flags)[0]
        print(f"relative error: {relative_error(got, want):.2g}")
        assert 1e-5 < relative_error(got, want) < 1e-2
