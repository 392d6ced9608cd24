"""PyTorch as a source."""
