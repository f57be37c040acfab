"""Attention is recognised by what it computes, and where it is not, `perf` says why."""

import json

import numpy as np
import pytest
from attention_oracle import padding
from harness import FLOATS, IS_TURING, model, normal, onnxruntime_outputs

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
    precision = ["--fp16"] * IS_TURING  # It fuses no other.
    report = engine("perf", engine.save(proto), "--json", "-n", 1, *precision, *flags)
    return json.loads(report.stdout)["unfused"]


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


def exact_attention(logits, v):
    weights = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(-1, keepdims=True) @ v.astype(np.float64)


def masked_by(kind, steps, mask="bool[b, 1, 1, t]", **numbers):
    operands = f"{kind}[b, 2, s, 8] q, {kind}[b, 2, 8, t] k, {kind}[b, 2, t, 8] v, {mask} m"
    text = f"({operands}) => (y) {{ p = MatMul(q, k) {steps} w = Softmax(x) y = MatMul(w, v) }}"
    return model(text, **{name: FLOATS[kind].type(x) for name, x in numbers.items()})


def small_integers(*shape, dtype, seed):
    return np.round(normal(*shape, seed=seed)).astype(dtype)


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_fill_replaces_a_score_that_is_nan(engine, kind):
    dtype, kept = FLOATS[kind], (np.arange(150) % 7 < 5).reshape(1, 1, 1, 150)
    q, k, v = (
        small_integers(1, 2, *shape, dtype=dtype, seed=i)
        for i, shape in enumerate([(70, 8), (8, 150), (150, 8)])
    )
    want = exact_attention(np.where(kept, np.float64(q) @ np.float64(k), -np.inf), v)
    k[..., ~kept.ravel()] = np.nan
    data_sets = [([q[:, :, :n], k, v, kept], [want[:, :, :n].astype(dtype)]) for n in (70, 1)]
    proto = masked_by(kind, "x = Where(m, p, never)", never=-np.inf)
    engine.check(proto, data_sets, rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_guard_gives_zeros_for_a_row_that_is_nan(engine, kind):
    proto = model(
        f"""({kind}[b, s, 8] q, {kind}[b, 8, t] k, {kind}[b, t, 8] v) => (y) {{ p = MatMul(q, k)
            w = Softmax(p) bad = IsNaN(w) g = Where(bad, zero, w) y = MatMul(g, v) }}""",
        zero=FLOATS[kind].type(0),
    )
    data_sets = []
    for queries, keys in [(70, 150), (1, 150), (2, 1100)]:
        q, k, v = (
            small_integers(2, *shape, dtype=FLOATS[kind], seed=i)
            for i, shape in enumerate([(queries, 8), (8, keys), (keys, 8)])
        )
        want = exact_attention(np.float64(q) @ np.float64(k), v).astype(q.dtype)
        q[1, -1, 3], want[1, -1] = np.nan, 0
        data_sets.append(([q, k, v], [want]))
    engine.check(proto, data_sets, rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("mask", ["b, 1, 1, t", "b, 1, s, t"])
@pytest.mark.parametrize(("kind", "depth"), [("float16", -65504), ("bfloat16", -(2**14))])
def test_a_16_bit_mask_erases_the_scores_of_a_hidden_row(engine, kind, depth, mask):
    dtype, data_sets = FLOATS[kind], []
    for queries in (70, 1):
        q, k, v = (
            np.clip(small_integers(2, 2, *shape, dtype=np.float32, seed=i), -1, 1).astype(dtype)
            for i, shape in enumerate([(queries, 8), (8, 200), (200, 8)])
        )
        m = np.zeros((2, 1, queries if "s" in mask else 1, 200), dtype)
        m[0, ..., :140], m[1] = depth, depth
        want = exact_attention(np.float64(np.float32(q) @ np.float32(k) + np.float32(m)), v)
        want[1] = np.float64(v[1]).mean(1, keepdims=True)
        data_sets.append(([q, k, v, m], [want.astype(dtype)]))
    proto = masked_by(kind, "x = Add(p, m)", f"{kind}[{mask}]")
    engine.check(proto, data_sets, rtol=2e-2, atol=1e-2)


@pytest.mark.targets("cpu", "emulated", "gpu")
@pytest.mark.parametrize(
    "kind", [pytest.param("float", marks=pytest.mark.slow("emulated")), "float16"]
)
def test_a_finite_mask_hides_blocks_only_while_the_scores_are_small(engine, kind):
    if IS_TURING and kind == "float":
        pytest.skip("sm_75 fuses attention in float16 alone")
    dtype, length = FLOATS[kind], 1024
    q, k, v = (
        small_integers(1, 2, *shape, dtype=dtype, seed=i)
        for i, shape in enumerate([(length, 8), (8, length), (length, 8)])
    )
    m = np.where(np.arange(length) < 100, 0, -10000).astype(dtype).reshape(1, 1, 1, length)
    # In the second head, one hidden key outweighs its mask. The first never reads that key's value.
    q[0, 1, :, 0], k[0, 1, 0, 900] = 2, 8192
    want = exact_attention(np.float64(q) @ np.float64(k) + m, v)
    np.testing.assert_array_equal(want[0, 1, 5], v[0, 1, 900])
    v[0, 0, 900] = np.nan
    proto = masked_by(kind, "x = Add(p, m)", f"{kind}[b, 1, 1, t]")
    engine.check(proto, [([q, k, v, m], [want.astype(dtype)])], rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("infinite", ["key", "value"])
def test_float32_attention_takes_infinite_operands(engine, infinite):
    q, k, v = (normal(1, 2, *shape, seed=i) for i, shape in enumerate([(9, 8), (8, 70), (70, 8)]))
    q[..., 0] = 0.5 + np.abs(q[..., 0])
    if infinite == "key":
        k[..., 0, 5] = -np.inf
    else:
        v[..., 5, 0] = np.inf
    want = exact_attention(np.float64(q) @ np.float64(k), v).astype(np.float32)
    assert not np.isnan(want).any()
    kept = np.ones((1, 1, 1, 70), bool)
    engine.check(masked_by("float", "x = Where(m, p, low)", low=-1e4), [([q, k, v, kept], [want])])


def test_huge_scores_pick_their_best_key_in_16_bits(engine):
    q, k = np.zeros((2, 1, 2, 128, 8), np.float32)
    q[..., 0], k[..., 0] = 1e7 * (1 + np.arange(128) / 128), 1e6 * (np.arange(128) == 77)
    v = normal(1, 2, 128, 8)
    inputs = [x.astype(FLOATS["bfloat16"]) for x in (q, k.swapaxes(2, 3), v)]
    want = np.broadcast_to(inputs[2][:, :, 77:78], v.shape)
    proto = masked_by("bfloat16", "x = Where(m, p, never)", never=-np.inf)
    engine.check(proto, [([*inputs, np.ones((1, 1, 1, 128), bool)], [want])])


@pytest.mark.parametrize("heads", ["0", "h"])
def test_there_may_be_no_heads(engine, heads):
    operands = f"float[2, {heads}, 3, 8] q, float[2, {heads}, 8, 7] k, float[2, h, 7, 8] v"
    proto = model(f"({operands}) => (y) {{ p = MatMul(q, k) w = Softmax(p) y = MatMul(w, v) }}")
    inputs = [normal(2, 0, 3, 8), normal(2, 0, 8, 7), normal(2, 0, 7, 8)]
    engine.check(proto, [(inputs, [normal(2, 0, 3, 8)])])
