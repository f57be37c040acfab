"""Runs a model that has a node of our own, a moving median, between two standard ones.

pip install onnx
python custom_operator.py
"""

from typing import Any

import graphkiln
import numpy as np
import onnx.parser
from numpy.typing import NDArray

MODEL = """
<ir_version: 10, opset_import: ["" : 20, "example" : 1]>
denoise (float[batch, length] signal) => (float[batch, ?] level) {
    magnitude = Abs(signal)
    smooth = example.MovingMedian<window = 3>(magnitude)
    level = Sqrt(smooth)
}
"""

Type = tuple[np.dtype[Any], tuple[int, ...]]


def shapes(inputs: list[Type], attributes: dict[str, Any]) -> list[Type]:
    dtype, (*leading, length) = inputs[0]
    return [(dtype, (*leading, length - attributes["window"] + 1))]


def moving_median(
    inputs: list[NDArray[Any]], outputs: list[NDArray[Any]], attributes: dict[str, Any]
) -> None:
    windows = np.lib.stride_tricks.sliding_window_view(inputs[0], attributes["window"], axis=-1)
    np.median(windows, axis=-1, out=outputs[0])


if __name__ == "__main__":
    graphkiln.register_operator("example", "MovingMedian", shapes=shapes, host=moving_median)
    program = graphkiln.compile(onnx.parser.parse_model(MODEL))
    print(program.run({"signal": [[1, -1, 900, 4, -4, 9, 9]]})["level"])
