"""Runs a TFLite model in LiteRT, whose kernels abort the process at some shapes and dtypes."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import resource
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from irconv.core import silence


def load(contents: bytes) -> Any:
    """An interpreter, which verifies the file. Without delegates it is silent and uses float32."""
    resolver = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    with silence.this_thread():  # it warns that it moves to another package
        return tf.lite.Interpreter(model_content=contents, experimental_op_resolver_type=resolver)


def invoke(
    contents: bytes, feed: Mapping[int, np.ndarray], outputs: Sequence[int], has_flex: bool
) -> list[np.ndarray]:
    """Tensors go by their indices. Raises RuntimeError or ValueError if the model does not run."""
    interpreter = load(contents)

    def compute() -> list[np.ndarray]:
        for index, array in feed.items():
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        for index, array in feed.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        ports = {port["index"]: port for port in interpreter.get_output_details()}
        return [  # it cannot hand out an empty tensor
            interpreter.get_tensor(index)
            if ports[index]["shape"].all()
            else np.zeros(ports[index]["shape"], ports[index]["dtype"])
            for index in outputs
        ]

    # TensorFlow's own kernels need its thread pools, which a forked process lacks.
    return compute() if has_flex else _in_child(compute)


def _in_child(compute: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
    """By a fork, since a fresh process would take seconds to import TensorFlow."""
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
