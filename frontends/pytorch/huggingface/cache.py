"""`--kv-cache`: imports one step of a decoder, whose keys and values go in and out as tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from irconv.core import decoding
from irconv.core.constraints import Constraints, assumed
from irconv.core.decoding import BATCH, LENGTHS, NEW, PAST, TOTAL
from irconv.core.interfaces.source import Reading
from irconv.frontends.pytorch import eager, importer
from irconv.frontends.pytorch.huggingface import cache_checks, cache_step
from irconv.frontends.pytorch.huggingface.cache_step import Step


def import_decoder(model: Any, reading: Reading) -> importer.ImportedModel:
    """Trace a step of the model. A model that such steps do not reproduce is refused."""
    allowed = Constraints(assumed(reading.assume, (BATCH, NEW, PAST, TOTAL)))
    with eager.restoring_all_rngs():
        step = cache_step.of(model)
        cache_checks.check_generation(step)
        cache_checks.check_windows(step, allowed)
    ports = {"inputs": _inputs(step), "output_tensors": decoding.output_names(len(step.slots))}
    traced = replace(reading, assume=[*reading.assume, LENGTHS.text], **ports)  # type: ignore[arg-type]
    imported = importer.import_model(step, traced)
    Constraints.of(imported.model).tied |= {BATCH, NEW}
    decoding.mark(imported.model)
    return imported


def _inputs(step: Step) -> list[str]:
    """The ports as `--input` takes them."""
    forms = [f"{BATCH}x{length}:int64" for length in (NEW, TOTAL, NEW)]
    for tensor in step.examples:
        _, heads, _, width = tensor.shape
        forms.append(f"{BATCH}x{heads}x{PAST}x{width}:{str(tensor.dtype).removeprefix('torch.')}")
    names = decoding.input_names(len(step.slots))
    return [f"{name}:{form}" for name, form in zip(names, forms, strict=True)]
