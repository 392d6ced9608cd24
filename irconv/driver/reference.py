"""Gives a verifier what it compares against: the imported graph, and the source's framework."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import onnx_ir as ir

from irconv.driver.load import Importer
from irconv.driver.plugin_operators import Definitions

if TYPE_CHECKING:
    from irconv.verification import Verifier


def start(
    verifier: Verifier | None, importer: Importer, entered: ir.Model, lift: bool
) -> Definitions:
    """Set the reference, which then runs while the passes do. `lift` lifts `entered` in place."""
    definitions = Definitions(entered)
    step = functools.partial(importer.lift, entered) if lift else None
    if verifier is not None:
        verifier.set_reference(definitions.reference, importer.original, importer.changed_by, step)
    elif step is not None:
        step()
    return definitions
