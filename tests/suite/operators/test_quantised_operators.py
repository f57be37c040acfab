"""Microsoft's quantised operators, against ONNX Runtime."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import CASES, model, normal, onnxruntime_outputs, read_tensors, relative_error
from onnxruntime.quantization import quantize_dynamic


def integers(element, *shape, seed=0):
    """Weights in int8 have seven bits: with more, ONNX Runtime's sums saturate under AVX2."""
    low, high = {"uint8": (0, 256), "int8": (-128, 128), "int7": (-64, 64)}[element]
    drawn = np.random.default_rng([seed, *shape]).integers(low, high, shape)
    return np.asarray(drawn, element.replace("7", "8"))


def scales(*shape, around=0.02, seed=0):
    return np.asarray(around * np.exp(0.3 * normal(*shape, seed=seed)), np.float32)


def microsoft(inputs, node, outputs="y", **weights):
    """A model of one node, with those of the weights that it names."""
    used = {name: x for name, x in weights.items() if re.search(rf"\b{name}\b", node)}
    return model(f"({inputs}) => ({outputs}) {{ {outputs} = com.microsoft.{node} }}", 21, **used)


def check_quantised(engine, proto, inputs):
    """The order of the float32 operations is not specified, so a near tie may round either way."""
    (got,), (want,) = engine.run(proto, inputs), onnxruntime_outputs(proto, inputs)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert len(np.unique(want)) > 4
    steps = np.abs(np.int32(got) - want)
    assert steps.max() <= 1
    assert steps.mean() <= 0.005


@pytest.mark.parametrize("element", ["uint8", "int8"])
@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd (x, sx, zx, w, sw, zw, sy, zy)",
        "QLinearMul (x, sx, zx, w, sw, zw, sy, zy)",
        "QLinearSigmoid (x, sx, zx, unit, lowest)",
        "QLinearLeakyRelu <alpha = 0.3> (x, sx, zx, sy, zy)",
        "QLinearSoftmax <opset = 13, axis = 1> (x, sx, zx, unit, lowest)",
        "QLinearSoftmax <opset = 11, axis = 2> (x, sx, zx, unit, lowest)",
        "QLinearWhere (mask, x, sx, zx, w, sw, zw, sy, zy)",
        "QLinearConcat <axis = -2> (sy, zy, x, sx, zx, x, sw, zw, x, sy, zy)",
        "QLinearAveragePool <kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 1]>"
        " (x, sx, zx, sy, zy)",
        "QLinearAveragePool <kernel_shape = [2, 3], channels_last = 1> (x, sx, zx, sy, zy)",
        "QLinearGlobalAveragePool (x, sx, zx, sw, zy)",
        "QLinearGlobalAveragePool <channels_last = 1> (x, sx, zx, sw, zy)",
    ],
)
def test_requantising_operators(engine, element, node):
    lowest = np.iinfo(element).min
    proto = microsoft(
        f"{element}[n, c, h, 7] x",
        node,
        w=integers(element, 5, 1, 7),
        mask=normal(6, 7) > 0,
        unit=np.float32(1 / 256),
        lowest=np.array(lowest, element),
        **{f"s{name}": scales(seed=i) for i, name in enumerate("xwy")},
        **{f"z{name}": np.array(lowest + 120 + 7 * i, element) for i, name in enumerate("xwy")},
    )
    check_quantised(engine, proto, [integers(element, 3, 5, 6, 7)])


def test_a_zero_point_that_is_left_out_is_zero(engine):
    def adding(node):
        weights = {"s": scales(), "sy": scales(seed=1) * 3, "z": np.int8(0)}
        return microsoft("int8[n] x", f"QLinearAdd ({node})", **weights)

    x = [integers("int8", 50)]
    want = onnxruntime_outputs(adding("x, s, z, x, s, z, sy, z"), x)
    engine.check(adding('x, s, "", x, s, "", sy'), [(x, want)])


@pytest.mark.parametrize("element", ["int8", "uint16"])
@pytest.mark.parametrize(("attributes", "shape"), [("", ()), ("<axis = 1>", (5,))])
def test_quantising_and_back(engine, element, attributes, shape):
    body = f"""q = com.microsoft.QuantizeLinear {attributes} (x, s, z)
        y = com.microsoft.DequantizeLinear {attributes} (q, s, z)"""
    proto = model(
        f"(float[n, 5, 3] x) => (q, y) {{ {body} }}",
        s=scales(*shape),
        z=integers("int7", *shape).astype(element) % 64,
    )
    engine.check_with_onnxruntime(proto, [normal(4, 5, 3)], rtol=0, atol=0)


def operands(depth, columns, *, by_column):
    shape = (columns,) * by_column
    return {
        "w": integers("int7", depth, columns),
        "sw": scales(*shape, around=0.004),
        "zw": integers("int7", *shape) // 8,
        "sx": scales(seed=1),
        "zx": np.uint8(131),
        "bias": normal(columns),
    }


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize(
    ("element", "node"),
    [
        ("uint8", "MatMulIntegerToFloat (x, w, sx, sw, zx, zw, bias)"),
        ("uint8", "MatMulIntegerToFloat (x, w, sx, sw)"),
        ("float", "DynamicQuantizeMatMul (x, w, sw, zw, bias)"),
        ("float", "DynamicQuantizeMatMul (x, w, sw)"),
    ],
)
def test_products_to_floats(engine, element, node, by_column):
    proto = microsoft(f"{element}[b, n, 37] x", node, **operands(37, 11, by_column=by_column))
    shapes = [(1, 1, 37), (2, 9, 37)]
    inputs = [[normal(*s) if element == "float" else integers(element, *s)] for s in shapes]
    engine.check_with_onnxruntime(proto, *inputs)


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("turns", ["transA = 0", "transA = 1, transB = 1, alpha = 0.5"])
def test_quantised_gemm(engine, turns, by_column):
    weights = operands(24, 40, by_column=by_column)
    weights |= {"c": np.int32(900 * normal(40)), "sy": scales(around=0.05), "zy": np.uint8(120)}
    x = integers("uint8", 9, 24)
    if "transB" in turns:
        x, weights["w"] = x.T.copy(), weights["w"].T.copy()
    node = f"QGemm <{turns}> (x, sx, zx, w, sw, zw, c"
    engine.check_with_onnxruntime(microsoft("uint8[m, k] x", node + ")", **weights), [x])
    check_quantised(engine, microsoft("uint8[m, k] x", node + ", sy, zy)", **weights), [x])


@pytest.mark.parametrize("by_column", [False, True])
def test_quantised_attention(engine, by_column):
    weights, x = operands(16, 48, by_column=by_column), integers("uint8", 2, 5, 16)
    node = "QAttention <num_heads = 2> (x, w, bias, sx, sw, lengths, zx, zw)"
    proto = microsoft("uint8[b, n, 16] x, int32[b] lengths", node, **weights)
    engine.check_with_onnxruntime(proto, [x, np.int32([5, 3])])

    node = 'QAttention <num_heads = 2, unidirectional = 1> (x, w, bias, sx, sw, "", zx, zw, past)'
    proto = microsoft("uint8[b, n, 16] x, float[2, b, 2, p, 8] past", node, "y, present", **weights)
    engine.check_with_onnxruntime(proto, [x, normal(2, 2, 2, 3, 8)])


@pytest.mark.parametrize("shape", [(2,), (2, 24)], ids=["by_direction", "by_column"])
def test_quantised_lstm_is_near_the_lstm_of_its_weights(engine, shape):
    weights, plain = {"b": normal(2, 48)}, {"b": normal(2, 48)}
    for name, depth in (("w", 5), ("r", 6)):
        q, scale = integers("int7", 2, depth, 24), scales(*shape, around=0.01, seed=depth)
        weights |= {name: q, f"s{name}": scale, f"z{name}": np.zeros(shape, np.int8)}
        plain[name] = (q * scale.reshape(2, 1, -1)).transpose(0, 2, 1)
    node = 'LSTM <hidden_size = 6, direction = "bidirectional"> (x, w, r, b'
    inputs, x = "float[t, n, 5] x", [normal(4, 3, 5)]
    proto = microsoft(inputs, f'DynamicQuantize{node}, "", "", "", "", sw, zw, sr, zr)', **weights)
    (want,) = onnxruntime_outputs(model(f"({inputs}) => (y) {{ y = {node}) }}", **plain), x)
    engine.check_with_onnxruntime(proto, x)
    # It differs by rounding the input and the state to 8 bits.
    assert relative_error(engine.run(proto, x)[0], want) < 0.02


@pytest.mark.parametrize(
    ("bits", "optional"),
    [
        *((bits, optional) for bits in (2, 4, 8) for optional in ("", ', packed, "", bias')),
        (4, ", fractional"),
        (4, ", fractional, groups"),
    ],
)
def test_products_with_packed_fields(engine, bits, optional):
    depth = 96 if "groups" in optional else 75
    proto = microsoft(
        f"float[b, n, {depth}] x",
        f"MatMulNBits <K = {depth}, N = 10, bits = {bits}, block_size = 32> (x, w, s{optional})",
        w=integers("uint8", 10, 3, 4 * bits),
        s=scales(10, 3, around=2.0**-bits),
        packed=integers("uint8", 10, -(-3 * bits // 8)),
        fractional=8 + normal(10, 3),
        groups=np.int32(np.arange(depth) * 5 % 3),
        bias=normal(10),
    )
    engine.check_with_onnxruntime(proto, [normal(1, 1, depth)], [normal(2, 7, depth)])


@pytest.mark.parametrize("kind", [0, 1], ids=["fp4", "nf4"])
def test_products_with_packed_codes(engine, kind):
    def product(turned):
        attributes = f"K = 21, N = 9, block_size = 16, quant_type = {kind}, transB = {turned}"
        weights = {"w": integers("uint8", 95), "s": scales(12, around=1)}
        return microsoft("float[m, n] x", f"MatMulBnb4 <{attributes}> (x, w, s)", **weights)

    (weights,) = onnxruntime_outputs(product(1), [np.eye(21, dtype=np.float32)])
    # Without transB, ONNX Runtime's CPU kernel does not compute what its specification says.
    for turned, want in ((1, weights), (0, weights.T)):
        identity = np.eye(len(want), dtype=np.float32)
        engine.check(product(turned), [([identity], [want])], rtol=1e-6, atol=0)


@pytest.mark.parametrize("optional", ["", ", z"])
@pytest.mark.parametrize(
    ("dtype", "bits", "gathered", "blocked"),
    [
        (np.uint8, 4, 0, 2),
        (np.uint8, 8, 0, -1),
        (ml_dtypes.int4, 4, 0, 2),
        (ml_dtypes.uint4, 4, 2, 1),
        (ml_dtypes.int4, 4, 1, 1),
    ],
)
def test_looking_up_quantised_blocks(engine, dtype, bits, gathered, blocked, optional):
    shape, per_byte = [5, 35, 64], 8 // bits if dtype == np.uint8 else 1
    blocks = list(shape)
    blocks[blocked] = -(-shape[blocked] // 16)

    def stored(extents):
        return integers("uint8", *extents[:-1], extents[-1] // per_byte).astype(dtype)

    axes = f"gather_axis = {gathered}, quantize_axis = {blocked}"
    proto = microsoft(
        "int64[b, n] i",
        f"GatherBlockQuantized <{axes}, bits = {bits}, block_size = 16> (w, i, s{optional})",
        w=stored(shape),
        s=scales(*blocks),
        z=stored(blocks),
    )
    last = shape[gathered] - 1
    engine.check_with_onnxruntime(
        proto,
        [np.array([[0, last, -1], [2, -last, 2]])],
        [np.array([[last + 1, 1, -last - 2]])],
        atol=0,
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn])
@pytest.mark.parametrize(("block", "shape"), [(16, (5, 3)), (0, (5, 1)), (0, (1, 1))])
def test_a_table_of_small_floats(engine, dtype, block, shape):
    proto = microsoft(
        "int64[n] i",
        f"GatherBlockQuantized <block_size = {block}> (w, i, s)",
        w=(2 * normal(5, 40)).astype(dtype),
        s=scales(*shape),
    )
    engine.check_with_onnxruntime(proto, [np.array([4, 0, -2, 5])], atol=0)


def test_empty_weights_leave_only_the_bias(engine):
    proto = microsoft(
        "float[n, 32] x",
        'MatMulNBits <K = 32, N = 3, block_size = 16, weight_prepacked = 0> (x, w, s, "", "", b)',
        w=np.zeros((0, 2, 8), np.uint8),
        s=scales(0, 2),
        b=normal(3),
    )
    engine.check(proto, [([normal(4, 32)], [np.tile(normal(3), (4, 1))])])


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("MatMulNBits <K = 32, N = 2, block_size = 24> (x, w, s)", "must be a power of two"),
        ("MatMulNBits <K = 32, N = 2, block_size = 16, bits = 3> (x, w, s)", "must be 2, 4 or 8"),
        ("MatMulNBits <K = 32, N = 3, block_size = 16> (x, w, s)", "N rows of whole blocks"),
        ("MatMulNBits <K = 32, N = 2, block_size = 32> (x, w, s)", "a scale and a zero point"),
        ("MatMulBnb4 <K = 32, N = 2, block_size = 16, quant_type = 2> (x, w, s)", "0 or 1"),
        ("GatherBlockQuantized <gather_axis = 1> (w, i, s)", "on its first axis"),
        ("QLinearSigmoid (w, one, i, one)", "the zero point must be uint8"),
        ("QLinearSigmoid (x, one, one, one)", "expected integers"),
        ("QLinearAdd (w, one)", "is missing"),
        ("MXFixNeuron (x)", "AMD's microscaling is not supported"),
    ],
)
def test_what_is_forbidden_names_the_node_and_the_rule(ref, node, words):
    weights = {"w": integers("uint8", 2, 16), "s": scales(4), "i": 0, "one": np.float32(1)}
    message = ref.refusal(microsoft("float[1, 32] x", node, **weights), [normal(1, 32)])
    assert words in message
    assert node.split()[0] in message


@pytest.mark.parametrize("flag", ["--fp16", "--bf16"])
def test_sums_beyond_a_narrow_range_are_scaled_first(engine, flag):
    weights = operands(512, 8, by_column=True) | {"w": np.full((512, 8), 63, np.int8)}
    node = "MatMulIntegerToFloat (x, w, sx, sw, zx, zw, bias)"
    proto, x = microsoft("uint8[n, 512] x", node, **weights), [np.full((3, 512), 255, np.uint8)]
    (want,) = onnxruntime_outputs(proto, x)
    assert relative_error(engine.run(proto, x, flag)[0], want) < 2.0**-7


def test_a_bert_from_onnxruntimes_quantiser(engine, tmp_path):
    case, path = CASES / "models/bert_ortfused", tmp_path / "quantised.onnx"
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(case / "model.onnx", path, reduce_range=True, extra_options=options)
    proto, inputs = onnx.load(path), read_tensors(case / "test_data_set_0", "input")
    assert {"QEmbedLayerNormalization", "QAttention"} <= {node.op_type for node in proto.graph.node}
    want = onnxruntime_outputs(proto, inputs)[0]
    # One tie that rounds the other way moves the answer, though by less than quantising does.
    quantising = relative_error(want, read_tensors(case / "test_data_set_0", "output")[0])
    assert relative_error(engine.run(proto, inputs)[0], want) < quantising / 4
