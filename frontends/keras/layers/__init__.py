"""Keras's stock layers as ONNX, one module for each family. Importing them fills the table."""

from irconv.frontends.keras.layers import (  # noqa: F401
    activations,
    attention,
    augmentation,
    convolutions,
    core,
    indexing,
    lookups,
    merging,
    noise,
    normalisation,
    operations,
    recurrent,
    reshaping,
    resizing,
)
