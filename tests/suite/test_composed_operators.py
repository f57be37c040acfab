"""Operators that the importer builds from several steps, at sizes that the node tests lack."""

import numpy as np
import pytest
from harness import model, normal


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("strides = [2], pads = [1, 1]", (6, 4, 3)),
        ("group = 2, dilations = [2, 1], pads = [0, 1, 2, 0]", (6, 2, 2, 3)),
        ('group = 4, strides = [2, 3], auto_pad = "SAME_LOWER"', (4, 1, 4, 3)),
        ("strides = [2, 2, 2]", (3, 4, 2, 2, 2)),
    ],
    ids=str,
)
def test_convolution_at_any_size(engine, attributes, weights):
    spatial = len(weights) - 2
    axes = ", ".join("xyz"[:spatial])
    text = f"(float[n, 4, {axes}] x) => (y) {{ y = Conv <{attributes}> (x, w, b) }}"
    proto = model(text, w=normal(*weights), b=normal(weights[0]))
    engine.check_with_onnxruntime(
        proto, *([normal(n, 4, *range(size, size + spatial))] for n, size in [(1, 4), (3, 9)])
    )


@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(1, 0, 0), (0, 1, 0), (-1, 1, 1)])
def test_cumulative_sums_across_runs(engine, axis, exclusive, reverse):
    node = f"CumSum <exclusive = {exclusive}, reverse = {reverse}> (x, axis)"
    proto = model(f"(int64[a, b] x) => (y) {{ y = {node} }}", axis=axis)
    shapes = [(1, 1), (2, 32), (33, 2), (3, 100), (2, 0)]
    engine.check_with_onnxruntime(proto, *([np.int64(100 * normal(*shape))] for shape in shapes))
