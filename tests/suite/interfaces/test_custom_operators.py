import sys

import graphkiln
import numpy as np
import pytest
from harness import execute, model

TEXT = """(float[n] x) => (float[?] y, int64 count) {{
    a = Neg(x)
    b, count = example.{}<times = 2, gain = 0.5, label = "two",
                          steps = [1, 2], table = float[2] {{3, 4}}>(a)
    y = Abs(b) }}"""


def shapes(inputs, attributes):
    dtype, (length,) = inputs[0]
    return [(dtype, [length * attributes["times"]]), (np.int64, [])]


def repeat(inputs, outputs, attributes):
    assert (attributes["label"], attributes["steps"]) == ("two", [1, 2])
    assert attributes["table"].tolist() == [3, 4]
    outputs[0][:] = inputs[0].repeat(attributes["times"]) * attributes["gain"]
    outputs[1][...] = len(inputs[0])


def test_it_runs_at_any_size_and_is_named_when_saved(target, tmp_path):
    graphkiln.register_operator("example", "Repeat", shapes=shapes, host=repeat)
    graphkiln.compile(model(TEXT.format("Repeat")), target=target).save(tmp_path / "a.kiln")
    program = graphkiln.load(tmp_path / "a.kiln")
    for x in ([2, 4], [], [6]):
        outputs = program.run({"x": x})
        assert (outputs["y"].tolist(), outputs["count"]) == (
            [n / 2 for n in x for _ in "12"],
            len(x),
        )

    script = "import graphkiln\ntry: graphkiln.load('a.kiln')\nexcept ValueError as e: print(e)"
    assert "not registered: example.Repeat" in execute(sys.executable, "-c", script, cwd=tmp_path)


def test_its_own_errors_reach_the_caller(target):
    def picky(inputs, outputs, attributes):
        if inputs[0][0] == 0:
            raise ZeroDivisionError("not zero")
        repeat(inputs, outputs, attributes)

    graphkiln.register_operator("example", "Picky", shapes=shapes, host=picky)
    program = graphkiln.compile(model(TEXT.format("Picky")), target=target)
    with pytest.raises(ZeroDivisionError, match="not zero"):
        program.run({"x": [0]})
    assert program.run({"x": [2]})["y"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("types", "words"),
    [
        ([("float32", [1])], "2 outputs"),
        (7, "dtype, shape"),
        ([("float32", [-1])] * 2, "-1"),
        ([("complex64", [1])] * 2, "complex64"),
    ],
)
def test_a_wrong_shape_function_is_refused(types, words):
    graphkiln.register_operator("example", "Wrong", shapes=lambda *_: types, host=repeat)
    with pytest.raises(graphkiln.InputError, match=words):
        graphkiln.compile(model(TEXT.format("Wrong")), target="ref").run({"x": [1]})


def test_it_needs_a_domain_and_an_implementation():
    with pytest.raises(graphkiln.InputError, match="domain"):
        graphkiln.register_operator("", "Relu", shapes=shapes, host=repeat)
    with pytest.raises(graphkiln.InputError, match="implementation"):
        graphkiln.register_operator("example", "Nothing", shapes=shapes)
    with pytest.raises(graphkiln.InputError, match="Nothing"):
        graphkiln.compile(model(TEXT.format("Nothing")))
