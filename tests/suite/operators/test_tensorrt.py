"""TensorRT's operators, against NumPy by their documentation."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import model, normal, single_node

FP8, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def overlap(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def detections(corners, scores, most, background, is_agnostic):
    """For one image, whose corners are [anchors, classes, 4]."""
    kept = []
    for flat in np.argsort(-scores.ravel(), kind="stable"):
        anchor, label = divmod(flat, scores.shape[1])
        box = corners[anchor, label]
        rivals = [other for other, _, kind in kept if is_agnostic or kind == label]
        is_candidate = scores[anchor, label] >= 0.6 and label != background and len(kept) < most
        if is_candidate and all(overlap(box, other) < 0.25 for other in rivals):
            kept.append((box, scores[anchor, label], label))
    boxes, best, labels = zip(*kept + [(np.zeros(4), 0, 0)] * (most - len(kept)), strict=True)
    return np.int32([len(kept)]), np.float32(boxes), np.float32(best), np.int32(labels)


@pytest.mark.parametrize(
    ("domain", "coding", "has_anchors", "per_class", "options"),
    [
        ("TRT", 0, False, False, {}),
        ("", 1, True, False, {"score_activation": 1, "background_class": 0}),
        ("trt.plugins", 0, True, True, {"class_agnostic": 1}),
    ],
)
def test_efficient_nms(engine, domain, coding, has_anchors, per_class, options):
    most, sets = 25, []
    for batch, count in (2, 40), (1, 3):
        rng = np.random.default_rng(count)
        raw = np.float32(rng.uniform(0, 0.4, (batch, count, 3 if per_class else 1, 4)))
        anchors = np.float32(rng.uniform(0, 0.2, (1, count, 1, 4)) + np.r_[0, 0, 0.3, 0.3])
        if coding == 0:
            raw[..., 2:] += raw[..., :2] + 0.1
            corners = raw + anchors if has_anchors else raw
        else:
            centre = raw[..., :2] * anchors[..., 2:] + anchors[..., :2]
            size = np.exp(raw[..., 2:]) * anchors[..., 2:]
            corners = np.concatenate([centre - size / 2, centre + size / 2], -1)
        given = np.float32(rng.uniform(0, 1, (batch, count, 3)))
        scores = 1 / (1 + np.exp(-given)) if "score_activation" in options else given
        rules = most, options.get("background_class"), "class_agnostic" in options
        corners = np.broadcast_to(corners, (batch, count, 3, 4))
        images = [detections(*image, *rules) for image in zip(corners, scores, strict=True)]
        inputs = [raw if per_class else raw[:, :, 0], given] + [anchors[:, :, 0]] * has_anchors
        sets.append((inputs, [np.stack(x) for x in zip(*images, strict=True)]))
    options = options | {"iou_threshold": 0.25, "score_threshold": 0.6, "max_output_boxes": most}
    fed = {i: [0, 1] if i < 2 else [1] for i in range(len(inputs))}
    proto, _ = single_node(
        "EfficientNMS_TRT", inputs, 4, domain=domain, fed=fed, box_coding=coding, **options
    )
    engine.check(proto, sets)


def with_trt(text, **weights):
    proto = model(text, 23, **weights)
    proto.opset_import.append(onnx.helper.make_opsetid("trt", 1))
    return proto


@pytest.mark.parametrize("name", ["FP8", "INT4"])
def test_a_static_pair(engine, name):
    proto = with_trt(
        f"""(float[n, 8] x) => (y) {{
            q = trt.TRT_{name}QuantizeLinear (x, s) y = trt.TRT_{name}DequantizeLinear (q, s) }}""",
        s=np.float32(0.25),
    )
    x = normal(5, 8) * np.float32(np.logspace(-1, 2.5, 8))
    codes = (4 * x).clip(-448, 448).astype(FP8) if name == "FP8" else (4 * x).round().clip(-8, 7)
    engine.check(proto, [([x], [np.float32(codes) / 4])], rtol=0, atol=0)


def test_nvfp4_has_two_levels_of_scales(engine):
    proto = with_trt(
        """(float[n, 32] x) => (y) {
            q, inner = trt.TRT_FP4DynamicQuantize <axis = -1, block_size = 16, scale_type = 17>
                (x, s)
            scales = DequantizeLinear (inner, s)
            y = DequantizeLinear <axis = -1, block_size = 16> (q, scales) }""",
        s=np.float32(1 / 64),
    )
    blocks = normal(3, 2, 16)
    scales = np.float32((np.abs(blocks).max(2, keepdims=True) / 6 * 64).astype(FP8)) / 64
    want = np.float32((blocks / scales).clip(-6, 6).astype(FP4)) * scales
    blocks[0, 1] = want[0, 1] = 0
    engine.check(proto, [([blocks.reshape(3, 32)], [want.reshape(3, 32)])])


def test_mxfp8_rounds_its_scales_up(engine):
    blocked = "<axis = -1, block_size = 32, output_dtype = {}>"
    proto = with_trt(
        f"""(float[n, 64] x) => (y, fixed) {{
            q, scales = trt.TRT_MXFP8DynamicQuantize {blocked.format(17)} (x)
            y = trt.TRT_MXFP8DequantizeLinear {blocked.format(1)} (q, scales)
            fixed = trt.TRT_MXFP8DequantizeLinear {blocked.format(1)} (w, exponents) }}""",
        w=normal(1, 64).astype(FP8),
        exponents=np.uint8([[125, 128]]),
    )
    blocks = normal(3, 2, 32)
    scales = 2 ** np.ceil(np.log2(np.abs(blocks).max(2, keepdims=True) / 448))
    want = np.float32((blocks / scales).astype(FP8)) * scales
    fixed = np.float32(normal(1, 64).astype(FP8)) * np.float32([0.25, 2]).repeat(32)
    engine.check(proto, [([blocks.reshape(3, 64)], [want.reshape(3, 64), fixed])])
