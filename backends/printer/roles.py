"""Suggests names for a tensor: from its use, the source's own variable, or its operator."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from irconv.backends.printer.naming import snake_case
from irconv.core import dtypes, modules, provenance
from irconv.core.graph import (
    attribute,
    dtype,
    is_constant,
    is_float,
    is_tensor,
    kind,
    made_by,
    only_reader,
    present,
    rank,
    required,
)
from irconv.core.indices import multiplies_positions
from irconv.core.names import words
from irconv.core.ops import families
from irconv.core.ops.operators import (
    ATTENTION,
    BINCOUNT,
    CAUSAL_MASK,
    GROUPED_LINEAR,
    LINEAR,
    LOG_BUCKETS,
    QUANTISE,
    REPEAT,
    RMS_NORM,
    ROTARY,
    STACK,
    plain_kind,
)

LONGEST = 24  # characters
FARTHEST = 6  # operators between a tensor and the use or the operator that names it

# The result means what the first operand does.
_KEEPING = families.RESHAPES | {"Cast", "Expand", "Identity", "Pad", "Slice", "Tile", "Transpose"}
_KEEPING |= {REPEAT}
_OPERANDS: dict[str, tuple[str | None, ...]] = {
    ATTENTION: ("q", "k", "v", "mask"),
    ROTARY: (None, "cos", "sin"),
    GROUPED_LINEAR: (None, None, "counts"),
    BINCOUNT: ("experts",),
    LOG_BUCKETS: ("distance",),
    "If": ("condition",),
    "GridSample": (None, "grid"),
    "LSTM": (*[None] * 5, "hidden", "cell"),
    **dict.fromkeys(["GRU", "RNN"], (*[None] * 5, "hidden")),
    **dict.fromkeys(["Cos", "Sin"], ("angles",)),
}
_SYNONYMS: dict[str | None, str] = {"q": "queries", "k": "keys", "v": "values"}
_RESULTS = {
    name: result
    for result, names in {
        "positions": "Range",
        "counts": BINCOUNT,
        "buckets": LOG_BUCKETS,
        "levels": f"{QUANTISE} DynamicQuantizeLinear",
        "indices": "ArgMax ArgMin NonZero",
        "weights": "Softmax",
        "gate": "HardSigmoid Sigmoid",
        "mean": "ReduceMean",
        "total": "CumSum ReduceSum",
        "highest": "Max ReduceMax",
        "lowest": "Min ReduceMin",
        "difference": "Sub",
        "product": "Einsum MatMul Mul",
        "ratio": "Div",
        "magnitude": "Abs",
        "root": "Sqrt",
        "cos": "Cos",
        "sin": "Sin",
        "part": "Slice Split",
        "selected": "Gather GatherElements GatherND TopK Where",
        "joined": f"Concat {STACK}",
        "padded": "Pad",
        "filled": "ConstantOfShape",
        "pooled": "AveragePool GlobalAveragePool MaxPool",
        "resized": "Resize irconv.Nearest",
        "normed": f"LayerNormalization {RMS_NORM}",
        "attended": ATTENTION,
    }.items()
    for name in names.split()
}
_VAGUE = re.compile(
    r"[a-z]{1,2}_?\d*|(hidden_states?|in|inputs?|out|outputs?|other|res|result|ret|size|constant"
    r"|sample|temp|tensor|tmp|val|y_hat)_?\d*|.*\d{3}.*"
)
_CACHED = re.compile(r"\d[._]([kv])(ey|alue)$")
_STEP = re.compile(r"(conv|dense|fc|layer|linear|proj|block)?[\d_]*")


def names(value: ir.Value) -> list[str]:
    """Names for the tensor, the best first. There is at least one."""
    role = by_use(value) or ("mask" if _is_mask(value) else None)
    found = [role, _SYNONYMS.get(role), in_source(value), _of_port(value)]
    found += [] if role else [_of_join(value), *_by_maker(value, FARTHEST)]
    best, maker = next(filter(None, found)), value.producer()
    parts = [part for part in modules.path(maker) if not _is_filler(part)] if maker else []
    found += [_if_telling(f"{part}_{best}") for part in parts[:1] if role]
    found += _of_mask(value) if role == "mask" else ()
    return list(filter(None, found))


def of_parameters(inputs: Sequence[ir.Value]) -> list[str]:
    """What to call the inputs of a block, a branch or a loop's step. The main one is `x`."""
    main = next((x for x in inputs if is_tensor(x) and is_float(x)), None)
    return ["x" if x is main or not inputs[1:] else _of_parameter(x) for x in inputs]


def _of_parameter(value: ir.Value) -> str:
    if not is_tensor(value):
        return "values"
    if not value.is_graph_input() or _of_port(value):
        return names(value)[0]
    if not rank(value) and not is_float(value):
        return "condition" if dtypes.is_bool(dtype(value)) else "count"
    return by_use(value) or "state"


def is_auxiliary(value: ir.Value) -> bool:
    """Whether the tensor has a role beside the main path, where `x` would mislead."""
    return not is_float(value) or by_use(value) is not None or _is_mask(value)


def _is_filler(part: str) -> bool:
    return bool(_STEP.fullmatch(part)) or part in ("model", "layers", "blocks", "transformer")


def in_source(value: ir.Value) -> str | None:
    """The source's variable for the tensor, if its name says something."""
    node = value.producer()
    if node is None or len(node.outputs) > 1:
        return None
    origin = provenance.node_origin(node)
    is_step = any(provenance.node_origin(reader) == origin for reader in node.successors())
    return None if is_step else _if_telling(origin.variable)


def is_telling(name: str) -> bool:
    """Whether the name is fit for a variable as it is."""
    return _if_telling(name) == name


def _if_telling(name: str) -> str | None:
    name = words(snake_case(name))
    is_usable = name.isidentifier() and not keyword.iskeyword(name) and len(name) <= LONGEST
    return name if is_usable and not _VAGUE.fullmatch(name) else None


def by_use(value: ir.Value, depth: int = FARTHEST) -> str | None:
    """The name that the operator which reads the tensor has for it, such as `q` or `cos`."""
    uses = list(value.uses())
    if value.is_graph_output() and (cached := _CACHED.search(str(value.name))):
        return cached[1]
    for node, index in uses:
        operands = _OPERANDS.get(kind(node)) or _in_attention(node)
        if role := (*operands, *[None] * len(node.inputs))[index]:
            return role
    found: set[str | None] = set()
    for node, index in uses[:4] if depth else ():
        is_kept = index == 0 and kind(node) in (*_KEEPING, ROTARY, RMS_NORM)
        if is_kept or _extends_cache(node) or (kind(node) == "And" and depth == FARTHEST):
            role = by_use(node.outputs[0], depth - 1)
            found.add(role and f"past_{role}" if _is_cache(value, node) else role)
        elif kind(node) != "Shape":
            found.add(None)
    return found.pop() if len(found) == 1 else None


def _in_attention(node: ir.Node) -> tuple[str | None, ...]:
    """The operands' roles in attention that stays spelled out, as it does with a soft cap."""
    if kind(node) != "MatMul" or any(map(is_constant, node.inputs)):
        return ()
    weights, reader = required(node), only_reader(node.outputs[0])
    while step := made_by(weights, "Cast", "Dropout", "Slice"):
        weights = required(step)
    if made_by(weights, "Softmax"):
        return None, "v"
    for _ in range(2 * FARTHEST):
        if reader is None or kind(reader) not in (*families.ELEMENTWISE, "Concat"):
            break
        reader = only_reader(reader.outputs[0])
    return ("q", "k") if reader and kind(reader) == "Softmax" else ()


def _extends_cache(node: ir.Node) -> bool:
    return kind(node) == "Concat" and required(node).is_graph_input() and len(node.inputs) == 2


def _is_cache(value: ir.Value, reader: ir.Node) -> bool:
    return _extends_cache(reader) and reader.inputs[0] is value


def _of_port(value: ir.Value) -> str | None:
    is_port = value.is_graph_input() or value.is_graph_output()
    return (
        _if_telling(value.name or "") if is_port and not re.search(r"\d", str(value.name)) else None
    )


def _of_join(value: ir.Value) -> str | None:
    """The name of a tensor that is set aside, and later joins the main path."""
    readers = [node for node in value.consumers() if kind(node) != "Shape"]
    if not is_float(value) or not is_tensor(value) or rank(value) < 2:
        return None
    projected = {by_use(node.outputs[0]) for node in readers if kind(node) == LINEAR}
    if projected == {"k", "v"}:
        return "encoder_states"
    joins = {kind(n) for n in readers if not any(map(is_constant, present(n)))}
    if len(readers) > 1 and "Add" in joins:
        return "residual"
    is_map = rank(value) > 3 and (len(readers) > 1 or "Add" in joins)
    return "skip" if is_map or (len(readers) > 1 and "Concat" in joins) else None


def _is_mask(value: ir.Value) -> bool:
    while is_float(value) and (node := made_by(value, "Where", *_KEEPING)):
        if kind(node) == "Where" and not all(map(is_constant, node.inputs[1:])):
            break
        value = required(node)
    is_flag = is_tensor(value) and dtypes.is_bool(dtype(value))
    return is_flag or (value.is_graph_input() and "mask" in str(value.name).lower())


def _of_mask(value: ir.Value) -> Iterator[str]:
    """What tells a mask from the others."""
    while node := made_by(value, "And", "Where", *_KEEPING):
        value = required(node)
    if node := made_by(value, CAUSAL_MASK):
        yield "sliding_mask" if attribute(node, "window") else "full_mask"
    elif (test := made_by(value, "Less", "LessOrEqual")) and made_by(test.inputs[0], "Abs"):
        yield "local_mask"
    elif made_by(value, "ReduceMax"):
        yield "has_keys"
    elif value.is_graph_input():
        yield "padding_mask"


def _by_maker(value: ir.Value, depth: int) -> Iterator[str]:
    node = value.producer()
    if node is None:
        yield _of_port(value) or ("inputs" if value.is_graph_input() else "values")
    elif kind(node) in _KEEPING and kind(node) not in _RESULTS and depth:
        yield from filter(None, [in_source(required(node))])
        yield from _by_maker(required(node), depth - 1)
    elif not is_float(value) and kind(node) in ("Add", "Max", "Min", "Neg", "Sub") and depth:
        main = min(present(node), key=lambda x: is_constant(x) or bool(made_by(x, "Mul")))
        yield from _by_maker(main, depth - 1)
    elif not is_float(value) and kind(node) == "Mul":
        yield "offsets"
    elif kind(node) == "TopK" and value.index() == 1:
        yield "order" if value.shape == required(node).shape else "indices"
    elif kind(node) == "DynamicQuantizeLinear":
        yield ("levels", "scale", "zero_point")[value.index() or 0]
    elif kind(node) == "Gather" and is_constant(node.inputs[0]) and is_float(value):
        yield "embeddings"
    elif plain_kind(node) in _RESULTS:
        yield _RESULTS[plain_kind(node)]
    else:
        layer = (*modules.path(node), "")[-2:][0] if plain_kind(node) in (LINEAR, "Conv") else ""
        word = re.sub(r"^(conv|fc|to)_|_(conv|fc|proj)$", "", layer)
        if not _STEP.fullmatch(word) and (name := _if_telling(word)):
            yield name
        yield "features" if is_tensor(value) and rank(value) > 3 else "hidden"


def of_constant(value: ir.Value) -> str:
    """What to call a constant that the source did not name."""
    if is_tensor(value) and dtypes.is_bool(dtype(value)):
        return "mask"
    if multiplies_positions(value):
        return "frequencies"
    for node, index in value.uses():
        x, after = node.inputs[0], only_reader(node.outputs[0])
        is_scaled = after and kind(after) in ("Div", "Mul") and any(map(is_constant, after.inputs))
        if (kind(node), index) == ("Sub", 1) and is_scaled:
            return "mean"
        if (kind(node), index) == ("Div", 1):
            return "std" if made_by(x, "Sub") else "divisor"
        if kind(node).startswith(("Gather", "Scatter")):
            return ("table", "indices", "updates")[index]
        if kind(node) in families.COMPARISONS:
            return "thresholds"
        if kind(node) == "Concat":
            return "suffix" if index else "prefix"
        if name := _CONSTANTS.get(plain_kind(node)):
            return name
    return by_use(value) or "values"


_CONSTANTS = {"Add": "offset", "Sub": "offset", "Mul": "scale", "Where": "fill", "Pow": "exponent"}
_CONSTANTS |= dict.fromkeys(["Conv", "ConvTranspose"], "kernel")
_CONSTANTS |= dict.fromkeys(["Einsum", "MatMul", LINEAR], "matrix")
