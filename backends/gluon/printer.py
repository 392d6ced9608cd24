"""Prints `hybrid_forward`, and gathers the members that it uses.

MXNet has no tensor of rank 0. One is held with the shape (1,).
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv import backend as b

TABLE = b.Table()
lowering = TABLE.on

# What a `HybridBlock` has already, and what `hybrid_forward` is given beside its inputs.
_TAKEN = """
    apply cast collect_params export forward hybrid_forward hybridize infer_shape infer_type
    initialize load load_parameters load_params name name_scope optimize_for params prefix
    register_child register_forward_hook register_forward_pre_hook register_op_hook save
    save_parameters save_params summary F self
"""


def _trains(weight: ir.Value) -> bool:
    """Whether a layer's weight is one that the source trains."""
    origin = b.weight_origin(weight)
    return origin is not None and not (origin.is_buffer or origin.is_frozen)


class Printer(b.FunctionPrinter):
    """Prints the whole graph as one method. The Gluon lowerings get it as `p`."""

    def __init__(
        self, inputs: Sequence[ir.Value], names: Sequence[str], is_trainable: bool
    ) -> None:
        safe = [f"{name}_in" if name.strip("_") == "params" else name for name in names]
        super().__init__(TABLE, inputs, safe)
        self.members: dict[str, str] = {}  # the code of each layer and parameter
        self.weights: dict[str, ir.Value] = {}  # by their keys in the file
        self.is_trainable = is_trainable
        self.frozen: list[str] = []  # the keys of the parameters that must not train
        self._names = b.Namespace([*_TAKEN.split(), *self.parameters.values()])
        self._known: dict[object, str] = {}

    def layer(
        self, node: ir.Node, default_name: str, code: b.Call, **state: ir.Value | None
    ) -> str:
        """Add a layer and call it on the node's input. Layers that share weights are tied."""
        held = {key: weight for key, weight in state.items() if weight is not None}
        shared = code.function, *map(b.weight_identity, held.values())
        if (code, shared) not in self._known:
            name = self._names.claim(b.layer_name(node, default_name) if held else default_name)
            self._known[code, shared], self.members[name] = name, code
            first = self._known.setdefault(shared, name)
            if first != name and held and self.is_trainable:
                self.members[name] = code.with_keywords(params=f"self.{first}.params")
            else:
                self.weights |= {f"{name}.{key}": weight for key, weight in held.items()}
                still = (k for k, w in held.items() if not (k.startswith("running") or _trains(w)))
                self.frozen += [f"{name}.{key}" for key in still if self.is_trainable]
        return f"self.{self._known[code, shared]}({self[b.required(node)]})"

    def is_number(self, value: ir.Value) -> bool:
        """MXNet passes a literal to its kernels as a float64, which would round a large integer."""
        is_integer = b.is_constant(value) and b.dtype(value).kind == "i"
        return super().is_number(value) and not (is_integer and abs(b.array(value).item()) > 2**53)

    def constant(self, value: ir.Value) -> str:
        if (identity := b.weight_identity(value)) not in self._known:
            name = self._known[identity] = self._names.claim(b.weight_name(value))
            self.weights[name] = value
            self.frozen += [name] if b.is_frozen(value) else []
            self.members[name] = b.call(
                "self.params.get",
                repr(name),
                shape=b.tuple_of(b.dims(value) or [1]),
                dtype=b.unless(repr(b.dtype(value).name), "'float32'"),
                differentiable=b.unless(b.is_learned(value), True),
            )
        return f"params[{self._known[identity]!r}]"

    def tensor_of_sizes(self, value: ir.Value, elements: np.ndarray) -> str:
        code = f"F.array({b.tuple_of(elements.flat)}, dtype={b.dtype(value).name!r})"
        return f"{code}.reshape({elements.shape})" if elements.ndim > 1 else code

    def element(self, tensor: str) -> str:
        return f"int({tensor}.asscalar())"
