"""A wrong file gets its cause and its remedy, and an odd but sound one just works."""

import gzip
import io
import json
import pickle
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import model, normal
from onnx import numpy_helper

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1200\n"
PAGE = b"\xef\xbb\xbf\r\n<!DOCTYPE html>\n<html>" + b" " * 2000


def shifted():
    return model("(float[n, 300] x) => (y) { s = Add(x, w) y = Neg(s) }", w=normal(300))


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, "data")
    return file.getvalue()


def as_npy(array, **options):
    np.lib.format.write_array(file := io.BytesIO(), array, **options)
    return file.getvalue()


def save_apart(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(shifted(), folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx"


def works(engine, path):
    return np.allclose(engine.run(path, [normal(2, 300)])[0], -(normal(2, 300) + normal(300)))


HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
WRONG_FILES = [
    ("model.onnx", POINTER, "git lfs pull"),
    ("model.kiln", POINTER, "git lfs pull"),
    ("model.onnx", PAGE, "saved web page"),
    ("model.onnx", b"", "empty; download or export it again"),
    (
        "model.onnx",
        shifted().SerializeToString()[:700],
        "cut short, or is not an ONNX model; download",
    ),
    ("model.onnx", b'{"error": "Invalid credentials"}', "it is JSON"),
    ("pytorch_model.bin", zipped("archive/data.pkl"), "torch.onnx.export"),
    ("old.bin", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch checkpoint"),
    ("weights", len(HEADER).to_bytes(8, "little") + HEADER + bytes(4), "safetensors"),
    ("model.gguf", b"GGUF\3\0\0\0", "GGUF"),
    ("model.mxr", b"\x85\xa7version\x07", "MIGraphX"),
    ("model.engine", bytes(range(100)), "TensorRT"),
    ("model.tflite", b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
    ("model.h5", b"\x89HDF\r\n\x1a\n", "Keras model"),
    ("saved_model.pb", b"\x08\x01\x12\x02\x0a\x00", "SavedModel"),
    ("model.ckpt.data-00000-of-00001", bytes(range(100)), "convert_variables_to_constants_v2"),
    ("graph.pbtxt", b'node {\n  name: "x"\n}', "as_text=False"),
    (
        "input_0.pb",
        numpy_helper.from_array(normal(2, 3), "x").SerializeToString(),
        "a tensor, not a model",
    ),
    ("x.npy", as_npy(normal(2)), "a tensor, not a model"),
    ("model.zip", zipped("model.onnx"), "unpack it"),
    ("model.onnx.gz", gzip.compress(b"model"), "unpack it"),
]


@pytest.mark.parametrize(("name", "content", "cause"), WRONG_FILES, ids=[x[2] for x in WRONG_FILES])
def test_a_file_that_is_no_model(ref, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in ref("run", tmp_path / name, status=2).stderr.split(f"{name}: ")[1]


def test_an_ort_file(ref, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 3
    onnxruntime.InferenceSession(shifted().SerializeToString(), options)
    assert ".ort file of ONNX Runtime" in ref("run", tmp_path / "model.ort", status=2).stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("saved_model.pb", "SavedModel folder"),
        ("checkpoint", "restore the model"),
        ("a.onnx", "name one of"),
        ("notes", "no .onnx file"),
    ],
)
def test_a_folder(ref, tmp_path, name, cause):
    (tmp_path / name).touch()
    assert cause in ref("run", tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("content", "cause"), [(POINTER, "git lfs pull"), (PAGE, "web page")], ids=["pointer", "page"]
)
def test_a_failed_download_of_weights_or_of_an_input(ref, tmp_path, content, cause):
    path = save_apart(tmp_path)
    for name in ("x.npy", "x.pb"):
        (tmp_path / name).write_bytes(content)
        assert cause in ref("run", path, "--input", f"x={tmp_path / name}", status=2).stderr
    (tmp_path / "weights").write_bytes(content)
    assert cause in ref("run", path, status=2).stderr


def test_a_cache_of_links_in_a_folder_with_spaces_and_accents(engine, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "mes modèles"
    save_apart(blobs)
    snapshot.mkdir()
    for number, name in enumerate(["model.onnx", "weights"]):
        (blobs / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../blobs/{number}")
    assert works(engine, snapshot / "model.onnx")


def test_the_hubs_cache_may_share_blobs_among_repositories(ref, tmp_path):
    snapshot, blobs = (tmp_path / "models--me--tiny" / x for x in ("snapshots/abc", "blobs"))
    save_apart(tmp_path / "made")
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, name in enumerate(["model.onnx", "weights"]):
        (tmp_path / f"blobs/0{number}").mkdir(parents=True)
        (tmp_path / "made" / name).rename(tmp_path / f"blobs/0{number}/hash")
        (blobs / str(number)).symlink_to(f"../../blobs/0{number}/hash")
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert "outside the model's folder" in ref("run", snapshot / "model.onnx", status=2).stderr
    (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1\n")
    assert works(ref, snapshot / "model.onnx")


def test_nodes_out_of_order_and_stale_or_unnamed_sizes(engine):
    proto = shifted()
    proto.graph.node.reverse()
    proto.graph.value_info.append(
        onnx.helper.make_tensor_value_info("s", onnx.TensorProto.INT8, [7])
    )
    proto.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 300])
    )
    batch = proto.graph.input[0].type.tensor_type.shape.dim[0]
    batch.dim_value = -1
    assert works(engine, proto)
    batch.Clear()
    assert works(engine, proto)
