"""Lowering the precision from Python."""

import numpy as np
import pytest
from harness import normal, relative_error
from test_quantize import layers, rows, samples_in

pytestmark = pytest.mark.targets("cpu", "gpu")


def test_samples_in_memory_and_in_a_folder_give_one_file(target, tmp_path):
    import graphkiln

    proto, x, paths = layers(1, 1), {"x": normal(9, 64)}, [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    for path, calibration in zip(
        paths, (iter(rows(3)), samples_in(tmp_path, rows(3))), strict=True
    ):
        report = graphkiln.quantize(
            proto, path, precision="int8", calibration=calibration, target=target
        )
        assert "int8: 2 of 2 layers" in report
    assert paths[0].read_bytes() == paths[1].read_bytes()
    got, want = (graphkiln.compile(each, target=target).run(x)["y"] for each in (paths[0], proto))
    assert 1e-3 < relative_error(got, want) < 0.05


@pytest.mark.targets("gpu")
def test_samples_may_lie_on_the_gpu(target, tmp_path):
    torch = pytest.importorskip("torch")
    import graphkiln

    on_gpu = [{"x": torch.tensor(sample["x"], device="cuda")} for sample in rows(2)]
    for name, calibration in {"host": rows(2), "gpu": on_gpu}.items():
        graphkiln.quantize(
            layers(1), tmp_path / name, precision="fp8", calibration=calibration, target=target
        )
    assert (tmp_path / "host").read_bytes() == (tmp_path / "gpu").read_bytes()


def test_what_is_refused_writes_nothing(target, tmp_path):
    import graphkiln

    for complaint, options in {
        "needs calibration data": {"precision": "fp8"},
        "no calibration data": {"precision": "int8", "calibration": []},
        "must be one of": {"precision": "int3"},
        "sample 1.*NaN": {"precision": "int8", "calibration": [*rows(1), {"x": [[np.nan] * 64]}]},
        "must be a dict": {"precision": "int8", "calibration": rows(1)[0]},
        "cannot be kept": {"max_error": 1e-9, "calibration": rows(2)},
    }.items():
        with pytest.raises(graphkiln.InputError, match=complaint):
            graphkiln.quantize(layers(1), tmp_path / "q.onnx", target=target, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "limit"), [("quantize_int8", 0.05), ("quantize_fp8", 0.1)])
def test_migraphx_quantises_in_place(target, tmp_path, name, limit):
    from graphkiln import migraphx

    program, x = migraphx.parse_onnx_buffer(layers(1).SerializeToString()), {"x": normal(9, 64)}
    where = migraphx.get_target(target)
    program.compile(where)
    want = np.array(program.run(x)[0])
    getattr(migraphx, name)(program, where, [{"x": migraphx.argument(normal(99, 64))}])
    migraphx.save(program, str(tmp_path / "saved.kiln"))
    got = np.array(migraphx.load(str(tmp_path / "saved.kiln")).run(x)[0])
    assert 1e-3 < relative_error(got, want) < limit


def test_migraphx_calibrates_at_the_shapes_that_were_asked_for(target):
    from graphkiln import migraphx

    proto, x = layers(1), {"x": normal(9, 64)}
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    program = migraphx.parse_onnx_buffer(proto.SerializeToString(), map_input_dims={"x": [9, 64]})
    where = migraphx.get_target(target)
    program.compile(where)
    want = np.array(program.run(x)[0])
    migraphx.quantize_int8(program, where, [x])
    assert 1e-3 < relative_error(np.array(program.run(x)[0]), want) < 0.05
