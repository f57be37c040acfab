"""Under --fp16, a value that overflows is kept in float32, and no wrong result comes back."""

import json

import decoders
import hybrids
import numpy as np
import onnx
import pytest
from harness import CASES, model, normal, onnxruntime_outputs, read_tensors, relative_error
from test_generate import check_steps, generate, words_for
from test_quantize import samples_in

WARNING = "overflows float16"
X = np.abs(normal(4, 16)) + np.float32(1)
# Each sum of X @ LOUD lies between 1e5 and 4e5 in magnitude, with signs that alternate.
LOUD = np.float32((1 + np.abs(normal(16, 16)) / 4) * 5000 * (-1) ** np.arange(16))
# Each makes y of `small`, which is of the order of 1 as written and infinite in float16.
ABSORBERS = {
    "clip": "y = Clip(small, low, high)",
    "tanh": "y = Tanh(small)",
    "sigmoid": "y = Sigmoid(small)",
    "divisor": "y = Div(x, small)",
    "comparison": "b = Less(small, high) y = Cast <to = 1> (b)",
    "argmax": "i = ArgMax <axis = 1> (small) y = Cast <to = 1> (i)",
    "index": "i = Cast <to = 7> (small) y = Gather <axis = 1> (x, i)",
    "hidden by IsNaN": "s = Softmax(small) bad = IsNaN(s) y = Where(bad, high, s)",
}
# The cpu target narrows only weights. Its results must be as right, but need no mending.
narrows_activations = pytest.mark.targets("ref", "emulated", "gpu")


def warnings_due(engine):
    return int(engine.target != "cpu")


def run(engine, proto, inputs, *flags):
    """The first output, and what the driver said."""
    folder = engine.inputs(inputs)
    words = engine.save(proto), "--inputs", folder, "--outputs", folder, *flags
    said = engine("run", *words).stderr
    return read_tensors(folder, "output")[0], said


def check_mended(engine, proto, inputs, node):
    got, said = run(engine, proto, inputs, "--fp16")
    assert relative_error(got, onnxruntime_outputs(proto, inputs)[0]) < 3e-3
    assert said.count(WARNING) == warnings_due(engine)
    assert said.count(f"that makes '{node}' {WARNING}") == warnings_due(engine)


def loud_layer(rest="y = Tanh(small)"):
    return model(
        f"""(float[n, 16] x) => (y) {{
        big = MatMul(x, loud) small = MatMul(big, quiet) {rest} }}""",
        loud=LOUD,
        quiet=np.eye(16, dtype=np.float32) / 2**16,
        low=np.float32(-3),
        high=np.float32(2.9),
    )


@pytest.mark.parametrize("kind", ABSORBERS)
def test_an_infinity_is_seen_though_the_outputs_stay_finite(engine, kind):
    proto = model(
        f"""(float[n, 16] x) => (y) {{
        big = MatMul(x, loud) small = Mul(big, tiny) {ABSORBERS[kind]} }}""",
        loud=LOUD,
        tiny=np.float32([2**-16] * 16),
        low=np.float32(-3),
        high=np.float32(2.9),
    )
    check_mended(engine, proto, [X], "big")


def test_a_sum_that_overflows_between_two_products(engine):
    proto = model(
        """(float[n, 16] x) => (y) {
        a = MatMul(x, v) b = MatMul(x, w) sum = Add(a, b) kept = Relu(sum) y = MatMul(kept, w) }""",
        v=np.eye(16, dtype=np.float32),
        w=np.eye(16, dtype=np.float32)[::-1].copy(),
    )
    got, said = run(engine, proto, [np.full((3, 16), 4e4, np.float32)], "--fp16")
    np.testing.assert_array_equal(got, 8e4)
    assert said.count(f"'sum' {WARNING}") == warnings_due(engine)


def test_a_key_that_overflows_is_not_taken_for_a_hidden_one(engine):
    """The second key's score would be -inf, where it is about -1."""
    proto = model(
        """(float[1, 1, s, 64] x, float[1, 1, 1, 64] q) => (y) {
        k = MatMul(x, loud) y = Attention <scale = 1e-5> (q, k, x) }""",
        opset=23,
        loud=np.eye(64, dtype=np.float32) * 1000,
    )
    x, q = normal(1, 1, 2, 64), -np.ones((1, 1, 1, 64), np.float32)
    x[0, 0, 1, 0] = 100
    check_mended(engine, proto, [x, q], "k")


def test_an_overflow_that_max_pooling_would_drop(engine):
    proto = model(
        """(float[n, 16, 4, 4] x) => (y) {
        big = Conv(x, loud) small = Conv(big, quiet)
        y = MaxPool <kernel_shape = [2, 2]> (small) }""",
        loud=np.full((16, 16, 1, 1), -100, np.float32),
        quiet=np.full((16, 16, 1, 1), 2**-14, np.float32),
    )
    x = np.full((1, 16, 4, 4), 40, np.float32)
    x[0, :, 1, 1] = 50
    check_mended(engine, proto, [x], "big")


@narrows_activations
def test_an_input_that_does_not_fit(engine):
    proto = model(
        "(float[n, 16] x) => (y) { h = MatMul(x, w) y = Tanh(h) }", w=normal(16, 16) / 1e3
    )
    x = normal(3, 16) * 100
    x[1, 2] = 7e4
    got, said = run(engine, proto, [x], "--fp16")
    assert relative_error(got, onnxruntime_outputs(proto, [x])[0]) < 1e-5
    assert f"'h' {WARNING}" in said


@pytest.mark.parametrize("size", [4, 64], ids=["folded", "made at load"])
@pytest.mark.parametrize("use", ["h = MatMul(x, w)", "p = MatMul(x, one) h = Mul(p, w)"])
def test_weights_that_do_not_fit(engine, use, size):
    w = normal(size, size)
    w[1, 2] = 2e5
    proto = model(
        f"(float[{size}, {size}] x) => (y) {{ {use} y = Tanh(h) }}",
        w=w,
        one=np.eye(size, dtype=np.float32),
    )
    x = normal(size, size)
    x[:, 1:3] = 2**-18
    want = onnxruntime_outputs(proto, [x])[0]
    np.testing.assert_allclose(run(engine, proto, [x], "--fp16")[0], want, atol=5e-3)


def test_a_divisor_that_is_too_small(engine):
    proto = model(
        "(float[n, 16] x) => (y) { h = MatMul(x, w) y = Div(one, h) }",
        w=np.eye(16, dtype=np.float32) / 2**14,
        one=np.float32(1),
    )
    check_mended(engine, proto, [X / 2**13], "h")


@pytest.mark.parametrize(
    "masking", ["Where(seen, scores, never)", "Add(scores, mask)"], ids=["select", "add"]
)
def test_the_infinities_of_a_mask_cost_nothing(engine, masking):
    proto = model(
        f"""(float[4, 16] x, bool[4, 16] seen, float[4, 16] mask) => (y) {{
        scores = MatMul(x, w) hidden = {masking} y = Softmax(hidden) }}""",
        w=normal(16, 16) / 4,
        never=np.float32(-np.inf),
    )
    seen = np.tri(4, 16, 3, dtype=bool)
    inputs = [X, seen, np.where(seen, 0, -np.inf).astype(np.float32)]
    got, said = run(engine, proto, inputs, "--fp16", "--log-level", "debug")
    assert 1e-6 < relative_error(got, onnxruntime_outputs(proto, inputs)[0]) < 3e-3
    assert "float16" not in said


def test_an_infinite_input_widens_nothing(engine):
    proto = model("(float[n, 16] x) => (y) { y = MatMul(x, w) }", w=np.abs(normal(16, 16)))
    x = X.copy()
    x[1, 3] = np.inf
    got, said = run(engine, proto, [x], "--fp16")
    np.testing.assert_allclose(got, onnxruntime_outputs(proto, [x])[0], rtol=3e-3)
    assert WARNING not in said


def test_many_layers_are_mended_at_once_and_stay_so(engine):
    body = " ".join(f"p{i} = MatMul(x{i}, w) x{i + 1} = Add(x{i}, p{i})" for i in range(8))
    proto = model(
        f"(float[n, 16] x0) => (y) {{ {body} y = LayerNormalization(x8, one) }}",
        w=np.eye(16, dtype=np.float32) * 9,
        one=np.ones(16, np.float32),
    )
    inputs = [[normal(rows, 16) * scale] for rows, scale in [(2, 1e-4), (3, 1), (5, 1), (2, 1e-4)]]
    case = engine.case(proto, [(x, onnxruntime_outputs(proto, x)) for x in inputs])
    said = engine("test", case, "--fp16", "--atol", 2e-2, "--log-level", "debug").stderr
    assert said.count(WARNING) == said.count("repeated in float32") == warnings_due(engine)


def test_a_loop_that_overflows_in_a_later_turn(engine):
    proto = model(
        """(float[n, 16] x, int64 turns) => (y) { y = Loop(turns, yes, x) <body = body
            (int64 i, bool go, float[n, 16] a) => (bool on, float[n, 16] b) {
            on = Identity(go) b = MatMul(a, w) }> }""",
        yes=True,
        w=np.eye(16, dtype=np.float32) * 16,
    )
    check_mended(engine, proto, [X, np.array(6)], "b")


@narrows_activations
def test_a_saved_program_keeps_what_it_has_learnt(engine, tmp_path):
    proto, saved = loud_layer(), tmp_path / "saved.kiln"
    words = engine.save(proto), "--fp16", "--inputs", engine.inputs([X]), "-o", saved
    assert WARNING in engine("compile", *words).stderr
    got, said = run(engine, saved, [X], "--no-overflow-check")
    assert relative_error(got, onnxruntime_outputs(proto, [X])[0]) < 3e-3
    assert WARNING not in said


def test_samples_only_add_to_what_stays_wide(engine, tmp_path):
    proto = loud_layer()
    want = onnxruntime_outputs(proto, [X])[0]
    for name, scale, warnings in [("large", 1 / 8, 0), ("small", 1 / 1000, 1)]:
        (tmp_path / name).mkdir()
        samples = samples_in(tmp_path / name, [{"x": X * np.float32(scale)}])
        got, said = run(engine, proto, [X], "--fp16", "--calibration", samples)
        assert relative_error(got, want) < 3e-3
        assert said.count(WARNING) == warnings * warnings_due(engine)


@narrows_activations
def test_the_check_can_be_switched_off(engine):
    got, said = run(engine, loud_layer("y = Neg(small)"), [X], "--fp16", "--no-overflow-check")
    assert not np.isfinite(got).any()
    assert WARNING not in said


def test_a_float16_file_overflows_as_it_is_written(engine):
    proto = model("(float16[n, 16] x) => (y) { y = MatMul(x, loud) }", loud=np.float16(LOUD))
    got, said = run(engine, proto, [np.float16(X)], "--fp16")
    assert np.isinf(got).all()
    assert WARNING not in said


@pytest.mark.targets("cpu", "emulated", "gpu")
@pytest.mark.parametrize("name", ["bert_dynamo", "resnet_legacy"])
def test_the_check_adds_no_launch_and_no_run(engine, name):
    case = CASES / "models" / name
    words = case / "model.onnx", "--fp16", "--inputs", case / "test_data_set_0"
    flags = ["--use", "matmul=ours"]
    checked = engine.launches(*words, *flags)
    unchecked = engine.launches(*words, *flags, "--no-overflow-check")
    assert sum(checked.values()) == sum(unchecked.values())
    assert "repeated" not in engine("run", *words, "--log-level", "debug").stderr


@pytest.mark.parametrize("prompt", [[4, 9], [4, 9, 2, 7, 1, 3]], ids=["later", "in the prompt"])
def test_generation_reads_its_text_again(engine, prompt):
    """The value at the fifth position overflows, on its way into the KV cache."""
    proto = decoders.masked_decoder("sliced triangle")
    weights = {x.name: onnx.numpy_helper.to_array(x).copy() for x in proto.graph.initializer}
    weights["places"][:, 0] = weights["table"][:, 0] = weights["wk"][0] = 0
    weights["places"][4, 0], weights["wv"][0, 0] = 4, 5e4
    weights["head"][0] /= 5e4
    for tensor in proto.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    words = engine.save(proto), *words_for([prompt]), "-n", 7, "--fp16", "--json"
    result = engine("generate", *words, "--outputs", engine.folder)
    report = json.loads(result.stdout) | {"logits": read_tensors(engine.folder, "output")[0]}
    check_steps(report, [prompt], decoders.without_cache(proto), 0.01)
    assert result.stderr.count(WARNING) == warnings_due(engine)
    # Without logits to keep, a GPU takes steps ahead of the host.
    assert json.loads(engine("generate", *words).stdout)["tokens"] == report["tokens"]


@pytest.mark.slow("emulated")
def test_generation_makes_its_states_again(engine):
    """The attention's values overflow, after the first layer has replaced its states."""
    proto, prompts = hybrids.with_operators(), hybrids.prompts_of(6, 2)
    weights = {x.name: onnx.numpy_helper.to_array(x).copy() for x in proto.graph.initializer}
    weights["wv"][:, 0] = 5e4 * np.sign(weights["wv"][:, 0])
    weights["head"][0] /= 5e5
    for tensor in proto.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    report = generate(engine, proto, prompts, "-n", 4, "--fp16")
    check_steps(report, prompts, hybrids.token_by_token(proto), 0.01)
    assert (WARNING in report["messages"]) == bool(warnings_due(engine))
