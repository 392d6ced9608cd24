"""The program of a child process: it holds one model and runs it on request.

It is started by its path, so that it imports only what its model needs. Requests and answers are
pickles on the standard streams.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np


class Host:
    """Each public method answers the request of its name."""

    def __init__(self) -> None:
        self._run: Callable[[Any], Any] | None = None
        self._trainee: Any = None

    def load_onnxruntime(self, path: Path, data: Path, names: list[str], provider: str) -> str:
        from irconv.core.onnx_io import runtime

        self.unload()
        session = runtime.Session(path, names, provider, data)
        self._run = lambda feed: dict(zip(names, session.run(names, feed), strict=True))
        return session.provider

    def load_evaluator(self, path: Path, data: Path, names: list[str]) -> None:
        import onnx
        from onnx.reference import ReferenceEvaluator

        self.unload()
        model = onnx.load(path, load_external_data=False)
        onnx.load_external_data_for_model(model, str(data))
        evaluator = ReferenceEvaluator(model)
        self._run = lambda feed: {
            name: np.asarray(item) if isinstance(item, np.generic) else item
            for name, item in zip(names, evaluator.run(names, feed), strict=True)
        }

    def load_built(
        self, name: str, plugins: list[Path], mode: bytes, folder: Path, ports: Any, inner: Any
    ) -> None:
        """Call `Target.load`, or the pickled `RunMode.load` in `mode` if there is one."""
        from irconv.core.host import user_code

        self.unload()
        loader = _loader(name, plugins)
        with user_code.searching(folder):  # an edited model.py may import its neighbours
            if mode:
                self._run = pickle.loads(mode)(folder, inner)
            else:
                self._run = loader.load(folder, *ports, inner)

    def load_trainee(self, name: str, plugin_files: list[Path], folder: Path) -> Any:
        """Load the files for training. Returns their framework and weights, or None."""
        from irconv.core.host import user_code
        from irconv.frontends import trainees

        self.unload()
        with user_code.searching(folder):
            if (loaded := _loader(name, plugin_files).load_to_train(folder)) is None:
                return None
        self._trainee = trainees.identify(*loaded)
        return self._trainee.framework, self._trainee.weights()

    def step(self, plan: Any) -> Any:
        return self._trainee.step(plan)

    def not_finite(self, plan: Any) -> tuple[bool, list[str]]:
        """Whether an output holds NaN or infinity, and the weights whose gradient does."""
        step = self.step(plan)
        names = [name for name, x in step.gradients.items() if not np.isfinite(x).all()]
        return not all(np.isfinite(y).all() for y in step.outputs), names

    def save_from_source(self, folder: Path, file: str) -> None:
        """Replace a saved model by the one that the folder's `model.py` loads."""
        from irconv.backends.runners import model_file
        from irconv.core.host import user_code

        with user_code.searching(folder):
            model_file.run(folder).load().save(folder / file)

    def run(self, feed: Any) -> Any:
        assert self._run is not None
        return self._run(feed)

    def measure(self, feed: Any, names: list[str], watched: list[str]) -> Any:
        """The named tensors, and the size, least and greatest value of the watched ones."""
        tensors = self.run(feed)
        arrays = {name: tensors[name] for name in watched if np.size(tensors[name])}
        stats = {name: (x.size, float(x.min()), float(x.max())) for name, x in arrays.items()}
        return {name: tensors[name] for name in names}, stats

    def unload(self) -> None:
        self._run = self._trainee = None


def _loader(name: str, plugin_files: list[Path]) -> Any:
    from irconv import backends

    if name in backends.NAMES:
        return backends.loader(name)
    from irconv import plugins

    with plugins.loaded(plugin_files):
        return backends.target(name)


def _listen(stream: BinaryIO, requests: queue.SimpleQueue[Any]) -> None:
    """Queue the requests. Exit when the stream ends, which it does however the parent dies."""
    try:
        while True:
            requests.put(pickle.load(stream))
    finally:
        os._exit(0)


def _described(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if _is_written(Path(frame.filename))]
    place = f"model.py, line {lines[-1]}: " if lines else ""
    return f"{place}{type(error).__name__}: {error}"


def _is_written(path: Path) -> bool:
    """Whether this is a built `model.py`. Frameworks have files of that name too."""
    return path.name == "model.py" and path.with_name("provenance.json").exists()


def _import(target: str, modules: list[str]) -> None:
    gc.disable()  # imports make next to no garbage, and looking for it takes a fifth of their time
    with contextlib.suppress(Exception):  # the request that needs a module reports its error
        for name in (*modules, *(_loader(target, []).run_modules if target else ())):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def main(target: str, modules: list[str]) -> None:
    """Import the modules, then answer requests until the parent ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a framework prints must not land among the answers
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    stream = os.fdopen(os.dup(0), "rb")
    threading.Thread(target=_listen, args=(stream, requests), daemon=True).start()
    _import(target, modules)
    sys.dont_write_bytecode = True  # no __pycache__ among the written files
    host = Host()
    while True:
        folder, method, arguments = requests.get()
        with contextlib.suppress(OSError):
            os.chdir(folder)  # the last one may be deleted by now, and then MKL aborts as it loads
        try:
            answer = True, getattr(host, method)(*arguments)
        except Exception as error:
            answer = False, _described(error)
        pickle.dump(answer, answers, protocol=5)
        answers.flush()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
