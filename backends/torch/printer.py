"""Prints the methods of an `nn.Module`, and collects the layers and tensors that they use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.backends.parameters import is_learned, is_learned_number, is_parameter, is_updated
from irconv.backends.printer import limits
from irconv.backends.printer.calls import call, tuple_of, unless
from irconv.backends.printer.nesting import Member, NestingPrinter, stored_tensor
from irconv.backends.printer.statements import Statement
from irconv.backends.printer.trees import parsed
from irconv.backends.torch import constants, initial_values, precision, stacks
from irconv.backends.torch.constants import torch_dtype, unusual_dtype
from irconv.backends.torch.modes import is_mode, tensors_read
from irconv.backends.torch.state import StateDict
from irconv.core import axes, blocks, provenance, weights
from irconv.core.blocks import Block
from irconv.core.graph import (
    is_constant,
    is_float,
    present,
    rank,
    transpose_perm,
    walk,
)
from irconv.core.names import layer_path
from irconv.core.ops.support import Table

TABLE = Table()
lowering = TABLE.on

_OWN_DTYPE = "_own_dtype"  # a placeholder for the dtype of the layer that a statement calls


class Context:
    """The state that all the printers of one model share."""

    def __init__(self, model: ir.Model) -> None:
        self.state = StateDict(model)
        self.methods: dict[str, Printer] = {}  # of the outermost module, other than `forward`
        self.constants: dict[str, ir.Value] = {}  # those outside the state dict, by key
        self.to_inline: set[Block] = set()
        self.precision = precision.Precision(model.graph)
        self.snippets: set[str] = set()  # the classes that the source needs
        self.is_trainable = bool(model.meta.get("trainable"))
        self.layers: dict[Member, object] = {}  # equal keys mean the same layer of the source
        self.statistics = initial_values.per_layer_buffers(model.graph)
        self.moves_channels = any(map(_gives_channels_last_strides, walk(model.graph)))


def _gives_channels_last_strides(node: ir.Node) -> bool:
    """Whether the node's result is a channels-first view of a channels-last feature map."""
    if node.op_type != "Transpose" or (count := rank(node.outputs[0])) < 3:
        return False
    is_map = count > 3 or any(reader.op_type == "Reshape" for reader in node.successors())
    return is_map and transpose_perm(node) == tuple(axes.to_first(count))


def _cast(value: ir.Value, code: str, element: str) -> str:
    cast = f"{code}.to({element})"
    return f"{cast}.nan_to_num()" if precision.is_finite_mask(value) else cast


class Printer(NestingPrinter):
    """Prints one block or method. The torch lowerings get it as `p`."""

    inlines_blocks = True

    def __init__(
        self, context: Context, block: Block, inputs: Sequence[ir.Value], names: Sequence[str] = ()
    ) -> None:
        super().__init__(TABLE, inputs, names)
        self.context, self.block = context, block
        self._shared: dict[object, str] = {}
        self.stacks: dict[ir.Node, stacks.Stack] = {}
        self._cast: set[ir.Value] = set()  # values already cast to the module's dtype
        self._widened: dict[ir.Value, str] = {}  # float32 copies of values in the module's dtype
        self._before_cast: dict[str, str] = {}  # the variable in the code of each cast operand
        self.upcasts = False  # whether the node being printed computes in float32
        self._first_weight: str | None = None  # the first weight of the node being printed

    def for_block(self, block: Block, first_input: ir.Value) -> Printer:
        inner = Printer(self.context, block, [first_input])
        inner._cast = set(self._cast)
        return inner

    def method(self, wanted: str, graph: ir.Graph, inputs: Sequence[ir.Value]) -> str:
        """Print a subgraph as a method of this module, and return the method's name."""
        name = self.context.state.names.claim(wanted)
        inner = self.context.methods[name] = Printer(self.context, self.block, inputs)
        inner.members, inner._shared = self.members, self._shared
        inner.print_items(blocks.of_body(graph).items)
        inner.print_return(graph.outputs)
        return name

    @contextlib.contextmanager
    def in_place(self) -> Iterator[list[Statement]]:
        """Collect the statements of a subgraph that is printed where its node stands."""
        own = self.stacks, self._cast, self._widened
        self._cast, self._widened = set(self._cast), dict(self._widened)
        with self.nested() as statements:
            yield statements
        self.stacks, self._cast, self._widened = own

    def branch(self, node: ir.Node, graph: ir.Graph, results: Sequence[str]) -> list[Statement]:
        """Print a subgraph in place. Its last statement assigns the variables `results`."""
        with self.in_place() as statements:
            self.print_items(list(graph))
            plan = self.context.precision
            like = plan.dtype_reference(tensors_read(node))
            codes = [
                self.with_dtype_of(value, like)
                if like and value in plan.float32 and result not in plan.float32
                else self[value]
                for value, result in zip(graph.outputs, node.outputs, strict=True)
            ]
            self.body.assign(results, ", ".join(codes), may_inline=False)
        return statements

    def reads(self, node: ir.Node) -> list[ir.Value]:
        return tensors_read(node)

    def snippet(self, name: str) -> str:
        """Request a class from `snippets.SOURCES` for the file, and return its name."""
        self.context.snippets.add(name)
        return name

    def is_number(self, value: ir.Value) -> bool:
        """Keep a block's learned scalar as a parameter. A literal would become a class argument."""
        is_own = self.outer and is_constant(value) and is_learned_number(value)
        return super().is_number(value) and not is_own

    def print_items(self, items: Sequence[ir.Node | Block]) -> None:
        self.stacks, covered = stacks.find([item for item in items if isinstance(item, ir.Node)])
        super().print_items([item for item in items if item not in covered])

    def print_node(self, node: ir.Node) -> None:
        plan, read = self.context.precision, present(node)
        if stack := self.stacks.get(node):
            read = [stack.input, *(value for state in stack.states for value in state or ())]
        due = [value for value in dict.fromkeys(read) if plan.needs_cast(node, value)]
        like = plan.dtype_reference(read) if due else None
        self._cast_once(due, like)
        own = {value: self[value] for value in due if value not in self._cast}
        element = f"{self[like]}.dtype" if like and own else _OWN_DTYPE
        self._variables |= {value: _cast(value, code, element) for value, code in own.items()}
        self._before_cast |= {self._variables[value]: code for value, code in own.items()}
        self._first_weight, self.upcasts = None, node in plan.upcast
        super().print_node(node)
        self._variables |= own
        self.upcasts = False
        if (like := plan.cast_back.get(y := node.outputs[0])) is not None:
            self._widened[y] = self[y]
            self.body.describe(self[y], y)
            self._variables[y] = self.let(self.with_dtype_of(y, like))

    def with_dtype_of(self, value: ir.Value, like: ir.Value) -> str:
        return _cast(value, self[value], f"{self[like]}.dtype")

    def print_block(self, block: Block) -> None:
        plan = self.context.precision
        nodes = list(block.nodes()) if plan.float32 else []
        made = {value for node in nodes for value in node.outputs}
        given = [value for node in nodes for value in present(node) if value not in made]
        # What later blocks get is cast now too, so that nothing stands between their calls.
        waiting = [v for v in self._variables if nodes and not any(map(self.prints, v.consumers()))]
        due = [value for value in (*given, *waiting) if value in plan.float32]
        self._cast_once(due, plan.dtype_reference(given))
        super().print_block(block)

    def _cast_once(self, values: Sequence[ir.Value], like: ir.Value | None) -> None:
        for value in values:
            if like and value not in self._cast and self.context.precision.always_needs_cast(value):
                self._variables[value] = self.let(self.with_dtype_of(value, like))
                self._cast.add(value)

    def _as_float32(self, value: ir.Value) -> str:
        """The code of an operand in float32, whatever the module's dtype is."""
        if is_constant(value):
            context = self.context
            is_kept = context.precision.keeps(value) and context.state.original(value) is None
            if is_kept and (formula := constants.as_frequencies(value, self.device)):
                self.body.hint(variable := self.let(formula), "inv_freq")
                return variable
            return f"{self._kept(value)}()" if is_kept else f"{self.constant(value)}.float()"
        if value not in self._widened:
            self._widened[value] = self.let(f"{super().__getitem__(value)}.float()")
        return self._widened[value]

    def _kept(self, value: ir.Value) -> str:
        """A submodule that holds the constant, and keeps it float32 after `half()`."""
        wrapper, held = self.snippet(precision.FLOAT32_BUFFER), {}
        if (literal := self._outside_state(value)) is not None:
            code = call(wrapper, literal, persistent=False)
        else:
            code, held = call(wrapper, self._initial(value, is_buffer=True)), {"values": value}
        member = stored_tensor(value, code=parsed(code), weights=held)
        identity = precision.FLOAT32_BUFFER, literal or weights.identity(value)
        return self._member(member, None, identity)

    def __getitem__(self, value: ir.Value) -> str:
        is_upcast = self.upcasts and value in self._reading and precision.is_float32(value)
        if is_mode(value):
            return call("torch.tensor", "self.training", device=self.device)
        if is_upcast and value not in self.context.precision.float32:
            return self._as_float32(value)
        return super().__getitem__(value)

    def resolved(self, code: str) -> str:
        """Also fill in the layer's dtype, which was unknown when its operands were written."""
        cast = f".to({self._first_weight}.dtype)" if self._first_weight else ""
        return limits.named(super().resolved(code), self._limit).replace(f".to({_OWN_DTYPE})", cast)

    def _limit(self, element: str, side: str) -> str:
        """An attribute for the limit of a dtype. TorchScript has no `torch.finfo`."""
        code, name = constants.limit(element, side), "lowest" if side == "min" else "highest"
        return self._member(Member("", name, parsed(code), is_layer=False), None, code)

    def stock(
        self,
        node: ir.Node,
        default_name: str,
        code: str,
        state: Mapping[str, ir.Value | None],
        lacks: Sequence[str] = (),
    ) -> str | None:
        """Add a stock layer that holds `state` and drops the parameters in `lacks`, or return None.

        None means that the layer would rename or reorder the source's state dict, train what the
        source does not, or hold a second copy of a weight.
        """
        held = {name: weight for name, weight in state.items() if weight is not None}
        if not all(map(is_constant, held.values())):
            return None
        if self.context.is_trainable and not all(
            (name.startswith("running_") or is_parameter(weight))
            and not self.context.state.view(weight)
            for name, weight in held.items()
        ):
            return None
        key = self.context.state.layer_key(node, code, held)
        if key is None and self.context.state.is_complete:
            return None
        member = Member(layer_path(node), default_name, lacks=lacks)
        return self._layer(node, member, code, held, key)

    def layer(self, node: ir.Node, default_name: str, code: str, **state: ir.Value | None) -> str:
        """Add a submodule that has no functional form to fall back on."""
        held = {name: weight for name, weight in state.items() if weight is not None}
        key = self.context.state.layer_key(node, code, held)
        return self._layer(node, Member(layer_path(node), default_name), code, held, key)

    def _layer(
        self, node: ir.Node, member: Member, code: str, held: dict[str, ir.Value], key: str | None
    ) -> str:
        """Add the layer, or reuse one that has the same weights and settings."""
        state = self.context.state
        if key is not None and state.is_complete:
            held = {name: state.value(f"{key}.{name}") for name in held}
        if (count := state.batch_count(held.get("running_mean"))) is not None:
            held["num_batches_tracked"] = count
        for weight in held.values():
            state.keep(weight)
        member.code, member.weights = parsed(code), held
        identity = (code, *map(self._identity, held.values())) if held else node
        self.context.layers[member] = code, *map(state.identity, held.values())
        return self._member(member, key, key or identity)

    def _identity(self, weight: ir.Value) -> object:
        """A key for sharing. Constants that passes made, such as a zero bias, compare by value."""
        is_made_up = self.context.is_trainable and provenance.weight_origin(weight) is None
        return initial_values.contents(weight) if is_made_up else weights.identity(weight)

    def _member(self, member: Member, key: str | None, identity: object) -> str:
        """Add the member once. `key` is its name in the source's state dict, if that must stay."""
        if identity not in self._shared:
            start = "".join(f"{part}." for part in self.block.path)
            if key is not None and not key.startswith(start):
                self.context.to_inline.add(self.block)
            member.name = (key or "").removeprefix(start)
            self._shared[identity] = self.add_member(member)
        name = self._shared[identity]
        floats = (key for key, weight in member.weights.items() if is_float(weight))
        if self._first_weight is None and (first := next(floats, None)) is not None:
            self._first_weight = f"{name}.{first}".rstrip(".")
        return name

    @property
    def device(self) -> str | None:
        """The code of the device for new tensors."""
        return f"{self[self.inputs[0]]}.device" if self.inputs else None

    def constant(self, value: ir.Value) -> str:
        if self.context.is_trainable and (view := self.context.state.view(value)):
            return _with_steps(self.constant(view[0]), view[1])
        if (found := self.context.state.original(value)) is not None:
            key, original, steps = found
            return _with_steps(self.stored(original, key), steps)
        origin = provenance.weight_origin(value)
        if origin is not None and self.context.state.has_parts(origin):
            return self._regrouped(origin)
        changes = is_updated(value)
        if changes and self.outer and len(value.uses()) > 1:
            self.context.to_inline.add(self.block)  # all its users need the one buffer
        if (code := self._outside_state(value)) is None:
            return self.stored(value, None)
        made = parsed(f"nn.Buffer({code}, persistent=False)")
        name = self._member(stored_tensor(value, code=made), None, value if changes else code)
        self._first_weight = self._first_weight or (name if is_float(value) else None)
        return name

    def _regrouped(self, origin: provenance.WeightOrigin) -> str:
        """Rebuild a recurrent weight that passes have joined, from its parts in the state dict."""
        first = origin.sources()[0].name
        code = self.stored(self.context.state.value(first), first)
        if not origin.steps or origin.steps[0][0] != "join":
            return _with_steps(code, origin.steps)
        (_, (axis, parts)), *steps = origin.steps
        codes = [self._regrouped(o) if o else f"{code}.new_zeros({shape})" for o, shape in parts]
        return _with_steps(call("torch.cat", f"[{', '.join(codes)}]", dim=unless(axis, 0)), steps)

    def _outside_state(self, value: ir.Value) -> str | None:
        """The code that creates a constant, or None if it belongs in the state dict."""
        is_complete = self.context.state.is_complete
        if (provenance.is_trained(value) or is_updated(value)) and not is_complete:
            return None
        if (code := None if is_learned(value) else constants.as_literal(value)) is not None:
            return code
        if is_complete or (self.context.is_trainable and not is_learned(value)):
            return constants.filled(value) or self._from_file(value)
        return None

    def _from_file(self, value: ir.Value) -> str:
        key = self.context.state.constant_key(value, initial_values.contents(value))
        self.context.constants[key] = value
        return f"stored({key!r})"

    def stored(self, value: ir.Value, key: str | None) -> str:
        """A parameter or a buffer that is in the state dict."""
        is_buffer = not is_learned(value)
        if key is None and self.context.is_trainable and (attribute := self._in_layer(value)):
            return attribute
        self.context.state.keep(value)
        code = f"nn.{'Buffer' if is_buffer else 'Parameter'}({self._initial(value, is_buffer)})"
        member = stored_tensor(value, code=parsed(code), weights={"": value})
        return self._member(member, key, key or weights.identity(value))

    def _in_layer(self, value: ir.Value) -> str | None:
        """The weight as an attribute of a layer in this module, if one holds it already."""
        identity = StateDict.identity(value)
        for name, member in self.members.items():
            for attribute, weight in member.weights.items() if member.is_layer else ():
                if StateDict.identity(weight) == identity:
                    return f"{name}.{attribute}"
        return None

    def _initial(self, value: ir.Value, is_buffer: bool) -> str:
        """The initial value of a state-dict tensor, before weights are loaded."""
        shape, element = weights.shape_of(value), unusual_dtype(value)
        readers, origin = self.context.state.readers(value), provenance.weight_origin(value)
        if not self.context.is_trainable or not readers or 0 in shape:
            return call("torch.zeros", *shape or ["()"], dtype=element)
        is_statistic = origin is not None and origin.name in self.context.statistics
        if not is_buffer or is_statistic or any(map(is_updated, readers)):
            return initial_values.by_role(readers, shape, element)
        return constants.as_literal(value) or constants.filled(value) or self._from_file(value)

    def tensor_of_sizes(self, value: ir.Value, elements: np.ndarray) -> str:
        listed = f"[{', '.join(map(str, elements.flat))}]" if rank(value) else elements.item()
        element = unless(torch_dtype(value), "torch.int64")
        code = call("torch.tensor", listed, dtype=element, device=self.device)
        return f"{code}.reshape{tuple_of(elements.shape)}" if rank(value) > 1 else code

    def axis_size(self, tensor: str, axis: int) -> str:
        return super().axis_size(self._before_cast.get(tensor, tensor), axis)

    def index(self, indices: ir.Value, size: object) -> str:
        """The code of indices with negative ones wrapped, for a function that rejects those."""
        code = self[indices]
        if self.is_never_negative(indices):
            return code
        return f"torch.where({code} < 0, {code} + {size}, {code})"


def _with_steps(code: str, steps: Sequence[tuple[str, Any]]) -> str:
    """Repeat at run time the transposes, reshapes and slices that passes applied to a weight."""
    for step, detail in steps:
        if step == "transpose":
            code += ".T" if len(detail) == 2 else f".permute{detail}"
        elif step == "reshape":
            code += f".reshape({', '.join(map(str, detail[1])) or '()'})"
        else:
            axis, ranges = detail
            parts = [f"{code}[{':, ' * axis}{start or ''}:{stop}]" for start, stop in ranges]
            joined = call("torch.cat", f"[{', '.join(parts)}]", dim=unless(axis, 0))
            code = joined if parts[1:] else parts[0]
    return code
