"""Imports models that `torch.ao.quantization` converted. `twin` makes one that can be traced."""
