"""Linear attention, causal convolution and the small operators around them."""

import numpy as np
import pytest
from harness import IS_TURING, normal, onnxruntime_outputs, relative_error, single_node
from onnx.reference import ReferenceEvaluator


def unit_heads(*shape, seed):
    x = normal(*shape, seed=seed)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def recurrence(batch, length, heads, depth, width, rule, by_element):
    """The inputs of LinearAttention. `heads` are those of the queries, the keys and the values."""
    decays = depth if by_element else 1
    return [
        normal(batch, length, heads[0] * depth),
        unit_heads(batch, length, heads[1], depth, seed=1).reshape(batch, length, heads[1] * depth),
        normal(batch, length, heads[2] * width, seed=2),
        normal(batch, heads[2], depth, width, seed=3),
        -np.abs(normal(batch, length, heads[2] * decays, seed=4)) / 9 if "gated" in rule else None,
        np.abs(np.sin(normal(batch, length, heads[2], seed=5))) if "delta" in rule else None,
    ]


def fed_by_token(inputs):
    return {i: [0] if i == 3 else [0, 1] for i, x in enumerate(inputs) if x is not None}


@pytest.mark.parametrize(
    ("heads", "depth", "width", "rule", "by_element"),
    [
        ((1, 1, 2), 128, 32, "gated_delta", False),
        ((4, 2, 2), 36, 70, "gated_delta", True),
        ((2, 2, 2), 7, 5, "delta", False),
        ((2, 1, 2), 16, 16, "gated", True),
        ((1, 1, 1), 1, 1, "linear", False),
    ],
)
def test_linear_attention_at_any_length(engine, heads, depth, width, rule, by_element):
    sets = [recurrence(*x, heads, depth, width, rule, by_element) for x in [(1, 1), (2, 35)]]
    options = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    proto, _ = single_node("LinearAttention", sets[0], 2, fed=fed_by_token(sets[0]), **options)
    engine.check_with_onnxruntime(proto, *([x for x in s if x is not None] for s in sets))


@pytest.mark.targets("emulated", "gpu")
@pytest.mark.parametrize(
    ("heads", "depth", "width", "rule", "dtype"),
    [
        ((1, 1, 2), 128, 72, "gated_delta", np.float32),
        ((4, 1, 2), 48, 5, "gated_delta", np.float16),
        pytest.param((1, 1, 1), 16, 16, "gated", np.float32, marks=pytest.mark.slow("emulated")),
        pytest.param((2, 2, 2), 32, 32, "delta", np.float32, marks=pytest.mark.slow("emulated")),
    ],
)
def test_a_prompt_goes_through_linear_attention_in_chunks(engine, heads, depth, width, rule, dtype):
    sets = [recurrence(*x, heads, depth, width, rule, False) for x in [(2, 97), (1, 64)]]
    if "gated" in rule:
        sets[0][4][1, 40:50] = -200  # These decays are zero.
    options = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}

    def node_for(inputs):
        return single_node("LinearAttention", inputs, 2, fed=fed_by_token(inputs), **options)

    def cast(inputs, to):
        return [x if x is None else x.astype(to) for x in inputs]

    proto, _ = node_for(cast(sets[0], dtype))
    for inputs in sets:
        want = onnxruntime_outputs(*node_for(cast(cast(inputs, dtype), np.float32)))
        got = engine.run(proto, node_for(cast(inputs, dtype))[1])
        assert max(map(relative_error, got, want)) < (1e-5 if dtype == np.float32 else 1e-3)
    launches = engine.launches(proto, "--inputs", engine.inputs(node_for(cast(inputs, dtype))[1]))
    # Without TF32 there is only the recurrent kernel, which is a single launch.
    assert launches["linear_attention"] == (1 if IS_TURING else 2)


def test_the_state_after_each_token(engine):
    inputs = recurrence(2, 5, (2, 2, 4), 6, 3, "gated_delta", True)
    options = {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4, "domain": "", "opset": 29}
    proto, _ = single_node("LinearAttention", inputs, 3, fed=fed_by_token(inputs), **options)
    empty = recurrence(2, 0, (2, 2, 4), 6, 3, "gated_delta", True)
    feeds = {f"in{i}": x for i, x in enumerate(inputs)}
    nothing = [np.zeros((2, 0, 12), np.float32), empty[3], np.zeros((2, 0, 4, 6, 3), np.float32)]
    engine.check(proto, [(inputs, ReferenceEvaluator(proto).run(None, feeds)), (empty, nothing)])


@pytest.mark.parametrize(
    ("tokens", "is_packed", "gate", "by_element"),
    [
        ((2, 5), False, "none", False),
        ((10,), False, "softplus", False),
        ((2, 5), True, "softplus", True),
        ((10,), True, "sigmoid", True),
    ],
)
@pytest.mark.slow("emulated")
def test_gated_delta_net(engine, tokens, is_packed, gate, by_element):
    qkv = [normal(*tokens, 2, 8), normal(*tokens, 2, 8, seed=1), normal(*tokens, 4, 6)]
    qkv[1][..., 0, :] *= 1e-4  # So that the epsilon of its norm shows.
    if is_packed:
        qkv = [np.concatenate([x.reshape(*tokens, -1) for x in qkv], -1), None, None]
    per_head = (4, 8) if by_element else (4,)
    gates = [-np.abs(normal(*tokens, *per_head)), normal(*tokens, 4, seed=1), normal(2, 4, 6, 8)]
    rates = [] if gate == "none" else [normal(4), normal(*per_head, seed=1)]
    options = {"gate_activation": gate, "beta_activation": "sigmoid", "qk_l2_norm": 1}
    engine.check_with_onnxruntime(
        *single_node("GatedDeltaNet", [*qkv, None, *gates, *rates], 2, **options)
    )


@pytest.mark.parametrize(
    ("taps", "dilation", "channels_last", "has_state"),
    [(4, 1, 0, True), (3, 2, 1, True), (1, 1, 0, False), (20, 1, 0, False)],
)
def test_causal_convolution(engine, taps, dilation, channels_last, has_state):
    def operands(length):
        shape = (lambda n: (2, n, 3, 4)) if channels_last else (lambda n: (2, 12, n))
        state = normal(*shape((taps - 1) * dilation), seed=1) if has_state else None
        return [normal(*shape(length)), normal(12, 1, taps), normal(12), state]

    fed = {0: [1 if channels_last else 2]} | ({3: []} if has_state else {})
    options = {"dilation": dilation, "channels_last": channels_last, "activation": "silu"}
    proto, _ = single_node("CausalConvWithState", operands(1), 2, fed=fed, **options)
    engine.check_with_onnxruntime(proto, *([operands(n)[i] for i in fed] for n in (1, 9)))


def rotary_operands(*shape):
    angles = normal(20, 8)
    positions = np.random.default_rng(0).integers(20, size=(3, 2, 5))
    return [normal(*shape), positions, np.cos(angles), np.sin(angles)]


SMALL_OPERATORS = {
    "gate": (
        "LinearAttentionGate",
        [9 * normal(2, 3, 4), normal(4), -np.exp(normal(4)), normal(2, 3, 4, seed=1)],
        2,
        {},
    ),
    "norm": ("GatedRMSNorm", [normal(2, 3, 24), normal(8), normal(2, 3, 24, seed=1)], 1, {}),
    "sigmoid norm": (
        "GatedRMSNorm",
        [normal(3, 8), normal(8), normal(3, 8, seed=1)],
        1,
        {"activation": "sigmoid", "epsilon": 0.1},
    ),
    "add": ("GatedAdd", [normal(2, 3, 8), normal(2, 3, 8, seed=1), normal(2, 3, 1)], 1, {}),
    "silu": ("ScaledSiLU", [normal(9)], 1, {"alpha": 0.3}),
    "silu by input": ("ScaledSiLU", [normal(9), np.float32(2)], 1, {"alpha": 0.3}),
    "sections": (
        "MRotaryEmbedding",
        rotary_operands(2, 5, 48),
        1,
        {"mrope_section": [2, 3, 3], "scale": 0.5, "num_heads": 3},
    ),
    "turns": (
        "MRotaryEmbedding",
        rotary_operands(2, 3, 5, 24),
        1,
        {
            "mrope_section": [5, 2, 1],
            "mrope_layout": 1,
            "interleaved": 1,
            "rotary_embedding_dim": 16,
            "num_heads": 3,
        },
    ),
    "inverse": ("Inverse", [normal(2, 3, 5, 5) * (1 - np.eye(5, dtype=np.float32))], 1, {}),
    "transposed": ("TransposeMatMul", [normal(4, 3), normal(4, 5)], 1, {"transA": 1}),
}


@pytest.mark.slow("emulated")
def test_the_small_operators(engine):
    cases = {}
    for name, (operator, operands, outputs, options) in SMALL_OPERATORS.items():
        proto, inputs = single_node(operator, operands, outputs, **options)
        cases[name] = proto, [(inputs, onnxruntime_outputs(proto, inputs))]
    engine.check_all(cases)


@pytest.mark.parametrize("is_fused", [False, True])
def test_clamped_swiglu(engine, is_fused):
    gate, up = 3 * normal(4, 6), 3 * normal(4, 6, seed=1)
    options = {"limit": 2.0, "activation_alpha": 1.7, "activation_beta": 1.0}
    operands = [np.concatenate([gate, up], 1)] if is_fused else [gate, up]
    proto, inputs = single_node("SwiGLU", operands, 1, **options)
    gate = np.minimum(gate, 2)
    engine.check(proto, [(inputs, [gate / (1 + np.exp(-1.7 * gate)) * (up.clip(-2, 2) + 1)])])


@pytest.mark.parametrize("skip_shape", [(2, 3, 5, 8), (2, 1, 1, 8), (2, 8)])
@pytest.mark.slow("emulated")
def test_skip_group_norm(engine, skip_shape):
    x, skip = normal(2, 3, 5, 8), normal(*skip_shape, seed=1)
    gamma, beta, bias = (normal(8, seed=seed) for seed in range(3))
    proto, inputs = single_node(
        "SkipGroupNorm", [x, gamma, beta, skip, bias], 2, groups=2, activation=1
    )
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    groups = total.reshape(2, 15, 2, 4)
    centred = groups - groups.mean((1, 3), keepdims=True)
    y = (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(
        x.shape
    ) * gamma + beta
    engine.check(proto, [(inputs, [y / (1 + np.exp(-y)), total])])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state_window": 2}, "'state_window' is supported only as 0, found 2"),
        ({"update_rule": "delta"}, "the rule 'delta' takes no decay and a beta"),
        ({"q_num_heads": 3}, "the number of heads must divide the width"),
    ],
)
def test_a_mistake_is_named(ref, options, words):
    inputs = recurrence(1, 2, (2, 2, 2), 4, 4, "gated_delta", False)
    options = {"q_num_heads": 2, "kv_num_heads": 2} | options
    assert words in ref.refusal(*single_node("LinearAttention", inputs, 2, **options))
