"""The cpu target cuts a kernel's loops at the borders of a Concat or a Pad, and skips padding."""

import json

import numpy as np
import pytest
from harness import BFLOAT16, model, normal, onnxruntime_outputs, relative_error
from test_cpu import isa  # noqa: F401

pytestmark = pytest.mark.targets("cpu")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizes_into_a_concat(engine, mode):
    body = f"""c = Conv (x, w) p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        r = Resize <mode = "{mode}"> (p, , scales) t = Tanh (r)
        all = Concat <axis = 1> (t, c, r) y = Conv (all, v)"""
    weights = {"w": normal(24, 3, 1, 1), "v": normal(5, 72, 1, 1) / 8}
    proto = model(
        f"(float[n, 3, h, b] x) => (y) {{ {body} }}", **weights, scales=np.float32([1, 1, 2, 2])
    )
    engine.check_with_onnxruntime(proto, [normal(1, 3, 2, 2)], [normal(2, 3, 10, 70)])


@pytest.mark.parametrize("half", [1, 6, 29, 58])
def test_channel_shuffles_in_a_row(engine, half):
    body = "x0 = Conv (x, first)"
    for i in range(3):
        body += f"""
            a{i}, b{i} = Split <axis = 1, num_outputs = 2> (x{i}) c{i} = Conv (b{i}, w)
            d{i} = Relu (c{i}) e{i} = Concat <axis = 1> (a{i}, d{i}) f{i} = Reshape (e{i}, pairs)
            g{i} = Transpose <perm = [0, 2, 1, 3, 4]> (f{i}) x{i + 1} = Reshape (g{i}, whole)"""
    proto = model(
        f"(float[n, 3, 5, 4] x) => (x3) {{ {body} }}",
        first=normal(2 * half, 3, 1, 1),
        w=normal(half, half, 1, 1) / np.float32(half**0.5),
        pairs=np.int64([0, 2, half, 5, 4]),
        whole=np.int64([0, 2 * half, 5, 4]),
    )
    engine.check_with_onnxruntime(proto, [normal(1, 3, 5, 4)], [normal(3, 3, 5, 4)])


def test_parts_of_open_and_empty_lengths(engine):
    body = """e = Exp (a) c = Concat <axis = 1> (e, b, a) p = Pad (c, pads, seven)
        s = Slice (p, one, end, one, two) y = Neg (s) z = ReduceSum (p, zero)"""
    numbers = {"zero": 0, "one": 1, "two": 2, "end": 2**31}
    proto = model(
        f"(float[n, i] a, float[n, j] b) => (y, z) {{ {body} }}",
        pads=np.int64([1, 2, 0, 3]),
        seven=np.float32(7),
        **{name: np.int64([x]) for name, x in numbers.items()},
    )
    lengths = [(3, 4), (1, 1), (70, 2100), (5, 0)]
    engine.check_with_onnxruntime(proto, *([normal(2, i), normal(2, j)] for i, j in lengths))


@pytest.mark.parametrize("table", ["t = Identity (x)", "t = Expand (one, shape)"])
def test_a_bad_index_is_found_in_any_part(engine, table):
    body = f"{table} g = Gather <axis = 1> (t, i) y = Concat <axis = 1> (x, g)"
    proto = model(
        f"(float[2, 40] x, int64[33] i, float[2, 1] one) => (y) {{ {body} }}",
        shape=np.int64([2, 40]),
    )
    x, indices, one = normal(2, 40), np.arange(33) - 5, normal(2, 1)
    engine.check_with_onnxruntime(proto, [x, indices, one])
    indices[20] = 40
    assert "40" in engine.refusal(proto, [x, indices, one])


@pytest.mark.parametrize(("dilation", "stride"), [(2, 1), (5, 2), (12, 1), (40, 3)])
def test_dilations_that_reach_far_beyond_the_image(engine, dilation, stride):
    attributes = f"dilations = {[dilation] * 2}, pads = {[dilation] * 4}, strides = {[stride] * 2}"
    body = f"""c = Conv <{attributes}> (x, w, bias) y = Relu (c)
        z = Conv <{attributes}, group = 600> (x, each)"""
    proto = model(
        f"(float[n, 600, h, v] x) => (y, z) {{ {body} }}",
        w=normal(20, 600, 3, 3) / 70,
        bias=normal(20),
        each=normal(600, 1, 3, 3),
    )
    engine.check_with_onnxruntime(proto, [normal(2, 600, 14, 31)], [normal(1, 600, 1, 3)])


@pytest.mark.usefixtures("isa")
def test_winograd_in_groups_keeps_an_infinity_in_its_group(engine):
    body = "c = Conv <pads = [1, 1, 1, 1], group = 3> (x, w, bias) y = Tanh (c)"
    w = np.abs(normal(3 * 37, 33, 3, 3)) / 200
    proto = model(f"(float[n, 99, h, v] x) => (y) {{ {body} }}", w=w, bias=normal(3 * 37))
    spoiled = normal(2, 99, 9, 12)
    spoiled[1, 40, 4, 5] = np.inf
    engine.check_with_onnxruntime(proto, [normal(1, 99, 3, 3)], [spoiled])


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("skipped", [0, 1])
def test_bfloat16_rows_need_not_start_at_a_pair(engine, skipped):
    w = np.round(normal(3100, 70)).astype(BFLOAT16)
    x = np.round(normal(13, 3101) / 2).astype(BFLOAT16)
    proto = model(
        "(bfloat16[n, 3101] x) => (y) { s = Slice (x, first, last, axis) y = MatMul (s, w) }",
        w=w,
        first=np.int64([skipped]),
        last=np.int64([skipped + 3100]),
        axis=np.int64([1]),
    )
    want = np.float64(x[:, skipped : skipped + 3100]) @ np.float64(w)
    engine.check(proto, [([x], [want.astype(BFLOAT16)])], rtol=0, atol=0)


@pytest.mark.usefixtures("isa")
def test_convolutions_and_recurrent_layers_in_bfloat16(engine):
    body = """c = Conv <pads = [1, 1], group = 2> (x, k) t = Transpose <perm = [2, 0, 1]> (c)
        y = LSTM <hidden_size = 24> (t, w, r)"""
    weights = {"k": normal(20, 6, 3) / 4, "w": normal(1, 96, 20) / 4, "r": normal(1, 96, 24) / 4}
    proto, x = model(f"(float[n, 12, s] x) => (y) {{ {body} }}", **weights), normal(3, 12, 9)
    (got,) = engine.run(proto, [x], "--bf16")
    assert relative_error(got, onnxruntime_outputs(proto, [x])[0]) < 2e-2


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 3), (2, 2), (3, 1)])
def test_depthwise_filters_of_every_width(engine, stride, dilation):
    cases = {}
    for taps, before in [(3, 1), (3, 0), (5, 2), (5, 9), (7, 3), (4, 1)]:
        pads = [1, before * dilation, 1, (taps - 1) * dilation]
        attributes = f"pads = {pads}, strides = [1, {stride}], dilations = [1, {dilation}]"
        body = f"""c = Conv <{attributes}, group = 37> (x, w, bias)
            d = Conv <{attributes}, group = 37> (x, k) s = Add (c, d) y = Relu (s)"""
        weights = {"w": normal(37, 1, 3, taps), "k": normal(37, 1, 3, taps, seed=1)}
        proto = model(f"(float[n, 37, h, v] x) => (y) {{ {body} }}", **weights, bias=normal(37))
        inputs = [normal(2, 37, 3, width) for width in (1, 8, 17, 50)]
        cases[f"{taps}-{before}"] = proto, [([x], onnxruntime_outputs(proto, [x])) for x in inputs]
    engine.check_all(cases)


@pytest.mark.usefixtures("isa")
def test_a_long_chain_of_arithmetic_on_tiles_of_any_shape(engine):
    steps = "".join(f"c{i + 1} = {('Add', 'Mul')[i % 2]} (c{i}, row) " for i in range(14))
    body = f"""a = Sub (column, x) b = Max (a, zero) d = Min (b, row) e = Div (d, column)
        f = Sub (e, x) c0 = Mul (row, f) {steps} y = Div (column, c14)"""
    signature = "(float[m, n] x, float[n] row, float[m, 1] column) => (y)"
    proto, data_sets = model(f"{signature} {{ {body} }}", zero=np.float32(0)), []
    for rows, lanes in [(1, 1), (9, 7), (21, 24), (5, 125), (3, 700), (1, 2500)]:
        x, row, column = normal(rows, lanes), normal(lanes, seed=1), normal(rows, 1, seed=2)
        x[-1, -1] = np.nan
        want = row * (np.minimum(np.maximum(column - x, 0), row) / column - x)
        for _ in range(7):
            want = (want + row) * row
        data_sets.append(([x, row, column], [column / want]))
    engine.check(proto, data_sets, rtol=0, atol=0)


@pytest.mark.parametrize("filters", [2, 3, 9])
def test_several_filters_for_each_channel(engine, filters):
    body = "y = Conv <group = 10, pads = [1, 1, 1, 1], strides = [1, 2]> (x, w, bias)"
    weights = {"w": normal(10 * filters, 1, 3, 3), "bias": normal(10 * filters)}
    proto = model(f"(float[n, 10, h, v] x) => (y) {{ {body} }}", **weights)
    engine.check_with_onnxruntime(proto, [normal(2, 10, 5, 19)])


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_a_large_window_is_pooled_along_one_axis_at_a_time(engine, kind):
    attributes = "kernel_shape = [5, 7], pads = [2, 3, 1, 0], strides = [2, 1], dilations = [1, 2]"
    proto = model(f"(float[n, 19, h, v] x) => (y) {{ y = {kind} <{attributes}> (x) }}")
    engine.check_with_onnxruntime(proto, [normal(2, 19, 9, 20)], [normal(1, 19, 3, 11)])
    launches = engine.launches(proto, "--input-dim", "x=1,19,9,20")
    assert sum(count for name, count in launches.items() if name.startswith("pool")) == 2


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("scale", [0.2, 0.6, 2.5])
def test_a_resize_along_the_lanes(engine, scale):
    body = 'y = Resize <mode = "linear"> (x, , scales)'
    proto = model(f"(float[n, h, v] x) => (y) {{ {body} }}", scales=np.float32([1, 1, scale]))
    engine.check_with_onnxruntime(proto, [normal(2, 9, 130)], [normal(1, 20, 5)], atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 300_001, 1), (3, 70_000, 1), (2, 5000, 37)], ids=str)
def test_threads_share_a_few_long_rows(engine, shape):
    body = """s = ReduceSum (x, one) i = ArgMax <axis = 1> (x) p = Softmax <axis = 1> (x)
        z = MeanVarianceNormalization <axes = [1]> (x)"""
    proto = model(f"(float[a, b, {shape[2]}] x) => (s, i, p, z) {{ {body} }}", one=np.int64([1]))
    x = normal(*shape) + 1
    exact = np.float64(x)
    alone, shared = (engine.run(proto, [x], "--threads", threads) for threads in (1, 5))
    assert [y.tobytes() for y in alone] == [y.tobytes() for y in shared]
    wanted = [
        exact.sum(1, keepdims=True),
        exact.argmax(1, keepdims=True),
        np.exp(exact) / np.exp(exact).sum(1, keepdims=True),
        (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True),
    ]
    for got, want in zip(shared, wanted, strict=True):
        assert relative_error(got, want) < 1e-6


@pytest.mark.usefixtures("isa")
def test_convolutions_with_few_channels_in_a_group(engine):
    """Groups within a vector, of one vector or several, and just one with any number of filters."""
    kinds = [(21, 2, 2), (19, 4, 4), (5, 8, 8), (3, 5, 16), (3, 24, 24), (2, 7, 32)]
    cases = {}
    for groups, channels, filters in [*kinds, (1, 3, 70), (1, 1, 1), (1, 4, 5)]:
        attributes = f"group = {groups}, pads = [1, 4, 0, 2]"
        body = f"""c = Conv <{attributes}, strides = [2, 2]> (x, w, bias) y = Tanh (c)
            z = Conv <{attributes}, dilations = [1, 2]> (x, w)"""
        w, bias = normal(groups * filters, channels, 2, 3) / 4, normal(groups * filters)
        signature = f"(float[n, {groups * channels}, h, v] x) => (y, z)"
        proto = model(f"{signature} {{ {body} }}", w=w, bias=bias)
        inputs = [normal(2, groups * channels, 3, width) for width in (1, 9, 33)]
        inputs[-1][0, -1, 1, 7] = np.nan
        cases[f"{groups}x{channels}"] = (
            proto,
            [([x], onnxruntime_outputs(proto, [x])) for x in inputs],
        )
    engine.check_all(cases)


@pytest.mark.parametrize("dilation", [1, 3])
def test_a_long_line_is_convolved_in_pieces(engine, dilation):
    attributes = f"dilations = [{dilation}], pads = [5, 2]"
    body = f"""c = Conv <{attributes}> (x, w) d = Conv <{attributes}, group = 40> (c, each)
        e = Tanh (d) y = MaxPool <kernel_shape = [3], pads = [1, 1]> (e)"""
    weights = {"w": normal(40, 1, 4), "each": normal(40, 1, 5) / 4}
    proto = model(f"(float[n, 1, s] x) => (y) {{ {body} }}", **weights)
    engine.check_with_onnxruntime(proto, [normal(2, 1, 2503)])


@pytest.mark.usefixtures("isa")
def test_leaky_relus_with_a_slope_of_any_shape(engine):
    body = """a = LeakyRelu (x) b = PRelu (x, row) c = PRelu (x, column)
        e = Expand (row, shape) d = PRelu (e, x)"""
    signature = "(float[5, 37] x, float[37] row, float[5, 1] column) => (a, b, c, d)"
    x = normal(5, 37)
    x[1, :3] = np.nan, np.inf, -np.inf
    row, column = normal(37, seed=1), normal(5, 1, seed=2)
    pairs = (x, np.float32(0.01)), (x, row), (x, column), (row, x)
    wanted = [np.where(a < 0, a * slope, a) for a, slope in pairs]
    proto = model(f"{signature} {{ {body} }}", shape=np.int64([5, 37]))
    engine.check(proto, [([x, row, column], wanted)], rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["float", "double", "int64", "uint8"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_selects_or_sorts_with_ties_in_order(engine, kind, largest):
    body = f"values, positions = TopK <axis = 1, largest = {largest}> (x, k)"
    proto = model(f"({kind}[2, n, 3] x, int64[1] k) => (values, positions) {{ {body} }}")
    data_sets = []
    for length, k in [(1, 1), (40, 7), (900, 0), (900, 1), (900, 50), (900, 300), (900, 900)]:
        x = np.round(normal(2, length, 3) * 20)
        x[0, :, 0].sort()
        x = abs(x).astype(kind) if kind == "uint8" else x.astype(kind.replace("float", "float32"))
        order = np.argsort(-np.float64(x) if largest else x, 1, kind="stable")[:, :k]
        data_sets.append(([x, np.int64([k])], [np.take_along_axis(x, order, 1), order]))
    engine.check(proto, data_sets, rtol=0, atol=0)


@pytest.mark.parametrize(
    "gate",
    [
        "h = HardSwish (u)",
        "g = HardSigmoid <alpha = 0.3, beta = 0.4> (u) h = Mul (g, u)",
        "a = Add (u, three) g = Clip (a, zero, six) m = Mul (u, g) h = Div (m, six)",
        "g = HardSigmoid (u) m = Mul (u, g) h = Add (m, g)",
        "g = HardSigmoid (u) h = Mul (x, g)",
    ],
)
def test_hard_swish_in_each_spelling(engine, gate):
    proto = model(
        f"(float[n, k] x) => (y) {{ u = Mul (x, three) {gate} y = Sub (h, three) }}",
        **{name: np.float32(x) for name, x in {"zero": 0, "three": 3, "six": 6}.items()},
    )
    engine.check_with_onnxruntime(proto, [normal(1, 1)], [normal(7, 21)], [normal(3, 2500)])


@pytest.mark.parametrize("threads", [1, 3])
def test_each_item_and_group_of_a_long_attention_has_its_own_keys(engine, threads):
    body = "y = Attention <q_num_heads = 4, kv_num_heads = 2> (q, k, v)"
    declared = "float[n, i, 32] q, float[n, j, 16] k, float[n, j, 24] v"
    proto = model(f"({declared}) => (y) {{ {body} }}", opset=23)
    sizes = [(2, 130, 70), (3, 600, 5)]
    inputs = [[normal(n, i, 32), normal(n, j, 16), normal(n, j, 24)] for n, i, j in sizes]
    engine.check(proto, [(x, onnxruntime_outputs(proto, x)) for x in inputs], "--threads", threads)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("parts", ["up", "up, x", "x, up, x, far", "far, up"])
@pytest.mark.parametrize("bias", ["", ", b"])
def test_a_pointwise_convolution_goes_before_an_upsampling(engine, mode, parts, bias):
    proto = model(
        f"""(float[n, 40, h, w] x) => (y) {{
        near = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        coarse = MaxPool <kernel_shape = [3, 3], strides = [3, 3]> (x)
        size = Shape <start = 2> (x)
        up = Resize <mode = "{mode}", axes = [2, 3]> (near, , , size)
        far = Resize <mode = "{mode}", axes = [2, 3]> (coarse, , , size)
        all = Concat <axis = 1> ({parts})
        c = Conv(all, weights{bias}) y = Relu(c) }}""",
        weights=normal(48, 40 * len(parts.split()), 1, 1) / 8,
        b=normal(48),
    )
    engine.check_with_onnxruntime(proto, [normal(2, 40, 9, 14)], [normal(1, 40, 3, 3)], atol=1e-4)

    def flops(*flags):
        words = engine.save(proto), "--input-dim", "x=1,40,12,12", "-d", "--json", "-n", 1, *flags
        steps = json.loads(engine("perf", *words).stdout)["steps"]
        return sum(step["flops"] for step in steps if "matmul" in step["name"])

    pixels = sum({"up": 36, "far": 16, "x": 144}[part] for part in parts.split(", "))
    assert flops() == 2 * 48 * 40 * pixels
    assert flops("--disable-pass", "upsample_last") == 2 * 48 * 40 * 144 * len(parts.split())


@pytest.mark.parametrize("side", [3, 14, 28])
def test_a_softmax_of_rows_with_a_decomposed_bias_after_their_first_column(engine, side):
    """As in MViT. Its loads are guarded and gathered, and a tile holds short rows whole."""
    proto = model(
        f"""(float[n, {side * side + 1}] x, float[n, {side}, 1] h, float[n, 1, {side}] w) => (y) {{
        first, rest = Split <axis = 1> (x, sizes) grid = Add(h, w) bias = Flatten(grid)
        biased = Add(rest, bias) all = Concat <axis = 1> (first, biased) y = Softmax(all) }}""",
        sizes=np.int64([1, side * side]),
    )
    inputs = [normal(37, side * side + 1), normal(37, side, 1), normal(37, 1, side)]
    engine.check_with_onnxruntime(proto, inputs)
