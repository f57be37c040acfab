"""Generated kernels whose data does not lie along their last axis, or lies behind views."""

import numpy as np
import pytest
from harness import model, normal, onnxruntime_outputs

TOLERANCES = {"float": {"rtol": 1e-4, "atol": 1e-5}, "float16": {"rtol": 4e-3, "atol": 4e-3}}
DTYPES = {"float": np.float32, "float16": np.float16}


def check(engine, element, text, shapes, opset=20, **constants):
    """The graph is written for float32, which also gives the answers."""
    dtype = DTYPES[element]
    constants = {name: np.asarray(x) for name, x in constants.items()}

    def as_type(to):
        return {
            name: x.astype(dtype).astype(to) if x.dtype == np.float32 and name != "scales" else x
            for name, x in constants.items()
        }

    wide = model(text, opset, **as_type(np.float32))
    data_sets = []
    for sizes in shapes:
        inputs = [normal(*shape, seed=i).astype(dtype) for i, shape in enumerate(sizes)]
        answers = onnxruntime_outputs(wide, [x.astype(np.float32) for x in inputs])
        data_sets.append((inputs, [x.astype(dtype) for x in answers]))
    narrow = model(text.replace("float[", f"{element}["), opset, **as_type(dtype))
    engine.check(narrow, data_sets, **TOLERANCES[element])


@pytest.mark.parametrize(
    ("element", "length", "channels"),
    [
        ("float16", 3, 24),  # A thread holds its rows.
        ("float16", 12, 40),  # A warp does.
        ("float16", 49, 72),  # A block does.
        ("float", 49, 5),
        ("float16", "p", 24),
        ("float", "p", 3),
    ],
)
def test_reductions_down_the_rows(engine, element, length, channels):
    lengths = [1, 130, 1100] if length == "p" else [length]
    check(
        engine,
        element,
        f"""(float[n, {length}, {channels}] x) => (mean, most, shares) {{
            mean = ReduceMean(x, axes) most = ReduceMax(x, axes)
            shares = Softmax <axis = 1> (x) }}""",
        [[(batch, count, channels)] for count in lengths for batch in (1, 3)],
        axes=[1],
    )


def test_a_norm_of_channels_that_come_first(engine):
    check(
        engine,
        "float16",
        """(float[n, 40, 6, 4] x) => (y) {
            last = Transpose <perm = [0, 2, 3, 1]> (x)
            normed = LayerNormalization(last, scale)
            y = Transpose <perm = [0, 3, 1, 2]> (normed) }""",
        [[(3, 40, 6, 4)]],
        scale=normal(40),
    )


def test_a_group_norm_of_channels_that_come_last(engine):
    text = """(float[n, 5, 6, 16] x) => (y) {
        image = Transpose <perm = [0, 3, 1, 2]> (x)
        normed = GroupNormalization <num_groups = 4> (image, scale, bias)
        y = Transpose <perm = [0, 2, 3, 1]> (normed) }"""
    weights = {"scale": normal(16), "bias": normal(16)}
    check(engine, "float16", text, [[(3, 5, 6, 16)]], opset=21, **weights)
    if engine.flag == "--gpu":
        assert "statistics" in engine.launches(model(text, 21, **weights))


def test_a_sum_down_no_rows(engine):
    proto = model(
        "(float[n, p, 8] x, float[n, 1, 8] b) => (y) { s = Add(x, b) y = ReduceSum(s, a) }", a=[1]
    )
    engine.check(proto, [([normal(2, 0, 8), normal(2, 1, 8)], [np.zeros((2, 1, 8), np.float32)])])


@pytest.mark.parametrize(
    ("element", "shape", "sizes"),
    [
        ("float16", "n, 72, 88", [(2, 72, 88)]),  # The last strip is partial.
        ("float16", "n, 150, 49", [(3, 150, 49)]),
        ("float", "n, 3, 1500", [(2, 3, 1500)]),
        ("float", "n, r, c", [(2, 37, 9), (1, 1, 70), (2, 0, 3)]),
    ],
)
def test_transposes(engine, element, shape, sizes):
    text = f"(float[{shape}] x) => (y) {{ t = Transpose <perm = [0, 2, 1]> (x) y = Relu(t) }}"
    check(engine, element, text, [[size] for size in sizes])


def test_a_norm_has_larger_tiles_for_many_rows(engine):
    text = "(float[n, 384] x) => (y) { y = LayerNormalization(x, scale, bias) }"
    check(engine, "float16", text, [[(3, 384)], [(2115, 384)]], scale=normal(384), bias=normal(384))


ROLL = """{0}_tail = Slice({1}, shift, end, {2}) {0}_head = Slice({1}, zero, shift, {2})
          {0} = Concat <axis = {3}> ({0}_tail, {0}_head)"""
SHIFTED_WINDOWS = f"""(float[n, 36, 16] x) => (y, z) {{
    normed = LayerNormalization(x, scale) image = Reshape(normed, square)
    {ROLL.format("down", "image", "one", 1)} {ROLL.format("across", "down", "two", 2)}
    cut = Reshape(across, windows) y = Transpose <perm = [0, 1, 3, 2, 4, 5]> (cut)
    plain = Reshape(x, square) {ROLL.format("back", "plain", "two", 2)}
    total = Add(back, plain) tokens = Reshape(total, flat)
    z = LayerNormalization(tokens, scale) }}"""


def test_norms_beside_rolls_and_windows(engine):
    shapes = {"square": [-1, 6, 6, 16], "windows": [-1, 2, 3, 2, 3, 16], "flat": [-1, 36, 16]}
    bounds = {"zero": [0], "one": [1], "two": [2], "shift": [2], "end": [6]}
    check(engine, "float16", SHIFTED_WINDOWS, [[(3, 36, 16)]], scale=normal(16), **shapes, **bounds)


@pytest.mark.parametrize("norm", ["LayerNormalization", "RMSNormalization"])
def test_a_norm_of_each_head_before_its_rotary(engine, norm):
    check(
        engine,
        "float16",
        f"""(float[n, s, 2, 32] x, float[s, 32] cos, float[s, 32] sin) => (y) {{
            normed = {norm}(x, scale) q = Transpose <perm = [0, 2, 1, 3]> (normed)
            low, high = Split <axis = 3, num_outputs = 2> (q) negated = Neg(high)
            turned = Concat <axis = 3> (negated, low)
            a = Mul(q, cos) b = Mul(turned, sin) y = Add(a, b) }}""",
        [[(2, 5, 2, 32), (5, 32), (5, 32)]],
        opset=23,
        scale=normal(32) / 2,
    )


@pytest.mark.parametrize("mode", ["linear", "cubic", "nearest"])
def test_tokens_are_resized_into_a_concat(engine, mode):
    check(
        engine,
        "float16",
        f"""(float[n, 15, 16] x, float[n, 8, 6, 10] other) => (y) {{
            first = Transpose <perm = [0, 2, 1]> (x) image = Reshape(first, shape)
            large = Resize <mode = "{mode}"> (image, "", scales)
            both = Concat <axis = 1> (large, other) y = Conv(both, w) }}""",
        [[(2, 15, 16), (2, 8, 6, 10)]],
        shape=[-1, 16, 3, 5],
        scales=np.float32([1, 1, 2, 2]),
        w=normal(8, 24, 1, 1) / 8,
    )


def test_deformable_attention(engine):
    """Two heads of 16 channels sample two levels at three points each."""
    level = """{0}_first = Transpose <perm = [0, 2, 1]> ({0})
               {0}_image = Reshape({0}_first, {0}_shape)
               {0}_samples = GridSample({0}_image, {0}_grid)"""
    check(
        engine,
        "float",
        f"""(float[2, 400, 32] fine, float[2, 100, 32] coarse, float[4, 7, 3, 2] fine_grid,
             float[4, 7, 3, 2] coarse_grid, float[4, 1, 7, 6] weights) => (y) {{
            {level.format("fine")} {level.format("coarse")}
            samples = Concat <axis = 3> (fine_samples, coarse_samples) terms = Mul(samples, weights)
            sums = ReduceSum(terms, last) heads = Reshape(sums, joined)
            y = Transpose <perm = [0, 2, 1]> (heads) }}""",
        [[(2, 400, 32), (2, 100, 32), (4, 7, 3, 2), (4, 7, 3, 2), (4, 1, 7, 6)]],
        fine_shape=[4, 16, 20, 20],
        coarse_shape=[4, 16, 10, 10],
        last=[3],
        joined=[2, 32, 7],
    )
