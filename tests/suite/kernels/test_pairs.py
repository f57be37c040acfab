"""A convolution and the 1 x 1 convolution after it are one launch, and are right."""

import numpy as np
import pytest
from harness import IS_HOPPER, IS_TURING
from test_convolution import case, exact
from test_image_fusion import AT_A_SIZE, normalising, picking

pytestmark = pytest.mark.targets("emulated", "gpu")

PAIRED = ["--use", "matmul=paired"]
SMALL = [(1, 1, 1), (3, 5, 9), (0, 2, 2)]
BETWEEN = {
    "nothing": "m = Identity (c)",
    "relu": "m = Relu (c)",
    "norm": "s = Mul (c, m_scale) t = Add (s, m_shift) m = Abs (t)",
}


def block(element, channels, middle, filters, between="relu", stride=1, has_bias=True, sizes=SMALL):
    """It is depthwise if `middle` is None, and adds its input where that has its shape."""
    group, middle = (1, middle) if middle else (channels, channels)
    biases = (", b", ", last_b") if has_bias else ("", "")
    nodes = f"""i = Conv (x, turn)
        c = Conv <pads = [1, 1, 1, 1], strides = [{stride}, {stride}], group = {group}>
            (i, w{biases[0]})
        {BETWEEN[between]} p = Conv (m, last{biases[1]})
        {"r = Add (p, i)" if (filters, stride) == (channels, 1) else "r = Neg (p)"}
        y = Conv (r, back)"""
    weights = {
        "turn": np.eye(channels)[::-1, :, None, None],
        "w": picking(middle, channels // group, 3),
        "last": picking(filters, middle, seed=1) - picking(filters, middle, seed=2),
        "back": np.eye(filters)[::-1, :, None, None],
    }
    if has_bias:
        weights |= {"b": exact(middle), "last_b": exact(filters, seed=1)}
    if between == "norm":
        weights |= normalising("m", middle)
    return case(element, channels, nodes, sizes, **weights)


# Channels, the filters of each convolution, and options.
BLOCKS = {
    "depthwise": (24, None, 24, {}),
    "depthwise_ragged": (8, None, 40, {"between": "norm", "stride": 2}),
    "depthwise_bare": (32, None, 64, {"between": "nothing", "has_bias": False}),
    "bottleneck": (136, 24, 136, {}),
    "bottleneck_wide": (64, 128, 512, {"between": "norm", "stride": 2}),
    "bottleneck_ragged": (72, 72, 264, {"between": "norm"}),
    "bottleneck_bare": (64, 64, 256, {"between": "nothing", "has_bias": False}),
}


def named(name, element="float16", sizes=SMALL):
    *widths, options = BLOCKS[name]
    return block(element, *widths, **options, sizes=sizes)


def test_both_kinds(engine):
    cases = {name: named(name) for name in ("depthwise", "bottleneck")}
    engine.check_all(cases, *PAIRED, rtol=0, atol=0)


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("element", ["float16", "bfloat16"])
def test_blocks(engine, target, element):
    sizes = SMALL + [(11, 61, 83)] * (target == "gpu")
    engine.check_all(
        {name: named(name, element, sizes) for name in BLOCKS}, *PAIRED, rtol=0, atol=0
    )


@pytest.mark.slow("emulated")
def test_a_bottleneck_is_right_whichever_way_its_size_has_it_run(engine, target):
    sizes = SMALL + [(11, 61, 83)] * (target == "gpu")
    engine.check(*named("bottleneck", sizes=sizes), rtol=0, atol=0)
    engine("verify", engine.save(named("bottleneck")[0]), "--bisect", *AT_A_SIZE)


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("name", BLOCKS)
def test_a_pair_is_one_step(engine, name):
    launches = engine.launches(named(name)[0], *PAIRED, *AT_A_SIZE)
    (sliding,) = (x for x in launches if x.startswith("conv"))
    assert ("matmul" in sliding) == (not IS_TURING if name.startswith("depthwise") else IS_HOPPER)


@pytest.mark.slow("emulated")
def test_what_others_read_too_is_not_handed_over(engine):
    nodes = """i = Conv (x, last) c = Conv <pads = [1, 1, 1, 1], group = 16> (i, w) m = Relu (c)
        p = Conv (m, last) r = Add (p, m) y = Conv (r, last)"""
    engine.check(
        *case("float16", 16, nodes, SMALL, w=picking(16, 1, 3), last=picking(16, 16)),
        rtol=0,
        atol=0,
    )


@pytest.mark.targets("gpu")
def test_the_winner_of_a_race_is_right(engine):
    engine.check(*named("bottleneck", sizes=[(3, 20, 20)]), "--exhaustive-tune", rtol=0, atol=0)


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_is_clean(engine, tool):
    cases = [engine.case(*named(name)) for name in ("depthwise_ragged", "bottleneck_ragged")]
    engine.sanitize(tool, "test", *cases, *PAIRED)
