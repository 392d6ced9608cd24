"""Loads and runs the files of the `torch` target."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from irconv.backends.runners import model_file
from irconv.core.host import patching

if TYPE_CHECKING:
    from irconv.core.interfaces.target import Place, Runner

run_modules = ("torch",)


def load(
    folder: Path, inputs: Sequence[str], outputs: Sequence[str], inner: Mapping[str, Place]
) -> Runner:
    """As `Target.load`."""
    return _load("cpu", folder, inner)


def load_on(device: str, folder: Path, inner: Mapping[str, Place]) -> Runner:
    """Load the files on a GPU, in full precision."""
    import torch

    # TF32, which cuDNN uses by default, alone errs by 1e-3.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return _load(device, folder, inner)


def _load(device: str, folder: Path, inner: Mapping[str, Place]) -> Runner:
    seen: dict[str, np.ndarray] = {}

    def keep(key: str, tensor: Any) -> None:
        seen[key] = _array(tensor).copy()

    def keep_first(key: str, layer: Any, arguments: Any, result: Any) -> None:
        if key not in seen:
            keep(key, result)

    with _quick_start_values():
        net = model_file.run(folder, inner, keep).load().to(device)
    layers = dict(net.named_modules(remove_duplicate=False))
    for key, place in inner.items():
        if (layer := layers.get(place.get("layer"))) is not None:
            layer.register_forward_hook(functools.partial(keep_first, key))
    return runner(net, seen, device)


def load_to_train(folder: Path) -> tuple[Any, dict[str, Any]]:
    """As `Target.load_to_train`."""
    return model_file.run(folder).load(), {}


def load_to_generate(folder: Path, inner: Mapping[str, Place]) -> Runner:
    """A runner that takes prompts, their mask and a number of tokens, and calls `generate`."""
    import torch

    net = model_file.run(folder).load()

    def run(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        ids, mask, count = (torch.from_numpy(np.array(x, order="C")) for x in arrays)
        return [net.generate(ids, max_new_tokens=int(count), attention_mask=mask).numpy()], {}

    return run


def _quick_start_values() -> contextlib.AbstractContextManager[Any]:
    """Drawing a layer's random weights takes longer than loading those that replace them."""
    from torch.nn import init

    return patching.replaced(init, "kaiming_uniform_", lambda x, *_, **__: init.constant_(x, 0.01))


def _tensor(array: np.ndarray) -> Any:
    """PyTorch exchanges no bfloat16 with NumPy, so that goes by way of float32."""
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return _tensor(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(array, order="C"))


def _array(tensor: Any) -> np.ndarray:
    import torch

    if tensor.dtype == torch.bfloat16:
        return _array(tensor.float()).astype(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def runner(net: Any, seen: dict[str, np.ndarray], device: str = "cpu") -> Runner:
    """Wrap a module as a `Runner`. A call of `net` must leave its watched tensors in `seen`."""
    import torch

    def run(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        seen.clear()
        with torch.no_grad():
            results = net(*(_tensor(x).to(device) for x in arrays))
        results = results if isinstance(results, tuple) else (results,)
        return list(map(_array, results)), dict(seen)

    return run
