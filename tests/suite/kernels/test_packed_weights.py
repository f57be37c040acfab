"""Weights of 4 and 8 bits, times activations that are floats."""

import re

import ml_dtypes
import numpy as np
import pytest
from harness import model, normal

DEQUANTISED = """(float[n, {depth}] x) => (y) {{
    w = DequantizeLinear <axis = {axis}, block_size = {block}> (q, s, z)
    p = {product}
    y = Relu(p) }}"""


def dequantised(dtype, depth, columns, block, is_transposed=False):
    """A model, and the weights that it stands for. A block of zero has a scale for each column."""
    random, limits = np.random.default_rng([depth, columns]), ml_dtypes.iinfo(dtype)
    rows = -(-depth // block) if block else 1
    q, z = (random.integers(limits.min, limits.max + 1, (n, columns)) for n in (depth, rows))
    s = np.float32(random.uniform(0.5, 1, (rows, columns)) / limits.max / depth**0.5)
    weights = (q - z.repeat(block or depth, 0)[:depth]) * s.repeat(block or depth, 0)[:depth]
    q, s, z = (x.T.copy() if is_transposed else x for x in (q.astype(dtype), s, z.astype(dtype)))
    text = DEQUANTISED.format(
        depth=depth,
        axis=int(bool(block) == is_transposed),
        block=block,
        product="Gemm <transB = 1> (x, w)" if is_transposed else "MatMul(x, w)",
    )
    return model(text, 21, q=q, s=s if block else s.ravel(), z=z if block else z.ravel()), weights


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
def test_any_shape_and_block(engine, dtype):
    cases = {}
    for shape in [
        (41, 1, 16),
        (96, 17, 32, True),
        (1543, 67, 128),
        (803, 9, 0),
        (50, 24, 0, True),
        (60, 8, 20),
        (7, 5, 2),
    ]:
        proto, weights = dequantised(dtype, *shape)
        inputs = [normal(rows, shape[0]) for rows in (1, 0, 13)]
        cases[str(shape)] = proto, [([x], [np.float32(x @ weights).clip(0)]) for x in inputs]
    engine.check_all(cases)


@pytest.mark.targets("emulated", "gpu")
@pytest.mark.parametrize(("flag", "step"), [("--fp16", 2**-10), ("--bf16", 2**-7)])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.uint8])
def test_in_16_bits_at_any_number_of_rows(engine, dtype, flag, step):
    cases, shapes = {}, [(96, 17, 32, True), (1544, 40, 128), (808, 9, 0), (64, 8, 16)]
    shapes += [(4416, 24, 96), (160, 1500, 32)]
    for shape in shapes + [(11008, 4096, 32)] * (engine.target == "gpu"):
        proto, weights = dequantised(dtype, *shape)
        inputs = [normal(rows, shape[0]) for rows in (1, 2, 0, 3, 20, 37, 70, 200)]
        cases[str(shape)] = proto, [([x], [np.float32(x @ weights).clip(0)]) for x in inputs]
    engine.check_all(cases, flag, rtol=2 * step, atol=3 * step)


@pytest.mark.targets("emulated", "gpu")
def test_a_row_is_not_disturbed_by_large_terms_or_by_its_neighbour(engine):
    proto, weights = dequantised(ml_dtypes.int4, 512, 32, 32)
    x = np.float32(np.float16(normal(2, 512) + 30))
    x[0, 5::64], x[1] = 4000, x[1] / 1024
    want = np.float32(x @ weights).clip(0)
    error = np.linalg.norm(engine.run(proto, [x], "--fp16")[0] - want, axis=1)
    assert all(error < 2**-10 * np.linalg.norm(want, axis=1))


@pytest.mark.targets("gpu")
def test_a_slab_is_not_overwritten_while_it_is_read(engine):
    """That would show as other bits in some run, most likely when several bands share the card."""
    x = normal(37, 11008)
    proto, _ = dequantised(ml_dtypes.int4, 11008, 4096, 32)
    engine.check(proto, [([x], engine.run(proto, [x], "--bf16"))] * 100, "--bf16", rtol=0, atol=0)


def projections(bits):
    """Two of one input, which are merged."""
    random, attributes = (
        np.random.default_rng(0),
        f"<K = 512, N = 256, bits = {bits}, block_size = 64>",
    )
    return model(
        f"""(float[n, 512] x) => (y) {{
        a = com.microsoft.MatMulNBits {attributes} (x, qa, s)
        b = com.microsoft.MatMulNBits {attributes} (x, qb, s)
        y = Mul(a, b) }}""",
        **{
            name: random.integers(256, size=(256, 8, 8 * bits), dtype=np.uint8)
            for name in ("qa", "qb")
        },
        s=normal(256, 8) / 2**bits / 8,
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_merged_projections(engine, bits):
    engine.check_with_onnxruntime(projections(bits), [normal(3, 512)])


@pytest.mark.targets("cpu", "emulated", "gpu")
@pytest.mark.parametrize("flags", [[], ["--fp16"]])
def test_they_stay_narrow(engine, flags):
    flags = flags or ["--bf16"] * (engine.flag == "--gpu")

    def bits_for_each(proto):
        printed = engine("read", "-O", engine.save(proto), *flags).stdout
        return float(re.search(r"([\d.]+) MiB of weights", printed)[1]) * 2**23 / 512**2

    # A block has up to 64 bits of its own.
    assert bits_for_each(projections(4)) < 5.5
    assert bits_for_each(projections(8)) < 9.5
    assert bits_for_each(dequantised(ml_dtypes.int4, 512, 512, 32)[0]) < 6.5
    assert bits_for_each(dequantised(np.uint8, 2048, 128, 0, True)[0]) < 8.5
    if engine.target == "cpu":
        assert bits_for_each(dequantised(np.uint8, 512, 512, 0, True)[0]) < 8.5
