"""Every tensor that a model holds, including those that its state dict leaves out or packs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn

from irconv.core.errors import SourceError
from irconv.frontends.pytorch.tensors import memory_key

Named = Iterator[tuple[str, torch.Tensor]]

LARGEST_SPARSE = 2**28  # in elements of the dense tensor
_DEEPEST = 8  # a container can hold itself
MODULE_INTERNALS = frozenset(vars(nn.Module()))


def of(weights: Any, prefix: str = "") -> Named:
    """Yield the weights of a module, an exported program or a state dict as dense tensors."""
    if isinstance(weights, torch.export.ExportedProgram):
        weights = {**weights.state_dict, **weights.constants}
    if not isinstance(weights, nn.Module):
        for key, item in weights.items():
            yield from _unpacked(f"{prefix}{key}", item)
        return
    seen = set()
    for name, tensor in of(weights.state_dict(), prefix):
        seen.add(memory_key(tensor))
        yield name, tensor
    for key, item in _outside_state_dict(weights):
        for name, tensor in _unpacked(prefix + key, item, skipped=frozenset(weights.modules())):
            if memory_key(tensor) not in seen:
                seen.add(memory_key(tensor))
                yield name, tensor


def _outside_state_dict(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Buffers that are not persistent, plain attributes, and the constants of TorchScript."""
    yield from module.named_buffers()
    if isinstance(module, torch.jit.ScriptModule):
        iterators = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
        yield from iterators["named_attributes_r"]
        if hasattr(module, "forward") and module._c._has_method("forward"):
            graph: Any = module.inlined_graph
            for value in (node.output() for node in graph.findAllNodes("prim::Constant")):
                yield f"constants.{value.debugName()}", value.toIValue()
        return
    for path, part in module.named_modules():
        stored = dict(part.named_parameters(recurse=False))
        for name, item in vars(part).items():
            # Pruning and weight normalisation compute this attribute anew before each call.
            is_derived = f"{name}_orig" in stored or f"{name}_g" in stored
            is_packed = isinstance(item, torch.ScriptObject) and part.state_dict()
            if name not in MODULE_INTERNALS and not is_derived and not is_packed:
                yield f"{path}.{name}".lstrip("."), item


def _unpacked(name: str, item: Any, skipped: frozenset[Any] = frozenset(), depth: int = 0) -> Named:
    if torch.is_tensor(item):
        yield from _plain(name, item)
        return
    if isinstance(item, torch.ScriptObject) and cast(Any, item)._has_method("__getstate__"):
        item = item.__getstate__()  # the packed weights of a quantised layer
    elif isinstance(item, nn.Module) and item not in skipped:  # such as a layer in a plain list
        item = item.state_dict()
    if isinstance(item, Mapping | list | tuple) and depth < _DEEPEST:
        for key, inner in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _unpacked(f"{name}.{key}", inner, skipped, depth + 1)


def _plain(name: str, tensor: torch.Tensor) -> Named:
    """Yield the tensor in dense form. A quantised one gives integers, scales and zero points."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise SourceError(f"The weight {name!r} has no values.")
    if hasattr(tensor, "__tensor_flatten__"):  # the subclasses of quantisation libraries
        for part in tensor.__tensor_flatten__()[0]:
            yield from _plain(f"{name}.{part}", getattr(tensor, part))
    elif tensor.is_quantized:
        yield name, tensor.int_repr()
        if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            yield f"{name}.scale", torch.tensor(tensor.q_scale(), dtype=torch.float64)
            yield f"{name}.zero_point", torch.tensor(tensor.q_zero_point())
        else:
            shape = [1] * tensor.ndim  # so that they broadcast against the integers
            shape[tensor.q_per_channel_axis()] = -1
            yield f"{name}.scale", tensor.q_per_channel_scales().reshape(shape)
            yield f"{name}.zero_point", tensor.q_per_channel_zero_points().reshape(shape)
    elif tensor.layout == torch.strided:
        yield name, tensor
    elif tensor.numel() > LARGEST_SPARSE:
        raise SourceError(f"The sparse weight {name!r} has more than 2^28 elements once dense.")
    else:
        yield name, tensor.to_dense()
