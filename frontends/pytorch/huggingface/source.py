"""A `transformers` model behind the interface of a front end. Frameworks are imported on use."""

from __future__ import annotations

import abc
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from irconv.core.constraints import Constraints
from irconv.core.errors import InapplicableOption, SourceError
from irconv.core.graph import present, subgraphs, walk
from irconv.core.interfaces.source import DATA_INPUTS, Reading, Source
from irconv.core.wording import listed
from irconv.frontends.pytorch.huggingface import folders
from irconv.frontends.pytorch.source import TorchObject, TorchSource

if TYPE_CHECKING:
    from torch import nn

    from irconv.frontends.pytorch.importer import ImportedModel


def identify(given: object, reading: Reading) -> Source | None:
    """Recognise a Hugging Face folder or a live `transformers` model, or return None."""
    if isinstance(given, Path):
        return HubFolder(folder, reading) if (folder := folders.find(given)) else None
    return HubObject(given, reading) if is_transformers_model(given) else None


def is_transformers_model(item: object) -> bool:
    """Whether it is a live `transformers` model. Whoever holds one has imported the library."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(item, library.PreTrainedModel)


class _HubSource(TorchSource):
    """Traces the model between its task's usual ports."""

    reads_kv_cache = True
    _processors = folders.Processors()
    _left_out: Sequence[str] = ()  # the notes on inputs that are not among the usual ones

    @abc.abstractmethod
    def _model(self) -> nn.Module:
        """Return a private `transformers` model, on the CPU."""

    def _load(self) -> nn.Module:
        model = self._model().eval()
        from irconv.frontends.pytorch.huggingface import loading, outputs

        loading.use_plain_attention(model)
        if not self._reading.kv_cache:
            outputs.drop_caches(model, self._reading.output_tensors)
        return model

    def _import(self) -> ImportedModel:
        model: Any = self._runnable
        from irconv.frontends.pytorch.huggingface import cache, ports
        from irconv.frontends.pytorch.ports import samples

        if self._reading.kv_cache:
            return cache.import_decoder(model, self._reading)
        named = []  # by --data
        if not self._reading.inputs:
            named = samples.names(model, self._reading, samples.read(self._reading))
            self._reading = replace(self._reading, inputs=named)
        inputs = ports.inputs(model, self._reading, self._processors)
        if not self._reading.inputs:
            self._left_out = ports.notes(model, inputs)
        self._reading = replace(self._reading, inputs=inputs)
        imported = super()._import()
        Constraints.of(imported.model).tied |= ports.tied_sizes(imported.model)
        imported.notes = [*imported.notes, *self._left_out]
        if named:
            imported.model.meta.setdefault(DATA_INPUTS, inputs)
        return imported


class HubObject(_HubSource, TorchObject):
    """A live `transformers` model."""

    def _model(self) -> nn.Module:
        return TorchObject._load(self)  # type: ignore[return-value]


class HubFolder(_HubSource):
    """A folder with `config.json` and its weights."""

    def __init__(self, folder: folders.Folder, reading: Reading) -> None:
        if reading.weights is not None:
            raise InapplicableOption(
                "--weights: a Hugging Face folder has its own weights.", option="weights"
            )
        super().__init__(folder.title, folder.files(), reading)
        self._folder, self._processors = folder, folder.processors()

    def _model(self) -> nn.Module:
        from irconv.frontends.pytorch.huggingface import loading

        self._loaded = loading.load(self._folder, self._reading)
        self.files += loading.code_files(self._folder, self._loaded.model)
        return self._loaded.model

    def _import(self) -> ImportedModel:
        imported = super()._import()
        self._refuse_missing(imported.model.graph)
        if unused := self._loaded.unused:
            kind = type(self._loaded.model).__name__
            imported.notes.append(f"{kind} does not use the folder's {listed(unused)}.")
        if later := self._folder.later_modules():
            imported.notes.append(
                f"This is the folder's transformer alone. sentence-transformers follows it with "
                f"{listed(later)}, which the build leaves out. See docs/hugging-face.md."
            )
        return imported

    def weights(self) -> dict[str, np.ndarray]:
        arrays = super().weights()
        return {name: x for name, x in arrays.items() if name not in self._loaded.missing}

    def _refuse_missing(self, graph: ir.Graph) -> None:
        """A weight may be missing only if nothing that is built holds it."""
        asked = self._reading.output_tensors
        values = ir.convenience.create_value_mapping(graph)
        wanted = [values[name] for name in asked if name in values] if asked else graph.outputs
        missing = self._loaded.missing
        needed = missing if self._reading.training else _read_by(wanted, missing)
        if not needed:
            return
        advice = "Fetch the whole model, or name its class with --argument architectures=CLASS."
        whole = [str(value.name) for value in graph.outputs if not _read_by([value], missing)]
        if whole and not self._reading.training:
            advice = (
                f"These outputs do not need them: --output-tensor {' --output-tensor '.join(whole)}"
            )
        raise SourceError(
            f"{self._folder.path} lacks weights of its {type(self._loaded.model).__name__}, which "
            f"would be left as it initialises them: {listed(needed, 10)}.\n{advice}"
        )


def _read_by(outputs: Sequence[ir.Value], weights: Sequence[str]) -> list[str]:
    """Those of the weights that these outputs are computed from."""
    pending, seen = list(outputs) if weights else [], set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if (node := value.producer()) is not None:
                nodes = node, *(inner for body in subgraphs(node) for inner in walk(body))
                pending += [x for part in nodes for x in present(part)]
    names = {value.name for value in seen}
    return [name for name in weights if name in names]
