"""Runs a TFLite model in LiteRT, whose kernels abort the process at some shapes and dtypes."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import pickle
import resource
import signal
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from irconv.core.errors import SourceError
from irconv.core.host import silence
from irconv.frontends.tensorflow.body import first_cause
from irconv.frontends.tensorflow.tflite import flatbuffer

Tensors = dict[int, np.ndarray]

_DETECTOR = "TFLite_Detection_PostProcess"
_LACKS_KERNEL = ("unresolved custom op", "Select TensorFlow op")
_LARGEST = np.finfo(np.float32).max


def load(contents: bytes) -> Any:
    """Create an interpreter, which validates the file. Delegates are off, to keep float32."""
    resolver = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    with silence.this_thread():  # it warns that it moves to another package
        return tf.lite.Interpreter(model_content=contents, experimental_op_resolver_type=resolver)


class Runner:
    """Runs the first subgraph of a parsed model. It modifies that model."""

    def __init__(self, model: Any) -> None:
        graph, codes = model.subgraphs[0], flatbuffer.operator_names(model)
        self._inputs, self._outputs = list(graph.inputs), list(graph.outputs)
        # For each list of detections, the tensor that counts them.
        detectors = [item for item in graph.operators if codes[item.opcodeIndex] == _DETECTOR]
        self._counts = {index: item.outputs[3] for item in detectors for index in item.outputs[:3]}
        graph.outputs = list(dict.fromkeys([*graph.outputs, *self._counts.values()]))
        self._has_flex = bool(list(flatbuffer.flex_nodes(model)))
        constants = flatbuffer.float_constants(model)
        self._has_largest = any(x.max() == _LARGEST or x.min() == -_LARGEST for x in constants)
        flatbuffer.dequantise_weights(model)
        self._contents = flatbuffer.pack(model)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """The outputs, or None if LiteRT lacks a kernel."""
        feed = dict(zip(self._inputs, arrays, strict=True))
        try:
            compute = functools.partial(_invoke, load(self._contents), feed)
            # TensorFlow's own kernels need its thread pools, which a forked process lacks.
            found = compute() if self._has_flex else _in_child(compute)
        except (RuntimeError, ValueError) as error:
            if any(words in str(error) for words in _LACKS_KERNEL):
                return None
            raise SourceError(f"LiteRT cannot run the model: {first_cause(error)}") from error
        for index in self._counts.keys() & found.keys():  # the rest is memory that it never wrote
            found[index][:, int(found[self._counts[index]].item()) :] = 0
        return [self._with_infinities(found[index]) for index in self._outputs]

    def _with_infinities(self, result: np.ndarray) -> np.ndarray:
        """Restore infinities, which the built-in kernels clamp to the largest float."""
        if result.dtype != np.float32 or self._has_largest:  # it may then be the model's own fill
            return result
        return np.where(np.abs(result) == _LARGEST, np.copysign(np.inf, result), result)


def _invoke(interpreter: Any, feed: Tensors) -> Tensors:
    for index, array in feed.items():
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in feed.items():
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    return {  # it cannot hand out an empty tensor
        port["index"]: interpreter.get_tensor(port["index"])
        if port["shape"].all()
        else np.zeros(port["shape"], port["dtype"])
        for port in interpreter.get_output_details()
    }


def _in_child(compute: Callable[[], Tensors]) -> Tensors:
    """Compute in a forked process. A fresh one would take seconds to import TensorFlow."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.close(reading)
        _answer(compute, writing)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as pipe:
            answer = pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        raise RuntimeError("A kernel aborted. It may not take these shapes or dtypes.") from None
    finally:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if isinstance(answer, Exception):
        raise answer
    return answer


def _answer(compute: Callable[[], object], descriptor: int) -> NoReturn:
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        try:
            answer = compute()
        except Exception as error:
            answer = error
        with os.fdopen(descriptor, "wb") as pipe:
            pickle.dump(answer, pipe)
    finally:
        os._exit(0)
