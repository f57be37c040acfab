"""Weights of 16, 8 and 4 bits on the cpu target, whose activations stay float32."""

import numpy as np
import pytest
from harness import BFLOAT16, model, normal, onnxruntime_outputs, relative_error
from test_cpu import isa  # noqa: F401

pytestmark = [pytest.mark.targets("cpu"), pytest.mark.usefixtures("isa")]
NARROW = ["--fp16", "--bf16"]


def whole(*shape, seed=0):
    """Whole numbers this small are exact in 16 bits, and add up exactly in any order."""
    return np.round(normal(*shape, seed=seed))


def convolutions(kinds):
    """A case for each kind, which gives the attributes and the weights' shape for 66 channels."""
    x, cases = whole(2, 66, 9, 14), {}
    for name, (attributes, shape) in kinds.items():
        body = f"c = Conv <{attributes}> (x, w, bias) y = Relu (c)"
        weights = {"w": whole(*shape), "bias": whole(shape[0])}
        proto = model(f"(float[n, 66, h, v] x) => (y) {{ {body} }}", **weights)
        cases[name] = proto, [([x], onnxruntime_outputs(proto, [x]))]
    return cases


@pytest.mark.parametrize("flag", NARROW)
def test_products_of_any_shape_are_not_rounded_afterwards(engine, flag):
    cases = {}
    for depth, columns in [(2, 1), (33, 17), (70, 64), (1600, 330)]:
        w, bias = whole(depth, columns), np.full(columns, 2**-9, np.float32)
        body = "p = MatMul (x, w) y = Add (p, bias) t = Transpose (u) z = MatMul (t, w)"
        signature = f"(float[n, {depth}] x, float[{depth}, n] u) => (y, z)"
        inputs = [whole(rows, depth, seed=1) for rows in (0, 1, 2, 5, 6, 7, 200)]
        cases[f"{depth}x{columns}"] = (
            model(f"{signature} {{ {body} }}", w=w, bias=bias),
            [([x, x.T.copy()], [x @ w + bias, x @ w]) for x in inputs],
        )
    engine.check_all(cases, flag, rtol=0, atol=0)


@pytest.mark.parametrize("flag", NARROW)
def test_weights_take_half_the_memory(engine, flag):
    w = normal(4, 256, 256)
    path = engine.save(model("(float[n, 4, 1, 256] x) => (y) { y = MatMul (x, w) }", w=w))
    assert w.nbytes == 2**20
    assert "0.50 MiB of weights" in engine("read", "-O", path, flag).stdout


@pytest.mark.parametrize("flags", [[], ["--bf16"]])
@pytest.mark.parametrize("batch", [(3, 1), (1, 2), (3, 2)])
def test_a_batch_of_weights(engine, batch, flags):
    w, x = whole(*batch, 20, 70), whole(3, 2, 9, 20)
    proto = model("(float[3, 2, n, 20] x) => (y) { y = MatMul (x, w) }", w=w)
    engine.check(proto, [([x], [x @ w])], *flags, rtol=0, atol=0)


@pytest.mark.parametrize("flag", NARROW)
def test_convolutions_of_every_kind(engine, flag):
    kinds = {
        "winograd": ("pads = [1, 1, 1, 1]", (20, 66, 3, 3)),
        "odd_groups": ("pads = [1, 1, 1, 1], group = 2", (32, 33, 3, 3)),
        "strided": ("pads = [2, 1, 0, 1], strides = [2, 2]", (5, 66, 3, 3)),
        "dilated": ("pads = [6, 6, 6, 6], dilations = [6, 6]", (70, 66, 3, 3)),
        "pointwise": ("group = 1", (9, 66, 1, 1)),
        "depthwise": ("group = 66", (66, 1, 3, 3)),
    }
    engine.check_all(convolutions(kinds), flag, rtol=0, atol=0)


def test_winograd_in_bfloat16_keeps_an_infinity_in_its_windows(engine):
    body = "y = Conv <pads = [1, 1, 1, 1]> (x, w)"
    proto = model(f"(float[1, 32, 8, 8] x) => (y) {{ {body} }}", w=1 + whole(40, 32, 3, 3) ** 2)
    x = whole(1, 32, 8, 8)
    x[0, 3, 4, 5] = np.inf
    engine.check(proto, [([x], onnxruntime_outputs(proto, [x]))], "--bf16", rtol=0, atol=0)


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (10, 37), (7, 16)])
def test_attention_in_bfloat16(engine, size, value_size):
    signature = (
        f"float[1, 2, s, {size}] q, float[1, 2, t, {size}] k, float[1, 2, t, {value_size}] v"
    )
    proto = model(f"({signature}) => (y) {{ y = Attention <is_causal = 1> (q, k, v) }}", opset=23)
    for queries, keys in [(1, 5), (65, 65), (20, 133), (150, 150)]:
        q, k = normal(1, 2, queries, size), normal(1, 2, keys, size, seed=1)
        v = normal(1, 2, keys, value_size, seed=2)
        scores = np.where(np.tri(queries, keys), q @ k.swapaxes(2, 3) / size**0.5, -np.inf)
        want = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True) @ v
        assert relative_error(engine.run(proto, [q, k, v], "--bf16")[0], want) < 5e-3


def test_an_activation_beyond_float16_needs_no_second_run(engine):
    body = "p = MatMul (x, w) y = MatMul (p, w)"
    proto = model(f"(float[n, 8] x) => (y) {{ {body} }}", w=np.eye(8, dtype=np.float32) * 512)
    x = whole(3, 8) * 1024
    result = engine("run", engine.save(proto), "--inputs", engine.inputs([x]), "--fp16")
    assert "overflow" not in result.stderr
    np.testing.assert_array_equal(engine.run(proto, [x], "--fp16")[0], x * 512**2)


def test_a_weight_beyond_float16_stays_float32(engine):
    w, x = whole(64, 64), whole(3, 64)
    w[1, 2] = 2e5
    proto = model("(float[n, 64] x) => (y) { y = MatMul (x, w) }", w=w)
    case = engine.case(proto, [([x], [x @ w])] * 2)
    assert engine("test", case, "--fp16").stderr.count("overflows float16") == 1


def test_a_file_with_bfloat16_weights_that_it_widens_keeps_its_inputs_whole(engine):
    body = "wide = Cast <to = 1> (w) y = MatMul (x, wide)"
    w, x = normal(64, 80).astype(BFLOAT16), normal(9, 64)
    proto = model(f"(float[n, 64] x) => (y) {{ {body} }}", w=w)
    engine.check(proto, [([x], [x @ np.float32(w)])])


def matmul_nbits(depth, columns, bits, block, *, has_zeros, level=0):
    """A model, and the weights that it stands for."""
    random, blocks = np.random.default_rng([depth, columns]), -(-depth // block)
    values = random.integers(2**bits, size=(columns, blocks * block), dtype=np.uint8)
    zeros = random.integers(2**bits, size=(columns, blocks + blocks % 2), dtype=np.uint8)
    scales = np.float32(random.uniform(0.5, 1, (columns, blocks)) / 2**bits / depth**0.5)

    def packed(x):
        return x[:, ::2] | x[:, 1::2] << 4 if bits == 4 else x

    operands = {"q": packed(values).reshape(columns, blocks, -1), "s": scales}
    if has_zeros:
        operands["z"] = packed(zeros)[:, : -(-blocks * bits // 8)].copy()
    zero = zeros[:, :blocks].repeat(block, 1) if has_zeros else 2 ** (bits - 1)
    weights = ((np.float64(values) - zero) * scales.repeat(block, 1))[:, :depth].T
    attributes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}"
    body = f"""p = com.microsoft.MatMulNBits <{attributes}, accuracy_level = {level}>
        (x, {", ".join(operands)}) y = Abs (p)"""
    return model(f"(float[n, {depth}] x) => (y) {{ {body} }}", **operands), weights


SHAPES = [(64, 70, 16), (200, 17, 32), (1024, 128, 128), (40, 200, 64)]


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_packed_weights_at_any_number_of_rows(engine, bits, has_zeros):
    cases = {}
    for depth, columns, block in SHAPES:
        proto, weights = matmul_nbits(depth, columns, bits, block, has_zeros=has_zeros)
        inputs = [normal(rows, depth) for rows in (1, 2, 0, 5, 6, 7)]
        cases[str(depth)] = proto, [([x], [np.float32(abs(x @ weights))]) for x in inputs]
    engine.check_all(cases)


def quantised_in_blocks(x, block):
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
    scales = abs(padded).max(-1, keepdims=True) / np.float32(127)
    return (np.round(padded / scales) * scales).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("has_zeros", [False, True])
def test_accuracy_level_4_multiplies_in_int8(engine, has_zeros):
    cases = {}
    for depth, columns, block in SHAPES:
        proto, weights = matmul_nbits(depth, columns, 4, block, has_zeros=has_zeros, level=4)
        inputs = [normal(rows, depth) for rows in (1, 2, 3, 7, 200)]
        answers = [np.float32(abs(quantised_in_blocks(x, block) @ weights)) for x in inputs]
        cases[str(depth)] = proto, [([x], [y]) for x, y in zip(inputs, answers, strict=True)]
    engine.check_all(cases)


def test_int8_products_of_rows_that_are_zero_or_not_finite(engine):
    proto, weights = matmul_nbits(64, 20, 4, 32, has_zeros=False, level=4)
    x = normal(4, 64)
    x[0], x[1, 5], x[2, 40] = 0, np.nan, np.inf
    (got,) = engine.run(proto, [x])
    assert not got[0].any()
    assert not np.isfinite(got[1:3]).any()
    assert relative_error(got[3], abs(x[3] @ weights)) < 1e-2


def test_int8_products_verify_and_can_be_switched_off(engine):
    proto, weights = matmul_nbits(256, 80, 4, 32, has_zeros=True, level=4)
    assert "Verification passed" in engine("verify", engine.save(proto)).stdout
    x = normal(3, 256)
    want = np.float32(abs(x @ weights))
    engine.check(proto, [([x], [want])], "--disable-pass", "quantise_inputs")
