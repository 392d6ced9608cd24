"""Random chains of the operators that masks and heads are made of, against onnxruntime."""

import os

import numpy as np
import onnx
import onnx_ir as ir
from helpers import assert_close, build, feed_for, parse, run

from irconv import backends
from irconv.passes.clean import fold_constants
from irconv.passes.idioms import positions
from irconv.passes.registry import Goal

EXAMPLES = int(os.environ.get("IRCONV_EXAMPLES", "40"))


class Text:
    def __init__(self):
        self.lines = []

    def op(self, operator, *inputs):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.lines.append(f"v{len(self.lines)} = {operator} ({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def constant(self, value):
        kind = "ints" if isinstance(value, list) else "int"
        return self.op(f"Constant <value_{kind} = {value}>")

    def model(self, x, result, element):
        return parse(
            f"({x}) => ({element}[] y) {{ {' '.join(self.lines)} y = Identity({result}) }}"
        )


def mask(rng):
    t = Text()
    shape = t.op("Shape", "x")

    def count(axis):
        start = int(rng.integers(-1, 2))
        stop = t.op("Add", t.op("Gather", shape, axis), start)
        ramp = t.op("Range", start, stop, 1)
        if rng.random() < 0.4:  # one more in front, and one less at the end or the start
            first = t.op("Sub", t.op("Slice", ramp, [0], [1]), int(rng.integers(3)))
            longer, cut = t.op("Concat <axis = 0>", first, ramp), int(rng.integers(2))
            length = t.op("Gather", shape, [axis])
            ramp = t.op("Slice", longer, [cut], t.op("Add", length, [cut]))
        return t.op("Unsqueeze", ramp, [1 - axis])

    def condition():
        if rng.random() < 0.3:
            triangle = f"Trilu <upper = {rng.integers(2)}>"
            kept = t.op(triangle, t.op("Expand", 1, shape), int(rng.integers(-1, 2)))
            return t.op("Equal", kept, int(rng.integers(2)))
        left = count(int(rng.integers(2)))
        right = count(int(rng.integers(2))) if rng.random() < 0.8 else int(rng.integers(-2, 2))
        return t.op(rng.choice(["Less", "LessOrEqual", "Greater", "GreaterOrEqual"]), left, right)

    value = condition()
    for step in rng.choice(["Not", "And", "Or"], rng.integers(3)):
        value = t.op(step, value, *([] if step == "Not" else [condition()]))
    value = t.op("Where", t.op("Expand", value, shape), 0, -7)
    value = t.op("Transpose", value) if rng.random() < 0.3 else value
    return t.model("float[H,W] x", value, "int64")


def test_a_formula_gives_the_tensor_at_every_size():
    found = 0
    for seed in range(3 * EXAMPLES):
        proto = mask(np.random.default_rng(seed))
        model = ir.from_proto(proto)
        fold_constants.run(model, Goal(backends.target("onnx")))
        if (formula := positions.formula(model.graph.outputs[0])) is None:
            continue
        found += 1
        for height, width in ((1, 4), (5, 3)):
            (want,) = run(proto, feed_for(proto, {"H": height, "W": width}))
            ramp = formula.offset + np.tensordot(formula.slopes, np.indices(want.shape), 1)
            got = np.where(ramp < 0, *formula.sides) if formula.sides else ramp
            np.testing.assert_array_equal(got, want, onnx.printer.to_text(proto))
    assert found > EXAMPLES


def shuffle(rng):
    """Reshapes that split, merge and add axes, between Transposes. Sizes repeat on purpose."""
    t, value = Text(), "x"
    first = sizes = rng.choice([1, 2, 2, 3, 4], rng.integers(2, 5)).tolist()
    for step in range(rng.integers(3, 7)):
        if step % 2:
            perm = rng.permutation(len(sizes)).tolist()
            value, sizes = t.op(f"Transpose <perm = {perm}>", value), [sizes[i] for i in perm]
            continue
        axis, how = int(rng.integers(len(sizes))), rng.integers(5)
        if how == 0:
            value, sizes = t.op("Unsqueeze", value, [axis]), [*sizes[:axis], 1, *sizes[axis:]]
        elif how == 1 and len(sizes) > 1:
            value = t.op("Squeeze", t.op("Slice", value, [-1], [99], [axis]), [axis])
            sizes = [*sizes[:axis], *sizes[axis + 1 :]]
        else:
            size = int(np.prod(sizes[axis : axis + (2 if how == 2 else 1)]))
            part = int(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
            parts = [size] if how == 2 else [part, size // part]
            sizes = [*sizes[:axis], *parts, *sizes[axis + (2 if how == 2 else 1) :]]
            value = t.op("Reshape", value, sizes)
    return t.model(f"float{first} x", value, "float")


def test_shuffled_axes_keep_their_elements(tmp_path):
    for seed in range(EXAMPLES):
        model = shuffle(np.random.default_rng(seed))
        feed = feed_for(model)
        (got,), _ = build(model, "torch", tmp_path, force=True).runner()(feed)
        assert_close(got, run(model, feed)[0], onnx.printer.to_text(model))
