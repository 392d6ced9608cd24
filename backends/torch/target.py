"""Writes and loads the files of the `torch` target. Writing them needs no PyTorch."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.backends.printer import source_file
from irconv.backends.torch import weights_file
from irconv.backends.torch.printer import TABLE, Module
from irconv.core.ports import ports
from irconv.core.target import Emitted, Place, Runner, Target

WEIGHTS = "weights.safetensors"
_IMPORTS = (
    {"itertools": "import itertools", "Path": "from pathlib import Path"},
    {
        "torch": "import torch",
        "F": "import torch.nn.functional as F",
        **dict.fromkeys(["load_file", "load_model"], "from safetensors.torch import {}"),
        "nn": "from torch import nn",
    },
)
_PATH = f'Path(__file__).with_name("{WEIGHTS}")'
_LOAD = '''
def load() -> Model:
    """The model with its weights, in eval mode."""
    model = Model()
    {}
    return model.eval()
'''


class TorchTarget(Target):
    name = "torch"
    layout = "first"
    table = TABLE
    extra = "torch"
    run_modules = ("torch",)

    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
        emitted, module = Emitted(*ports(model)), Module()
        graph = model.graph
        module.method("forward", graph, graph.inputs, [port.name for port in emitted.inputs])
        members = "".join(f"\n    self.{name} = {code}" for name, code in module.members.items())
        methods = [
            f"def __init__(self) -> None:\n    super().__init__(){members}",
            *module.methods[::-1],
        ]
        definition = "class Model(nn.Module):\n" + textwrap.indent("\n\n".join(methods), "    ")
        fill = (
            f"load_model(model, {_PATH})"
            if module.has_ties
            else f"model.load_state_dict(load_file({_PATH}))"
        )
        module.file.write(folder, title, _IMPORTS, [definition, _LOAD.format(fill)], emitted)
        for key, weight in module.weights.items():
            emitted.store(key, weight)
        weights_file.save(module.weights, folder / WEIGHTS)
        return emitted

    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, Place],
    ) -> Runner:
        seen: dict[str, np.ndarray] = {}

        def keep(key: str, tensor: Any) -> None:
            seen[key] = tensor.numpy(force=True).copy()

        return runner(source_file.run(folder, inner, keep).load(), seen)

    def usage(self, folder: Path, emitted: Emitted) -> str:
        return f"import model; net = model.load()  # with {str(folder)!r} on the path"


def runner(net: Any, seen: dict[str, np.ndarray]) -> Runner:
    """`seen` is where a call of `net` leaves its inner tensors."""
    import torch

    def run(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        seen.clear()
        with torch.no_grad():
            results = net(*(torch.from_numpy(np.array(x, order="C")) for x in arrays))
        results = results if isinstance(results, tuple) else (results,)
        return [y.numpy(force=True) for y in results], dict(seen)

    return run
