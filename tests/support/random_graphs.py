"""Random small graphs, grown node by node. onnxruntime says what is valid and what it gives."""

import math

import numpy as np
import onnx
from helpers import run
from onnx import helper, numpy_helper

MOST_ELEMENTS = 20_000
STEPS = []


class Graph:
    """Every tensor is known for two feeds. An axis whose sizes differ between them is free."""

    def __init__(self, random):
        self.random, self.rng = random, np.random.default_rng(random.randrange(1000))
        self.nodes, self.constants, self.values, self.pool = [], {}, {}, ["x"]
        # Equal sizes hide an axis that is taken for another, and unequal ones a wrong shape.
        size = random.choice([None, 4, 6])
        shape = [
            size or random.choice([1, 2, 3, 4, 6, 7, 8])
            for _ in range(random.choice([3, 4, 4, 4, 5]))
        ]
        shape[0] = random.choice([1, 2, shape[0]])
        free = random.choice([[], [], [0], [0, *range(2, len(shape))], list(range(2, len(shape)))])
        other = [n + axis + 1 if axis in free else n for axis, n in enumerate(shape)]
        self.declared = [f"size{axis}" if axis in free else n for axis, n in enumerate(shape)]
        self.values["x"] = [self.normal(shape), self.normal(other)]

    def normal(self, shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def shape(self, x):
        """None for a free size."""
        first, second = self.values[x]
        return [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)]

    def fixed(self, x, axis):
        """A size that no input can change, though two feeds may agree by chance."""
        return self.shape(x)[axis] if axis % len(self.shape(x)) not in self.free_axes(x) else None

    def free_axes(self, x):
        inferred = onnx.shape_inference.infer_shapes(self.model([x]), data_prop=True).graph.output[
            0
        ]
        return [i for i, d in enumerate(inferred.type.tensor_type.shape.dim) if not d.dim_value]

    def some(self, *choices, count):
        return [self.random.choice(choices) for _ in range(count)]

    def axis(self, x):
        return self.random.randrange(-len(self.shape(x)), len(self.shape(x)))

    def add(self, operator, *inputs, outputs=1, **attributes):
        """An input is a tensor's name, an array, or None. Raises if onnxruntime objects."""
        names = []
        for item in inputs:
            if not isinstance(item, str | None):
                name = f"constant{len(self.constants)}"
                self.constants[name], item = np.asarray(item), name
            names.append(item or "")
        results = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, results, **attributes))
        runs = [run(self.model(results), {"x": x}) for x in self.values["x"]]
        for name, *pair in zip(results, *runs, strict=True):
            if not all(0 < y.size <= MOST_ELEMENTS and np.abs(y).max() < 1e4 for y in pair):
                raise ValueError("an empty, large or wild result")
            self.values[name] = pair
        return results[0] if outputs == 1 else results

    def model(self, outputs, typed=False):
        ports = [onnx.ValueInfoProto(name=name) for name in outputs]
        if typed:
            ports = [
                helper.make_tensor_value_info(n, 1, [None] * len(self.shape(n))) for n in outputs
            ]
        graph = helper.make_graph(
            self.nodes,
            "random",
            [helper.make_tensor_value_info("x", 1, self.declared)],
            ports,
            [numpy_helper.from_array(array, name) for name, array in self.constants.items()],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

    def grow(self):
        x, before = self.random.choice(self.pool[-2:] + self.pool[-1:]), len(self.nodes)
        try:
            y = self.random.choice(STEPS)(self, x)
        except Exception:  # the step does not fit this tensor
            del self.nodes[before:]
            return
        self.pool.append(y)


def generate(random):
    """A model, and every tensor's value for two feeds."""
    g = Graph(random)
    while g.values["x"][1].size > MOST_ELEMENTS:
        g = Graph(random)
    for _ in range(random.randint(3, 12)):
        g.grow()
    read = {name for node in g.nodes for name in node.input}
    outputs = [name for name in g.pool[1:] if name not in read] or [g.add("Identity", "x")]
    return g.model(outputs, typed=True), g.values


def step(weight):
    return lambda function: STEPS.extend([function] * weight)


def window(g, x, dilated=True):
    count = len(g.shape(x)) - 2
    kernel = g.some(1, 2, 3, 3, count=count)
    settings = {"kernel_shape": kernel, "strides": g.some(1, 1, 2, 2, 3, count=count)}
    form = g.random.choice(["none", "even", "any", "SAME_UPPER", "SAME_LOWER", "VALID"])
    if form in ("even", "any"):
        pads = [g.random.randrange(size) for size in kernel * 2]
        settings["pads"] = pads[:count] * 2 if form == "even" else pads
    elif form != "none":
        settings["auto_pad"] = form
    if form.startswith("SAME"):  # past this, onnxruntime's pads are negative
        settings["strides"] = list(map(min, settings["strides"], kernel))
    elif dilated and g.random.random() < 0.3:
        settings["dilations"] = g.some(1, 2, count=count)
    return settings


def require_whole_windows(g, x, settings):
    """onnxruntime and the specification differ where the kernel is larger than the data."""
    count = len(settings["kernel_shape"])
    pads, dilations = settings.get("pads", [0] * 2 * count), settings.get("dilations", [1] * count)
    for value in g.values[x]:
        for axis, size in enumerate(value.shape[2:]):
            span = (settings["kernel_shape"][axis] - 1) * dilations[axis] + 1
            assert size + pads[axis] + pads[axis + count] >= span and size >= dilations[axis]


def groups_and_bias(g, x):
    channels = g.fixed(x, 1)
    groups = g.random.choice([1, 1, channels, 2 - channels % 2])
    outputs = groups * g.random.choice([1, 1, 2, 3])
    return channels, groups, outputs, g.random.choice([None, g.normal([outputs])])


@step(7)
def conv(g, x):
    (channels, groups, outputs, bias), settings = groups_and_bias(g, x), window(g, x)
    require_whole_windows(g, x, settings)
    kernel = g.normal([outputs, channels // groups, *settings["kernel_shape"]]) / 3
    return g.add("Conv", x, kernel, bias, group=groups, **settings)


@step(2)
def conv_transpose(g, x):
    (channels, groups, outputs, bias), settings = groups_and_bias(g, x), window(g, x)
    if not settings.get("auto_pad", "").startswith("SAME"):
        settings["output_padding"] = [g.random.randrange(stride) for stride in settings["strides"]]
    kernel = g.normal([channels, outputs // groups, *settings["kernel_shape"]]) / 3
    return g.add("ConvTranspose", x, kernel, bias, group=groups, **settings)


@step(4)
def pool(g, x):
    operator, settings = g.random.choice(["MaxPool", "AveragePool"]), window(g, x)
    require_whole_windows(g, x, settings)
    if "auto_pad" not in settings:
        settings["ceil_mode"] = g.random.randrange(2)
    if operator == "AveragePool" and not (settings.get("ceil_mode") and "dilations" in settings):
        settings["count_include_pad"] = g.random.randrange(2)
    return g.add(operator, x, **settings)


@step(1)
def global_pool(g, x):
    return g.add(g.random.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)


@step(3)
def normalise(g, x):
    assert len(g.shape(x)) > 1
    channels, how = (
        g.fixed(x, 1),
        g.random.choice(["Batch", "Batch", "Instance", "Group", "Layer", "LRN"]),
    )
    gain, shift, mean = (g.normal([channels]) for _ in range(3))
    if how == "Batch":
        return g.add("BatchNormalization", x, gain, shift, mean, mean**2 + 0.5, epsilon=0.02)
    if how == "Layer":
        gain = g.normal([g.fixed(x, -1)])
        return g.add("LayerNormalization", x, gain, gain + 1, epsilon=0.1)
    if how == "LRN":
        return g.add("LRN", x, size=3, alpha=0.3)
    groups = {"num_groups": 2 - channels % 2} if how == "Group" else {}
    assert all(math.prod(value.shape[2:]) > 1 for value in g.values[x])  # or PyTorch raises
    return g.add(f"{how}Normalization", x, gain, shift, epsilon=0.1, **groups)


@step(4)
def activate(g, x):
    names = "Relu Relu Sigmoid Tanh LeakyRelu HardSigmoid HardSwish Elu Gelu Softplus Neg Abs Clip"
    name = g.random.choice(names.split())
    return g.add(name, x, *(np.float32([0, 0.75]) if name == "Clip" else ()))


@step(4)
def with_constant(g, x):
    shape = [g.random.choice([1, g.fixed(x, axis) or 1]) for axis in range(len(g.shape(x)))]
    constant = np.asarray(g.normal(shape[g.random.randint(0, len(shape)) :]))
    operator = g.random.choice(["Add", "Sub", "Mul", "Div", "Max", "PRelu"])
    if operator == "Div":
        return g.add(operator, x, np.asarray(np.abs(constant) + np.float32(0.5)))
    return g.add(
        operator, *([x, constant] if operator == "PRelu" else g.random.sample([x, constant], 2))
    )


@step(4)
def join(g, x):
    other = g.random.choice(g.pool)
    operator = g.random.choice(["Add", "Mul", "Min", "Concat", "Concat"])
    return g.add(operator, x, other, **({"axis": g.axis(x)} if operator == "Concat" else {}))


@step(4)
def transpose(g, x):
    count = len(g.shape(x))
    usual = [0, *range(2, count), 1], [0, count - 1, *range(1, count - 1)]
    return g.add(
        "Transpose", x, perm=g.random.choice([*usual, g.random.sample(range(count), count)])
    )


@step(2)
def reduce(g, x):
    axes = sorted({g.axis(x) % len(g.shape(x)) for _ in range(2)})
    operator = g.random.choice(["ReduceMean", "ReduceMax", "ReduceSum", "ReduceL2"])
    return g.add(operator, x, axes, keepdims=g.random.randrange(2))


@step(1)
def softmax(g, x):
    return g.add(g.random.choice(["Softmax", "LogSoftmax"]), x, axis=g.axis(x))


@step(2)
def pad(g, x):
    count, mode = (
        len(g.shape(x)),
        g.random.choice(["constant", "constant", "reflect", "edge", "wrap"]),
    )
    amounts = (0, 1, 2, -1) if mode == "constant" else (0, 1)
    skipped = g.random.choice([0, 2, 2])
    pads = [0 if axis < skipped else g.random.choice(amounts) for axis in [*range(count)] * 2]
    return g.add("Pad", x, pads, np.float32(g.random.choice([0, 0, 0.5])), mode=mode)


@step(2)
def cut(g, x):
    axis, how = g.axis(x), g.random.choice(["Slice", "Slice", "Gather", "Split"])
    if how == "Gather":
        return g.add("Gather", x, g.random.choice([-1, 0, [1, -1, 0]]), axis=axis)
    if how == "Split":
        return g.random.choice(g.add("Split", x, axis=axis, num_outputs=2, outputs=2))
    start, end = g.some(0, 1, 2, -1, -2, 99, -(2**62), 2**62, count=2)
    return g.add("Slice", x, [start], [end], [axis], [g.random.choice([1, 1, 2, -1, -2])])


@step(3)
def reshape(g, x):
    """Merge two axes, split one or add one, with the sizes read at run time as exporters do."""
    count, how = len(g.shape(x)), g.random.choice(["merge", "split", "unit"])
    axis, sizes = g.random.randrange(count), g.add("Shape", x)
    middle, skipped = {"merge": ([-1], 2), "split": ([2, -1], 1), "unit": ([1], 0)}[how]
    parts = [g.add("Slice", sizes, [0], [axis])] if axis else []
    parts += (
        [middle, g.add("Slice", sizes, [axis + skipped], [9])]
        if axis + skipped < count
        else [middle]
    )
    y = g.add("Reshape", x, g.add("Concat", *parts, axis=0))
    assert len(g.shape(y)) <= 5
    return y


@step(2)
def dense(g, x):
    if g.random.randrange(2):
        x = g.add("Flatten", x)
    size = g.fixed(x, -1)
    y = g.add("MatMul", x, g.normal([size, 12]) / np.float32(math.sqrt(size)))
    y = g.add("Add", y, g.normal([12]))
    return (
        g.add("Reshape", y, [0, 2, 3, 2]) if len(g.shape(y)) == 2 and g.random.randrange(2) else y
    )


@step(3)
def resize(g, x):
    count = len(g.shape(x)) - 2
    assert count > 0
    mode = g.random.choice(["nearest", "linear", "linear", "cubic"])
    modes = ["half_pixel", "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
    settings = {"mode": mode, "coordinate_transformation_mode": g.random.choice(modes)}
    if mode == "nearest":
        settings["nearest_mode"] = g.random.choice(
            ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
        )
    if g.random.randrange(2):
        scales = np.float32([1, 1, *g.some(2, 2, 3, 1.5, 0.5, 0.7, count=count)])
        return g.add("Resize", x, None, scales, **settings)
    sizes = g.add("Concat", g.add("Shape", x, end=2), g.some(1, 3, 5, 8, 10, count=count), axis=0)
    return g.add("Resize", x, None, None, sizes, **settings)


@step(1)
def blocks(g, x):
    if g.random.randrange(2):
        return g.add("SpaceToDepth", x, blocksize=2)
    return g.add("DepthToSpace", x, blocksize=2, mode=g.random.choice(["DCR", "CRD"]))


@step(1)
def repeat(g, x):
    if g.random.randrange(2):
        return g.add("Tile", x, g.some(1, 1, 2, count=len(g.shape(x))))
    return g.add("Expand", x, g.add("Shape", g.random.choice(g.pool)))
