"""The module being written, and the printer of its methods."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends.printer import literals
from irconv.backends.printer.function import FunctionPrinter
from irconv.backends.printer.literals import call, tuple_of, unless
from irconv.backends.printer.sizes import Size
from irconv.backends.printer.source_file import SourceFile
from irconv.core import provenance, weights
from irconv.core.graph import array, dtype, rank
from irconv.core.names import Namespace, layer_name, weight_name
from irconv.core.support import Table

TABLE = Table()
lowering = TABLE.on

MOST_SPELLED_OUT = 8  # elements of a constant that stands in the source

# What an `nn.Module` has already.
_TAKEN = """
    add_module apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches
    eval extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu
    load_state_dict modules mtia named_buffers named_children named_modules named_parameters
    parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_module register_parameter requires_grad set_extra_state
    set_submodule share_memory state_dict T_destination to to_empty train training type xpu
    zero_grad
"""


def torch_dtype(value: ir.Value) -> str:
    return f"torch.{dtype(value).name}"


def unusual_dtype(value: ir.Value) -> object:
    return unless(torch_dtype(value), "torch.float32")


class Module:
    def __init__(self) -> None:
        self.file = SourceFile()
        self.members: dict[str, str] = {}  # the code of each layer, parameter and buffer
        self.weights: dict[str, ir.Value] = {}  # by their keys in the state dict
        self.methods: list[str] = []
        self.names = Namespace(_TAKEN.split())
        self.has_ties = False
        self._holders: dict[object, str] = {}
        self._shared: dict[object, str] = {}

    def member(
        self, wanted: str, code: str, state: Mapping[str, ir.Value], identity: object
    ) -> str:
        """`self.<name>`. Members of one identity are one member."""
        if identity not in self._shared:
            name = self._shared[identity] = self.names.claim(wanted)
            self.members[name] = code
            for key, weight in state.items():
                self._hold(f"{name}.{key}".rstrip("."), weight)
        return f"self.{self._shared[identity]}"

    def _hold(self, key: str, weight: ir.Value) -> None:
        """A trained weight that another member holds already is tied to that."""
        first = self._holders.setdefault(weights.identity(weight), key)
        if first != key and provenance.is_trained(weight) and ".running_" not in first + key:
            self.members[key], self.has_ties = f"self.{first}", True
        else:
            self.weights[key] = weight

    def method(
        self, name: str, graph: ir.Graph, inputs: Sequence[ir.Value], names: Sequence[str] = ()
    ) -> None:
        p = Printer(self, inputs, names)
        p.print_nodes(graph)
        p.body.add(f"return {', '.join([p[value] for value in graph.outputs])}")
        parameters = "".join(f", {parameter}: torch.Tensor" for parameter in p.parameters.values())
        result = ", ".join(["torch.Tensor"] * len(graph.outputs))
        result = result if len(graph.outputs) == 1 else f"tuple[{result}]"
        header = f"def {name}(self{parameters}) -> {result}:"
        self.methods.append(self.file.function(header, p, locate=name == "forward"))


class Printer(FunctionPrinter):
    def __init__(self, module: Module, inputs: Sequence[ir.Value], names: Sequence[str]) -> None:
        super().__init__(TABLE, inputs, names)
        self.module = module

    def layer(self, node: ir.Node, usual: str, code: str, **state: ir.Value | None) -> str:
        """A layer with weights. Layers that share all of them, and their settings, are one."""
        held = {key: weight for key, weight in state.items() if weight is not None}
        identity = code, *map(weights.identity, held.values())
        return self.module.member(layer_name(node, usual), code, held, identity)

    @property
    def device(self) -> str | None:
        """Where new tensors belong."""
        return f"{self[self.inputs[0]]}.device" if self.inputs else None

    def constant(self, value: ir.Value) -> str:
        shape, learned = weights.shape_of(value), provenance.is_learned(value)
        state = {}
        if not learned and 0 < np.prod(shape) <= MOST_SPELLED_OUT:
            plain = dtype(value).name in ("bool", "float32", "int64")
            contents = call(
                "torch.tensor",
                literals.nested(array(value)),
                dtype=None if plain else torch_dtype(value),
            )
            code = f"nn.Buffer({contents}, persistent=False)"
        else:
            zeros = call("torch.zeros", *shape or ["()"], dtype=unusual_dtype(value))
            code, state = f"nn.{'Parameter' if learned else 'Buffer'}({zeros})", {"": value}
        return self.module.member(
            weight_name(value), code, state, weights.identity(value) if state else code
        )

    def tensor_of_sizes(self, value: ir.Value, elements: np.ndarray) -> str:
        listed = f"[{', '.join(map(str, elements.flat))}]" if rank(value) else elements.item()
        element = unless(torch_dtype(value), "torch.int64")
        code = call("torch.tensor", listed, dtype=element, device=self.device)
        return f"{code}.reshape{tuple_of(elements.shape)}" if rank(value) > 1 else code

    def axis_size(self, tensor: str, axis: int) -> str:
        return f"{tensor}.shape[{axis}]"

    def element(self, tensor: str) -> str:
        return f"int({tensor})"

    def smaller(self, a: object, b: object) -> Size:
        return Size(f"min({a}, {b})")

    def index(self, indices: ir.Value, size: object) -> str:
        """Indices for a function that takes no negative ones."""
        code = self[indices]
        if self.is_never_negative(indices):
            return code
        return f"torch.where({code} < 0, {code} + {size}, {code})"
