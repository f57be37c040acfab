"""What is particular to the cpu target."""

import json
import math
import re

import numpy as np
import pytest
from harness import CASES, FLOATS, model, normal, onnxruntime_outputs, read_tensors, relative_error

pytestmark = pytest.mark.targets("cpu")


def choose_isa(name, engine, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CPU_ISA", name)
    result = engine.command("doctor", status=None)
    if "on this processor" in result.stderr:
        pytest.skip(f"this processor has no {name}")
    assert f"cores, {name}" in result.stdout


@pytest.fixture(params=["amx", "avx512", "avx2", "sse2", "neon"])
def isa(request, engine, monkeypatch):
    choose_isa(request.param, engine, monkeypatch)


def test_every_instruction_set_passes_every_case(engine, isa):
    engine("test", *(CASES / group for group in ("contrib", "regression", "models", "quantised")))


def gelu_tanh(x):
    return x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))


# The greatest error, in units of float32's epsilon, of the value or else of a floor.
FUNCTIONS = {
    "Exp": (np.exp, 1, 2e-38),
    "Log": (np.log, 4, 0),
    "Tanh": (np.tanh, 3, 2e-38),
    "Sin": (np.sin, 3, 1e-3),
    "Cos": (np.cos, 3, 1e-3),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 4, 2e-38),
    "Erf": (np.vectorize(math.erf), 2, 2e-38),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 2, 1e-27),
    "Gelu": (lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)), 2, 0.25),
    'Gelu <approximate = "tanh">': (gelu_tanh, 2, 0.25),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_have_their_stated_accuracy(engine, isa, name):
    exact, most, floor = FUNCTIONS[name]
    every_binade = np.arange(0, 2**32, 40_009).astype(np.uint32).view(np.float32)
    x = np.concatenate(
        [
            np.linspace(-110, 110, 50_001),
            np.linspace(-6, 6, 50_001),
            every_binade,
            [np.inf, -np.inf],
        ],
        dtype=np.float32,
    )
    (got,) = engine.run(model(f"(float[n] x) => (y) {{ y = {name} (x) }}"), [x])
    with np.errstate(all="ignore"):
        want = exact(x.astype(np.float64))
        is_finite = np.isfinite(want.astype(np.float32))
        np.testing.assert_array_equal(got[~is_finite], want[~is_finite].astype(np.float32))
        errors = np.abs(got - want)[is_finite] / np.maximum(np.abs(want[is_finite]), floor)
    assert errors.max() <= most * 2.0**-23


@pytest.mark.parametrize("kind", FLOATS)
def test_products_of_every_shape_of_tile(engine, isa, kind):
    cases, dtype = {}, FLOATS[kind]
    for depth, columns in [(1, 1), (5, 17), (64, 48), (33, 64), (769, 35), (1600, 330)]:
        w, bias = (
            np.round(normal(depth, columns)).astype(dtype),
            np.round(normal(columns)).astype(dtype),
        )
        body = "p = MatMul (x, w) q = Add (p, bias) r = Neg (z) s = Add (q, r) y = Relu (s)"
        data_sets = []
        for rows in [0, 1, 2, 3, 4, 5, 6, 7, 13, 200]:
            x, z = (np.round(normal(rows, n) / 2).astype(dtype) for n in (depth, columns))
            # Whole numbers this small add up exactly in any order.
            want = np.maximum(np.float64(x) @ np.float64(w) + np.float64(bias) - np.float64(z), 0)
            data_sets.append(([x, z], [want.astype(dtype)]))
        proto = model(
            f"({kind}[n, {depth}] x, {kind}[n, {columns}] z) => (y) {{ {body} }}", w=w, bias=bias
        )
        cases[f"{depth}x{columns}"] = proto, data_sets
    engine.check_all(cases, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [*FLOATS, "int8", "uint8"])
def test_a_transposed_batch_of_few_rows_is_one_product(engine, kind):
    dtype, is_float = FLOATS.get(kind, kind), kind in FLOATS
    w, data_sets = np.round(normal(802, 35)).astype(dtype if is_float else np.int8), []
    for batch, length in [(1, 9), (5, 67), (23, 2), (24, 2), (0, 3), (3, 0)]:
        x = abs(np.round(normal(batch, length, 802) / 2)).astype(dtype)
        want = np.float64(x).transpose(1, 0, 2) @ np.float64(w)
        data_sets.append(([x], [want.astype(dtype if is_float else np.int32)]))
    product = "MatMul" if is_float else "MatMulInteger"
    body = f"t = Transpose <perm = [1, 0, 2]> (x) y = {product} (t, w)"
    engine.check(
        model(f"({kind}[b, s, 802] x) => (y) {{ {body} }}", w=w), data_sets, rtol=0, atol=0
    )


def residual_block():
    body = """
        a = Conv <pads = [1, 1, 1, 1]> (x, wide)
        b = BatchNormalization (a, scale, shift, shift, scale)
        c = Relu (b) d = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (c)
        e = Conv <pads = [1, 1, 1, 1], group = 100> (d, each, shift) f = Clip (e, low, high)
        g = Conv <pads = [1, 1, 1, 1]> (f, square) h = HardSwish (g)
        i = Conv (h, point, shift) j = Add (i, d) k = Relu (j)
        l = Conv <group = 4> (k, grouped) y = GlobalAveragePool (l)"""
    shapes = {
        "wide": (100, 3, 3, 3),
        "each": (100, 1, 3, 3),
        "square": (100, 100, 3, 3),
        "point": (100, 100, 1, 1),
        "grouped": (24, 25, 2, 2),
    }
    weights = {
        name: normal(*shape) / np.float32(math.prod(shape[1:]) ** 0.5)
        for name, shape in shapes.items()
    }
    others = {
        "scale": 1 + normal(100) ** 2,
        "shift": normal(100, seed=1),
        "low": np.float32(0),
        "high": np.float32(2),
    }
    return model(f"(float[n, 3, height, width] x) => (y) {{ {body} }}", **weights, **others)


def test_a_convolutional_network_keeps_one_layout_and_finishes_its_sums_in_place(engine, isa):
    proto, sizes = residual_block(), [(1, 5, 5), (2, 30, 41), (1, 64, 17)]
    engine.check_with_onnxruntime(proto, *([normal(n, 3, *image)] for n, *image in sizes))
    x = normal(2, 3, 20, 20)
    assert (
        relative_error(engine.run(proto, [x], "--fp16")[0], onnxruntime_outputs(proto, [x])[0])
        < 3e-3
    )
    launches = engine.launches(proto, "--input-dim", "x=1,3,20,20")
    assert sum(launches.values()) == 8, launches
    assert launches["rearrange"] == launches["matmul_bias_add_max"] == 1


def test_a_sum_may_be_added_to_its_own_operand(engine):
    body = "a = Neg (x) p = MatMul (a, w) q = Add (p, a) y = MatMul (q, w)"
    proto = model(f"(float[n, 200] x) => (y) {{ {body} }}", w=normal(200, 200) / np.float32(14))
    engine.check_with_onnxruntime(proto, [normal(50, 200)])


@pytest.mark.parametrize(
    "name", ["bert_dynamo", "llama_past_dynamo", "resnet_dynamo", "lstm_legacy"]
)
def test_results_do_not_depend_on_the_number_of_threads(engine, name):
    results = []
    for threads in (1, 2, 7):
        folder = engine.folder / str(threads)
        engine(
            "run",
            CASES / "models" / name / "model.onnx",
            "--batch",
            37,
            "--threads",
            threads,
            "--outputs",
            folder,
        )
        results.append([y.tobytes() for y in read_tensors(folder, "output")])
    assert results[0] == results[1] == results[2] != []


def test_16_bit_weights_stay_narrow(engine):
    weights = normal(512, 512, dtype=np.float16)
    path = engine.save(model("(float16[n, 512] x) => (y) { y = MatMul (x, w) }", w=weights))
    assert (
        json.loads(engine("perf", path, "--json", "-n", 1).stdout)["peak_bytes"]
        < 1.1 * weights.nbytes
    )


@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [1, 1, 1, 1], [3, 0, 1, 2]], ids=str)
@pytest.mark.parametrize("tail", ["y = Identity (c)", "s = Add (c, c) y = Tanh (s)"])
def test_winograd_agrees_at_odd_sizes(engine, isa, pads, tail):
    body = f"c = Conv <pads = {pads}> (x, w, bias) {tail}"
    proto = model(
        f"(float[n, 35, h, v] x) => (y) {{ {body} }}",
        w=normal(70, 35, 3, 3) / np.float32(18),
        bias=normal(70),
    )
    engine.check_with_onnxruntime(
        proto, *([normal(n, 35, *image)] for n, *image in [(1, 3, 3), (3, 8, 7), (2, 21, 30)])
    )


def test_what_does_not_fit_in_memory_says_its_size(engine):
    body = "t = Transpose (x) p = Mul (x, t) e = Exp (p) y = MatMul (e, w)"
    path = engine.save(model(f"(float[n, 1] x, float[n, 2] w) => (y) {{ {body} }}"))
    for flags, least in (
        (["--batch", 2**21], 2**44),
        (["--batch", 1000, "--memory-limit", 10**6], 4 * 10**6),
    ):
        message = engine("run", path, *flags, status=3).stderr
        assert int(re.search(r"out of memory: the program needs (\d+) bytes", message)[1]) >= least


def test_a_bad_number_of_threads_is_refused(engine):
    assert (
        "threads"
        in engine("run", CASES / "models/bert_dynamo/model.onnx", "--threads", -1, status=2).stderr
    )
