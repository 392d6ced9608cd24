"""All that a target of your own may import from irconv. `docs/adding-a-target.md` shows how.

The modules that these names come from are private, and may move.
"""

from irconv.backends.conditions import Check as SizeCheck
from irconv.backends.conditions import checks as size_checks
from irconv.backends.printer.arguments import (
    expand_target,
    pad_pairs,
    reshape_target,
    resize_target,
)
from irconv.backends.printer.calls import Call, call, number, one_or_all, tuple_of, unless
from irconv.backends.printer.classes import ClassSource, suite
from irconv.backends.printer.function import FunctionPrinter
from irconv.backends.printer.sizes import Size
from irconv.backends.printer.source_file import SourceFile
from irconv.backends.summing import has_large_maps
from irconv.core.errors import SetupError, UnsupportedError
from irconv.core.graph import (
    array,
    attribute,
    dims,
    dtype,
    is_constant,
    kind,
    rank,
    reduced_axes,
    required,
    slice_axes,
    slice_steps,
    transpose_perm,
    unit_axes,
)
from irconv.core.interfaces.target import Emitted, Place, Runner, Target
from irconv.core.names import Namespace, layer_name, weight_name
from irconv.core.ops import limits
from irconv.core.ops.operators import LINEAR
from irconv.core.ops.resizing import ATTRIBUTES as RESIZE_ATTRIBUTES
from irconv.core.ops.resizing import Resizing
from irconv.core.ops.support import Limit, Table, limit
from irconv.core.ops.windows import ATTRIBUTES as WINDOW_ATTRIBUTES
from irconv.core.ops.windows import SPREAD_ATTRIBUTES, Spread, Window
from irconv.core.ports import ports
from irconv.core.provenance import behaviour, is_frozen, is_learned, is_trained, weight_origin
from irconv.core.training import Kind, Training
from irconv.core.weights import identity as weight_identity
from irconv.core.weights import reshape as reshape_weight

__all__ = [  # noqa: RUF022  (by purpose)
    # Being a target.
    "Target", "Emitted", "Place", "Runner", "ports", "SetupError", "UnsupportedError",
    # Checking the conditions on free sizes.
    "SizeCheck", "size_checks",
    # Saying which nodes it takes.
    "Table", "Limit", "limit", "limits", "LINEAR",
    # Reading nodes and values.
    "kind", "attribute", "required", "dims", "rank", "dtype", "is_constant", "array",
    "has_large_maps", "reduced_axes", "slice_axes", "slice_steps", "transpose_perm", "unit_axes",
    "Window", "WINDOW_ATTRIBUTES", "Spread", "SPREAD_ATTRIBUTES", "Resizing", "RESIZE_ATTRIBUTES",
    # Weights and names.
    "is_learned", "is_trained", "weight_identity", "reshape_weight",
    "Namespace", "layer_name", "weight_name",
    # Training as the source does.
    "Kind", "Training", "behaviour", "is_frozen", "weight_origin",
    # Printing Python.
    "FunctionPrinter", "SourceFile", "ClassSource", "suite", "Size",
    "Call", "call", "number", "one_or_all", "tuple_of", "unless",
    "expand_target", "pad_pairs", "reshape_target", "resize_target",
]  # fmt: skip
