"""Every tiling of the GPU's matmul is right at any size, with any operands and any epilogue."""

import math
import re

import numpy as np
import pytest
from harness import FLOATS, IS_TURING, model, normal

pytestmark = pytest.mark.targets("emulated", "gpu")

TILINGS = ["128x256s", "128x192s", "128x160s", "128x128", "128x96", "128x64"]
TILINGS += ["128x192se", "128x160se", "128x128se", "128x128e", "128x96e", "128x64e", "128x32e"]
TILINGS += ["128x128/2", "128x64/4", "64x96c", "64x64", "64x64c"]
TILINGS += ["64x32c", "64x64/4c", "64x32/2c", "64x32/4c"]
TILINGS += ["128x256m", "128x128m", "128x64m", "64x128m", "128x32m", "64x64m", "64x32m", "32x32m"]
EVERYDAY = ["128x256s", "64x64/4c", "128x128m"]
each_tiling = pytest.mark.parametrize(
    "tiling",
    [
        pytest.param(name, marks=[] if name in EVERYDAY else pytest.mark.slow("emulated"))
        for name in TILINGS
    ],
)
# One step of the result's type. TF32 rounds the operands instead, whose errors add up.
STEPS = {"float16": 2**-10, "bfloat16": 2**-7, "float": 2e-3}
HALF = np.float16


def wide(x):
    return x.astype(np.float64)


def weights(depth, columns, dtype=HALF, seed=0):
    return (normal(depth, columns, seed=seed) / depth**0.5).astype(dtype)


def coarse(x, step):
    """Sums of products of these are exact in float32, so every order rounds to the same float16."""
    return (np.round(x / step) * step).astype(HALF)


def rounded_product(x, w):
    return wide((wide(x) @ wide(w)).astype(HALF))


def linear(element, depth, columns, all_rows):
    dtype = FLOATS[element]
    w, b = weights(depth, columns, dtype), normal(columns, dtype=dtype)
    text = f"({element}[rows, {depth}] x) => (y) {{ y = Gemm(x, w, b) }}"
    inputs = [normal(rows, depth, dtype=dtype) for rows in all_rows]
    return model(text, w=w, b=b), [
        ([x], [(wide(x) @ wide(w) + wide(b)).astype(dtype)]) for x in inputs
    ]


def row_counts(target, tiling):
    """The last gives each block of a real card several tiles."""
    height = int(tiling.split("x")[0])
    return [1, height - 1, height + 1, 0, 263] + [40009] * (target == "gpu")


def test_every_tiling_is_listed_here(engine):
    proto = engine.save(linear("float16", 8, 8, [])[0])
    refusal = engine("params", proto, "--use", "matmul=best", status=2).stderr
    assert re.findall(r"\d+x[^,\]]+", refusal) == TILINGS


@each_tiling
def test_ragged_sizes(engine, target, tiling):
    width, rows = int(re.findall(r"\d+", tiling)[1]), row_counts(target, tiling)
    sizes = [(8, 2), (56, width - 1), (72, width + 1), (136, 2 * width + 8)]
    sizes += [(8, 263)] + [(1048, 251)] * (target == "gpu")
    cases = {f"{k}_{n}": linear("float16", k, n, rows) for k, n in sizes}
    engine.check_all(cases, "--use", f"matmul={tiling}", rtol=STEPS["float16"], atol=2e-5)


@each_tiling
@pytest.mark.parametrize("element", ["bfloat16", "float"])
def test_other_types(engine, target, tiling, element):
    rows = row_counts(target, tiling)
    cases = {
        "whole": linear(element, 200, 264, rows[2:]),
        "odd": linear(element, 8, 259, rows[2:3]),
    }
    flags = ["--use", f"matmul={tiling}"] + ["--tf32"] * (element == "float")
    atol = STEPS[element] if element == "float" else 2e-5
    engine.check_all(cases, *flags, rtol=STEPS[element], atol=atol)


@pytest.mark.parametrize("element", ["float16", "bfloat16"])
def test_few_rows(engine, target, element):
    """The depths are less than a lane takes, ragged, and longer than a ring."""
    if IS_TURING and element == "bfloat16":
        pytest.skip("sm_75 has no kernel for few rows of bfloat16")
    sizes = [(8, 2), (264, 41), (4096, 24)] + [(11008, 4099), (40000, 40)] * (target == "gpu")
    cases = {f"{k}_{n}": linear(element, k, n, [1, 2, 0, 4, 9, 16, 17]) for k, n in sizes}
    engine.check_all(cases, "--use", "matmul=rows", rtol=STEPS[element], atol=1e-4)


@pytest.mark.slow("emulated")
def test_tens_of_rows_against_large_weights(engine, target):
    sizes = [(1032, 4099)] + [(11008, 4096), (4096, 12288), (2048, 32000)] * (target == "gpu")
    cases = {f"{k}_{n}": linear("float16", k, n, [9, 27]) for k, n in sizes}
    engine.check_all(cases, rtol=STEPS["float16"], atol=1e-4)


@pytest.mark.parametrize("norm", ["RMSNormalization", "LayerNormalization"])
def test_few_rows_are_normalised_on_their_way(engine, norm):
    scale, w = normal(2400, dtype=HALF), weights(2400, 40)
    text = f"(float16[rows, 2400] x) => (y) {{ n = {norm}(x, scale) y = MatMul(n, w) }}"
    proto, data_sets = model(text, opset=23, scale=scale, w=w), []
    for rows in (1, 3, 5, 40):
        x = normal(rows, 2400, dtype=HALF) + HALF(1)
        centred = wide(x) - wide(x).mean(1, keepdims=True) * (norm == "LayerNormalization")
        y = (centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5) * scale) @ w
        data_sets.append(([x], [y.astype(HALF)]))
    engine.check(proto, data_sets, "--use", "matmul=rows", rtol=2e-3, atol=2e-3)
    launches = engine.launches(proto, "--use", "matmul=rows")
    assert sum(launches.values()) == (2 if IS_TURING else 1)


def batched(transposes_a, transposes_b):
    rows, depth, columns = 136, 200, 264
    a, b = normal(3, rows, depth, dtype=HALF), normal(3, depth, columns, dtype=HALF) / 16
    stored = [
        x.swapaxes(1, 2) if turns else x for x, turns in [(a, transposes_a), (b, transposes_b)]
    ]
    shapes = [f"float16[batch, {x.shape[1]}, {x.shape[2]}]" for x in stored]
    node = f"com.microsoft.FusedMatMul <transA = {transposes_a}, transB = {transposes_b}>"
    text = f"({shapes[0]} a, {shapes[1]} b) => (y) {{ y = {node} (a, b) }}"
    return model(text), [(stored, [(wide(a) @ wide(b)).astype(HALF)])]


@each_tiling
def test_batches_of_operands_that_lie_either_way(engine, tiling):
    cases = {f"{a}{b}": batched(a, b) for a, b in [(0, 0), (1, 1)]}
    engine.check_all(cases, "--use", f"matmul={tiling}", rtol=STEPS["float16"], atol=2e-5)


def gelu(x):
    return x * np.vectorize(math.erfc)(-x / 2**0.5) / 2


WIDTH = 272
W, V = (coarse(weights(WIDTH, WIDTH, seed=seed), 2**-8) for seed in (0, 1))
SCALE = normal(WIDTH, dtype=HALF)
TABLE = normal(300, WIDTH, dtype=HALF)
PROJECTIONS = {"wq": 192, "wk": 64, "wv": 64}


def turned(h):
    return h + np.concatenate([-h[..., 8:], h[..., :8]], -1) * SCALE[:16]


# From s = x W, the input x and its tokens t.
EPILOGUES = {
    "gelu": ("y = Gelu(s)", lambda s, x, t: gelu(s)),
    "residual": ("y = Add(s, x)", lambda s, x, t: s + x),
    "scale": ("u = Mul(s, scale) y = Relu(u)", lambda s, x, t: np.maximum(s * SCALE, 0)),
    "lookup": ("u = Gather(table, t) y = Add(s, u)", lambda s, x, t: s + TABLE[t]),
    "swiglu": (
        "u = MatMul(x, v) g = Sigmoid(s) h = Mul(s, g) y = Mul(h, u)",
        lambda s, x, t: s / (1 + np.exp(-s)) * rounded_product(x, V),
    ),
    "rotary": (
        """h = Reshape(s, heads) a, b = Split <axis = 3, num_outputs = 2> (h) c = Neg(b)
        d = Concat <axis = 3> (c, a) e = Mul(d, turn) f = Add(h, e)
        y = Transpose <perm = [0, 2, 1, 3]> (f)""",
        lambda s, x, t: turned(s.reshape(*t.shape, -1, 16)).swapaxes(1, 2),
    ),
    "cast": ("u = Cast <to = 1> (s) y = Tanh(u)", lambda s, x, t: np.tanh(s)),
}


def with_epilogue(name, sizes):
    nodes, function = EPILOGUES[name]
    inputs = f"float16[batch, length, {WIDTH}] x, int64[batch, length] t"
    text = f"({inputs}) => (y) {{ s = MatMul(x, w) {nodes} }}"
    data_sets = []
    for size in sizes:
        x = coarse(normal(*size, WIDTH), 2**-4)
        t = np.random.default_rng(0).integers(300, size=size)
        y = function(rounded_product(x, W), wide(x), t)
        data_sets.append(([x, t], [y.astype(np.float32 if name == "cast" else HALF)]))
    constants = {
        "scale": SCALE,
        "table": TABLE,
        "turn": SCALE[:16],
        "heads": [0, 0, WIDTH // 16, 16],
    }
    return model(text, w=W, v=V, **constants), data_sets


def with_several_readers(sizes):
    """Rotated queries and keys, and values that are left alone, all from one product."""
    ws = {
        name: coarse(weights(64, width, seed=i), 2**-8)
        for i, (name, width) in enumerate(PROJECTIONS.items())
    }
    angles = normal(50, 16)
    cos, sin = np.cos(angles).astype(HALF), np.sin(angles).astype(HALF)
    text = """(float16[batch, length, 64] x, int64[batch, length] t) => (rq, rk, y) {
        q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
        rq = RotaryEmbedding <num_heads = 6> (q, cos, sin, t)
        rk = RotaryEmbedding <num_heads = 2> (k, cos, sin, t)
        y = MatMul(v, wk) }"""
    data_sets = []
    for size in sizes:
        x = coarse(normal(*size, 64), 2**-4)
        t = np.random.default_rng(0).integers(50, size=size)
        q, k, v = (rounded_product(x, w) for w in ws.values())
        c, s = wide(cos)[t][:, :, None], wide(sin)[t][:, :, None]
        halves = [np.split(h.reshape(*size, -1, 32), 2, -1) for h in (q, k)]
        rotated = [np.concatenate([a * c - b * s, b * c + a * s], -1) for a, b in halves]
        outputs = [*(h.reshape(*size, -1) for h in rotated), v @ ws["wk"]]
        data_sets.append(([x, t], [y.astype(HALF) for y in outputs]))
    return model(text, opset=23, cos=cos, sin=sin, **ws), data_sets


@pytest.mark.parametrize("tiling", [*each_tiling.args[1], "library", "rows"])
def test_epilogues(engine, target, tiling):
    sizes = (
        [(1, 1), (3, 47)] + [(3, 1), (2, 7)] * (tiling == "rows") + [(5, 1999)] * (target == "gpu")
    )
    cases = {name: with_epilogue(name, sizes) for name in EPILOGUES}
    cases["readers"] = with_several_readers(sizes)
    engine.check_all(cases, "--use", f"matmul={tiling}", rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("kernel", ["ours", "rows"])
def test_an_epilogue_takes_no_launch(engine, name, kernel):
    launches = engine.launches(with_epilogue(name, [])[0], "--use", f"matmul={kernel}")
    assert list(launches.values()) == [1]


def test_several_readers_take_no_launch(engine):
    launches = engine.launches(with_several_readers([])[0], "--use", "matmul=ours")
    assert list(launches.values()) == [1, 1]


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("tiling", EVERYDAY)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_is_clean(engine, tiling, tool):
    case = engine.case(*with_epilogue("residual", [(3, 47), (1, 5003)]))
    engine.sanitize(tool, "test", case, "--use", f"matmul={tiling}", "--rtol=2e-3", "--atol=2e-3")
    in_float32 = model("(float[5003, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 264))
    engine.sanitize(tool, "run", engine.save(in_float32), "--tf32", "--use", f"matmul={tiling}")


@pytest.mark.parametrize("element", ["float16", "bfloat16"])
def test_activations_are_within_a_step_for_every_input(engine, element):
    dtype = FLOATS[element]
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    nodes = 'a = Gelu(x) b = Gelu <approximate = "tanh"> (x) c = Sigmoid(x)'
    proto = model(f"({element}[n] x) => (a, b, c) {{ {nodes} }}")
    with np.errstate(all="ignore"):
        t = wide(x)
        inner = (2 / math.pi) ** 0.5 * (t + 0.044715 * t**3)
        want = [gelu(t), t / (1 + np.exp(-2 * inner)), 1 / (1 + np.exp(-t))]
        outputs = [y.astype(dtype) for y in want]
    engine.check(proto, [([x], outputs)], rtol=STEPS[element], atol=2**-24)
