"""Wraps a built model so that it trains by the same code as a source in its framework."""

from __future__ import annotations

from typing import Any

from irconv.core.interfaces.trainee import Trainee
from irconv.frontends.keras.versions import derives_from


def identify(model: Any, weights: dict[str, Any]) -> Trainee:
    """Make a `Trainee` of what `Target.load_to_train` returns."""
    if derives_from(model, "Model"):  # first, as on its torch back end it is a Module too
        from irconv.frontends.keras.training.trainee import KerasTrainee

        return KerasTrainee(model, weights)
    from irconv.frontends.pytorch.verification.trainee import TorchTrainee

    return TorchTrainee(model)
