"""Seeded random graphs, each at awkward sizes, against `ref`."""

import random

import numpy as np
import pytest
from harness import model, normal
from test_cases import PASSES

SIZES = [(1, 1), (0, 3), (2, 0), (3, 31), (2, 33), (5, 128), (1, 129), (2, 257)]


class RandomGraph:
    """Shapes are tuples of numbers and of names, which stand for the sizes of some value."""

    LENGTH = "s"
    WIDTHS = (1, 3, 8, 24, 40)
    STEPS = """unary binary binary select reduce normalise transpose regroup slice concat gather
               project product accumulate pad sort"""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.weights = [], {}
        self.width = self.random.choice(self.WIDTHS)
        self.shapes = dict.fromkeys("xz", ("b", self.LENGTH, self.width))
        while len(self.shapes) < 16:
            getattr(self, self.random.choice(self.STEPS.split()))(self.pick())
        names = list(self.shapes)
        outputs = dict.fromkeys([names[-1], *self.random.sample(names[2:], 3)])
        inputs = ", ".join(f"float[b, {self.LENGTH}, {self.width}] {name}" for name in "xz")
        self.model = model(
            f"({inputs}) => ({', '.join(outputs)}) {{ {' '.join(self.lines)} }}", **self.weights
        )

    def pick(self, fits=lambda shape: True):
        names = [name for name, shape in self.shapes.items() if fits(shape)]
        return self.random.choice(names[-3:] if self.random.random() < 0.7 else names)

    def node(self, operator, *inputs, shape=None):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {operator} ({', '.join(inputs)})\n")
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def weight(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(value)
        return name

    def axis(self, x):
        return self.random.randrange(len(self.shapes[x]))

    def resized(self, x, axis, size=None):
        shape = list(self.shapes[x])
        shape[axis] = f"n{len(self.lines)}" if size is None else size
        return shape

    def partner(self, x):
        """Something that broadcasts to the shape of x."""
        own = self.shapes[x]
        if isinstance(own[-1], int) and self.random.random() < 0.3:
            return self.weight(normal(own[-1], seed=len(self.lines)))
        return self.pick(
            lambda shape: (
                len(shape) <= len(own)
                and all(a in (1, b) for a, b in zip(shape[::-1], own[::-1], strict=False))
            )
        )

    def unary(self, x):
        self.node(
            self.random.choice(["Tanh", "Neg", "Abs", "Sigmoid", "Relu", "Gelu"]),
            x,
            shape=self.shapes[x],
        )

    def binary(self, x):
        operands = self.random.sample([x, self.partner(x)], 2)
        self.node(self.random.choice(["Add", "Sub", "Mul", "Max"]), *operands, shape=self.shapes[x])

    def select(self, x):
        # Both arms meet where the condition turns, so rounding cannot make them jump.
        other = self.partner(x)
        self.node("Where", self.node("Less", x, other), x, other, shape=self.shapes[x])

    def reduce(self, x):
        own = self.shapes[x]
        axes = sorted({self.axis(x), self.axis(x)})
        keeps = len(axes) == len(own) or self.random.random() < 0.6
        shape = [1 if i in axes else size for i, size in enumerate(own) if keeps or i not in axes]
        operator = self.random.choice(["ReduceMean", "ReduceMax", "ReduceL2"])
        self.node(f"{operator} <keepdims = {int(keeps)}>", x, self.weight(axes), shape=shape)

    def normalise(self, x):
        if self.random.random() < 0.5:
            self.node(f"Softmax <axis = {self.axis(x)}>", x, shape=self.shapes[x])
        else:
            self.node(
                f"LayerNormalization <axis = {self.axis(x)}, epsilon = 0.1>",
                x,
                self.weight(np.float32(1.5)),
                shape=self.shapes[x],
            )

    def transpose(self, x):
        order = self.random.sample(range(len(self.shapes[x])), len(self.shapes[x]))
        self.node(f"Transpose <perm = {order}>", x, shape=[self.shapes[x][i] for i in order])

    def regroup(self, x):
        *leading, last = self.shapes[x]
        if isinstance(last, int) and last > 0 and last % 2 == 0 and len(leading) < 3:
            self.node(
                "Reshape",
                x,
                self.weight([0] * len(leading) + [2, last // 2]),
                shape=[*leading, 2, last // 2],
            )
        elif leading:
            self.node("Flatten <axis = -1>", x, shape=[f"n{len(self.lines)}", last])

    def slice(self, x):
        axis = self.axis(x)
        start, end, step = self.random.choice(
            [(1, 2**62, 1), (0, -1, 1), (0, 2**62, 2), (-1, -(2**62), -1), (0, 8, 1), (8, 2**62, 1)]
        )
        size = self.shapes[x][axis]
        count = len(range(size)[start:end:step]) if isinstance(size, int) else None
        self.node(
            "Slice",
            x,
            *(self.weight([n]) for n in (start, end, axis, step)),
            shape=self.resized(x, axis, count),
        )

    def concat(self, x):
        axis, own = self.axis(x), self.shapes[x]
        other = self.pick(
            lambda shape: (
                len(shape) == len(own)
                and all(
                    a == b or i == axis for i, (a, b) in enumerate(zip(shape, own, strict=True))
                )
            )
        )
        sizes = own[axis], self.shapes[other][axis]
        total = sum(sizes) if all(isinstance(size, int) for size in sizes) else None
        self.node(f"Concat <axis = {axis}>", x, other, shape=self.resized(x, axis, total))

    def gather(self, x):
        axis = self.axis(x)
        size = self.shapes[x][axis]
        if isinstance(size, int) and size > 0:
            indices = [self.random.randrange(-size, size) for _ in range(4)]
            self.node(
                f"Gather <axis = {axis}>", x, self.weight(indices), shape=self.resized(x, axis, 4)
            )

    def accumulate(self, x):
        node = f"CumSum <reverse = {self.random.randrange(2)}>"
        self.node(
            "Tanh",
            self.node(node, self.node("Tanh", x), self.weight(self.axis(x))),
            shape=self.shapes[x],
        )

    def pad(self, x):
        axis, size = self.axis(x), None
        if isinstance(self.shapes[x][axis], int):
            size = self.shapes[x][axis] + 3
        operands = self.weight([1, 2]), self.weight(np.float32(0.5)), self.weight([axis])
        self.node("Pad", x, *operands, shape=self.resized(x, axis, size))

    def sort(self, x):
        axis = self.axis(x)
        length = self.node(f"Shape <start = {axis}, end = {axis + 1}>", x)
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name}, {name}_order = TopK <axis = {axis}> ({x}, {length})\n")
        self.shapes[name] = self.shapes[x]

    def project(self, x):
        *leading, last = self.shapes[x]
        if isinstance(last, int) and leading:
            columns = self.random.choice([1, 5, 8, 16])
            weight = normal(last, columns, seed=len(self.lines)) / np.float32(np.sqrt(last + 1))
            self.node("MatMul", x, self.weight(weight), shape=[*leading, columns])

    def product(self, x):
        own = self.shapes[x]
        if len(own) >= 2 and isinstance(own[-1], int):
            order = [*range(len(own) - 2), len(own) - 1, len(own) - 2]
            turned = self.node(f"Transpose <perm = {order}>", self.node("Tanh", x))
            scores = self.node(
                "MatMul", turned, self.node("Sigmoid", self.pick(lambda shape: shape == own))
            )
            self.node(
                "Div", scores, self.weight(np.float32(64)), shape=[*own[:-2], own[-1], own[-1]]
            )


class GraphOfViews(RandomGraph):
    """Reductions behind the views and gathers that a generated kernel can see through."""

    LENGTH = 36
    WIDTHS = (8, 20, 128)
    STEPS = """unary binary reduce normalise normalise transpose transpose split merge roll roll
               rotary resize project pad"""

    def fixed_axis(self, x):
        sizes = list(enumerate(self.shapes[x]))
        axes = [i for i, size in sizes if isinstance(size, int) and size > 1]
        return self.random.choice(axes) if axes else None

    def reshape(self, x, shape):
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        if sizes.count(-1) <= 1:
            self.node("Reshape", x, self.weight(sizes), shape=shape)

    def part(self, x, axis, start, end):
        return self.node("Slice", x, *(self.weight([n]) for n in (start, end, axis)))

    def split(self, x):
        own, axis = self.shapes[x], self.fixed_axis(x)
        if axis is not None and len(own) < 6:
            inner = self.random.choice([n for n in range(2, own[axis] + 1) if own[axis] % n == 0])
            self.reshape(x, [*own[:axis], own[axis] // inner, inner, *own[axis + 1 :]])

    def merge(self, x):
        own, axis = self.shapes[x], self.fixed_axis(x)
        if axis and isinstance(own[axis - 1], int):
            self.reshape(x, [*own[: axis - 1], own[axis - 1] * own[axis], *own[axis + 1 :]])

    def roll(self, x):
        own, axis = self.shapes[x], self.fixed_axis(x)
        if axis is not None:
            shift = self.random.randrange(1, own[axis])
            parts = self.part(x, axis, shift, own[axis]), self.part(x, axis, 0, shift)
            self.node(f"Concat <axis = {axis}>", *parts, shape=own)

    def rotary(self, x):
        own = self.shapes[x]
        if isinstance(own[-1], int) and own[-1] > 1:
            scale, half = self.weight(normal(own[-1], seed=len(self.lines))), own[-1] // 2
            x = self.node("LayerNormalization <epsilon = 0.1>", x, scale)
            high, low = self.part(x, -1, half, own[-1]), self.part(x, -1, 0, half)
            turned = self.node("Concat <axis = -1>", self.node("Neg", high), low)
            self.node("Add", x, turned, shape=own)

    def resize(self, x):
        own = list(self.shapes[x])
        axes = sorted({self.fixed_axis(x), self.fixed_axis(x)} - {None})
        for axis in axes:
            own[axis] = self.random.choice([4, 10, 16])
        if axes:
            sizes = self.weight([own[axis] for axis in axes])
            self.node(f'Resize <mode = "linear", axes = {axes}>', x, '""', '""', sizes, shape=own)


@pytest.mark.targets("cpu", "emulated", "gpu")
@pytest.mark.parametrize(
    "first_seed",
    [0, *(pytest.param(s, marks=pytest.mark.slow("emulated")) for s in range(8, 96, 8))],
)
def test_reductions_behind_views_match_the_reference(engine, ref, first_seed):
    cases = {}
    for seed in range(first_seed, first_seed + 8):
        graph = GraphOfViews(seed)
        path = ref.save(graph.model)
        all_inputs = [[normal(b, 36, graph.width, seed=i) for i in range(2)] for b in (1, 3)]
        cases[f"seed{seed}"] = graph.model, [(x, ref.run(path, x)) for x in all_inputs]
    engine.check_all(cases, rtol=2e-4, atol=2e-4)


@pytest.mark.targets("cpu", "emulated", "gpu")
@pytest.mark.parametrize(
    "first_seed",
    [0, 12, *(pytest.param(s, marks=pytest.mark.slow("emulated")) for s in range(24, 144, 12))],
)
@pytest.mark.parametrize(
    "optimises", [True, pytest.param(False, marks=pytest.mark.slow("emulated"))]
)
def test_random_graphs_match_the_reference(engine, ref, first_seed, optimises):
    # Unfused, every node is a kernel for the emulator to compile.
    count = 12 if optimises or engine.target != "emulated" else 2
    cases = {}
    for seed in range(first_seed, first_seed + count):
        graph = RandomGraph(seed)
        path = ref.save(graph.model)
        all_inputs = [[normal(b, s, graph.width, seed=i) for i in range(2)] for b, s in SIZES]
        cases[f"seed{seed}"] = graph.model, [(x, ref.run(path, x)) for x in all_inputs]
    flags = [] if optimises else [f"--disable-pass={name}" for name in PASSES]
    engine.check_all(cases, *flags, rtol=2e-4, atol=2e-4)
