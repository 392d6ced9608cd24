"""The interface of a front end."""

from __future__ import annotations

import abc
from pathlib import Path

import onnx_ir as ir


class Source(abc.ABC):
    """A model in some format. Making one is quick; the work is in `lower`."""

    title: str  # such as its file's name; any text
    files: list[Path]  # which a build must leave alone; `lower` adds those that it comes upon

    @abc.abstractmethod
    def lower(self) -> ir.Model:
        """A valid model of opset 7 or newer that the caller may change, or a `SourceError`."""
