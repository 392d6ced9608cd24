"""Trains a small CNN on scikit-learn's digits, and converts it to PyTorch, Keras and TensorFlow.

    python examples/digits.py [FOLDER]

Each result is loaded as a user would load it, and scored on digits that training did not see.
"""

from __future__ import annotations

import os
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import irconv

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def train(images: np.ndarray, labels: np.ndarray) -> nn.Module:
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    x, y = torch.from_numpy(images), torch.from_numpy(labels)
    optimiser = torch.optim.Adam(network.parameters(), lr=3e-3)
    for _ in range(8):
        for batch in torch.randperm(len(x)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(x[batch]), y[batch]).backward()
            optimiser.step()
    return network.eval()


def export(network: nn.Module, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # this exporter is old, but needs no onnxscript
        torch.onnx.export(
            network,
            (torch.zeros(2, 1, 8, 8),),
            path,
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes={"image": {0: "N"}, "logits": {0: "N"}},
            dynamo=False,
        )


def run_torch(report: irconv.Report, images: np.ndarray) -> np.ndarray:
    model = runpy.run_path(str(report.folder / "model.py"))["load"]()
    return model(torch.from_numpy(images)).detach().numpy()


def run_keras(report: irconv.Report, images: np.ndarray) -> np.ndarray:
    import keras

    return keras.saving.load_model(report.folder / "model.keras").predict(images, verbose=0)


def run_tf(report: irconv.Report, images: np.ndarray) -> np.ndarray:
    import tensorflow as tf

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        frozen = tf.compat.v1.GraphDef.FromString((report.folder / "model.pb").read_bytes())
        tf.import_graph_def(frozen, name="")
        return session.run(report.outputs[0].name, {report.inputs[0].name: images})


def main(folder: Path) -> None:
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    seen, unseen, seen_labels, labels = train_test_split(images, digits.target, random_state=0)
    network = train(seen, seen_labels)
    folder.mkdir(parents=True, exist_ok=True)
    export(network, source := folder / "digits.onnx")
    answers = network(torch.from_numpy(unseen)).argmax(1).numpy()
    print(f"source  accuracy {np.mean(answers == labels):.2%}  {source}")

    for target, run in (("torch", run_torch), ("keras", run_keras), ("tf", run_tf)):
        report = irconv.build(source, target=target, output=folder / target)
        perm = report.inputs[0].perm  # Keras and TensorFlow take their images channels last
        built = run(report, unseen.transpose(perm) if perm else unseen).argmax(1)
        error = f"largest error {report.verification.max_error:.1e}"
        print(f"{target:7} accuracy {np.mean(built == labels):.2%}  {report.folder}, {error}")
        if not np.array_equal(built, answers):
            sys.exit(f"The {target} model answers differently from the source.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo"))
