"""Keras's stock layers as ONNX, one module for each family. Importing them fills the table."""

from irconv.frontends.keras.layers import (
    activations,
    attention,
    augmentation,
    convolutions,
    core,
    merging,
    noise,
    normalisation,
    recurrent,
    reshaping,
    resizing,
)

__all__ = [
    "activations",
    "attention",
    "augmentation",
    "convolutions",
    "core",
    "merging",
    "noise",
    "normalisation",
    "recurrent",
    "reshaping",
    "resizing",
]
