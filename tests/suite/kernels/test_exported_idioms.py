"""What PyTorch writes for slice assignments, stacks, attention and shared keys needs no copies."""

import numpy as np
import pytest
from harness import model, normal

ON_THE_GPU = pytest.mark.targets("emulated", "gpu")


def assignment(start, end, step):
    """x[:, start:end:step] = 2 * x[:, start:end:step], along an axis of open size."""
    text = """(float[b, n] x) => (y) {
        turned = Transpose <perm = [1, 0]> (x)
        shape = Shape(x) length = Gather(shape, one) every = Range(zero, length, one)
        rows = Slice(every, start, end, first, step) indices = Unsqueeze(rows, last)
        part = Slice(turned, start, end, first, step) doubled = Add(part, part)
        assigned = ScatterND(turned, indices, doubled) y = Transpose <perm = [1, 0]> (assigned) }"""
    numbers = {"zero": np.int64(0), "one": np.int64(1), "first": [0], "last": [-1]}
    return model(text, start=[start], end=[end], step=[step], **numbers)


@pytest.mark.parametrize("bounds", [(2, 5, 1), (3, 2**62, 1), (1, 2**62, 2), (0, 7, 3)], ids=str)
def test_a_slice_assignment_is_no_scatter(engine, bounds):
    data_sets = []
    for length in (0, 1, 3, 4, 11):
        x = normal(2, length)
        want = x.copy()
        want[:, slice(*bounds)] *= 2
        data_sets.append(([x], [want]))
    proto = assignment(*bounds)
    engine.check(proto, data_sets, rtol=0, atol=0)
    assert "scatter" not in engine("read", "-O", engine.save(proto)).stdout


@pytest.mark.parametrize(
    "rows", [[4], [1, 2, 3], [0, 2, 4], [3, 2, 1], [0, 1, 3], [-2, -1]], ids=str
)
def test_constant_rows_are_replaced(engine, rows):
    text = f"(float[n, 3] x, float[{len(rows)}, 3] u) => (y) {{ y = ScatterND(x, indices, u) }}"
    proto = model(text, indices=np.int64(rows)[:, None])
    x, updates = normal(5, 3), normal(len(rows), 3, seed=1)
    want = x.copy()
    want[rows] = updates
    engine.check(proto, [([x, updates], [want])], rtol=0, atol=0)
    assert "ScatterND" in engine.refusal(proto, [x[:1], updates])


def reduced_stack(operator, axis, weights="", element="float"):
    """torch.stack([x, y, x], axis), perhaps times `w`, reduced along that axis."""
    inputs = f"{element}[n, 5] x, {element}[n, 5] y" + (weights and f", {element}{weights} w")
    text = f"""({inputs}) => (z) {{
        first = Unsqueeze(x, axes) second = Unsqueeze(y, axes)
        stack = Concat <axis = {axis}> (first, second, first)
        terms = {"Mul(w, stack)" if weights else "Identity(stack)"}
        z = {operator} <keepdims = 0> (terms, axes) }}"""
    return model(text, axes=[axis])


@pytest.mark.parametrize("operator", ["ReduceSum", "ReduceMean"])
@pytest.mark.parametrize(
    ("axis", "weights"),
    [(0, ()), (0, (3, 1, 1)), (1, (5,)), (1, (4, 3, 1)), (2, (4, 5, 3))],
    ids=str,
)
def test_a_sum_over_a_stack_adds_its_parts(engine, operator, axis, weights):
    proto = reduced_stack(operator, axis, str(list(weights)) if weights else "")
    inputs = [normal(4, 5), normal(4, 5, seed=1)] + ([normal(*weights, seed=2)] if weights else [])
    engine.check_with_onnxruntime(proto, inputs)
    assert "concat" not in engine("read", "-O", engine.save(proto)).stdout


def test_weights_of_an_open_size_may_be_broadcast_over_a_stack(engine):
    all_inputs = [[normal(4, 5), normal(4, 5, seed=1), normal(k, 1, 1, seed=2)] for k in (3, 1)]
    engine.check_with_onnxruntime(reduced_stack("ReduceSum", 0, "[k, 1, 1]"), *all_inputs)


def test_the_mean_of_a_float16_stack_does_not_overflow(engine):
    x = np.full((2, 5), 60000, np.float16)
    engine.check(reduced_stack("ReduceMean", 0, element="float16"), [([x, x], [x])], rtol=0, atol=0)


def multihead_attention(element):
    """With its batch first, two heads of 8, and a residual."""
    text = f"""({element}[b, s, 16] x) => (y) {{
        swapped = Transpose <perm = [1, 0, 2]> (x) packed = MatMul(swapped, w)
        q0, k0, v0 = Split <axis = 2, num_outputs = 3> (packed)
        q1 = Reshape(q0, heads) q = Transpose <perm = [1, 0, 2]> (q1)
        k1 = Reshape(k0, heads) k = Transpose <perm = [1, 2, 0]> (k1)
        v1 = Reshape(v0, heads) v = Transpose <perm = [1, 0, 2]> (v1)
        scores = MatMul(q, k) p = Softmax(scores) a = MatMul(p, v)
        back = Transpose <perm = [1, 0, 2]> (a) rows = Reshape(back, flat)
        projected = MatMul(rows, out)
        shape = Shape(swapped) whole = Reshape(projected, shape)
        result = Transpose <perm = [1, 0, 2]> (whole) y = Add(result, x) }}"""
    dtype = np.float32 if element == "float" else np.float16
    w, out = (normal(16, n, dtype=dtype) / 4 for n in (48, 16))
    return model(text, w=w, out=out, heads=[0, -1, 8], flat=[-1, 16])


def test_heads_that_are_merged_into_the_batch(engine):
    engine.check_with_onnxruntime(
        multihead_attention("float"), [normal(3, 5, 16)], [normal(1, 70, 16)]
    )


@ON_THE_GPU
def test_multihead_attention_is_three_launches(engine):
    launches = engine.launches(multihead_attention("float16"), "--dim-param", "@b", 3, "@s", 70)
    assert launches == {"matmul": 1, "attention": 1, "matmul_add": 1}


@ON_THE_GPU
def test_heads_that_share_their_keys_are_one_gemm(engine):
    proto = model("(float[b, 3, s, 8] q, float[b, 1, 8, t] k) => (y) { y = MatMul(q, k) }")
    engine.check_with_onnxruntime(proto, [normal(2, 3, 5, 8), normal(2, 1, 8, 7)])
    assert engine.launches(proto, "--batch", 2) == {"matmul": 1}
