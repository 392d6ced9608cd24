"""Runs a file in LiteRT's interpreter, with its default delegate, as users do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from irconv.backends.tflite import flatbuffer
from irconv.core.interfaces.target import Place, Runner

_RANDOM = schema.BuiltinOperator.RANDOM_UNIFORM, schema.BuiltinOperator.RANDOM_STANDARD_NORMAL


class Session:
    """Gives each output of the main subgraph, whether or not the signature has it."""

    def __init__(self, contents: bytes) -> None:
        self._interpreter = Interpreter(model_content=contents)
        self._call = self._interpreter.get_signature_runner(flatbuffer.SIGNATURE)
        self.names = [port["name"] for port in self._interpreter.get_output_details()]
        self.ports: dict[str, np.ndarray] = {}  # the last results, by the signature's keys

    def run(self, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Quantised tensors come as the floats that they stand for."""
        self.ports = self._call(**{name: np.array(x, order="C") for name, x in feed.items()})
        return list(map(self._real, self._interpreter.get_output_details()))

    def _real(self, details: Mapping[str, Any]) -> np.ndarray:
        if not details["shape"].all():  # it cannot hand out an empty tensor
            return np.zeros(details["shape"], details["dtype"])
        held, (scale, zero) = (
            self._interpreter.get_tensor(details["index"]),
            details["quantization"],
        )
        return (held.astype(np.float32) - zero) * np.float32(scale) if scale else np.asarray(held)


def runner(
    contents: bytes, inputs: Sequence[str], outputs: Sequence[str], inner: Mapping[str, Place]
) -> Runner:
    """The outputs come from the file as it is, and inner tensors from a copy that returns them."""
    shipped = watching = Session(contents)
    if inner:
        model = schema.ModelT.InitFromPackedBuf(contents, 0)
        main, names = model.subgraphs[0], {place[0].encode() for place in inner.values()}
        added = (i for i, x in enumerate(main.tensors) if x.name in names)
        main.outputs = list(dict.fromkeys([*map(int, main.outputs), *added]))
        watching = Session(flatbuffer.to_bytes(model, len(contents)))
        if any(code.builtinCode in _RANDOM for code in model.operatorCodes):
            shipped = watching  # two runs would draw different numbers

    def run(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        feed = dict(zip(inputs, arrays, strict=True))
        seen = dict(zip(watching.names, watching.run(feed), strict=True))
        if shipped is not watching:
            shipped.run(feed)
        found = {key: at(place, seen) for key, place in inner.items() if place[0] in seen}
        return [np.asarray(shipped.ports[name]) for name in outputs], found

    return run


def at(place: Place, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    """The source's tensor at a place."""
    name, *grid = place
    return np.rint(tensors[name] / grid[0]) + grid[1] if grid else tensors[name]
