"""Under batch_invariant, a sequence has the same bits alone and in any batch."""

import re

import numpy as np
import pytest
from encoders import BATCHES, VOCABULARY, ZEROS, compiles, encoder
from harness import CASES, model, normal, onnxruntime_outputs, read_tensors

INVARIANT = "--batch-invariant"
# These sort their rows, or join them into one list.
REORDER = {"bigru_legacy", "dlrm_dynamo", "dlrm_legacy", "yolo_dynamo", "yolo_legacy"}


def padded(sequences, generator):
    """One batch, with each sequence at a random place in its row. Also returns those places."""
    length = max(map(len, sequences)) + generator.integers(70)
    ids = generator.integers(VOCABULARY, size=(len(sequences), length))
    mask, places = np.zeros_like(ids), []
    for row, tokens in enumerate(sequences):
        start = generator.integers(length - len(tokens) + 1) * generator.integers(2)
        places.append((row, slice(start, start + len(tokens))))
        ids[places[-1]], mask[places[-1]] = tokens, 1
    return [ids, mask], places


def run_all(engine, proto, batches, *flags):
    """In one program, whose outputs are kept whatever they are."""
    case = engine.case(proto, [(x, onnxruntime_outputs(proto, x)) for x in batches])
    kept = engine.folder / "kept"
    engine("test", case, "--outputs", kept, "--atol", "inf", INVARIANT, *flags)
    sets = (kept / case.name / f"test_data_set_{i}" for i in range(len(batches)))
    return [read_tensors(folder, "output")[0] for folder in sets]


@compiles
@pytest.mark.parametrize(
    ("mask", "top", "flags"),
    [
        ("product", "tokens", []),
        ("product", "tokens", ["--fp16", *ZEROS]),
        ("product", "mean", ["--bf16"]),
        ("causal", "tokens", ["--fp16"]),
        ("causal", "last", []),
        ("causal", "mean", ["--fp16"]),
        ("window", "tokens", ["--fp16", *ZEROS]),
        ("window", "tokens", ["--bf16"]),
        ("relative", "matmul", ["--fp16"]),
    ],
)
def test_a_sequence_has_the_same_bits_in_any_batch(engine, mask, top, flags):
    generator = np.random.default_rng(0)
    count, longest = {"gpu": (200, 300), "cpu": (200, 200), "emulated": (4, 80)}[engine.target]
    lengths = [1, 65, *generator.integers(1, longest, count - 2)]
    sequences = [generator.integers(VOCABULARY, size=length) for length in lengths]
    batches = [[tokens[None], np.ones_like(tokens)[None]] for tokens in sequences]
    members = []
    for size in 3, 16, 64:
        order = generator.permutation(count)
        for numbers in np.split(order, range(size, count, size)):
            batch, places = padded([sequences[i] for i in numbers], generator)
            members += [(i, len(batches), *at) for i, at in zip(numbers, places, strict=True)]
            batches.append(batch)
    # Sharp scores make the softmax raise its maximum from block to block.
    proto = encoder(mask, top, rotates=mask != "product", scale=1)
    outputs = run_all(engine, proto, batches, *flags)
    for alone, batch, row, place in members:
        together = outputs[batch][row, place] if top == "tokens" else outputs[batch][row]
        assert together.tobytes() == outputs[alone].tobytes(), (alone, batch, place)


@compiles
@pytest.mark.parametrize("mask", ["causal", "relative", "absolute", "window"])
def test_padded_positions_keep_the_answer_of_the_model(engine, mask):
    proto = encoder(mask, "tokens")
    data_sets = [(x, onnxruntime_outputs(proto, x)) for x in BATCHES]
    engine.check(proto, data_sets, INVARIANT, rtol=2e-4, atol=2e-4)


@compiles
def test_a_lesser_mask_is_never_redone(engine):
    proto = encoder(penalty=-10000, scale=2000)
    engine.check_with_onnxruntime(proto, BATCHES[0], rtol=1e-3, atol=1e-3)
    engine.check(
        proto, [(BATCHES[0], onnxruntime_outputs(proto, BATCHES[0]))], INVARIANT, atol=1e-3
    )


@pytest.mark.parametrize(
    ("culprit", "body"),
    [
        ("ReduceMean", "mean = ReduceMean(x, zero) y = Sub(x, mean)"),
        ("Softmax", "y = Softmax <axis = 0> (x)"),
        ("MatMul", "turned = Transpose(x) y = MatMul(x, turned)"),
        ("DynamicQuantizeLinear", "y, scale, middle = DynamicQuantizeLinear(x)"),
        ("Slice", "y = Slice(x, zero, one, zero)"),
        ("CumSum", "axis = Squeeze(zero) y = CumSum(x, axis)"),
        ("Gather", "best = ArgMax <axis = 1, keepdims = 0> (x) y = Gather(x, best)"),
    ],
)
def test_a_model_whose_rows_interact_is_refused(engine, culprit, body):
    proto = model(f"(float[n, 8] x) => (y) {{ {body} }}", zero=[0], one=[1])
    message = engine.refusal(proto, [normal(8, 8)], INVARIANT)
    assert re.search(f"{culprit}.*mixes the rows of a batch", message)


@pytest.mark.targets("cpu", "gpu")
@pytest.mark.parametrize("name", sorted({x.name for x in (CASES / "models").iterdir()} - REORDER))
def test_ordinary_models_are_accepted(engine, name):
    engine("test", CASES / "models" / name, INVARIANT)


@pytest.mark.targets("ref", "emulated", "gpu")
def test_an_overflow_is_an_error(engine):
    proto = model(
        "(float[n, 32] x) => (y) { h = MatMul(x, w) y = MatMul(h, v) }",
        w=np.full((32, 32), 100, np.float32),
        v=np.full((32, 32), 1e-3, np.float32),
    )
    proto.graph.node[0].name = "large"
    engine.run(proto, [np.ones((2, 32), np.float32)], "--fp16", INVARIANT)
    message = engine.refusal(proto, [np.full((2, 32), 100, np.float32)], "--fp16", INVARIANT)
    assert re.search("large.*overflows float16", message)
