"""Attention is recognised by what it computes, and where it is not, `perf` says why."""

import json

import numpy as np
import pytest
from attention_oracle import padding
from harness import model, normal, onnxruntime_outputs

NUMBERS = {
    "four": 4,
    "quarter": 0.25,
    "zero": 0,
    "cap": 1.5,
    "low": -1e4,
    "lowest": np.finfo(np.float32).min,
    "never": -np.inf,
}
MASKED = "m = Where(kept, zero, lowest) scores = Add(u, m)"
SCORES = {
    "divided": f"p = MatMul(q, turned) u = Div(p, four) {MASKED}",
    "mask first": "p = MatMul(q, turned) m = Where(kept, zero, lowest) scores = Add(m, p)",
    "scaled last": """p = MatMul(q, turned) m = Where(kept, zero, lowest) u = Add(p, m)
        scores = Mul(u, quarter)""",
    "filled": "u = Mul(q, quarter) p = MatMul(u, turned) scores = Where(kept, p, lowest)",
    "softly filled": "p = MatMul(q, turned) scores = Where(kept, p, low)",
    "capped": f"p = MatMul(q, turned) d = Div(p, four) t = Tanh(d) u = Mul(t, cap) {MASKED}",
    "clamped": """p = MatMul(q, turned) m = Where(kept, zero, never) u = Add(p, m)
        scores = Max(u, lowest)""",
    "heads in the batch": f"""flat_q = Reshape(q, flat) flat_k = Reshape(k, flat)
        flat_turned = Transpose <perm = [0, 2, 1]> (flat_k) p = MatMul(flat_q, flat_turned)
        u = Reshape(p, square) {MASKED}""",
}


def spelled(scores, weights="weights = Softmax(scores)", outputs="y", size=16):
    operands = ", ".join(f"float[b, 2, 70, {size}] {name}" for name in "qkv")
    text = f"""({operands}, bool[b, 1, 1, 70] kept) => ({outputs}) {{
        turned = Transpose <perm = [0, 1, 3, 2]> (k) {scores} {weights} y = MatMul(weights, v) }}"""
    numbers = {name: np.float32(x) for name, x in NUMBERS.items()}
    return model(text, flat=[-1, 70, size], square=[-1, 2, 70, 70], **numbers)


def inputs_with_a_hidden_row():
    kept = padding(2, 70)
    kept[1] = False
    return [*(normal(2, 2, 70, 16, seed=seed) / 2 for seed in range(3)), kept[:, None, None]]


def unfused(engine, proto, *flags):
    return json.loads(engine("perf", engine.save(proto), "--json", "-n", 1, *flags).stdout)[
        "unfused"
    ]


@pytest.mark.parametrize("spelling", SCORES)
def test_a_spelling_is_fused_and_keeps_its_answer_for_a_hidden_row(engine, spelling):
    proto, inputs = spelled(SCORES[spelling]), inputs_with_a_hidden_row()
    data_sets = [(inputs, onnxruntime_outputs(proto, inputs))]
    engine.check(proto, data_sets)
    engine.check(proto, data_sets, "--fp16", rtol=4e-3, atol=4e-3)
    assert engine.command("read", engine.save(proto), "-O").stdout.count("= attention") == 1


@pytest.mark.parametrize("flags", [[], ["--fp16"]], ids=str)
def test_hidden_rows_are_nan_without_a_guard(engine, flags):
    proto = spelled("p = MatMul(q, turned) scores = Where(kept, p, never)")
    (y,) = engine.run(proto, inputs_with_a_hidden_row(), *flags)
    assert np.isfinite(y[0]).all()
    assert np.isnan(y[1]).all()


@pytest.mark.parametrize("tested", ["Identity(w)", "Cast <to = 11> (w)"])
def test_a_guard_gives_zeros_in_whichever_type_it_tests(engine, tested):
    guard = f"w = Softmax(scores) t = {tested} bad = IsNaN(t) weights = Where(bad, zero, w)"
    proto = spelled("p = MatMul(q, turned) scores = Where(kept, p, never)", guard)
    inputs = inputs_with_a_hidden_row()
    engine.check_with_onnxruntime(proto, inputs)
    assert engine.command("read", engine.save(proto), "-O").stdout.count("= attention") == 1


PLAIN = "scores = MatMul(q, turned)"
UNFUSED = {
    "something else reads the weights": spelled(PLAIN, outputs="y, weights"),
    "something else reads the scores": spelled(PLAIN, outputs="y, scores"),
    "no scale, cap, bias or mask: abs": spelled("p = MatMul(q, turned) scores = Abs(p)"),
    "not over the keys alone": spelled(PLAIN, "weights = Softmax <axis = 2> (scores)"),
    "pass through sqrt": spelled(PLAIN, "w = Softmax(scores) weights = Sqrt(w)"),
    "the head size is 264": spelled(PLAIN, size=264),
}


@pytest.mark.targets("cpu", "emulated", "gpu")
@pytest.mark.parametrize("reason", UNFUSED)
def test_perf_says_why_a_softmax_is_not_fused(engine, reason):
    if engine.target == "cpu" and "head size" in reason:
        assert unfused(engine, UNFUSED[reason]) == []
        return
    (line,) = unfused(engine, UNFUSED[reason])
    assert line.startswith("Softmax node that makes 'w")
    assert reason in line


@pytest.mark.targets("cpu", "emulated", "gpu")
def test_perf_is_silent_on_what_is_fused(engine):
    path = engine.save(spelled(PLAIN))
    assert unfused(engine, path) == []
    report = engine("perf", path, "-n", 1, "--disable-pass", "recognise_attention").stdout
    assert (
        "not fused: Softmax node that makes 'weights': the pass recognise_attention is off"
        in report
    )
