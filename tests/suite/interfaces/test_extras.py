"""Each extra, installed alone and with no pins, runs the snippets that the manual has for it."""

import json
import os
import re
import shutil
import sys
import tomllib

import pytest
from harness import ROOT, execute
from test_documents import folder, snippets  # noqa: F401
from test_generating import speaker  # noqa: F401
from test_ray import without_network

pytestmark = pytest.mark.slow

BERT_INPUTS = """
import numpy as np
ids = np.array([[101, 7, 23, 102]])
inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
"""


def manual(page, language, word):
    """The snippets of a page that hold this word."""
    found = [text for text in snippets(page, language) if word in text]
    assert found
    return "\n".join(found)


def commands(page, word):
    """The lines of the shell's snippets that start with this word."""
    return re.findall(rf"^{word} .*", manual(page, "sh", word), re.MULTILINE)


class Installation:
    """A new environment, in the folder with the files that the snippets name."""

    def __init__(self, requirement, place, python=sys.executable):
        self.folder = place
        variables = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
        variables["PATH"] = f"{place / 'venv/bin'}:{variables['PATH']}"
        self.options = {"cwd": place, "env": variables}
        execute(python, "-m", "venv", "venv", **self.options)
        self.install(requirement)

    def install(self, requirement):
        execute("pip", "install", "--no-compile", requirement, **self.options)

    def shell(self, line):
        return execute("sh", "-ec", line, **self.options)

    def python(self, *pieces):
        return execute("python", "-c", "\n".join(pieces), **self.options)


def use_accuracy(installed):
    installed.shell(*commands("docs/debugging.md", "python"))
    # This page's last snippet needs onnx, which only this extra names.
    installed.python(*(x for x in snippets("docs/python.md", "python") if "torch" not in x))


def use_cuda(installed):
    assert "(1, 2, " in installed.python(*snippets("README.md", "python"))
    assert "site-packages/nvidia" in installed.shell("LD_LIBRARY_PATH= graphkiln doctor")
    # A framework for CUDA 12 has its files in the other folders.
    (libraries,) = installed.folder.glob("venv/lib/*/site-packages/nvidia")
    assert [path.name for path in libraries.iterdir()] == ["cu13"]


def use_nvrtc(installed):
    report = installed.shell("LD_LIBRARY_PATH= graphkiln doctor")
    assert re.search(r"NVRTC: 13.* at .*site-packages/nvidia", report)
    assert not list(installed.folder.glob("venv/lib/*/site-packages/nvidia/**/libcublas*"))


def use_cudnn(installed):
    report = installed.shell("LD_LIBRARY_PATH= graphkiln doctor")
    assert re.search(r"cuDNN: 9.* at .*site-packages/nvidia", report)


def use_hub(installed):
    assert "input_ids" in installed.shell(*commands("docs/hub.md", "graphkiln"))


def use_ort(installed):
    check = """
import onnxruntime
assert "GraphkilnExecutionProvider" in session.get_providers()
want = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
np.testing.assert_allclose(outputs[0], want[0], atol=0.05)"""
    installed.python(BERT_INPUTS, manual("docs/integrations.md", "python", "graphkiln.ort"), check)


def use_text(installed):
    (installed.folder / "smollm").symlink_to(installed.folder)
    (installed.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (line,) = commands("docs/generation.md", "graphkiln")
    # The model counts through its vocabulary, from a word that it does not know.
    assert installed.shell(line).endswith("a café here\n")
    assert installed.python(*snippets("docs/generation.md", "python"))
    assert "1.00  0.77" in installed.shell(f"python {ROOT / 'examples/embeddings.py'}")
    installed.install("pytest")
    shutil.copy(ROOT / "tests/suite/interfaces/test_text.py", installed.folder)
    installed.shell("python -m pytest test_text.py")


def use_torch(installed):
    set_up = """
import warnings, torch
warnings.filterwarnings("error", "Graphkiln leaves")
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
inputs = torch.randn(3, 8)"""
    check = "torch.testing.assert_close(outputs, model(inputs))"
    for text in snippets("docs/integrations.md", "python"):
        if "torch.compile" in text:
            installed.python(set_up, text, check)


def use_serve(installed):
    """The README's two lines, on a model that is in the cache."""
    (serve,), (ask,) = (commands("README.md", x) for x in ("graphkiln serve", "curl"))
    installed.python(f"import graphkiln; graphkiln.compile('{serve.split()[-1]}')")
    script = f"""{serve} >&2 &
server=$!
curl -sf --retry 300 --retry-delay 1 --retry-all-errors localhost:8000/v2/health/ready >&2 && {ask}
kill $server
wait $server"""
    answer = json.loads(without_network(script, **installed.options))
    assert len(answer["data"][0]["embedding"]) == 384
    assert "ray" not in installed.shell("pip list --format freeze").replace("==", " ").split()
    with pytest.raises(AssertionError, match=r"graphkiln\[serve,ray\]"):
        without_network("graphkiln serve model.onnx --replicas 2", **installed.options)


def use_ray(installed):
    write = """
import pyarrow, pyarrow.parquet
columns = {name: pyarrow.array(list(x.repeat(3, 0))) for name, x in inputs.items()}
pyarrow.parquet.write_table(pyarrow.table(columns), "tokens.parquet")"""
    check = """
import graphkiln
want = graphkiln.compile("model.onnx").run(inputs)["last_hidden_state"][0]
got = [row["last_hidden_state"] for row in ray.data.read_parquet("out").take_all()]
np.testing.assert_allclose(got, [want] * 3, atol=1e-4)"""
    snippet = manual("docs/integrations.md", "python", "start_ray")
    (installed.folder / "job.py").write_text("\n".join([BERT_INPUTS, write, snippet, check]))
    without_network("python job.py", **installed.options)


USES = {
    "accuracy": use_accuracy,
    "cuda": use_cuda,
    "cudnn": use_cudnn,
    "hub": use_hub,
    "nvrtc": use_nvrtc,
    "ort": use_ort,
    "ray": use_ray,
    "serve": use_serve,
    "text": use_text,
    "torch": use_torch,
}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", PROJECT["optional-dependencies"])
def test_an_extra_runs_its_snippets(extra, wheel, tmp_path, request):
    request.getfixturevalue("speaker" if extra == "text" else "folder")
    try:
        USES[extra](Installation(f"{wheel}[{extra}]", tmp_path))
    finally:
        # PyTorch's takes gigabytes, and pytest keeps the folders of its last runs.
        shutil.rmtree(tmp_path / "venv", ignore_errors=True)
