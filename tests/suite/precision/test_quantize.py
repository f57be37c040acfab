"""`graphkiln quantize` writes standard ONNX of lower precision, and keeps a given bound."""

import re
import struct
import zipfile

import numpy as np
import onnx
import pytest
from harness import (
    CASES,
    model,
    normal,
    onnxruntime_outputs,
    read_tensors,
    relative_error,
    token_inputs,
    write_tensors,
)

on_real_targets = pytest.mark.targets("cpu", "gpu")
on_cpu = pytest.mark.targets("cpu")
# How far each may be from the model as written, in relative L2 error.
FORMATS = {"--int8": 0.1, "--fp8": 0.15, "--int4-weights": 0.3, "--fp16": 0.01}


def samples_in(folder, all_inputs, save=np.savez):
    folder = folder / "samples"
    folder.mkdir(exist_ok=True)
    for number, inputs in enumerate(all_inputs):
        save(folder / f"{number}.npz", **inputs)
    return folder


def quantize(engine, proto, *flags, status=0):
    """The path of the result, and what the command printed."""
    output = engine.folder / "quantised.onnx"
    return output, engine("quantize", engine.save(proto), "-o", output, *flags, status=status)


def layers(*scales):
    """Matmuls in a row. Each has one input channel that many times as large as the others."""
    nodes, weights = "h0 = Identity(x)", {}
    for i, scale in enumerate(scales):
        nodes += f" s{i} = Mul(h{i}, f{i}) p{i} = MatMul(s{i}, w{i}) h{i + 1} = Tanh(p{i})"
        weights[f"f{i}"] = np.float32([scale, *[1] * 63])
        weights[f"w{i}"] = normal(64, 64, seed=i) / 8 / weights[f"f{i}"][:, None]
    text = f"(float[n, 64] x) => (float[n, 64] y) {{ {nodes} y = Identity(h{len(scales)}) }}"
    return model(text, **weights)


def rows(count):
    return [{"x": normal(32, 64, seed=seed)} for seed in range(count)]


@on_real_targets
@pytest.mark.parametrize(
    "flags", [*([flag] for flag in FORMATS), ["--int8", "--fp16"]], ids=" ".join
)
@pytest.mark.parametrize("name", ["bert_dynamo", "bert_classic_legacy", "resnet_legacy"])
def test_onnxruntime_loads_the_result_and_agrees(engine, name, flags):
    case = CASES / "models" / name
    path, _ = quantize(engine, case / "model.onnx", *flags, "--calibration", case)
    onnx.checker.check_model(path, full_check=True)
    inputs = read_tensors(case / "test_data_set_0", "input")
    want = read_tensors(case / "test_data_set_0", "output")[0]
    ours, theirs = engine.run(path, inputs)[0], onnxruntime_outputs(onnx.load(path), inputs)[0]
    assert ours.dtype == want.dtype
    assert 0 < relative_error(theirs, want) < FORMATS[flags[0]]
    assert relative_error(ours, want) < 2 * relative_error(theirs, want) + 2e-3
    # Where the engines round apart, each quantised value that flips then flips others: in 16 bits,
    # and in the H100's short sums of FP8 products. Without those sums, FP8 must agree as closely
    # as the rest.
    loss = relative_error(theirs, want)
    assert relative_error(ours, theirs) < 1.5 * loss + 1e-4
    if flags == ["--fp8"] and engine.target == "gpu":
        ours = engine.run(path, inputs, "--disable-pass", "keep_quantised")[0]
    assert "--fp16" in flags or relative_error(ours, theirs) < 0.5 * loss + 1e-4


@on_cpu
@pytest.mark.parametrize("case", sorted((CASES / "models").iterdir()), ids=lambda path: path.name)
def test_every_model_stays_standard_and_near(engine, case):
    if case.name.startswith("yolo"):
        flags = ["--int4-weights"]  # Any rounding changes which boxes it keeps.
    else:
        flags = ["--int8", "--fp16", "--calibration", case]
    path, _ = quantize(engine, case / "model.onnx", *flags)
    onnx.checker.check_model(path, full_check=True)
    data = case / "test_data_set_0"
    got = engine.run(path, read_tensors(data, "input"))[0]
    assert relative_error(got, read_tensors(data, "output")[0]) < 0.1


@pytest.mark.targets("cpu", "emulated", "gpu")
def test_a_transformer_keeps_its_fusions(engine):
    case = CASES / "models/bert_dynamo"
    flags = ["--int8", "--fp16", "--calibration", case, "--cpu"]
    engine.command("quantize", case / "model.onnx", "-o", engine.folder / "q.onnx", *flags)
    # With many heads to an SM, the kernel for short sequences is faster, although it fuses less.
    sizes = ["--batch", 1, "--dim-param", "sequence=11", "--fill1", "attention_mask"]
    launches = engine.launches(engine.folder / "q.onnx", *sizes)
    for word, count in {"attention": 2, "matmul": 9, "int8": 9}.items():
        assert sum(n for kernel, n in launches.items() if word in kernel) == count


OLD_SPELLINGS = {
    9: """a = Slice <starts = [1], ends = [4], axes = [1]> (p) b = Clip <min = -1.0, max = 0.5> (a)
        c = Pad <pads = [0, 1, 0, 0], value = 2.0> (b) d = Unsqueeze <axes = [1, 2]> (c)
        e = Upsample (d, twice) f = Dropout <ratio = 0.5> (e) y, i = TopK <k = 3> (f)""",
    11: """a = Unsqueeze <axes = [1]> (p) b = Concat <axis = 1> (a, a) c = Softmax (b)
        d, e = Split <axis = 2> (c) f, g = Split <axis = 2, split = [8, 24]> (e)
        h = ReduceSum <axes = [1]> (g) k = ReduceMax <axes = [1]> (h)
        y = Squeeze <axes = [1]> (k)""",
}


@on_cpu
@pytest.mark.parametrize("opset", OLD_SPELLINGS)
def test_an_old_opset_is_brought_up_to_date(engine, opset):
    # Four bits hold these weights exactly, so any difference is the respelling's.
    w = np.random.default_rng(0).integers(-7, 8, (32, 64)).astype(np.float32)
    w[0] = -8
    shape = "[n, 1, 2, 3]" if opset == 9 else "[n, 24]"
    text = f"(float[n, 32] x) => (float{shape} y) {{ p = MatMul(x, w) {OLD_SPELLINGS[opset]} }}"
    proto = model(text, opset, w=w / 16, twice=np.float32([1, 1, 2, 2]))
    onnx.helper.set_model_props(proto, {"names": "kept"})
    result = onnx.load(quantize(engine, proto, "--int4-weights")[0])
    onnx.checker.check_model(result, full_check=True)
    assert result.opset_import[0].version == 21
    assert result.metadata_props == proto.metadata_props
    x = [normal(3, 32)]
    np.testing.assert_allclose(
        onnxruntime_outputs(result, x), onnxruntime_outputs(proto, x), atol=1e-5
    )


@on_cpu
@pytest.mark.parametrize("ranges", ["least-error", "percentile", "min-max"])
def test_an_outlying_channel_is_smoothed(engine, tmp_path, ranges):
    proto, x = layers(60), [normal(100, 64, seed=9)]
    samples = samples_in(tmp_path, rows(4), np.savez_compressed)
    path, _ = quantize(engine, proto, "--int8", "--calibration", samples, "--ranges", ranges)
    # Unsmoothed, a step would be 1.6 deviations of the other channels, and the error 0.4.
    assert relative_error(engine.run(path, x)[0], onnxruntime_outputs(proto, x)[0]) < 0.08


@on_cpu
def test_rare_values_are_clipped_unless_the_range_is_min_max(engine, tmp_path):
    proto = model("(float[n, 16, 8, 8] x) => (y) { y = Conv(x, w) }", w=normal(8, 16, 1, 1))
    x = np.abs(normal(2000, 16, 8, 8))
    x[0, 0, 0, 0] = 40
    reach = {}
    for ranges in ("min-max", "least-error", "percentile"):
        flags = ["--int8", "--calibration", samples_in(tmp_path, [{"x": x}]), "--ranges", ranges]
        constants = onnx.load(quantize(engine, proto, *flags)[0]).graph.initializer
        reach[ranges] = 255 * next(
            onnx.numpy_helper.to_array(c) for c in constants if c.name == "x_scale"
        )
    assert reach["min-max"] == pytest.approx(40)
    assert 4 < reach["percentile"] < 5 < reach["least-error"] < 30


@on_real_targets
@pytest.mark.parametrize("bound", [("--min-cosine", 0.995), ("--max-error", 0.1)], ids=str)
def test_a_bound_leaves_the_sensitive_layer_wide(engine, tmp_path, bound):
    proto, x = layers(1, 3000, 1), [normal(200, 64, seed=99)]
    path, printed = quantize(
        engine, proto, "--int8", *bound, "--calibration", samples_in(tmp_path, rows(6))
    )
    table = [line.split() for line in printed.stdout.splitlines()[1:4]]
    assert [(line[0], line[3]) for line in table] == [
        ("int8", "p0"),
        ("wide", "p1"),
        ("int8", "p2"),
    ]
    assert "too sensitive" in printed.stdout
    assert "On 2 samples that were not calibrated on" in printed.stdout
    assert re.search(r"a gain of \d", printed.stdout)
    got, want = engine.run(path, x)[0], onnxruntime_outputs(proto, x)[0]
    assert max(map(relative_error, got, want)) < 0.1


@on_real_targets
def test_with_no_format_the_bound_picks(engine, tmp_path):
    flags = ["--min-agreement", 0.8, "--calibration", samples_in(tmp_path, rows(6))]
    path, printed = quantize(engine, layers(1, 1), *flags)
    assert "int8: 2 of 2 layers" in printed.stdout
    casts = sum(node.op_type == "Cast" for node in onnx.load(path).graph.node)
    assert (casts > 0) == (engine.target == "gpu")


@on_cpu
def test_a_bound_that_cannot_be_kept_writes_nothing(engine, tmp_path):
    flags = ["--int8", "--max-error", 1e-6, "--calibration", samples_in(tmp_path, rows(3))]
    path, printed = quantize(engine, layers(1), *flags, status=1)
    assert re.search(r"cannot be kept.*greatest error 0\.0\d", printed.stdout)
    assert not path.exists()


def loud_residual():
    """A stream that passes 65,504 between two RMS norms, as T5's does."""

    def norm(x):
        return f"""{x}2 = Pow({x}, two) {x}m = ReduceMean({x}2, last) {x}e = Add({x}m, tiny)
            {x}r = Sqrt({x}e) {x}i = Div(one, {x}r) {x}n = Mul({x}, {x}i)"""

    return model(
        f"""(float[n, 64] x) => (float[n, 64] y) {{ a = MatMul(x, u) {norm("a")} h = MatMul(an, u)
            b = MatMul(h, loud) s = Add(a, b) {norm("s")} y = MatMul(sn, u) }}""",
        u=normal(64, 64) / 8,
        loud=normal(64, 64, seed=1) * 8000,
        two=np.float32(2),
        one=np.float32(1),
        tiny=np.float32(1e-12),
        last=np.int64([-1]),
    )


@on_real_targets
def test_calibration_finds_what_would_overflow(engine, tmp_path):
    proto, x, samples = loud_residual(), [normal(5, 64, seed=7)], samples_in(tmp_path, rows(2))
    unchecked = engine.run(proto, x, "--fp16", "--no-overflow-check")[0]
    assert np.isfinite(unchecked).all() == (engine.target == "cpu")  # It narrows only weights.
    path, printed = quantize(engine, proto, "--fp16", "--calibration", samples)
    assert "b stays float32" in printed.stdout
    want = onnxruntime_outputs(proto, x)[0]
    for got in (engine.run(path, x), engine.run(proto, x, "--fp16", "--calibration", samples)):
        assert 1e-5 < relative_error(got[0], want) < 3e-3


@on_cpu
def test_float16_leaves_positions_and_statistics_wide(engine):
    proto = model(
        """(float[n, 64] x, int64[n, 1] at) => (float[n, 64] y) { place = Cast <to = 1> (at)
            angle = MatMul(place, rates) turn = Sin(angle) h = MatMul(x, w) big = Mul(h, gain)
            squares = Mul(big, big) total = ReduceSum(squares, last) size = Sqrt(total)
            unit = Div(big, size) y = Add(unit, turn) }""",
        rates=np.abs(normal(1, 64)),
        w=normal(64, 64),
        gain=np.float32(100),
        last=np.int64([-1]),
    )
    inputs = [normal(3, 64), np.int64([[1], [4097], [70001]])]
    got = engine.run(quantize(engine, proto, "--fp16")[0], inputs)[0]
    assert 1e-6 < relative_error(got, onnxruntime_outputs(proto, inputs)[0]) < 1e-3


@on_cpu
def test_other_commands_quantise_as_they_load(engine, tmp_path):
    path, samples = engine.save(layers(1, 1)), samples_in(tmp_path, rows(2))
    flags = ["--int8", "--calibration", samples]
    engine("compile", path, *flags, "-o", tmp_path / "saved.kiln")
    assert all(
        "int8" in name or "saturate" in name for name in engine.launches(tmp_path / "saved.kiln")
    )
    assert "Verification passed" in engine("verify", path, *flags).stdout
    # The reference runs the model as written.
    engine("verify", path, *flags, "--rms-tol", 1e-3, status=1)
    for command in ("perf", "time"):
        assert (
            "warning: there is no --calibration" in engine(command, path, "--int8", "-n", 1).stderr
        )
    for command in ("run", "verify", "read"):
        assert "needs --calibration" in engine(command, path, "--fp8", status=2).stderr
    assert "keeps its precision" in engine("run", tmp_path / "saved.kiln", *flags, status=2).stderr


BAD_SAMPLES = {
    "NaN or infinite": {"x": np.full((2, 64), np.nan, np.float32)},
    "[2, 63]": {"x": normal(2, 63)},
    "'z'": {"z": normal(2, 64)},
    "float64": {"x": normal(2, 64, dtype=np.float64)},
}


@on_cpu
@pytest.mark.parametrize("complaint", BAD_SAMPLES)
def test_a_bad_sample_is_named(engine, tmp_path, complaint):
    samples = samples_in(tmp_path, [*rows(1), BAD_SAMPLES[complaint]])
    path, printed = quantize(engine, layers(1), "--int8", "--calibration", samples, status=2)
    assert "1.npz" in printed.stderr
    assert complaint in printed.stderr
    assert not path.exists()


@on_cpu
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_refused(engine, tmp_path, save):
    file = samples_in(tmp_path, rows(1), save) / "0.npz"
    whole = file.read_bytes()
    for damaged in (b"", whole[:100], whole[:70] + bytes(40) + whole[110:], whole[200:]):
        file.write_bytes(damaged)
        assert (
            "0.npz"
            in quantize(engine, layers(1), "--int8", "--calibration", file.parent, status=2)[
                1
            ].stderr
        )


def complaint_about_samples(engine, folder):
    return quantize(engine, layers(1), "--int8", "--calibration", folder, status=2)[1].stderr


@on_cpu
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_with_a_wrong_checksum_or_size_is_refused(engine, tmp_path, save):
    file = samples_in(tmp_path, rows(1), save) / "0.npz"
    whole = file.read_bytes()
    # In an entry of zip's central directory, the CRC is at 16 and the unpacked size at 24.
    for offset, complaint in [(16, "its data is damaged"), (24, "its size is not possible")]:
        forged = bytearray(whole)
        struct.pack_into("<I", forged, whole.rindex(b"PK\1\2") + offset, 2**31)
        file.write_bytes(forged)
        assert f"the array 'x': {complaint}" in complaint_about_samples(engine, file.parent)


@on_cpu
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_zip64_archive_calibrates_as_a_plain_one(engine, tmp_path, monkeypatch, save):
    def quantised():
        samples = samples_in(tmp_path, rows(1), save)
        path, _ = quantize(engine, layers(1), "--int8", "--calibration", samples)
        return path.read_bytes()

    plain = quantised()
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    assert quantised() == plain
    assert b"PK\6\6" in (tmp_path / "samples/0.npz").read_bytes()


@on_cpu
def test_bad_usage(engine, tmp_path):
    proto, one = engine.save(layers(1)), tmp_path / "one"
    write_tensors(one, "input", [normal(2, 64)])
    (tmp_path / "empty").mkdir()
    for complaint, flags in {
        "name a precision": [],
        "needs --calibration": ["--int8"],
        "empty: there is no calibration data": ["--int8", "--calibration", tmp_path / "empty"],
        "no such folder": ["--fp8", "--calibration", tmp_path / "absent"],
        "a bound needs calibration data": ["--min-cosine", 0.9],
        "at least two samples": ["--min-cosine", 0.9, "--calibration", one],
        "at most 1": ["--min-cosine", 99.9, "--calibration", one],
    }.items():
        assert complaint in quantize(engine, proto, *flags, status=2)[1].stderr
    assert "its own model" in engine("quantize", proto, "--fp16", "-o", proto, status=2).stderr
    bert, tokens = CASES / "models/bert_dynamo/model.onnx", token_inputs(1, 4)
    samples = samples_in(tmp_path, [tokens | {"input_ids": tokens["input_ids"] + 10**6}])
    assert "0.npz" in quantize(engine, bert, "--int8", "--calibration", samples, status=2)[1].stderr


def with_table_apart(folder, rows):
    """A matmul of what is looked up in a table of bytes, which is zero but for its last row."""
    proto = model(
        """(int64[n] i) => (float[n, 64] y) {
        t = Gather(table, i) x = Cast <to = 1> (t) y = MatMul(x, w) }""",
        w=normal(1024, 64),
    )
    table = proto.graph.initializer.add(
        name="table", dims=[rows, 1024], data_type=onnx.TensorProto.UINT8, data_location=1
    )
    table.external_data.add(key="location", value="source.onnx.data")
    with (folder / "source.onnx.data").open("wb") as file:
        file.seek((rows - 1) * 1024)
        file.write(bytes([1] * 1024))
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@on_cpu
@pytest.mark.slow
def test_a_result_beyond_two_gigabytes_has_a_second_file(engine, tmp_path):
    import onnxruntime

    path, _ = quantize(engine, with_table_apart(tmp_path, 2**21 + 5), "--int4-weights")
    inputs, weights = np.int64([-1]), path.with_suffix(".onnx.data")
    assert path.stat().st_size < 2**20 < 2**31 < weights.stat().st_size
    got = onnxruntime.InferenceSession(path).run(None, {"i": inputs})[0]
    assert relative_error(got, normal(1024, 64).sum(0)) < 0.15
    assert relative_error(engine.run(path, [inputs])[0], got) < 0.01
    weights.unlink()


@on_cpu
def test_a_result_never_replaces_the_weights_of_its_model(engine, tmp_path):
    path = with_table_apart(tmp_path, 4)
    for name in ("source.onnx", "source.onnx.data"):
        said = engine("quantize", path, "--fp16", "-o", tmp_path / name, status=2).stderr
        assert "would replace the weights of its own model" in said
    assert (tmp_path / "source.onnx.data").stat().st_size == 4096
