"""Each kind of position bias and mask, as exporters spell it, against NumPy."""

import numpy as np
import pytest
from attention_oracle import attention, padding, split_heads
from harness import model, normal

HEADS, SIZE, LOWEST = 2, 16, -65504
FAMILIES = {"wgmma": [], "mma": ["--disable-pass", "use_wgmma"]}
# Exporters take Q, K and V from one projection, and positions from its shape.
PROLOGUE = """
    flat_q, flat_k, flat_v = Split <axis = 2, num_outputs = 3> (x)
    rows_q = Reshape(flat_q, by_head) q = Transpose <perm = [0, 2, 1, 3]> (rows_q)
    rows_k = Reshape(flat_k, by_head) k = Transpose <perm = [0, 2, 1, 3]> (rows_k)
    rows_v = Reshape(flat_v, by_head) v = Transpose <perm = [0, 2, 1, 3]> (rows_v)
    turned_k = Transpose <perm = [0, 1, 3, 2]> (k)
    products = MatMul(q, turned_k)
    scores = Mul(products, scale)
    shape = Shape(x) length = Gather(shape, one)
    keys = Range(zero, length, one) queries = Unsqueeze(keys, axis_1)
    distance = Sub(keys, queries)
"""
KEY_MASK = "is_token = Cast <to = 9> (mask) is_key = Unsqueeze(is_token, axes_1_2)"


def biased(text, length="s", inputs="", **weights):
    """`text` makes `logits` from `scores`."""
    constants = {
        "by_head": np.int64([0, 0, HEADS, SIZE]),
        "scale": np.float16(SIZE**-0.5),
        "zero": np.int64(0),
        "one": np.int64(1),
        "axis_1": np.int64([1]),
        "axes_1_2": np.int64([1, 2]),
        "nothing": np.float16(0),
        "lowest": np.float16(LOWEST),
    }
    return model(
        f"""(float16[b, {length}, {3 * HEADS * SIZE}] x {inputs}) => (y) {{
            {PROLOGUE} {text} weights = Softmax(logits) y = MatMul(weights, v) }}""",
        **constants,
        **weights,
    )


def tokens(batch, length):
    x = normal(batch, length, 3 * HEADS * SIZE, dtype=np.float16)
    return x, *(split_heads(part, HEADS) for part in np.split(x, 3, 2))


def distances(length):
    return np.arange(length) - np.arange(length)[:, None]


def sizes_for(engine):
    small = [(1, 1), (2, 37), (1, 131)]
    return small + [(3, 64), (70, 49), (2, 256), (40, 333), (1, 2200)] * (engine.target == "gpu")


def check(engine, proto, data_sets):
    case = engine.case(proto, [(x, [y.astype(np.float16)]) for x, y in data_sets])
    for flags in FAMILIES.values() if engine.flag == "--gpu" else [[]]:
        engine("test", case, "--rtol", 4e-3, "--atol", 6e-3, *flags)


def learned(length):
    bias = normal(1, HEADS, length, length, dtype=np.float16)
    return biased("logits = Add(scores, bias)", length, bias=bias), bias


@pytest.mark.parametrize("length", [49, 197])
def test_a_learned_bias_with_rows_of_odd_length(engine, length):
    proto, bias = learned(length)
    batches = [1, 2] + [300] * (engine.target == "gpu")
    all_tokens = [tokens(batch, length) for batch in batches]
    check(engine, proto, [([x], attention(*qkv, bias)) for x, *qkv in all_tokens])


@pytest.mark.parametrize("items", ["1", "b"])
def test_a_dense_bias_as_an_input(engine, items):
    proto = biased("logits = Add(scores, bias)", inputs=f", float16[{items}, {HEADS}, s, s] bias")
    data_sets = []
    for batch, length in sizes_for(engine):
        x, *qkv = tokens(batch, length)
        bias = normal(batch if items == "b" else 1, HEADS, length, length, dtype=np.float16)
        data_sets.append(([x, bias], attention(*qkv, bias)))
    check(engine, proto, data_sets)


@pytest.mark.parametrize("mask", ["-inf", "lowest"])
def test_a_bias_from_a_table_of_distances_under_a_mask(engine, mask):
    table, hidden = normal(17, HEADS, dtype=np.float16), -np.inf if mask == "-inf" else LOWEST
    proto = biased(
        f"""{KEY_MASK} far = Abs(distance) real = Cast <to = 1> (far) soft = Log(real)
            spread = Mul(soft, gain) kept = Relu(spread) whole = Cast <to = 7> (kept)
            bucket = Min(whole, last)
            looked_up = Gather(table, bucket) bias = Transpose <perm = [2, 0, 1]> (looked_up)
            with_bias = Add(scores, bias) logits = Where(is_key, with_bias, hidden)""",
        inputs=", int64[b, s] mask",
        table=table,
        last=np.int64(16),
        gain=np.float32(3.3),
        hidden=np.float16(hidden),
    )
    data_sets = []
    for batch, length in sizes_for(engine):
        (x, *qkv), kept = tokens(batch, length), padding(batch, length)
        buckets = np.minimum(np.int64(3.3 * np.log(np.abs(distances(length)).clip(1))), 16)
        bias = np.where(kept[:, None, None], table[buckets].transpose(2, 0, 1), -np.inf)
        data_sets.append(([x, np.int64(kept)], attention(*qkv, bias)))
    check(engine, proto, data_sets)


def decomposed(height, width):
    """A term for the key's row of an image, and one for its column."""
    length = height * width
    rows, columns = (normal(SIZE, n, dtype=np.float16, seed=n) / 4 for n in (height, width))
    proto = biased(
        """by_row = MatMul(q, rows) by_column = MatMul(q, columns)
           tall = Unsqueeze(by_row, axis_4) wide = Unsqueeze(by_column, axis_3)
           image = Add(tall, wide) bias = Reshape(image, flat) logits = Add(scores, bias)""",
        length,
        rows=rows,
        columns=columns,
        axis_3=np.int64([3]),
        axis_4=np.int64([4]),
        flat=np.int64([0, 0, 0, length]),
    )
    return proto, rows, columns


@pytest.mark.parametrize(("height", "width"), [(5, 14), (3, 64), (9, 5)])
def test_a_decomposed_bias(engine, height, width):
    proto, rows, columns = decomposed(height, width)
    x, q, k, v = tokens(100 if engine.target == "gpu" else 2, height * width)
    wide = q.astype(np.float64)
    bias = np.repeat(wide @ rows, width, 3) + np.tile(wide @ columns, height)
    check(engine, proto, [([x], attention(q, k, v, bias))])


# The first is computed in the kernel, and the second is stored.
INDICES = {
    "clipped": "near = Clip(distance, least, most)",
    "bucketed": """real = Cast <to = 1> (distance) small = Div(real, sixteen) bent = Tanh(small)
        reach = Cast <to = 1> (most) spread = Mul(bent, reach) whole = Round(spread)
        near = Cast <to = 7> (whole)""",
}


def disentangled(reach, span, indices="bucketed"):
    """Queries and keys each meet an embedding of their distance, which is kept within `reach`."""
    embeddings = normal(1, HEADS, SIZE, span, dtype=np.float16)
    proto = biased(
        f"""{INDICES[indices]} size = Shape(scores) index = Expand(near, size)
           of_query = MatMul(q, embeddings) of_key = MatMul(k, embeddings)
           c2p = GatherElements <axis = 3> (of_query, index)
           turned = GatherElements <axis = 3> (of_key, index)
           p2c = Transpose <perm = [0, 1, 3, 2]> (turned)
           first = Div(c2p, divisor) second = Div(p2c, divisor) bias = Add(first, second)
           key_mask = Unsqueeze(mask, axes_1_2) query_mask = Unsqueeze(mask, axes_1_3)
           both = Mul(key_mask, query_mask) is_kept = Cast <to = 9> (both)
           with_bias = Add(scores, bias) logits = Where(is_kept, with_bias, lowest)""",
        inputs=", int64[b, s] mask",
        embeddings=embeddings,
        least=np.int64(-reach),
        most=np.int64(reach),
        sixteen=np.float32(16),
        divisor=np.float16(7),
        axes_1_3=np.int64([1, 3]),
    )
    return proto, embeddings


@pytest.mark.parametrize("indices", INDICES)
def test_a_bias_gathered_from_queries_and_keys(engine, indices):
    proto, embeddings = disentangled(11, 24, indices)
    data_sets = []
    for batch, length in sizes_for(engine):
        (x, q, k, v), kept = tokens(batch, length), padding(batch, length)
        far = distances(length)[None, None]
        bucketed = np.int64(np.round(11 * np.tanh(far / 16)))
        index = np.clip(far, -11, 11) if indices == "clipped" else bucketed
        c2p, p2c = (np.take_along_axis(np.float64(y) @ embeddings, index, 3) for y in (q, k))
        bias = np.where(kept[:, None, None], (c2p + p2c.swapaxes(2, 3)) / 7, -np.inf)
        # A query that is padding has every score replaced, and so takes the mean of the values.
        mean = np.float64(v).mean(2, keepdims=True)
        y = np.where(kept[:, None, :, None], attention(q, k, v, bias), mean)
        data_sets.append(([x, np.int64(kept)], y))
    check(engine, proto, data_sets)


@pytest.mark.parametrize("indices", INDICES)
def test_a_bad_index_of_a_bias_is_reported(engine, indices):
    proto, _ = disentangled(30, 24, indices)
    inputs = [tokens(1, 40)[0], np.ones((1, 40), np.int64)]
    assert "GatherElements" in engine.refusal(proto, inputs)


def windowed(reach):
    return biased(
        f"""{KEY_MASK} far = Abs(distance) is_near = LessOrEqual(far, reach)
            is_own = Equal(distance, zero) is_other = And(is_near, is_key)
            is_seen = Or(is_other, is_own)
            added = Where(is_seen, nothing, lowest) logits = Add(scores, added)""",
        inputs=", int64[b, s] mask",
        reach=np.int64(reach),
    )


@pytest.mark.parametrize("reach", [9, 64])
def test_a_sliding_window_with_padding(engine, reach):
    data_sets = []
    for batch, length in [*sizes_for(engine), (1, 270)]:
        (x, *qkv), kept = tokens(batch, length), padding(batch, length)
        seen = (np.abs(distances(length)) <= reach) & kept[:, None, None] | np.eye(
            length, dtype=bool
        )
        data_sets.append(([x, np.int64(kept)], attention(*qkv, np.where(seen, 0, -np.inf))))
    check(engine, windowed(reach), data_sets)


def test_a_bias_can_outweigh_a_finite_mask(engine):
    """The bias is computed, so nothing shows that it is large."""
    length = 130
    proto = biased(
        f"""{KEY_MASK} by_key = MatMul(q, lift) sunk = Add(scores, by_key)
            logits = Where(is_key, sunk, hidden)""",
        length,
        f", int64[b, {length}] mask",
        lift=np.full((SIZE, length), -1000, np.float16),
        hidden=np.float16(-10000),
    )
    x, _, _, v = tokens(1, length)
    x[:, :, : HEADS * SIZE] = 1
    mask = np.int64(np.arange(length) < 64)[None]
    y = np.float64(v)[:, :, 64:].mean(2, keepdims=True).repeat(length, 2)
    check(engine, proto, [([x, mask], y)])


@pytest.mark.targets("emulated", "gpu")
def test_only_masks_are_classified(engine):
    length = ["--dim-param", "@s", 200]
    assert engine.launches(learned(197)[0]) == {"attention_bias": 1}
    assert "block_mask" not in engine.launches(decomposed(3, 64)[0])
    assert "block_mask" not in engine.launches(disentangled(11, 24)[0], *length)
    assert "block_mask" in engine.launches(windowed(9), *length)


@pytest.mark.targets("emulated", "gpu")
@pytest.mark.parametrize("keeps_all", [True, False])
def test_a_constant_mask_is_dropped_only_if_it_hides_nothing(engine, keeps_all):
    kept = (np.arange(260) != 259) | keeps_all
    text = "added = Where(kept, nothing, lowest) logits = Add(scores, added)"
    proto, (x, *qkv) = biased(text, 260, kept=kept), tokens(1, 260)
    want = attention(*qkv, np.where(kept, 0, -np.inf)).astype(np.float16)
    engine.check(proto, [([x], [want])], rtol=4e-3, atol=6e-3)
    assert ("attention" in engine.launches(proto)) == keeps_all


@pytest.mark.targets("emulated", "gpu")
@pytest.mark.parametrize("loudness", [1, -1e4])
def test_an_overflow_in_a_bias_is_seen(engine, loudness):
    """In float16 the loud bias would be -inf for every key, where it is the same for them all."""
    proto = model(
        """(float[1, 2, s, 16] q, float[1, 2, 70, 16] k) => (y) {
            bias = MatMul(q, loud) small = Mul(bias, quiet) y = Attention(q, k, k, small) }""",
        opset=23,
        loud=np.full((16, 70), loudness, np.float32),
        quiet=np.float32(2**-14),
    )
    q, k = np.ones((1, 2, 20, 16), np.float32), normal(1, 2, 70, 16)
    case = engine.case(proto, [([q, k], [np.float32(attention(q, k, k))])])
    said = engine("test", case, "--fp16", "--rtol", 1e-2, "--atol", 1e-2).stderr
    assert ("float32" in said) == (loudness != 1)
