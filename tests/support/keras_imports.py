"""What the Keras front end says of a model's training."""

import json

import onnx_ir as ir
import onnxruntime
from keras_sources import agrees, noise, randomise

from irconv.core import provenance, training
from irconv.core.graph import walk
from irconv.core.training import Kind, Training


class Imported:
    """A model imported for training, once it has given what Keras gives in inference."""

    def __init__(self, source, *shape, feed=None, **options):
        self.source = randomise(source)
        self.feed = feed or [noise(*(shape or (3, *source.inputs[0].shape[1:])))]
        self.model = agrees(source, self.feed, trainable=True, training=True, **options)
        self.nodes = list(walk(self.model.graph))
        self.weights = {
            name: value
            for name, value in self.model.graph.initializers.items()
            if provenance.is_declared(value)
        }

    def behaviours(self, *kinds):
        marks = [x for of in (*self.nodes, *self.weights.values()) for x in training.marks(of)]
        return [x for x in (*marks, *Training.of(self.model).behaviours) if x.kind in kinds]

    def owners(self, kind):
        return sorted({item.owner for item in self.behaviours(kind)})

    def settings(self, kind):
        return [dict(item.settings) for item in self.behaviours(kind)]

    def configs(self, kind):
        return [json.loads(item["config"]) for item in self.settings(kind)]

    @property
    def refused(self):
        return {item.owner: item.detail for item in self.behaviours(Kind.OTHER)}

    @property
    def operators(self):
        return [node.op_type for node in self.nodes]

    @property
    def rates(self):
        """Of plain dropout."""
        ratios = (node.inputs[1] for node in self.nodes if node.op_type == "Dropout")
        return [round(float(ratio.const_value.numpy()), 6) for ratio in ratios]

    def in_training(self):
        """The outputs with every If on the mode taking its training branch."""
        modes = [x for x in self.nodes if Kind.MODE in (item.kind for item in training.marks(x))]
        for node in modes:
            node.op_type = "Not"
        session = onnxruntime.InferenceSession(ir.to_proto(self.model).SerializeToString())
        for node in modes:
            node.op_type = "Identity"
        names = [value.name for value in self.model.graph.inputs]
        return session.run(None, dict(zip(names, self.feed, strict=True)))


def chain(keras, shape, *layers):
    x = y = keras.Input(shape)
    for layer in layers:
        y = layer(y)
    return keras.Model(x, y, name="net")


def custom(keras, call, name="own", weights=(), **parts):
    """A layer of the user's. `call(self, x, training)` finds the parts and weights on `self`."""

    class Own(keras.layers.Layer):
        def __init__(self):
            super().__init__(name=name)
            for key, part in parts.items():
                setattr(self, key, part)
            for key, settings in dict(weights).items():
                setattr(self, key, self.add_weight(name=key, initializer="ones", **settings))

        def call(self, x, training=None):
            return call(self, x, training)

    return Own()
