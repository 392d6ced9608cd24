"""Reads the values of variables from a checkpoint's files."""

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
from irconv.frontends.tensorflow.body import Body, NodeDef, become, first_cause, node_name, session
from irconv.frontends.tensorflow.graph import functions, tables

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_OPTIMISER = (
    r"Adadelta|Adagrad(DA)?|Adam(W|ax|WeightDecay)?|Ftrl|LAMB|(LARS)?Momentum|LARSOptimizer|Nadam"
    r"|Proximal\w+|RMS[Pp]rop|SGD"
)
_SLOT = re.compile(rf"(.+)/(({_OPTIMISER})(Optimizer)?(_\d+)?|adam_[mv])")
_POWER = re.compile(r"(.*/)?beta[12]_power(_\d+)?")
_STEPS = {"iter", "iterations"}
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's location, and the graph nodes that restore it."""

    prefix: Path
    restore: str
    filename: str
    initialisers: list[str]
    assets: dict[str, str]


def without_graph(prefix: Path) -> str:
    """The error message for a checkpoint that has no `.meta` file."""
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
        if not any(x.name.startswith(f"{prefix.name}.data-") for x in prefix.parent.iterdir()):
            raise SourceError(f"{prefix}.data-00000-of-00001 is missing, and it holds the weights.")
    with _reading(prefix):
        return tf.compat.v1.train.NewCheckpointReader(str(prefix.absolute()))


@contextlib.contextmanager
def _reading(prefix: Path) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise SourceError(
            f"Cannot read the weights in {prefix}: {first_cause(error)}\nIts .index and .data "
            "files must be whole, and saved with this graph. Copy or download them again."
        ) from error


def restore(
    body: Body, saved: Checkpoint, names: Collection[str], trust: bool, initialise: bool = True
) -> dict[str, np.ndarray]:
    """Read the named variables by running the stored graph's own saver."""
    starts = [name for name in saved.initialisers if initialise and name in body.nodes]
    starting = body.upstream(starts, control=True)
    if not trust:
        functions.refuse_untrusted(body, starting.values())
    if not names:
        return {}
    reader = _open(saved.prefix)
    with _reading(saved.prefix):
        if saved.restore in body.nodes and node_name(saved.filename) in body.nodes:
            restoring = body.upstream([saved.restore], control=True)
            if not trust:
                functions.refuse_untrusted(body, restoring.values(), restoring=True)
            try:
                return _run_saver(body, saved, starts, names)
            except tf.errors.NotFoundError:  # as where the optimiser's state was stripped
                if not all(map(reader.has_tensor, names)):
                    raise
        return {name: np.asarray(reader.get_tensor(name)) for name in names}


def _run_saver(
    body: Body, saved: Checkpoint, starts: list[str], names: Collection[str]
) -> dict[str, np.ndarray]:
    feed = {saved.filename: str(saved.prefix.absolute()), **saved.assets}
    copies = restored_copies(body, saved)
    reads = {name: _read(body, body.nodes[copies.get(name, name)]) for name in names}
    needed = body.upstream([saved.restore, *starts, *feed, *reads.values()], control=True)
    with session(body.imported(needed.values())) as running:
        for step in (saved.restore, *starts):
            running.run(step, feed)
        return {name: np.asarray(contents) for name, contents in running.run(reads).items()}


def read_tables(
    body: Body, saved: Checkpoint, names: Collection[str], trust: bool
) -> dict[str, tables.Table]:
    """Read the named tables after the stored graph has filled them."""
    starts = [name for name in saved.initialisers if name in body.nodes]
    if not starts:  # nothing says how to fill them, so they are refused later
        return {}
    feed = dict(saved.assets)
    if saved.restore in body.nodes and node_name(saved.filename) in body.nodes:
        starts, feed = (
            [saved.restore, *starts],
            feed | {saved.filename: str(saved.prefix.absolute())},
        )
    if not trust:
        for step in starts:
            nodes = body.upstream([step], control=True).values()
            functions.refuse_untrusted(body, nodes, restoring=step == saved.restore)
    reads = {name: tables.export(body, body.nodes[name]) for name in names}
    needed = body.upstream([*starts, *feed, *(keys for keys, _ in reads.values())], control=True)
    with _reading(saved.prefix), session(body.imported(needed.values())) as running:
        for step in starts:
            running.run(step, feed)
        return {name: tables.sort(*contents) for name, contents in running.run(reads).items()}


def restored_copies(body: Body, saved: Checkpoint) -> dict[str, str]:
    """Map variables to the copies that a Keras 3 SavedModel restores in their place."""
    restored, copies = body.upstream([saved.restore], control=True), {}
    for start in body.find("AssignVariableOp"):
        copy, read = (body.producer(tensor) for tensor in start.input[:2])
        if read.name == f"{copy.name}/Initializer/ReadVariableOp" and copy.name in restored:
            copies[body.producer(read.input[0]).name] = copy.name
    return {name: copy for name, copy in copies.items() if name not in restored}


def _read(body: Body, variable: NodeDef) -> str:
    if variable.op != "VarHandleOp":
        return f"{variable.name}:0"
    read = body.add(f"{variable.name}/read")
    become(read, "ReadVariableOp", [f"{variable.name}:0"], dtype=variable.attr["dtype"].type)
    return f"{read.name}:0"


def assign(running: Any, variables: Mapping[str, np.ndarray]) -> None:
    """Assign values to those of the variables that exist in the session's graph."""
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


def value_of(running: Any, name: str) -> np.ndarray:
    """The value that a resource variable now has in the session."""
    variable = running.graph.get_operation_by_name(name)
    with running.graph.as_default():
        handle, dtype = variable.outputs[0], variable.get_attr("dtype")
        return running.run(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))


def weights(prefix: Path, state: Collection[str] | None) -> tuple[dict[str, np.ndarray], list[str]]:
    """A checkpoint's model variables, and the keys that were guessed to be training state.

    `state` has the keys of the training state. It is None if there is no graph to tell them.
    """
    reader, guessed = _open(prefix), []
    with _reading(prefix):
        dtypes, shapes = reader.get_variable_to_dtype_map(), reader.get_variable_to_shape_map()
        keys = sorted(key for key in shapes if dtypes[key] not in (tf.string, tf.variant))
        names = {key: key for key in keys}
        if _OBJECT_GRAPH in shapes:
            names = _outside_optimisers(_objects(reader), keys)
        elif state is None:
            guessed = _slots(shapes)
        if state is None:
            guessed += [key for key in names if dtypes[key].is_integer and not shapes[key]]
        dropped = {*guessed, *(state or ())}
        kept = {name: key for key, name in names.items() if key not in dropped}
        found = {name: np.asarray(reader.get_tensor(key)) for name, key in kept.items()}
    return found, [names.get(key, key) for key in guessed]


def keys_outside_optimisers(prefix: Path) -> set[str]:
    """The keys of a checkpoint that do not belong to an optimiser."""
    reader = _open(prefix)
    with _reading(prefix):
        keys = set(reader.get_variable_to_shape_map())
        return set(_outside_optimisers(_objects(reader), keys)) if _OBJECT_GRAPH in keys else keys


def objects_by_key(prefix: Path) -> dict[str, int]:
    """Map each key to its index in the object graph, which a SavedModel shares."""
    reader = _open(prefix)
    with _reading(prefix):
        objects = _objects(reader) if reader.has_tensor(_OBJECT_GRAPH) else ()
    return {x.checkpoint_key: index for index, item in enumerate(objects) for x in item.attributes}


def _objects(reader: Any) -> Any:
    return TrackableObjectGraph.FromString(reader.get_tensor(_OBJECT_GRAPH)).nodes


def _slots(shapes: Mapping[str, list[int]]) -> list[str]:
    """The optimiser slots. TensorFlow 1 names each after its variable, with the same shape."""
    matches = filter(None, map(_SLOT.fullmatch, shapes))
    found = [match[0] for match in matches if shapes.get(match[1]) == shapes[match[0]]]
    return sorted(found + [key for key in shapes if found and _POWER.fullmatch(key)])


def _outside_optimisers(objects: Any, keys: Collection[str]) -> dict[str, str]:
    """Map keys to names, for the variables that are reachable without an optimiser.

    TensorFlow 2 keys a variable by its place among objects, and notes its name beside.
    """
    names: dict[str, str] = {}
    seen, pending = set(), [0]
    while pending:
        if (index := pending.pop()) in seen:
            continue
        seen.add(index)
        item = objects[index]
        children = {child.local_name.lstrip("_"): child.node_id for child in item.children}
        if item.slot_variables or ("learning_rate" in children and children.keys() & _STEPS):
            continue
        pending += [child for name, child in children.items() if index or name != "save_counter"]
        for saved in item.attributes:
            is_seed = saved.full_name.endswith("seed_generator_state")
            own = [key for key in keys if key.startswith(saved.checkpoint_key) and not is_seed]
            for key in own:
                names[key] = saved.full_name if len(own) == 1 else ""
    places = {key: key.removesuffix(_VALUE) for key in sorted(names)}
    own_names = {key: names[key] or place for key, place in places.items()}
    return own_names if len(set(own_names.values())) == len(own_names) else places
