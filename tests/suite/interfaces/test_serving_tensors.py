"""The server's routes for tensors: the Open Inference Protocol, and the joining of requests."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import CASES, execute, model, normal, python_of, token_inputs
from servers import BERT, answer_on, failure_of, message, serving, session_of, tensors_in

pytestmark = pytest.mark.targets("cpu", "gpu")
INFER, JSON_LENGTH = "/v2/models/model/infer", "Inference-Header-Content-Length"


def save(folder, text, **weights):
    onnx.save(model(text, **weights), folder / "model.onnx")
    return folder / "model.onnx"


def bad_requests():
    good = token_inputs(1, 3)

    def changed(**fields):
        first, *others = message(good)["inputs"]
        return {"inputs": [first | fields, *others]}

    def asking(**parameters):
        return message(good, outputs=[{"name": "pooler_output", "parameters": parameters}])

    return [
        (b"{", "not valid JSON"),
        (b"[" * 50000, "not valid JSON"),
        ([1], "expected an object"),
        ({"inputs": [3]}, "expected an object"),
        (changed(name="ids"), "'ids' is no input"),
        (changed(name="\ud800"), "is no input"),
        (changed(datatype="FP32"), "must be INT64"),
        (changed(shape=[1, 9]), "needs 9 elements"),
        (changed(shape=[3]), "input_ids"),
        (changed(data=[0.5, 1, 2]), "numbers that int64 holds"),
        (changed(data=[999, 1, 2]), "out of range"),
        (changed(parameters={"binary_data_size": 24}), "needs 24 bytes, found 0"),
        (changed(parameters={"shared_memory_region": "a"}), "'shared_memory_region' is not supp"),
        ({"inputs": message(good)["inputs"][1:]}, "input_ids"),
        (message(good, outputs=[{"name": "z"}]), "no output 'z'"),
        (message(good, id="\ud800"), "'id'"),
        (message(good, parameters={"sequence_id": 7}), "'sequence_id' is not supported"),
        (message(good, parameters={"timeout": 7}), "'timeout' is not supported"),
        (asking(classification=3), "'classification' is not supported"),
        (asking(shared_memory_region="a"), "'shared_memory_region' is not supported"),
    ]


def test_requests_are_joined_and_a_bad_one_fails_alone(target):
    requests = [token_inputs(1 + length % 2, length) for length in range(3, 18)]
    bad = token_inputs(1, 9) | {"input_ids": np.full((1, 9), 999)}
    flags = ["--max-batch", 16, "--batch-delay", 60_000, "--mask", "attention_mask"]
    with serving(BERT, f"--{target}", *flags) as server:
        asked = [server.send("POST", INFER, message(x, id=str(i))) for i, x in enumerate(requests)]
        error = server.refusal(INFER, message(bad))
        assert "out of range" in error
        assert str(BERT) not in error
        for number, (inputs, connection) in enumerate(zip(requests, asked, strict=True)):
            status, answer = answer_on(connection)
            assert (status, answer["id"]) == (200, str(number))
            wanted = session_of(BERT)([*inputs.values()])
            for got, want in zip(tensors_in(answer), wanted, strict=True):
                np.testing.assert_allclose(got, want, atol=1e-4)
        assert server.metric("batch_requests_sum") > 4 * server.metric("batch_requests_count")


def test_metadata_and_bad_requests(target):
    with serving(BERT, f"--{target}") as server:
        for path in ("/v2/health/live", "/v2/health/ready/", "/v2/models/model/versions/1/ready"):
            assert server.ask("GET", path)[0] == 200
        for path in ("/v2/models/other/ready", "/v2/models/model/versions/2", "/"):
            assert server.ask("GET", path)[0] == 404
        assert "binary_tensor_data" in server.ask("GET", "/v2")[1]["extensions"]
        first = {"name": "input_ids", "datatype": "INT64", "shape": [-1, -1]}
        assert server.ask("GET", "/v2/models/model")[1]["inputs"][0] == first
        last = {"name": "pooler_output", "data_type": "TYPE_FP32", "dims": [-1, 64]}
        assert server.ask("GET", "/v2/models/model/config")[1]["output"][1] == last
        for body, cause in bad_requests():
            assert cause in server.refusal(INFER, body)
        nulls = message(token_inputs(1, 3), id=None, parameters=None, outputs=None)
        nulls["inputs"][0]["parameters"] = None
        assert server.post(INFER, nulls).keys() == {"model_name", "model_version", "outputs"}
        assert "/v1/embeddings" in server.refusal("/v1/embeddings", {"input": "a"})["message"]


def test_what_json_cannot_hold_comes_in_binary(target, tmp_path):
    x, want = np.float32([[0, 1]]), np.float32([-np.inf, 0]).tobytes()
    with serving(save(tmp_path, "(float[n, k] x) => (y) { y = Log(x) }"), f"--{target}") as server:
        assert "binary_data" in server.refusal(INFER, message({"x": x}))
        in_binary = message({"x": x}, parameters={"binary_data_output": True})
        assert server.post(INFER, in_binary).endswith(want)
        _, raw = server.ask("POST", INFER, x.tobytes(), {JSON_LENGTH: "0"})
        assert (json.loads(raw[:-8])["outputs"][0]["shape"], raw[-8:]) == ([1, 2], want)
        assert server.ask("POST", INFER, b"abc", {JSON_LENGTH: "0"})[0] == 400


ROWS = "(float[n, 8] x) => (float[n, 8] y)"
TOKENS = "(float[n, s, 8] x, int64[n, s] mask) => (float[n, 8] y)"


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        (f"{ROWS} {{ y = Softmax <axis = 0> (x) }}", "--max-batch"),
        (f"{ROWS} {{ y = CumSum(x, zero) }}", "--max-batch"),
        (
            f"{ROWS} {{ q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }}",
            "--max-batch",
        ),
        (f"{TOKENS} {{ y = Gather <axis = 1> (x, last) }}", "--mask"),
        (f"{TOKENS} {{ y = ReduceMean <keepdims = 0> (x, ones) }}", "--mask"),
        (f"{TOKENS} {{ y = ReduceMax <keepdims = 0> (x, ones) }}", "--mask"),
        (
            "(float[n, s, 2] x, int64[n, s] mask) => (int64[n] y) {"
            " z = Gather <axis = 1> (x, last) y = ArgMax <axis = 1, keepdims = 0> (z) }",
            "--mask",
        ),
    ],
)
def test_joining_is_refused_where_it_would_change_an_answer(target, tmp_path, text, flag):
    path = save(tmp_path, text, zero=np.int64(0), last=np.int64(-1), ones=np.int64([1]))
    flags = ["--max-batch", 4, *(["--mask", "mask"] if flag == "--mask" else [])]
    assert f"{flag} would change the answers" in failure_of(path, f"--{target}", *flags)


def test_random_outputs_may_be_joined(target, tmp_path):
    path = save(tmp_path, f"{ROWS} {{ noise = RandomUniformLike(x) y = Add(x, noise) }}")
    with serving(path, f"--{target}", "--max-batch", 4) as server:
        (y,) = tensors_in(server.post(INFER, message({"x": np.full((1, 8), 5, np.float32)})))
        assert np.all(np.floor(y) == 5)


def test_a_convolutional_network_may_be_joined(target):
    path = CASES / "models/resnet_dynamo/model.onnx"
    with serving(path, f"--{target}", "--max-batch", 4) as server:
        x = normal(1, 3, 32, 32)
        got = tensors_in(server.post(INFER, message({"pixel_values": x})))
        np.testing.assert_allclose(got[0], session_of(path)([x])[0], atol=1e-3)


@pytest.mark.targets("cpu")
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.onnx"], "No such file"),
        ([CASES], "holds no ONNX file"),
        ([BERT, BERT], "a --name of its own"),
        ([BERT, "--max-batch", 2, "--mask", "hide"], "no input 'hide'"),
        ([BERT, "--warm-up", "width=3"], "width"),
        ([BERT, "--disable-pass", "fold"], "no pass 'fold'"),
        ([BERT, "--fix-dim", "width=3"], "no open dimension is named 'width'"),
        ([BERT, "--replicas", 0], "at least 1"),
        ([BERT, "--api-key-file", "/dev/null"], "must hold one key"),
    ],
)
def test_a_bad_command(target, words, cause):
    assert cause in failure_of(*words, f"--{target}")


@pytest.mark.slow
def test_tritons_client(target):
    """It is in Ray's environment, as it needs an older ml_dtypes than the suite."""
    with serving(BERT, f"--{target}", "--name", "bert") as server:
        execute(python_of("ray"), Path(__file__).with_name("triton_client.py"), server.port)
