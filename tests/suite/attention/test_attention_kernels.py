"""Both families of attention kernels, at the edges of their tiles, against NumPy."""

import json

import numpy as np
import pytest
from attention_oracle import attention, join_heads, padding, split_heads
from harness import ARCHITECTURE, FLOATS, IS_HOPPER, IS_TURING, model, normal

TOLERANCES = {"float": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
LENGTHS = [(1, 1), (2, 7), (1, 65), (1, 129)]
# The longest have more than 32 blocks of keys, and the widest several tiles to an SM.
LONG_LENGTHS = [(2, n) for n in (15, 17, 63, 64, 127, 128, 191, 192, 193, 255, 256, 257)] + [
    (70, 130),
    (1, 1500),
]
FAMILIES = {"wgmma": [], "mma": ["--disable-pass", "use_wgmma"]}


def lengths_for(engine):
    return LENGTHS + (LONG_LENGTHS if engine.target in ("cpu", "gpu") else [])


def check_each_family(engine, kind, proto, data_sets, slack=1):
    case = engine.case(proto, data_sets)
    has_choice = engine.flag == "--gpu" and kind != "float"
    for flags in FAMILIES.values() if has_choice else [[]]:
        engine("test", case, "--rtol", TOLERANCES[kind], "--atol", slack * TOLERANCES[kind], *flags)


@pytest.mark.parametrize(
    ("kind", "mask"),
    [("float", "keys"), ("float16", "none"), ("float16", "lengths"), ("bfloat16", "keys")],
)
def test_microsoft_attention_with_weights_as_inputs(engine, kind, mask):
    dtype, heads, width = FLOATS[kind], 2, 48
    declared = {"none": "", "lengths": ", int32[b] mask", "keys": ", int32[b, s] mask"}[mask]
    inputs = f"{kind}[b, s, {width}] x, {kind}[{width}, 192] w, {kind}[192] bias {declared}"
    node = f"com.microsoft.Attention <num_heads = {heads}> (x, w, bias {declared and ', mask'})"
    w, bias = (normal(width, 192) / 7).astype(dtype), normal(192, dtype=dtype)
    data_sets = []
    for batch, length in lengths_for(engine):
        x = normal(batch, length, width, dtype=dtype)
        counts = np.int32(1 + np.arange(batch) * 37 % length)
        kept = {
            "none": np.ones((batch, length), bool),
            "lengths": np.arange(length) < counts[:, None],
            "keys": padding(batch, length),
        }[mask]
        packed = (x.astype(np.float64) @ w.astype(np.float64) + bias.astype(np.float64)).astype(
            dtype
        )
        q, k, v = (split_heads(part, heads) for part in np.split(packed, 3, 2))
        y = join_heads(attention(q, k, v, np.where(kept, 0, -10000.0)[:, None, None]))
        given = {"none": [], "lengths": [counts], "keys": [np.int32(kept)]}[mask]
        data_sets.append(([x, w, bias, *given], [y.astype(dtype)]))
    check_each_family(engine, kind, model(f"({inputs}) => (y) {{ y = {node} }}"), data_sets, 3)


def masked_model(kind, size, value_size, attributes, heads=2, groups=1):
    inputs = f"""{kind}[b, {heads}, s, {size}] q, {kind}[b, {groups}, t, {size}] k,
        {kind}[b, {groups}, t, {value_size}] v, bool[b, 1, 1, t] mask"""
    return model(f"({inputs}) => (y) {{ y = Attention <{attributes}> (q, k, v, mask) }}", opset=23)


SMALL_FORMS = [
    ("float16", 8, 8, 0),
    ("bfloat16", 21, 7, 0),
    ("float", 12, 20, 0),
    ("float16", 16, 16, 5),
]
LARGE_FORMS = [
    ("float16", 64, 64, 0),
    ("float16", 80, 40, 0),
    ("bfloat16", 128, 128, 0),
    ("float16", 256, 200, 0),
    ("bfloat16", 160, 160, 0),
    ("float16", 192, 128, 5),
    ("float", 64, 64, 5),
    ("float", 256, 256, 0),
]


@pytest.mark.parametrize(
    "form",
    SMALL_FORMS + [pytest.param(form, marks=pytest.mark.slow("emulated")) for form in LARGE_FORMS],
    ids=str,
)
@pytest.mark.parametrize("causal", [0, 1])
def test_peaked_scores_and_hidden_rows(engine, form, causal):
    kind, size, value_size, softcap = form
    dtype, data_sets = FLOATS[kind], []
    uneven = [(2, 1, 70), (2, 70, 3), (1, 3, 0), (0, 2, 2), (1, 2, 1100)]
    if engine.target == "gpu":
        uneven += [(3, 64, 4500), (2, 65, 4500)]
    for batch, queries, keys in [(b, n, n) for b, n in lengths_for(engine)] + uneven:
        # Later keys are larger, so that the running maximum has to rise.
        q = (2 * normal(batch, 2, queries, size)).astype(dtype)
        k = (normal(batch, 1, keys, size, seed=1) * np.linspace(0.2, 3, keys)[:, None]).astype(
            dtype
        )
        v = normal(batch, 1, keys, value_size, dtype=dtype, seed=2)
        mask = padding(batch, keys)[:, None, None]
        mask[1:2] &= keys % 2 == 0  # A sequence with no key at all.
        kept = mask & (np.tri(queries, keys, dtype=bool) | (not causal))
        y = attention(q, k, v, np.where(kept, 0, -np.inf), softcap=softcap)
        data_sets.append(([q, k, v, mask], [y.astype(dtype)]))
    proto = masked_model(kind, size, value_size, f"is_causal = {causal}, softcap = {softcap}.0")
    check_each_family(engine, kind, proto, data_sets, 5 if kind == "float" else 1)


@pytest.mark.targets("cpu", "emulated", "gpu")
@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_blocks_are_never_read(engine, family):
    q, k, v = (normal(1, 1, 512, 8, dtype=np.float16, seed=seed) for seed in range(3))
    mask = (np.arange(512) // 128 % 2 == 1).reshape(1, 1, 1, 512)
    want = attention(q[:, :, :20], k, v, np.where(mask, 0, -np.inf)).astype(np.float16)
    v[:, :, ~mask[0, 0, 0]] = np.nan
    proto = masked_model("float16", 8, 8, "is_causal = 0", heads=1)
    data_sets = [([q[:, :, :count], k, v, mask], [want[:, :, :count]]) for count in (20, 1)]
    engine.check(proto, data_sets, *FAMILIES[family], atol=2e-3)


@pytest.mark.targets("emulated", "gpu")
@pytest.mark.parametrize("size", [24, pytest.param(128, marks=pytest.mark.slow("emulated"))])
def test_the_result_is_quantised_on_its_way_out(engine, size):
    proto = model(
        f"""(float16[b, s, {3 * size}] q, float16[b, t, {3 * size}] k) => (y) {{
            a = Attention <q_num_heads = 3, kv_num_heads = 3> (q, k, k)
            y = QuantizeLinear(a, step, zero) }}""",
        opset=23,
        step=np.float16(1 / 32),
        zero=np.int8(0),
    )
    sizes = [(2, 19, 7), (2, 1, 70), (1, 3, 0), (1, 2, 1100)]
    if engine.target == "gpu":
        sizes += [(70, 130, 130), (40, 192, 70), (40, 255, 70)]
    for batch, queries, keys in sizes:
        q, k = (normal(batch, n, 3 * size, dtype=np.float16, seed=n) for n in (queries, keys))
        y = attention(*(x.reshape(*x.shape[:2], 3, size).swapaxes(1, 2) for x in (q, k, k)))
        want = np.clip(32 * join_heads(y), -128, 127)
        # Half a step of rounding, beside the error of float16.
        np.testing.assert_allclose(
            engine.run(proto, [q, k])[0], want, rtol=4e-3, atol=0.5 + 32 * 4e-3
        )
    launches = engine.launches(proto, "--dim-param", "@s", 70, "@t", 70)
    assert sum(launches.values()) == (1 if IS_HOPPER else 2)


@pytest.mark.targets("emulated", "gpu")
def test_one_query_in_more_heads_than_fill_the_card(engine):
    q, k = (normal(210, 2, length, 8, dtype=np.float16, seed=length) for length in (1, 150))
    mask = padding(210, 150)[:, None, None]
    want = attention(q, k, k, np.where(mask, 0, -np.inf)).astype(np.float16)
    proto = masked_model("float16", 8, 8, "is_causal = 0", groups=2)
    engine.check(proto, [([q, k, k, mask], [want])], atol=TOLERANCES["float16"])


@pytest.mark.targets("emulated", "gpu")
def test_few_queries_share_out_a_long_context(engine):
    proto = masked_model("float16", 16, 16, "is_causal = 0")
    assert engine.launches(proto, "--dim-param", "@s", 2, "@t", 1024)["attention_bias"] == 2
    assert engine.launches(proto, "--dim-param", "@s", 2, "@t", 64)["attention_bias"] == 1
    in_a_cluster = engine.launches(proto, "--dim-param", "@s", 1, "@t", 1024)["attention_bias"]
    assert in_a_cluster == (2 if ARCHITECTURE in ("sm_75", "sm_80", "sm_86", "sm_89") else 1)


@pytest.mark.targets("emulated", "gpu")
@pytest.mark.parametrize(
    "form",
    [("float16", 128, 128, 2, 2), ("bfloat16", 64, 64, 16, 1), ("float16", 40, 72, 14, 2)],
    ids=str,
)
def test_one_query_with_a_mask_for_each_head(engine, form):
    kind, size, value_size, heads, groups = form
    dtype, data_sets = FLOATS[kind], []
    for batch, keys in [(1, 1), (2, 17), (1, 600)] + [(5, 4099)] * (engine.target == "gpu"):
        q = (2 * normal(batch, heads, 1, size)).astype(dtype)
        k = normal(batch, groups, keys, size, dtype=dtype, seed=1)
        v = normal(batch, groups, keys, value_size, dtype=dtype, seed=2)
        ends = 1 + np.arange(batch * heads).reshape(batch, heads, 1, 1) * 577 % keys
        mask = np.arange(keys) < ends
        y = attention(q, k, v, np.where(mask, 0, -np.inf))
        data_sets.append(([q, k, v, mask], [y.astype(dtype)]))
    proto = masked_model(kind, size, value_size, "is_causal = 0", heads, groups)
    proto.graph.input[3].type.tensor_type.shape.dim[1].dim_value = heads
    engine.check(proto, data_sets, rtol=TOLERANCES[kind], atol=TOLERANCES[kind])


def test_float32_keeps_its_range(engine):
    q, k, v = (normal(1, 1, 9, 8, seed=seed) for seed in range(3))
    inputs = [
        q * np.float32(1e-25),
        k * np.float32(1e25),
        v * np.float32(1e35),
        np.ones((1, 1, 1, 9), bool),
    ]
    proto = masked_model("float", 8, 8, "is_causal = 0", heads=1)
    engine.check(
        proto, [(inputs, [attention(*inputs[:3]).astype(np.float32)])], rtol=1e-5, atol=1e30
    )


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("kind", ["float16", "float"])
def test_memory_grows_linearly_with_length(engine, kind):
    if IS_TURING and kind == "float":
        pytest.skip("sm_75 fuses attention in float16 alone")
    length = 32768
    path = engine.save(masked_model(kind, 64, 64, "is_causal = 1", heads=16, groups=16))
    report = engine(
        "perf",
        path,
        "--json",
        "-n",
        1,
        "--dim-param",
        "@s",
        length,
        "@t",
        length,
        "--fill1",
        "mask",
    )
    extra = json.loads(report.stdout)["peak_bytes"] - 4 * 16 * length * 64 * FLOATS[kind].itemsize
    print(f"{kind}: {extra / 1e6:.1f} MB beyond inputs and outputs")
    assert extra < 1e9
