"""Hides the differences between Keras 3 (`keras`) and Keras 2 (`tf_keras`)."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from irconv.core.errors import SetupError
from irconv.frontends.keras import internals

KERAS_3, KERAS_2 = "keras", "tf_keras"
FRAMEWORKS = (KERAS_3, KERAS_2, "tensorflow")
NOISE_LAYERS = ("AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise")
_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


def load_module(name: str) -> ModuleType:
    """Import a framework, and hide TensorFlow's start-up log unless the user set a level."""
    is_ours = name not in sys.modules and _LOG_LEVEL not in os.environ
    if is_ours:
        os.environ[_LOG_LEVEL] = "2"
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SetupError(
            f"This Keras model needs {error.name or name}, which this Python lacks.\n"
            'In a clone of irconv, run: pip install -e ".[tensorflow]"'
        ) from error
    finally:
        if is_ours:
            os.environ.pop(_LOG_LEVEL, None)


def package_of(definition: Any) -> str:
    """The top-level package that defines a class or a function."""
    return (getattr(definition, "__module__", None) or "").partition(".")[0]


def is_stock(kind: type) -> bool:
    """Whether Keras itself defines this class. A class of the same name does not count."""
    module = sys.modules.get(kind.__module__)
    return package_of(kind) in (KERAS_2, KERAS_3) and getattr(module, kind.__name__, None) is kind


def derives_from(item: object, *names: str) -> bool:
    """Whether the object is an instance of one of these classes, in either Keras."""
    return any(base.__name__ in names and is_stock(base) for base in type(item).__mro__)


def stock_name(item: object) -> str | None:
    """The class name of a stock object. None if its class or a method is the user's."""
    return type(item).__name__ if is_stock(type(item)) and not _is_patched(item) else None


def defining_class(item: object, method: str) -> type:
    """The class from which the object inherits a method."""
    return next(base for base in type(item).__mro__ if method in vars(base))


def is_stock_method(item: object, name: str) -> bool:
    """Whether the object inherits this method from a class of Keras."""
    return is_stock(defining_class(item, name))


def _is_patched(item: object) -> bool:
    """Whether a method was replaced on the object, as in `layer.call = ...`."""
    return any(
        inspect.isfunction(getattr(type(item), name, None)) and not _is_keras_code(own)
        for name, own in vars(item).items()
        if own is not None and name != "add_weight"  # which has no part in a call
    )


def _is_keras_code(function: Any) -> bool:
    """Whether a framework defines the function. Globals survive `functools.wraps`."""
    function = getattr(function, "__func__", function)
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return module.partition(".")[0] in FRAMEWORKS


def is_variable(item: object) -> bool:
    """Whether the object is a variable of Keras 3 or of TensorFlow."""
    bases = type(item).__mro__
    return any(base.__name__ == "Variable" and package_of(base) in FRAMEWORKS for base in bases)


def framework_of(model: object) -> str:
    """The name of the package that the model was built with."""
    return KERAS_2 if KERAS_2 in map(package_of, type(model).__mro__) else KERAS_3


def dtype_of(element: Any) -> np.dtype:
    """The NumPy dtype for a TensorFlow dtype or a Keras dtype name."""
    return np.dtype(getattr(element, "name", element))


@dataclass(frozen=True)
class Call:
    """One use of a layer in a layer graph."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Any]


class Keras:
    """One interface to either Keras package."""

    def __init__(self, name: str) -> None:
        self.module, self.is_2 = load_module(name), name == KERAS_2
        self.ops = load_module("tensorflow") if self.is_2 else self.module.ops
        self.tree = self.ops.nest if self.is_2 else self.module.tree

    def to_numpy(self, tensor: Any) -> np.ndarray:
        if self.is_2:
            return np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
        return self.ops.convert_to_numpy(tensor)

    def to_tensor(self, array: np.ndarray) -> Any:
        return self.ops.convert_to_tensor(array)

    def cast(self, tensor: Any, element: np.dtype) -> Any:
        return self.ops.cast(tensor, element.name)

    def back_end(self) -> str:
        """ "tensorflow", "torch", "jax" or "numpy". Keras 2 always runs on TensorFlow."""
        return "tensorflow" if self.is_2 else self.module.backend.backend()

    def has_graph(self, model: Any) -> bool:
        """Whether the model is a Functional or Sequential whose `call` is not overridden."""
        owner = defining_class(model, "call")
        if not (is_stock(owner) and owner.__name__ in ("Functional", "Sequential")):
            return False
        is_replaced = "call" in vars(model) and not _is_keras_code(model.call)
        return is_stock_method(model, "__call__") and not is_replaced

    def graph_of(self, model: Any) -> Any:
        """The functional model that holds the graph, or None if there is none yet."""
        if not derives_from(model, "Functional", "Sequential") or not self.has_graph(model):
            return None
        is_sequential = derives_from(model, "Sequential")
        return internals.functional_of(model, self.is_2) if is_sequential else model

    def calls(self, graph: Any) -> list[Call]:
        """The calls that the outputs need, in Keras's order, because masks can depend on it."""
        needed, found = set(map(id, graph.outputs)), []
        for _, nodes in sorted(internals.nodes_by_depth(graph).items()):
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
