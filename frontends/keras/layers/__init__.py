"""Keras's stock layers as ONNX, one module for each family. Importing them fills the table."""

from irconv.frontends.keras.layers import (
    activations,
    attention,
    convolutions,
    core,
    merging,
    normalisation,
    recurrent,
    reshaping,
    resizing,
)

__all__ = [
    "activations",
    "attention",
    "convolutions",
    "core",
    "merging",
    "normalisation",
    "recurrent",
    "reshaping",
    "resizing",
]
