"""The forms in which read and perf show a model."""

import html
import itertools
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from harness import CASES, ODD, execute, model, oddly_named, onnxruntime_outputs, read_tensors

BERT = CASES / "models/bert_legacy/model.onnx"
compiled = pytest.mark.targets("cpu", "emulated", "gpu")
LOOP = """(float[2] x, int64 n) => (float[2] y, seq(float[2]) z) {
  y = Loop(n, , x) <body = b (int64 i, bool go, float[2] a) => (bool go, float[2] c) {
    k = Constant<value_floats = [1.0, 0.1]>() c = Mul(a, k) }>
  z = SequenceConstruct(x, y) }"""


def rebuilt(ref, path, *flags):
    script, result = ref.folder / "script.py", ref.folder / "rebuilt.onnx"
    ref("read", path, "--python", "-o", script, *flags)
    execute(sys.executable, script, result)
    return onnx.load(result)


@pytest.mark.parametrize("name", ["bert_ortfused", "resnet_dynamo", "lstm_legacy", "yolo_legacy"])
def test_the_script_rebuilds_the_model(ref, name):
    case = CASES / "models" / name
    inputs = read_tensors(case / "test_data_set_0", "input")
    got = onnxruntime_outputs(rebuilt(ref, case / "model.onnx"), inputs)
    want = onnxruntime_outputs(onnx.load(case / "model.onnx"), inputs)
    assert all((a == b).all() for a, b in zip(got, want, strict=True))


def test_the_script_keeps_subgraphs_sequences_and_names(ref):
    loop = rebuilt(ref, ref.save(model(LOOP)))
    onnx.checker.check_model(loop, full_check=True)
    assert loop.graph.output == model(LOOP).graph.output
    odd = rebuilt(ref, ref.save(oddly_named())).graph
    for got, want in zip(odd.node, oddly_named().graph.node, strict=True):
        assert (got.name, got.input, got.output) == (want.name, want.input, want.output)
    assert odd.initializer == oddly_named().graph.initializer


def test_trim_leaves_out_the_last_nodes(ref):
    path = ref.save(oddly_named())
    trimmed = rebuilt(ref, path, "--trim", 1)
    onnx.checker.check_model(trimmed, full_check=True)
    assert [output.name for output in trimmed.graph.output] == [ODD + "r"]
    assert "= softmax" not in ref("read", path, "--trim", 1).stdout
    assert "none of its 3 nodes" in ref("read", path, "--trim", 3, status=2).stderr


def test_json_lists_the_model_or_the_optimised_graph(ref):
    listed = json.loads(ref("read", ref.save(oddly_named()), "--json").stdout)
    assert listed["inputs"] == [{"name": ODD + "x", "type": "float32 [n, 8]"}]
    assert listed["nodes"][0]["inputs"] == [ODD + "x", ODD + "w"]
    loop = json.loads(ref("read", ref.save(model(LOOP)), "--json").stdout)["nodes"][0]
    assert loop["attributes"]["body"]["nodes"][-1]["op"] == "Mul"
    nodes = json.loads(ref("read", BERT, "--json", "-O").stdout)["nodes"]
    assert [node["op"] for node in nodes].count("attention") == 2


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-O"]])
def test_graphviz_draws_names_as_they_are(ref, flags):
    source = ref("read", ref.save(oddly_named()), "--graphviz", *flags).stdout
    drawn = json.loads(execute("dot", "-Tjson", input=source))
    lines = [part.get("text") for node in drawn["objects"] for part in node["_ldraw_"]]
    assert ODD.replace("\n", r"\x0a") + "x" in lines
    assert len(drawn["edges"]) >= 5


@pytest.mark.targets("cpu", "emulated")
def test_the_optimised_graph_ends_with_its_cost(engine, monkeypatch):
    monkeypatch.delenv("GRAPHKILN_GPU_ARCH", raising=False)  # The estimate is for an H100.
    sizes = "--batch", 3, "--dim-param", "sequence=9"
    text = engine("read", BERT, "-O", *sizes).stdout
    assert "input_ids [3, 9]" in text.splitlines()[-2]
    launches, *parts = map(float, re.findall(r"[\d.]+(?= )", text.splitlines()[-1]))
    report = json.loads(engine("perf", BERT, "--json", "-n", 1, *sizes).stdout)
    assert launches == sum(kernel["count"] for kernel in report["kernels"])
    assert sum(parts) == pytest.approx(report["peak_bytes"] / 2**20, rel=0.15)


def test_steps_show_their_shapes_and_memory(engine, tmp_path):
    words = engine.save(oddly_named()), "--batch", 3, "-n", 1, "-d"
    assert "float32 [3, 8] -> float32 [3, 8]" in engine("perf", *words).stdout
    report = engine("perf", *words, "--json", "--trace", tmp_path / "trace.json").stdout
    steps = json.loads(report)["steps"]
    assert steps[-1]["live_bytes"] >= 2 * 3 * 8 * 4
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert [event["args"] for event in slices] == steps
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
    assert f"Softmax node '{ODD}Softmax'" in steps[-1]["nodes"]


def test_a_profile_names_the_models_operators(engine):
    path = engine.save(
        model(
            """(float[1, 4, 8, 8] x) => (y) {
            [up] large = Resize <mode = "linear"> (x, , scales) y = Flatten(large) }""",
            scales=np.float32([1, 1, 2, 2]),
        )
    )
    report = json.loads(engine("perf", path, "-n", 1, "--json").stdout)
    assert ["Resize"] in [kernel["operators"] for kernel in report["kernels"]]
    assert re.search(r"ms: Resize; .*at Resize node 'up'\n", engine("perf", path, "-n", 1).stdout)


@compiled
def test_the_source_of_kernels_is_written_without_the_models_names(engine, tmp_path):
    words = "perf", engine.save(oddly_named()), "-n", 1, "--dump-kernels", tmp_path / "kernels"
    if engine.target == "cpu":
        assert "needs --gpu" in engine(*words, status=2).stderr
        return
    engine(*words)
    sources = [path.read_text() for path in (tmp_path / "kernels").glob("kernel_*.cu")]
    assert any("softmax" in source for source in sources)
    assert not any("#error" in source for source in sources)


def test_a_report_does_not_replace_its_model(ref):
    path = ref.save(oddly_named())
    for words in (["read", "-o"], ["perf", "--html"], ["perf", "--trace"]):
        assert "its own model" in ref(*words, path, path, status=2).stderr
    assert onnx.load(path) == oddly_named()


# What a user would do with the page, which then says what it shows.
VISIT = """<script>
const column = k => [...document.querySelectorAll("tbody tr")].map(row => row.cells[k].textContent);
const after = k => (document.querySelectorAll("th button")[k].click(), column(k));
document.title = JSON.stringify({
  longest: column(2), shortest: after(2), names: after(7), nodes: column(1),
  labels: [...document.querySelectorAll("#timeline .label, #legend span")].map(x => x.textContent),
  marks: ["timeline", "roofline", "memory"].map(id => document.querySelectorAll(`#${id} a`).length),
  images: document.images.length, fetched: performance.getEntriesByType("resource").length,
  broken: /\\bNaN|Infinity|undefined/.test(byId("plots").innerHTML + byId("timeline").innerHTML)});
</script></body>"""


def visit(page):
    """What VISIT saw in a browser that can reach no host."""
    browser = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    page.write_text(page.read_text().replace("</body>", VISIT))
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    flags += " --enable-logging=stderr --no-proxy-server"
    line = [browser, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    line += [f"--user-data-dir={page.parent / 'profile'}", page.as_uri()]
    result = subprocess.run(line, capture_output=True, text=True, timeout=300, check=True)
    assert "CONSOLE" not in result.stderr
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", result.stdout, re.S)[1]))


@pytest.mark.slow
@pytest.mark.targets("cpu", "emulated")
@pytest.mark.parametrize("is_odd", [False, True])
def test_the_page_draws_and_sorts_with_no_network(engine, is_odd, tmp_path):
    path, page = engine.save(oddly_named()) if is_odd else BERT, tmp_path / "page.html"
    report = engine("perf", path, "-n", 1, "--json", "-d", "--html", page).stdout
    steps, seen = json.loads(report)["steps"], visit(page)
    times = sorted(step["ms"] for step in steps)
    assert list(map(float, seen["shortest"])) == pytest.approx(times, abs=1e-4)
    assert seen["longest"] == seen["shortest"][::-1]
    assert seen["names"] == sorted(step["name"] for step in steps)
    assert seen["marks"] == [len(steps), sum(step["flops"] > 0 for step in steps), len(steps)]
    assert (seen["images"], seen["fetched"], seen["broken"]) == (0, 0, False)
    assert any(label.startswith("MatMul") for label in seen["labels"])
    assert not is_odd or any(ODD in nodes for nodes in seen["nodes"])
