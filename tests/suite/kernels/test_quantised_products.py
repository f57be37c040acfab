"""Quantised products run in 8 bits: exactly in integers, and to within rounding if scaled."""

import ml_dtypes
import numpy as np
import pytest
from harness import FLOATS, model, normal, onnxruntime_outputs, relative_error
from test_matmul import STEPS, each_tiling, row_counts

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
DTYPES = {"uint8": np.dtype(np.uint8), "int8": np.dtype(np.int8), "float8e4m3fn": FP8}
OPTIMISING = ("cpu", "emulated", "gpu")


def quantised(name, *shape, seed=0):
    """Over the whole range, so that an instruction that saturated would show."""
    random = np.random.default_rng([seed, *shape])
    if name == "float8e4m3fn":
        return random.integers(-4, 5, shape).astype(FP8)
    info = np.iinfo(name)
    return np.clip(random.integers(info.min - 64, info.max + 64, shape), info.min, info.max).astype(
        name
    )


def wide(x):
    return np.asarray(x).astype(np.float64)


def integer_matmul(seed):
    draw = np.random.default_rng(seed)
    left, right = draw.choice(["uint8", "int8"], 2)
    depth, columns = draw.choice([1, 3, 16, 50, 128, 200, 1040]), draw.choice([1, 7, 64, 72, 263])
    batch = [2] * int(draw.random() < 0.25)
    b = quantised(right, *batch, depth, columns, seed=seed)
    zeros = {
        "y": quantised(left, seed=seed),
        "z": quantised(right, *[columns] * (seed % 2), seed=seed),
    }
    for name in zeros:
        zeros[name] = zeros[name] * zeros[name].dtype.type(draw.random() < 0.6)
    inputs = f"{left}[2, rows, {depth}] a"
    is_input = bool(batch) or draw.random() < 0.25
    inputs += f", {right}{list(map(int, b.shape))} b" * is_input
    proto = model(
        f"({inputs}) => (int32[?, ?, ?] c) {{ c = MatMulInteger(a, b, y, z) }}",
        **zeros | ({} if is_input else {"b": b}),
    )
    all_a = [quantised(left, 2, rows, depth, seed=seed) for rows in (1, 67, 0)]
    answers = [(wide(a) - wide(zeros["y"])) @ (wide(b) - wide(zeros["z"])) for a in all_a]
    pairs = zip(all_a, answers, strict=True)
    return proto, [([a, *[b] * is_input], [c.astype(np.int32)]) for a, c in pairs]


def integer_convolution(seed):
    draw = np.random.default_rng(seed)
    left, right = draw.choice(["uint8", "int8"], 2)
    axes, groups = draw.choice([1, 2, 2, 2]), draw.choice([1, 1, 1, 2, 8])
    channels, filters = draw.choice([1, 3, 16, 40, 64]), draw.choice([1, 8, 20, 32])
    taps = draw.integers(1, 4, axes)
    strides, dilations = (draw.integers(1, 3, axes).tolist() for _ in range(2))
    pads = draw.integers(0, 3, 2 * axes).tolist()
    weights = {
        "w": quantised(right, groups * filters, channels, *taps, seed=seed),
        "y": quantised(left, seed=seed) * DTYPES[left].type(draw.random() < 0.6),
        "z": quantised(right, seed=seed + 1) * DTYPES[right].type(draw.random() < 0.4),
    }
    sizes = ", ".join("hd"[:axes])
    attributes = f"group = {groups}, strides = {strides}, dilations = {dilations}, pads = {pads}"
    proto = model(
        f"""({left}[n, {groups * channels}, {sizes}] x) => (c)
            {{ c = ConvInteger <{attributes}> (x, w, y, z) }}""",
        **weights,
    )
    # Sums of so few of these are exact in float32, for which ONNX Runtime has every form.
    plain = model(
        f"(float[n, {groups * channels}, {sizes}] x) => (c) {{ c = Conv <{attributes}> (x, k) }}",
        k=(wide(weights["w"]) - wide(weights["z"])).astype(np.float32),
    )
    images = [
        quantised(left, n, groups * channels, *size[:axes]) for n, *size in [(2, 5, 7), (1, 9, 6)]
    ]
    centred = [(wide(x) - wide(weights["y"])).astype(np.float32) for x in images]
    answers = [onnxruntime_outputs(plain, [x])[0] for x in centred]
    assert all(np.abs(answer).max() < 2**24 for answer in answers)
    return proto, [([x], [c.astype(np.int32)]) for x, c in zip(images, answers, strict=True)]


@pytest.mark.parametrize("make", [integer_matmul, integer_convolution])
@pytest.mark.parametrize(
    "share", [0, *(pytest.param(i, marks=pytest.mark.slow("emulated")) for i in range(1, 8))]
)
def test_integer_products_are_exact(engine, make, share):
    count = 2 if engine.target == "emulated" else 6
    seeds = range(count * share, count * (share + 1))
    engine.check_all({f"seed{seed}": make(seed) for seed in seeds}, rtol=0, atol=0)


@pytest.mark.parametrize("groups", [1, 3])
def test_weights_with_a_zero_point_on_one_channel_to_a_group(engine, groups):
    proto = model(
        f"""(uint8[n, {groups}, 5, 5] x) => (c)
            {{ c = ConvInteger <group = {groups}, pads = [1, 1, 1, 1]> (x, w, y, z) }}""",
        w=quantised("uint8", 2 * groups, 1, 2, 2),
        y=np.uint8(3),
        z=np.uint8(100),
    )
    engine.check_with_onnxruntime(proto, [quantised("uint8", 2, groups, 5, 5)], rtol=0, atol=0)


def scaled_matmul(name, element, depth, columns, all_rows):
    dtype = FLOATS[element]
    w = quantised("int8" if name == "uint8" else name, depth, columns)
    scales = (2.0 ** -np.random.default_rng(0).integers(7, 10, columns)).astype(dtype)
    zero, bias = DTYPES[name].type(100 * (name == "uint8")), normal(columns, dtype=dtype)
    proto = model(
        f"""({name}[rows, {depth}] x) => (y) {{ a = DequantizeLinear(x, s, zero)
            b = DequantizeLinear <axis = 1> (w, scales) y = Gemm(a, b, bias) }}""",
        w=w,
        scales=scales,
        s=dtype.type(2**-6),
        zero=zero,
        bias=bias,
    )
    inputs = [quantised(name, rows, depth) for rows in all_rows]
    answers = [(wide(x) - wide(zero)) / 64 @ (wide(w) * wide(scales)) + wide(bias) for x in inputs]
    return proto, [([x], [y.astype(dtype)]) for x, y in zip(inputs, answers, strict=True)]


@pytest.mark.targets(*OPTIMISING)  # In 16 bits, ref rounds a product before it adds the bias.
@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize(
    "element",
    [
        "float",
        *(pytest.param(x, marks=pytest.mark.slow("emulated")) for x in ("float16", "bfloat16")),
    ],
)
def test_scaled_products(engine, name, element):
    step = 1e-6 if element == "float" else STEPS[element]
    engine.check(*scaled_matmul(name, element, 136, 72, [1, 65]), rtol=step, atol=2e-5)


@pytest.mark.targets("emulated", "gpu")
@each_tiling
def test_quantised_matmuls_in_every_tiling(engine, target, tiling):
    rows = row_counts(target, tiling)
    cases = {"uint8": scaled_matmul("uint8", "float16", 48, 264, rows)}
    if target == "gpu":
        cases |= {name: scaled_matmul(name, "float16", 656, 251, rows) for name in list(DTYPES)[1:]}
    engine.check_all(cases, "--use", f"matmul={tiling}", rtol=STEPS["float16"], atol=2e-5)


@pytest.mark.slow("emulated")
@pytest.mark.parametrize(("channels", "taps", "stride"), [(3, 7, 2), (16, 3, 1), (48, 1, 2)])
def test_convolutions_in_fp8(engine, channels, taps, stride):
    x, w = (
        quantised("float8e4m3fn", 2, channels, 13, 9),
        quantised("float8e4m3fn", 24, channels, taps, taps),
    )
    convolve = f"y = Conv <pads = {[taps // 2] * 4}, strides = {[stride] * 2}> (a, b)"
    plain = model(f"(float[2, {channels}, 13, 9] a) => (y) {{ {convolve} }}", b=np.float32(w) / 64)
    proto = model(
        f"""(float8e4m3fn[n, {channels}, 13, 9] x) => (y) {{
            a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) {convolve} }}""",
        w=w,
        s=np.float32(1 / 8),
    )
    engine.check(proto, [([x], onnxruntime_outputs(plain, [np.float32(x)]))], rtol=1e-6, atol=2e-5)


@pytest.mark.parametrize("name", DTYPES)
def test_saturation(engine, name):
    edges = [np.inf, 1e30, 460, 255.5, 254.5, 127.5, 126.5, 2.5, 1.5, 0.5, 0.25, 2**-10, 0]
    x = np.float32([*edges, *np.negative(edges), *(100 * normal(38))])
    proto = model(
        "(float[n, 32] x) => (y) { y = QuantizeLinear(x, s, zero) }",
        s=np.float32(1),
        zero=DTYPES[name].type(0),
    )
    if name == "float8e4m3fn":
        want = np.clip(x, -448, 448).astype(FP8)
    else:
        want = np.clip(np.rint(x), np.iinfo(name).min, np.iinfo(name).max).astype(name)
    engine.check(proto, [([x.reshape(2, 32)], [want.reshape(2, 32)])], rtol=0, atol=0)


def residual_block(name):
    """As ONNX Runtime quantises one: its ReLUs are left to the ranges, which start at zero."""
    nodes, weights = "", {"zero": DTYPES[name].type(np.iinfo(name).min), "s": np.float32(0.03)}

    def requantise(value):
        return f"""{value}_q = QuantizeLinear({value}, s, zero)
            {value}_r = DequantizeLinear({value}_q, s, zero) """

    for conv, source, taps in [("a", "x", 3), ("b", "p", 1), ("c", "b", 3)]:
        nodes += (
            requantise(source)
            + f"""{conv}_w = DequantizeLinear <axis = 0> ({conv}_k, {conv}_s)
            {conv} = Conv <pads = {[taps // 2] * 4}> ({source}_r, {conv}_w, {conv}_b) """
        )
        if conv == "a":
            nodes += (
                "p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (a) "
            )
        weights[f"{conv}_k"] = quantised("int8", 32, 32, taps, taps)
        weights[f"{conv}_s"] = (1 + np.abs(normal(32))) / np.float32(1200 * taps)
        weights[f"{conv}_b"] = normal(32)
    nodes += f"sum = Add(c, p_r) {requantise('sum')} y = Identity(sum_r)"
    return model(f"(float[n, 32, 10, 8] x) => (float[n, 32, 5, 4] y) {{ {nodes} }}", **weights)


@pytest.mark.targets(*OPTIMISING)
@pytest.mark.parametrize(
    "name", ["int8", pytest.param("uint8", marks=pytest.mark.slow("emulated"))]
)
def test_activations_stay_narrow(engine, name):
    proto, x = residual_block(name), np.abs(normal(3, 32, 10, 8))
    (got,), (want,) = engine.run(proto, [x]), onnxruntime_outputs(proto, [x])
    assert relative_error(got, want) < 2e-3
    launches = engine.launches(proto)
    assert sum(count for kernel, count in launches.items() if "int8" in kernel) == 3
    # Beside those: quantising the input, the pooling, and transposing the output.
    assert sum(launches.values()) <= 7


@pytest.mark.targets(*OPTIMISING)
def test_a_shortcut_waits_as_quantised(engine):
    w, x = quantised("int8", 32, 32, 1, 1), quantised("int8", 2, 32, 5, 4)
    proto = model(
        """(int8[n, 32, 5, 4] x) => (y) { a = DequantizeLinear(x, s) b = DequantizeLinear(w, s)
            short = Conv(a, b) q = QuantizeLinear(short, t, zero) r = DequantizeLinear(q, t)
            long = Conv <pads = [1, 1, 1, 1]> (a, c) y = Add(long, r) }""",
        w=w,
        c=normal(32, 32, 3, 3),
        s=np.float32(1 / 64),
        t=np.float32(1 / 2),
        zero=np.int8(0),
    )
    assert relative_error(engine.run(proto, [x])[0], onnxruntime_outputs(proto, [x])[0]) < 1e-5
    assert ["int8" in name for name in engine.launches(proto) if "saturate" in name] == [True]


@pytest.mark.parametrize("name", ["uint8", "int8"])
@pytest.mark.parametrize("channels", [6, 12, 16])
def test_the_greatest_level_of_a_window(engine, name, channels):
    proto = model(
        f"""(float[n, {channels}, 11, 6] x) => (y) {{
            p = MaxPool <kernel_shape = [3, 2], strides = [2, 1], pads = [1, 1, 1, 1]> (x)
            y = QuantizeLinear(p, s, zero) }}""",
        s=np.float32(1),
        zero=DTYPES[name].type(0),
    )
    x = np.float32(quantised(name, 2, channels, 11, 6))
    engine.check(proto, [([x], onnxruntime_outputs(proto, [x]))], rtol=0, atol=0)


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_is_clean(engine, tool):
    engine.sanitize(tool, "run", engine.save(residual_block("int8")), "--fp16")
    engine.sanitize(
        tool, "test", engine.case(*scaled_matmul("float8e4m3fn", "float", 136, 72, [65]))
    )
