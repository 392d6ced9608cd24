"""Writes and loads the files of the `torch` target. Writing them needs no PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from irconv.backends import conditions
from irconv.backends.printer import definitions
from irconv.backends.printer.source_file import SourceFile
from irconv.backends.runners import pytorch
from irconv.backends.torch import generation, snippets, weights_file
from irconv.backends.torch.classes import print_classes
from irconv.backends.torch.modes import is_in_place
from irconv.backends.torch.norms import STATISTICS_MODES
from irconv.backends.torch.outlining import ClassOutliner
from irconv.backends.torch.printer import TABLE
from irconv.core import blocks, modules
from irconv.core.graph import rank, required, walk
from irconv.core.interfaces.target import BFLOAT16, Emitted, Place, RunMode, Runner, Target
from irconv.core.ports import ports
from irconv.core.training import NOISE, Kind, Training

WEIGHTS, CONSTANTS = "weights.safetensors", "constants.safetensors"
_IMPORTS = (
    {"math": "import math", "Path": "from pathlib import Path"},
    {
        "torch": "import torch",
        "F": "import torch.nn.functional as F",
        **dict.fromkeys(["load_file", "load_model"], "from safetensors.torch import {}"),
        **dict.fromkeys(["Tensor", "nn"], "from torch import {}"),
    },
)
_PATH = f'Path(__file__).with_name("{WEIGHTS}")'
_CHANNELS_LAST = ".to(memory_format=torch.channels_last)"
_STORED = f'''
def stored(name: str) -> torch.Tensor:
    """A constant that is no part of the state dict."""
    return load_file(Path(__file__).with_name("{CONSTANTS}"))[name]
'''
_LOOSE_FILL = """# A strict load takes a shared BatchNorm's count of batches for an unexpected key.
    load_model(model, {}, strict=False)"""
_LOAD = '''
def load() -> Model:
    """The model with its weights, in eval mode."""
    model = Model()
    {}
    return model{}.eval()
'''


class TorchTarget(Target):
    """Writes `model.py` and its safetensors files, and runs them in PyTorch."""

    name = "torch"
    dtypes = Target.dtypes | BFLOAT16
    layout = "first"
    table = TABLE
    checks_conditions = True
    trains = NOISE | {Kind.STOP_GRADIENT, Kind.MODE, Kind.PADDING_ROW, Kind.STEP_DROPOUT}
    trains |= {Kind.FROZEN, *STATISTICS_MODES}
    extra = "torch"
    run_modules = pytorch.run_modules
    gpu = "cuda"  # the device of its second run mode
    lists_cache = True  # whether `forward` takes a decoder's cache as `*past`
    has_blocks = keeps_state_dict = True

    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
        emitted = Emitted(*ports(model))
        required_texts = [*map(conditions.text_of, conditions.by_shapes(conditions.checks(model)))]
        file = SourceFile(required_texts, Training.of(model).dropped)
        tree = blocks.of(model, every_module=modules.keeps_keys(model))
        names = [port.name for port in emitted.inputs]
        is_channels_last = _prefers_channels_last(model)
        classes = definitions.outline_until_stable(
            tree,
            lambda: ClassOutliner(model, tree, names, is_channels_last, self.lists_cache),
            is_in_place,
        )
        (stored, ties), constants = classes.weights(), classes.context.constants
        fill = "load_model(model, {})" if ties else "model.load_state_dict(load_file({}))"
        if any(member.is_layer for key, member in classes.members() if key in ties):
            fill = _LOOSE_FILL
        parts = [
            *([_STORED] if constants else []),
            *(text for name, text in snippets.SOURCES.items() if name in classes.context.snippets),
            *print_classes(classes, ties, file, generation.methods(model)),
            _LOAD.format(fill.format(_PATH), _CHANNELS_LAST if is_channels_last else ""),
        ]
        file.write(folder, title, _IMPORTS, parts, emitted)
        for key, weight in stored.items():
            emitted.store(key, weight)
        weights_file.save(stored, folder / WEIGHTS)
        if constants:
            weights_file.save(constants, folder / CONSTANTS)
        return emitted

    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, Place],
    ) -> Runner:
        return pytorch.load(folder, inputs, outputs, inner)

    def run_modes(self) -> Sequence[RunMode]:
        load = functools.partial(pytorch.load_on, self.gpu)
        if_wrong = "It matches on the CPU. With --device cpu, only that is checked."
        if_broken = "The built files were checked on the CPU alone"
        return [RunMode(f"on {self.gpu}", load, if_wrong, if_broken, needs_gpu=True)]

    def generation(self) -> RunMode | None:
        if_wrong = "Its forward matches the source."
        return RunMode("in generate", pytorch.load_to_generate, if_wrong, if_broken="")

    def load_to_train(self, folder: Path) -> tuple[Any, dict[str, Any]]:
        return pytorch.load_to_train(folder)

    def usage(self, folder: Path, emitted: Emitted) -> str:
        return f"import model; net = model.load()  # with {str(folder)!r} on the path"


def _prefers_channels_last(model: ir.Model) -> bool:
    """Whether to use the channels-last memory format, in which 2-D convolutions run faster.

    A trainable model keeps the default format, which every checkpoint writer accepts. So does a
    model with GroupNorm, whose channels-last kernel loses the variance when the mean is large.
    """
    if any(node.op_type == "GroupNormalization" for node in walk(model.graph)):
        return False
    convolutions = (node for node in walk(model.graph) if node.op_type.startswith("Conv"))
    count = sum(rank(required(node)) == 4 for node in convolutions)
    has_volumes = any(rank(weight) == 5 for weight in model.graph.initializers.values())
    return count > 2 and not has_volumes and not model.meta.get("trainable")
