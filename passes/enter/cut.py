"""Gives a tidy model the inputs and outputs that the user asked for, and drops the rest."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from irconv.core import weights
from irconv.core.errors import UsageError
from irconv.core.graph import Dim, is_tensor, is_used, present, subgraphs, walk
from irconv.core.interfaces.source import STATE_PORTS
from irconv.core.names import Namespace
from irconv.core.ports import Labels
from irconv.core.specs import InputSpec, fixed_contents, named_sizes, parse_input
from irconv.core.wording import listed, unknown_name
from irconv.passes.enter.lift import lift


def cut(
    model: ir.Model,
    inputs: Sequence[str],
    outputs: Sequence[str],
    fixed: Mapping[str, Any],
    renamed: Mapping[str, str],
) -> dict[str, ir.Shape]:
    """Change the ports in place, and return the earlier shapes of the tensors in `inputs`."""
    graph = model.graph
    made = [value for node in graph for value in node.outputs if value.name]
    values = {str(v.name): v for v in (*graph.inputs, *graph.outputs, *made)}
    values |= graph.initializers.items()
    specs = [parse_input(text, values) for text in inputs]
    for flag, names in (("--output-tensor", outputs), ("--fix", fixed)):
        for name in names:
            if name not in values:
                raise unknown_name(flag, "tensor", name, values)
    for name, count in collections.Counter([*(spec.name for spec in specs), *fixed]).items():
        if count > 1:
            raise UsageError(f"{name!r} is named more than once in --input and --fix.")

    inner = [name for name in (*(s.name for s in specs), *fixed) if values[name].producer()]
    known = values | _inferred(model, inner)
    news = [_input(spec, known[spec.name], values[spec.name]) for spec in specs]
    _name_nameless_sizes(news)
    constants = [weights.from_array(fixed_contents(v, known[n]), n) for n, v in fixed.items()]
    pairs = model.meta.pop(STATE_PORTS, {})
    state = {values[old]: values[new] for old, new in pairs.items()}
    if outputs:
        given = {values[name] for name in inner}
        _assign(graph.outputs, _with_state([values[name] for name in outputs], state, given))
    _put_in_place(graph, {values[str(new.name)]: new for new in (*news, *constants)})
    _drop_unneeded(graph)

    rest = list(graph.inputs)
    if specs:
        news += [value for value in rest if value in state and is_used(value)]
        rest = [value for value in rest if value not in state]
    if specs and (missing := [str(value.name) for value in rest if is_used(value)]):
        raise UsageError(
            f"The outputs also depend on {listed(missing)}.\n"
            "Name every input with --input, or make it a constant with --fix."
        )
    _assign(graph.inputs, news or [value for value in rest if is_used(value) or not outputs])
    for value in graph.inputs:
        _check_known(value)
    Labels.of(model).state |= pairs
    _rename(Labels.of(model), renamed)
    return {s.name: shape for s in specs if (shape := known[s.name].shape) is not None}


def _with_state(
    outputs: list[ir.Value], state: Mapping[ir.Value, ir.Value], given: set[ir.Value]
) -> list[ir.Value]:
    """The outputs, and then the new value of each state that they depend on."""
    seen, pending = set(given), list(outputs) if state else []
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if (node := value.producer()) is not None:
                inner = [item for body in subgraphs(node) for item in walk(body)]
                pending += [x for item in (node, *inner) for x in present(item)]
            pending += [state[value]] if value in state else []
    return [*outputs, *(new for old, new in state.items() if old in seen and new not in outputs)]


def _assign(ports: Any, values: Sequence[ir.Value]) -> None:
    while ports:
        ports.pop()
    ports.extend(values)


def _inferred(model: ir.Model, names: Sequence[str]) -> dict[str, ir.Value]:
    """Infer the types and shapes of inner tensors, in a copy of the graph that ends at them."""
    if not names:
        return {}
    copy = model.clone()
    values = ir.convenience.create_value_mapping(copy.graph)
    _assign(copy.graph.outputs, [values[name] for name in names])
    _drop_unneeded(copy.graph)
    return dict(zip(names, lift(copy, strict=False).graph.outputs, strict=True))


def _input(spec: InputSpec, known: ir.Value, old: ir.Value) -> ir.Value:
    flag = f"--input {spec.name}"
    if spec.dtype and known.dtype and spec.dtype != known.dtype:
        wanted, own = spec.dtype.numpy().name, known.dtype.numpy().name
        raise UsageError(f"{flag}: got {wanted}, expected {own}.", option="inputs")
    sizes: list[Dim | str | None] | None = None
    if spec.shape is not None:
        if known.shape and len(known.shape) != len(spec.shape):
            raise UsageError(
                f"{flag}: got {len(spec.shape)} axes, expected {len(known.shape)}: {known.shape}."
                "\nIf the name of a size holds an x, separate the sizes with commas.",
                option="inputs",
            )
        sizes = list(spec.shape)
    elif known.shape is not None:
        sizes = [dim if old.producer() is None or _is_plain(dim) else None for dim in known.shape]
    element = known.type or (ir.TensorType(spec.dtype) if spec.dtype else None)
    return ir.Value(name=spec.name, type=element, shape=None if sizes is None else ir.Shape(sizes))


def _is_plain(dim: Dim) -> bool:
    """Whether the size is a number or a word, and not a formula or a made-up symbol."""
    return isinstance(dim, int) or (str(dim).isidentifier() and str(dim)[0] != "_")


def _name_nameless_sizes(inputs: Sequence[ir.Value]) -> None:
    ranked = {value: value.shape for value in inputs if value.shape is not None}
    shapes = [[d if isinstance(d, int) else d.value for d in shape] for shape in ranked.values()]
    for value, shape in zip(ranked, named_sizes(shapes), strict=True):
        value.shape = ir.Shape(shape)


def _put_in_place(graph: ir.Graph, replacements: Mapping[ir.Value, ir.Value]) -> None:
    names = Namespace(ir.convenience.create_value_mapping(graph) if replacements else ())
    for old, new in replacements.items():
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        if old.is_graph_input():
            graph.inputs.remove(old)
        old.name = names.claim(str(old.name))  # its node may live on for another output
        if new.const_value is not None:
            graph.register_initializer(new)


def _drop_unneeded(graph: ir.Graph) -> None:
    for node in reversed(list(graph)):
        if not any(map(is_used, node.outputs)):
            for dead in (node, *(inner for body in subgraphs(node) for inner in walk(body))):
                dead.resize_inputs(0)
            graph.remove(node)
    read = {value for node in walk(graph) for value in present(node)}
    for name, value in list(graph.initializers.items()):
        if value not in read and not value.is_graph_output():
            del graph.initializers[name]


def _check_known(value: ir.Value) -> None:
    if value.type is not None and (is_tensor(value) or not isinstance(value.type, ir.TensorType)):
        return
    lacking, dtype = ("shape", "") if value.type else ("dtype", ":float32")
    raise UsageError(
        f"The model does not state the {lacking} of the input {value.name!r}.\n"
        f"Give it in the form --input {value.name}:Nx3x224x224{dtype}, where a word stays free."
    )


def _rename(labels: Labels, renamed: Mapping[str, str]) -> None:
    everyone = [*labels.inputs, *labels.outputs]
    olds = dict.fromkeys(label.source_name for label in everyone)
    for old, new in renamed.items():
        if old not in olds:
            raise unknown_name("--rename", "input or output", old, olds)
        if not new:
            raise UsageError(f"--rename {old}: the new name is empty.")
    for name, count in collections.Counter(renamed.get(old, old) for old in olds).items():
        if count > 1:
            raise UsageError(f"--rename would give {count} ports the name {name!r}.")
    for label in everyone:
        label.name = renamed.get(label.source_name, label.name)
