"""What differs between the objects of Keras 3 (`keras`) and of Keras 2 (`tf_keras`)."""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from irconv.core.errors import SetupError

KERAS_3, KERAS_2 = "keras", "tf_keras"


def load_module(name: str) -> ModuleType:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SetupError(
            f"This Keras model needs {error.name or name}, which this Python lacks.\n"
            'In a clone of irconv, run: pip install ".[tensorflow]"'
        ) from error


def package_of(definition: Any) -> str:
    """The top-level package that defines a class or a function."""
    return (getattr(definition, "__module__", None) or "").partition(".")[0]


def derives_from(item: object, *names: str) -> bool:
    """Whether the object is of one of these classes of either Keras."""
    return any(
        base.__name__ in names and package_of(base) in (KERAS_2, KERAS_3)
        for base in type(item).__mro__
    )


def stock_name(item: object) -> str | None:
    """The name of the object's class, unless someone else wrote it and so may have changed it."""
    return type(item).__name__ if package_of(type(item)) in (KERAS_2, KERAS_3) else None


def framework_of(model: object) -> str:
    return KERAS_2 if KERAS_2 in map(package_of, type(model).__mro__) else KERAS_3


def dtype_of(element: Any) -> np.dtype:
    return np.dtype(getattr(element, "name", element))


@dataclass(frozen=True)
class Call:
    """One use of a layer in a layer graph."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Any]


class Keras:
    """One of the two packages."""

    def __init__(self, name: str) -> None:
        self.module, self.is_2 = load_module(name), name == KERAS_2
        self.tree = load_module("tensorflow").nest if self.is_2 else self.module.tree

    def to_numpy(self, tensor: Any) -> np.ndarray:
        if self.is_2:
            return np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
        return self.module.ops.convert_to_numpy(tensor)

    def to_tensor(self, array: np.ndarray) -> Any:
        ops = load_module("tensorflow") if self.is_2 else self.module.ops
        return ops.convert_to_tensor(array)

    def has_graph(self, model: Any) -> bool:
        """Whether a layer graph says all that the model does."""
        owner = next(base for base in type(model).__mro__ if "call" in vars(base))
        known = package_of(owner) in (KERAS_2, KERAS_3)
        return known and owner.__name__ in ("Functional", "Sequential")

    def graph_of(self, model: Any) -> Any:
        """The functional model that holds the graph. None if the model has not seen a shape."""
        if not self.has_graph(model):
            return None
        if self.is_2:
            return model if model._is_graph_network else None
        return model._functional if derives_from(model, "Sequential") else model

    def nested_inputs(self, graph: Any) -> Any:
        return graph._nested_inputs if self.is_2 else graph._inputs_struct

    def nested_outputs(self, graph: Any) -> Any:
        return graph._nested_outputs if self.is_2 else graph._outputs_struct

    def calls(self, graph: Any) -> list[Call]:
        """Those that the outputs need, in Keras's own order, on which masks can depend."""
        needed, found = set(map(id, graph.outputs)), []
        for _, nodes in sorted(graph._nodes_by_depth.items()):
            for call in (self._call(node) for node in reversed(nodes) if not node.is_input):
                if needed.intersection(map(id, call.outputs)):
                    needed.update(map(id, self.tree.flatten([call.args, call.kwargs])))
                    found.append(call)
        return found[::-1]

    def _call(self, node: Any) -> Call:
        outputs = self.tree.flatten(node.outputs)
        if self.is_2:
            return Call(node.layer, tuple(node.call_args), dict(node.call_kwargs), outputs)
        arguments = node.arguments
        return Call(node.operation, tuple(arguments.args), dict(arguments.kwargs), outputs)
