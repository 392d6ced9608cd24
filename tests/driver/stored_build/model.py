"""Converted from net.onnx.

Input features: float32 (N, 2)
Output y: float32 (N, 2)
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.zeros(2))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return F.relu(features * self.w)


def load() -> Model:
    """The model with its weights, in eval mode."""
    model = Model()
    model.load_state_dict(load_file(Path(__file__).with_name("weights.safetensors")))
    return model.eval()
