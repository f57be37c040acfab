"""Scripts as MIGraphX's users write them."""

import graphkiln
import graphkiln.migraphx as migraphx
import numpy as np
import onnx
import pytest
from harness import CASES, model, normal, relative_error

WEIGHTS = normal(4, 3)
LINEAR = model(
    "(float[batch, 4] x) => (float[batch, 3] y) { y = MatMul(x, w) }", w=WEIGHTS
).SerializeToString()


def test_an_everyday_script(target, bert_path, bert_data, tmp_path):
    inputs, expected = bert_data
    sizes = {name: list(x.shape) for name, x in inputs.items()}
    program = migraphx.parse_onnx(str(bert_path), map_input_dims=sizes)
    assert not program.is_compiled()
    program.compile(migraphx.get_target(target), offload_copy=True, fast_math=False)
    assert program.get_parameter_names() == list(inputs)
    shape = program.get_parameter_shapes()["input_ids"]
    assert (shape.lens(), shape.type_string()) == (sizes["input_ids"], "int64_type")
    assert [s.lens() for s in program.get_output_shapes()] == [list(y.shape) for y in expected]

    result = program.run({name: migraphx.argument(x) for name, x in inputs.items()})
    np.testing.assert_allclose(np.array(result[0]), expected[0], atol=1e-4)
    assert result[1].get_shape() == program.get_output_shapes()[1]
    assert result[1].tolist() == pytest.approx(expected[1].ravel(), abs=1e-4)

    migraphx.save(program, str(tmp_path / "bert.mxr"))
    loaded = migraphx.load(str(tmp_path / "bert.mxr"))
    assert loaded.is_compiled()
    assert loaded.get_parameter_shapes() == program.get_parameter_shapes()
    assert bytes(loaded.run(inputs)[0]) == bytes(result[0])


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({}, 1, 1),
        ({"default_dim_value": 5}, 5, 5),
        ({"dim_params": {"batch": migraphx.shape.dynamic_dimension(2, 6)}}, 2, 6),
        ({"default_dyn_dim_value": migraphx.shape.dynamic_dimension(1, 7, {2})}, 1, 7),
        (
            {"map_dyn_input_dims": {"x": [migraphx.shape.dynamic_dimension(n, 4) for n in (3, 4)]}},
            3,
            4,
        ),
    ],
)
def test_the_sizes_given_are_reported(options, least, most):
    program = migraphx.parse_onnx_buffer(LINEAR, **options)
    for shape in (program.get_parameter_shapes()["x"], program.get_output_shapes()[0]):
        assert (shape.dyn_dims()[0].min, shape.dyn_dims()[0].max) == (least, most)
        assert shape.dynamic() == (least != most)


def test_a_program_is_saved_before_it_is_compiled(target, tmp_path):
    program = migraphx.parse_onnx_buffer(LINEAR, default_dim_value=2)
    migraphx.quantize_bf16(program)
    migraphx.save(program, tmp_path / "linear.mxr")
    program = migraphx.load(tmp_path / "linear.mxr")
    x = migraphx.generate_argument(program.get_parameter_shapes()["x"], seed=3)
    with pytest.raises(graphkiln.InputError, match="compiled"):
        program.run({"x": x})
    program.compile(migraphx.get_target(target))
    assert 1e-4 < relative_error(np.array(program.run({"x": x})[0]), np.array(x) @ WEIGHTS) < 2e-2


def test_shapes_and_arguments():
    shape = migraphx.shape(type="half_type", lens=[2, 3])
    assert (shape.strides(), shape.elements(), shape.bytes()) == ([3, 1], 6, 12)
    filled = migraphx.fill_argument(shape, 2)
    assert (filled.tolist(), memoryview(filled).format, filled.get_shape()) == ([2] * 6, "e", shape)
    with pytest.raises(graphkiln.InputError, match="'z'"):
        migraphx.parse_onnx_buffer(LINEAR, map_input_dims={"z": [1, 4]})


@pytest.mark.parametrize(
    ("lens", "strides", "size", "traits"),
    [
        ([2, 3], None, 24, {"packed", "standard"}),
        ([2, 3], [1, 2], 24, {"packed", "transposed"}),
        ([2, 3], [4, 1], 28, set()),
        ([2, 3], [0, 1], 12, {"broadcasted"}),
        ([], [], 4, {"packed", "standard", "broadcasted", "scalar"}),
    ],
)
def test_a_shape_describes_its_layout(lens, strides, size, traits):
    shape = migraphx.shape(migraphx.shape.type_t.float_type, lens, strides)
    names = ["packed", "standard", "transposed", "broadcasted", "scalar"]
    assert {name for name in names if getattr(shape, name)()} == traits
    assert (shape.bytes(), shape.type()) == (size, migraphx.shape.type_t.float_type)


def test_arguments_are_compared_as_wholes():
    shape = migraphx.shape(lens=[2, 2])
    a, b = (migraphx.create_argument(shape, [1, 2, 3, last]) for last in (4, 5))
    assert (a == migraphx.argument(np.float32([[1, 2], [3, 4]]))) is True
    assert (a == b, a != b) == (False, True)
    assert migraphx.argument(np.asarray(a).T).get_shape().transposed()


def test_scalars_pointers_to_the_host_and_unused_parameters(target):
    proto = model(
        "(float[2, 3] x, float t) => (float y) { s = Mul(x, t) y = ReduceSum <keepdims = 0> (s) }"
    )
    program = migraphx.parse_onnx_buffer(proto.SerializeToString(), use_debug_symbols=True)
    program.compile(migraphx.get_target(target))
    shapes, x = program.get_parameter_shapes(), normal(3, 2)
    assert (shapes["t"].scalar(), shapes["t"].lens(), shapes["x"].scalar()) == (True, [1], False)
    view = migraphx.argument_from_pointer(
        migraphx.shape(lens=[2, 3], strides=[1, 2]), x.ctypes.data
    )
    np.testing.assert_array_equal(view, x.T)
    (y,) = program.run({"x": view, "t": migraphx.fill_argument(shapes["t"], 2), "unused": x})
    assert (y.get_shape().scalar(), np.array(y).shape) == (True, (1,))
    assert y.tolist() == pytest.approx([2 * x.sum()], abs=1e-5)


def test_weights_in_another_folder_and_programs_in_memory(target, tmp_path):
    (tmp_path / "apart").mkdir()
    options = {"save_as_external_data": True, "size_threshold": 0}
    onnx.save(onnx.load_from_string(LINEAR), tmp_path / "apart/model.onnx", **options)
    path, x = (tmp_path / "apart/model.onnx").rename(tmp_path / "model.onnx"), normal(1, 4)
    program = migraphx.parse_onnx(path, external_data_path=tmp_path / "apart")
    program = migraphx.load_buffer(migraphx.save_buffer(program))
    program.compile(migraphx.get_target(target))
    program = migraphx.load_buffer(migraphx.save_buffer(program))
    np.testing.assert_allclose(program.run({"x": x})[0], x @ WEIGHTS, atol=1e-5)
    assert "MatMul" in migraphx.get_onnx_operators()


@pytest.mark.parametrize(("names", "is_narrowed"), [(["dot"], True), (["convolution"], False)])
def test_only_the_named_instructions_are_narrowed(target, names, is_narrowed):
    program, x = migraphx.parse_onnx_buffer(LINEAR), normal(1, 4)
    migraphx.quantize_bf16(program, ins_names=names)
    program.compile(migraphx.get_target(target))
    assert (relative_error(np.array(program.run({"x": x})[0]), x @ WEIGHTS) > 1e-4) == is_narrowed


def test_fp8_parameters_become_float(target):
    text = """(float8e4m3fn[2] x) => (float8e4m3fn[2] y) {
        wide = Cast <to = 1> (x) twice = Add(wide, wide) y = Cast <to = 17> (twice) }"""
    program = migraphx.parse_onnx_buffer(model(text).SerializeToString())
    migraphx.autocast_fp8(program)
    program.compile(migraphx.get_target(target))
    assert program.get_parameter_shapes()["x"].type_string() == "float_type"
    (y,) = program.run({"x": np.float32([1.01, 3])})
    assert (y.dtype, y.tolist()) == (np.float32, [2, 6])


@pytest.mark.targets("gpu")
def test_buffers_on_the_device(target):
    import torch

    program, x = migraphx.parse_onnx_buffer(LINEAR, default_dim_value=2), normal(2, 4)
    program.compile(migraphx.get_target(target), offload_copy=False)
    program = migraphx.load_buffer(migraphx.save_buffer(program))
    shapes = program.get_parameter_shapes()
    params = {name: migraphx.allocate_gpu(s) for name, s in shapes.items()}
    result = program.run(params | {"x": migraphx.to_gpu(migraphx.argument(x))})
    np.testing.assert_allclose(migraphx.from_gpu(result[0]), x @ WEIGHTS, atol=1e-5)

    tensors = {"x": torch.tensor(-x).cuda(), "main:#output_0": torch.empty(2, 3).cuda()}
    params = {
        name: migraphx.argument_from_pointer(shapes[name], t.data_ptr())
        for name, t in tensors.items()
    }
    program.run_async(params, torch.cuda.Stream().cuda_stream, "ihipStream_t")
    migraphx.gpu_sync()
    np.testing.assert_allclose(tensors["main:#output_0"].cpu(), -x @ WEIGHTS, atol=1e-5)


def test_a_saved_program_remembers_that_its_outputs_are_parameters(target):
    program = migraphx.parse_onnx_buffer(LINEAR)
    program.compile(migraphx.get_target(target))
    program._offloads = False  # As only a GPU would have it.
    loaded = migraphx.load_buffer(migraphx.save_buffer(program))
    assert loaded.get_parameter_names() == ["x", "main:#output_0"]


def test_a_tensorflow_graph_takes_its_channels_first(target):
    path = CASES / "tensorflow/convolutional.pb"
    image, want = (np.load(path.with_suffix(".npz"))[f"{x}_1_0"] for x in ("input", "output"))
    sizes = {"input_0": [1, 3, 21, 18]}
    for options, x in [
        ({"map_input_dims": sizes}, image.transpose(0, 3, 1, 2)),
        ({"is_nhwc": False}, image),
    ]:
        program = migraphx.parse_tf(path, output_names=["output_0"], **options)
        program.compile(migraphx.get_target(target))
        np.testing.assert_allclose(program.run({"input_0": x})[0], want, atol=1e-5)
    assert migraphx.parse_tf(path, batch_size=4).get_parameter_shapes()["input_0"].lens()[:2] == [
        4,
        3,
    ]
