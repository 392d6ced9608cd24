"""How `forward` is called: which parameters are inputs, of what shape, and which are fixed."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from irconv.core import work_limits
from irconv.core.constraints import Condition, Constraints
from irconv.core.errors import UsageError
from irconv.core.interfaces.source import Reading
from irconv.core.specs import named_sizes, parse_input
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.failures import cause
from irconv.frontends.pytorch.ports import fixing, flattening, nesting
from irconv.frontends.pytorch.ports.binding import VARIADIC, Arguments, bind
from irconv.frontends.pytorch.ports.fixing import Kind
from irconv.frontends.pytorch.ports.outputs import Outputs

Shape = list[int | str | None]
Sizes = Mapping[str, int]
Tensors = Mapping[str, torch.Tensor]

# Free sizes to try until the model runs. The exporter would hold 0 and 1 fixed.
_BATCH = 2
_SIZES = (32, 64, 224, 8, 28, 128, 256, 512, 3)
_SIGNAL_SIZES = (1600, 16000)  # for sound, of which one frame takes hundreds of samples
_PLAIN_TYPES = (bool, int, float, str)


@dataclass(frozen=True)
class Call:
    """How `forward` is called, and which of its results count. Names are dotted paths."""

    signature: inspect.Signature
    shapes: dict[str, Shape]  # of the tensor arguments, in the order that `forward` gets them
    dtypes: dict[str, torch.dtype]
    fixed: dict[str, torch.Tensor]  # the tensors that --fix names
    settings: dict[str, Any]  # Python values that --fix names
    undecided: dict[str, torch.Tensor] = field(default_factory=dict)  # settings that may be tensors
    samples: Tensors = field(default_factory=dict)  # from --data, if made-up values do not run
    style: nesting.Style = nesting.PLAIN
    outputs: Outputs = field(default_factory=Outputs)
    by_position: bool = False  # scripts and FX graphs are traced without keywords
    count: int | str = 0  # fills the examples' integer vectors, which may be sequences' lengths

    @property
    def is_nested(self) -> bool:
        """Whether an argument is a container of inputs."""
        return any("." in name for name in (*self.shapes, *self.settings))

    def with_tensors(self, names: Iterable[str]) -> Call:
        """The call in which these undecided settings are fixed tensors."""
        moved = {name: self.undecided[name] for name in names}
        return replace(
            self,
            shapes=self.shapes | {name: list(x.shape) for name, x in moved.items()},
            dtypes=self.dtypes | {name: x.dtype for name, x in moved.items()},
            fixed=self.fixed | moved,
            settings={name: x for name, x in self.settings.items() if name not in moved},
            undecided={name: x for name, x in self.undecided.items() if name not in moved},
        ).ordered()

    def ordered(self) -> Call:
        """The call with its tensors in the order that flattening its arguments gives."""
        names = {name: name for name in self.shapes}
        found = pytree.tree_leaves(self._bound(names | dict.fromkeys(self.settings), False))
        order = [name for name in found if any(name is own for own in names)]
        return replace(self, shapes={name: self.shapes[name] for name in order})

    def arguments(self, tensors: Tensors) -> Arguments:
        """Return `args` and `kwargs`. The containers are new, as `forward` may change them."""
        settings = pytree.tree_map(lambda leaf: leaf, self.settings)
        return self._bound({name: tensors[name] for name in self.shapes} | settings, True)

    def _bound(self, leaves: Mapping[str, Any], is_typed: bool) -> Arguments:
        """Unless `is_typed`, all containers are dicts and lists, which PyTorch can flatten."""
        parameters, style = self.signature.parameters, self.style if is_typed else nesting.PLAIN
        values = {}
        for name, inside in nesting.grouped(leaves).items():
            own = parameters.get(name)
            is_declared = is_typed and own and own.kind not in VARIADIC
            annotation = own.annotation if own and is_declared else None
            values[name] = nesting.packed(name, inside, annotation, style)
        free = {name.partition(".")[0] for name in self.shapes if name not in self.fixed}
        keywords = values.keys() - free
        return bind(self.signature, values, keywords, self.by_position)

    def exporting(self, module: nn.Module, tensors: Tensors) -> AbstractContextManager[Arguments]:
        """Gives the arguments for `torch.export`. Meanwhile the module returns only its outputs."""
        given = self.arguments(tensors)
        is_simple = all(isinstance(x, _PLAIN_TYPES) or x is None for x in self.settings.values())
        is_simple &= not self.is_nested and given[1].keys() <= self.signature.parameters.keys()
        if is_simple or isinstance(module, torch.fx.GraphModule):
            return flattening.selecting(module, self.outputs, given)

        def arguments(flat: Sequence[torch.Tensor]) -> Arguments:
            return self.arguments(dict(zip(self.shapes, flat, strict=True)))

        flat = tuple(tensors[name] for name in self.shapes)
        return flattening.flattened(module, self.outputs, flat, arguments)

    def apply(self, module: nn.Module, tensors: Tensors) -> tuple[Any, ...]:
        """Run the module for its outputs, and undo what `forward` stores in it."""
        snapshot = eager.Snapshot(module)
        try:
            # A result may be a tensor that the module holds, which is about to be put back.
            result = self.apply_and_keep(module, tensors)
            return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, result)
        finally:
            snapshot.restore()

    def apply_and_keep(self, module: nn.Module, tensors: Tensors) -> tuple[Any, ...]:
        """Run the module for its outputs, and keep whatever `forward` stores in it."""
        return self.outputs.select(self._result(module, tensors))

    def _result(self, module: nn.Module, tensors: Tensors) -> Any:
        placed, named = self.arguments({name: item.clone() for name, item in tensors.items()})
        with eager.without_fast_path():
            return module(*placed, **named)

    def examples(self, sizes: Sizes) -> dict[str, torch.Tensor]:
        """Make inputs of these sizes. Floats lie between 0 and 1, as zeros can be singular."""
        made = {
            name: torch.zeros(shape_at(shape, sizes), dtype=self.dtypes[name])
            for name, shape in self.shapes.items()
        }
        for name in self.vectors():
            made[name].fill_(shape_at([self.count], sizes)[0])
        for tensor in filter(torch.is_floating_point, made.values()):
            tensor.uniform_(0.1, 0.9, generator=torch.Generator().manual_seed(0))
        made |= {name: _tiled(x, made[name].shape) for name, x in self.samples.items()}
        return made | self.fixed

    def vectors(self) -> list[str]:
        """The inputs that are vectors of integers."""
        names = (name for name, shape in self.shapes.items() if len(shape) == 1)
        return [name for name in names if self.dtypes[name] in (torch.int32, torch.int64)]

    def example_sizes(self, module: nn.Module, constraints: Constraints) -> Iterator[Sizes]:
        """Yield allowed sizes at which the module runs. Raise a `UsageError` if there are none."""
        return (sizes for sizes, _ in self.example_results(module, constraints))

    def example_results(
        self, module: nn.Module, constraints: Constraints
    ) -> Iterator[tuple[Sizes, Any]]:
        """Like `example_sizes`, but each comes with all that `forward` returns there."""
        candidates, errors = list(self._candidates(constraints)), []
        for sizes in candidates:
            snapshot = eager.Snapshot(module)
            try:
                self.outputs.select(result := self._result(module, self.examples(sizes)))
            except UsageError:
                raise
            except Exception as error:
                errors.append((sizes, error))
                continue
            finally:
                snapshot.restore()
            yield sizes, result
        if len(errors) < len(candidates):
            return
        sizes, first = errors[0]
        tried = ", ".join(f"{name} {shape_at(shape, sizes)}" for name, shape in self.shapes.items())
        raise UsageError(
            f"The model does not run on {tried}: {cause(first)}\n"
            "Check the shapes in --input. Give a number where the model needs one size, and a "
            "dtype, as in tokens:NxL:int64, where it takes no floats. Tensors in a dict or a list "
            "have dotted names, as in batch.image or images.0. If it needs certain values, give "
            "real inputs with --data."
        ) from first

    def _candidates(self, constraints: Constraints) -> Iterator[Sizes]:
        leading = {shape[0] for shape in self.shapes.values() if shape}
        names = free_names(self.shapes)
        pinned = constraints.pinned()
        above_one = [Condition.parse(f"{name} > 1") for name in names if name not in pinned]
        pairs = [*((_BATCH, size) for size in _SIZES), (32, 32)]
        has_one_length = all(sum(x in names for x in s[1:]) <= 1 for s in self.shapes.values())
        is_flat = all(len(shape) <= 3 for shape in self.shapes.values())
        if has_one_length and is_flat and any(x.is_floating_point for x in self.dtypes.values()):
            pairs += [(_BATCH, size) for size in _SIGNAL_SIZES]
        wishes = [({x: n if x in leading else size for x in names}, above_one) for n, size in pairs]
        if self.samples:
            own = wishes[0][0] | self._sample_sizes()
            wishes = [(own, above_one), *wishes, (own, [])]
        seen = []
        for wanted, preferred in wishes:
            sizes = constraints.nearest(wanted, preferred) or constraints.nearest(wanted) or wanted
            if sizes not in seen:
                seen.append(sizes)
                yield sizes

    def _sample_sizes(self) -> dict[str, int]:
        return {
            word: size
            for name, sample in self.samples.items()
            for word, size in zip(self.shapes[name], sample.shape, strict=True)
            if isinstance(word, str)
        }


def _tiled(sample: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """A copy that is repeated or cut to this shape."""
    if not sample.numel():
        return sample.new_zeros(shape)
    for axis, size in enumerate(shape):
        sample = sample.index_select(axis, torch.arange(size) % sample.shape[axis])
    return sample.clone()


def free_names(shapes: Mapping[str, Shape]) -> list[str]:
    """The names of the free sizes in these shapes, without repeats."""
    words = (size for shape in shapes.values() for size in shape if isinstance(size, str))
    return list(dict.fromkeys(words))


def shape_at(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    """The shape with each free size replaced by its value."""
    return tuple(size if isinstance(size, int) else sizes[str(size)] for size in shape)


def plan(module: nn.Module, reading: Reading) -> Call:
    """Match `--input` and `--fix` to the parameters of `forward`. This does not run it."""
    signature = signature_of(module)
    parameters = {n: item for n, item in signature.parameters.items() if item.kind not in VARIADIC}
    kinds = {item.kind for item in signature.parameters.values()}
    is_open = len(parameters) < len(signature.parameters)
    usual = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    shapes: dict[str, Shape] = {}
    dtypes, unknown, missing = {}, [], []
    for text in reading.inputs:
        spec = parse_input(text, [text.partition(":")[0]])
        if not is_open and spec.name.partition(".")[0] not in parameters:
            unknown.append(spec.name)  # it may name an inner tensor
        elif spec.shape is not None:
            shapes[spec.name] = spec.shape
            dtypes[spec.name] = _dtype(spec.dtype.numpy().name, text) if spec.dtype else usual
        elif spec.name.partition(".")[0] in parameters:
            missing.append(spec.name)
    shapes = dict(zip(shapes, map(list, named_sizes(list(shapes.values()))), strict=True))

    settings, tensors, certain = {}, {}, []
    held = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    for name, given in reading.fix.items():
        is_keyword = Parameter.VAR_KEYWORD in kinds and name not in held
        if name.partition(".")[0] not in signature.parameters and not is_keyword:
            continue  # it may name an inner tensor
        if name in shapes:
            raise UsageError(f"{name!r} is named more than once in --input and --fix.")
        settings[name], kind = fixing.read(name, given, parameters.get(name))
        if kind is not Kind.PYTHON:
            tensors[name] = fixing.as_tensor(name, settings[name], usual)
        if kind is Kind.TENSOR:
            certain.append(name)

    heads = {name.partition(".")[0] for name in (*shapes, *settings, *missing)}
    missing += [n for n, x in parameters.items() if x.default is x.empty and n not in heads]
    if missing or not (shapes or tensors):
        raise _ask_for_shapes(module, signature, missing or list(parameters)[:1], unknown)
    work_limits.check_examples(shapes)
    by_position = isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)
    call = Call(signature, shapes, dtypes, {}, settings, tensors, by_position=by_position)
    return call.with_tensors(certain if shapes else tensors)


def signature_of(module: nn.Module) -> inspect.Signature:
    """The signature of `forward`. For TorchScript it is rebuilt from the schema."""
    if not isinstance(module, torch.jit.ScriptModule):
        return nesting.with_types(module.forward)
    return inspect.Signature(
        [
            Parameter(
                item.name.removesuffix(".1").replace(".", "_"),
                Parameter.POSITIONAL_OR_KEYWORD,
                default=item.default_value if item.has_default_value() else Parameter.empty,
                annotation=str(item.type),
            )
            for item in module.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        ]
    )


def class_name(module: nn.Module) -> str:
    """The name of the module's class. For TorchScript, the class that it was made from."""
    return getattr(module, "original_name", type(module).__name__)


def _dtype(name: str, text: str) -> torch.dtype:
    if not isinstance(found := getattr(torch, name, None), torch.dtype):
        raise UsageError(f"--input {text}: PyTorch has no dtype {name}.")
    return found


def _ask_for_shapes(
    module: nn.Module, signature: inspect.Signature, missing: list[str], unknown: list[str]
) -> UsageError:
    takes = ", ".join(signature.parameters)
    lines = [f"--input: forward({takes}) has no parameter {name!r}." for name in unknown]
    flags = [
        ("--fix", f"{name}=VALUE")
        if fixing.declared_kind(signature.parameters.get(name)) is Kind.PYTHON
        else ("--input", f"{name}:{_likely_shape(module)}")
        for name in missing or ["x"]
    ]
    lines.append("A PyTorch model does not tell the shapes of its inputs. Give them in this form:")
    lines += [
        "  " + " ".join(map(" ".join, flags)),
        "A word in a shape stays free. Real inputs in --data FILE.npz give fixed shapes.",
    ]
    return UsageError("\n".join(lines), option="inputs", suggestions=flags)


def _likely_shape(module: nn.Module) -> str:
    """Guess an input shape from the first layer that has a weight matrix or a kernel."""
    for part in module.modules():
        kind = class_name(part)
        weights = [p for p in part.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
        if not weights or (weight := weights[0]).dim() < 2:
            continue
        if kind == "Embedding":
            return "NxL:int64"
        if kind in ("Conv1d", "Conv2d", "Conv3d"):
            sizes = {"Conv1d": "L", "Conv2d": "224x224", "Conv3d": "32x32x32"}[kind]
            return f"Nx{weight.shape[1] * getattr(part, 'groups', 1)}x{sizes}"
        if kind in ("Linear", "LSTM", "GRU", "RNN"):
            return f"Nx{weight.shape[1]}" if kind == "Linear" else f"NxLx{weight.shape[1]}"
    return "Nx3x224x224"
