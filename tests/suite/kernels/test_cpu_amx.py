"""Products on AMX's tiles: in emulation on any processor, and for real on one that has them."""

import numpy as np
import pytest
from harness import CASES, model, normal, read_tensors, relative_error
from test_cpu import choose_isa
from test_cpu_weights import convolutions, whole

pytestmark = pytest.mark.targets("cpu")
# On each side of one tile of 16 rows, and of a block of two.
ROWS = [0, 1, 15, 16, 17, 32, 33, 49, 230]
# Less than a step, whole steps, steps and a rest, and several passes; each with a ragged panel.
DEPTHS_AND_COLUMNS = [(2, 1), (14, 17), (64, 64), (128, 48), (150, 35), (1610, 130)]


@pytest.fixture(params=["amx", "amx-emulated"], autouse=True)
def tiles(request, engine, monkeypatch):
    choose_isa(request.param, engine, monkeypatch)


def test_bfloat16_products_of_every_shape(engine):
    body = "p = MatMul (x, w) q = Add (p, bias) r = Neg (z) s = Add (q, r) y = Relu (s)"
    cases = {}
    for depth, columns in DEPTHS_AND_COLUMNS:
        w, bias = whole(depth, columns), whole(columns)
        signature = f"(float[n, {depth}] x, float[n, {columns}] z) => (y)"
        inputs = [[whole(rows, depth, seed=1), whole(rows, columns, seed=2)] for rows in ROWS]
        cases[str(depth)] = (
            model(f"{signature} {{ {body} }}", w=w, bias=bias),
            [([x, z], [np.maximum(x @ w + bias - z, 0)]) for x, z in inputs],
        )
    engine.check_all(cases, "--bf16", rtol=0, atol=0)


def test_the_input_is_rounded_and_an_infinity_stays_in_its_row(engine):
    w, x = 1 + whole(70, 20) ** 2, np.full((40, 70), 1 + 2**-10, np.float32)
    x[3, 0] = x[20, 60] = x[39, 69] = np.inf
    proto = model("(float[n, 70] x) => (y) { y = MatMul (x, w) }", w=w)
    want = np.where(np.isinf(x).any(1, keepdims=True), np.float32(np.inf), w.sum(0))
    engine.check(proto, [([x], [want])], "--bf16", rtol=0, atol=0)


def any_bytes(kind, *shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8).view(kind)


@pytest.mark.parametrize("kind", ["uint8", "int8"])
def test_int8_products_of_every_shape_are_exact(engine, kind):
    cases = {}
    for depth, columns in [*DEPTHS_AND_COLUMNS, (67, 16)]:
        w = any_bytes("int8", depth, columns)
        inputs = [any_bytes(kind, rows, depth) for rows in ROWS]
        cases[str(depth)] = (
            model(f"({kind}[n, {depth}] x) => (y) {{ y = MatMulInteger (x, w) }}", w=w),
            [([x], [np.int32(x) @ np.int32(w)]) for x in inputs],
        )
    engine.check_all(cases, rtol=0, atol=0)


def test_quantised_models(engine):
    engine("test", CASES / "quantised")


def test_convolutions_in_bfloat16(engine):
    kinds = {
        "square": ("pads = [1, 1, 1, 1]", (70, 66, 3, 3)),
        "grouped": ("pads = [1, 1, 1, 1], group = 11", (55, 6, 3, 3)),
        "strided": ("pads = [2, 1, 0, 1], strides = [2, 2]", (5, 66, 3, 3)),
        "dilated": ("pads = [6, 6, 6, 6], dilations = [6, 6]", (70, 66, 3, 3)),
    }
    engine.check_all(convolutions(kinds), "--bf16", rtol=0, atol=0)


def causal_attention(size, value_size):
    signature = f"float[1, 2, s, {size}] q, float[1, 2, t, {size}] k, "
    signature += f"float[1, 2, t, {value_size}] v"
    return model(f"({signature}) => (y) {{ y = Attention <is_causal = 1> (q, k, v) }}", opset=23)


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (10, 37), (40, 7)])
def test_attention_on_tiles(engine, size, value_size):
    for queries, keys in [(2, 5), (20, 133), (150, 150)]:
        q, k = normal(1, 2, queries, size), normal(1, 2, keys, size, seed=1)
        v = normal(1, 2, keys, value_size, seed=2)
        scores = np.where(np.tri(queries, keys), q @ k.swapaxes(2, 3) / size**0.5, -np.inf)
        want = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True) @ v
        (got,) = engine.run(causal_attention(size, value_size), [q, k, v], "--bf16")
        assert 1e-4 < relative_error(got, want) < 5e-3


def test_a_token_has_the_same_bits_however_many_follow_it(engine):
    inputs = [normal(1, 2, 150, 40, seed=seed) for seed in range(3)]
    proto, flags = causal_attention(40, 40), ["--bf16", "--batch-invariant"]
    (longest,) = engine.run(proto, inputs, *flags)
    for length in 1, 21, 101:
        (got,) = engine.run(proto, [x[:, :, :length] for x in inputs], *flags)
        assert got.tobytes() == longest[:, :, :length].tobytes()


@pytest.mark.parametrize("name", ["bert_dynamo", "resnet_dynamo"])
def test_tiles_give_the_same_bits_on_any_number_of_threads(engine, name):
    path, results = CASES / "models" / name / "model.onnx", []
    for threads in 1, 7:
        folder = engine.folder / str(threads)
        engine("run", path, "--bf16", "--batch", 5, "--threads", threads, "--outputs", folder)
        results.append([y.tobytes() for y in read_tensors(folder, "output")])
    assert results[0] == results[1] != []
