"""Writes and loads the files of the `keras` target. `model.keras` is made by running `model.py`."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.backends import conditions, npy
from irconv.backends.keras import models, noise, penalties, variables
from irconv.backends.keras.automatic_names import AutomaticNames
from irconv.backends.keras.functions import FunctionOutliner, inline_unfit_blocks
from irconv.backends.keras.ports import Ports
from irconv.backends.keras.printer import TABLE
from irconv.backends.keras.script import Script
from irconv.backends.keras.ties import Ties
from irconv.backends.printer import cache, definitions, limits
from irconv.backends.printer.source_file import SourceFile
from irconv.backends.runners import model_file
from irconv.core import blocks
from irconv.core.errors import UnsupportedError
from irconv.core.graph import array
from irconv.core.host import silence
from irconv.core.interfaces.target import BFLOAT16, Emitted, Place, RunMode, Runner, Target
from irconv.core.names import Namespace, identifier
from irconv.core.ports import ports
from irconv.core.training import Behaviour, Kind, Training

MODEL = "model.keras"
_IMPORTS = (
    {"math": "import math", "Path": "from pathlib import Path"},
    {"keras": "import keras", "ml_dtypes": "import ml_dtypes", "np": "import numpy as np"}
    | dict.fromkeys(["layers", "ops"], "from keras import {}"),
)
_LOAD = f'''
def load() -> keras.Model:
    """The model with its weights."""
    model = build()
    model.load_weights(Path(__file__).with_name("{MODEL}"))
    return model
'''


class KerasTarget(Target):
    """Writes `model.py` and `model.keras`, and runs them in Keras."""

    name = "keras"
    dtypes = Target.dtypes | BFLOAT16
    layout = "last"
    table = TABLE
    extra_passes = frozenset({"carry-biases"})
    checks_conditions = True
    trains = frozenset(Kind) - {Kind.CUMULATIVE_STATISTICS, Kind.PADDING_ROW, Kind.OTHER}
    extra = "tensorflow"
    build_modules = run_modules = ("keras",)
    has_blocks = True

    def expresses(self, behaviour: Behaviour) -> bool:
        if behaviour.kind is Kind.KERAS_LAYER:
            return noise.layer_arguments(**behaviour.settings) is not None
        if behaviour.kind in (Kind.REGULARIZER, Kind.CONSTRAINT):
            penalty = penalties.Penalty.read(behaviour.kind, behaviour.settings["config"])
            return penalty.code() is not None
        return super().expresses(behaviour)

    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
        graph, tree, automatic = model.graph, blocks.of(model), AutomaticNames()
        if not graph.inputs:
            raise UnsupportedError("A Keras model needs an input, and this one has none.")
        checks = conditions.checks(model)
        emitted = Emitted([], [])
        training = Training.of(model) if model.meta.get("trainable") else None
        ties = Ties(Training.of(model))

        def print_script() -> Script:
            script = Script(automatic, ties, training)
            emitted.inputs, emitted.outputs = (
                [dataclasses.replace(p, name=script.name(identifier(p.name, role))) for p in side]
                for side, role in zip(ports(model), ("input", "output"), strict=True)
            )
            names = [port.name for port in emitted.inputs], [port.name for port in emitted.outputs]
            code = tree.items, graph.inputs, graph.outputs
            own = Ports(*names, checks, *cache.ports(model))
            models.function(script, "build", *code, ports=own, runs_once=True)
            return script

        def print_tree() -> FunctionOutliner:
            script = print_script()
            while not ties.settle() or automatic.reserve(
                script.models.values(), script.layer_classes()
            ):
                script = print_script()
            return FunctionOutliner(script, keeps_names=training is not None)

        inline_unfit_blocks(tree)
        functions = definitions.outline_until_stable(tree, print_tree)
        script = functions.script
        file = SourceFile(
            [*map(conditions.text_of, conditions.by_shapes(checks))], Training.of(model).dropped
        )
        emitted.custom_layers = list(script.classes)
        parts = [*script.helpers, *script.classes.values(), *functions.text(file), _LOAD]
        if script.classes:  # two models' classes of one name must not replace each other
            digest = hashlib.sha256("".join(script.classes.values()).encode()).hexdigest()
            parts.insert(0, f"PACKAGE = 'model_{digest[:8]}'")
        file.write(folder, title, _IMPORTS, _with_named_limits(parts), emitted)

        _with_default_settings(lambda: _save(folder, functions, emitted))
        return emitted

    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, Place],
    ) -> Runner:
        import keras

        symbolic: dict[str, Any] = {}
        seen: dict[str, np.ndarray] = {}
        module = model_file.run(folder, inner, symbolic.__setitem__)
        net = keras.saving.load_model(folder / MODEL)
        if inner:  # the saved model has the operations that the source builds, in the same order
            rebuilt = _with_default_settings(module.build)
            saved = dict(zip(_operations(rebuilt), _operations(net), strict=True))
            for key, tensor in symbolic.items():
                operation, _, index = tensor._keras_history
                if operation in saved:
                    _watch(saved[operation], index, key, seen)

        def run(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
            seen.clear()
            # Without the flag, an augmentation layer augments.
            return _outputs(lambda x: net(x, training=False), arrays), dict(seen)

        return run

    def run_modes(self) -> Sequence[RunMode]:
        """In `predict`, the optimiser of Keras's back end may rewrite a model wrongly."""
        if_wrong = (
            "It matches when called as model(x), so the optimiser of Keras's back end changes it. "
            "Please report this. The files are safe to use with model.run_eagerly = True."
        )
        if_broken = "Call the model as model(x), since predict fails"
        load = self._load_to_predict
        return [RunMode("in predict", load, if_wrong, if_broken, has_inner_tensors=False)]

    def _load_to_predict(self, folder: Path, inner: Mapping[str, Place]) -> Runner:
        net = _load_saved(folder)
        return lambda arrays: (_outputs(net.predict_on_batch, arrays), {})

    def load_to_train(self, folder: Path) -> tuple[Any, dict[str, Any]]:
        import keras

        net = _load_saved(folder)
        layers = [x for x in _operations(net) if isinstance(x, keras.Layer)]
        layers.sort(key=lambda x: hasattr(x, "operations") or hasattr(x, "models"))  # owners first
        named = (zip(_stored_names(x), x.weights, strict=True) for x in layers)
        return net, {key: variable for pairs in named for key, variable in pairs}

    def usage(self, folder: Path, emitted: Emitted) -> str:
        line = f"net = keras.saving.load_model({str(folder / MODEL)!r})"
        first = f"import model  # from {str(folder)!r}: it registers the custom layers\n"
        return first + line if emitted.custom_layers else line


def _with_named_limits(parts: Sequence[str]) -> list[str]:
    """Put the limits of dtypes into constants. Keras saves only Python's own numbers exactly."""
    constants: dict[str, str] = {}

    def constant(element: str, side: str) -> str:
        name = f"{element}_{side}".upper()
        if element == "int64":
            constants[name] = f"{name} = np.iinfo('int64').{side}"
        else:
            module = "ml_dtypes" if element == "bfloat16" else "np"
            constants[name] = f"{name} = float({module}.finfo({element!r}).{side})"
        return name

    renamed = [limits.named(part, constant) for part in parts]
    return ["\n".join(constants.values()), *renamed] if constants else renamed


def _load_saved(folder: Path) -> Any:
    import keras

    model_file.run(folder)  # this registers the custom layers
    return keras.saving.load_model(folder / MODEL)


def _save(folder: Path, functions: FunctionOutliner, emitted: Emitted) -> None:
    """Run `model.py`, give each layer its weights, and save the model and its constants."""
    constants: dict[str, Any] = {}
    if functions.script.constants:
        np.savez(folder / variables.CONSTANTS)  # `build` reads it
    net = model_file.run(folder).build()
    for layer in _operations(net):
        if held := functions.weights.get(layer.name):
            own = list(zip(_stored_names(layer), layer.weights, strict=True))
            if type(layer).__name__ == "Normalization":
                own.pop()  # its count, which nothing reads
            for (key, variable), weight in zip(own, held, strict=True):
                values = np.asarray(array(weight), variable.dtype)
                variable.assign(values)
                emitted.store(key, weight)
                if weight in functions.script.constants:
                    constants[variable.path] = npy.storable(values)
    net.save(folder / MODEL)
    if constants:
        np.savez(folder / variables.CONSTANTS, **constants)


def _outputs(call: Callable[[Any], Any], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    import keras

    tensors = [keras.ops.convert_to_tensor(x, x.dtype.name) for x in arrays]
    results = keras.tree.flatten(call(tensors[0] if len(tensors) == 1 else tensors))
    return [np.asarray(keras.ops.convert_to_numpy(y)) for y in results]


def _watch(operation: Any, index: int, key: str, seen: dict[str, np.ndarray]) -> None:
    import keras

    original = operation.call

    def call(*arguments: Any, **keywords: Any) -> Any:
        results = original(*arguments, **keywords)
        seen[key] = np.asarray(keras.ops.convert_to_numpy(keras.tree.flatten(results)[index]))
        return results

    operation.call = call


def _operations(net: Any) -> Iterator[Any]:
    """Every operation of the model, including those of nested models."""
    for operation in net.operations:
        yield operation
        is_model = hasattr(operation, "operations")
        for inner in [operation] if is_model else getattr(operation, "models", ()):
            yield from _operations(inner)


def _with_default_settings(work: Callable[[], Any]) -> Any:
    """Run `work` with Keras's defaults, which the source leaves unsaid and a caller may change.

    It gets a thread of its own, since that is where Keras keeps the dtype policy, open scopes and
    the counters for layers' names.
    """
    from keras import config

    def quietly() -> Any:
        with silence.this_thread():
            return work()

    data_format, floatx = config.image_data_format(), config.floatx()
    config.set_image_data_format("channels_last")
    config.set_floatx("float32")
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(quietly).result()
    finally:
        config.set_image_data_format(data_format)
        config.set_floatx(floatx)


def _stored_names(layer: Any) -> list[str]:
    """A unique key for each of `layer.weights`, as `provenance.json` lists them."""
    names = Namespace()
    return [f"{layer.name}/{names.claim(variable.name)}" for variable in layer.weights]
