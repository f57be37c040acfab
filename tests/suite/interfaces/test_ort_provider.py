"""ONNX Runtime, with Graphkiln as its execution provider."""

import json
import sys
import threading

import numpy as np
import onnxruntime
import pytest
from harness import (
    CASES,
    NEGATIONS,
    NOISE,
    execute,
    model,
    normal,
    onnxruntime_outputs,
    read_tensors,
)

pytestmark = pytest.mark.targets("cpu", "gpu")


def run(session, inputs):
    return session.run(None, dict(zip((x.name for x in session.get_inputs()), inputs, strict=True)))


def alone():
    """Options with which a node that is not claimed is an error."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


@pytest.mark.parametrize("name", sorted(path.name for path in (CASES / "models").iterdir()))
def test_an_exported_model_is_claimed_whole(target, name):
    from graphkiln import ort

    folder = CASES / "models" / name
    session = ort.session(folder / "model.onnx", alone(), target=target)
    limits = json.loads((folder / "data.json").read_text())
    for data in sorted(folder.glob("test_data_set_*")):
        got = run(session, read_tensors(data, "input"))
        for ours, theirs in zip(got, read_tensors(data, "output"), strict=True):
            np.testing.assert_allclose(ours, theirs, limits["rtol"], limits["atol"], strict=True)


def test_a_string_operator_stays_between_two_parts(target, capfd, tmp_path):
    from graphkiln import ort

    proto = model("""(float[n] x) => (float[n] y, string[n] text) {
        a = Floor(x) whole = Cast <to = 7> (a)
        text = Cast <to = 8> (whole) twice = StringConcat(text, text) back = Cast <to = 1> (twice)
        b = Neg(x) c = Add(back, b) y = Mul(c, a) }""")
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.session(proto, options, target=target)
    y, text = run(session, [np.float32([1.5, 23])])
    assert (y.tolist(), text.tolist()) == ([9.5, 52900], ["1", "23"])
    assert "leaves the StringConcat node" in capfd.readouterr().err
    events = json.loads((tmp_path / session.end_profiling()).read_text())
    providers = [x["args"]["provider"] for x in events if x["name"].endswith("kernel_time")]
    assert providers.count(ort.PROVIDER) == 2


def test_a_loop_is_claimed_with_its_body(target):
    from graphkiln import ort

    proto = model(
        """(float[n, 4] x, int64 count) => (float[n, 4] y) { shift = Relu(x)
        y = Loop(count, , x)
        <body = step (int64 i, bool go, float[n, 4] h) => (bool on, float[n, 4] z) {
            on = Identity(go) p = MatMul(h, w) half = Constant <value = float {0.5}> ()
            q = Mul(p, half) z = Add(q, shift) }> }""",
        w=normal(4, 4),
    )
    inputs = [normal(3, 4), np.array(5)]
    got = run(ort.session(proto, alone(), target=target), inputs)
    np.testing.assert_allclose(got[0], onnxruntime_outputs(proto, inputs)[0], 1e-4, 1e-5)


@pytest.mark.parametrize("captured", ["x", "made_elsewhere"])
def test_a_value_that_only_a_branch_reads(target, captured):
    from graphkiln import ort

    proto = model(f"""(float[n] x, int64 rate) => (float[n] y) {{
        text = Cast <to = 8> (x) made_elsewhere = Cast <to = 1> (text)
        usual = Constant <value = int64 {{16000}}> () is_usual = Equal(rate, usual)
        z = If(is_usual) <then_branch = a () => (float[n] p) {{ p = Neg({captured}) }},
                          else_branch = b () => (float[n] q) {{ q = Relu({captured}) }}>
        y = Add(z, z) }}""")
    session = ort.session(proto, target=target)
    for rate, want in [(16000, [-2, 4]), (8000, [2, 0])]:
        assert run(session, [np.float32([1, -2]), np.array(rate)])[0].tolist() == want


def test_options_and_errors(target, bert_path, bert_data):
    import graphkiln

    inputs, (want, _) = bert_data
    session = graphkiln.ort.session(bert_path, target=target, precision="bf16")
    assert 1e-4 < abs(session.run(None, inputs)[0] - want).max() < 0.2
    with pytest.raises(Exception, match="index 999 is out of range"):
        session.run(None, inputs | {"input_ids": inputs["input_ids"] * 0 + 999})
    assert abs(session.run(None, inputs)[0] - want).max() < 0.2
    with pytest.raises(graphkiln.InputError, match="fp17"):
        graphkiln.ort.session(bert_path, precision="fp17")


def test_session_options_are_used_again_without_the_last_sessions_choices(target):
    from graphkiln import ort

    proto, options = model(NOISE), alone()
    results = [
        run(ort.session(proto, sess_options=options, target=target, **chosen), [np.float32([1])])
        for chosen in ({"seed": 1}, {"seed": 2}, {"seed": 1}, {})
    ]
    assert [y == results[0] for y in results] == [True, False, True, False]


def test_terminate_ends_a_run_within_a_part(target):
    from graphkiln import ort

    session, options = (
        ort.session(model(NEGATIONS), alone(), target=target),
        onnxruntime.RunOptions(),
    )
    feed = {"x": np.float32([1]), "count": np.array(2**62)}
    threading.Timer(0.1, setattr, [options, "terminate", True]).start()
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
        session.run(None, feed, options)
    options.terminate = False
    assert session.run(None, feed | {"count": np.array(3)}, options)[0] == -1


@pytest.mark.targets("cpu")
def test_the_installed_library_needs_no_python_package(target, prefix, bert_path):
    (library,) = prefix.rglob("libgraphkiln_ort.so")
    script = f"""import onnxruntime as rt
rt.register_execution_provider_library("graphkiln", "{library}")
options = rt.SessionOptions()
ours = [x for x in rt.get_ep_devices() if x.ep_vendor == "Graphkiln"]
options.add_provider_for_devices(ours, {{"target": "{target}"}})
session = rt.InferenceSession("{bert_path}", options)
outputs = session.run(None, {{x.name: [[1, 1]] for x in session.get_inputs()}})
print(session.get_providers()[0], outputs[1].shape)
"""
    assert execute(sys.executable, "-c", script).startswith("GraphkilnExecutionProvider (1, ")


@pytest.mark.targets("cpu")
def test_a_missing_extra_says_what_to_install(target):
    script = """import sys, graphkiln
sys.modules["onnxruntime"] = None
try:
    graphkiln.ort
except ImportError as error:
    print(error)"""
    assert "pip install 'graphkiln[ort]'" in execute(sys.executable, "-c", script)
