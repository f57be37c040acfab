"""Independent work shares a launch, or runs in branches of a graph, and stays right."""

import numpy as np
import pytest
from harness import model, normal, onnxruntime_outputs

pytestmark = pytest.mark.targets("emulated", "gpu")

NEIGHBOURS = model(
    """(float[n, 12] x, float[m] z, int64[k] i) => (a, b, c, d) {
        a = Exp(x) b = Tanh(z) c = Gather(first, i) d = Gather(second, i) }""",
    first=normal(9, 5),
    second=normal(7, 3),
)


def test_independent_kernels_share_a_launch(engine):
    sizes = [(1, 1, 1), (300, 0, 5), (0, 1025, 0), (2, 3, 700)]
    inputs = [[normal(n, 12), normal(m), np.arange(k) % 7] for n, m, k in sizes]
    engine.check_with_onnxruntime(NEIGHBOURS, *inputs)
    assert list(engine.launches(NEIGHBOURS, "--fill0", "i").values()) == [1]


def test_reductions_of_short_rows_share_a_launch(engine):
    """With many rows, each thread takes more of one."""
    proto = model(
        """(float[n, 8, 128] q, float[m, 24] k) => (a, b) {
            a = LayerNormalization(q, scale) b = Softmax(k) }""",
        scale=normal(128),
    )
    sizes = [(1, 1), (0, 70), (3, 0), *([(1000, 9)] if engine.target == "gpu" else [])]
    engine.check_with_onnxruntime(proto, *([normal(n, 8, 128), normal(m, 24)] for n, m in sizes))
    assert list(engine.launches(proto).values()) == [1]


def test_a_bad_index_in_a_shared_launch_names_its_own_table(engine):
    message = engine.refusal(NEIGHBOURS, [normal(1, 12), normal(1), np.array([8])])
    assert "8 is out of range" in message
    assert " 7" in message


def test_convolutions_of_one_input_are_one_product(engine):
    proto = model(
        """(float[n, 8, 6, 6] x) => (y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, v) b = Conv <pads = [1, 1, 1, 1]> (x, w)
            c = Relu(a) d = Sigmoid(b) y = Concat <axis = 1> (c, d) }""",
        v=normal(8, 8, 3, 3) / 8,
        w=normal(16, 8, 3, 3) / 8,
    )
    engine.check_with_onnxruntime(proto, [normal(2, 8, 6, 6)])
    launches = engine.launches(proto, "--fp16", "--use", "matmul=ours")
    assert sum(n for name, n in launches.items() if name.startswith("conv")) == 1


def towers(count, depth):
    """Each has its own inputs, lookups, products and norms."""
    nodes, weights = [], {"scale": np.ones(32, np.float32)}
    for t in range(count):
        weights[f"table{t}"] = normal(20, 32, seed=t)
        nodes.append(f"x{t}_0 = Gather(table{t}, i)")
        for k in range(depth):
            weights[f"w{t}_{k}"] = normal(32, 32, seed=10 * t + k) / 6
            nodes.append(
                f"s{t}_{k} = MatMul(x{t}_{k}, w{t}_{k}) r{t}_{k} = Add(s{t}_{k}, x{t}_{k})"
            )
            nodes.append(f"x{t}_{k + 1} = LayerNormalization(r{t}_{k}, scale)")
    ends = ", ".join(f"x{t}_{depth}" for t in range(count))
    return model(f"(int64[n] i) => (y) {{ {' '.join(nodes)} y = Sum({ends}) }}", **weights)


@pytest.mark.parametrize(("flags", "tolerance"), [([], 1e-4), (["--fp16"], 3e-2)])
def test_branches_are_right_when_a_size_recurs(engine, flags, tolerance):
    proto = towers(6, 3)
    inputs = [[(np.arange(n) + turn) % 20] for n in (3, 70) for turn in range(4)]
    data_sets = [(x, onnxruntime_outputs(proto, x)) for x in inputs]
    engine.check(proto, data_sets, *flags, rtol=tolerance, atol=tolerance)

    case = engine.case(proto, [*data_sets[:3], ([np.array([0, 20, 0])], data_sets[0][1])])
    assert (
        "20 is out of range" in engine("test", case, *flags, "--atol", tolerance, status=1).stdout
    )
