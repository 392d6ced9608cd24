"""Gradients of many small functions at once, in the source's framework and in a trainable build."""

import runpy

import numpy as np

import irconv

SHAPE = 6, 8


def _feeds():
    rng = np.random.default_rng(0)
    drawn = {
        "ordinary": rng.normal(size=(2, *SHAPE)),
        "ties": rng.choice([-2, -1, 0, 0, 0.5, 1, 2, 6], (2, *SHAPE)),
        "large": rng.choice([-1e8, -200, -30, 1e-6, 25, 95, 3e3, 1e8], (2, *SHAPE)),
    }
    drawn["large"] *= rng.uniform(0.9, 1.1, (2, *SHAPE))
    drawn["ties"][:, 0], drawn["ties"][0, 1], drawn["ties"][1, 2] = 0, 1, drawn["ties"][0, 2]
    return {name: pair.astype(np.float32) for name, pair in drawn.items()}


FEEDS = _feeds()  # each is a pair of inputs


def _upstream(y):
    return np.random.default_rng(1).uniform(0.5, 2, tuple(y.shape)).astype(np.float32)


def _flat(slopes, tensors):
    """No gradient counts as zeros."""
    pairs = zip(slopes, tensors, strict=True)
    return np.concatenate(
        [np.zeros(tuple(x.shape)).ravel() if g is None else np.ravel(g) for g, x in pairs]
    )


def _torch_gradients(model, feed, of_weights):
    import torch

    inputs = [torch.tensor(x, requires_grad=True) for x in feed]
    wanted = [*inputs, *(model.parameters() if of_weights else ())]
    for y in model(*inputs):
        slopes = [None] * len(wanted)
        if y.requires_grad:
            upstream = torch.tensor(_upstream(y))
            slopes = torch.autograd.grad(y, wanted, upstream, retain_graph=True, allow_unused=True)
        yield _flat(slopes[:2], inputs), _flat(slopes, wanted)[2 * feed[0].size :]


def _keras_gradients(model, feed, of_weights):
    import tensorflow as tf

    inputs = [tf.constant(x) for x in feed]
    wanted = [*inputs, *(w.value for w in model.trainable_weights if of_weights)]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        outputs = model(inputs)
    for y in outputs:
        slopes = tape.gradient(y, wanted, tf.constant(_upstream(y)))
        slopes = [g if g is None else tf.convert_to_tensor(g) for g in slopes]
        yield _flat(slopes[:2], inputs), _flat(slopes, wanted)[2 * feed[0].size :]


def gradients(model, feed, of_weights=False):
    """For each output, the inputs' gradients and the weights'.

    The latter are sorted and without zeros, since the frameworks store weights in other orders.
    """
    compute = _keras_gradients if hasattr(model, "trainable_weights") else _torch_gradients
    return [(x, np.sort(w[w != 0])) for x, w in compute(model, feed, of_weights)]


def torch_source(cases, **weights):
    """`cases` take the two inputs and, if there are weights, the module."""
    import torch

    class Cases(torch.nn.Module):
        def forward(self, x, y):
            return tuple(case(x, y, *[self][: len(weights)]) for case in cases.values())

    module = Cases()
    for name, weight in weights.items():
        setattr(module, name, weight)
    return module.eval()


def keras_source(cases):
    import keras

    inputs = [keras.Input(batch_shape=SHAPE, name=name) for name in "xy"]
    return keras.Model(inputs, [case(*inputs) for case in cases.values()])


def build(source, target, folder):
    """The loaded model, and its text."""
    shapes = [f"{name}:{SHAPE[0]}x{SHAPE[1]}" for name in "xy"]
    options = {"inputs": shapes, "io_layout": "keep", "trainable": True, "verify": False}
    path = irconv.build(source, target, folder / target, **options).folder / "model.py"
    return runpy.run_path(str(path))["load"](), path.read_text()


def differences(names, source, built, feeds=tuple(FEEDS), of_weights=False):
    """By case and feed, how the built gradients differ where the source's are finite."""
    found = {}
    for feed in feeds:
        sides = (gradients(model, FEEDS[feed], of_weights) for model in (source, built))
        for name, wants, gots in zip(names, *sides, strict=True):
            for want, got in zip(wants, gots, strict=True):
                if problem := _difference(got, want):
                    found[name, feed] = problem
    return found


def _difference(got, want):
    if got.shape != want.shape:
        return f"{got.size} gradients of weights, not {want.size}"
    known = np.isfinite(want)
    got, want = got[known], want[known]
    wrong = ~np.isclose(got, want, rtol=1e-3, atol=1e-4 * np.abs(want).max(initial=1))
    if not wrong.any():
        return None
    first = wrong.argmax()
    return f"{wrong.sum()} differ: {got[first]:.4g}, not {want[first]:.4g}"
