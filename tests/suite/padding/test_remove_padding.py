"""Padding is removed only where the answer stays the model's own, whatever the mask holds."""

import re

import numpy as np
import onnx
import pytest
from encoders import (
    BATCHES,
    COLUMN,
    HEADS_ON_TOP,
    MASKS,
    PACKS,
    WIDTH,
    ZEROS,
    attention,
    batch_of,
    compiles,
    encoder,
    padding_of,
    report_on,
    spans,
)
from harness import (
    CASES,
    model,
    normal,
    onnxruntime_outputs,
    onnxruntime_session,
    programs_built,
    read_tensors,
    relative_error,
)


def check(engine, proto, batches=BATCHES, *flags, zeros=False, tolerance=2e-4):
    expected = onnxruntime_session(proto)
    data_sets = [(inputs, expected(inputs)) for inputs in batches]
    if zeros:
        data_sets = [(x, [np.where(x[1][..., None] != 0, y[0], 0)]) for x, y in data_sets]
        flags = [*flags, *ZEROS]
    engine.check(proto, data_sets, *PACKS, *flags, rtol=tolerance, atol=tolerance)


@compiles
@pytest.mark.parametrize("mask", MASKS)
def test_each_kind_of_mask(engine, mask):
    proto = encoder(mask, "mean", rotates=mask in ("causal", "window"))
    assert padding_of(engine, proto) == ["removed"]
    check(engine, proto)


@compiles
@pytest.mark.parametrize("mask", ["product", "causal", "window", "relative"])
def test_in_16_bits(engine, mask):
    proto = encoder(mask, "tokens", rotates=mask == "causal")
    assert padding_of(engine, proto, *ZEROS, "--fp16") == ["removed"]
    check(engine, proto, BATCHES, "--fp16", zeros=True, tolerance=4e-2)


@compiles
@pytest.mark.parametrize("top", [top for top in HEADS_ON_TOP if top not in ("tokens", "mean")])
def test_each_kind_of_pooling(engine, top):
    proto = encoder("where", top)
    assert padding_of(engine, proto) == ["removed"]
    check(engine, proto)


@pytest.mark.targets("cpu")
def test_the_work_follows_the_live_tokens(engine):
    def flops(*flags):
        report = report_on(engine, encoder(), spans(100, (0, 100), *[(0, 10)] * 9), *flags)
        return sum(x["flops"] for x in report["kernels"] if x["name"].startswith("matmul"))

    assert flops() < 0.2 * flops("--disable-pass", "remove_padding")


@pytest.mark.targets("cpu", "gpu")
def test_new_lengths_compile_nothing(engine):
    generator = np.random.default_rng(0)
    all_lengths = (generator.integers(1, 40, generator.integers(1, 9)) for _ in range(1000))
    batches = [spans(max(lengths), *((0, n) for n in lengths)) for lengths in all_lengths]
    assert programs_built(engine, encoder(top="mean"), batches, *PACKS) == 1


@compiles
def test_minus_infinity_spoils_only_a_row_with_no_token(engine):
    proto, inputs = encoder("where", "first", penalty=-np.inf), BATCHES[4]
    for flags, tolerance in ([], 1e-4), (["--fp16"], 3e-2):
        (got,) = engine.run(proto, inputs, *PACKS, *flags)
        assert np.isnan(got[1]).all()
        assert relative_error(got[::2], onnxruntime_outputs(proto, inputs)[0][::2]) < tolerance


@compiles
@pytest.mark.parametrize("penalty", [-1e4, -3e38, float(np.finfo(np.float32).min)])
def test_a_mask_with_other_values_than_0_and_1(engine, penalty):
    rows = [[1, 2, 1, 0, 0], [1, 0.5, 1, 0, 0], [0.5, 0.5, 0, 0, 0], [1, 0.9999, 0, 0, 0]]
    rows += [[1, 1, 0, 0, 2], [0, 0, 0.01, 0, 0], [1, -0.01, 1, 0, 0]]
    for top in "first", "mean":
        proto = encoder("product", top, penalty=penalty, mask_type="float")
        # A logit near 10000 keeps only a few bits of its score.
        check(engine, proto, [batch_of(*rows, dtype=np.float32)], tolerance=5e-3)


@compiles
def test_a_lesser_mask_is_checked_as_it_runs(engine):
    def is_redone(proto):
        check(engine, proto, BATCHES[:3], tolerance=1e-3)
        words = [engine.save(proto), "--inputs", engine.inputs(BATCHES[0]), "--log-level", "debug"]
        return "redone with its padding" in engine("run", *words, *PACKS).stderr

    assert not is_redone(encoder(penalty=-10000))
    outweighed = encoder(penalty=-10000, scale=2000)
    assert is_redone(outweighed)
    # The padding really counts there.
    hidden = onnxruntime_outputs(encoder(scale=2000), BATCHES[0])[0]
    assert relative_error(onnxruntime_outputs(outweighed, BATCHES[0])[0], hidden) > 0.1
    assert is_redone(encoder("relative", penalty=-10000, by_distance=2000 * normal(11, 2)))


@compiles
def test_a_small_penalty_is_no_mask(engine):
    assert padding_of(engine, encoder(penalty=-20)) == []


QUANTISED = """
    bytes{n}, step{n}, middle{n} = DynamicQuantizeLinear(h{n})
    g{n} = DequantizeLinear(bytes{n}, step{n}, middle{n})"""
CONVOLVED = """
    channels{n} = Transpose <perm = [0, 2, 1]> (SOURCE)
    mixed{n} = Conv <pads = [1, 1]> (channels{n}, taps)
    g{n} = Transpose <perm = [0, 2, 1]> (mixed{n})"""
TAPS = normal(WIDTH, WIDTH, 3) / 10
READS_PADDING = {
    "DynamicQuantizeLinear": {"between": QUANTISED},
    "Conv": {"between": CONVOLVED.replace("SOURCE", "h{n}"), "taps": TAPS},
    "ReduceMean": {"top": "y = ReduceMean(x, axis1)"},
    "CumSum": {"top": "sums = CumSum(x, one) y = Gather <axis = 1> (sums, zero)"},
    "Softmax": {"top": "p = Softmax <axis = 1> (x) y = Gather <axis = 1> (p, zero)"},
    "Slice": {"top": "tail = Slice(x, axis1, far, axis1) y = ReduceMax(tail)", "far": [999]},
    # A factor that is not made of the mask hides nothing.
    "ReduceSum": {"top": "scaled = Mul(x, gain) y = ReduceSum(scaled, axis1)"},
}


@compiles
@pytest.mark.parametrize("culprit", READS_PADDING)
def test_it_keeps_away_from_what_reads_padding(engine, culprit):
    proto = encoder(**READS_PADDING[culprit])
    (line,) = padding_of(engine, proto, *ZEROS)
    assert re.match(f"kept.*{culprit}.*reads padded positions", line)
    kept = engine.run(proto, BATCHES[0], "--disable-pass", "remove_padding")[0]
    assert engine.run(proto, BATCHES[0])[0].tobytes() == kept.tobytes()


@compiles
def test_a_convolution_of_masked_tokens_is_no_obstacle(engine):
    gate = COLUMN.replace("column", "column{n}").replace("weights", "gate{n}")
    between = gate + " masked{n} = Mul(h{n}, gate{n})" + CONVOLVED.replace("SOURCE", "masked{n}")
    proto = encoder(between=between, taps=TAPS)
    assert padding_of(engine, proto) == ["removed"]
    check(engine, proto)


@compiles
@pytest.mark.parametrize(
    "top",
    [
        "y = Gather <axis = 1> (x, reach)",
        "n = ReduceSum(mask, axis1) last = Sub(n, one) y = GatherND <batch_dims = 1> (x, last)",
        f"{COLUMN} others = Sub(unit, weights) gated = Mul(x, others) y = ReduceSum(gated, axis1)",
    ],
)
def test_padding_that_is_read_is_computed(engine, top):
    check(engine, encoder("causal", top), BATCHES[:3])


@compiles
def test_static_quantisation(engine):
    between = """
        bytes{n} = QuantizeLinear(h{n}, step, middle)
        rounded{n} = DequantizeLinear(bytes{n}, step, middle)
        floats{n} = DequantizeLinear(integers, step, middle)
        g{n} = MatMul(rounded{n}, floats{n})"""
    integers = np.int8(4 * normal(WIDTH, WIDTH))
    proto = encoder(between=between, step=np.float32(0.04), middle=np.int8(0), integers=integers)
    report = report_on(engine, proto, BATCHES[0])
    assert report["padding"] == ["removed"]
    assert any("int8" in kernel["name"] for kernel in report["kernels"])
    check(engine, proto, tolerance=3e-2)


@pytest.mark.targets("cpu", "emulated", "gpu")
def test_a_decoder_attends_to_a_packed_encoder(engine):
    top = f"""
        batch_size = Slice(shape, axis0, axis1)
        wanted = Concat <axis = 0> (batch_size, axis1, axis1)
        prompts = Expand(prompt, wanted)
        {attention(2, "prompts", "x")}
        y = Identity(attended2)"""
    proto = encoder(top=top, prompt=normal(1, 3, WIDTH))
    assert padding_of(engine, proto) == ["removed"]
    check(engine, proto)


@compiles
@pytest.mark.parametrize("shape", ["1, 32", "3, 32", "1, length"])
def test_fixed_sizes(engine, shape):
    """The length is the width too, so that only the flow of data can tell the axes apart."""
    rows = int(shape[0])
    batches = [spans(WIDTH, *[(first, 20)] * rows) for first in (0, 7)]
    check(engine, encoder("causal", "tokens", shape=shape), batches, zeros=True)
    pooled = encoder("window", "mean", shape=shape)
    assert padding_of(engine, pooled, inputs=batches[0]) == ["removed"]
    check(engine, pooled, batches, *ZEROS)


@compiles
def test_empty_inputs(engine):
    proto = encoder(top="tokens")
    for shape in (0, 5), (2, 0):
        (got,) = engine.run(proto, [np.zeros(shape, np.int64)] * 2, *PACKS, *ZEROS)
        assert got.shape == (*shape, WIDTH)


@compiles
def test_two_encoders_are_packed_apart(engine):
    proto, other = (onnx.compose.add_prefix(encoder(top="mean"), name) for name in ("a_", "b_"))
    proto.graph.MergeFrom(other.graph)
    inputs = [*BATCHES[0], *BATCHES[2]]
    kernels = report_on(engine, proto, inputs)["kernels"]
    assert [x["count"] for x in kernels if x["name"] == "segment_ids"] == [2]
    check(engine, proto, [inputs])


@compiles
@pytest.mark.parametrize("form", ["lengths", "ends and starts", "rows"])
def test_the_masks_of_a_fused_operator(engine, form):
    proto = model(
        f"""(float[b, s, 32] x, int32[{"b, s" if form == "rows" else "n"}] mask) => (y) {{
            y = com.microsoft.Attention <num_heads = 2> (x, weights, bias, mask)
        }}""",
        weights=normal(32, 96) / 4,
        bias=normal(96),
    )
    ends, starts = np.int32([9, 4, 6]), np.int32([0, 0, 0] if form == "lengths" else [2, 0, 5])
    live = (np.arange(9) >= starts[:, None]) & (np.arange(9) < ends[:, None])
    mask = {"lengths": ends, "ends and starts": np.r_[ends, starts], "rows": np.int32(live)}[form]
    inputs = [normal(3, 9, 32), mask]
    assert padding_of(engine, proto, *ZEROS, inputs=inputs) == ["removed"]
    want = onnxruntime_outputs(proto, inputs)[0] * live[..., None]
    engine.check(proto, [(inputs, [want])], *PACKS, *ZEROS, atol=1e-4)


@compiles
def test_padded_outputs_are_exact_unless_zeros_are_asked_for(engine):
    proto = encoder(top="tokens")
    (line,) = padding_of(engine, proto)
    assert 'padded_outputs="zeros"' in line
    check(engine, proto, BATCHES[:2])
    text = engine("perf", engine.save(proto), "-n", 1, *ZEROS, *PACKS).stdout
    assert "\nPadding: removed\n" in text


@pytest.mark.parametrize("flags", [[], ["--disable-pass", "remove_padding,recognise_attention"]])
def test_zeros_need_no_pass(engine, flags):
    check(engine, encoder("window", "tokens"), BATCHES[:6], *flags, zeros=True)
    blocked = encoder(top="tokens", **READS_PADDING["Conv"])
    check(engine, blocked, BATCHES[:2], *flags, zeros=True)


def test_zeros_are_refused_where_only_the_keys_have_a_fixed_length(engine):
    proto = encoder(top="tokens")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([-1, 4, 2, 16]), "fixed"))
    for node in proto.graph.node:
        if node.output[0] == "x0":
            node.input[1] = "words"  # Positions would tie the length to the mask's.
        if node.op_type == "Reshape" and node.output[0][0] in "kv":
            node.input[1] = "fixed"
    batch = batch_of("1100", "1110")
    assert "fixed its number of keys at 4" in engine.refusal(proto, batch, *ZEROS)
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 4
    check(engine, proto, [batch], zeros=True)


@compiles
def test_verify_knows_the_option(engine):
    words = [engine.save(encoder(top="tokens")), "--inputs", engine.inputs(BATCHES[1])]
    engine("verify", *words, *PACKS, *ZEROS, "--bisect")


@compiles
def test_a_bad_id_is_still_refused(engine):
    ids, mask = batch_of("1100", "1110")
    ids[1, 2] = 1000
    assert "the index 1000 is out of range" in engine.refusal(encoder(), [ids, mask], *PACKS)


@compiles
@pytest.mark.parametrize("name", ["classic_legacy", "dynamo", "legacy", "opset23", "ortfused"])
def test_the_exports_of_bert(engine, name):
    folder = CASES / f"models/bert_{name}"
    inputs, want = (read_tensors(folder / "test_data_set_1", kind) for kind in ("input", "output"))
    assert not inputs[1].all()
    assert padding_of(engine, folder / "model.onnx", *ZEROS, inputs=inputs) == ["removed"]
    want[0] = want[0] * inputs[1][..., None].astype(np.float32)
    engine.check(onnx.load(folder / "model.onnx"), [(inputs, want)], *PACKS, *ZEROS, atol=1e-4)
