"""Replaces Keras 2's CuDNNLSTM and CuDNNGRU, which run only on a GPU, by the plain layers."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from irconv.core.errors import UnsupportedError
from irconv.frontends.keras import internals, isolation, versions

_GATES = {"activation": "tanh", "recurrent_activation": "sigmoid"}
_SETTINGS = {"CuDNNLSTM": _GATES, "CuDNNGRU": _GATES | {"reset_after": True}}


def without_cudnn(model: Any, custom_objects: Mapping[str, Any]) -> Any:
    """A copy of the model with plain layers, or the model itself if it has no CuDNN layer."""
    layers = internals.all_layers(model)
    if not (found := [layer for layer in layers if versions.stock_name(layer) in _SETTINGS]):
        return model
    own = {type(x).__name__: type(x) for x in layers if not versions.is_stock(type(x))}
    with (
        isolation.process_unchanged(versions.KERAS_2) as keras,
        internals.safe_mode_of_keras_2(False),  # the model's code is already loaded
        tempfile.TemporaryDirectory() as folder,
    ):
        try:
            config = json.dumps(json.loads(model.to_json(), object_hook=_plain))
            twin = keras.module.models.model_from_json(config, own | dict(custom_objects))
            # Keras rearranges cuDNN's weights only as it reads this format.
            model.save_weights(path := str(Path(folder, "model.h5")))
            twin.load_weights(path)
        except MemoryError:
            raise
        except Exception as error:  # a layer's own code may raise anything
            raise UnsupportedError(
                f"The layer {found[0].name!r} runs only on a GPU, and the model cannot be rebuilt "
                f"without it: {' '.join(str(error).split())[:300]}\nMake the model with LSTM or "
                "GRU(reset_after=True), and load its weights from an .h5 file."
            ) from error
    return twin


def _plain(item: dict[str, Any]) -> dict[str, Any]:
    if (kind := str(item.get("class_name"))) not in _SETTINGS:
        return item
    plain = {"class_name": kind.removeprefix("CuDNN"), "config": item["config"] | _SETTINGS[kind]}
    return item | plain | ({"module": "keras.layers"} if "module" in item else {})
