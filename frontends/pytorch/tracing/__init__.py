"""Traces a module with `torch.export` and translates it to ONNX. `convert` runs the steps."""
