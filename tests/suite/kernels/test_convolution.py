"""The GPU's convolutions and poolings are right in every form, and fuse with what follows them."""

import random
import re

import numpy as np
import onnx
import pytest
from harness import FLOATS, IS_HOPPER, model, normal, onnxruntime_session
from test_matmul import STEPS, each_tiling

pytestmark = pytest.mark.targets("emulated", "gpu")


def exact(*shape, seed=0):
    """Every float type holds these, and float32 holds the sums of their products."""
    return np.round(normal(*shape, seed=seed) * 4).clip(-8, 8) / 8


def case(element, channels, nodes, sizes, **weights):
    """For images of any size, with the answers of ONNX Runtime in float32."""
    axes = ", ".join(["n", str(channels), *"dhw"[: len(sizes[0]) - 1]])

    def build(name):
        constants = {key: x.astype(FLOATS[name]) for key, x in weights.items()}
        return model(f"({name}[{axes}] x) => (y) {{ {nodes} }}", **constants)

    reference, dtype = onnxruntime_session(build("float")), FLOATS[element]
    images = [exact(batch, channels, *rest) for batch, *rest in sizes]
    return build(element), [([x.astype(dtype)], [reference([x])[0].astype(dtype)]) for x in images]


def spelled(attributes):
    pairs = [f"{name} = {value!r}".replace("'", '"') for name, value in attributes.items()]
    return f"<{', '.join(pairs)}>"


def convolution(element, channels, filters, taps, sizes, tail="y = Relu(c)", group=1, **attributes):
    nodes = f"c = Conv {spelled({'group': group, **attributes})} (x, w, b) {tail}"
    w = exact(filters, channels // group, *taps, seed=1) / 8
    return case(element, channels, nodes, sizes, w=w, b=exact(filters))


def check(engine, element, cases, *flags):
    tf32 = ["--tf32"] * (element == "float")
    engine.check_all(cases, *flags, *tf32, rtol=STEPS[element], atol=1e-5)


@each_tiling
def test_every_tiling(engine, target, tiling):
    width = int(re.findall(r"\d+", tiling)[1])
    sizes = [(1, 1, 1), (3, 5, 9)] + [(7, 61, 83)] * (target == "gpu")
    cases = {
        "ragged": convolution("float16", 72, width + 8, [3, 3], sizes, pads=[1, 1, 1, 1]),
        "grouped": convolution(
            "float16", 128, 2 * width, [2, 1], sizes, group=2, strides=[2, 1], pads=[1, 0, 0, 0]
        ),
    }
    check(engine, "float16", cases, "--use", f"matmul={tiling}")


SAME = {"pads": [1, 1, 1, 1]}
# Channels, filters, taps and attributes.
FORMS = {
    "stem": (3, 16, [7, 7], {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    "patches": (3, 16, [10, 10], {"strides": [10, 10]}),
    "odd_channels": (13, 7, [3, 2], {"strides": [1, 2], "pads": [0, 2, 1, 0]}),
    "joined_taps": (24, 16, [3, 3], {"strides": [2, 2]}),
    "strided_point": (16, 24, [1, 1], {"strides": [2, 2]}),
    "dilated": (16, 8, [3, 3], {"dilations": [2, 3], "pads": [2, 3, 2, 3]}),
    "same_upper": (16, 8, [3, 4], {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    "narrow_groups": (128, 128, [3, 3], {"group": 16, **SAME}),
    "multiplier": (6, 12, [3, 3], {"group": 6, **SAME}),
    "depthwise": (24, 24, [3, 3], {"group": 24, **SAME}),
    "depthwise_odd": (5, 5, [5, 4], {"group": 5, "strides": [2, 3], "pads": [2, 0, 1, 3]}),
    "depthwise_dilated": (8, 8, [3, 3], {"group": 8, "dilations": [2, 2], **SAME}),
    "line": (16, 24, [3], {"strides": [2], "pads": [1, 1]}),
    "depthwise_line": (16, 16, [4], {"group": 16, "pads": [3, 0]}),
}
BEYOND_THE_KERNELS = {
    "far_padding": (8, 8, [1, 2], {"pads": [0, 0, 0, 140]}),
    "long_stride": (8, 8, [2, 2], {"strides": [9, 1]}),
    "grouped_volume": (16, 8, [2, 2, 2], {"group": 2, "strides": [9, 1, 1]}),
}


def in_form(element, form):
    channels, filters, taps, attributes = form
    sizes = [(2, 11, 14, 3), (1, 20, 10, 2), (0, 10, 10, 2)]
    sizes = [size[: 1 + len(taps)] for size in sizes]
    return convolution(element, channels, filters, taps, sizes, **attributes)


@pytest.mark.parametrize("element", ["float", "float16"])
@pytest.mark.parametrize("taps", [3, 5, 7])
def test_depthwise_windows_over_a_halved_image(engine, element, taps):
    """ptxas 13.0 has made wrong addresses of such a width."""
    nodes = f"""p = MaxPool <kernel_shape = [1, 1], strides = [2, 2]> (x)
        y = Conv <group = 64, pads = {[taps // 2] * 4}> (p, w)"""
    halved = case(element, 64, nodes, [(3, 22, 17), (1, 8, 10)], w=exact(64, 1, taps, taps) / 8)
    check(engine, element, {"halved": halved})


def test_the_commonest_forms(engine):
    names = ["stem", "narrow_groups", "depthwise_odd"]
    check(engine, "float16", {name: in_form("float16", FORMS[name]) for name in names})


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("element", FLOATS)
def test_forms(engine, element):
    forms = FORMS | BEYOND_THE_KERNELS
    check(engine, element, {name: in_form(element, form) for name, form in forms.items()})


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("name", sorted(FORMS.keys() - {"patches"}))
def test_a_form_has_a_kernel_that_runs_its_tail(engine, name):
    proto = in_form("float16", FORMS[name])[0]
    # Wrapped so that its channels are last at both ends, as they are inside a network.
    last = len(FORMS[name][2]) + 1
    proto.graph.node[-1].output[0] = "r"
    turn = onnx.helper.make_node("Transpose", ["r"], ["y"], perm=[0, *range(2, last + 1), 1])
    proto.graph.node.append(turn)
    assert "conv_bias_max" in engine.launches(proto, "--dim-param", "d=16")


@pytest.mark.parametrize("element", ["float16", "float"])
def test_an_empty_image_is_all_padding(engine, element):
    dtype = FLOATS[element]
    for group in (1, 8):
        b = exact(8).astype(dtype)
        text = f"""({element}[n, 8, h, w] x) => (y) {{
            y = Conv <pads = [1, 1, 1, 1], group = {group}> (x, k, b) }}"""
        proto = model(text, k=exact(8, 8 // group, 2, 2).astype(dtype), b=b)
        want = np.broadcast_to(b[:, None, None], (2, 8, 1, 4))
        engine.check(proto, [([np.zeros((2, 8, 0, 3), dtype)], [want])], rtol=0, atol=0)


@pytest.mark.targets("cpu", "emulated", "gpu")
@pytest.mark.parametrize(("filler", "is_folded"), [(0, True), (1, False)])
def test_only_zero_padding_goes_into_the_convolution(engine, filler, is_folded):
    nodes = """pads = Constant <value_ints = [0, 0, 1, 0, 0, 0, 2, 3]> ()
        p = Pad (x, pads, filler) c = Conv <strides = [2, 1]> (p, w)
        q = Pad (c, pads, filler) y = Conv <pads = [1, 1, 0, 0]> (q, w)"""
    w = np.round(exact(8, 8, 2, 3))
    proto, data_sets = case("float16", 8, nodes, [(2, 5, 4)], w=w, filler=np.array(filler))
    engine.check(proto, data_sets, rtol=0, atol=0)
    assert ("concat" not in engine("read", "-O", engine.save(proto)).stdout) == is_folded


def transposed(element, taps, group=1, **attributes):
    nodes = f"y = ConvTranspose {spelled({'group': group, **attributes})} (x, w, b)"
    sizes = [size[: 1 + len(taps)] for size in [(2, 3, 5, 2), (1, 1, 2, 3)]]
    return case(element, 16, nodes, sizes, w=exact(16, 8 // group, *taps) / 8, b=exact(8))


def test_a_transposed_convolution_whose_stride_divides_its_taps_is_an_ordinary_one(engine):
    cases = {
        "cells": transposed("float16", [2, 2], strides=[2, 2]),
        "overlapping": transposed(
            "float16", [4, 3], strides=[2, 3], pads=[1, 0, 1, 2], output_padding=[1, 2]
        ),
    }
    check(engine, "float16", cases)
    launches = engine.launches(cases["overlapping"][0])
    assert sorted(launches.items()) == [("conv_bias", 1), ("rearrange", 2)]


@pytest.mark.slow("emulated")
@pytest.mark.targets("ref", "cpu", "emulated", "gpu")
def test_other_transposed_convolutions(engine):
    cases = {
        "uneven": transposed("float16", [3, 5], strides=[2, 3], output_padding=[1, 1], **SAME),
        "grouped": transposed("float16", [3, 4], group=4, strides=[2, 2], pads=[0, 1, 0, 0]),
        "volume": transposed("float16", [2, 3, 2], strides=[2, 2, 1]),
        "gaps": transposed("float16", [2, 2], strides=[3, 1], dilations=[1, 2]),
    }
    check(engine, "float16", cases)


LIBRARY_FORMS = ["stem", "odd_channels", "same_upper", "narrow_groups", "depthwise", "line"]


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("element", FLOATS)
def test_cudnn_takes_any_form(engine, element):
    cases = {name: in_form(element, FORMS[name]) for name in LIBRARY_FORMS}
    check(engine, element, cases, "--use", "matmul=library")


@pytest.mark.parametrize(
    ("element", "form"),
    [("float", FORMS["narrow_groups"]), ("float16", BEYOND_THE_KERNELS["grouped_volume"])],
)
def test_cudnn_serves_what_our_kernels_do_not(engine, element, form):
    proto, data_sets = in_form(element, form)
    engine.check(proto, data_sets, rtol=STEPS[element], atol=1e-5)
    sizes = [word for axis in "dhw"[: len(form[2])] for word in ("--dim-param", f"{axis}=8")]
    calls = {"conv", "conv_bias"}
    assert calls & engine.launches(proto, *sizes).keys()
    without = engine.launches(proto, *sizes, "--disable-pass", "use_cudnn")
    # Without TMA, the implicit GEMM has none of its limits.
    assert bool(calls & without.keys()) == (element == "float16" and not IS_HOPPER)


@pytest.mark.parametrize("kernel", ["ours", "library"])
def test_float32_is_not_rounded_to_tf32(engine, kernel):
    x, w = normal(2, 64, 20, 20), normal(64, 64, 3, 3, seed=1) / 24
    proto = model("(float[n, 64, h, w] x) => (y) { y = Conv (x, k) }", k=w)
    data_sets = [([x], onnxruntime_session(proto)([x]))]
    engine.check(proto, data_sets, "--use", f"matmul={kernel}", rtol=0, atol=2e-5)


@pytest.mark.slow("emulated")
def test_float32_needs_no_cudnn_without_groups(engine, target):
    cases = {name: in_form("float", form) for name, form in FORMS.items() if "group" not in form[3]}
    del cases["patches"]
    sizes = [(1, 1, 1), (3, 5, 9)] + [(7, 61, 83)] * (target == "gpu")
    cases["ragged"] = convolution("float", 72, 136, [3, 3], sizes, **SAME)
    flags = ["--disable-pass", "use_cudnn"]
    engine.check_all(cases, *flags, rtol=STEPS["float"], atol=1e-5)
    for name in ("stem", "odd_channels", "dilated"):
        sizes = ["--dim-param", "d=16", "--dim-param", "h=16"]
        assert ("conv" in engine.launches(cases[name][0], *flags, *sizes)) == IS_HOPPER


def test_an_infinite_pixel_reaches_only_its_own_windows_in_float32(engine):
    x, w = normal(1, 3, 16, 16), np.abs(normal(8, 3, 3, 3, seed=1)) / 5
    x[0, 1, 6, 6] = np.inf
    proto = model("(float[n, 3, h, w] x) => (y) { y = Conv <strides = [2, 2]> (x, k) }", k=w)
    data_sets = [([x], onnxruntime_session(proto)([x]))]
    engine.check(proto, data_sets, "--use", "matmul=ours", rtol=0, atol=2e-5)


POOLS = {
    "max": "MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>",
    "max_ceil": "MaxPool <kernel_shape = [2, 5], strides = [2, 2], ceil_mode = 1>",
    "mean": "AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>",
    "mean_of_cells": "AveragePool <kernel_shape = [2, 2], strides = [2, 2]>",
}


def pooled(element, name):
    nodes = f"c = Conv (x, w) p = {POOLS[name]} (c) q = Neg(p) y = Conv (q, w)"
    w = np.eye(16, dtype=np.float32)[::-1, :, None, None]
    return case(element, 16, nodes, [(2, 9, 14), (1, 2, 5)], w=w)


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("element", FLOATS)
def test_poolings(engine, element):
    cases = {name: pooled(element, name) for name in POOLS}
    engine.check_all(cases, rtol=STEPS[element], atol=1e-5)


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("name", POOLS)
def test_a_pooling_is_one_launch_with_its_tail(engine, name):
    launches = engine.launches(
        pooled("float16", name)[0], "--dim-param", "d=8", "--dim-param", "h=8"
    )
    assert sorted(x.split("_")[0] for x in launches) == ["matmul", "pool", "rearrange"]


def drawn(draw, element, largest):
    count, group = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 1, 2, 4, 24])
    channels, filters = (group * draw.choice([1, 3, 8, 16, 72 // group]) for _ in range(2))
    if group > 1 and draw.random() < 0.4:
        channels = filters = group
    taps, strides, dilations = (
        [draw.choice(options) for _ in range(count)]
        for options in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2])
    )
    spans = [(t - 1) * d + 1 for t, d in zip(taps, dilations, strict=True)]
    most = round(largest ** (1 / count))
    sizes = [(draw.randint(1, 3), *(s + draw.randrange(most) for s in spans)) for _ in range(2)]
    pads = [draw.randrange(4) for _ in range(2 * count)]
    attributes = {"strides": strides, "dilations": dilations, "pads": pads}
    return convolution(element, channels, filters, taps, sizes, group=group, **attributes)


@pytest.mark.slow("emulated", "ref")
@pytest.mark.targets("ref", "emulated", "gpu")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("element", FLOATS)
def test_random_convolutions(engine, target, element, seed):
    draw = random.Random(f"{element} {seed}")
    count, largest = (12, 2000) if target != "emulated" else (3, 30)
    cases = {str(i): drawn(draw, element, largest) for i in range(count)}
    check(engine, element, cases)
    if element == "float":
        engine.check_all(cases, rtol=STEPS[element], atol=1e-5)


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_is_clean(engine, tool):
    names = ["stem", "narrow_groups", "depthwise_odd"]
    cases = [engine.case(*in_form("float16", FORMS[name])) for name in names]
    engine.sanitize(tool, "test", *cases, "--rtol=1e-3", "--atol=1e-5")
    floats = engine.case(*in_form("float", FORMS["dilated"]))
    engine.sanitize(tool, "test", floats, "--use", "matmul=ours", "--atol=1e-5")


@pytest.mark.parametrize(
    ("shape", "words"),
    [((1, 8, 2, 9), ["kernel must fit", "3", "2"]), ((1, 5, 9, 9), ["channels", "5", "8"])],
)
def test_an_image_that_does_not_suit_is_refused(engine, shape, words):
    text = "(float16[n, c, h, w] x) => (y) { [edges] y = Conv (x, k) }"
    proto = model(text, k=exact(8, 8, 3, 3).astype(np.float16))
    refusal = engine.refusal(proto, [np.zeros(shape, np.float16)])
    assert all(word in refusal for word in ["edges", *words]), refusal
