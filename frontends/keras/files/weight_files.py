"""Loads the file of weights that goes with an architecture in JSON."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from irconv.core.errors import SourceError, UsageError
from irconv.frontends.keras import isolation, versions
from irconv.frontends.keras.files import loading, trust, weight_checks


def suffix_for(path: Path, is_trusted: bool) -> str:
    """Check the file, and return the suffix under which Keras picks the right reader for it."""
    if not path.is_file():
        raise UsageError(f"--weights: there is no file {path}.", option="weights")
    if (suffix := loading.detect_suffix(path)) not in (".h5", ".keras"):
        raise SourceError(f"--weights {path} is not an HDF5 or .keras file, as Keras saves them.")
    with loading.refusing_damage(path), weight_checks.opened(path) as file:
        if not is_trusted:
            trust.check(path, {}, (), file is not None and weight_checks.reads_other_files(file))
        is_legacy = suffix == ".keras" or "layer_names" in file.attrs or "model_weights" in file
    return suffix if is_legacy else ".weights.h5"


def fill(model: Any, path: Path, suffix: str) -> None:
    """Load the weights. The file must have all of the model's, and no others."""
    with isolation.process_unchanged(versions.framework_of(model)):
        try:
            with loading.named_for_keras(path, suffix) as alias:
                model.load_weights(str(alias))
        except MemoryError:
            raise
        except Exception as error:  # h5py and a layer's own loader may raise anything
            cause = " ".join(str(error).split())[:400]
            raise SourceError(
                f"The weights in {path} do not fit the architecture: {cause}\n"
                "Give the file that was saved from this model."
            ) from error
    if suffix != ".h5":  # in the legacy format, Keras compares the counts itself
        weight_checks.refuse_leftovers(path, model, "Give the file that was saved from this model.")
