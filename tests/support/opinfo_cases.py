"""PyTorch's own samples of its operators (OpInfo), with hard values in place of theirs."""

import itertools
import warnings
from unittest import mock

import torch
from aten_cases import FINITE, INFINITE, INTEGERS, Case, drawn
from torch.utils import _pytree as pytree

with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

OPERATORS = {info.full_name: info for info in op_db}


def cases(name, dtype, most):
    """At most so many samples, spread over all that the operator has for this dtype."""
    info = OPERATORS[name]
    if dtype not in info.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = list(enumerate(itertools.islice(info.sample_inputs("cpu", dtype), 400)))
        if len(samples) > most:
            samples = [samples[(i + 1) * len(samples) // most - 1] for i in range(most)]
        made = (_case(f"{name} {dtype} #{i}", info, sample, dtype) for i, sample in samples)
        return [case for case in made if case]


def _operator(info):
    """Without the wrapper that seeds it, which would hide that a sample is random."""

    def call(*args, **kwargs):
        with mock.patch("torch.manual_seed"), mock.patch("torch.set_rng_state"):
            return info.op(*args, **kwargs)

    return call


def _case(name, info, sample, dtype):
    operator, mixes = _operator(info), not isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo)
    leaves, tree = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]
    if not places or any(leaves[i].layout != torch.strided for i in places):
        return None

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = pytree.tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], tree)
        return operator(*args, **kwargs)

    usual = [leaves[i].detach().contiguous() for i in places]
    feeds = [feed for feed in [usual, *_hard(usual, dtype, mixes)] if _is_taken(function, feed)]
    return Case(name, function, feeds, mixes) if feeds and feeds[0] is usual else None


def _hard(usual, dtype, mixes):
    """Where elements mix, it is chance whether an infinity gives NaN or itself."""
    if dtype == torch.bool:
        return
    floats = (FINITE,) if mixes else (FINITE, INFINITE)
    for values in floats if dtype.is_floating_point else (INTEGERS,):
        # Beside integer data there may be integer indices, which must stay as they are.
        count = len(usual) if dtype.is_floating_point or _broadcast(usual) else 1
        yield [
            drawn(values, *x.shape, seed=i, dtype=dtype) if x.dtype == dtype and i < count else x
            for i, x in enumerate(usual)
        ]


def _broadcast(tensors):
    return len(tensors) == 2 and tensors[0].shape == tensors[1].shape


def _is_taken(function, feed):
    """Whether PyTorch takes the feed, and gives real numbers without drawing any."""
    state = torch.get_rng_state()
    try:
        results = pytree.tree_leaves(function(*(x.clone() for x in feed)))
        arrays = [y.numpy() for y in results if torch.is_tensor(y)]
    except (RuntimeError, IndexError, ValueError, TypeError):
        return False
    is_real = bool(arrays) and all(y.dtype.kind != "c" for y in arrays)
    return is_real and torch.equal(state, torch.get_rng_state())
