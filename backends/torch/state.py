"""Finds each weight's state-dict key, so that the source's checkpoints load into the result."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import axes, modules, provenance, weights
from irconv.core.graph import array, is_float
from irconv.core.names import Namespace, is_made_up, weight_name
from irconv.core.provenance import WeightOrigin

# The attributes of `nn.Module`, which no member may hide.
TAKEN = """
    add_module apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches
    eval extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu
    load_state_dict modules mtia named_buffers named_children named_modules named_parameters
    parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_module register_parameter requires_grad set_extra_state
    set_submodule share_memory state_dict T_destination to to_empty train training type xpu
    zero_grad _buffers _modules _parameters register_full_backward_hook
    register_full_backward_pre_hook register_load_state_dict_post_hook
    register_load_state_dict_pre_hook register_state_dict_post_hook register_state_dict_pre_hook
""".split()  # noqa: SIM905
_COUNT = "num_batches_tracked"

Steps = Sequence[tuple[str, Any]]


class StateDict:
    """What is known of the source's state dict: all its entries, or only the names in a file."""

    def __init__(self, model: ir.Model) -> None:
        self.keeps_keys = modules.keeps_keys(model)
        self.entries = modules.state(model) if self.keeps_keys else {}
        self.is_complete = bool(self.entries)
        paths = (".".join(modules.path(node)) for node in model.graph)
        keys = [*self.entries, *model.graph.initializers, *paths] if self.keeps_keys else []
        self.names = Namespace([*TAKEN, *(key.partition(".")[0] for key in keys)])
        self._parents = {start for key in self.entries for start in prefixes(key)[:-1]}
        self._layers: dict[str, object] = {}  # the layer at each key
        self._constants: dict[object, str] = {}
        self._constant_names = Namespace()
        self._kept: dict[str, ir.Value] = {}  # the one form in which each source weight is stored
        self._readers = collections.defaultdict[str, list[ir.Value]](list)
        self._frozen: dict[str, bool] = {}
        for value in model.graph.initializers.values():
            origin = provenance.weight_origin(value)
            for part in origin.sources() if origin else ():
                self._readers[part.name].append(value)
                self._frozen[part.name] = part.is_frozen

    def layer_key(self, node: ir.Node, code: str, held: Mapping[str, ir.Value]) -> str | None:
        """The path of the source module that this layer reproduces, if any."""
        if not self.keeps_keys:
            return None
        origins = {name: provenance.weight_origin(weight) for name, weight in held.items()}
        named = {f".{name}": origin.name for name, origin in origins.items() if origin}
        stems = [whole.removesuffix(end) for end, whole in named.items() if whole.endswith(end)]
        own = [".".join(modules.path(node))]
        for key in filter(is_usable, own + stems if self.is_complete else stems + own):
            fits = all(self._holds(f"{key}.{name}", weight, node) for name, weight in held.items())
            if self.is_complete and "running_mean" in held:  # the stock layer would add this key
                fits = fits and f"{key}.{_COUNT}" in self.entries
            what = code, *map(self.identity, held.values())
            is_free = held or key not in self._parents
            if fits and is_free and self._layers.setdefault(key, what) == what:
                self._parents.update(prefixes(key)[:-1])
                return key
        return None

    def _holds(self, key: str, weight: ir.Value, node: ir.Node) -> bool:
        """Whether `key` holds this weight. Recurrent weights were regrouped, so compare values."""
        entry, origin = self.entries.get(key), provenance.weight_origin(weight)
        if entry is None or origin is None:
            return not self.is_complete
        if node.op_type in ("GRU", "LSTM", "RNN"):
            return np.array_equal(entry.tensor.numpy(), array(weight))
        return entry.weight == origin.name and not origin.steps

    def original(self, value: ir.Value) -> tuple[str, ir.Value, Steps] | None:
        """The key and the tensor that a constant was made from, and the steps since."""
        origin = provenance.weight_origin(value)
        if origin is None or not origin.is_exact or not self.keeps_keys:
            return None
        if origin.name in self.entries:
            return origin.name, self.value(origin.name), origin.steps
        is_own = not self.is_complete and not origin.steps and not is_made_up(origin.name)
        return (origin.name, value, ()) if is_own and is_usable(origin.name) else None

    def has_parts(self, origin: WeightOrigin) -> bool:
        """Whether a constant only regroups tensors of the state dict."""
        is_regrouped = all(step not in ("add", "compute") for step, _ in origin.steps)
        parts = origin.sources()
        return is_regrouped and bool(parts) and all(part.name in self.entries for part in parts)

    def value(self, key: str) -> ir.Value:
        """The entry as a constant, with its provenance."""
        entry = self.entries[key]
        value = weights.from_tensor(entry.tensor, key)
        origin = WeightOrigin(entry.weight, trained=is_float(value), is_buffer=entry.is_buffer)
        # For a weight that it reads, the graph also knows what `train()` freezes.
        is_frozen = self._frozen.get(entry.weight, entry.is_frozen)
        provenance.set_weight_origin(value, dataclasses.replace(origin, is_frozen=is_frozen))
        return value

    def batch_count(self, mean: ir.Value | None) -> ir.Value | None:
        """How many batches the source's BatchNorm with this running mean has seen."""
        origin = mean and provenance.weight_origin(mean)
        key = f"{origin.name.removesuffix('running_mean')}{_COUNT}" if origin else None
        return self.value(key) if key is not None and key in self.entries else None

    def readers(self, weight: ir.Value) -> list[ir.Value]:
        """The graph's constants that are made from the same source weight."""
        origin = provenance.weight_origin(weight)
        return self._readers.get(origin.name, []) if origin else [weight]

    def keep(self, weight: ir.Value) -> None:
        """Record the form in which the state dict stores the weight."""
        if (origin := _rearranged(weight)) is not None:
            self._kept.setdefault(origin.name, weight)

    def view(self, weight: ir.Value) -> tuple[ir.Value, Steps] | None:
        """The stored form of the weight and the steps from it, or None if this is that form."""
        origin = None if self.is_complete else _rearranged(weight)
        if origin is None or (kept := self._kept.get(origin.name)) is None:
            return None
        first, way = _rearranged(kept), WeightOrigin("")
        for step, detail in reversed(first.steps if first else ()):
            way = way.then(step, axes.inverse(detail) if step == "transpose" else detail[::-1])
        for step, detail in origin.steps:
            way = way.then(step, detail)
        return (kept, way.steps) if way.steps else None

    def constant_key(self, value: ir.Value, identity: object) -> str:
        """The constant's key in the file of constants. Equal `identity` gives the same key."""
        if identity not in self._constants:
            self._constants[identity] = self._constant_names.claim(weight_name(value))
        return self._constants[identity]

    @staticmethod
    def identity(weight: ir.Value) -> object:
        """A key that is equal for weights which are the same tensor."""
        found = weights.identity(weight)
        return (found.name, found.steps) if isinstance(found, WeightOrigin) else found


def _rearranged(weight: ir.Value) -> WeightOrigin | None:
    """The origin of a constant that is a whole source weight, at most transposed and reshaped."""
    origin = provenance.weight_origin(weight)
    is_whole = origin is not None and all(s in ("transpose", "reshape") for s, _ in origin.steps)
    return origin if is_whole else None


def is_usable(key: str) -> bool:
    """Whether a key from a file, which may be any text, can be the path of a submodule."""
    parts = key.split(".")
    return all(re.fullmatch(r"[\w -]+", part, re.ASCII) and part not in TAKEN for part in parts)


def prefixes(name: str) -> list[str]:
    """Turn `a.b.c` into `a`, `a.b` and `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]
