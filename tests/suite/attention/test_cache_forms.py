"""GroupQueryAttention's norms, chunks, windowed cache and quantised cache."""

import ml_dtypes
import numpy as np
import pytest
from harness import normal, onnxruntime_outputs, single_node

HEADS, GROUPS, SIZE = 4, 2, 16
ANGLES = normal(40, SIZE // 2)


def step(length, pasts, cache, more=None, counts=None, **options):
    """A model and its inputs, for sequences with these pasts. `more` are inputs by number."""
    batch = len(pasts)
    ends = np.int32(pasts) + np.int32(length if counts is None else counts)
    qkv = [normal(batch, length, n * SIZE, seed=i) for i, n in enumerate([HEADS, GROUPS, GROUPS])]
    total = np.int32([max(ends.max(), length)])
    operands = [*qkv, *cache, ends - 1, total, np.cos(ANGLES), np.sin(ANGLES), *[None] * 8]
    for number, x in ((more or {}) | ({} if counts is None else {16: np.int32(counts)})).items():
        operands[number] = x
    options = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1} | options
    return single_node("GroupQueryAttention", operands, 3, **options)


def float_cache(batch, capacity):
    return [normal(batch, GROUPS, capacity, SIZE, seed=seed) for seed in (3, 4)]


def assert_rows_agree(engine, proto, inputs, queries, cached, atol=1e-5):
    """Only so many rows of each sequence are specified, in the output and in the caches."""
    got, want = engine.run(proto, inputs), onnxruntime_outputs(proto, inputs)
    assert [x.shape for x in got] == [x.shape for x in want]
    for row, (valid, kept) in enumerate(zip(queries, cached, strict=True)):
        np.testing.assert_allclose(got[0][row, :valid], want[0][row, :valid], 1e-4, atol)
        for ours, theirs in zip(got[1:], want[1:], strict=True):
            np.testing.assert_allclose(ours[row, :, :kept], theirs[row, :, :kept], 1e-4, 1e-5)


def resident(tokens, capacity, window):
    drop = capacity - window + 1
    return tokens - drop * max(-((capacity - tokens) // drop), 0)


@pytest.mark.parametrize("capacity", [4, 7])
@pytest.mark.parametrize(
    ("length", "pasts", "counts"),
    [(11, [0], None), (1, [2, 7, 19], None), (9, [13], None), (5, [0, 6, 12], [3, 5, 0])],
)
@pytest.mark.slow("emulated")
def test_a_windowed_cache(engine, capacity, length, pasts, counts):
    cache, queries = float_cache(len(pasts), capacity), counts or [length] * len(pasts)
    for row, past in enumerate(pasts):
        cache[1][row, :, resident(past, capacity, 4) :] = np.nan
    ends = np.add(pasts, queries)
    more = {10: normal(1, HEADS, length, max(ends.max(), length)), 11: normal(HEADS)}
    proto, inputs = step(
        length, pasts, cache, more, counts, local_window_size=4, sliding_window_cache=1
    )
    assert_rows_agree(engine, proto, inputs, queries, [resident(n, capacity, 4) for n in ends])


def test_padded_chunks(engine):
    pasts, counts = [0, 6, 3], [3, 5, 0]
    proto, inputs = step(5, pasts, float_cache(3, 12), counts=counts)
    assert_rows_agree(engine, proto, inputs, counts, np.add(pasts, counts))


@pytest.mark.parametrize(("length", "pasts"), [(5, [0]), (4, [3]), (1, [2, 6])])
def test_without_a_causal_mask(engine, length, pasts):
    defaults = {"k_quant_type": "NONE", "v_quant_type": "NONE", "sliding_window_cache": 0}
    cache = float_cache(len(pasts), 9)
    engine.check_with_onnxruntime(*step(length, pasts, cache, causal=0, **defaults))


def test_the_norms_come_before_the_rotation(engine):
    cache, weights = float_cache(1, 3), {14: normal(SIZE), 15: normal(SIZE, seed=1)}
    proto, inputs = step(4, [3], cache, weights, qk_norm_epsilon=0.5, k_norm_epsilon=0.1)
    plain, normalised = step(4, [3], cache)
    for i, epsilon in enumerate([0.5, 0.1]):
        x = normalised[i].reshape(1, 4, -1, SIZE)
        x = x / np.sqrt((x * x).mean(3, keepdims=True) + epsilon) * weights[14 + i]
        normalised[i] = x.reshape(1, 4, -1)
    engine.check(proto, [(inputs, onnxruntime_outputs(plain, normalised))])


@pytest.mark.parametrize(
    ("bits", "mode"), [(8, "PER_TENSOR"), (8, "PER_CHANNEL"), (4, "PER_CHANNEL")]
)
@pytest.mark.parametrize(("length", "pasts"), [(5, [0]), (1, [2, 6])])
@pytest.mark.slow("emulated")
def test_a_cache_of_integers(engine, bits, mode, length, pasts):
    shape = (2, len(pasts), GROUPS, 8, SIZE * bits // 8)
    cache = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    scales = np.exp(normal(2, *([1] if mode == "PER_TENSOR" else [1, GROUPS, 1, SIZE])) / 4)
    proto, inputs = step(
        length,
        pasts,
        cache.view(np.int8 if bits == 8 else np.uint8),
        dict(zip([12, 13], scales * np.float32(4 / 2**bits), strict=True)),
        k_quant_type=mode,
        v_quant_type=mode,
        kv_cache_bit_width=bits,
    )
    assert_rows_agree(engine, proto, inputs, [length] * len(pasts), np.add(pasts, length), 1e-4)


def test_a_cache_in_fp8(engine):
    """The new entries are such as it holds exactly, so a cache of floats gives the same."""
    fp8, scale = ml_dtypes.float8_e4m3fn, np.float32([0.25])
    cache = [x.astype(fp8) for x in float_cache(1, 3)]
    modes = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    proto, inputs = step(2, [3], cache, {12: scale, 13: scale}, do_rotary=0, **modes)
    plain, floats = step(2, [3], [np.float32(x) * scale for x in cache], do_rotary=0)
    floats[1:3] = inputs[1:3] = [np.float32(x.astype(fp8)) * scale for x in inputs[1:3]]
    y, *present = onnxruntime_outputs(plain, floats)
    engine.check(proto, [(inputs, [y, *((x / scale).astype(fp8) for x in present)])])


def test_a_cache_smaller_than_the_window_is_refused(ref):
    case = step(2, [0], float_cache(1, 3), local_window_size=4, sliding_window_cache=1)
    assert "the window must fit the capacity of the cache" in ref.refusal(*case)
