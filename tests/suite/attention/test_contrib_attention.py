"""Seeded combinations of the options of Microsoft's attention operators.

ONNX Runtime gives the answer where its CPU kernels have one, and NumPy elsewhere.
"""

import random
import shutil

import numpy as np
import pytest
from attention_oracle import attention, join_heads, rotate, split_heads
from harness import normal, onnxruntime_outputs, single_node

LOWEST = np.finfo(np.float32).min


class Draw(random.Random):
    def maybe(self, value, chance=0.5):
        return value if self.random() < chance else None

    def floats(self, *shape):
        return normal(*shape, seed=self.randrange(1000))

    def integers(self, low, high, *shape):
        return np.random.default_rng(self.randrange(1000)).integers(low, high + 1, shape, np.int32)

    def mask(self, form, batch, queries, keys):
        """A mask, and the keys that it keeps as [batch, queries or 1, keys]."""
        key, ends = np.arange(keys), self.integers(1, keys + 1, batch)
        starts = self.integers(0, keys - 1, batch) % ends
        offsets = [np.int32(np.arange(batch + 1) * pitch) for pitch in (queries, keys)]
        grid = self.integers(0, 2, batch, keys + 2, keys + 2)
        rows = (
            grid[:, keys - queries : keys, :keys]
            if queries <= keys
            else self.integers(0, 2, batch, queries, keys)
        )
        return {
            "none": (None, np.ones((1, 1, keys), bool)),
            "ends": (ends, key < ends[:, None, None]),
            "ends and starts": (
                np.concatenate([ends, starts]),
                (key < ends[:, None, None]) & (key >= starts[:, None, None]),
            ),
            "offsets": (np.concatenate([ends, *offsets]), key < ends[:, None, None]),
            "keys": (rows[:, 0], rows[:, :1] > 0),
            "placeholder": (np.zeros((batch, 1), np.int32), np.ones((1, 1, keys), bool)),
            "pairs": (rows, rows > 0),
            "square": (grid[:, None], rows > 0),
        }[form]


def penalties(kept, queries, past, options):
    visible = np.tri(queries, kept.shape[-1], past, dtype=bool) | (not options["unidirectional"])
    visible[-1] = True
    return np.where(visible, np.where(kept, 0, options["mask_filter_value"]), LOWEST)[:, None]


def common_options(draw, heads):
    return {
        "num_heads": heads,
        "unidirectional": draw.randrange(2),
        "scale": draw.choice([0.0, 0.3]),
        "mask_filter_value": draw.choice([-10000.0, -2.0]),
    }


def draw_attention(draw):
    batch, length, heads = draw.randint(1, 3), draw.randint(2, 9), draw.randint(1, 3)
    rotates, cache = draw.random() < 0.25, draw.choice(["none", "none", "past", "shared"])
    size = 40 if rotates else draw.choice([4, 8])
    value_size = size if rotates or cache != "none" else draw.choice([size, 6])
    past = 0 if cache == "none" else draw.randint(0, 5)
    form = draw.choice(
        ["none", "ends", "ends and starts", "offsets", "keys", "placeholder", "pairs", "square"]
    )
    options = common_options(draw, heads) | {
        "qkv_hidden_sizes": [heads * size, heads * size, heads * value_size]
    }
    options["unidirectional"] &= form != "square"
    columns, keys = sum(options["qkv_hidden_sizes"]), past + length
    x, w, bias = (
        draw.floats(batch, length, 10),
        draw.floats(10, columns) / 3,
        draw.maybe(draw.floats(columns), 0.8),
    )
    mask, kept = draw.mask(form, batch, length, keys)
    extra = draw.maybe(
        draw.floats(draw.choice([1, batch]), draw.choice([1, heads]), length, keys),
        0.5 * (cache == "none"),
    )
    old = (
        None
        if cache == "none"
        else draw.floats(2, batch, heads, keys + 2 if cache == "shared" else past, size)
    )

    packed = np.float64(x) @ w + (0 if bias is None else bias)
    q, k, v = (
        split_heads(part, heads) for part in np.split(packed, [heads * size, 2 * heads * size], 2)
    )
    if rotates:
        options |= {"do_rotary": 1, "rotary_embedding_dim": 32}
        q, k = (rotate(part, past + np.arange(length), 32) for part in (q, k))
    present = []
    if old is not None:
        present = [np.concatenate([old[..., :past, :], [k, v], old[..., keys:, :]], 3)]
        k, v = present[0][..., :keys, :]
    y = attention(
        q,
        k,
        v,
        penalties(kept, length, past, options) + (0 if extra is None else extra),
        options["scale"],
    )

    used = np.int32([past]) if cache == "shared" else None
    options["past_present_share_buffer"] = int(cache == "shared")
    proto, inputs = single_node(
        "Attention", [x, w, bias, mask, old, extra, used], 1 + len(present), **options
    )
    is_refused = bias is None or rotates or cache == "shared" or form == "square"
    return (
        proto,
        inputs,
        [join_heads(y), *present] if is_refused else onnxruntime_outputs(proto, inputs),
    )


def draw_multi_head_attention(draw):
    batch, queries, heads, size = draw.randint(1, 3), draw.randint(1, 9), draw.randint(1, 3), 8
    layout = draw.choice(["plain", "plain", "heads", "packed kv", "packed qkv"])
    length = queries if layout == "packed qkv" else queries + draw.choice([0, 3])
    past = draw.maybe(draw.randint(1, 4), 0.5 * (layout == "plain"))
    keys, options = length + (past or 0), common_options(draw, heads)
    q, k, v = (draw.floats(batch, heads, n, size) for n in (queries, length, length))
    operands = {
        "plain": lambda: [join_heads(x) for x in (q, k, v)],
        "heads": lambda: [join_heads(q), k, v],
        "packed kv": lambda: [join_heads(q), np.stack([k, v], 3).swapaxes(1, 2), None],
        "packed qkv": lambda: [np.stack([q, k, v], 3).swapaxes(1, 2), None, None],
    }[layout]()
    bias = draw.maybe(draw.floats(3, heads, 1, size), 0.5 * (layout != "packed kv"))
    mask, kept = draw.mask(
        draw.choice(["none", "ends", "offsets", "keys", "pairs"]), batch, queries, keys
    )
    extra = draw.maybe(draw.floats(draw.choice([1, batch]), heads, queries, keys))
    old = [draw.floats(batch, heads, past, size) for _ in range(2)] if past else [None, None]

    if bias is not None:
        q, k, v = (
            (q + bias[0], k, v) if layout == "heads" else (q + bias[0], k + bias[1], v + bias[2])
        )
    if past:
        k, v = np.concatenate([old[0], k], 2), np.concatenate([old[1], v], 2)
    y = attention(
        q,
        k,
        v,
        penalties(kept, queries, past or 0, options) + (0 if extra is None else extra),
        options["scale"],
    )
    given = [*operands, None if bias is None else bias.ravel(), mask, extra, *old]
    proto, inputs = single_node("MultiHeadAttention", given, 3 if past else 1, **options)
    differs = layout.startswith("packed")
    return (
        proto,
        inputs,
        [join_heads(y), k, v][: 3 if past else 1]
        if differs
        else onnxruntime_outputs(proto, inputs),
    )


def draw_group_query_attention(draw):
    stage, groups, size = draw.choice(["prompt", "chunk", "decode"]), draw.randint(1, 2), 32
    batch, heads = 1 if stage == "chunk" else draw.randint(1, 3), groups * draw.randint(1, 3)
    length = 1 if stage == "decode" else draw.randint(2, 7)
    pasts = np.zeros(batch, np.int32) if stage == "prompt" else draw.integers(1, 6, batch)
    total = int(pasts.max()) + length
    capacity = draw.choice([total - length, total + 3])
    qkv = [draw.floats(batch, length, n * size) for n in (heads, groups, groups)]
    if draw.random() < 0.4:
        qkv = [np.concatenate(qkv, 2), None, None]
    old = [draw.floats(batch, groups, capacity, size) if capacity else None for _ in range(2)]
    rotates = draw.random() < 0.6
    angles = draw.floats(24, draw.choice([8, 16]))
    tables = [np.cos(angles), np.sin(angles)] if rotates else [None, None]
    positions = draw.maybe(np.int64(draw.integers(0, 9, batch, length)), 0.4 * rotates)
    extra = draw.maybe(
        draw.floats(draw.choice([1, batch]), draw.choice([1, heads]), length, total), 0.3
    )
    options = {
        "num_heads": heads,
        "kv_num_heads": groups,
        "scale": draw.choice([0.0, 0.3]),
        "softcap": draw.choice([0.0, 2.0]),
        "local_window_size": draw.choice([-1, -1, 1, 3]),
        "do_rotary": int(rotates),
        "rotary_interleaved": draw.randrange(2),
        "smooth_softmax": int(draw.random() < 0.2),
    }
    given = [
        *qkv,
        *old,
        pasts + length - 1,
        np.int32([total]),
        *tables,
        positions,
        extra,
        draw.maybe(draw.floats(heads), 0.2),
    ]
    proto, inputs = single_node("GroupQueryAttention", given, 3, **options)
    return proto, inputs, onnxruntime_outputs(proto, inputs)


@pytest.mark.parametrize(
    "draw_case", [draw_attention, draw_multi_head_attention, draw_group_query_attention]
)
@pytest.mark.parametrize(
    "seeds",
    [
        range(6),
        pytest.param(range(6, 40), marks=pytest.mark.slow("emulated")),
        pytest.param(range(40, 400), marks=pytest.mark.targets("ref", "cpu")),
    ],
    ids=str,
)
def test_random_options(engine, draw_case, seeds):
    cases = engine.folder / "cases"
    for seed in seeds:
        proto, inputs, outputs = draw_case(Draw(seed))
        shutil.move(
            engine.case(proto, [(inputs, [np.float32(y) for y in outputs])]), cases / f"seed{seed}"
        )
    # Adding -10000 in float32 rounds the scores of a wholly masked row to about 0.001.
    engine(
        "test",
        cases,
        "--rtol",
        1e-4,
        "--atol",
        1e-4 if draw_case is draw_group_query_attention else 3e-3,
    )


def test_beams_read_their_past_through_the_indirection(engine):
    q, k, v = (normal(4, 2, 1, 8, seed=seed) for seed in range(3))
    old = [normal(4, 2, 6, 8, seed=seed) for seed in (3, 4)]
    table, past = Draw(0).integers(0, 1, 2, 2, 6), 3
    source = (table + np.array([0, 2])[:, None, None]).reshape(4, 1, 6, 1)
    seen = [
        np.concatenate([np.take_along_axis(cache, source, 0)[:, :, :past], new], 2)
        for cache, new in zip(old, (k, v), strict=True)
    ]
    given = [*map(join_heads, (q, k, v)), None, None, None, *old, np.int32([past]), table]
    proto, inputs = single_node("MultiHeadAttention", given, 1, num_heads=2)
    engine.check(proto, [(inputs, [np.float32(join_heads(attention(q, *seen)))])])


def decode_step(past, capacity=8):
    operands = [
        normal(1, 1, 8),
        normal(8, 24),
        normal(24),
        None,
        normal(2, 1, 2, capacity, 4),
        None,
    ]
    return single_node(
        "Attention", [*operands, np.int32([past])], 2, num_heads=2, past_present_share_buffer=1
    )


def test_one_program_serves_every_length_of_a_shared_cache(engine, ref):
    steps = [decode_step(past) for past in (0, 3, 7)]
    case = engine.case(steps[0][0], [(inputs, ref.run(proto, inputs)) for proto, inputs in steps])
    assert (
        engine("test", case, "--atol", 1e-4, "--log-level", "debug").stderr.count("built a program")
        == 1
    )


def with_mask(mask, **options):
    return single_node(
        "Attention",
        [normal(2, 3, 8), normal(8, 24), None, np.int32(mask)],
        1,
        **{"num_heads": 2} | options,
    )


def grouped_step(last, total, **options):
    operands = [
        *[normal(1, 1, 8)] * 3,
        *[normal(1, 1, 4, 8)] * 2,
        np.int32([last]),
        np.int32([total]),
    ]
    return single_node(
        "GroupQueryAttention", operands, 3, **{"num_heads": 1, "kv_num_heads": 1} | options
    )


MISTAKES = {
    "the number of heads must divide the width, found 3 and 8": with_mask([1, 1], num_heads=3),
    "B, 2B or 3B + 2 entries, found 3 and 2 (its inputs are float32[2, 3, 8]": with_mask([1, 1, 1]),
    "a 2-D mask must be [batch, keys], found 2 and 1": with_mask(np.ones((1, 3))),
    "a 3-D mask must be [batch, queries, keys]": with_mask(np.ones((2, 1, 3))),
    "a mask cannot have 5 axes": with_mask(np.ones((2, 1, 1, 3, 3))),
    "a 4-D mask cannot be combined": with_mask(np.ones((2, 1, 3, 3)), unidirectional=1),
    "must differ from those of padded input": with_mask([2, 3, 0, 2, 5, 0, 2, 5]),
    "a key length must be at least zero, found -1": with_mask([2, -1]),
    "the input 'past' needs the output 'present'": single_node(
        "Attention",
        [normal(1, 1, 8), normal(8, 24), None, None, normal(2, 1, 2, 3, 4)],
        1,
        num_heads=2,
    ),
    "must fit the capacity of the cache, found 9 and 8 (the inputs are": decode_step(8),
    "must fit the capacity of the cache, found 6 with a limit of 4": grouped_step(6, 7),
    "must be below 'total_sequence_length', found 3 with a limit of 2": grouped_step(3, 3),
    "heads must divide the query heads": grouped_step(1, 2, num_heads=2, kv_num_heads=4),
    "'local_window_size' must be positive": grouped_step(1, 2, local_window_size=0),
}


@pytest.mark.parametrize("rule", MISTAKES)
def test_a_mistake_names_the_node_and_the_rule(engine, rule):
    message = engine.refusal(*MISTAKES[rule])
    assert "Attention node 'it': " in message
    assert rule in message
