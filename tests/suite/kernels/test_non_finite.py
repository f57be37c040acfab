"""NaN and infinity reach only those results of a convolution that they reach in the model."""

import numpy as np
import pytest
from harness import FLOATS, model, normal, onnxruntime_outputs
from test_convolution import spelled


def whole(*shape, seed=0):
    """Small integers, whose sums every kernel gets exactly. Some are 0, and some -0."""
    return np.round(normal(*shape, seed=seed)).clip(-2, 2)


def spoiled(*shape):
    x = whole(*shape)
    places = np.random.default_rng(shape).choice(x.size, 6, replace=False)
    x.flat[places] = [np.inf, -np.inf, np.nan] * 2
    return x


def case(element, nodes, x, **weights):
    """With the answer of ONNX Runtime in float32."""

    def build(name):
        constants = {key: np.asarray(w, FLOATS[name]) for key, w in weights.items()}
        return model(f"({name}[n, {x.shape[1]}, h, w] x) => (y) {{ {nodes} }}", **constants)

    (y,) = onnxruntime_outputs(build("float"), [x])
    assert np.isfinite(y).any()
    return build(element), [([x.astype(FLOATS[element])], [y.astype(FLOATS[element])])]


def convolution(element, channels, filters, taps, size=(2, 9, 10), **attributes):
    k = whole(filters, channels // attributes.get("group", 1), *taps, seed=1)
    nodes = f"y = Conv {spelled(attributes)} (x, k, b)"
    return case(element, nodes, spoiled(size[0], channels, *size[1:]), k=k, b=whole(filters))


SAME = {"pads": [1, 1, 1, 1]}
# Channels, filters, taps and attributes.
PADDED_FORMS = {
    "stem": (3, 24, [3, 5], {"strides": [2, 2], "pads": [1, 2, 1, 2]}),
    "narrow_groups": (128, 128, [3, 1], {"group": 16, "pads": [1, 0, 1, 0]}),
    "taps_below_stride": (3, 8, [1, 2], {"strides": [2, 3]}),
    "grouped_point": (16, 16, [1, 1], {"group": 2}),
    "ragged_groups": (144, 64, [2, 1], {"group": 2}),
    "multiplier": (6, 12, [3, 3], {"group": 6, **SAME}),
    "odd_channels": (13, 7, [3, 2], {"strides": [1, 2]}),
}


def padded(element, name, **more):
    channels, filters, taps, attributes = PADDED_FORMS[name]
    return convolution(element, channels, filters, taps, **attributes, **more)


def test_padding_in_the_weights_meets_no_pixel(engine):
    cases = {name: padded("float16", name) for name in ("stem", "narrow_groups")}
    engine.check_all(cases, rtol=0, atol=0)


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("element", FLOATS)
def test_every_padded_form(engine, element):
    cases = {name: padded(element, name) for name in PADDED_FORMS}
    engine.check_all(cases, "--tf32", rtol=0, atol=0)


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("tiling", ["128x64", "128x32e", "64x64c", "64x32/2c", "64x64/4c"])
def test_every_kind_of_tiling_leaves_padding_out(engine, tiling):
    cases = {name: padded("float16", name, size=(3, 41, 37)) for name in PADDED_FORMS}
    engine.check_all(cases, "--use", f"matmul={tiling}", rtol=0, atol=0)


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_compute_sanitizer_is_clean(engine, tool):
    cases = [engine.case(*padded("float16", name)) for name in ("stem", "ragged_groups")]
    engine.sanitize(tool, "test", *cases)


@pytest.mark.slow("emulated")
def test_a_stem_before_a_pointwise_convolution(engine):
    nodes = "c = Conv <strides = [2, 2]> (x, k) y = Conv (c, p)"
    k, p = whole(16, 3, 3, 3, seed=1), whole(32, 16, 1, 1)
    engine.check(*case("float16", nodes, spoiled(1, 3, 17, 17), k=k, p=p), "--use", "matmul=paired")


@pytest.mark.targets("ref", "cpu", "gpu")
def test_winograd_falls_back_to_a_direct_convolution(engine):
    k, x = whole(72, 32, 3, 3, seed=1), spoiled(2, 32, 7, 9)
    residual = "c = Conv <pads = [1, 1, 1, 1]> (x, k) y = Add (c, x)"
    # The transforms of these pixels overflow, and no sum of their products does.
    huge = np.sign(normal(1, 32, 6, 6)) * np.float32(2**127)
    one_infinite = k.copy()
    one_infinite[40, 3, 1, 2] = np.inf
    cases = {
        "pixels": case("float", "y = Conv <pads = [1, 0, 1, 2]> (x, k)", x, k=k),
        "residual": case("float", residual, x, k=k[:32]),
        "overflow": case("float", "y = Conv (x, k)", huge, k=k / 1024),
        "weight": case("float", "y = Conv (x, k)", whole(1, 32, 6, 6), k=one_infinite),
    }
    engine.check_all(cases)


def test_one_scale_and_shift_for_all_channels_go_into_the_weights(engine):
    nodes = "c = Conv (x, k) m = Mul (scale, c) y = Add (m, shift)"
    proto, data_sets = case(
        "float", nodes, whole(1, 4, 6, 6), k=whole(8, 4, 2, 2, seed=1), scale=[0.5], shift=[3]
    )
    engine.check(proto, data_sets)
    last = engine.command("read", engine.save(proto), "-O").stdout.split("= conv")[1]
    assert "= mul" not in last
    assert "= add" not in last


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("scale", [np.inf, -3e38, 1e-44])
def test_an_extreme_scale_stays_out_of_the_weights(engine, scale, is_shared):
    nodes = "c = Conv (x, k, b) m = Mul (c, scales) y = Atan (m)"
    x, k = whole(1, 4, 6, 6), whole(300, 4, 2, 2, seed=1) / 64 + np.float32(2**-10)
    if abs(scale) < 1:
        x[0, 1, 2, 2] = np.inf
    else:
        k *= 1024
    scales = np.where(np.arange(300) % 7 == 1, scale, 2).reshape(300, 1, 1)
    scales = scales[1] if is_shared else scales
    engine.check(*case("float", nodes, x, k=k, b=whole(300) + 0.5, scales=scales))


def test_a_transposed_convolution_has_no_padding_for_an_infinite_weight_to_meet(engine):
    k = whole(4, 8, 4, 3, seed=1)
    k[1, 2, 3, 0] = np.inf
    nodes = "y = ConvTranspose <strides = [2, 2]> (x, k)"
    engine.check(*case("float", nodes, whole(1, 4, 3, 3) + 3, k=k))


@pytest.mark.parametrize(("exponent", "want"), [(0.5, [np.inf, 2]), (-0.5, [0, 0.5])])
def test_a_power_of_minus_infinity_is_no_root(engine, exponent, want):
    proto = model("(float[n] x) => (y) { y = Pow(x, e) }", e=np.float32(exponent))
    engine.check(proto, [([np.float32([-np.inf, 4])], [np.float32(want)])])
