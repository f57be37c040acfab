"""Mixtures of experts and grouped matmuls, against ONNX Runtime where it can run them."""

import ml_dtypes
import numpy as np
import pytest
from harness import FLOATS, model, normal, onnxruntime_outputs, relative_error, single_node

EXPERTS, HIDDEN, INNER = 5, 128, 64
TOKENS = {0: [0], 1: [0]}
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}


def each_kernel(engine):
    """Flags for the GPU's GEMV and its GEMMs, as weights so small would always get the first."""
    kernels = "rows", "128x128", "128x128m"
    return [["--use", f"matmul={x}"] for x in kernels] if engine.flag == "--gpu" else [[]]


def tokens(count, dtype=np.float32):
    return [normal(count, HIDDEN, dtype=dtype), normal(count, EXPERTS, dtype=dtype)]


def float_experts(first_rows=2 * INNER):
    """The weights and biases of two projections."""
    return [
        normal(EXPERTS, first_rows, HIDDEN) / 8,
        normal(EXPERTS, first_rows),
        normal(EXPERTS, HIDDEN, INNER) / 8,
        normal(EXPERTS, HIDDEN),
    ]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def interleaved_swiglu(h):
    return h[..., ::2] * sigmoid(h[..., ::2]) * h[..., 1::2]


def mixture(x, logits, first, second, activate=interleaved_swiglu, shares=None):
    """In float64, with each token's best two experts and no biases."""
    chosen = np.argsort(-np.float64(logits), axis=1, kind="stable")[:, :2]
    if shares is None:
        shares = softmax(np.take_along_axis(np.float64(logits), chosen, 1))
    h = activate(np.einsum("mk,msnk->msn", np.float64(x), np.float64(first)[chosen]))
    return np.einsum("ms,msk,msnk->mn", shares, h, np.float64(second)[chosen])


def pack(codes, bits):
    """Each row as a stream of bits, the lowest first."""
    stream = (codes[..., None] >> np.arange(bits)) & 1
    return np.packbits(stream.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


class Quantised:
    """Random weights [EXPERTS, rows, depth], in blocks of `block`."""

    def __init__(self, rows, depth, bits, block, has_zeros=False):
        rng = np.random.default_rng([rows, depth, bits])
        blocks = (EXPERTS, rows, depth // (block or depth))
        self.bits, self.codes = bits, rng.integers(2**bits, size=(EXPERTS, rows, depth))
        zeros = rng.integers(2**bits, size=blocks) if has_zeros else np.full(blocks, 2**bits // 2)
        scales = np.float32(np.float16(rng.uniform(0.2, 0.4, blocks) / 2**bits))
        centred = self.codes.reshape(*blocks, -1) - zeros[..., None]
        self.values = (centred * scales[..., None]).reshape(self.codes.shape)
        self.scales = scales if block else scales[..., 0]
        self.zeros = pack(zeros if block else zeros[..., 0], bits) if has_zeros else None

    def plain(self):
        return pack(self.codes, self.bits)

    def for_cutlass(self, interleaves=True):
        """By the steps of ONNX Runtime's preprocess_weights_for_mixed_gemm, as [K, N / pack]."""
        _, rows, depth = self.codes.shape
        run, turns, word = 128 // self.bits, 16 // self.bits, 32 // self.bits
        in_run = [8 * j + 2 * t + e for t in range(4) for j in range(run // 8) for e in range(2)]
        codes = self.codes.reshape(-1, run)[:, in_run]
        if interleaves:
            codes = codes.reshape(-1, turns, depth // 64, 64).swapaxes(1, 2)
        codes = codes.reshape(-1, word)[:, [*range(0, word, 2), *range(1, word, 2)]]
        return pack(codes.reshape(EXPERTS, depth, rows), self.bits)


def qmoe(first, second, stored, dtype=np.float32, more=(), **options):
    operands = [stored(first), first.scales.astype(dtype), None]
    operands += [stored(second), second.scales.astype(dtype), None, None, None, None]
    operands += [first.zeros, second.zeros, None, *more]
    options = SWIGLU | {"expert_weight_bits": first.bits} | options
    return single_node("QMoE", tokens(1, dtype) + operands, 1, fed=TOKENS, **options)[0]


def two_projections(bits, block, has_zeros=False):
    return [
        Quantised(rows, depth, bits, block, has_zeros)
        for rows, depth in [(2 * INNER, HIDDEN), (HIDDEN, INNER)]
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"activation_type": "relu"},
        {"activation_type": "gelu", "k": 3},
        {"activation_type": "silu", "k": EXPERTS, "normalize_routing_weights": 1},
        {"activation_type": "identity", "k": 2},
        SWIGLU,
        SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@pytest.mark.slow("emulated")
def test_float_experts(engine, options):
    weights = float_experts(2 * INNER if "swiglu_fusion" in options else INNER)
    proto, _ = single_node("MoE", tokens(1) + weights, 1, fed=TOKENS, **options)
    engine.check_with_onnxruntime(proto, tokens(1), tokens(70), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "activate"),
    [
        ({"activation_type": "swiglu", "swiglu_fusion": 2}, lambda g, u: g * sigmoid(g) * u),
        ({"activation_type": "swiglu"}, lambda g, u: g * sigmoid(g) * u),
        ({"activation_type": "silu"}, lambda g, u: g * sigmoid(g) * u),
        ({"activation_type": "relu2"}, lambda g, u: np.maximum(g, 0) ** 2 * u),
        (
            {"activation_type": "geglu", "swiglu_fusion": 2},
            lambda g, u: g * sigmoid(1.5957691 * (g + 0.044715 * g**3)) * u,
        ),
        (
            {"activation_type": "swiglu", "swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            lambda g, u: np.minimum(g * sigmoid(g), 0.5) * u.clip(-0.5, 0.5),
        ),
    ],
)
@pytest.mark.targets("ref", "cpu", "gpu")
def test_the_forms_that_only_its_cuda_kernels_take(engine, options, activate):
    first, _, second, _ = float_experts()
    weights = [first, None, second]
    if "swiglu_fusion" not in options:
        weights = [first[:, :INNER], None, second, None, first[:, INNER:]]
    proto, inputs = single_node(
        "MoE", tokens(9) + weights, 1, fed=TOKENS, k=2, normalize_routing_weights=1, **options
    )
    want = mixture(*inputs, first, second, lambda h: activate(h[..., :INNER], h[..., INNER:]))
    engine.check(proto, [(inputs, [np.float32(want)])], atol=1e-4)


@pytest.mark.slow("emulated")
def test_the_sparse_mixer(engine):
    """Only a logit within 2% of a chosen one takes some of its share."""
    first, _, second, _ = float_experts()
    inputs = [normal(2, HIDDEN), np.float32([[1, 5, 4.95, 2, 4.88], [3, -1, 2, 0, 1]])]
    options = SWIGLU | {"use_sparse_mixer": 1}
    proto, _ = single_node("MoE", [*inputs, first, None, second], 1, fed=TOKENS, **options)
    shares = np.array([[softmax(np.r_[5, 4.95])[0], softmax(np.r_[4.95, 4.88])[0]], [1, 1]])
    want = mixture(*inputs, first, second, shares=shares)
    engine.check(proto, [(inputs, [np.float32(want)])], atol=1e-4)


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"),
    [
        (4, 16, True),
        *(
            pytest.param(*x, marks=pytest.mark.slow("emulated"))
            for x in [(4, 0, False), (4, 32, False), (8, 0, True), (8, 64, False), (2, 32, True)]
        ),
    ],
)
def test_quantised_experts(engine, bits, block, has_zeros):
    first, second = two_projections(bits, block, has_zeros)
    proto = qmoe(first, second, Quantised.plain, **({"block_size": block} if block else {}))
    sets = [
        (x, [np.float32(mixture(*x, first.values, second.values))]) for x in map(tokens, (1, 20))
    ]
    for flags in each_kernel(engine):
        engine.check(proto, sets, *flags, atol=1e-4)
    # ONNX Runtime rounds the activations of some of these to 8 bits.
    assert relative_error(onnxruntime_outputs(proto, sets[1][0])[0], sets[1][1][0]) < 0.02


def test_quantised_experts_without_normalising(ref):
    """ONNX Runtime's CPU kernel for QMoE always normalises, against its schema. MoE's does not."""
    first, second = two_projections(4, 0)
    floats = [np.float32(first.values), None, np.float32(second.values)]
    options = SWIGLU | {"normalize_routing_weights": 0}
    plain, inputs = single_node("MoE", tokens(7) + floats, 1, fed=TOKENS, **options)
    proto = qmoe(first, second, Quantised.plain, **options)
    ref.check(proto, [(inputs, onnxruntime_outputs(plain, inputs))], atol=1e-4)


@pytest.mark.parametrize("normalises", [0, 1])
def test_shares_that_are_given_apart(ref, normalises):
    first, second = two_projections(4, 0)
    more = [np.abs(normal(7, EXPERTS, seed=1))]
    proto = qmoe(first, second, Quantised.plain, more=more, normalize_routing_weights=normalises)
    ref.check_with_onnxruntime(proto, tokens(7), atol=1e-4)


@pytest.mark.parametrize(
    ("bits", "stored", "options"),
    [
        (4, Quantised.for_cutlass, {}),
        (8, Quantised.for_cutlass, {"weights_prepacked": 1}),
        (3, Quantised.plain, {"weights_prepacked": 0}),
    ],
)
def test_quantised_experts_for_cuda(engine, bits, stored, options):
    first, second = two_projections(bits, 32)
    proto = qmoe(first, second, stored, np.float16, block_size=32, **options)
    inputs = tokens(20, np.float16)
    want = mixture(*inputs, first.values, second.values)
    for flags in each_kernel(engine):
        assert relative_error(engine.run(proto, inputs, *flags)[0], want) < 2e-3


@pytest.mark.parametrize(("bits", "layout"), [(4, 1), (4, 2), (8, 1), (2, 1)])
def test_matmul_nbits_reads_the_same_layouts(ref, bits, layout):
    w = Quantised(32, HIDDEN, bits, 64)
    stored = w.for_cutlass(interleaves=layout == 1)[0].reshape(32, 2, -1)
    options = {"K": HIDDEN, "N": 32, "bits": bits, "block_size": 64, "weight_prepacked": layout}
    x = normal(3, HIDDEN)
    proto, _ = single_node("MatMulNBits", [x, stored, w.scales[0]], 1, fed={0: []}, **options)
    ref.check(proto, [([x], [np.float32(x @ w.values[0].T)])])


@pytest.mark.parametrize("kind", ["fp4", "nvfp4", "fp8", "fp8 in blocks"])
@pytest.mark.targets("ref", "cpu", "gpu")
def test_experts_in_small_floats(engine, kind):
    operands, values, outer = [], [], np.float32(np.linspace(0.05, 0.1, EXPERTS))
    block = {"fp4": 32, "nvfp4": 16, "fp8": 0, "fp8 in blocks": 48}[kind]
    for rows, depth in [(2 * INNER, HIDDEN), (HIDDEN, INNER)]:
        if kind.endswith("4"):
            w = (2 * normal(EXPERTS, rows, depth)).astype(ml_dtypes.float4_e2m1fn)
            dtype = ml_dtypes.float8_e8m0fnu if kind == "fp4" else ml_dtypes.float8_e4m3fn
            scales = np.exp(normal(EXPERTS, rows, depth // block) / 2).astype(dtype)
            operands += [pack(w.view(np.uint8).swapaxes(1, 2), 4), scales, None]
            spread = np.float32(scales).repeat(block, 2) * outer[:, None, None]
        else:
            w = normal(EXPERTS, rows, depth).astype(ml_dtypes.float8_e4m3fn)
            scales = normal(EXPERTS, -(-rows // 48), -(-depth // 48)) / 8
            operands += [w, scales if block else None, None]
            spread = scales.repeat(48, 1).repeat(48, 2)[:, :rows, :depth]
            spread = spread if block else outer[:, None, None]
        values.append(np.float32(w) * spread)
    operands += [] if kind == "fp8 in blocks" else [None] * 7 + [outer, outer]
    options = SWIGLU | {"quant_type": kind.split()[0], "block_size": block}
    proto, inputs = single_node("QMoE", tokens(6) + operands, 1, fed=TOKENS, **options)
    assert relative_error(engine.run(proto, inputs)[0], mixture(*inputs, *values)) < 1e-5


def grouped(dtype, groups, depth, columns):
    weights, bias = (normal(groups, *x, dtype=dtype) for x in [(depth, columns), (columns,)])
    proto, _ = single_node(
        "GroupedMatMul",
        [normal(1, depth, dtype=dtype), weights, np.zeros((1, 1), np.int64), bias],
        1,
        domain="",
        opset=29,
        fed={0: [0], 2: [0, 1]},
    )
    return proto, weights, bias


@pytest.mark.parametrize(
    ("element", "depth", "columns"),
    [("float16", 264, 264), ("bfloat16", 64, 8), ("float", 100, 40), ("float16", 1101, 19)],
)
def test_groups_of_every_size(engine, element, depth, columns):
    """Their counts lie on each side of every height of tile."""
    dtype = FLOATS[element]
    counts = [0, 1, 32, 33, 0, 65, 97, 129, 196] if columns % 8 == 0 else [0, 3, 2, 0, 0, 1, 0, 1]
    proto, weights, bias = grouped(dtype, len(counts), depth, columns)
    many = np.random.default_rng(0).permutation(np.arange(len(counts)).repeat(counts))
    sets = []
    for chosen in np.array([[7, 2]]), many.reshape(-1, 7), np.zeros((0, 3), np.int64):
        x = normal(len(chosen), depth, dtype=dtype)
        want = np.einsum("mk,mskn->msn", np.float64(x), np.float64(weights)[chosen])
        sets.append(([x, chosen], [(want + np.float64(bias)[chosen]).astype(dtype)]))
    unit = float(ml_dtypes.finfo(dtype).eps) * (1 if dtype.itemsize == 2 else 16)
    for flags in each_kernel(engine):
        engine.check(proto, sets, *flags, rtol=2 * unit, atol=4 * unit)


@pytest.mark.targets("gpu")
def test_a_cta_takes_several_tiles(engine):
    proto, weights, bias = grouped(np.float16, 40, 328, 520)
    chosen = np.random.default_rng(0).zipf(1.3, (4000, 3)) % 40
    x = normal(len(chosen), 328, dtype=np.float16)
    want = np.float32(bias)[chosen]
    for group, matrix in enumerate(np.float32(weights)):
        want[chosen == group] += np.float32(x)[(chosen == group).nonzero()[0]] @ matrix
    for flags in each_kernel(engine):
        engine.check(proto, [([x, chosen], [np.float16(want)])], *flags, rtol=2e-3, atol=4e-3)


def test_an_activation_before_rows_of_three_terms(engine):
    weights, x, chosen = normal(3, 3, 8), normal(2, 3), np.array([[2, 0], [1, 1]])
    text = "(float[n, 3] x, int64[n, 2] i) => (y) { a = Relu(x) y = GroupedMatMul(a, w, i) }"
    want = np.einsum("mk,mskn->msn", np.maximum(x, 0), weights[chosen])
    engine.check(model(text, opset=29, w=weights), [([x, chosen], [want])])


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_that_names_no_group_is_refused(engine, index):
    proto, *_ = grouped(np.float16, 3, 64, 8)
    inputs = [normal(5, 64, dtype=np.float16), np.full((5, 1), index)]
    for flags in each_kernel(engine):
        assert "an index must name a group" in engine.refusal(proto, inputs, *flags)


@pytest.mark.parametrize("flags", [["--fp16"], ["--disable-pass", "precompute_weights"]])
@pytest.mark.slow("emulated")
def test_other_ways_to_compile_them(engine, flags):
    first, second = two_projections(4, 32)
    proto, inputs = qmoe(first, second, Quantised.plain, block_size=32), tokens(3)
    want = mixture(*inputs, first.values, second.values)
    assert relative_error(engine.run(proto, inputs, *flags)[0], want) < 2e-3


@pytest.mark.parametrize("experts", [1, 5, 60, 129, 256, 511, 513])
def test_a_routers_rows_are_sorted_with_their_ties_in_order(engine, experts):
    logits = np.round(3 * normal(1000 // experts + 2, experts))
    order = np.argsort(-logits, kind="stable")
    proto = model(f"(float[n, {experts}] x) => (v, i) {{ v, i = TopK(x, k) }}", k=[experts])
    engine.check(proto, [([logits], [np.take_along_axis(logits, order, 1), order])])


@pytest.mark.targets("emulated", "gpu")
def test_a_few_rows_activation_takes_no_launch_of_its_own(engine):
    first, _, second, _ = float_experts()
    proto, inputs = single_node("MoE", [*tokens(2), first, None, second], 1, fed=TOKENS, **SWIGLU)
    assert relative_error(engine.run(proto, inputs)[0], mixture(*inputs, first, second)) < 1e-5
    assert engine.launches(proto)["sigmoid_mul_grouped_matmul"] == 1
