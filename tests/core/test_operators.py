import numpy as np
import onnx_ir as ir
import pytest

from irconv.core.builder import Builder
from irconv.core.onnx_io import saving
from irconv.core.onnx_io.runtime import Session
from irconv.core.ops import operators
from irconv.passes.decompose import DECOMPOSITIONS

# The shapes of the inputs for a size `n`, and the attributes. The others take (n, 3) tensors.
CASES = {
    operators.ADAPTIVE_POOL: (lambda n: [(1, 2, n, 5)], {"sizes": [3, 0]}),
    operators.ATTENTION: (
        lambda n: [(1, 4, n, 3), (1, 2, n, 3), (1, 2, n, 5)],
        {"scale": 0.5, "groups": 2, "causal": 1},
    ),
    operators.BINCOUNT: (lambda n: [[0, 2] * n], {"bins": 3}),
    operators.CAUSAL_MASK: (lambda n: [(2, 3), (2, n)], {"window": 2}),
    operators.GROUPED_LINEAR: (lambda n: [(n, 3), (3, 5, 3), [1, 0, n - 1]], {}),
    operators.LINEAR: (lambda n: [(2, n, 3), (4, 3), (4,)], {}),
    operators.LOG_BUCKETS: (lambda n: [[1, 50] * n], {"buckets": 8, "max_distance": 20}),
    operators.NEAREST: (lambda n: [(1, 2, n, 5), [7, 3]], {"centred": 1}),
    operators.PIXEL_UNSHUFFLE: (lambda n: [(1, 3, n, 4)], {"blocksize": 2, "channels": 3}),
    operators.QUANTISE: (lambda n: [(n, 3)], {"scale": 0.5, "zero": 1, "low": 0, "high": 255}),
    operators.REPEAT: (lambda n: [(n, 3)], {"times": 2, "axis": 1}),
    operators.ROLL: (lambda n: [(n, 3)], {"shifts": [1], "axes": [0]}),
    operators.ROTARY: (lambda n: [(2, n, 4), (n, 4), (n, 4)], {"width": 4}),
    operators.RMS_NORM: (lambda n: [(2, n), (n,)], {"epsilon": 1e-5}),
    operators.SELECT_SCATTER: (lambda n: [(n, 3), (n,), -2], {"axis": 1}),
    operators.STACK: (lambda n: [(n, 3)] * 2, {"axis": 1}),
    operators.STANDARDISE: (lambda n: [(2, n), (n,), (n,)], {}),
}


@pytest.mark.parametrize("name", sorted(operators.DEFINITIONS))
def test_a_saved_operator_gives_the_inferred_shape_at_each_size(tmp_path, name):
    definition = operators.DEFINITIONS[name]
    count = 2 if definition.family == "broadcasting" else 1
    shapes, settings = CASES.get(name, (lambda n: [(n, 3)] * count, {}))
    graph = ir.Graph([], [], nodes=[], name="g", opset_imports={"": 21})
    model = ir.Model(graph, ir_version=10)
    b = Builder(model, ir.node("Identity", []), graph)

    def operand(shape):
        if isinstance(shape, list | int):
            return b.constant(shape)
        graph.inputs.append(ir.val(f"x{len(graph.inputs)}", ir.DataType.FLOAT, shape))
        return graph.inputs[-1]

    graph.outputs.extend(b.op(name, *map(operand, shapes(n)), **settings) for n in (4, 6))
    inferred = [y.shape.numpy() for y in graph.outputs]
    saving.save(model, tmp_path / "model.onnx")
    feed = {x.name: np.ones(x.shape.numpy(), np.float32) for x in graph.inputs}
    results = Session(tmp_path / "model.onnx").run([y.name for y in graph.outputs], feed)
    assert [y.shape for y in results] == inferred
    assert (DECOMPOSITIONS.objection(graph[0]) is None) == (definition.family != "training")
