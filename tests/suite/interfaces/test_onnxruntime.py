"""graphkiln.onnxruntime, beside the package for which it stands in."""

import queue
import subprocess
import sys
import threading

import graphkiln
import graphkiln.onnxruntime as ours
import numpy as np
import onnx
import onnxruntime as theirs
import pytest
from graphkiln.onnxruntime.capi import onnxruntime_pybind11_state as errors
from harness import NEGATIONS, NOISE, model, normal

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
on_devices = pytest.mark.targets("cpu", "gpu")
STEP = model(
    """(float[batch, 2] x, float[batch, 2] state, float[1] gain)
    => (float[rows, 2] y, float[batch, ?] next, seq(float) both) {
        y = Mul(x, gain) next = Sub(x, state) both = SequenceConstruct(x, y) }""",
    gain=np.float32([2]),
)
X, STATE = normal(3, 2), normal(3, 2, seed=1)
FEED = {"x": X, "state": STATE}


def session(proto=STEP, options=None, target="cpu"):
    providers = [CUDA, CPU] if target == "gpu" else [CPU]
    return ours.InferenceSession(proto.SerializeToString(), options, providers)


def test_a_model_is_described_as_onnx_runtime_does(bert_path):
    proto = onnx.ModelProto()
    proto.CopyFrom(STEP)
    proto.producer_name, proto.model_version = "me", 7
    onnx.helper.set_model_props(proto, {"character": "a\n字"})

    def described(module, source):
        own = module.InferenceSession(source, providers=[CPU])
        values = own.get_inputs() + own.get_overridable_initializers() + own.get_outputs()[:2]
        meta = own.get_modelmeta()
        return (
            [(x.name, x.type, x.shape) for x in values if x.name != "next"],
            [x.type for x in own.get_outputs()],
            (meta.producer_name, meta.graph_name, meta.custom_metadata_map),
            (own.get_providers(), own.get_provider_options()),
        )

    for source in (proto.SerializeToString(), bert_path):
        assert described(ours, source) == described(theirs, source)
    assert session(proto).get_modelmeta().version == 7


@on_devices
def test_a_run_gives_the_outputs_that_are_named(target):
    own = session(target=target)
    assert own.get_providers()[0] == (CUDA if target == "gpu" else CPU)
    y, _, both = own.run(None, FEED)
    np.testing.assert_array_equal([y, *both], [2 * X, X, 2 * X])
    feed = {"x": X.tolist(), "state": ours.OrtValue.ortvalue_from_numpy(STATE), "gain": [3]}
    np.testing.assert_array_equal(own.run(["next", "y"], feed), [X - STATE, 3 * X])
    (value,) = own.run_with_ort_values(["y"], FEED)
    assert (value.shape(), value.data_type(), value.element_type()) == ([3, 2], "tensor(float)", 1)
    answers = queue.Queue()
    own.run_async(["y"], FEED, lambda *answer: answers.put(answer), "mine")
    (y,), *rest = answers.get(timeout=60)
    assert (y.tolist(), rest) == ((2 * X).tolist(), ["mine", ""])


@on_devices
def test_bound_buffers_are_used_in_place_even_as_input_and_output(target):
    own, device = session(target=target), "cuda" if target == "gpu" else "cpu"
    binding, y = own.io_binding(), np.zeros_like(X)
    x, state = (ours.OrtValue.ortvalue_from_numpy(a.copy(), device) for a in (X, STATE))
    binding.bind_input("x", device, 0, np.float32, X.shape, x.data_ptr())
    binding.bind_ortvalue_input("state", state)
    binding.bind_ortvalue_output("next", state)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    own.run_with_iobinding(binding)
    first = binding.copy_outputs_to_cpu()
    x.update_inplace(3 * X)
    own.run_with_iobinding(binding)
    np.testing.assert_array_equal(first, [X - STATE, 2 * X])
    np.testing.assert_array_equal([state.numpy(), y], [3 * X - (X - STATE), 6 * X])

    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", device)
    own.run_with_iobinding(binding)
    (made,) = binding.get_outputs()
    assert (made.device_name(), made.numpy().tolist()) == (device, (2 * X).tolist())


@on_devices
def test_terminate_ends_a_run_from_another_thread(target):
    own, options = session(model(NEGATIONS), target=target), ours.RunOptions()
    threading.Timer(0.1, setattr, [options, "terminate", True]).start()
    with pytest.raises(errors.Fail, match="terminate"):
        own.run(None, {"x": [1], "count": 2**62}, options)
    options.terminate = False
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert own.run(None, {"x": [1], "count": 3}, options)[0] == -1


def test_options_with_a_meaning_are_honoured():
    options = ours.SessionOptions()
    options.graph_optimization_level = ours.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")
    options.add_free_dimension_override_by_name("batch", 3)
    options.add_free_dimension_override_by_name("of_another_model", 1)
    assert session(options=options).get_inputs()[0].shape == [3, 2]
    options.intra_op_num_threads = 10**6
    with pytest.raises(errors.InvalidArgument, match="threads"):
        session(options=options)
    providers = [("GraphkilnExecutionProvider", {"fixed_dims": {"batch": 5}})]
    fixed = ours.InferenceSession(STEP.SerializeToString(), providers=providers)
    assert fixed.get_outputs()[0].shape == [5, 2]


def test_the_rest_is_refused_by_name():
    options = ours.SessionOptions()
    with pytest.raises(errors.NotImplemented, match="register_custom_ops_library"):
        options.register_custom_ops_library("libmine.so")
    with pytest.raises(errors.NotImplemented, match="set_denormal_as_zero"):
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(AttributeError, match="intra_op_threads"):
        options.intra_op_threads = 1
    options.optimized_model_filepath = "fast.onnx"
    with pytest.raises(errors.NotImplemented, match="optimized_model_filepath"):
        session(options=options)
    with pytest.raises(AttributeError, match=r"Graphkiln .* 'SparseTensor'"):
        _ = ours.SparseTensor
    with pytest.raises(errors.InvalidArgument, match="this module's SessionOptions"):
        session(options=theirs.SessionOptions())


def test_a_provider_that_is_missing_is_passed_over_with_a_warning():
    source, providers = STEP.SerializeToString(), ["CoreMLExecutionProvider", CPU]
    with pytest.warns(UserWarning, match="CoreML"):
        assert ours.InferenceSession(source, providers=providers).get_providers() == [CPU]
    options = ours.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(errors.Fail, match="fallback"):
        ours.InferenceSession(source, options, providers)


def test_errors_have_onnx_runtimes_types(tmp_path):
    with pytest.raises(errors.NoSuchFile):
        ours.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        ours.InferenceSession(b"no model")
    with pytest.raises(errors.InvalidGraph, match="Unheard"):
        session(model("(float[1] x) => (y) { y = example.Unheard(x) }"))
    for names, feed in [(["z"], FEED), (None, {"x": X}), (None, FEED | {"x": np.float64(X)})]:
        with pytest.raises(errors.InvalidArgument):
            session().run(names, feed)


PROGRAM = """import importlib.metadata, multiprocessing, sys
{start}
import onnxruntime
errors = onnxruntime.capi.onnxruntime_pybind11_state
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
assert InvalidArgument is errors.InvalidArgument

def draw(_):
    session = onnxruntime.InferenceSession("noise.onnx", providers=["CPUExecutionProvider"])
    return type(session).__module__.split(".")[0], session.run(None, {{"x": [1]}})[0].item()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(draw(0), *pool.map(draw, [0]), sys.argv[1:])
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    assert "pybind11_state" not in open("/proc/self/maps").read()
"""
INSTALL = """if __name__ == "__main__":
    import graphkiln.onnxruntime
    graphkiln.onnxruntime.install(seed=7)
    graphkiln.onnxruntime.install()"""


@pytest.mark.parametrize(
    ("runner", "start"),
    [(["-m", "graphkiln.onnxruntime", "--set", "seed=7"], ""), ([], INSTALL)],
    ids=["runner", "install"],
)
def test_an_unchanged_program_and_its_workers_get_graphkiln(runner, start, tmp_path):
    onnx.save(proto := model(NOISE), tmp_path / "noise.onnx")
    drawn = graphkiln.compile(proto, seed=7, target="cpu").run({"x": [1]})["y"].item()
    (tmp_path / "program.py").write_text(PROGRAM.format(start=start))
    line = [sys.executable, *runner, "program.py", "--set", "-m", "--", "a"]
    result = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout == 2 * f"('graphkiln', {drawn}) " + "['--set', '-m', '--', 'a']\n"
    assert result.stderr.count("stands in for onnxruntime") == 1


def test_it_is_too_late_to_install_once_onnx_runtime_is_imported():
    with pytest.raises(graphkiln.InputError, match="imported already"):
        ours.install()
