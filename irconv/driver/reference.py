"""Gives a verifier what it compares against: the imported graph, and the source's framework."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from irconv.driver.load import Importer
from irconv.driver.plugin_operators import Definitions

if TYPE_CHECKING:
    from irconv.verification import Verifier


def start(verifier: Verifier | None, importer: Importer, entered: ir.Model) -> Definitions:
    """Call it before the model is lifted. The reference then runs while the passes do."""
    definitions = Definitions(entered)
    if verifier is not None:
        verifier.set_reference(definitions.reference, importer.original, importer.has_edit)
    return definitions
