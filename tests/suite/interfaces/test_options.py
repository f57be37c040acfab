"""One table of options serves Python, the provider, the server and the saved file."""

from pathlib import Path

import graphkiln
import graphkiln.migraphx as migraphx
import numpy as np
import pytest
from graphkiln import _core
from graphkiln._serve.settings import parse
from harness import CASES, ROOT, model, normal
from test_saved_programs import saved_options

LLAMA = CASES / "models/llama_past_dynamo/model.onnx"
RELU = model("(float[n, m] x) => (y) { y = Relu(x) }")
# On the CPU, use_winograd changes how this is rounded, so its bits show whether the pass ran.
CONVOLUTION = model(
    "(float[1, 32, 16, 16] x) => (float[1, 32, 14, 14] y) { y = Conv(x, w) }",
    w=normal(32, 32, 3, 3),
)
IMAGE = {"x": normal(1, 32, 16, 16)}


def convolved(**options):
    return graphkiln.compile(CONVOLUTION, target="cpu", **options).run(IMAGE)["y"].tobytes()


def test_each_option_has_a_type_and_a_row_in_the_manual():
    names = [option.name for option in _core.option_table()]
    assert sorted(names) == sorted(graphkiln.Options.__annotations__)
    manual, header = (
        (ROOT / path).read_text() for path in ("docs/python.md", "include/graphkiln/graphkiln.hpp")
    )
    members = header.partition("struct Options {")[2].partition("\n};")[0].replace(";", " ")
    assert [name for name in names if f"| `{name}` |" not in manual] == []
    assert [name for name in names if f" {name} " not in members] == []


def test_a_disabled_pass_stays_off_after_loading(tmp_path):
    direct = convolved(disable_passes=["use_winograd"])
    assert direct != convolved()
    for name, passes in [("direct", ["use_winograd"]), ("usual", None)]:
        program = graphkiln.compile(CONVOLUTION, target="cpu", disable_passes=passes)
        program.save(tmp_path / f"{name}.kiln")
    assert graphkiln.load(tmp_path / "direct.kiln").run(IMAGE)["y"].tobytes() == direct
    later = graphkiln.load(tmp_path / "usual.kiln", disable_passes=["use_winograd"])
    assert later.run(IMAGE)["y"].tobytes() == direct


def test_the_saved_options_survive_a_round_trip(tmp_path):
    first, second = tmp_path / "first.kiln", tmp_path / "second.kiln"
    graphkiln.compile(
        RELU,
        target="cpu",
        precision="tf32",
        fixed_dims={"n": np.int64(2), "m": 3},
        use={"matmul": "library", "attention": "library"},
        disable_passes=("fold_bias",),
        exhaustive_tune=True,
        padded_outputs="zeros",
        batch_invariant=True,
        check_overflow=False,
        seed=-1,
        threads=1,
    ).save(first)
    graphkiln.load(first).save(second)
    assert saved_options(first) == saved_options(second)
    assert saved_options(second) == {
        "target": "cpu",
        "precision": "tf32",
        "fixed_dims": {"n": 2, "m": 3},
        "use": ["matmul=library"],
        "disabled_passes": ["fold_bias", "fuse_attention"],
        "exhaustive_tune": True,
        "padded_outputs": "zeros",
        "batch_invariant": True,
        "wide_nodes": [],
        "custom_operators": [],
        "input_ranges": {},
    }

    graphkiln.load(first, use="matmul=ours", exhaustive_tune=False).save(second)
    changed = {"use": ["matmul=ours"], "exhaustive_tune": False}
    assert saved_options(second) == saved_options(first) | changed
    with pytest.raises(graphkiln.InputError, match=r"keeps its fixed_dims \(m=3, n=2\)"):
        graphkiln.load(first, fixed_dims={"n": 4})


def test_a_label_may_hold_commas_and_equals_signs(tmp_path):
    proto, label = model("(float[n] x) => (y) { y = Relu(x) }"), "Max(1, n >= 2)"
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = label
    graphkiln.compile(proto, target="ref", fixed_dims={label: 5}).save(tmp_path / "a.kiln")
    assert graphkiln.load(tmp_path / "a.kiln").inputs[0].shape == (5,)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"disable_pass": ["fold_bias"]}, "no option 'disable_pass'.*disable_passes"),
        ({"disable_passes": ["fold"]}, "no pass 'fold'.*fold_bias"),
        ({"disable_passes": True}, "must be a list"),
        ({"use": {"matmul": "best"}}, "library.*found 'best'"),
        ({"target": ["cpu", "ref"]}, "target must be one of"),
        ({"check_overflow": "no"}, "true or false"),
        ({"seed": 0.5}, "seed must be a whole number"),
        ({"threads": 2**40}, "threads"),
        ({"timeout": float("nan")}, "timeout"),
        ({"fixed_dims": {"n": 1.5}}, "NAME=N"),
        ({"fixed_dims": {"n": -1}}, "at least zero"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_before_any_file_is_read(options, words):
    for opener in (graphkiln.compile, graphkiln.load, graphkiln.Generator):
        with pytest.raises(graphkiln.InputError, match=words):
            opener("absent", **options)


@pytest.mark.targets("cpu", "gpu")
def test_a_generator_takes_the_options(target):
    def tokens(generator):
        return [token.id for token in graphkiln.generate(generator, [5, 6], max_new_tokens=4)]

    passes = ["fuse_attention", "merge_projections"]
    unfused = graphkiln.Generator(LLAMA, target=target, disable_passes=passes)
    assert tokens(unfused) == tokens(graphkiln.Generator(LLAMA, target=target))
    with pytest.raises(graphkiln.Cancelled, match="timeout"):
        graphkiln.Generator(LLAMA, target=target, timeout=0)


def test_the_provider_disables_a_pass():
    from graphkiln import ort

    passes = ["fold_bias", "use_winograd"]
    session = ort.session(CONVOLUTION, target="cpu", disable_passes=passes, check_overflow=False)
    assert session.run(None, IMAGE)[0].tobytes() == convolved(disable_passes=passes) != convolved()


def test_the_provider_takes_a_seed_and_its_parts_draw_apart():
    from graphkiln import ort

    # The strings stay with ONNX Runtime, and so split the model in two.
    proto = model("""(float[n] x) => (float[n] a, float[n] b) {
        a = RandomUniformLike(x) text = Cast <to = 8> (a) back = Cast <to = 1> (text)
        b = RandomUniformLike(back) }""")

    def draws(**options):
        session = ort.session(proto, target="cpu", **options)
        return np.stack(session.run(None, {"x": normal(50)}))

    seeded = draws(seed=4)
    np.testing.assert_array_equal(draws(seed=4), seeded)
    assert (seeded[0] != seeded[1]).all()
    assert (draws() != seeded).all()


def test_the_provider_refuses_an_unknown_name():
    import onnxruntime
    from graphkiln import ort

    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices([ort.register()], {"precison": "fp16"})
    with pytest.raises(Exception, match="no option 'precison'"):
        onnxruntime.InferenceSession(RELU.SerializeToString(), options, enable_fallback=False)


def test_the_server_has_the_drivers_flags():
    flags = "--cpu --fp16 --no-overflow-check --seed 0 --use matmul=ours --fix-dim n=2"
    flags += " --disable-pass fold_bias --disable-pass use_wgmma --external-data-folder weights"
    assert parse(["model.onnx", *flags.split()]).options == {
        "target": "cpu",
        "precision": "fp16",
        "check_overflow": "false",
        "seed": "0",
        "use": ["matmul=ours"],
        "fixed_dims": ["n=2"],
        "disable_passes": ["fold_bias", "use_wgmma"],
        "external_data_folders": [str(Path.cwd() / "weights")],
    }
    assert parse(["model.onnx"]).options == {}
    with pytest.raises(graphkiln.InputError, match="no pass 'fold'"):
        parse(["model.onnx", "--disable-pass", "fold"])


def test_axes_that_migraphx_opened_stay_open_through_other_savers(tmp_path):
    proto = model("(float[1, 4] x) => (y) { y = Relu(x) }")
    parsed = migraphx.parse_onnx_buffer(proto.SerializeToString(), map_input_dims={"x": [3, 4]})
    migraphx.save(parsed, tmp_path / "first.kiln")
    graphkiln.load(tmp_path / "first.kiln", target="ref").save(tmp_path / "second.kiln")
    program = migraphx.load(tmp_path / "second.kiln")
    assert program.get_parameter_shapes()["x"].lens() == [3, 4]
    np.testing.assert_array_equal(program.run({"x": normal(5, 4)})[0], normal(5, 4).clip(0))
