"""Computes complex tensors as their real and imaginary parts, since ONNX has no such arithmetic.

`split` edits a functional program, so that tracing it again leaves complex tensors only next to the
Fourier transforms. onnxscript translates those.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from irconv.core.errors import SourceError
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.aten.helpers import positions
from irconv.frontends.pytorch.aten.registry import aten

# These move, pick or add elements, and so act on each part by itself.
_SEPARATE = """
    _to_copy _unsafe_view add alias cat chunk clone constant_pad_nd contiguous copy cumsum detach
    diagonal empty empty_like expand expand_as fill flatten flip full full_like gather index
    index_put index_select lift_fresh_copy masked_fill mean mT narrow neg new_empty new_full
    new_zeros pad permute reflection_pad1d reflection_pad2d repeat replication_pad1d
    replication_pad2d reshape resolve_conj resolve_neg roll rsub scalar_tensor select select_scatter
    slice slice_scatter split split_with_sizes squeeze stack sub sum t tile transpose tril triu
    type_as unbind unflatten unfold unsqueeze view view_as where zeros zeros_like
"""
_DATA = "fill_value", "input", "other", "s", "self", "src", "tensors", "value", "values"
_PHASES = "angle", "atan2", "log", "pow", "sqrt"  # they jump where the imaginary part changes sign


@dataclass(frozen=True)
class _Complex:
    real: Any
    imag: Any


def has_complex(node: Node) -> bool:
    """Whether the node gives a complex tensor."""
    return any(
        torch.is_tensor(x) and x.is_complex() for x in pytree.tree_leaves(node.meta.get("val"))
    )


def split(program: ExportedProgram) -> None:
    """Make the program's calls take and give pairs of real tensors."""
    graph, signature = program.graph, program.graph_signature
    ports = *signature.user_inputs, *signature.user_outputs
    if any(has_complex(node) and node.name in ports for node in graph.nodes):
        raise SourceError(
            "forward takes or returns a complex tensor, and a converted model's ports are real.\n"
            "Use torch.view_as_complex on the way in, and torch.view_as_real on the way out."
        )
    touched = [
        node
        for node in graph.nodes
        if node.op == "call_function" and any(map(has_complex, (node, *node.all_input_nodes)))
    ]
    has_phase = any(graphs.name(node) in _PHASES for node in touched) or any(
        graphs.name(node) == "atan2" for node in graph.nodes
    )
    for node in touched:
        if node.target is not operator.getitem:
            node.target = _on_parts(node.target, graphs.name(node), has_complex(node), has_phase)
    for node in graph.nodes:  # the parts have other strides, which may allow no view
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target is aten._neg_view.default:
            node.target = aten.neg.default
    graphs.recompile(program.graph_module)


def _on_parts(target: Any, name: str, gives_complex: bool, has_phase: bool) -> Callable[..., Any]:
    def on_parts(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map(_split, (args, kwargs))
        result: Any = NotImplemented
        if name in _RULES:
            result = _RULES[name](*args, **kwargs)
        elif name in _PRODUCTS:
            result = _product(lambda factors: target(*factors), args)
        elif name in _SEPARATE.split() and gives_complex:
            result = _separately(target, args, kwargs)
        elif name in ("new_ones", "ones", "ones_like") and gives_complex:
            result = _lifted(_separately(target, args, kwargs).real)
        elif name in ("sym_size", "sym_numel"):
            result = target(args[0].real, *args[1:])
        if result is not NotImplemented:
            return result
        result = pytree.tree_map(_split, target(*_whole(args), **_whole(kwargs)))
        if has_phase and name in ("stft", "_fft_r2c"):
            return _with_real_ends(result, graphs.bind(target, args, kwargs))
        return result

    return on_parts


def _split(x: Any) -> Any:
    if isinstance(x, complex):
        return _Complex(x.real, x.imag)
    if torch.is_tensor(x) and x.is_complex():
        parts = torch.view_as_real(x)
        return _Complex(parts.select(-1, 0), parts.select(-1, 1))
    return x


def _whole(tree: Any) -> Any:
    def joined(z: _Complex) -> Any:
        return (
            torch.view_as_complex(_stacked(z))
            if torch.is_tensor(z.real)
            else complex(z.real, z.imag)
        )

    return pytree.tree_map_only(_Complex, joined, tree)


def _stacked(z: _Complex) -> Tensor:
    return torch.stack([z.real, z.imag], -1)


def _lifted(x: Any) -> _Complex:
    if isinstance(x, _Complex):
        return x
    return _Complex(x, torch.zeros_like(x) if torch.is_tensor(x) else x and 0.0)


def _separately(target: Any, args: Any, kwargs: Any) -> Any:
    names = [item.name for item in target._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    if isinstance(given.get("alpha"), _Complex):
        return NotImplemented

    def call(part: str) -> Any:
        def own(name: str) -> Any:
            if name in _DATA:
                return pytree.tree_map(lambda x: getattr(_lifted(x), part), given[name])
            return given[name].to_real() if name == "dtype" and given[name] else given[name]

        return target(*map(own, names[: len(args)]), **{name: own(name) for name in kwargs})

    return pytree.tree_map(_Complex, call("real"), call("imag"))


def _with_real_ends(z: Any, given: dict[str, Any]) -> Any:
    """A real signal's first and middle frequencies are real. Noise would flip their phase."""
    if not isinstance(z, _Complex) or isinstance(x := given["self"], _Complex):
        return z
    is_real: Any = True
    for axis in given.get("dim", [-2]):
        period = given.get("n_fft") or x.shape[axis]
        index = positions(z.imag, axis)
        is_real = ((index == 0) | (2 * index == period)) & is_real
    return _Complex(z.real, torch.where(is_real, 0.0, z.imag))


def _product(multiply: Callable[[Sequence[Any]], Any], factors: Sequence[Any]) -> _Complex:
    """Expand a function that is linear in each factor. Real factors add no terms."""
    choices = [[(0, x.real), (1, x.imag)] if isinstance(x, _Complex) else [(0, x)] for x in factors]
    parts: list[Any] = [None, None]
    for chosen in sorted(itertools.product(*choices), key=lambda row: sum(n for n, _ in row)):
        power = sum(n for n, _ in chosen)  # of i
        term, before = multiply([x for _, x in chosen]), parts[power % 2]
        if before is not None:
            term = before - term if power % 4 > 1 else before + term
        parts[power % 2] = term
    return _Complex(*parts)


def _multiply(a: Any, b: Any) -> _Complex:
    return _product(lambda factors: factors[0] * factors[1], [a, b])


def _einsum(equation: str, operands: Sequence[Any], **path: Any) -> _Complex:
    return _product(lambda factors: torch.einsum(equation, *factors), operands)


def _linear(x: Any, weight: Any, bias: Any = None) -> _Complex:
    y = _product(lambda factors: torch.nn.functional.linear(*factors), [x, weight])
    return y if bias is None else _Complex(y.real + bias.real, y.imag + bias.imag)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> _Complex:
    if isinstance(b, _Complex):  # scaled first, so that no square overflows
        size = _magnitude(b)
        a, b = _multiply(a, _Complex(b.real / size, -b.imag / size)), size
    return _Complex(a.real / b, a.imag / b)


def _magnitude(z: _Complex) -> Any:
    if not torch.is_tensor(z.real):
        return abs(complex(z.real, z.imag))
    return torch.linalg.vector_norm(_stacked(z), dim=-1)  # its gradient at 0 is 0, as in PyTorch


def _angle(z: _Complex) -> Tensor:
    return torch.atan2(z.imag, z.real)


def _polar(size: Tensor, angle: Tensor) -> _Complex:
    return _Complex(size * angle.cos(), size * angle.sin())


def _power(z: Any, exponent: Any) -> Any:
    if not isinstance(z, _Complex) or not isinstance(exponent, int | float):
        return NotImplemented
    if exponent in (2, 3):
        return functools.reduce(_multiply, [z] * int(exponent))
    return _polar(_magnitude(z) ** exponent, _angle(z) * exponent)


def _sign(z: _Complex) -> _Complex:
    size = _magnitude(z)
    return _divide(z, torch.where(size == 0, 1.0, size))


def _conjugate(z: _Complex) -> _Complex:
    return _Complex(z.real, -z.imag)


_PRODUCTS = "bmm", "dot", "matmul", "mm", "mul", "mv"
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_conj", "_conj_physical", "conj", "conj_physical"), _conjugate),
    **dict.fromkeys(("view_as_real", "view_as_real_copy"), _stacked),
    "abs": _magnitude,
    "angle": _angle,
    "complex": lambda real, imag: _Complex(*torch.broadcast_tensors(real, imag)),
    "div": _divide,
    "einsum": _einsum,
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "imag": lambda z: z.imag,
    "linear": _linear,
    "log": lambda z: _Complex(_magnitude(z).log(), _angle(z)),
    "mH": lambda z: _Complex(z.real.mT, -z.imag.mT),
    "polar": _polar,
    "pow": _power,
    "real": lambda z: z.real,
    "reciprocal": lambda z: _divide(1.0, z),
    "sgn": _sign,
    "sqrt": lambda z: _power(z, 0.5),
    "view_as_complex": lambda x: _Complex(x.select(-1, 0), x.select(-1, 1)),
}
