"""Ordinary files at their edges: sizes of 0 and 1, long lists, old opsets, and infinite pixels."""

import numpy as np
import pytest
from harness import model, normal, onnxruntime_outputs, programs_built
from onnx import helper
from onnx.reference import ReferenceEvaluator


def reference_outputs(proto, inputs):
    names = [declared.name for declared in proto.graph.input]
    return ReferenceEvaluator(proto).run(None, dict(zip(names, inputs, strict=True)))


@pytest.mark.parametrize("versions", [(12, 14), (14, 12)])
def test_the_highest_import_of_a_domain_counts(engine, versions):
    proto = model("(float[n, 2, 5] x) => (y) { y = LogSoftmax <axis = 1> (x) }", versions[0])
    proto.opset_import.append(helper.make_opsetid("ai.onnx", versions[1]))
    x = normal(3, 2, 5)
    engine.check(proto, [([x], [x - np.log(np.exp(x).sum(1, keepdims=True))])])


@pytest.mark.parametrize("opset", [7, 9])
def test_an_old_batch_norm_trains_if_it_gives_statistics(engine, opset):
    proto = model(
        """(float[n, 3, w] x) => (y, mean, variance, saved_mean, saved_variance) {
        y, mean, variance, saved_mean, saved_variance =
            BatchNormalization <momentum = 0.7> (x, scale, bias, old_mean, old_variance) }""",
        opset,
        scale=normal(3),
        bias=normal(3, seed=1),
        old_mean=normal(3, seed=2),
        old_variance=np.float32([1, 2, 3]),
    )
    engine.check_with_onnxruntime(proto, [3 * normal(4, 3, 5) + 2])


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_multiplies_by_a_stride_that_exceeds_the_kernel(engine, mode):
    proto = model(
        f"""(float[n, 2, h, w] x) => (y) {{
        y = ConvTranspose <auto_pad = "{mode}", strides = [3, 4]> (x, k, b) }}""",
        k=normal(2, 3, 2, 1),
        b=normal(3),
    )
    inputs = [normal(1, 2, 3, 2)]
    (y,) = reference_outputs(proto, inputs)
    assert y.shape == (1, 3, 9, 8)
    engine.check(proto, [(inputs, [y])])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_a_pooling_may_have_no_positions(engine, op):
    proto = model(
        f"(float[n, 8, h, w] x) => (y) {{ y = {op} <kernel_shape = [2, 4], strides = [1, 2]> (x) }}"
    )
    shapes = [(1, 8, 3, 2), (2, 8, 1, 6), (1, 8, 3, 6)]
    engine.check_with_onnxruntime(proto, *([normal(*shape)] for shape in shapes))


def test_a_pooling_kernel_far_larger_than_its_image(engine):
    proto = model("""(float[n, 1, h, w] x) => (y) {
        y = AveragePool <kernel_shape = [768, 768], strides = [768, 768], ceil_mode = 1> (x) }""")
    x = normal(1, 1, 5, 6)
    engine.check(proto, [([x], [x.mean((2, 3), keepdims=True)])])


def test_an_open_size_of_one_may_meet_several_fixed_sizes(engine):
    proto = model(
        """(float[n, 3] x, float[m, c] gate, float[k] shift) => (y) {
        gated = Mul (x, gate) shifted = Add (gated, shift) wide = MatMul (shifted, w)
        again = Mul (wide, gate) y = Sub (again, shift) }""",
        w=normal(3, 5),
    )
    all_inputs = [[normal(n, 3), normal(m, 1), normal(1)] for n, m in [(4, 4), (2, 1), (6, 6)]]
    engine.check_with_onnxruntime(proto, *all_inputs)
    message = engine.refusal(proto, [normal(2, 3), normal(2, 3), normal(1)])
    assert "must be equal or 1, found 5 and 3" in message


def test_a_broadcast_mask_may_also_be_convolved(engine):
    proto = model(
        """(float[n, 4, w] x, float[n, c, w] mask) => (y) {
        kept = Mul (x, mask) counts = Conv (mask, k) y = Add (kept, counts) }""",
        k=normal(1, 1, 1),
    )
    engine.check_with_onnxruntime(proto, [normal(2, 4, 5), normal(2, 1, 5)])


@pytest.mark.parametrize("rest", [[-1], [6], [3, 2]])
def test_an_open_size_that_is_zero_copies_in_a_reshape(engine, rest):
    proto = model(
        """(float[a, 6] x, float[m] other) => (y) {
        first = Shape (other) shape = Concat <axis = 0> (first, rest) y = Reshape (x, shape) }""",
        rest=rest,
    )
    engine.check_with_onnxruntime(proto, *([normal(4, 6), normal(m)] for m in (4, 0, 4)))


def test_an_open_size_may_be_the_minus_one_of_a_reshape(engine):
    proto = model(
        """(float[a] x, float[m] other) => (y) { size = Shape (other) first = Sub (size, one)
        shape = Concat <axis = 0> (first, two) y = Reshape (x, shape) }""",
        one=[1],
        two=[2],
    )
    engine.check_with_onnxruntime(proto, *([normal(8), normal(m)] for m in (5, 0)))


def test_an_empty_part_joins_any_concat(engine):
    proto = model("(float[a, b] x, float[c, d] z) => (y) { y = Concat <axis = 0> (x, z) }")
    shapes = [((0, 0), (2, 3)), ((2, 3), (0, 0)), ((1, 3), (2, 3)), ((2, 0), (1, 0))]
    engine.check_with_onnxruntime(proto, *([normal(*a), normal(*b)] for a, b in shapes))


@pytest.mark.parametrize(
    ("bounds", "is_general"),
    [
        ("half, size, one", True),
        ("quarter, size, half", True),
        ("last, zero, back", True),
        ("zero, middle, one", True),
        ("zero, size, tenth", False),
        ("zero, one, inverse", False),
    ],
)
def test_ranges_of_fractions_with_open_bounds(engine, bounds, is_general):
    numbers = {"zero": 0, "tenth": 0.1, "quarter": 0.25, "half": 0.5, "one": 1, "back": -1}
    proto = model(
        f"""(float[n] x) => (y) {{ count = Size (x) size = Cast <to = 1> (count)
        last = Sub (size, half) middle = Mul (size, half) inverse = Div (one, size)
        y = Range ({bounds}) }}""",
        **{name: np.float32(value) for name, value in numbers.items()},
    )
    sizes = (1, 4, 7, 0) if is_general else (1, 3)
    assert programs_built(engine, proto, [[normal(n)] for n in sizes]) <= (1 if is_general else 2)


def test_the_span_of_a_range_is_not_rounded(engine):
    """ONNX Runtime 1.32 gives these 29 numbers too, where 1.24 gives 30."""
    proto = model("(float start, float limit) => (y) { y = Range (start, limit, start) }")
    engine.check(proto, [(np.float32([0.1, 3]), [np.float32(np.arange(1, 30) / 10)])])


@pytest.mark.parametrize("source", ["constant", "input", "computed"])
def test_a_split_into_hundreds_of_parts(engine, source):
    lengths = np.arange(270) % 3
    parts = ", ".join(f"p{i}" for i in range(270))
    declared = ", int64[270] lengths" if source == "input" else ""
    computing = "lengths = Abs (negated)" if source == "computed" else ""
    weights = {"constant": {"lengths": lengths}, "computed": {"negated": -lengths}}
    proto = model(
        f"""(float[n, 2] x {declared}) => (y) {{ {computing} {parts} = Split (x, lengths)
        y = Concat <axis = 0> (p269, p3, p100) }}""",
        **weights.get(source, {}),
    )
    engine.check_with_onnxruntime(proto, [normal(270, 2), *[lengths] * (source == "input")])


def framed(*shape):
    """An image whose outermost pixels are infinite."""
    x = np.full(shape, np.inf, np.float32)
    x[..., 1:-1, 1:-1] = normal(*shape)[..., 1:-1, 1:-1]
    return x


def check_reads_no_frame(engine, proto, x, *others):
    """The result must be that of an image whose infinite pixels are ordinary ones."""
    expected = onnxruntime_outputs(proto, [np.nan_to_num(x, posinf=0), *others])
    engine.check(proto, [([x, *others], expected)])


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_a_grid_reads_nothing_outside_its_image(engine, mode):
    proto = model(f"""(float[n, 2, h, w] x, float[n, p, q, 2] grid) => (y) {{
        y = GridSample <mode = "{mode}"> (x, grid) }}""")
    grid = np.float32([[[[3, 0], [0.1, -2.5], [0.1, 0.2], [-4, 4]]]])
    check_reads_no_frame(engine, proto, framed(1, 2, 9, 9), grid)


@pytest.mark.parametrize("ratio", [0, 2])
def test_a_region_reads_nothing_outside_its_image(engine, ratio):
    proto = model(f"""(float[1, 2, h, w] x, float[r, 4] boxes, int64[r] images) => (y) {{
        y = RoiAlign <sampling_ratio = {ratio}> (x, boxes, images) }}""")
    boxes = np.float32([[-9, 2, -4, 5], [2, 2, 5, 5], [3, 11, 4, 14]])
    check_reads_no_frame(engine, proto, framed(1, 2, 8, 8), boxes, np.zeros(3, np.int64))


def test_a_deformed_tap_reads_nothing_outside_its_image(engine):
    proto = model(
        "(float[1, 1, 3, 3] x, float[1, 2, 3, 3] moves) => (y) { y = DeformConv (x, k, moves) }",
        k=np.float32([[[[2]]]]),
    )
    moves = np.full((1, 2, 3, 3), 5.5, np.float32)
    engine.check(proto, [([framed(1, 1, 3, 3), moves], [np.zeros((1, 1, 3, 3), np.float32)])])


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_on_a_pixel_reads_no_neighbour(engine, mode):
    proto = model(
        f"""(float[h, w] x) => (y) {{ y = Resize <mode = "{mode}",
            coordinate_transformation_mode = "align_corners"> (x, "", "", sizes) }}""",
        sizes=[3, 4],
    )
    x = np.full((5, 7), np.inf, np.float32)
    x[::2, ::2] = normal(3, 4)
    x[0, 0] = -np.inf
    engine.check(proto, [([x], [x[::2, ::2]])])


def test_antialiasing_reads_nothing_beyond_its_filter(engine):
    proto = model(
        """(float[h, w] x) => (y) {
        y = Resize <mode = "linear", antialias = 1> (x, "", "", sizes) }""",
        sizes=[1, 3],
    )
    x = normal(1, 9)
    (y,) = reference_outputs(proto, [x])
    x[0, 4] = y[0, 1] = np.inf
    engine.check(proto, [([x], [y])])


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_region_may_be_many_times_its_image(engine, mode):
    proto = model(f"""(float[2, 2, h, w] x, float[r, 4] boxes, int64[r] images) => (y) {{
        y = RoiAlign <mode = "{mode}", output_height = 2, output_width = 3>
            (x, boxes, images) }}""")
    boxes = np.float32([[-60.3, -41.1, 25.2, 90.4], [1, 1, 4, 3], [2.2, -30.7, 70.1, 3], [2] * 4])
    engine.check_with_onnxruntime(
        proto,
        *([x, boxes, np.int64([0, 1, 1, 0])] for x in (normal(2, 2, 5, 7), normal(2, 2, 4, 3) - 5)),
        atol=1e-5,
    )


@pytest.mark.parametrize(("ratio", "channels"), [(0, 1), (0, 45), (3, 64)])
@pytest.mark.parametrize("flags", [[], ["--fp16"]], ids=["float32", "fp16"])
def test_regions_of_a_feature_map(engine, ratio, channels, flags):
    """Only the features may be narrowed: float16 cannot place a box near pixel 1,000."""
    proto = model(
        f"""(float[2, 3, h, w] x, float[r, 4] boxes, int64[r] images) => (y) {{ c = Conv (x, k)
        y = RoiAlign <sampling_ratio = {ratio}, spatial_scale = 0.25, output_height = 2,
            output_width = 3> (c, boxes, images) }}""",
        k=normal(channels, 3, 1, 1) / 2,
    )
    boxes = np.float32([[4001.3, 1.5, 4030.9, 17.2], [3.1, -9, 99.7, 11], [8.5, 8.5, 9.1, 8.9]])
    x, images = normal(2, 3, 5, 1010), np.int64([1, 0, 1])
    all_inputs = [[x, boxes[:r], images[:r]] for r in (3, 0)]
    cases = [(inputs, onnxruntime_outputs(proto, inputs)) for inputs in all_inputs]
    engine.check(proto, cases, *flags, atol=5e-3 if flags else 1e-4)


def test_a_region_must_name_an_image_of_the_batch(engine):
    proto = model("""(float[n, 2, 4, 4] x, float[r, 4] boxes, int64[r] images) => (y) {
        y = RoiAlign (x, boxes, images) }""")
    inputs = [normal(2, 2, 4, 4), np.float32([[0, 0, 3, 3]]), np.int64([2])]
    result = engine("test", engine.case(proto, [(inputs, [normal(1, 2, 1, 1)])]), status=None)
    assert "RoiAlign" in result.stdout + result.stderr
    assert "out of range" in result.stdout + result.stderr


def test_a_sequence_of_length_zero_ends_in_a_zero_state(engine):
    proto = model(
        """(float[t, 2, 3] x, int32[2] lengths, float[1, 2, 4] first) => (y, last) {
        y, last = GRU <hidden_size = 4> (x, w, r, "", lengths, first) }""",
        w=normal(1, 12, 3),
        r=normal(1, 12, 4),
    )
    engine.check_with_onnxruntime(proto, [normal(3, 2, 3), np.int32([0, 2]), normal(1, 2, 4)])


@pytest.mark.parametrize(
    ("direction", "lengths"), [("forward", [4]), ("bidirectional", [3, 1, 2])], ids=["one", "both"]
)
def test_a_dynamically_quantised_lstm_quantises_its_input_and_state(engine, direction, lengths):
    count, batch = 1 + (direction == "bidirectional"), len(lengths)
    integers = np.random.default_rng(0).integers
    proto = model(
        f"""(float[t, b, 5] x, int32[b] lengths, float[{count}, b, 6] first) => (y, last, cell) {{
        y, last, cell = com.microsoft.DynamicQuantizeLSTM
            <hidden_size = 6, direction = "{direction}">
            (x, w, r, "", lengths, first, "", "", scale, zero, scale, zero) }}""",
        w=integers(-60, 60, (count, 5, 24), np.int8),
        r=integers(-60, 60, (count, 6, 24), np.int8),
        scale=np.full(count, 0.02, np.float32),
        zero=np.zeros(count, np.int8),
    )
    x = normal(4, batch, 5)
    x[-1] *= 3
    engine.check_with_onnxruntime(proto, [x, np.int32(lengths), normal(count, batch, 6)])


OLD_FORMS = [
    "y = Affine <alpha = 2.0, beta = -1.0> (x)",
    "y = Crop <border = [2, 1, 0, 2]> (x)",
    "y = Crop <border = [1, 0, 0, 0], scale = [2, 3]> (x)",
    "y = DynamicSlice (x, one, three, three)",
    "y = MeanVarianceNormalization (x)",
    "y = MeanVarianceNormalization <across_channels = 1, normalize_variance = 0> (x)",
    "y = ParametricSoftplus <alpha = 0.5, beta = 3.0> (x)",
    "y = Scale <scale = 1.5> (x)",
    "y = ScaledTanh <alpha = 1.7, beta = 0.6> (x)",
    "endless = Div (x, zero) y = Clip <min = -1.0> (endless)",
]


def test_old_and_experimental_forms(engine):
    inputs, cases = [normal(2, 3, 4, 5)], {}
    for number, nodes in enumerate(OLD_FORMS):
        text = f"(float[n, 3, h, w] x) => (y) {{ {nodes} }}"
        proto = model(text, 8, one=[1], three=[3], zero=np.float32(0))
        cases[f"form{number}"] = proto, [(inputs, onnxruntime_outputs(proto, inputs))]
    engine.check_all(cases)


def test_lists_of_one_or_no_elements_stand_for_scalars_and_defaults(engine):
    proto = model(
        """(float x, float[1] low, int64[n] step) => (clipped, first, second) {
        clipped = Clip (x, low) steps = Range (zero, eight, step)
        first, second = Split (steps, none) }""",
        zero=0,
        eight=8,
        none=np.int64([]),
    )
    engine.check_with_onnxruntime(proto, [normal(), np.float32([5]), np.array([2])])


@pytest.mark.parametrize("flags", [[], ["--fp16"]], ids=["fp32", "fp16"])
def test_special_cases_share_one_copy_of_the_weights(engine, flags):
    """Each axis makes a special case. The limit has room to lay the weights out once."""
    w = normal(512, 512) / 32
    proto = model(
        "(float[2, 2, 2, 512] x, int64[1] axis) => (y) { h = MatMul(x, w) y = ReduceSum(h, axis) }",
        w=w,
    )
    all_inputs = [[normal(2, 2, 2, 512), np.int64([axis])] for axis in range(-4, 4)]
    case = engine.case(proto, [(x, onnxruntime_outputs(proto, x)) for x in all_inputs])
    flags = [*flags, "--atol", 0.1] if flags else ["--atol", 1e-4]
    flags += ["--use", "matmul=ours"]  # The workspace of cuBLASLt would count towards the limit.
    log = engine(
        "test", case, *flags, "--memory-limit", 3 * w.nbytes, "--log-level", "debug"
    ).stderr
    assert log.count("built a program") >= 8
