"""Every use of a private name of Keras, with the reason why no public call does the job.

pyproject.toml allows only the minor versions of Keras that these names were tested with.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import random
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from irconv.core.host.patching import replaced

# Attributes that irconv replaces for a while, and that have no public setter in one version.
VARIABLE_REGULARISER, VARIABLE_CONSTRAINT = "_regularizer", "_constraint"
WEIGHT_LOSSES = "_callable_losses"  # of a Keras 2 layer
BESSEL_CORRECTION = "_bessels_correction_test_only"  # of Keras 2's fused BatchNormalization


def activity_attribute(is_2: bool) -> str:
    """The attribute for a layer's activity regulariser. Keras 2's wrappers hide the public one."""
    return "_activity_regularizer" if is_2 else "activity_regularizer"


def all_layers(layer: Any, recursive: bool = True) -> list[Any]:
    """The layer, then its sublayers. Only a model has the public `layers`."""
    return list(layer._flatten_layers(recursive=recursive))


def own_parameters(layer: Any, is_2: bool) -> list[Any]:
    """The variables that a layer itself made trainable. The public list is empty once frozen."""
    return layer._trainable_weights if is_2 else layer._trainable_variables


def has_own_weights(layer: Any) -> bool:
    """Whether a Keras 2 layer itself holds weights. The public lists include its sublayers'."""
    return bool(layer._trainable_weights or layer._non_trainable_weights)


def call_records(layer: Any) -> list[list[Any]]:
    """The lists that each call of a layer appends to. Keras 3 exposes none of them."""
    found = (getattr(layer, x, None) for x in ("_inbound_nodes", "_outbound_nodes", "_losses"))
    return [items for items in found if isinstance(items, list)]


def autocasts(layer: Any, is_2: bool) -> bool:
    """Whether the layer casts float inputs to its own dtype. Only Keras 3 exposes the flag."""
    return getattr(layer, "_autocast" if is_2 else "autocast", False)


def mask_of(tensor: Any) -> Any:
    """The mask that a tensor carries, or None. Keras's docs name the attribute, and no getter."""
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    """Attach a mask. The only public way is to call a layer that computes one."""
    tensor._keras_mask = mask


def producer_name(tensor: Any) -> str:
    """The name of the layer that made a symbolic tensor, which the tensor's own name omits."""
    return tensor._keras_history[0].name


def functional_of(sequential: Any, is_2: bool) -> Any:
    """The functional model behind a Sequential, or None before it has seen an input shape."""
    if is_2:
        return sequential if sequential._is_graph_network else None
    return sequential._functional


def nodes_by_depth(graph: Any) -> dict[int, list[Any]]:
    """A model's calls in Keras's order. `get_config` has them only if every layer serialises."""
    return graph._nodes_by_depth


def weight_regularisers(layer: Any) -> list[tuple[Any, Any]]:
    """The variable and regulariser in each loss of a Keras 2 layer, or Nones for another loss.

    Keras 2 keeps a regulariser only inside the closure that computes its loss.
    """

    def unpack(loss: Any) -> tuple[Any, Any]:
        inner = loss.args[0] if isinstance(loss, functools.partial) else None
        if not isinstance(inner, functools.partial) or not inspect.isfunction(inner.func):
            return None, None
        if inner.func.__qualname__.split(".")[:2] != ["Layer", "_handle_weight_regularization"]:
            return None, None
        return inner.args[0], inspect.getclosurevars(inner.func).nonlocals["regularizer"]

    return [unpack(loss) for loss in getattr(layer, WEIGHT_LOSSES, ())]


def base_kernel(layer: Any, name: str) -> Any:
    """The kernel or embeddings of a LoRA layer. The public property adds the update to it."""
    return getattr(layer, f"_{name}")


def attention_parts(layer: Any, is_2: bool) -> SimpleNamespace:
    """The sublayers and equations of MultiHeadAttention. Keras 3 exposes the dense layers only."""
    sides, prefix = ("query", "key", "value", "output"), "_" if is_2 else ""
    return SimpleNamespace(
        **{side: getattr(layer, f"{prefix}{side}_dense") for side in sides},
        softmax=layer._softmax,
        dropout=layer._dropout_layer,
        score_equation=layer._dot_product_equation,
        combine_equation=layer._combine_equation,
    )


def quantised_weight(layer: Any) -> Any:
    """The object that dequantises a layer's weight, or None. `kernel` gives the bare codes."""
    return layer._quantized_weight() if hasattr(layer, "_quantized_weight") else None


def input_quantisation_axis(layer: Any) -> Any:
    """The axis over which an int8 layer scales its input, which no config states."""
    return layer._quantization_geometry().inputs_quantization_axis


def loops_over_steps(layer: Any) -> bool:
    """Whether Keras 2's TimeDistributed may loop instead of reshaping. No config states it."""
    return not layer._always_use_reshape


def has_fused_kernel(layer: Any) -> bool:
    """Whether a Keras 2 RNN takes its cuDNN path, where dropout differs. No config states it."""
    return getattr(layer, "_could_use_gpu_kernel", False)


@contextlib.contextmanager
def stateless(layer: Any, directions: list[Any], is_2: bool) -> Iterator[None]:
    """Make a recurrent layer return its state, and keep none. Keras 2's flag is a property."""
    with contextlib.ExitStack() as stack:
        for part in (layer, *directions):
            stack.enter_context(replaced(part, "_stateful" if is_2 else "stateful", False))
            stack.enter_context(replaced(part, "return_state", True))
            stack.enter_context(any_batch(part, is_2))
            if is_2:  # a call with an initial state overwrites it
                stack.enter_context(replaced(part, "state_spec", vars(part).get("state_spec")))
        yield


def any_batch(layer: Any, is_2: bool) -> contextlib.AbstractContextManager[None]:
    """Lift a stateful layer's check of the batch size, which has no switch."""
    return replaced(layer, "_input_spec" if is_2 else "_expected_batch_size", None)


@contextlib.contextmanager
def with_state(layer: Any, keras: Any, is_2: bool, tensors: list[Any]) -> Iterator[None]:
    """Swap a recurrent layer's state. `reset_states` would fix its batch, and stop gradients."""
    tree, tensors = sys.modules["tensorflow"].nest if is_2 else keras.tree, list(tensors)
    name, structure = "_states" if is_2 else "states", layer.states

    def assign(index: int, value: Any, **options: Any) -> None:
        if is_2:  # a tensor that passes for a variable
            tensors[index] = sys.modules["tensorflow"].identity(value)
            tensors[index].assign = functools.partial(assign, index)
        else:
            tensors[index] = keras.Variable("zeros", value.shape, value.dtype, trainable=False)
            tensors[index].assign(value)
        vars(layer)[name] = tree.pack_sequence_as(structure, tensors)

    with replaced(layer, name, structure):
        for index, tensor in enumerate(tensors):
            assign(index, tensor)
        yield


def random_functions(is_2: bool) -> Any:
    """The object whose methods draw for stock layers, which bypass the public `keras.random`."""
    backend = sys.modules["tf_keras.src.backend" if is_2 else "keras.src.backend"]
    return backend.RandomGenerator if is_2 else backend.random


def safe_mode_of_keras_2(is_on: bool) -> contextlib.AbstractContextManager[None]:
    """Set Keras 2's safe mode, for which `model_from_json` has no argument."""
    return sys.modules["tf_keras.src.saving.serialization_lib"].SafeModeScope(is_on)


def _keras_3_state() -> Any:
    return sys.modules["keras.src.backend.common.global_state"].GLOBAL_STATE_TRACKER


def outside_any_call(is_2: bool) -> contextlib.AbstractContextManager[None]:
    """Hide the enclosing call, in which Keras 3 keeps a `training` flag for the calls to come."""
    if is_2:
        return contextlib.nullcontext()
    return replaced(_keras_3_state(), "current_call_ctx", None)


@contextlib.contextmanager
def global_state_unchanged(is_2: bool) -> Iterator[None]:
    """Restore name counters and seed generators on exit. `clear_session` can only reset them."""
    with contextlib.ExitStack() as stack:
        module = sys.modules.get("tensorflow.python.eager.context")
        context = module and module.context_safe()
        if getattr(context, "_rng", None) is not None:  # `tf.random.set_seed` was called
            stack.enter_context(replaced(context, "_rng", random.Random()))
        if is_2:
            backend = sys.modules["tf_keras.src.backend"]
            counters, seeds = backend.get_default_graph_uid_map(), backend._SEED_GENERATOR
            stack.callback(backend.OBSERVED_NAMES.intersection_update, set(backend.OBSERVED_NAMES))
            stack.callback(counters.update, dict(counters))
            stack.callback(counters.clear)  # callbacks run last to first
            generator = copy.copy(getattr(seeds, "generator", None))
            stack.enter_context(replaced(seeds, "generator", generator))
        else:
            state = _keras_3_state()
            counters = copy.copy(getattr(state, "object_name_uids", None))
            stack.enter_context(replaced(state, "object_name_uids", counters))
            stack.enter_context(replaced(state, "global_seed_generator", None))
        yield
