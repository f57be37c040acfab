"""Models by name, against a hub of this file's own, on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
from decoders import write_chain
from harness import model

pytest.importorskip("huggingface_hub")
TOKEN = "hf_made_up"


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", sent=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def do_GET(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        found = re.fullmatch(r"(?:/api/models)?/(\w+/\w+)/(?:revision|resolve)/([^/]+)/?(.*)", path)
        if not found or found[1] != "me/tiny":
            return self.answer(404, X_Error_Code="RepoNotFound")
        revision, file = map(urllib.parse.unquote, found.groups()[1:])
        commit = hub.revisions.get(revision, revision)
        if commit not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        if not file:
            info = {"id": found[1], "sha": commit, "siblings": [{"rfilename": x} for x in files]}
            return self.answer(200, json.dumps(info).encode())
        if hub.is_gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, X_Error_Code="GatedRepo")
        if self.command == "GET":
            hub.downloads.append(file)
        sent = 0 if file == hub.cuts else None
        return self.answer(200, files[file], sent, X_Repo_Commit=commit, ETag=digest(files[file]))

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    """It has one repository, me/tiny."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.revisions, self.commits, self.downloads = home, {}, {}, []
        self.is_gated, self.cuts = False, None

    def publish(self, files, revision="main"):
        self.revisions[revision] = digest(repr(files).encode())
        self.commits[self.revisions[revision]] = files

    def python(self, *words, status=0, **variables):
        own = {k: v for k, v in os.environ.items() if not re.search("^HF_|HUGGING|(?i:proxy)", k)}
        own |= {"HF_HOME": str(self.home), "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        line = [sys.executable, *words]
        result = subprocess.run(
            line, capture_output=True, text=True, env=own | variables, timeout=300, check=False
        )
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    def run(self, name, **options):
        return self.python("-m", "graphkiln", "run", name, "--ref", "--fill1", "x", **options)

    def errors(self, *names, function="compile"):
        script = f"""import graphkiln
for name in {names}:
    try:
        graphkiln.{function}(name)
    except graphkiln.InputError as error:
        print(error, end="\\0")"""
        return self.python("-c", script).split("\0")[:-1]


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def scaling(factor, location=None):
    """The bytes of y = x * factor, and of its weights, which are external with a `location`."""
    proto = model("(float[2] x) => (y) { y = Mul(x, w) }", w=np.float32([factor, factor]))
    weights = proto.graph.initializer[0].raw_data
    if location:
        onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location)
        proto.graph.initializer[0].ClearField("raw_data")
    return proto.SerializeToString(), weights


def test_a_name_brings_the_plain_file_with_its_weights_and_settings(hub):
    graph, weights = scaling(3, "parts/odd name")
    wanted = {"onnx/model.onnx": graph, "onnx/parts/odd name": weights}
    wanted |= {"tokenizer.json": b"{}", "1_Pooling/config.json": b"[]"}
    others = {"onnx/model_q4.onnx": scaling(4)[0], "modeling.py": b"#", "model.safetensors": b"1"}
    hub.publish(wanted | others)
    assert "mean 3" in hub.run("hf://me/tiny")
    assert sorted(hub.downloads) == sorted(wanted)
    assert "mean 4" in hub.run("hf://me/tiny/onnx/model_q4.onnx")
    assert len(hub.downloads) == len(wanted) + 1


def test_revisions_stay_apart_and_work_offline(hub):
    hub.publish({"only.onnx": scaling(2)[0]})
    hub.publish({"only.onnx": scaling(5)[0]}, "refs/pr/1")
    script = """import graphkiln, pathlib
for name in ["hf://me/tiny", pathlib.Path("hf://me/tiny@refs/pr/1/only.onnx")]:
    print(graphkiln.compile(name, target="ref").run({"x": [1, 1]})["y"][0])"""
    assert hub.python("-c", script) == "2.0\n5.0\n"
    hub.commits.clear()
    assert hub.python("-c", script, HF_HUB_OFFLINE="1") == "2.0\n5.0\n"


def test_a_cache_that_another_program_filled_gives_only_what_was_named(hub):
    hub.publish({"model.onnx": scaling(3)[0], "model_q4.onnx": scaling(4)[0]})
    hub.python("-c", "import huggingface_hub as h; h.hf_hub_download('me/tiny', 'model_q4.onnx')")
    assert "mean 4" in hub.run("hf://me/tiny/model_q4.onnx", HF_HUB_OFFLINE="1")
    assert "not in the cache" in hub.run("hf://me/tiny", status=3, HF_HUB_OFFLINE="1")


def test_a_decoder_comes_with_its_encoder_and_stop_token(hub, tmp_path):
    folder = write_chain(tmp_path / "export", np.roll(np.eye(4), 1, axis=1), encoder="text")
    settings = {"decoder_start_token_id": 0, "eos_token_id": 3}
    files = {f"onnx/{path.name}": path.read_bytes() for path in folder.iterdir()}
    hub.publish(files | {"generation_config.json": json.dumps(settings).encode()})
    words = "-m", "graphkiln", "generate", "hf://me/tiny", "--tokens", "2", "--ref"
    assert hub.python(*words) == "1 2 3\n"
    script = "import graphkiln as g; print([x.id for x in g.generate('hf://me/tiny', [2])])"
    assert hub.python("-c", script) == "[1, 2, 3]\n"


def test_bad_names_say_what_is_wrong(hub):
    hub.publish({"a.onnx": b"a", "b.onnx": b"b", "fast.kiln": b"c", "config.json": b"{}"})
    hub.publish({"model.safetensors": b"d"}, "torch")
    causes = {
        "hf://tiny": "hf://OWNER/NAME",
        "hf://me/other": "no such repository",
        "hf://me/tiny@v9": "no such revision",
        "hf://me/tiny": "a.onnx\n  b.onnx",
        "hf://me/tiny/c.onnx": "no such ONNX file",
        "hf://me/tiny/config.json": "only an .onnx file",
        "hf://me/tiny/fast.kiln": "machine code",
        "hf://me/tiny@torch": "optimum-cli export onnx --model me/tiny tiny",
        "me/tiny": "No such file",
    }
    for message, cause in zip(hub.errors(*causes), causes.values(), strict=True):
        assert cause in message
    assert "machine code" in hub.errors("hf://me/tiny/a.onnx", function="load")[0]
    assert hub.downloads == []


def test_a_gated_repository_takes_the_users_token(hub):
    hub.publish({"model.onnx": scaling(3)[0]})
    hub.is_gated = True
    assert "HF_TOKEN" in hub.run("hf://me/tiny", status=2)
    assert "mean 3" in hub.run("hf://me/tiny", HF_TOKEN=TOKEN)


def test_an_interrupted_download_is_not_trusted(hub):
    graph, weights = scaling(3, "weights")
    hub.publish({"model.onnx": graph, "weights": weights})
    hub.cuts = "weights"
    # The library would wait between its attempts.
    script = "import sys, time, graphkiln.__main__ as m; time.sleep = id; sys.exit(m.main())"
    assert "could not be downloaded" in hub.python("-c", script, "run", "hf://me/tiny", status=3)
    assert "not in the cache" in hub.run("hf://me/tiny", status=3, HF_HUB_OFFLINE="1")
    hub.cuts = None
    assert "mean 3" in hub.run("hf://me/tiny")


def test_the_driver_without_python_says_what_to_install(ref):
    assert "graphkiln[hub]" in ref("run", "hf://me/tiny", status=2).stderr
