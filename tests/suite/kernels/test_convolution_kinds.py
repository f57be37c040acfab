"""Volumes, long filters, ragged groups, odd channels and large depthwise windows on our kernels."""

import numpy as np
import pytest
from harness import FLOATS, model, onnxruntime_outputs
from test_convolution import case, check, convolution, exact, spelled
from test_matmul import STEPS
from test_non_finite import spoiled, whole

pytestmark = pytest.mark.targets("emulated", "gpu")

VOLUMES = [(2, 3, 4, 5), (1, 5, 3, 6), (0, 3, 3, 5)]
IMAGES = [(2, 7, 9), (1, 3, 19), (0, 7, 7)]
LINES = [(2, 37), (1, 150)]


def same(*taps):
    return {"pads": [t // 2 for t in taps] * 2}


# Channels, filters, taps, sizes and attributes.
GEMMS = {
    "volume": (16, 24, [3, 3, 3], VOLUMES, same(3, 3, 3)),
    "strided_volume": (
        8,
        8,
        [3, 2, 3],
        VOLUMES,
        {"strides": [2, 1, 2], "pads": [1, 0, 2, 0, 1, 1]},
    ),
    "dilated_volume": (8, 8, [2, 2, 2], VOLUMES, {"dilations": [2, 1, 3], **same(3, 3, 3)}),
    "strided_voxel": (16, 8, [1, 1, 1], VOLUMES, {"strides": [2, 2, 2]}),
    "spatial": (16, 8, [1, 3, 3], VOLUMES, {"strides": [1, 2, 2], **same(1, 3, 3)}),
    "temporal": (16, 8, [3, 1, 1], VOLUMES, {"strides": [2, 1, 1], **same(3, 1, 1)}),
    "video_stem": (3, 16, [3, 5, 5], VOLUMES, {"strides": [1, 2, 2], **same(3, 5, 5)}),
    "grouped_volume": (16, 16, [2, 2, 2], VOLUMES, {"group": 2}),
    "long_filter": (96, 96, [128], [(1, 9)], {"group": 2, **same(128)}),
    "far_dilation": (8, 8, [3], LINES, {"dilations": [140], "pads": [280, 0]}),
    "ragged_groups": (168, 168, [3, 1], IMAGES, {"group": 3, **same(3, 1)}),
    "wide_groups": (128, 208, [1, 2], IMAGES, {"group": 2}),
    "long_stride": (8, 8, [12], LINES, {"strides": [10]}),
}
DEPTHWISE = {
    "seven": (72, 72, [7, 7], IMAGES, same(7, 7)),
    "five_strided": (256, 256, [5, 5], IMAGES, {"strides": [2, 2], **same(5, 5)}),
    "sliced": (320, 320, [3, 3], IMAGES, same(3, 3)),
    "huge": (6, 6, [17, 23], IMAGES, same(17, 23)),
    "dilated": (8, 8, [5, 5], IMAGES, {"dilations": [2, 3], **same(9, 13)}),
    "dilated_strided": (
        5,
        5,
        [2, 4],
        IMAGES,
        {"dilations": [1, 4], "strides": [1, 6], **same(1, 9)},
    ),
    "long_line": (16, 16, [31], LINES, same(31)),
    "depthwise_volume": (8, 8, [3, 3, 3], VOLUMES, {"strides": [2, 1, 2], **same(3, 3, 3)}),
}
KINDS = GEMMS | {name: (*x[:4], {"group": x[0], **x[4]}) for name, x in DEPTHWISE.items()}
EVERYDAY = ["strided_volume", "far_dilation", "ragged_groups", "seven"]


def of_kind(element, name):
    channels, filters, taps, sizes, attributes = KINDS[name]
    return convolution(element, channels, filters, taps, sizes, **attributes)


def launches_at(engine, proto, size):
    """Without cuDNN, what our families refuse has no launch that is named after a convolution."""
    sizes = [f"--dim-param={axis}={n}" for axis, n in zip("ndhw", size, strict=False)]
    return engine.launches(proto, *sizes, "--disable-pass", "use_cudnn")


def with_shared_taps(target):
    """Lines that end within a tile, at its edge and beyond it."""
    images = [(2, 3, 126), (3, 5, 9), (1, 1, 1)] + [(9, 70, 131)] * (target == "gpu")
    lines = [(3, 70), (1, 1)] + [(5, 20011)] * (target == "gpu")
    volumes = [(2, 2, 3, 11)] + [(3, 20, 21, 37)] * (target == "gpu")
    residual = "y = Add(c, x)"
    return {
        "resident": convolution("float16", 8, 8, [3, 3], images, residual, **same(3, 3)),
        "streamed": convolution("float16", 136, 40, [5, 5], images[1:], **same(5, 5)),
        "dilated": convolution("float16", 8, 16, [7], lines, dilations=[5], pads=[30, 0]),
        "long": convolution("float16", 48, 48, [32], lines, group=2, **same(32)),
        "strided_lines": convolution("float16", 8, 8, [3, 2], images, strides=[2, 1], **same(3, 3)),
        "volume": convolution("float16", 8, 8, [3, 3, 3], volumes, **same(3, 3, 3)),
    }


@pytest.mark.parametrize(
    "tiling",
    ["128x32e"]
    + [pytest.param(x, marks=pytest.mark.slow("emulated")) for x in ("128x64", "128x128e")],
)
def test_taps_that_share_a_tile(engine, target, tiling):
    check(engine, "float16", with_shared_taps(target), "--use", f"matmul={tiling}")


def test_the_commonest_kinds(engine):
    check(engine, "float16", {name: of_kind("float16", name) for name in EVERYDAY})


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("element", FLOATS)
def test_kinds(engine, element):
    check(engine, element, {name: of_kind(element, name) for name in KINDS})


@pytest.mark.slow("emulated")
def test_volumes_in_exact_float32(engine):
    cases = {name: of_kind("float", name) for name in ("volume", "video_stem", "far_dilation")}
    engine.check_all(cases, "--use", "matmul=ours", rtol=STEPS["float"], atol=1e-5)


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("name", KINDS)
def test_a_kind_has_a_kernel_that_runs_its_tail(engine, name):
    channels, filters, taps, sizes, attributes = KINDS[name]
    order = [0, *range(2, len(taps) + 2), 1]
    tail = f"r = Relu(c) y = Transpose <perm = {order}> (r)"
    proto, _ = convolution("float16", channels, filters, taps, sizes, tail, **attributes)
    assert "conv_bias_max" in launches_at(engine, proto, sizes[0])


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("tiling", ["128x160s", "128x64", "128x32e", "64x96c", "64x32/2c"])
def test_every_kind_of_tiling_keeps_to_ragged_groups(engine, tiling):
    cases = {
        "image": convolution("float16", 168, 168, [3, 3], [(5, 33, 29)], group=3, **same(3, 3)),
        "volume": convolution("float16", 128, 208, [3, 2, 3], [(3, 9, 11, 13)], group=2),
    }
    check(engine, "float16", cases, "--use", f"matmul={tiling}")


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("width", [7, 13, 28])
def test_a_fixed_width_is_split_evenly(engine, width):
    nodes = "c = Conv <group = 8, pads = [3, 3, 3, 3]> (x, w) y = Add (c, x)"
    proto, data_sets = case("float16", 8, nodes, [(2, 5, width)], w=exact(8, 1, 7, 7))
    proto.graph.input[0].type.tensor_type.shape.dim[3].dim_value = width
    check(engine, "float16", {"fixed": (proto, data_sets)})


@pytest.mark.slow("emulated")
@pytest.mark.parametrize(
    "pooling",
    [
        "MaxPool <kernel_shape = [3, 3, 3], strides = [2, 2, 2], pads = [1, 1, 1, 1, 1, 1]>",
        "AveragePool <kernel_shape = [2, 2, 2], strides = [2, 2, 2]>",
        "AveragePool <kernel_shape = [1, 3, 3], pads = [0, 1, 1, 0, 1, 1]>",
    ],
)
def test_a_volume_is_pooled_by_a_kernel(engine, pooling):
    w = np.eye(8, dtype=np.float32)[::-1, :, None, None, None]
    nodes = f"c = Conv (x, w) p = {pooling} (c) y = Conv (p, w)"
    proto, data_sets = case("float16", 8, nodes, VOLUMES, w=w)
    check(engine, "float16", {"pooled": (proto, data_sets)})
    launches = launches_at(engine, proto, VOLUMES[0])
    assert sorted(x.split("_")[0] for x in launches) == ["matmul", "pool", "rearrange"]


@pytest.mark.slow("emulated")
def test_a_transposed_volume_is_an_ordinary_convolution(engine):
    nodes = f"y = ConvTranspose {spelled({'strides': [2, 2, 2], **same(3, 3, 3)})} (x, w, b)"
    proto, data_sets = case("float16", 8, nodes, VOLUMES[:2], w=exact(8, 8, 4, 4, 4), b=exact(8))
    check(engine, "float16", {"transposed": (proto, data_sets)})
    assert "conv_bias" in launches_at(engine, proto, VOLUMES[0])


def check_exactly(engine, nodes, x, **weights):
    """In float16, beside ONNX Runtime's answer in float32."""

    def build(name):
        constants = {key: w.astype(FLOATS[name]) for key, w in weights.items()}
        axes = ", ".join(["n", str(x.shape[1]), *"dhw"[: x.ndim - 2]])
        return model(f"({name}[{axes}] x) => (y) {{ {nodes} }}", **constants)

    (y,) = onnxruntime_outputs(build("float"), [x])
    assert np.isfinite(y).any()
    engine.check(build("float16"), [([np.float16(x)], [np.float16(y)])], rtol=0, atol=0)
    return build("float16")


def test_odd_channels_are_not_copied_between_layers(engine):
    nodes = """a = Conv <pads = [0, 1, 1, 0, 1, 1]> (x, k) s = Mul (a, scales) r = Relu (s)
        d = Conv <group = 13, pads = [1, 0, 0, 1, 0, 0]> (r, depthwise, b)
        y = Conv <pads = [1, 0, 0, 1, 0, 0]> (d, t)"""
    proto = check_exactly(
        engine,
        nodes,
        whole(2, 8, 3, 4, 5),
        k=whole(13, 8, 1, 3, 3),
        scales=whole(13, 1, 1, 1),
        depthwise=whole(13, 1, 3, 1, 1),
        b=whole(13),
        t=whole(8, 13, 3, 1, 1),
    )
    launches = launches_at(engine, proto, VOLUMES[0])
    assert sum(launches.values()) == 5, launches  # With the transposes at both ends.


@pytest.mark.slow("emulated")
def test_spare_channels_pass_through_squeeze_and_excite(engine):
    nodes = """a = Conv (x, k) m = GlobalMaxPool (a) s = Conv (m, squeeze) r = Relu (s)
        e = Conv (r, excite) g = Sign (e) p = Mul (a, g) y = Conv (p, t)"""
    weights = {"k": (21, 8), "squeeze": (5, 21), "excite": (21, 5), "t": (11, 21)}
    check_exactly(
        engine, nodes, whole(2, 8, 3, 4), **{x: whole(*weights[x], 1, 1) for x in weights}
    )


@pytest.mark.parametrize("between", ["r = Relu (a)", "q = Reciprocal (a) r = Sign (q)"])
def test_spare_channels_leak_no_nan(engine, between):
    """The spare filters make NaN of the infinite pixel, which the real ones turn into zeros."""
    x = np.abs(whole(1, 8, 3, 3)) + 1
    x[0, 2, 1, 1] = -np.inf
    nodes = f"a = Conv (x, k) {between} y = Conv (r, t)"
    check_exactly(engine, nodes, x, k=np.abs(whole(5, 8, 2, 2)) + 1, t=whole(8, 5, 1, 1))


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("name", ["video_stem", "grouped_volume", "ragged_groups", "long_stride"])
def test_padding_in_the_weights_meets_no_pixel(engine, name):
    channels, filters, taps, sizes, attributes = KINDS[name]
    x = spoiled(sizes[0][0], channels, *(2 * size for size in sizes[0][1:]))
    k = whole(filters, channels // attributes.get("group", 1), *taps, seed=1)
    check_exactly(engine, f"y = Conv {spelled(attributes)} (x, k)", x, k=k)
