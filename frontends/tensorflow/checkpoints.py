"""The values of variables, from a checkpoint's files."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from irconv.core.errors import SourceError
from irconv.frontends.tensorflow import safety
from irconv.frontends.tensorflow.body import Body, NodeDef, become, brief, node_name, session

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_OPTIMISER = (
    r"Adadelta|Adagrad(DA)?|Adam(W|ax|WeightDecay)?|Ftrl|LAMB|(LARS)?Momentum|LARSOptimizer|Nadam"
    r"|Proximal\w+|RMS[Pp]rop|SGD"
)
_TRAINING_STATE = re.compile(
    rf"(^|/)({_OPTIMISER})(Optimizer)?(_\d+)?(/|$)|/adam_[mv]$|\.OPTIMIZER_SLOT|^optimizer/"
    r"|(^|/)(global_step|save_counter|beta[12]_power|current_loss_scale|good_steps)(_\d+)?(/|$)"
    r"|seed_generator_state"
)


@dataclass(frozen=True)
class Saved:
    """A checkpoint, and the nodes through which its graph starts from it."""

    prefix: Path
    restore: str
    filename: str
    initialisers: list[str]
    assets: dict[str, str]


def without_graph(prefix: Path) -> str:
    if _OBJECT_GRAPH in _open(prefix).get_variable_to_shape_map():
        return (
            f"{prefix} is a TensorFlow 2 checkpoint, which holds weights and no graph.\n"
            "Load it in the model's own code and save a SavedModel or a .keras file. "
            "For the weights alone, use --target npy."
        )
    return (
        f"{prefix}.meta is missing, and it holds the checkpoint's graph.\n"
        "Put it beside the other files. For the weights alone, use --target npy."
    )


def _open(prefix: Path) -> Any:
    if not prefix.is_file():  # the oldest format is one file
        if not Path(f"{prefix}.index").is_file():
            raise SourceError(
                f"{prefix}.index is missing. The weights need it and the .data files."
            )
        if not any(
            path.name.startswith(f"{prefix.name}.data-") for path in prefix.parent.iterdir()
        ):
            raise SourceError(f"{prefix}.data-00000-of-00001 is missing, and it holds the weights.")
    with _reading(prefix):
        return tf.compat.v1.train.NewCheckpointReader(str(prefix.absolute()))


@contextlib.contextmanager
def _reading(prefix: Path) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise SourceError(
            f"Cannot read the weights in {prefix}: {brief(error)}\nIts .index and .data files must "
            "be whole, and saved with this graph. Copy or download them again."
        ) from error


def restore(
    body: Body, saved: Saved, names: Collection[str], trust: bool, initialise: bool = True
) -> dict[str, np.ndarray]:
    """The named variables of the graph as it was stored, as its own saver restores them."""
    starts = [name for name in saved.initialisers if initialise and name in body.nodes]
    starting = body.upstream(starts, control=True)
    if not trust:
        safety.refuse_untrusted(body.with_callees(starting.values()))
    if not names:
        return {}
    reader = _open(saved.prefix)
    with _reading(saved.prefix):
        if saved.restore in body.nodes and node_name(saved.filename) in body.nodes:
            restoring = body.upstream([saved.restore], control=True)
            if not trust:
                safety.refuse_untrusted(body.with_callees(restoring.values()), restoring=True)
            try:
                return _run_saver(body, saved, starts, names)
            except tf.errors.NotFoundError:  # as where the optimiser's state was stripped
                if not all(map(reader.has_tensor, names)):
                    raise
        return {name: np.asarray(reader.get_tensor(name)) for name in names}


def _run_saver(
    body: Body, saved: Saved, starts: list[str], names: Collection[str]
) -> dict[str, np.ndarray]:
    feed = {saved.filename: str(saved.prefix.absolute()), **saved.assets}
    copies = _restored_copies(body, saved)
    reads = {name: _read(body, body.nodes[copies.get(name, name)]) for name in names}
    needed = body.upstream([saved.restore, *starts, *feed, *reads.values()], control=True)
    with session(body.imported(needed.values())) as running:
        for step in (saved.restore, *starts):
            running.run(step, feed)
        return {name: np.asarray(contents) for name, contents in running.run(reads).items()}


def _restored_copies(body: Body, saved: Saved) -> dict[str, str]:
    """`tf.saved_model.save` of a Keras 3 model restores a copy of each variable that it reads."""
    restored, copies = body.upstream([saved.restore], control=True), {}
    for start in body.find("AssignVariableOp"):
        copy, read = (body.maker(tensor) for tensor in start.input[:2])
        if read.name == f"{copy.name}/Initializer/ReadVariableOp" and copy.name in restored:
            copies[body.maker(read.input[0]).name] = copy.name
    return {name: copy for name, copy in copies.items() if name not in restored}


def _read(body: Body, variable: NodeDef) -> str:
    if variable.op != "VarHandleOp":
        return f"{variable.name}:0"
    read = body.add(f"{variable.name}/read")
    become(read, "ReadVariableOp", [f"{variable.name}:0"], dtype=variable.attr["dtype"].type)
    return f"{read.name}:0"


def assign(running: Any, variables: Mapping[str, np.ndarray]) -> None:
    """Set those of the variables that the session's graph has."""
    feed, steps = {}, []
    with running.graph.as_default():
        for operation in running.graph.get_operations():
            if (contents := variables.get(operation.name)) is not None:
                given = tf.compat.v1.placeholder(operation.get_attr("dtype"))
                feed[given], (variable,) = contents, operation.outputs
                if operation.type == "VarHandleOp":
                    steps.append(tf.raw_ops.AssignVariableOp(resource=variable, value=given))
                else:
                    steps.append(tf.raw_ops.Assign(ref=variable, value=given, validate_shape=False))
    running.run(steps, feed)


def is_weight(name: str, contents: np.ndarray) -> bool:
    """Optimisers' state is known by its name, and a counter by being one whole number."""
    is_counter = not contents.ndim and contents.dtype.kind in "iu"
    return contents.dtype.kind not in "OS" and not is_counter and not _TRAINING_STATE.search(name)


def weights(prefix: Path) -> dict[str, np.ndarray]:
    """All that a checkpoint holds of the model itself. This needs no graph."""
    reader, found = _open(prefix), {}
    with _reading(prefix):
        for key in sorted(set(reader.get_variable_to_shape_map()) - {_OBJECT_GRAPH}):
            if not _TRAINING_STATE.search(key):
                found[key] = np.asarray(reader.get_tensor(key))
        names = _variable_names(reader, found)
    return {names[key]: item for key, item in found.items() if is_weight(names[key], item)}


def _variable_names(reader: Any, keys: Collection[str]) -> dict[str, str]:
    """TensorFlow 2 keys a variable by its place among objects, and notes its name beside."""
    names = {key: key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE") for key in keys}
    if reader.has_tensor(_OBJECT_GRAPH):
        objects = TrackableObjectGraph.FromString(reader.get_tensor(_OBJECT_GRAPH)).nodes
        noted = {item.checkpoint_key: item.full_name for one in objects for item in one.attributes}
        own = {key: noted.get(key) or name for key, name in names.items()}
        if len(set(own.values())) == len(own):
            return own
    return names
