"""Attention from each of its spellings, against NumPy in float64."""

import numpy as np
import pytest
from harness import FLOATS, model, normal, onnxruntime_outputs

TOLERANCES = {"float": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
# Each side of the kernel's tiles. The last give a block several tiles.
LENGTHS = [(1, 1), (2, 7), (1, 64), (2, 65), (1, 129)]
GPU_LENGTHS = [(3, 127), (2, 192), (2, 193), (1, 257), (70, 128), (40, 384), (36, 511), (1, 1500)]


def lengths_for(engine):
    return LENGTHS + (GPU_LENGTHS if engine.target == "gpu" else [])


def attention(q, k, v, bias=0.0):
    """Takes [batch, heads, length, size]. A row with no visible key gives zeros."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + bias
    weights = np.exp(scores - scores.max(3, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(3, keepdims=True), 1e-300) @ v


def padding(batch, length):
    """Rows that keep all keys, the first ones, the last ones, and a random few."""
    keys = np.arange(length)
    rows = [
        keys >= 0,
        keys <= length // 3,
        keys >= length * 2 // 3,
        (normal(length) > 0) | (keys == length // 2),
    ]
    return np.stack([rows[(i + length) % 4] for i in range(batch)])


@pytest.mark.parametrize("kind", FLOATS)
@pytest.mark.parametrize("mask", ["none", "lengths", "keys"])
def test_microsoft_attention_with_weights_as_inputs(engine, kind, mask):
    dtype, heads, size, width = FLOATS[kind], 4, 32, 48
    declared = {"none": "", "lengths": ", int32[b] mask", "keys": ", int32[b, s] mask"}[mask]
    proto = model(f"""({kind}[b, s, {width}] x, {kind}[{width}, 384] w, {kind}[384] bias {declared}) => (y) {{
        y = com.microsoft.Attention <num_heads = {heads}> (x, w, bias {declared and ", mask"}) }}""")
    w, bias = (normal(width, 384) / 7).astype(dtype), normal(384, dtype=dtype)
    data_sets = []
    for batch, length in lengths_for(engine):
        x = normal(batch, length, width, dtype=dtype)
        counts = np.int32(1 + np.arange(batch) * 37 % length)
        kept = {
            "none": np.ones((batch, length), bool),
            "lengths": np.arange(length) < counts[:, None],
            "keys": padding(batch, length),
        }[mask]
        packed = (x.astype(np.float64) @ w.astype(np.float64) + bias.astype(np.float64)).astype(
            dtype
        )
        q, k, v = packed.reshape(batch, length, 3, heads, size).transpose(2, 0, 3, 1, 4)
        y = (
            attention(q, k, v, np.where(kept, 0, -10000.0)[:, None, None])
            .swapaxes(1, 2)
            .reshape(batch, length, -1)
        )
        given = {"none": [], "lengths": [counts], "keys": [np.int32(kept)]}[mask]
        data_sets.append(([x, w, bias, *given], [y.astype(dtype)]))
    engine.check(proto, data_sets, rtol=TOLERANCES[kind], atol=3 * TOLERANCES[kind])


@pytest.mark.parametrize(
    ("kind", "size", "value_size"),
    [
        ("float16", 8, 8),
        ("float16", 64, 64),
        ("float16", 80, 40),
        ("bfloat16", 128, 128),
        ("float16", 20, 20),
    ],
)
@pytest.mark.parametrize("causal", [0, 1])
def test_standard_attention_with_grouped_heads(engine, kind, size, value_size, causal):
    dtype = FLOATS[kind]
    proto = model(
        f"""({kind}[b, 4, s, {size}] q, {kind}[b, 2, t, {size}] k, {kind}[b, 2, t, {value_size}] v, bool[b, 1, 1, t] mask) => (y) {{
        y = Attention <is_causal = {causal}> (q, k, v, mask) }}""",
        opset=23,
    )
    data_sets = []
    for batch, queries, keys in [(b, n, n) for b, n in lengths_for(engine)] + [
        (2, 1, 70),
        (2, 70, 3),
        (1, 3, 0),
        (0, 2, 2),
    ]:
        # Later keys are larger, so that the running maximum has to rise.
        q = (2 * normal(batch, 4, queries, size)).astype(dtype)
        k = (normal(batch, 2, keys, size, seed=1) * np.linspace(0.2, 3, keys)[:, None]).astype(
            dtype
        )
        v = normal(batch, 2, keys, value_size, dtype=dtype, seed=2)
        mask = (padding(batch, keys) if batch else np.ones((0, keys), bool))[:, None, None]
        kept = mask & (np.tri(queries, keys, dtype=bool) | (not causal))
        data_sets.append(
            ([q, k, v, mask], [attention(q, k, v, np.where(kept, 0, -np.inf)).astype(dtype)])
        )
    engine.check(proto, data_sets, rtol=TOLERANCES[kind], atol=TOLERANCES[kind])


SPELLED = """(float[b, 2, s, 16] q, float[b, 2, s, 16] k, float[b, 2, s, 16] v, bool[b, 1, 1, s] kept) => (y) {{
    turned = Transpose <perm = [0, 1, 3, 2]> (k)
    {scores}
    weights = Softmax(scores)
    y = MatMul(weights, v) }}"""
SCORES = {
    "divided": "p = MatMul(q, turned) u = Div(p, four) m = Where(kept, zero, lowest) scores = Add(u, m)",
    "mask first": "p = MatMul(q, turned) u = Mul(quarter, p) m = Where(kept, zero, lowest) scores = Add(m, u)",
    "scaled last": "p = MatMul(q, turned) m = Where(kept, zero, lowest) u = Add(p, m) scores = Mul(u, quarter)",
    "filled": "u = Mul(q, quarter) p = MatMul(u, turned) scores = Where(kept, p, lowest)",
}


@pytest.mark.parametrize("spelling", SCORES)
def test_spelled_attention_is_recognised_and_keeps_its_meaning(engine, spelling):
    numbers = {"four": 4, "quarter": 0.25, "zero": 0, "lowest": np.finfo(np.float32).min}
    proto = model(
        SPELLED.format(scores=SCORES[spelling]),
        **{name: np.float32(x) for name, x in numbers.items()},
    )
    kept = padding(3, 70)
    kept[2] = False  # The lowest float is finite, so this row takes the mean of the values.
    inputs = [*(normal(3, 2, 70, 16, seed=seed) for seed in range(3)), kept[:, None, None]]
    data_sets = [(inputs, onnxruntime_outputs(proto, inputs))]
    engine.check(proto, data_sets)
    engine.check(proto, data_sets, "--fp16", rtol=4e-3, atol=4e-3)
    if engine.target != "ref":
        assert engine.launches(proto, "--fp16")["attention_bias"] == 1


def test_hidden_rows_are_nan_without_a_guard(engine):
    numbers = {"four": 4, "zero": 0, "lowest": -np.inf}
    proto = model(
        SPELLED.format(scores=SCORES["divided"]),
        **{name: np.float32(x) for name, x in numbers.items()},
    )
    inputs = [
        *(normal(2, 2, 5, 16, seed=seed) for seed in range(3)),
        np.arange(10).reshape(2, 1, 1, 5) < 3,
    ]
    (y,) = engine.run(proto, inputs, "--fp16")
    assert np.isfinite(y[0]).all()
    assert np.isnan(y[1]).all()
