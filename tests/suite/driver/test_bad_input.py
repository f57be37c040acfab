"""Each mistake gets its cause and its exit status, and nothing crashes."""

import random

import numpy as np
import onnx
import pytest
from harness import CASES, NO_GPU, model, normal

BERT = CASES / "models/bert_legacy/model.onnx"
SUM = model("(float[n, 3] x, float[m, 3] z) => (y) { y = Add(x, z) }")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (BERT.read_bytes()[:5000], "cut"),
        (b"Entry not found", "not an ONNX model"),
    ],
    ids=["missing", "empty", "cut", "not onnx"],
)
@pytest.mark.parametrize("command", ["run", "params", "read"])
def test_a_bad_file(ref, tmp_path, command, content, cause):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    message = ref(command, path, status=2).stderr.split(f"{path}: ")[1]
    assert cause in message


def test_a_missing_or_short_weights_file(ref, tmp_path):
    path, weights = tmp_path / "model.onnx", tmp_path / "weights.bin"
    onnx.save(
        model("(float[300] x) => (y) { y = Add(x, w) }", w=normal(300)),
        path,
        save_as_external_data=True,
        location=weights.name,
    )
    weights.write_bytes(b"short")
    assert "weights.bin" in ref("run", path, status=2).stderr
    weights.unlink()
    assert "weights.bin: No such file" in ref("run", path, status=2).stderr


def test_unsupported_operators_are_listed_together(ref):
    proto = model(
        """(float[1] x) => (y) {
        [first] a = StringNormalizer(x) [second] b = StringNormalizer(a)
        [third] y = com.microsoft.Unheard(b) }"""
    )
    lines = ref("run", ref.save(proto), status=2).stderr.splitlines()[-2:]
    assert lines == [
        "  StringNormalizer (domain ai.onnx, opset 20; strings are not supported), "
        "used by StringNormalizer node 'first'",
        "  Unheard (domain com.microsoft, opset 1), used by Unheard node 'third'",
    ]


@pytest.mark.parametrize("first", ["com.microsoft.Unheard (x)", "Elu <gamma = 1> (x)"])
def test_all_unknown_attributes_are_named_at_once(ref, first):
    proto = model(
        f"""(float[2] x) => (y) {{ [first] a = {first}
        [second] b = Relu <slope = 2, tilt = 3> (a)
        [third] y = Softmax <axis = 0, heat = 1> (b) }}"""
    )
    message = ref("run", ref.save(proto), status=2).stderr
    assert message.count("node 'first'") == 1
    assert message.splitlines()[-4:] == [
        "unsupported attributes:",
        "  'heat' of Softmax, used by Softmax node 'third'",
        "  'slope' of Relu, used by Relu node 'second'",
        "  'tilt' of Relu, used by Relu node 'second'",
    ]


@pytest.mark.parametrize(
    ("body", "opset", "cause"),
    [
        ("y = Softmax(x)", 99, "the newest supported is"),
        ("y = Relu <slope = 2> (x)", 99, "the attribute 'slope' is not supported"),
        ("y = Gelu(x)", 13, "Gelu (domain ai.onnx, opset 13)"),
        ("y = Relu <slope = 2> (x)", 20, "the attribute 'slope' is not supported"),
        ("y = Softmax <axis = 5> (x)", 20, "the axis 5 is out of range for rank 2"),
        (
            "y = MatMul(x, x)",
            20,
            "makes 'y': the inner sizes of a matrix product must be equal, found 3 and 2",
        ),
        ("y = Not(x)", 20, "not defined for float32"),
        ("y = Add(x, nothing)", 20, "'nothing'"),
    ],
)
def test_a_wrong_node(ref, body, opset, cause):
    assert (
        cause
        in ref(
            "run", ref.save(model(f"(float[2, 3] x) => (y) {{ {body} }}", opset)), status=2
        ).stderr
    )


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (
            [normal(2, 3), normal(2, 3, dtype=np.float64)],
            "the input 'z' must be float32 [m, 3], found float64 [2, 3]",
        ),
        (
            [normal(2, 4), normal(2, 3)],
            "the input 'x' must be float32 [n, 3], found the shape [2, 4]",
        ),
        ([normal(3), normal(2, 3)], "found the shape [3]"),
        (
            [normal(2, 3), normal(5, 3)],
            "must be equal or 1, found 2 and 5 (the inputs are x [2, 3], z [5, 3])",
        ),
        ([normal(2, 3)], "there is no input_1.pb for the input 'z'"),
        ([normal(2, 3)] * 3, "the model has only 2 inputs"),
    ],
    ids=["type", "size", "rank", "mismatch", "too few", "too many"],
)
def test_a_wrong_input(ref, inputs, cause):
    assert cause in ref.refusal(SUM, inputs)


def test_an_integer_that_does_not_fit(ref):
    assert "4294967296 does not fit" in ref.refusal(
        model("(int32[1] x) => (y) { y = Neg(x) }"), [np.array([2**32])]
    )


@pytest.mark.parametrize("index", [10, -11, 2**62])
def test_an_index_out_of_range(engine, index):
    proto = model("(int64[n] i) => (y) { [pick] y = Gather(table, i) }", table=normal(10, 64))
    message = engine.refusal(proto, [np.array([0, index, 3])])
    assert (
        f"Gather node 'pick': the index {index} is out of range for an axis of size 10" in message
    )


def test_a_sequence_longer_than_the_model_allows(ref):
    assert (
        "5000" in ref("run", BERT, "--dim-param", "sequence=5000", status=2).stderr.splitlines()[-1]
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--fill1", "w"], "there is no input 'w'; the inputs are [x, z]"),
        (["--input-dim", "@w", "1"], "there is no input 'w'"),
        (["--input", "x"], "NAME=FILE"),
        (["--input", "x=absent.npy"], "absent.npy: No such file"),
        (["--inputs", "absent"], "no such folder"),
        (["--dim-param", "k=2"], "no open dimension is named 'k'; the names are [n, m]"),
        (["--dim-param", "n=-2"], "zero or more"),
        (["--fix-dim", "n=2", "--input-dim", "x=3,3"], "must be float32 [2, 3]"),
        (["--batch", "many"], "--batch"),
        (["--batch", str(2**62)], "overflows"),
        (["--fp16", "--bf16"], "at most 1"),
        (["--dyn-input-dim", "@x"], "--dim-param"),
        (["--unheard-of"], "--unheard-of"),
    ],
    ids=str,
)
def test_a_wrong_flag(ref, flags, cause):
    assert cause in ref("run", ref.save(SUM), *flags, status=2).stderr


def test_no_command_and_no_case(ref, tmp_path):
    assert "a command is needed" in ref.command(status=2).stderr
    assert "onnx --list" in ref.command("op", status=2).stderr
    assert "no case" in ref("test", tmp_path, status=2).stderr


def test_gpu_without_one_is_an_error_and_no_fallback(ref):
    result = ref.command("run", BERT, "--gpu", status=3, env=NO_GPU)
    assert "no GPU is usable" in result.stderr
    assert not result.stdout


def test_gpu_with_an_old_driver_says_so(ref):
    result = ref.command(
        "run",
        BERT,
        "--gpu",
        status=3,
        env={"LD_LIBRARY_PATH": str(ref.binary.parent / "old-driver")},
    )
    assert "the NVIDIA driver is too old: it supports CUDA 12.4, and NVRTC 13" in result.stderr


@pytest.mark.parametrize("seed", range(4))
def test_damaged_models_are_refused_or_read(ref, tmp_path, seed):
    proto = onnx.load(
        CASES
        / "models"
        / ["bert_legacy", "gpt2_past_dynamo", "bert_ortfused", "bert_opset23"][seed]
        / "model.onnx"
    )
    generator, names = (
        random.Random(seed),
        [name for node in proto.graph.node for name in node.output],
    )
    for _ in range(60):
        damaged = onnx.ModelProto.FromString(proto.SerializeToString())
        node = generator.choice([node for node in damaged.graph.node if node.input])
        match generator.randrange(4):
            case 0:
                node.input[generator.randrange(len(node.input))] = generator.choice(names)
            case 1:
                node.op_type = generator.choice(proto.graph.node).op_type
            case 2:
                node.input.pop()
            case _:
                for attribute in node.attribute:
                    attribute.i = generator.choice([-9, -1, 0, 3, 2**40])
        data = bytearray(damaged.SerializeToString())
        if generator.random() < 0.3:
            data[generator.randrange(min(len(data), 20000))] ^= 1 << generator.randrange(8)
        (tmp_path / "model.onnx").write_bytes(data)
        result = ref("read", tmp_path / "model.onnx", "-O", status=None)
        assert result.returncode in (0, 2), result.stderr
