"""Random blocks, repeated with small differences: merging them must never change a number."""

import os
import random

import pytest
from helpers import SIZES, assert_close, build, feed_for, parse, run
from onnx import helper

EXAMPLES = int(os.environ.get("IRCONV_EXAMPLES", "12"))
STEPS = [
    "conv",
    "conv",
    "depthwise",
    "norm",
    "relu",
    "leaky",
    "scale",
    "add",
    "pool",
    "gate",
    "cut",
]


class Graph:
    """Every tensor is (N, channels, H, W)."""

    def __init__(self, rng, named):
        self.rng, self.named = rng, named
        self.lines, self.weights, self.channels = [], [], {"x": 4}

    def weight(self, layer, name, *shape):
        name = (
            f"{name}_{len(self.weights)}" if name == "var" or not self.named else f"{layer}.{name}"
        )
        self.weights.append(f'float[{",".join(map(str, shape))}] "{name}"')
        return f'"{name}"'

    def constant(self, kind, *values):
        name = f"c{len(self.weights)}"
        size = f"[{len(values)}]" if kind == "int64" else ""
        self.weights.append(f"{kind}{size} {name} = {{{', '.join(map(str, values))}}}")
        return name

    def add(self, code, channels):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {code}")
        self.channels[name] = channels
        return name

    def step(self, kind, x, other, layer, pick):
        """`pick` chooses a setting, which is mostly that of the block's other instances."""
        channels = self.channels[x]
        if kind in ("conv", "depthwise"):
            size, outputs = pick(1, 3), channels if kind == "depthwise" else pick(4, 8)
            groups = channels if kind == "depthwise" else 1
            held = [self.weight(layer, "weight", outputs, channels // groups, size, size)]
            held += [self.weight(layer, "bias", outputs)] if pick(True, False) else []
            settings = f"group = {groups}, pads = {[size // 2] * 4}"
            y = self.add(f"Conv <{settings}> ({x}, {', '.join(held)})", outputs)
            return self.add(f"Tanh({y})", outputs)
        if kind == "norm":
            held = [
                self.weight(layer, name, channels) for name in ("weight", "bias", "mean", "var")
            ]
            epsilon = pick(0.00001, 0.001, 0.1)
            code = f"BatchNormalization <epsilon = {epsilon:f}> ({x}, {', '.join(held)})"
            return self.add(code, channels)
        if kind == "pool":
            size = pick(1, 3)
            return self.add(
                f"MaxPool <kernel_shape = [{size}, 3], pads = {[size // 2, 1] * 2}> ({x})", channels
            )
        if kind == "cut":
            twice, start = self.add(f"Concat <axis = 1> ({x}, {x})", 2 * channels), pick(0, 1, 3)
            bounds = (self.constant("int64", number) for number in (start, start + channels, 1))
            return self.add(f"Slice({twice}, {', '.join(bounds)})", channels)
        if kind in ("add", "gate"):
            pair = [x, other if self.channels[other] == channels else x]
            a, b = pair if pick(True, True, False) else pair[::-1]
            return self.add(f"{pick('Add', 'Sub') if kind == 'add' else 'Mul'}({a}, {b})", channels)
        codes = {"relu": f"Relu({x})", "leaky": f"LeakyRelu <alpha = {pick(0.01, 0.3)}> ({x})"}
        return self.add(
            codes.get(kind) or f"Mul({x}, {self.constant('float', pick(0.5, -1.5))})", channels
        )


def random_model(seed):
    rng = random.Random(seed)
    graph, x = Graph(rng, named=seed % 2), "x"
    plan = [(rng.choice(STEPS), rng.random(), rng.random()) for _ in range(rng.randint(3, 7))]
    plan = [("conv", 0, rng.random()), *plan, ("add", 0, rng.random())]
    for block in range(rng.randint(4, 8)):
        earlier = [x]
        for index, (kind, reach, taste) in enumerate(plan):
            if rng.random() < 0.07:
                continue
            usual = random.Random(taste)

            def pick(*choices, usual=usual):
                own = usual.choice(choices)
                return rng.choice(choices) if rng.random() < 0.15 else own

            other = earlier[int((rng.random() if rng.random() < 0.1 else reach) * len(earlier))]
            x = graph.step(kind, x, other, f"blocks.{block}.part{index}", pick)
            earlier.append(x)
    body = " ".join(graph.lines)
    ports = f"(float[N,4,H,W] x) => (float[N,{graph.channels[x]},H,W] y)"
    return parse(f"{ports} <{', '.join(graph.weights)}> {{ {body} y = Neg({x}) }}")


@pytest.mark.parametrize(
    ("target", "seed"),
    [("torch", seed) for seed in range(EXAMPLES)]
    + [("keras", seed) for seed in range(EXAMPLES // 3)],
)
def test_outputs_and_inner_tensors_are_the_source_s(target, seed, tmp_path):
    model = random_model(seed)
    built = build(model, target, tmp_path, trainable=seed % 3 == 0)
    inner = [name for name in built.provenance["tensors"] if name.startswith("t")]
    model.graph.output.extend(helper.make_tensor_value_info(name, 1, None) for name in inner)
    call = built.runner(inner)
    for sizes in SIZES:
        feed = feed_for(model, sizes)
        (got,), seen = call(feed)
        want, *others = run(model, feed)
        assert_close(got, want)
        for name, tensor in zip(inner, others, strict=True):
            assert_close(seen[name], tensor, name)
