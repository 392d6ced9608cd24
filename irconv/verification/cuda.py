"""Why onnxruntime's CUDA provider does not work here, and what to do about it."""

from __future__ import annotations

import importlib.metadata
import re

_PACKAGES = ("onnxruntime", "onnxruntime-gpu")
_SWAP = (
    "run `pip uninstall onnxruntime onnxruntime-gpu` and "
    '`pip install "onnxruntime-gpu[cuda,cudnn]"`'
)
_BOTH = (
    "Both onnxruntime and onnxruntime-gpu are installed, and each overwrites the other's files. "
    f"To keep only the second, {_SWAP}."
)


def installed() -> list[str]:
    return [name for name in _PACKAGES if list(importlib.metadata.distributions(name=name))]


def cause(error: Exception, printed: str) -> str:
    """Why CUDA failed. onnxruntime names a missing library only in its log, `printed`."""
    if missing := re.findall(r"Failed to load library .* with error: (.*)", printed):
        return f"onnxruntime cannot load a CUDA library: {missing[-1].strip()}"
    if failure := re.search(r"CUDA failure \d+: [^;]*[^; ]", str(error)):
        return failure[0]
    return str(error).removeprefix("RuntimeError: ").rstrip(".")


def advice() -> str:
    """What to install, given the packages that are there."""
    packages = installed()
    if len(packages) > 1:
        return _BOTH
    if "onnxruntime-gpu" in packages:
        return (
            "It needs an NVIDIA GPU and driver that `nvidia-smi` shows, and the libraries of "
            '`pip install "onnxruntime-gpu[cuda,cudnn]"`.'
        )
    return f"On a machine with an NVIDIA GPU, {_SWAP}."


def notes(failure: str | None) -> list[str]:
    """Warn about CUDA only if onnxruntime-gpu is installed."""
    packages = installed()
    if "onnxruntime-gpu" not in packages:
        return []
    fallback = [f"The source did not run on CUDA: {failure}."] if failure else []
    return [*fallback, _BOTH] if len(packages) > 1 else fallback
