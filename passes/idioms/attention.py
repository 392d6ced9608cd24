"""Recognise scaled dot-product attention.

    p = Softmax(MatMul(q * a, Transpose(k) * b) * c + mask); y = MatMul(Where(IsNaN(p), 0, p), v)
        ->  y = Attention<scale = a * b * c>(q, k, v, mask)

The products may be Einsums, and the mask a Where. It stays spelled out if anything else reads the
scores or the weights. Dropout of the weights becomes an attribute, for targets that take it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import axes, dtypes
from irconv.core.axes import Perm
from irconv.core.builder import Builder
from irconv.core.graph import (
    Dim,
    attribute,
    attributes,
    constant,
    dims,
    dtype,
    is_float,
    is_ranked,
    is_used,
    kind,
    made_by,
    made_only_for,
    operand,
    present,
    rank,
    required,
    scalar,
    transpose_perm,
    walk,
)
from irconv.core.kinks import Kink
from irconv.core.ops import schemas
from irconv.core.ops.operators import ATTENTION, LINEAR, SWAP_HEADS
from irconv.core.rewriting import Rules
from irconv.core.shapes.symbols import expression
from irconv.core.training import Training
from irconv.passes.idioms import masks
from irconv.passes.idioms.polynomials import number
from irconv.passes.registry import Goal, graph_pass

standard = Rules()
_ABSORBING = -1e30  # adding a score to this leaves it as it is
_FILL = "is_finite_fill"  # in the `meta` of an addend that stands for a Where on the scores


@graph_pass("raise-attention", "Recognise scaled dot-product attention")
def run(model: ir.Model, goal: Goal) -> bool:
    entries = goal.target.table.entries.get(ATTENTION, ())
    takes_dropout = any("dropout" in entry.keywords | entry.also_reads for entry in entries)
    rules = Rules()
    rule = functools.partial(_spelled_out, is_native=bool(entries), takes_dropout=takes_dropout)
    rules.on("MatMul", "Einsum")(rule)
    changed = rules.apply(model)
    if goal.target.layout is not None:  # the target that writes ONNX keeps ONNX's own operator
        changed |= standard.apply(model)
    nodes = list(walk(model.graph))
    for node in nodes:
        if kind(node) == ATTENTION:
            _order_projections(node)
    return changed or nodes != list(walk(model.graph))


def _order_projections(attention: ir.Node) -> None:
    """Reorder the nodes, so that those for the queries, keys and values run in that order."""
    assert attention.graph is not None
    following = attention
    for value in present(attention)[2::-1]:
        while step := made_only_for(value, LINEAR, "Reshape", "Transpose"):
            attention.graph.remove(step)
            following.prepend(step)
            following, value = step, required(step)


def _labels(node: ir.Node) -> list[str] | None:
    """Einsum's labels for the two operands and the result of a MatMul or an Einsum."""
    if len(node.inputs) != 2 or not is_ranked(node):
        return None
    count = rank(node.outputs[0])
    if not 3 <= count <= 5 or any(rank(x) != count for x in present(node)):
        return None
    batch = "ABC"[: count - 2]
    if kind(node) == "MatMul":
        return [f"{batch}ij", f"{batch}jk", f"{batch}ik"]
    parts = attribute(node, "equation").replace(" ", "").replace("->", ",").split(",")
    parts = [part.replace("...", "0123456"[: count + 3 - len(part)]) for part in parts]
    return parts if len(parts) == 3 and all(len(set(part)) == count for part in parts) else None


def _order(own: str, wanted: str) -> Perm | None:
    return tuple(map(own.index, wanted)) if sorted(own) == sorted(wanted) else None


def _factor(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """The tensor and the factor, if the node scales a tensor by a positive number."""
    if node is None:
        return None
    for index in (0, 1) if kind(node) == "Mul" else (0,):
        x, amount = required(node, index), number(node.inputs[1 - index])
        if amount and 0 < amount < math.inf and x.shape == node.outputs[0].shape:
            return x, amount if kind(node) == "Mul" else 1 / amount
    return None


def _unscaled(b: Builder, x: ir.Value, perm: Perm) -> tuple[ir.Value, float]:
    """Split `x.transpose(perm)` into a tensor and a constant factor."""
    scale = 1.0
    while True:
        if found := _factor(made_only_for(x, "Mul", "Div")):
            x, scale = found[0], scale * found[1]
        elif node := made_by(x, "Transpose"):
            x, perm = required(node), axes.permute(transpose_perm(node), perm)
        else:
            return b.transpose(x, perm), scale


def _softmax(probs: ir.Value) -> tuple[ir.Value, bool] | None:
    """The scores that these weights are the Softmax of, and whether NaN weights become 0."""
    guard, inner = made_only_for(probs, "Where"), probs
    if guard is not None:
        inner, test = required(guard, 2), made_only_for(guard.inputs[0], "IsNaN")
        if (
            test is None
            or test.inputs[0] is not inner
            or masks.uniform_value(required(guard, 1)) != 0
        ):
            return None
        if len(inner.uses()) != 2 or inner.is_graph_output() or inner.shape != probs.shape:
            return None
    elif not made_only_for(probs, "Softmax", "Cast"):
        return None
    if narrowing := made_by(inner, "Cast"):
        softmax = made_only_for(narrowing.inputs[0], "Softmax")
    else:
        softmax = made_by(inner, "Softmax")
    if softmax is None or attribute(softmax, "axis", -1) not in (-1, rank(probs) - 1):
        return None
    scores = required(softmax)
    if narrowing and (widening := made_only_for(scores, "Cast")) and dtype(scores).itemsize >= 4:
        scores = required(widening)
    return (scores, guard is not None) if scores.dtype == probs.dtype else None


def _masked_twice(probs: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """The scores and the mask, where Keras fills masked scores and then zeroes their weights."""
    zeroing = made_only_for(probs, "Where")
    softmax = made_only_for(zeroing.inputs[1], "Softmax") if zeroing else None
    filling = made_only_for(softmax.inputs[0], "Where") if softmax else None
    if not (zeroing and softmax and filling) or zeroing.inputs[0] is not filling.inputs[0]:
        return None
    mask, scores, fill = present(filling)
    is_masked_out = (number(fill) or 0) <= masks.MASKED_OUT and number(zeroing.inputs[2]) == 0
    is_last = attribute(softmax, "axis", -1) in (-1, rank(probs) - 1)
    return (scores, mask) if is_masked_out and is_last and rank(scores) == rank(probs) else None


def _scores(
    b: Builder, value: ir.Value, depth: int = 3
) -> tuple[ir.Node, float, list[ir.Value]] | None:
    """The product of queries and keys, its factor, and the tensors that are then added to it."""
    bare, scale = value, 1.0
    while found := _factor(made_only_for(bare, "Mul", "Div")):
        bare, scale = found[0], scale * found[1]
    if product := made_only_for(bare, "MatMul", "Einsum") or _swapped_product(b, bare):
        return product, scale, []
    node = made_only_for(value, "Add", "Sub", "Where") if depth else None
    if node is None or not is_ranked(node):
        return None
    for index in {"Add": (0, 1), "Sub": (0,), "Where": (1, 2)}[kind(node)]:
        if (inner := _scores(b, required(node, index), depth - 1)) is not None:
            added = _addends(b, node, index, inner[2], is_last=depth == 3)
            return (inner[0], inner[1], added) if added else None
    return None


def _swapped_product(b: Builder, value: ir.Value) -> ir.Node | None:
    """`q @ k.T`, where the value is `(k @ q.T).T`."""
    swap = made_only_for(value, "Transpose")
    product = made_only_for(swap.inputs[0], "MatMul") if swap else None
    if swap is None or product is None or _labels(product) is None:
        return None
    last = rank(value) - 1
    if (perm := transpose_perm(swap)) != (*range(last - 1), last, last - 1):
        return None
    return b.MatMul(*(b.transpose(x, perm) for x in present(product)[::-1])).producer()


def _addends(
    b: Builder, node: ir.Node, index: int, earlier: list[ir.Value], is_last: bool
) -> list[ir.Value] | None:
    """The masks that are added to the scores, input `index`, up to and including this node."""
    if kind(node) != "Where":
        other = required(node, 1 - index)
        return [*earlier, other if kind(node) == "Add" else b.Neg(other)]
    y, filler = node.outputs[0], required(node, 3 - index)
    fill = masks.uniform_value(filler)
    if fill is None or not _broadcasts(dims(filler), dims(required(node, index))):
        return None
    if is_last and not earlier and _ABSORBING < float(fill) <= masks.MASKED_OUT:
        fill = dtypes.finfo(dtype(y)).min  # so that a row without keys still gets uniform weights
    if not float(fill) <= _ABSORBING:
        return None
    # The fill takes the place of earlier masks. Added to them, it could overflow.
    sides = functools.reduce(b.Add, earlier) if earlier else b.constant(0, y), b.constant(fill, y)
    added = b.Where(node.inputs[0], *sides[:: 1 if index == 1 else -1])
    added.meta[_FILL] = math.isfinite(fill)
    return [added]


def _agree(left: Sequence[Dim], right: Sequence[Dim]) -> bool:
    """Whether the shapes may be equal. Free sizes that differ at run time make the call raise."""
    pairs = zip(left, right, strict=True)
    return all(a == b or not (isinstance(a, int) or isinstance(b, int)) for a, b in pairs)


def _broadcasts(own: Sequence[Dim], full: Sequence[Dim]) -> bool:
    pairs = zip(own[::-1], full[::-1], strict=False)
    return len(own) <= len(full) and all(a == 1 or _agree([a], [b]) for a, b in pairs)


def _groups(q: Sequence[Dim], k: Sequence[Dim]) -> int:
    """How many query heads share one key head."""
    heads, fewer = q[1], k[1]
    if len(q) != 4 or not (isinstance(heads, int) and isinstance(fewer, int)) or not fewer:
        return 1
    return max(heads // fewer, 1) if heads % fewer == 0 else 1


def _before_repeat_kv(x: ir.Value) -> ir.Value | None:
    """The keys or values before their heads were repeated for grouped-query attention."""
    merge = made_by(x, "Reshape")
    expand = made_only_for(merge.inputs[0], "Expand") if merge else None
    unit = made_by(expand.inputs[0], "Unsqueeze") if expand else None
    if expand is None or unit is None or not is_ranked(unit) or rank(required(unit)) != 4:
        return None
    (batch, heads, *rest), repeated = dims(required(unit)), dims(expand.outputs[0])
    if not isinstance(heads, int) or dims(unit.outputs[0]) != (batch, heads, 1, *rest):
        return None
    exact = repeated == (batch, heads, repeated[2], *rest)
    return required(unit) if exact and dims(x) == (batch, repeated[2] * heads, *rest) else None


def _attention(
    b: Builder,
    tensors: Sequence[ir.Value],
    scale: float,
    added: Sequence[ir.Value],
    guarded: bool,
    causal: bool = False,
    dropout: float | None = None,
) -> ir.Value | None:
    """Build Attention from the queries, keys and values, or return None if it would be inexact."""
    if dtype(tensors[0]).name not in (*dtypes.HALVES, "float32", "float64"):
        return None
    q, k, v = map(dims, tensors)
    shape, groups = (*q[:-1], k[-2]), _groups(q, k)
    if groups > 1 and v[1] == k[1]:
        k, v = ((own[0], q[1], *own[2:]) for own in (k, v))
    if 0 in (*q, *k, *v) or not _agree((*q[:-2], k[-2], q[-1]), k) or not _agree(k[:-1], v[:-1]):
        return None
    if not all(_broadcasts(dims(tensor), shape) for tensor in added):
        return None
    mask = masks.of(b, added, shape, causal)
    if mask is None:
        return None
    if mask.tensor and masks.rests_on_rounding(mask.tensor):
        return None  # where all of a row is masked, the result rests on how the sum is rounded
    bias = mask.tensor
    if Training.of(b.model).is_declared and bias is not None and is_float(bias):
        if any(x.meta.get(_FILL) for x in added):
            tensors, mask = _even_fully_masked_rows(b, tensors, mask)
        elif not guarded and masks.may_absorb_rows(bias):  # fused kernels guard against NaN
            b.origin = dataclasses.replace(b.origin, kink=Kink.SHARED)
    rows = ("zero" if guarded else "nan") if mask.may_mask_whole_rows else None
    settings = {"scale": scale, "causal": int(mask.causal), "groups": groups}
    return b.op(
        ATTENTION, *tensors, mask.tensor, **settings, fully_masked_rows=rows, dropout=dropout
    )


def _even_fully_masked_rows(
    b: Builder, tensors: Sequence[ir.Value], mask: masks.Mask
) -> tuple[Sequence[ir.Value], masks.Mask]:
    """Stop the gradient of scores that a Where replaced. An added mask would let it through.

    That matters only in a fully masked row, whose weights are uniform. A zero query gives the same.
    """
    is_open = b.Greater(b.ReduceMax(mask.tensor, [-1]), _ABSORBING)
    if (known := constant(is_open)) is not None and known.all():
        return tensors, mask
    opened = dataclasses.replace(mask, tensor=b.Where(is_open, mask.tensor, 0))
    return [b.Where(is_open, tensors[0], 0), *tensors[1:]], opened


def _before_dropout(probs: ir.Value) -> tuple[ir.Value, float | None]:
    """The input and the rate of a plain Dropout that made the weights, or else the weights."""
    node = made_only_for(probs, "Dropout")
    if node is None or operand(node, 2) or any(map(is_used, node.outputs[1:])):
        return probs, None
    rate = scalar(operand(node, 1))
    return (required(node), float(rate)) if rate and rate < 1 else (probs, None)


def _spelled_out(
    b: Builder, node: ir.Node, is_native: bool, takes_dropout: bool
) -> ir.Value | None:
    """Match from the last product, that of the attention weights and the values."""
    factors = [_before_dropout(x) if takes_dropout else (x, None) for x in present(node)]
    if not is_float(node.outputs[0]) or (labels := _labels(node)) is None:
        return None
    index = int(kind(node) == "Einsum" and _softmax(factors[0][0]) is None)
    twice = _masked_twice(factors[index][0]) if is_native else None
    if (softmax := (twice[0], True) if twice else _softmax(factors[index][0])) is None:
        return None
    probs, values, result = labels[index], labels[1 - index], labels[2]
    size = "".join(set(values) - set(probs))
    into, back = _order(values, probs[:-2] + probs[-1] + size), _order(probs[:-1] + size, result)
    if into is None or back is None or (scores := _scores(b, softmax[0])) is None:
        return None
    product, scale, added = scores
    if twice:
        if any(map(masks.may_absorb_rows, added)):  # the masked keys may then get the weight
            return None
        added.append(b.Where(twice[1], b.constant(0, twice[0]), -np.inf))
    if (pair := _queries_and_keys(product)) is None:
        return None
    (q, q_scale), (k, k_scale) = (_unscaled(b, x, perm) for x, perm in pair)
    v = b.transpose(required(node, 1 - index), into)
    keys, few = _before_repeat_kv(k), _before_repeat_kv(v)
    if keys and few and dims(keys)[1] == dims(few)[1] and dims(q)[1] == dims(k)[1]:
        k, v = keys, few
    scale *= q_scale * k_scale
    y = _attention(b, [q, k, v], scale, added, guarded=softmax[1], dropout=factors[index][1])
    return y and b.transpose(y, back)


def _queries_and_keys(product: ir.Node) -> list[tuple[ir.Value, Perm]] | None:
    """The queries and the keys, each with the permutation to (..., length, head size)."""
    if (labels := _labels(product)) is None:
        return None
    scores, found = labels[2], []
    first = int(scores[-2] not in labels[0])
    size = "".join(set(labels[0]) - set(scores))
    for index, length in ((first, scores[-2]), (1 - first, scores[-1])):
        if (perm := _order(labels[index], scores[:-2] + length + size)) is None:
            return None
        found.append((required(product, index), perm))
    return found


@standard.on("Attention")
def standard_operator(b: Builder, node: ir.Node) -> ir.Value | None:
    """Convert ONNX's own Attention, if it has no cache, window or soft cap."""
    usual = schemas.defaults("Attention", b.opset)
    tensors, mask = present(node)[:3], operand(node, 3)
    given = {name for name, value in attributes(node).items() if value != usual.get(name)}
    if given - {"is_causal", "kv_num_heads", "q_num_heads", "scale"} or any(node.inputs[4:]):
        return None
    if any(map(is_used, node.outputs[1:])) or len({x.dtype for x in tensors}) > 1:
        return None
    if not all(isinstance(dims(x)[-1], int) and dims(x)[-1] != 0 for x in tensors):
        return None
    if packed := rank(tensors[0]) == 3:
        heads = [attribute(node, f"{name}_num_heads") for name in ("q", "kv", "kv")]
        for index, (x, count) in enumerate(zip(tensors, heads, strict=True)):
            split = b.Reshape(x, [0, 0, count, dims(x)[2] // count])
            tensors[index] = b.transpose(split, SWAP_HEADS)
    if mask is not None:
        if dims(mask)[-1:] != dims(tensors[1])[2:3]:
            return None  # a shorter one is padded
        if mask.dtype == ir.DataType.BOOL:
            mask = b.Where(mask, b.constant(0, tensors[0]), -np.inf)
    scale = attribute(node, "scale", float(expression(dims(tensors[0])[-1])) ** -0.5)
    if scale <= 0 or (mask and mask.dtype != tensors[0].dtype):
        return None
    causal = bool(attribute(node, "is_causal"))
    y = _attention(b, tensors, scale, [mask] if mask else [], guarded=True, causal=causal)
    if y is None or not packed:
        return y
    return b.Reshape(b.transpose(y, SWAP_HEADS), [0, 0, dims(y)[1] * dims(y)[3]])
