"""The source in its own framework: what the imported graph and the written files answer to."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from irconv.core.interfaces.source import Source
from irconv.verification.graph_runtime import Tensors
from irconv.verification.inputs.values import Feed
from irconv.verification.workers import ChildError, first_line


class InputsRejected(ChildError):
    """The source's own code raised an error on some inputs."""


class PortsUnreachable(Exception):
    """The framework cannot run the source between these inputs and outputs."""


class Framework:
    """It runs in this process, where the front end has loaded it already."""

    def __init__(self, source: Source, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.source, self.name = source, str(source.framework)
        self._inputs, self._outputs = inputs, list(dict.fromkeys(outputs))

    def run(self, feed: Feed) -> Tensors:
        copies = {name: array.copy() for name, array in zip(self._inputs, feed, strict=True)}
        try:
            with np.errstate(all="ignore"):
                results = self.source.run(copies, self._outputs)
        except Exception as error:
            cause = first_line(error)[:200]
            raise InputsRejected(f"{self.name} raises {type(error).__name__}: {cause}") from error
        if results is None:
            raise PortsUnreachable
        return dict(zip(self._outputs, map(np.asarray, results), strict=True))
