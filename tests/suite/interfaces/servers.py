"""Starts graphkiln serve on the loopback, and makes small folders of models for it."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from functools import cache
from http.client import HTTPConnection

import numpy as np
import onnx
from harness import CASES, onnxruntime_session

COMMAND = [sys.executable, "-m", "graphkiln", "serve"]
BERT = CASES / "models/bert_dynamo/model.onnx"
LLAMA = CASES / "models/llama_past_dynamo/model.onnx"
# The tokenizer of both has these, and then the words w4 to w127.
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
CLS, SEP = 2, 3
TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'w4', 'user': 'w5', 'assistant': 'w6'}[m.role] }} "
    "{{ m.content }} {% endfor %}w6"
)


class Server:
    def __init__(self, process, port, log=None):
        self.process, self.port, self._log = process, port, log

    def send(self, method, path, body=None, headers=None):
        """The connection, on which the answer is still to be read."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method, path, data, headers or {})
        return connection

    def ask(self, method, path, body=None, headers=None):
        return answer_on(self.send(method, path, body, headers))

    def post(self, path, body):
        status, answer = self.ask("POST", path, body)
        assert status == 200, answer
        return answer

    def refusal(self, path, body, status=400):
        got, answer = self.ask("POST", path, body)
        assert got == status, answer
        return answer["error"]

    def embed(self, texts, **fields):
        answer = self.post("/v1/embeddings", {"input": texts, **fields})
        return np.float32([entry["embedding"] for entry in answer["data"]])

    def stall(self, path, length=1000, sent=b"{"):
        """A connection whose upload stops early."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        connection.sendall(head.encode() + sent)
        return connection

    def metric(self, name):
        text = self.ask("GET", "/metrics")[1].decode()
        found = re.search(rf"^graphkiln_{re.escape(name)} (.+)", text, re.MULTILINE)
        return float(found[1]) if found else 0

    def wait_for(self, name, value):
        wait_until(lambda: self.metric(name) == value)

    def openai(self, key="none"):
        import openai

        address = f"http://127.0.0.1:{self.port}/v1"
        client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=address, api_key=key, max_retries=0, http_client=client)

    def log(self):
        self._log.seek(0)
        return self._log.read()


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def answer_on(connection):
    """The status, and the body: parsed, if it is JSON."""
    with closing(connection):
        response = connection.getresponse()
        body = response.read()
    if response.getheader("Content-Type") == "application/json":
        body = json.loads(body, parse_constant=refuse_constant)
    return response.status, body


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def serving(*words, command=COMMAND, **options):
    with tempfile.TemporaryFile("a+") as log:
        line = [*command, "--port", "0", *map(str, words)]
        with subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=log, text=True, **options
        ) as process:
            try:
                port = re.match(r"Serving http://.*:(\d+)/", process.stdout.readline())
                server = Server(process, port and int(port[1]), log)
                assert port, server.log()
                yield server
            finally:
                process.kill()


def failure_of(*words, **options):
    """What a server says that refuses to start."""
    line = [*COMMAND, "--port", "0", *map(str, words)]
    result = subprocess.run(
        line, capture_output=True, text=True, timeout=120, check=False, **options
    )
    assert result.returncode == 2, result.stderr
    return result.stderr


def message(inputs, **more):
    """A request of the Open Inference Protocol."""
    datatypes = {"int64": "INT64", "float32": "FP32"}
    entries = [
        {"name": name, "datatype": datatypes[x.dtype.name], "shape": x.shape}
        | {"data": x.ravel().tolist()}
        for name, x in inputs.items()
    ]
    return {"inputs": entries, **more}


def tensors_in(answer):
    return [np.reshape(entry["data"], entry["shape"]) for entry in answer["outputs"]]


def words(length, seed=0):
    return np.random.default_rng([length, seed]).integers(8, 128, length).tolist()


def text_of(ids):
    return " ".join(f"w{token}" for token in ids)


def write_folder(folder, proto, has_special_tokens=True, **files):
    """`proto` may be a path. The other files are JSON, by their names without that suffix."""
    import tokenizers

    (folder / "onnx").mkdir(parents=True)
    if isinstance(proto, onnx.ModelProto):
        onnx.save(proto, folder / "onnx/model.onnx")
    else:
        (folder / "onnx/model.onnx").symlink_to(proto)
    names = [*SPECIAL, *text_of(range(len(SPECIAL), 128)).split()]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if has_special_tokens:
        tokenizer.post_processor = tokenizers.processors.BertProcessing(
            ("[SEP]", SEP), ("[CLS]", CLS)
        )
    # Published files often ask for these, and libraries override them.
    tokenizer.enable_truncation(7)
    tokenizer.enable_padding(length=7)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in ({"config": {"max_position_embeddings": 64}} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_talker(folder, **generation):
    return write_folder(
        folder,
        LLAMA,
        has_special_tokens=False,
        tokenizer_config={"chat_template": TEMPLATE},
        generation_config=generation,
    )


@cache
def session_of(path):
    return onnxruntime_session(onnx.load(path))


def hidden_states(text):
    """ONNX Runtime's, for the words of one text, with no padding."""
    ids = np.int64([[CLS, *text, SEP]])
    return session_of(BERT)([ids, np.ones_like(ids), np.zeros_like(ids)])[0][0]


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def mean_embedding(text):
    return unit(hidden_states(text).mean(0))
