"""Runs tf2onnx's steps on a graph, with irconv's choice of rewriters and its own translations."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import onnx
import tensorflow as tf
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tf2onnx import handler, shape_inference, tf_loader, tf_utils, tflite_utils, tfonnx, utils
from tf2onnx.graph import Graph
from tf2onnx.tflite.Model import Model

from irconv.core.host import silence
from irconv.frontends.tensorflow.body import Body
from irconv.frontends.tensorflow.to_onnx import rewriters
from irconv.frontends.tensorflow.translations import OPSET, TRANSLATIONS, lite, loops, translate

_LOCK = threading.RLock()


class Failure(NamedTuple):
    """A node that cannot be converted. The cause is empty if its operator has no translation."""

    operator: str
    node: str
    cause: str = ""


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Give one conversion at a time tf2onnx's global state, and restore it afterwards."""
    bfloat16 = {tf.bfloat16.as_datatype_enum: onnx.TensorProto.BFLOAT16}  # not float16
    with (
        _LOCK,
        silence.this_thread(),  # it logs each node that it fails on, and prints a GRU's shapes
        patch.object(utils, "INTERNAL_NAME", 1),  # so that a graph gets the same names every time
        patch.dict(tf_loader._FUNCTIONS, clear=True),
        patch.dict(tf_utils.TF_TO_ONNX_DTYPE, bfloat16),
    ):
        yield


def operators() -> set[str]:
    """The TensorFlow operators that have a translation."""
    return {*_handlers(), *TRANSLATIONS}


def _handlers() -> dict[str, Any]:
    """tf2onnx's handlers by operator. Its own `create_mapping` would replace a global table."""
    by_opset = handler.tf_op.get_opsets()[""][: OPSET + 1]
    return {name: item for table in by_opset for name, item in table.items()}


def read_tensorflow(graph: tf.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> list[Graph]:
    """The graph's functions, callees first, and then the graph, in tf2onnx's form."""
    library = {item.signature.name: item for item in graph.as_graph_def().library.function}
    body, found = Body(library=library), []
    for name in sorted(library, key=lambda n: (len(body.functions(library[n].node_def)), n)):
        # With the shapes that it states. tf2onnx takes the caller's, which in a loop may change.
        with graph.as_default():
            function = function_def_to_graph(library[name])
        ports = [[tensor.name for tensor in side] for side in (function.inputs, function.outputs)]
        constants, _ = tf_utils.compute_const_folding_using_tf(function, None, outputs)
        found.append(_read(function, *ports, is_subgraph=True, graph_name=name))
        tfonnx.fold_constants_using_tf(found[-1], constants)
    return [*found, _read(shape_inference.infer_shape(graph, {}), inputs, outputs)]


def _read(graph: tf.Graph, inputs: Sequence[str], outputs: Sequence[str], **more: Any) -> Graph:
    nodes, _, _, shapes, dtypes, _ = tf_utils.tensorflow_to_onnx(graph, {})
    ports = {"input_names": list(inputs), "output_names": list(outputs)}
    return Graph(nodes, shapes, dtypes, opset=OPSET, **ports, **more)


def read_tflite(contents: bytes, codes: Sequence[str]) -> list[Graph]:
    """A model's subgraphs in tf2onnx's form, the main one last. `codes` names the operators."""
    model, found = Model.GetRootAsModel(contents, 0), []
    for index in reversed(range(model.SubgraphsLength())):
        parsed = tflite_utils.parse_tflite_graph(model.Subgraphs(index), codes, model)
        nodes, _, _, shapes, dtypes, inputs, outputs, name = parsed
        nodes += _empty_constants(nodes, shapes, dtypes)
        computed = {n for node in nodes if node.op_type.startswith("TFL_") for n in node.output}
        for place, output in enumerate(outputs):  # tf2onnx needs a node of its own for each
            if output not in computed:
                outputs[place] = own = utils.make_name(output)
                nodes.append(onnx.helper.make_node("Identity", [output], [own], own))
                shapes[own], dtypes[own] = shapes[output], dtypes[output]
            computed.discard(output)
        ports = {"input_names": inputs, "output_names": outputs, "is_subgraph": index > 0}
        found.append(Graph(nodes, shapes, dtypes, opset=OPSET, graph_name=name, **ports))
    return found


def _empty_constants(
    nodes: Sequence[onnx.NodeProto], shapes: dict[str, Any], dtypes: dict[str, int]
) -> Iterator[onnx.NodeProto]:
    """A constant with no elements has no buffer, so tf2onnx makes no node for it."""
    made = {name for node in nodes for name in node.output}
    for name, shape in shapes.items():
        if name not in made and 0 in (shape or ()):
            contents = onnx.helper.make_tensor(name, dtypes[name], shape, [])
            yield onnx.helper.make_node("Const", [], [name], name, value=contents)


class Translator:
    """Converts graphs in place. It records each node that fails, and continues."""

    def __init__(self) -> None:
        self.failures: list[Failure] = []
        self.lacking: set[str] = set()

    def convert(self, graphs: Sequence[Graph], is_tflite: bool) -> onnx.ModelProto:
        """Convert the last graph to a model. The others are the functions that it calls."""
        for graph in graphs:
            if is_tflite:
                self._leave_tflite(graph)
            self._each(graph, {"TensorArrayWriteV3": loops.check_old_write})
            tfonnx.run_rewriters(graph, rewriters.REWRITERS, False)
            self._each(graph, dict.fromkeys(TRANSLATIONS, translate))
            _, lacking, _ = tfonnx.tensorflow_onnx_mapping(graph, self._watched(_handlers()))
            self.lacking.update(lacking)
            graph.topological_sort(graph.get_nodes())
            graph.update_proto()
            tf_loader.set_function(graph.graph_name, graph)
        return graphs[-1].make_model("")

    def _leave_tflite(self, graph: Graph) -> None:
        """Rewrite TFLite's operators as ONNX or TensorFlow operators."""
        self._each(graph, {node.type: lite.separate_activation for node in graph.get_nodes()})
        self._each(graph, {name: translate for name in TRANSLATIONS if name.startswith("TFL_")})
        handlers = self._watched(handler.tfl_op.create_tfl_to_tf_mapping())
        tfonnx.tensorflow_onnx_mapping(graph, handlers, is_tflite=True)

    def _each(self, graph: Graph, steps: dict[str, Callable[[Graph, Any], None]]) -> None:
        """Apply to each node the step for its operator, from the outputs back."""
        if not graph.contained_graphs and not any(n.type in steps for n in graph.get_nodes()):
            return
        _tidy(graph)
        idle: set[str] = set()  # nodes that the translations of their readers have made needless
        for node in reversed(list(graph.get_nodes())):
            readers = [n for name in node.output for n in graph.find_output_consumers(name)]
            if not {*node.output} & {*graph.outputs} and all(n.name in idle for n in readers):
                idle.add(node.name)
                continue
            for inner in (node.get_body_graphs() or {}).values():
                self._each(inner, steps)
            if node.type in steps and not node.need_skip():
                with self._noting(node, node.type):
                    steps[node.type](graph, node)
        _tidy(graph)

    def _watched(self, handlers: dict[str, Any]) -> dict[str, Any]:
        def watch(operator: str, function: Callable[..., None]) -> Callable[..., None]:
            def call(graph: Graph, node: Any, **options: Any) -> None:
                with self._noting(node, operator):
                    function(graph, node, **options)

            return call

        return {name: (watch(name, f), dict(more)) for name, (f, more) in handlers.items()}

    @contextlib.contextmanager
    def _noting(self, node: Any, operator: str) -> Iterator[None]:
        name = node.name
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # tf2onnx has no error class of its own
            cause = str(error) or type(error).__name__
            self.failures.append(Failure(operator.removeprefix("TFL_"), name, cause))
            node.skip_conversion = True


def _tidy(graph: Graph) -> None:
    """Drop unused nodes and sort the rest. A TF1 loop has no order until it is rewritten."""
    if not any(node.type == "NextIteration" for node in graph.get_nodes()):
        graph.delete_unused_nodes(graph.outputs)
        graph.topological_sort(graph.get_nodes())
