"""The interface of a front end."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.files.user_data import Data
from irconv.core.interfaces.trainee import NoTraining, Trainee
from irconv.core.onnx_io.stored_weights import stored_weights
from irconv.core.training import Dropped

# A key of `model.meta`, for a front end that applies `--input` itself: the source's own shapes of
# those inputs, by name. The importer needs them to free a batch that the graph has baked in.
OWN_SHAPES = "own_shapes"
# A key of `model.meta`, for a source that keeps state between calls: the name of the output with
# each state's new value, by the name of its input. These ports need no --input or --output-tensor.
STATE_PORTS = "state_ports"
# A key of `model.meta`: the names in `--fix` that are no tensors, and that `lower` has applied.
PYTHON_VALUES = "python_values"
# A key of `model.meta`: the `--input`s, if `lower` has taken some of their parts from `--data`.
DATA_INPUTS = "data_inputs"


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options that bear on how a source is read. `irconv.build` describes each."""

    inputs: Sequence[str] = ()
    output_tensors: Sequence[str] = ()
    fix: Mapping[str, Any] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    weights: Path | None = None
    data: Data | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    custom_objects: Mapping[str, Any] = field(default_factory=dict)
    trust: bool = False
    assume: Sequence[str] = ()
    signature: str | None = None
    precision: str | None = None  # a front end may go to float32 itself; the driver does the rest
    kv_cache: bool = False
    trainable: bool = False
    training: bool = False  # whether to mark what the source does in training; see `training`


class Source(abc.ABC):
    """A model in some format. Constructing one is cheap; `lower` does the work."""

    title: str  # such as its file's name; any text
    files: list[Path]  # which a build must leave alone; `lower` adds those that it comes upon
    weight_files: Sequence[Path] = ()  # those behind `--weights`, such as the shards in a folder
    framework: str | None = None  # what `run` runs it in; None for ONNX itself
    selects_ports = False  # whether `lower` has applied `inputs`, `output_tensors` and `fix`
    reads_kv_cache = False  # whether `lower` heeds `kv_cache`
    uncut_graph: ir.Model | None = None  # kept by the driver before it cuts or edits the graph
    notes: Sequence[str] = ()  # from `lower`: where the graph falls short of the source

    @abc.abstractmethod
    def lower(self) -> ir.Model:
        """Convert to a new ONNX model of opset 7 or newer, or raise a `SourceError`."""

    def float_dtype(self) -> str | None:
        """The dtype that the model computes in, if that is known long before `lower` ends."""
        return None

    def run(
        self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        """Run the source in its own framework, for inference, by the names that `lower` gave.

        None if the framework cannot be given these inputs or asked for these outputs.
        """
        return None

    def trainee(
        self, inputs: Sequence[str], outputs: Sequence[str], dropped: Sequence[Dropped]
    ) -> Trainee:
        """Internal: the source in training mode between these ports, or a `NoTraining`."""
        raise NoTraining("the source is a graph that has no training mode")

    def weights(self) -> dict[str, np.ndarray]:
        """The model's own weights, under its names and in its axes, without training state."""
        return stored_weights(self.lower())
