"""What the node tests of opsets 27 to 29 leave out, and opsets that are newer still."""

import numpy as np
import pytest
from harness import model, normal, single_node
from onnx.reference import ReferenceEvaluator

# The elements and the bytes of a block, and where its floats lie, which must be finite.
GGUF_FORMATS = {
    "q1_0": (128, 18, [0]),
    "q2_0": (64, 18, [0]),
    "q4_0": (32, 18, [0]),
    "q4_1": (32, 20, [0, 2]),
    "q5_0": (32, 22, [0]),
    "q5_1": (32, 24, [0, 2]),
    "q8_0": (32, 34, [0]),
    "q8_1": (32, 36, [0]),
    "q2_k": (256, 84, [80, 82]),
    "q3_k": (256, 110, [108]),
    "q4_k": (256, 144, [0, 2]),
    "q5_k": (256, 176, [0, 2]),
    "q6_k": (256, 210, [208]),
    "q8_k": (256, 292, [2]),
    "iq4_nl": (32, 18, [0]),
    "iq4_xs": (256, 136, [0]),
    "tq1_0": (256, 54, [52]),
    "tq2_0": (256, 66, [64]),
    "mxfp4": (32, 17, []),
    "nvfp4": (64, 36, []),
}


def by_reference(operator, operands, **options):
    """A case whose outputs are those of onnx's evaluator."""
    proto, inputs = single_node(operator, operands, 1, domain="", opset=29, **options)
    feeds = {info.name: x for info, x in zip(proto.graph.input, inputs, strict=True)}
    return proto, [(inputs, ReferenceEvaluator(proto).run(None, feeds))]


@pytest.mark.slow("emulated")
def test_every_block_format(engine):
    cases = {}
    for name, (elements, size, floats) in GGUF_FORMATS.items():
        blocks = np.random.default_rng(size).integers(256, size=(6, size), dtype=np.uint8)
        for at in floats:
            blocks[:, at : at + 2] = normal(6, 1, dtype=np.float16, seed=at).view(np.uint8)
        if name == "mxfp4":
            blocks[:, 0] = [0, 1, 100, 127, 130, 250]
        shape = [2, 3 * elements]
        cases[name] = by_reference(
            "DequantizePacked", [blocks.ravel()], format=f"gguf:{name}", shape=shape
        )
    engine.check_all(cases, rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize(("radix", "group", "word"), [(5, 3, 2), (3, 39, 12), (128, 1, 12)])
def test_digits_are_packed_and_unpacked(engine, radix, group, word):
    digits = np.random.default_rng(0).integers(radix, size=(100, 3), dtype=np.uint8)
    options = {"radix": radix, "group_size": group, "axis": 0}
    packing = by_reference("Pack", [digits], output_type=word, **options)
    (words,) = packing[1][0][1]
    unpacking, inputs = single_node(
        "Unpack", [words, np.int64(100)], 1, domain="", opset=29, **options
    )
    engine.check_all({"pack": packing, "unpack": (unpacking, [(inputs, [digits])])})


def test_a_running_log_sum_is_stable_at_any_length(engine):
    proto = model("(float[2, n] x) => (y) { y = LogCumSumExp <axis = 1> (x) }", 29)
    sets = []
    for length in 0, 1, 17, 300:
        x = normal(2, length) + np.float32([[0], [50]]) * np.arange(length, dtype=np.float32)
        sets.append(([x], [np.float32(np.logaddexp.accumulate(np.float64(x), 1))]))
    engine.check(proto, sets)


def test_a_pad_may_cut_into_what_the_other_side_adds(engine):
    proto = model("(float[n] x, int64[2] p) => (y) { y = Pad (x, p, v) }", v=np.float32(9))
    x = np.float32([1, 2, 3])
    wanted = {(-4, 3): [9, 9], (3, -5): [9], (-1, 1): [2, 3, 9], (1, 0): [9, 1, 2, 3], (-2, -1): []}
    engine.check(proto, [([x, np.array(pads)], [np.float32(y)]) for pads, y in wanted.items()])
    assert "must not remove more" in engine.refusal(proto, [x, np.array([-5, 1])])


def test_a_zero_remainder_has_the_sign_of_the_divisor(engine):
    proto = model("(float[n] a, float[n] b) => (y) { y = Mod (a, b) }", 28)
    a, b = np.float32([-4, 4, -0.0, 0, 5]), np.float32([2, -2, 1, -1, -3])
    assert engine.run(proto, [a, b])[0].tobytes() == np.mod(a, b).tobytes()


@pytest.mark.parametrize(("opset", "first"), [(28, 25 / 46 - 21 / 46), (29, 0.08)])
def test_a_window_has_the_coefficients_of_its_opset(ref, opset, first):
    proto = model("(int64 n) => (y) { y = HammingWindow (n) }", opset)
    assert ref.run(proto, [np.int64(4)])[0][0] == pytest.approx(first)


def test_settled_operators_run_at_a_later_opset(ref):
    proto = model(
        """(float[n, 3] x, bool c) => (y) { h = MatMul (x, w) y = If (c) <
            then_branch = a () => (float[n, 2] r) { r = Relu (h) },
            else_branch = b () => (float[n, 2] m) { m = Neg (h) }> }""",
        40,
        w=normal(3, 2),
    )
    x = normal(4, 3)
    ref.check(proto, [([x, np.True_], [np.maximum(x @ normal(3, 2), 0)])])


def test_a_choice_of_tables_by_length_stays_one_graph(engine):
    proto = model(
        """(int64[n] at) => (y, table) { size = Size (at) is_long = Greater (size, limit)
            table = If (is_long) <
                then_branch = a () => (float[9, 2] p) { p = Identity (long) },
                else_branch = b () => (float[4, 2] q) { q = Identity (short) }>
            y = Gather (table, at) }""",
        limit=np.int64(4),
        long=normal(9, 2),
        short=normal(4, 2),
    )
    engine.check_with_onnxruntime(proto, [np.array([3, -1, 0, 1])], [np.array([8, -1, 0, 1, 2])])
    assert "gather" in engine("read", engine.save(proto)).stdout
    assert "out of range" in engine.refusal(proto, [np.array([4])])
