"""Small text encoders, with the masks and the pooling that exporters write."""

import json

import numpy as np
import pytest
from harness import model, normal

WIDTH, HEADS, VOCABULARY, LONGEST = 32, 2, 50, 400
LOWEST = float(np.finfo(np.float32).min)
# On a GPU, runs as small as these keep their padding unless our kernels are asked for.
PACKS = ["--use", "matmul=ours"]
ZEROS = ["--padded-outputs", "zeros"]

POSITIONS = """
    length = Gather(shape, one)
    position = Range(zero, length, one)
    query = Unsqueeze(position, axis1)
    distance = Sub(query, position)
    keys = Unsqueeze(mask, axes12)
    kept = Cast <to = 9> (keys)
    kept_float = Cast <to = 1> (keys)
    dropped = Sub(unit, kept_float)
"""
# Each makes `bias`, which is added to the scores.
MASKS = {
    "product": "bias = Mul(dropped, penalty)",
    "where": "bias = Where(kept, nothing, penalty)",
    "causal": """
        is_past = GreaterOrEqual(distance, zero)
        visible = And(is_past, kept)
        bias = Where(visible, nothing, penalty)""",
    "window": """
        far = Abs(distance)
        is_near = LessOrEqual(far, reach)
        visible = And(is_near, kept)
        bias = Where(visible, nothing, penalty)""",
    # As Llama's was made for years: a key is masked where the sum of two masks is zero.
    "summed": """
        is_past = GreaterOrEqual(distance, zero)
        causal = Where(is_past, nothing, penalty)
        both = Add(causal, kept_float)
        is_padding = Equal(both, nothing)
        bias = Where(is_padding, penalty, causal)""",
    "relative": """
        bucket = Clip(distance, least_distance, reach)
        looked_up = Gather(by_distance, bucket)
        by_head = Transpose <perm = [2, 0, 1]> (looked_up)
        masked = Mul(dropped, penalty)
        bias = Add(by_head, masked)""",
    # It depends on where a pair of tokens lies, and not only on their distance.
    "absolute": """
        ends = Unsqueeze(length, axis0)
        corner = Concat <axis = 0> (ends, ends)
        learned = Slice(by_pair, origin, corner, axes12)
        masked = Mul(dropped, penalty)
        bias = Add(learned, masked)""",
    "pairs": """
        rows = Transpose <perm = [0, 1, 3, 2]> (kept)
        visible = And(rows, kept)
        bias = Where(visible, nothing, penalty)""",
}

COLUMN = "column = Unsqueeze(mask, axis2) weights = Cast <to = 1> (column)"
# Each makes `y` of the last layer's `x`.
HEADS_ON_TOP = {
    "tokens": "y = Identity(x)",
    "first": "cls = Gather <axis = 1> (x, zero) pooled = MatMul(cls, classes) y = Tanh(pooled)",
    "mean": f"""{COLUMN}
        gated = Mul(x, weights)
        total = ReduceSum <keepdims = 0> (gated, axis1)
        count = ReduceSum <keepdims = 0> (weights, axis1)
        divisor = Max(count, unit)
        y = Div(total, divisor)""",
    "max": f"""{COLUMN}
        is_token = Cast <to = 9> (column)
        gated = Where(is_token, x, floor)
        y = ReduceMax <keepdims = 0> (gated, axis1)""",
    "matmul": """
        row = Unsqueeze(mask, axis1)
        weights = Cast <to = 1> (row)
        y = MatMul(weights, x)""",
    "last": """
        numbered = Mul(mask, position)
        last = ArgMax <axis = 1> (numbered)
        y = GatherND <batch_dims = 1> (x, last)""",
}


def rotary(name):
    return f"""
        {name}_low, {name}_high = Split <axis = 3, num_outputs = 2> ({name}_heads)
        {name}_negated = Neg({name}_high)
        {name}_turned = Concat <axis = 3> ({name}_negated, {name}_low)
        {name}_cos = Mul({name}_heads, cos)
        {name}_sin = Mul({name}_turned, sin)
        {name} = Add({name}_cos, {name}_sin)"""


def projection(name, source, rotates=False):
    return f"""
        {name}_rows = MatMul({source}, {name}_weights)
        {name}_split = Reshape({name}_rows, to_heads)
        {name}_heads = Transpose <perm = [0, 2, 1, 3]> ({name}_split)
        {rotary(name) if rotates else f"{name} = Identity({name}_heads)"}"""


def attention(n, queries, keys, rotates=False):
    """Makes `attended{n}`."""
    return f"""
        {projection(f"q{n}", queries, rotates)}
        {projection(f"k{n}", keys, rotates)}
        {projection(f"v{n}", keys)}
        turned{n} = Transpose <perm = [0, 1, 3, 2]> (k{n})
        products{n} = MatMul(q{n}, turned{n})
        scores{n} = Mul(products{n}, scale)
        logits{n} = Add(scores{n}, bias)
        shares{n} = Softmax(logits{n})
        heads{n} = MatMul(shares{n}, v{n})
        joined{n} = Transpose <perm = [0, 2, 1, 3]> (heads{n})
        attended{n} = Reshape(joined{n}, to_rows)"""


def layer(n, rotates, between):
    return f"""
        {attention(n, f"x{n}", f"x{n}", rotates)}
        summed{n} = Add(attended{n}, x{n})
        h{n} = LayerNormalization(summed{n}, gain)
        {between.format(n=n)}
        wide{n} = MatMul(g{n}, up)
        active{n} = Gelu(wide{n})
        narrow{n} = MatMul(active{n}, down)
        x{n + 1} = Add(narrow{n}, h{n})"""


def encoder(
    mask="product",
    top="first",
    *,
    penalty=LOWEST,
    scale=0.25,
    rotates=False,
    between="g{n} = Identity(h{n})",
    shape="batch, length",
    mask_type="int64",
    **more_weights,
):
    """Two layers on `ids` and `mask`. `between` makes each feed-forward layer's input.

    Positions are counted from a row's first live token, so padding on the left changes no answer.
    """
    text = f"""(int64[{shape}] ids, {mask_type}[{shape}] mask) => (y) {{
        shape = Shape(ids)
        {POSITIONS}
        {MASKS[mask]}
        is_live = Cast <to = 9> (mask)
        live = Cast <to = 7> (is_live)
        place = CumSum(live, one)
        words = Gather(embeddings, ids)
        places = Gather(place_embeddings, place)
        x0 = Add(words, places)
        angles = Gather(angle_table, place)
        angles_of_heads = Unsqueeze(angles, axis1)
        cos = Cos(angles_of_heads)
        sin = Sin(angles_of_heads)
        {layer(0, rotates, between)}
        {layer(1, rotates, between)}
        x = LayerNormalization(x2, gain)
        {HEADS_ON_TOP.get(top, top)}
    }}"""
    matrices = [f"{kind}{n}_weights" for n in range(3) for kind in "qkv"]
    integers = {"zero": 0, "one": 1, "reach": 5, "least_distance": -5, "origin": [0, 0]}
    integers |= {"axis0": [0], "axis1": [1], "axis2": [2], "axes12": [1, 2]}
    integers |= {"to_heads": [0, 0, HEADS, WIDTH // HEADS], "to_rows": [0, 0, WIDTH]}
    floats = {"unit": 1, "nothing": 0, "floor": -100, "penalty": penalty, "scale": scale}
    weights = {
        **{name: normal(WIDTH, WIDTH, seed=i) / 4 for i, name in enumerate(matrices)},
        **{name: np.int64(value) for name, value in integers.items()},
        **{name: np.float32(value) for name, value in floats.items()},
        "embeddings": normal(VOCABULARY, WIDTH),
        "place_embeddings": normal(LONGEST + 1, WIDTH),
        "angle_table": normal(LONGEST + 1, WIDTH // HEADS),
        "by_distance": normal(11, HEADS),
        "by_pair": normal(HEADS, LONGEST, LONGEST),
        "gain": 1 + normal(WIDTH) / 10,
        "up": normal(WIDTH, 2 * WIDTH) / 6,
        "down": normal(2 * WIDTH, WIDTH) / 8,
        "classes": normal(WIDTH, 3) / 6,
    } | more_weights
    return model(text, **{name: x for name, x in weights.items() if name in text})


def batch_of(*rows, dtype=np.int64):
    """Ids and a mask. Each row of the mask is a string of digits, or a list."""
    mask = np.array([[*map(int, row)] if isinstance(row, str) else row for row in rows], dtype)
    return [np.random.default_rng(mask.shape).integers(VOCABULARY, size=mask.shape), mask]


def spans(length, *ranges):
    return batch_of(*([int(first <= i < end) for i in range(length)] for first, end in ranges))


BATCHES = [
    batch_of("1111111111111", "1110000000000", "1000000000000"),
    batch_of("0000011111111", "0011111000000", "0000000000001"),
    batch_of("1101000000000011", "1000000100000000", "0101010101010101"),
    batch_of("1111", "1111"),
    batch_of("1110", "0000", "1100"),
    batch_of("1"),
    # Each side of a tile, and of a block of keys.
    spans(150, (0, 150), (0, 64), (21, 150), (0, 1), (3, 68), (0, 128)),
]


def compiles(test):
    """Marks a test for the targets that run passes. The emulator is slow to compile an encoder."""
    return pytest.mark.slow("emulated")(pytest.mark.targets("cpu", "emulated", "gpu")(test))


def report_on(engine, proto, inputs, *flags):
    words = ["perf", engine.save(proto), "--inputs", engine.inputs(inputs), "--json", "-n", 1]
    return json.loads(engine(*words, *PACKS, *flags).stdout)


def padding_of(engine, proto, *flags, inputs=BATCHES[0]):
    """What `perf` says of it."""
    return report_on(engine, proto, inputs, *flags)["padding"]
