"""The models that are measured, with seeded weights. A framework is imported only for its own."""

from __future__ import annotations

from pathlib import Path
from typing import Any

TORCH_MODELS = {"resnet50": "ResNet50", "vit_base": "VisionTransformer"}
KERAS_MODELS = {"mobilenet_v2": "MobileNetV2", "densenet121": "DenseNet121"}
SIDE = 224  # of an image

# A normalisation starts with ones and zeros, which a compiler would drop. Trained ones differ.
_AROUND_ONE, _AROUND_ZERO = (0.5, 1.5), (-0.2, 0.2)


def torch_model(name: str) -> Any:
    import torch

    from benchmarks import networks

    torch.manual_seed(0)
    model = getattr(networks, TORCH_MODELS[name])().eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.LayerNorm):
            for key, tensor in layer.state_dict().items():
                if tensor.is_floating_point():
                    is_scale = key in ("weight", "running_var")
                    tensor.uniform_(*(_AROUND_ONE if is_scale else _AROUND_ZERO))
    return model


def keras_model(name: str) -> Any:
    import keras

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, KERAS_MODELS[name])(
        weights=None, classifier_activation=None
    )
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            for weight in layer.weights:
                is_scale = weight.name in ("gamma", "moving_variance")
                bounds = _AROUND_ONE if is_scale else _AROUND_ZERO
                weight.assign(keras.random.uniform(weight.shape, *bounds))
    return model


def onnx_file(name: str, folder: Path) -> Path:
    """A PyTorch model as its exporter writes it by default, in one file, with a free batch size."""
    if not (path := folder / f"{name}.onnx").exists():
        import torch

        torch.onnx.export(
            torch_model(name),
            (torch.zeros(2, 3, SIDE, SIDE),),
            path,
            dynamic_shapes=({0: "batch"},),
            external_data=False,
            verbose=False,
        )
    return path
