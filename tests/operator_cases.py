"""Many small expressions of ONNX operators, built as one model and compared one by one.

`op.Clip(x, const(0, x), const(5, x))` is a case. An array among its operands becomes an input of
the model, with a free first axis unless it is `fixed`.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx
from helpers import build, run
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel


@dataclass(eq=False)
class Leaf:
    array: np.ndarray
    free: tuple[int, ...] | None  # the input's free axes, or None for a constant

    def __str__(self):
        if self.free is None and self.array.size <= 8:
            return str(self.array.tolist())
        return f"{'const ' if self.free is None else ''}{self.array.dtype}{[*self.array.shape]}"


@dataclass(eq=False)
class Case:
    operator: str
    operands: list
    settings: dict
    outputs: int
    expected: np.ndarray | None = None

    def __str__(self):
        given = [*map(str, self.operands), *(f"{k}={v}" for k, v in self.settings.items())]
        return f"{self.operator}({', '.join(given)})"

    def gives(self, expected):
        """State the result, where the references round or overflow on the way to it."""
        self.expected = np.asarray(expected)
        return self


def const(values, like=None):
    return Leaf(np.asarray(values, like.dtype if isinstance(like, np.ndarray) else like), None)


def fixed(array):
    return Leaf(np.asarray(array), ())


def free(array, *axes):
    return Leaf(array, axes)


class _Operators:
    def __getattr__(self, operator):
        def case(*operands, outputs=1, **settings):
            return Case(operator, [*map(_operand, operands)], settings, outputs)

        return case


def _operand(item):
    if isinstance(item, np.ndarray | np.generic):
        return Leaf(np.asarray(item), (0,)[: item.ndim])
    return const(item, np.int64) if isinstance(item, int | list) else item


op = _Operators()


def model_of(cases, opset=21):
    """The model, its feed, and the names of each case's outputs."""
    graph, feed, numbers, inputs = helper.make_graph([], "cases", [], []), {}, itertools.count(), {}

    def add(item):
        if item is None:
            return [""]
        if isinstance(item, Case):
            operands = [add(operand)[0] for operand in item.operands]
            names = [f"t{next(numbers)}" for _ in range(item.outputs)]
            graph.node.append(helper.make_node(item.operator, operands, names, **item.settings))
            return names
        name, array = f"t{next(numbers)}", item.array
        if item.free is None:
            graph.initializer.append(numpy_helper.from_array(array, name))
            return [name]
        if (key := (id(array), item.free)) not in inputs:
            shape = [f"S{n}_{i}" if i in item.free else n for i, n in enumerate(array.shape)]
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element, shape))
            inputs[key], feed[name] = name, array
        return [inputs[key]]

    outputs = [add(case) for case in cases]
    graph.output.extend(onnx.ValueInfoProto(name=name) for names in outputs for name in names)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    return model, feed, outputs


def reference(case, opset=21):
    """onnxruntime's results. For integers NumPy's, as onnxruntime takes some as doubles."""
    if case.expected is not None:
        return [case.expected]
    model, feed, _ = model_of([case], opset)
    if any(array.dtype.kind == "f" for array in feed.values()):
        try:
            return run(model, feed)
        except (Fail, InvalidGraph, NoKernel):
            pass
    with np.errstate(all="ignore"):
        return [np.asarray(y) for y in ReferenceEvaluator(model).run(None, feed)]


def difference(got, want):
    """Each float must be right to its own size, or to a millionth of the results' usual size."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{got.shape} for {want.dtype}{want.shape}"
    wrong = got != want
    if want.dtype.kind == "f":
        relative = 4e-3 if want.dtype == np.float16 else 2e-4
        sizes = np.abs(want[np.isfinite(want)].astype(np.float64))
        usual = max(np.median(sizes) if sizes.size else 0, 1)
        wrong = ~np.isclose(got, want, relative, relative * usual / 20, equal_nan=True)
    if not wrong.any():
        return None
    places = np.flatnonzero(wrong)[:4]
    return f"at {places}: {got.flat[places].tolist()} for {want.flat[places].tolist()}"


def mismatches(cases, target, folder, opset=21):
    """Build the cases as one model, and describe each whose result is wrong."""
    model, feed, outputs = model_of(cases, opset)
    built = build(model, target, folder, io_layout="keep")
    results = iter(built.runner()(feed)[0])
    found = []
    for case, names in zip(cases, outputs, strict=True):
        pairs = zip([next(results) for _ in names], reference(case, opset), strict=True)
        found += [f"{case}: {text}" for pair in pairs if (text := difference(*pair))]
    return found
