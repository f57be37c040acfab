"""Writes frozen TensorFlow graphs, with what TensorFlow computes of them.

usage: make_tensorflow.py FOLDER [NAME...]

Each is NAME.pb and NAME.npz, whose array input_N_K or output_N_K is the Kth of data set N. The
outputs are the nodes output_K. Without names it writes the small graphs, which are kept in
tests/cases/tensorflow. Those OF_THE_ZOO are made by the slow tests.
"""

import sys
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from keras.src.applications import nasnet, resnet
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tensorflow as tf

raw, layers = tf.raw_ops, tf.keras.layers
random = np.random.default_rng(0)


def weights(*shape, scale=None):
    spread = scale or np.prod(shape[:-1]) ** -0.5
    return tf.constant(spread * random.standard_normal(shape), tf.float32)


def floats(*shapes):
    """The specification of an input whose sizes are open wherever these differ, and its values."""
    open_shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    return tf.TensorSpec(open_shape), [
        random.standard_normal(shape, np.float32) for shape in shapes
    ]


def integers(low, high, *shapes):
    return tf.TensorSpec(floats(*shapes)[0].shape, tf.int32), [
        random.integers(low, high, shape, np.int32) for shape in shapes
    ]


def arithmetic():
    def function(x, y, i):
        small, divisor = tf.tanh(x) * 0.9, tf.constant([3, -2, 5, -4, 1, 7])
        unary = """Abs Acos Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Floor LogSoftmax
            Neg Relu Rint Round Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Square Tan"""
        binary = """Add AddV2 Div DivNoNan FloorDiv FloorMod Maximum Minimum Mul RealDiv
            SquaredDifference Sub"""
        compare = "Equal Greater GreaterEqual Less LessEqual NotEqual"

        def each(names, *operands):
            return tf.stack(
                [
                    getattr(raw, name)(**dict(zip(arguments(name), operands, strict=False)))
                    for name in names.split()
                ]
            )

        def arguments(name):
            return {"Softmax": ["logits"], "LogSoftmax": ["logits"]}.get(
                name, ["features"] if name in "Elu Relu Selu Softplus Softsign" else ["x", "y"]
            )

        return [
            each(unary, small),
            each("Acosh Log Reciprocal Rsqrt Sqrt", x * x + 1.5),
            each(binary, x, y),
            each("Div FloorDiv FloorMod Maximum", i, divisor),
            each(compare, i, divisor),
            each("LogicalAnd LogicalOr", x > 0, raw.LogicalNot(x=y > 0)),
            each("IsInf IsNan", tf.math.log(tf.round(x))),
            tf.stack(
                [
                    tf.add_n([x, x * y, x]),
                    tf.pow(x * x, y),
                    tf.nn.relu6(5 * x),
                    tf.nn.leaky_relu(x, 0.3),
                    raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.7),
                    tf.where(x > 0, x, y),
                    raw.Select(condition=x[:, 0] > 0, x=x, y=-x),
                    tf.math.divide_no_nan(x, tf.round(x)),
                    tf.stop_gradient(x),
                    raw.Snapshot(input=x),
                    raw.PreventGradient(input=x),
                    raw.CheckNumerics(tensor=x, message=""),
                    tf.ensure_shape(x, [None, 6]),
                    tf.identity_n([y, x])[1],
                    raw.PlaceholderWithDefault(input=x, shape=[None, 6]),
                    tf.cast(tf.cast(3 * x, tf.int64), tf.float32),
                    x + tf.cast(tf.constant(0.375, tf.half, [6]) * tf.cast(i, tf.half), tf.float32),
                    tf.cumsum(x, 1, exclusive=True, reverse=True),
                ]
            ),
        ]

    return function, [floats((3, 6), (5, 6)), floats((6,), (6,)), integers(-9, 9, (3, 6), (5, 6))]


def reductions():
    def function(x):
        first, w = x[0], weights(5, 6)
        return [
            tf.reduce_sum(x, [0, -1]),
            tf.reduce_mean(x, 1, keepdims=True),
            tf.reduce_max(x),
            tf.reduce_min(x, []),
            tf.reduce_prod(x, 2),
            tf.reduce_all(x > -1, 2),
            tf.reduce_any(x > 1, [1], keepdims=True),
            tf.argmax(x, 1),
            tf.argmin(x, -1, tf.int32),
            *tf.math.top_k(x, 2),
            raw.MatMul(a=first, b=w, transpose_b=True),
            raw.MatMul(a=first, b=first, transpose_a=True),
            raw.BatchMatMul(x=x, y=x, adj_x=True),
            raw.BatchMatMulV2(x=x, y=w, adj_y=True),
            raw.BatchMatMulV3(x=x[:, None], y=x, Tout=tf.float32, adj_y=True),
            tf.einsum("abc,dc->dab", x, w),
        ]

    return function, [floats((2, 4, 6), (3, 7, 6))]


def shapes():
    def function(x, i):
        size, pads = tf.shape(x), [[0, 1], [2, 1], [0, 3]]
        return [
            size,
            tf.shape(x, tf.int64),
            raw.Size(input=x),
            raw.Rank(input=x),
            tf.range(1, size[1], 2),
            tf.fill([size[0], 2], x[0, 0, 0]),
            raw.OnesLike(x=i) + raw.ZerosLike(x=i),
            tf.one_hot(i, 3, 5.0, -1.0),
            tf.one_hot(i, 4, axis=0),
            tf.reshape(x, [size[0], -1, 2]),
            tf.squeeze(x[:, None, :, None], [1, -2]),
            tf.squeeze(tf.expand_dims(x[0, 0], -1)),
            tf.transpose(x, [2, 0, 1]),
            tf.broadcast_to(x[:, :1], size),
            tf.tile(x, [1, 2, 1]),
            tf.reverse(x, [0, -1]),
            tf.stack([x, -x], -2),
            tf.unstack(x, axis=2)[4],
            tf.concat([x, x[:, :2]], 1),
            tf.split(x, 3, -1)[1],
            tf.concat(tf.split(x, [1, -1, 2], 1)[::-1], 1),
            tf.slice(x, [1, 0, 2], [-1, size[1] - 1, 3]),
            x[::-1, 1:-1, 4:1:-2],
            x[-1, ..., None, ::2],
            x[None, ..., 2, :3],
            x[size[0] - 1, : size[1] - 2],
            x[..., -1],
            tf.pad(x, pads),
            tf.pad(x, pads, constant_values=2.5),
            tf.pad(x, pads, "REFLECT"),
            tf.pad(x, pads, "SYMMETRIC"),
            tf.gather(x, i + 1, axis=2),
            tf.gather(x, tf.abs(i), axis=1, batch_dims=1),
            raw.Gather(params=x, indices=[1, 0]),
            tf.gather_nd(x, [[1, 2], [0, 3]]),
        ]

    return function, [floats((2, 4, 6), (3, 7, 6)), integers(-1, 4, (2, 3), (3, 3))]


def images():
    def function(x):
        w, narrow, scale, size = weights(3, 2, 4, 3), weights(3, 3, 2, 4), weights(4), tf.shape(x)
        norm = {
            "scale": scale,
            "offset": weights(4),
            "mean": weights(4),
            "variance": scale * scale,
            "epsilon": 0.01,
        }
        first, volume = tf.transpose(x, [0, 3, 1, 2]), tf.stack([x, -x, 2 * x], 1)
        modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
        strided = {padding: tf.nn.conv2d(x, w, [2, 3], padding) for padding in ("SAME", "VALID")}
        return [
            *strided.values(),
            tf.nn.conv2d(x, w, 1, "SAME", dilations=2),
            tf.nn.conv2d(x, narrow, 2, [[0, 0], [1, 2], [0, 1], [0, 0]]),
            tf.nn.depthwise_conv2d(x, weights(3, 3, 4, 2), [1, 2, 2, 1], "SAME"),
            *(
                tf.nn.conv2d_transpose(y, w, size, [2, 3], padding)
                for padding, y in strided.items()
            ),
            tf.nn.conv3d(volume, weights(2, 3, 3, 4, 2), [1, 1, 2, 2, 1], "SAME"),
            tf.nn.avg_pool2d(x, 3, 2, "SAME"),
            tf.nn.max_pool2d(x, [3, 2], 2, "SAME"),
            tf.nn.max_pool2d(x, 2, 3, "VALID"),
            tf.nn.avg_pool3d(volume, 2, 2, "SAME") + tf.nn.max_pool3d(volume, 2, 2, "SAME"),
            sum(
                getattr(raw, f"FusedBatchNorm{version}")(x=x, is_training=False, **norm)[0]
                for version in ("", "V2", "V3")
            ),
            tf.nn.bias_add(
                raw.FusedBatchNormV3(x=first, data_format="NCHW", **norm)[0], scale, "NCHW"
            ),
            tf.stack(
                [
                    resize(images=x, size=[11, 5], **mode)
                    for mode in modes
                    for resize in (raw.ResizeBilinear, raw.ResizeNearestNeighbor)
                ]
            ),
            tf.nn.depth_to_space(tf.concat([x, -x], 3), 2),
            tf.nn.space_to_depth(x[:, :6, :4], 2),
        ]

    return function, [floats((1, 8, 9, 4), (2, 7, 6, 4))]


def bert(depth=1, width=32, heads=2, vocabulary=100, lengths=(7, 12)):
    """As Google's first release spells it."""

    def dense(x, columns):
        return tf.nn.bias_add(
            tf.matmul(x, weights(x.shape[-1], columns)), weights(columns, scale=0.1)
        )

    def norm(x):
        mean, variance = tf.nn.moments(x, [1], keepdims=True)
        return tf.nn.batch_normalization(
            x, mean, variance, weights(width, scale=0.1), 1 + weights(width, scale=0.1), 1e-12
        )

    def function(ids, mask):
        batch, length = tf.shape(ids)[0], tf.shape(ids)[1]
        segments = tf.matmul(tf.one_hot(tf.reshape(mask, [-1]), 2), weights(2, width))
        x = tf.gather(weights(vocabulary, width, scale=1), ids) + tf.slice(
            weights(max(lengths), width, scale=1), [0, 0], [length, -1]
        )
        x = norm(tf.reshape(x, [-1, width]) + segments)
        bias = (1 - tf.ones([batch, length, 1]) * tf.cast(mask[:, None], tf.float32))[
            :, None
        ] * -10000
        for _ in range(depth):
            q, k, v = (
                tf.transpose(
                    tf.reshape(dense(x, width), [batch, length, heads, width // heads]),
                    [0, 2, 1, 3],
                )
                for _ in "qkv"
            )
            mixed = (
                tf.nn.softmax(tf.matmul(q, k, transpose_b=True) * (width // heads) ** -0.5 + bias)
                @ v
            )
            x = norm(x + dense(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, width]), width))
            h = dense(x, 4 * width)
            x = norm(
                x
                + dense(
                    h * (0.5 * (1 + tf.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * tf.pow(h, 3))))),
                    width,
                )
            )
        x = tf.reshape(x, [batch, length, width])
        return [x, tf.tanh(dense(tf.squeeze(x[:, 0:1], 1), width))]

    sizes = [(2, lengths[0]), (1, lengths[1])]
    spec, masks = integers(0, 2, *sizes)
    return function, [
        integers(0, vocabulary, *sizes),
        (spec, [mask | (np.arange(mask.shape[1], dtype=np.int32) < 3) for mask in masks]),
    ]


def keras_model(model, *sizes):
    """Without the statistics of a batch in its norms, a deep network would ignore its input."""
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(weights(*layer.beta.shape, scale=0.2))
    model(random.standard_normal((4, *sizes[0][1:]), np.float32), training=True)
    return lambda x: [model(x, training=False)], [floats(*sizes)]


def convolutional():
    """A block each of MobileNet, ResNet v2 and NASNet."""
    image = layers.Input((None, None, 3))
    x = layers.ReLU(6.0)(layers.BatchNormalization()(layers.Conv2D(16, 3, 2, "same")(image)))
    x = layers.DepthwiseConv2D(3, 2)(layers.ZeroPadding2D(((0, 1), (0, 1)))(x))
    x = layers.Conv2D(16, 1)(layers.ReLU(6.0)(layers.BatchNormalization()(x)))
    x = x + layers.Conv2D(16, 3, padding="same")(layers.ReLU()(layers.BatchNormalization()(x)))
    shifted = layers.Cropping2D(((1, 0), (1, 0)))(layers.ZeroPadding2D(((0, 1), (0, 1)))(x))
    x = layers.Concatenate()(
        [
            layers.SeparableConv2D(8, 5, padding="same")(x),
            layers.AveragePooling2D(3, 1, "same")(shifted),
        ]
    )
    return keras_model(
        tf.keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(x))),
        (2, 16, 16, 3),
        (1, 21, 18, 3),
    )


def keras_transformer():
    tokens = layers.Input((None, 32))
    x = layers.LayerNormalization()(tokens + layers.MultiHeadAttention(2, 16)(tokens, tokens))
    return keras_model(
        tf.keras.Model(tokens, layers.Dense(32)(layers.Dense(64, "gelu")(x))),
        (2, 5, 32),
        (3, 9, 32),
    )


def application(name):
    model = getattr(tf.keras.applications, name)(weights=None, classifier_activation=None)
    return keras_model(model, (2, *model.input_shape[1:]), (1, *model.input_shape[1:]))


def small_application(build, shape=(None, None, 3), second=(1, 96, 128, 3)):
    return keras_model(
        build(input_shape=shape, include_top=False, weights=None),
        (2, 64, 64, 3),
        second,
    )


def small_resnet(**options):
    def stacks(x):
        x = resnet.stack_residual_blocks_v2(x, 8, 2, name="first")
        return resnet.stack_residual_blocks_v2(x, 16, 2, stride1=1, name="second")

    return resnet.ResNet(stacks, preact=True, use_bias=True, **options)


SMALL = {
    case.__name__: case
    for case in (arithmetic, reductions, shapes, images, bert, convolutional, keras_transformer)
}
# These are too large to keep in the repository.
OF_THE_ZOO = {
    "mobilenet-small": partial(
        small_application, partial(tf.keras.applications.MobileNet, alpha=0.25)
    ),
    "resnet-v2-small": partial(small_application, small_resnet),
    "nasnet-small": partial(
        small_application,
        partial(
            nasnet.NASNet,
            penultimate_filters=192,
            num_blocks=1,
            stem_block_filters=8,
            default_size=64,
            name="nasnet",
        ),
        (64, 64, 3),
        (1, 64, 64, 3),
    ),
    "bert-base": partial(bert, 12, 768, 12, 30522, (37, 128)),
    "mobilenet": partial(application, "MobileNet"),
    "resnet50-v2": partial(application, "ResNet50V2"),
    "nasnet": partial(application, "NASNetMobile"),
}


def write(folder, name):
    tf.keras.utils.set_random_seed(0)
    function, inputs = (SMALL | OF_THE_ZOO)[name]()

    def named(*arguments):
        return [tf.identity(y, f"output_{k}") for k, y in enumerate(function(*arguments))]

    specs = [
        tf.TensorSpec(spec.shape, spec.dtype, f"input_{k}") for k, (spec, _) in enumerate(inputs)
    ]
    frozen = convert_variables_to_constants_v2(
        tf.function(named, autograph=False).get_concrete_function(*specs)
    )
    arrays = {}
    for n, values in enumerate(zip(*(values for _, values in inputs), strict=True)):
        arrays |= {f"input_{n}_{k}": x for k, x in enumerate(values)}
        arrays |= {
            f"output_{n}_{k}": y.numpy() for k, y in enumerate(frozen(*map(tf.constant, values)))
        }
    first = [tf.constant(values[0]) for _, values in inputs]
    arrays["milliseconds"] = 1000 * np.median(timeit.repeat(lambda: frozen(*first), number=1))
    graph = frozen.graph.as_graph_def()
    graph.ClearField("debug_info")
    graph.node.sort(key=lambda node: node.name if node.op == "Placeholder" else "~")
    for node in graph.node:
        node.ClearField("experimental_debug_info")
    tf.io.write_graph(graph, str(folder), f"{name}.pb", as_text=False)
    np.savez_compressed(folder / f"{name}.npz", **arrays)


if __name__ == "__main__":
    for chosen in sys.argv[2:] or SMALL:
        write(Path(sys.argv[1]), chosen)
