"""A TFLite file of one fused LSTM, written directly, as no converter makes most of its forms."""

import flatbuffers
import numpy as np
from tensorflow.lite.python import schema_py_generated as schema


def lstm_file(folder, steps, extras=(), **options):
    """It takes `x0`, of shape (2, steps, 3). `extras` names the optional parts of the cell."""
    rng, buffers, tensors = np.random.default_rng(0), [schema.BufferT()], []
    width = 5 if "projection" in extras else 4

    def tensor(*shape, name=None, is_state=False, mean=0.0):
        if is_stored := not (name or is_state):
            buffers.append(
                schema.BufferT(np.float32(rng.normal(mean, 0.5, shape)).view("B").ravel())
            )
        place, name = len(buffers) - 1 if is_stored else 0, name or f"t{len(tensors)}"
        tensors.append(schema.TensorT(shape=shape, buffer=place, name=name, isVariable=is_state))
        return len(tensors) - 1

    def gates(count, *shape, needs=None, mean=0.0):
        if needs and needs not in extras:
            return [-1] * count
        is_coupled = "coupled" in extras
        return [-1 if is_coupled and not i else tensor(*shape, mean=mean) for i in range(count)]

    leading = (steps, 2) if options.get("timeMajor") else (2, steps)
    inputs = [tensor(*leading, 3, name="x0"), *gates(4, 4, 3), *gates(4, 4, width)]
    inputs += gates(3, 4, needs="peepholes") + gates(4, 4, mean=2.0)  # so that the cell fills up
    inputs += [tensor(width, 4), tensor(width)] if "projection" in extras else [-1, -1]
    inputs += [tensor(2, width, is_state=True), tensor(2, 4, is_state=True)]
    inputs += gates(4, 4, needs="normalisation")
    outputs = [tensor(*leading, width, name="y")]
    tanh = schema.ActivationFunctionType.TANH
    operator = schema.OperatorT(
        inputs=inputs,
        outputs=outputs,
        builtinOptionsType=schema.BuiltinOptions.UnidirectionalSequenceLSTMOptions,
        builtinOptions=schema.UnidirectionalSequenceLSTMOptionsT(tanh, **options),
    )
    code = schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM
    codes = [schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)]
    graph = schema.SubGraphT(tensors, inputs[:1], outputs, [operator])
    builder = flatbuffers.Builder()
    builder.Finish(schema.ModelT(3, codes, [graph], buffers=buffers).Pack(builder), b"TFL3")
    (path := folder / "model.tflite").write_bytes(builder.Output())
    return path, np.float32(rng.normal(size=(*leading, 3)))
