"""Built files take their steps of training by the same code as a source in their framework."""

from __future__ import annotations

from typing import Any

from irconv.core.interfaces.trainee import Trainee
from irconv.frontends.keras.versions import derives_from


def identify(model: Any, weights: dict[str, Any]) -> Trainee:
    """Of what `Target.load_to_train` gives."""
    if derives_from(model, "Model"):  # first, as on its torch back end it is a Module too
        from irconv.frontends.keras.training.trainee import KerasTrainee

        return KerasTrainee(model, weights)
    from irconv.frontends.pytorch.verification.trainee import TorchTrainee

    return TorchTrainee(model)
