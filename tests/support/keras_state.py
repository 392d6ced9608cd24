"""Compares a stateful model's import with Keras, over several calls."""

import numpy as np
from keras_sources import noise, randomise
from tensorflow_sources import assert_close, run

from irconv.core.interfaces.source import Reading
from irconv.frontends import identify


def follows(model, shape, given=None, **options):
    """The import, once it has continued a sequence as the model does. `given` may be its file."""
    source = identify(given or randomise(model), Reading(**options))
    graph = (imported := source.lower()).graph
    inputs, outputs = ([value.name for value in side] for side in (graph.inputs, graph.outputs))
    state = [np.zeros(value.shape.numpy(), np.float32) for value in graph.inputs[1:]]
    assert state and outputs[-len(state) :] == [f"new_{name}" for name in inputs[1:]]
    for scale in (1, -2, 3):
        x = scale * noise(*shape)
        x[0, 0] = x[-1, -1] = 0  # for a mask
        feed = dict(zip(inputs, [x, *state], strict=True))
        got = run(imported, feed)
        assert_close(got, source.run(feed, outputs))  # which must leave the model's state alone
        want = model(x)
        want = want if isinstance(want, list | tuple) else [want]
        assert_close(got[: -len(state)], [np.asarray(y) for y in want])
        state = got[-len(state) :]
    return imported
