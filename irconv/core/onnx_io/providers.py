"""The names of onnxruntime's providers, for processes that need not import it."""

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
