"""Loads a folder with `transformers`: offline, and with no code of the folder's unless trusted."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors
import torch
import transformers
from huggingface_hub import constants
from torch import nn
from transformers import modeling_utils
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter

from irconv.core.errors import SourceError, UsageError
from irconv.core.host.patching import replaced
from irconv.core.interfaces.source import Reading
from irconv.core.wording import listed
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.failures import refusing
from irconv.frontends.pytorch.huggingface import folders, outputs
from irconv.frontends.pytorch.huggingface.folders import CONFIG, Folder
from irconv.frontends.pytorch.loading.checkpoints import are_equal
from irconv.frontends.pytorch.loading.formats import Format, format_of

_LOADING_SETTINGS = ("dtype", "attn_implementation", "experts_implementation")
# These kinds of attention need a GPU or a compiler, or name a repository whose code would be run.
_KERNELS = re.compile(r"flash_attention|flex_attention|paged\||/")
_loading = threading.RLock()


@dataclass(frozen=True)
class Loaded:
    """A folder's model, and where it differs from the folder's weights."""

    model: nn.Module
    missing: list[str]  # the weights that the folder does not determine
    unused: list[str]  # the folder's weights for parts that the class lacks, such as another head


def load(folder: Folder, reading: Reading) -> Loaded:
    """Make the folder's class, with its weights mapped from their files in the stored dtype."""
    _refuse_unreadable(folder)
    if "auto_map" in reading.arguments:
        folder = Folder(folder.path, folder.config | {"auto_map": reading.arguments["auto_map"]})
    with (
        _offline(),
        eager.restoring_all_rngs(),
        refusing(f"transformers cannot load {folder.path}"),
    ):
        config = _config(folder, reading)
        kind = _model_class(folder, config, reading.trust)
        settings = {name: x for name, x in reading.arguments.items() if name in _LOADING_SETTINGS}
        if reading.precision == "float32":  # the config's dtype may be narrower than the file's
            settings.setdefault("dtype", torch.float32)
        make = functools.partial(
            kind.from_pretrained,
            folder.path,
            config=config,
            local_files_only=True,
            use_kernels=False,
            weights_only=True,
            ignore_mismatched_sizes=True,  # so that it lists them
            output_loading_info=True,
            **settings,
        )
        state = torch.get_rng_state()
        with _unmapped() if _is_rearranged(config) else contextlib.nullcontext():
            model, report = make()
        _refuse_misfits(folder, model, report)
        missing = set(report["missing_keys"])
        if not torch.equal(state, torch.get_rng_state()):
            # A class can keep weights out of the report, and still draw them at random.
            missing |= _differing(model, make()[0])
    return Loaded(model, sorted(missing), sorted(report["unexpected_keys"]))


def _differing(first: nn.Module, second: nn.Module) -> set[str]:
    def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
        return {**dict(model.named_buffers(remove_duplicate=False)), **model.state_dict()}

    others = tensors(second)
    return {name for name, x in tensors(first).items() if not are_equal(x, others[name])}


def use_plain_attention(model: Any) -> None:
    """Replace a kernel that cannot be traced, such as FlashAttention, by its definition."""
    if any(_KERNELS.search(x._attn_implementation or "") for x in outputs.configs(model)):
        model.set_attn_implementation("eager")


def code_files(folder: Folder, model: nn.Module) -> list[Path]:
    """The folder's Python files, if the model's class or config came from them."""
    is_stock = all(type(x).__module__.startswith("transformers.") for x in (model, model.config))
    return [] if is_stock else sorted(folder.path.glob("*.py"))


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """A config can name another repository, such as a backbone's, which would be fetched."""
    with _loading, replaced(constants, "HF_HUB_OFFLINE", True):
        yield


def _is_rearranged(config: Any) -> bool:
    """Whether transformers copies weights as it loads them, as it does to stack experts."""
    steps = get_checkpoint_conversion_mapping(config.model_type) or ()
    parts = filter(None, (getattr(config, name, None) for name in config.sub_configs))
    return any(isinstance(x, WeightConverter) for x in steps) or any(map(_is_rearranged, parts))


def _unmapped() -> contextlib.AbstractContextManager[None]:
    """Read safetensors files, as the pages of a mapped one would stay in memory beside a copy."""

    def opened(*placed: Any, **named: Any) -> Any:
        return safetensors.safe_open(*placed, **named | {"backend": "pread"})

    return replaced(modeling_utils, "safe_open", opened)


def _refuse_unreadable(folder: Folder) -> None:
    if (folder.path / "adapter_config.json").exists():
        raise folders.adapter_error(folder.path)
    if folder.config.get("quantization_config"):
        raise SourceError(
            f"{folder.path / CONFIG} has a quantization_config, and irconv does not read such "
            "weights.\nGive the model that it was quantised from, or save it after dequantize()."
        )
    for path in folder.weight_files():
        if format_of(path) is Format.PICKLE:
            _refuse_code(path)


def _refuse_code(pickle: Path) -> None:
    """transformers would refuse it too, but with advice that is not irconv's."""
    with contextlib.suppress(ValueError, RuntimeError, UnpicklingError):  # loading will say why
        if named := torch.serialization.get_unsafe_globals_in_checkpoint(pickle):
            raise SourceError(
                f"{pickle} is a pickle that names {min(named)}, so loading it can run code.\n"
                "irconv reads only tensors from a folder. Save the weights again, as safetensors."
            )


def _config(folder: Folder, reading: Reading) -> Any:
    kind: Any = folder.config.get("model_type")
    if _own_code(folder, "AutoConfig"):
        config_class = _own_class(folder, "AutoConfig", reading.trust)
    elif kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
    elif kind is None and (stock := _stock_class(folder.config.get("architectures"))):
        config_class = stock.config_class
    else:
        raise SourceError(
            f"{folder.path / CONFIG} has the model_type {kind!r}, which transformers "
            f"{transformers.__version__} does not know."
        )
    changes = {name: x for name, x in reading.arguments.items() if name not in _LOADING_SETTINGS}
    config, unknown = config_class.from_pretrained(
        folder.path, local_files_only=True, return_unused_kwargs=True, **changes
    )
    if unknown := [name for name in changes if name in unknown and name != "auto_map"]:
        raise UsageError(f"--argument: {config_class.__name__} has no setting {listed(unknown)}.")
    _drop_kernels(config)
    return config


def _drop_kernels(config: Any) -> None:
    if _KERNELS.search(config._attn_implementation or ""):
        config._attn_implementation_internal = None
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            _drop_kernels(inner)


def _model_class(folder: Folder, config: Any, trust: bool) -> Any:
    names = config.architectures
    name = names[0] if isinstance(names, list) and names else names
    offered = [key for key in _auto_map(folder) if key.startswith("AutoModel")]
    if offered:
        named = [key for key in offered if _own_code(folder, key).endswith(f".{name}")]
        tasks = [key for key in offered if str(name).endswith(key.removeprefix("AutoModel"))]
        return _own_class(folder, max(named or tasks or offered[:1], key=len), trust)
    if (stock := _stock_class(name)) is not None:
        return stock
    if not name and type(config) in transformers.MODEL_MAPPING:
        base = transformers.MODEL_MAPPING[type(config)]
        return base[0] if isinstance(base, tuple | list) else base
    raise SourceError(
        f"{folder.path / CONFIG} names the class {name!r}, which transformers "
        f"{transformers.__version__} lacks.\nName another with --argument architectures=CLASS."
    )


def _stock_class(names: Any) -> Any:
    name = names[0] if isinstance(names, list) and names else names
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _auto_map(folder: Folder) -> Mapping[str, Any]:
    found = folder.config.get("auto_map")
    return found if isinstance(found, dict) else {}


def _own_code(folder: Folder, auto_class: str) -> str:
    """Where the folder says that this class is, as `module.Class`. Empty if it does not say."""
    return str(_auto_map(folder).get(auto_class, ""))


def _own_class(folder: Folder, auto_class: str, trust: bool) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    repository, _, reference = _own_code(folder, auto_class).rpartition("--")
    if not trust:
        advice = "If you trust the folder, add --trust."
        if _stock_class(folder.config.get("architectures")):
            advice += " To use transformers' class instead, add --argument auto_map=None."
        raise SourceError(
            f"{folder.path} brings its own code, {reference}, which loading would run.\n{advice}"
        )
    file = f"{reference.rpartition('.')[0]}.py"
    if Path(file).name != file or not (folder.path / file).is_file():
        advice = f"Copy the Python files of {repository} into it." if repository else ""
        raise SourceError(f"{folder.path} lacks {file}, and irconv downloads nothing. {advice}")
    return get_class_from_dynamic_module(reference, folder.path, local_files_only=True)


def _refuse_misfits(folder: Folder, model: nn.Module, report: Mapping[str, Any]) -> None:
    problems = [
        f"{key} is {tuple(stored)} in the file and {tuple(own)} in the model."
        for key, stored, own in sorted(report["mismatched_keys"])[:5]
    ]
    if extra := [key for key in sorted(report["unexpected_keys"]) if _is_left_out(model, key)]:
        problems.append(f"The model has no place for {listed(extra, 10)}.")
    if problems := [*problems, *report["error_msgs"]]:
        heading = f"The weights in {folder.path} do not fit the {type(model).__name__} of {CONFIG}."
        raise SourceError("\n".join([heading, *problems]))


def _is_left_out(model: nn.Module, key: str) -> bool:
    """Whether the weight is of a further layer or a bias, and not of a part such as a head."""
    for owner in (model, getattr(model, "base_model", model)):
        *path, last = key.removeprefix(f"{model.base_model_prefix}.").split(".")
        for name in path:
            if name not in (children := dict(owner.named_children())):
                if name.isdigit() and isinstance(owner, nn.ModuleList | nn.Sequential):
                    return True
                break
            owner = children[name]
        else:
            if last == "bias" and torch.is_tensor(getattr(owner, "weight", None)):
                return True
    return False
