"""Converts a Keras model to PyTorch, fine-tunes it there, and brings the weights back.

    python examples/fine_tune.py [FOLDER]

The model learns scikit-learn's digits in Keras. It is then fine-tuned on mirrored digits, with
its stem frozen.
"""

from __future__ import annotations

import os
import runpy
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import torch
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import irconv


def pretrained(images: np.ndarray, labels: np.ndarray) -> keras.Model:
    keras.utils.set_random_seed(0)
    scale = layers.Normalization(name="scale")
    scale.adapt(images)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1), name="image"),
            scale,
            layers.Conv2D(16, 3, padding="same", activation="relu", name="stem"),
            layers.Conv2D(32, 3, use_bias=False, name="conv"),
            layers.BatchNormalization(momentum=0.9, name="norm"),
            layers.ReLU(),
            layers.SpatialDropout2D(0.1),
            layers.Flatten(),
            layers.Dense(10, name="head"),
        ]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(images, labels, epochs=3, verbose=0)
    model.get_layer("stem").trainable = False
    return model


def fine_tune(net: torch.nn.Module, images: np.ndarray, labels: np.ndarray) -> None:
    torch.manual_seed(0)
    x, y = torch.from_numpy(images).movedim(-1, 1), torch.from_numpy(labels)
    optimiser = torch.optim.Adam(net.train().parameters(), lr=3e-3)
    for _ in range(3):
        for batch in torch.randperm(len(x)).split(64):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
            optimiser.step()


def main(folder: Path) -> None:
    digits = load_digits()
    images = digits.images[..., None].astype(np.float32)
    seen, unseen, seen_labels, labels = train_test_split(images, digits.target, random_state=0)
    model = pretrained(seen, seen_labels)

    def score(when: str) -> None:
        answers = np.argmax(model(unseen[:, :, ::-1]), 1)
        print(f"{when:6} accuracy {np.mean(answers == labels):.2%} on mirrored digits, in Keras")

    score("before")
    report = irconv.build(model, target="torch", output=folder, trainable=True)
    net = runpy.run_path(str(report.folder / "model.py"))["load"]()
    fine_tune(net, seen[:, :, ::-1].copy(), seen_labels)
    irconv.transfer(net, into=model, inputs=["image:Nx1x8x8"])
    score("after")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/fine_tune"))
