"""Mixtures of experts as exporters spell them out. They become grouped matmuls in one graph."""

import numpy as np
import pytest
from harness import model, normal, programs_built

EXPERTS, HIDDEN, INNER = 4, 16, 8
ROUTER = """logits = MatMul (x, router) odds = Softmax (logits)
    shares, chosen = TopK (odds, two_1d)"""
CONSTANTS = {
    "router": normal(HIDDEN, EXPERTS),
    "count": np.int64(EXPERTS),
    "two": np.int64(2),
    "two_1d": np.array([2]),
    "off_on": np.array([0, 1]),
    "flat": np.array([-1]),
    "last": np.array([-1]),
    "rows": np.array([-1, HIDDEN]),
    "pairs": np.array([-1, 2, HIDDEN]),
    "up": normal(EXPERTS, HIDDEN, INNER),
    "down": normal(EXPERTS, INNER, HIDDEN),
    "bias": normal(EXPERTS, 1, INNER),
}
for e in range(EXPERTS + 1):
    CONSTANTS |= {f"number{e}": np.int64(e), f"list{e}": np.array([e])}
for e in range(EXPERTS):
    CONSTANTS |= {f"up{e}": CONSTANTS["up"][e], f"down{e}": CONSTANTS["down"][e]}


def mixture(body, **more):
    text = f"(float[n, {HIDDEN}] x) => (y) {{ {ROUTER} {body} }}"
    words = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return model(text, **{name: x for name, x in (CONSTANTS | more).items() if name in words})


def loop(adds_in_place=False, activation=lambda e: "Relu"):
    """As Optimum traces Mixtral and Qwen3-MoE."""
    body = """hot = OneHot (chosen, count, off_on) mask = Transpose <perm = [2, 1, 0]> (hot)
        size = Shape (x) total0 = ConstantOfShape (size) listed = Reshape (shares, flat)"""
    for e in range(EXPERTS):
        update = f"""size{e} = Shape (total{e}) zeros{e} = ConstantOfShape (size{e})
            alone{e} = ScatterElements (zeros{e}, at{e}, part{e})
            total{e + 1} = Add (total{e}, alone{e})"""
        if adds_in_place:
            update = (
                f'total{e + 1} = ScatterElements <reduction = "add"> (total{e}, at{e}, part{e})'
            )
        body += f""" own{e} = Gather (mask, number{e}) found{e} = NonZero (own{e})
            turned{e} = Transpose (found{e})
            slots{e}, tokens{e} = Split <axis = 1, num_outputs = 2> (turned{e})
            token{e} = Squeeze (tokens{e}, list1) x{e} = Gather (x, token{e})
            h{e} = MatMul (x{e}, up{e}) a{e} = {activation(e)} (h{e}) o{e} = MatMul (a{e}, down{e})
            first{e} = Mul (tokens{e}, two) place{e} = Add (first{e}, slots{e})
            share{e} = Gather (listed, place{e}) scaled{e} = Mul (o{e}, share{e})
            row{e} = Slice (total{e}, list0, list1) width{e} = Shape (row{e})
            part{e} = Expand (scaled{e}, width{e})
            shape{e} = Shape (part{e}) at{e} = Expand (tokens{e}, shape{e}) {update}"""
    return mixture(f"{body} y = Identity (total{EXPERTS})")


def sorted_slices():
    """As transformers' own exporter writes grouped_mm."""

    def grouped(name, rows, weights):
        parts = [
            f"""{name}_rows{e} = Slice ({rows}, {f"end{e - 1}" if e else "list0"}, end{e}, list0)
            {name}_one{e} = Slice ({weights}, list{e}, list{e + 1}, list0)
            {name}_w{e} = Squeeze ({name}_one{e}, list0)
            {name}{e} = MatMul ({name}_rows{e}, {name}_w{e})"""
            for e in range(EXPERTS)
        ]
        names = ", ".join(f"{name}{e}" for e in range(EXPERTS))
        return f"{' '.join(parts)} {name} = Concat <axis = 0> ({names})"

    ends = " ".join(f"end{e} = Slice (ends, list{e}, list{e + 1}, list0)" for e in range(EXPERTS))
    return mixture(
        f"""ids = Reshape (chosen, flat) all = Shape (ids)
        sorted, order = TopK <largest = 0> (ids, all)
        token = Div (order, two) picked = Gather (x, token) hot = OneHot (ids, count, off_on)
        counts = ReduceSum <keepdims = 0> (hot, list0) ends = CumSum (counts, number0) {ends}
        {grouped("h", "picked", "up")} a = Relu (h) {grouped("o", "a", "down")}
        same, back = TopK <largest = 0> (order, all) y = Gather (o, back)"""
    )


def gathered_weights(table_first):
    """As transformers' batched_mm, in its two orders."""
    product = "v = Unsqueeze (twice, list1) h = MatMul (v, w)"
    if table_first:
        product = "v = Unsqueeze (twice, last) h = MatMul (w, v)"
    return mixture(
        f"""ids = Reshape (chosen, flat) behind = Sub (ids, count) index = Unsqueeze (behind, last)
        both = Concat <axis = 1> (x, x) twice = Reshape (both, rows)
        w = GatherND (table, index) {product} y = Relu (h)""",
        table=CONSTANTS["up"].swapaxes(1, 2) if table_first else CONSTANTS["up"],
    )


def dense():
    """As Optimum traces gpt-oss, in which every expert takes every token."""
    return mixture(
        """size = Shape (logits) zeros = ConstantOfShape (size)
        spread = ScatterElements <axis = 1> (zeros, chosen, shares)
        tiled = Tile (x, repeats) each = Reshape (tiled, by_expert)
        product = MatMul (each, up) h = Add (product, bias)
        even = Slice (h, list0, beyond, last, two_1d) odd = Slice (h, list1, beyond, last, two_1d)
        gate = Sigmoid (even) a = Mul (gate, odd) o = MatMul (a, narrow)
        turned = Transpose <perm = [1, 0]> (spread) column = Unsqueeze (turned, last)
        parts = Mul (o, column) y = ReduceSum <keepdims = 0> (parts, list0)""",
        repeats=np.array([EXPERTS, 1]),
        by_expert=np.array([EXPERTS, -1, HIDDEN]),
        beyond=np.array([INNER]),
        narrow=CONSTANTS["down"][:, ::2],
    )


FORMS = {
    "loop": (loop, 2),
    "loop that adds in place": (lambda: loop(adds_in_place=True), 2),
    "sorted slices": (sorted_slices, 2),
    "table first": (lambda: gathered_weights(True), 1),
    "table second": (lambda: gathered_weights(False), 1),
    "dense": (dense, 2),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow("emulated")
def test_each_form_becomes_grouped_matmuls(engine, form):
    make, products = FORMS[form]
    proto = make()
    assert programs_built(engine, proto, [[normal(n, HIDDEN)] for n in (1, 9)]) == 1
    graph = engine("read", "-O", engine.save(proto)).stdout
    assert graph.count("= grouped_matmul") == products
    assert graph.count("= matmul") == 1


@pytest.mark.parametrize(
    "activation",
    [lambda e: "Relu" if e < 3 else "Tanh", lambda e: "Softmax <axis = 0>"],
    ids=["one expert differs", "rows mix"],
)
def test_a_loop_that_only_looks_alike_runs_as_written(ref, activation):
    proto = loop(activation=activation)
    ref.check_with_onnxruntime(proto, [normal(9, HIDDEN)], atol=1e-4)
    assert "grouped_matmul" not in ref("read", ref.save(proto)).stdout
