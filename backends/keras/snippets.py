"""Definitions that `model.py` gets if it uses them."""

from irconv.backends.keras.variables import CONSTANTS

REGISTER = "@keras.saving.register_keras_serializable(PACKAGE)"

WEIGHT = '''
def weight(anchor, name, shape, dtype="float32", trainable=True):
    """A stored tensor. A one-row Embedding holds it, which loads without a custom layer."""
    stored = dtype if "float" in dtype else "float32"
    table = layers.Embedding(1, int(np.prod(shape)), name=name, dtype=stored, trainable=trainable)
    values = ops.reshape(table(ops.zeros_like(ops.any(anchor), "int32")), shape)
    return values if stored == dtype else ops.cast(values, dtype)
'''

TRAINABLE_WEIGHT = '''
def weight(anchor, name, shape, dtype="float32", trainable=True, start=None, **penalties):
    """A stored tensor. A one-row Embedding holds it, which loads without a custom layer."""
    stored = dtype if "float" in dtype else "float32"
    initializer = "uniform" if start is None else keras.initializers.Constant(start)
    settings = {f"embeddings_{key}": penalty for key, penalty in penalties.items()}
    settings.update(name=name, dtype=stored, trainable=trainable)
    table = layers.Embedding(1, int(np.prod(shape)), initializer, **settings)
    values = ops.reshape(table(ops.zeros_like(ops.any(anchor), "int32")), shape)
    return values if stored == dtype else ops.cast(values, dtype)
'''

SHAPED_WEIGHT = '''
def shaped_weight(anchor, name, shape, dtype="float32", trainable=True, start=None, **penalties):
    """A stored tensor whose axes matter to its penalties. A PReLU holds it as its slopes."""
    initializer = "uniform" if start is None else keras.initializers.Constant(start)
    settings = {f"alpha_{key}": penalty for key, penalty in penalties.items()}
    slopes = layers.PReLU(initializer, name=name, dtype=dtype, trainable=trainable, **settings)
    return -slopes(-ops.broadcast_to(ops.ones_like(ops.any(anchor), dtype), (1, *shape)))[0]
'''

NUMPY_TENSOR = '''
def numpy_tensor(anchor, values, dtype="float32"):
    """A few numbers as a symbolic tensor, which needs no variable."""
    flat = np.array(values, dtype).ravel()  # a scalar would be saved without its dtype
    return ops.reshape(ops.where(ops.any(anchor), flat, flat), np.shape(values))
'''

AFTER = '''
def after(earlier, x):
    """`x`, once `earlier` is computed. So a shared layer updates its statistics in order."""
    return ops.where(ops.any(earlier), x, x)
'''

EQUAL_SIZES = '''
def equal_sizes(x, x_axis, y, y_axis):
    """Both tensors, if these axes are equally long. Otherwise, stacking raises an error."""
    lines = [
        ops.any(ops.expand_dims(z, -1), [i for i in range(z.ndim + 1) if i != axis])
        for z, axis in ((x, x_axis), (y, y_axis))
    ]
    checked = ops.any(ops.stack(lines))
    return ops.where(checked, x, x), ops.where(checked, y, y)
'''

EQUAL_SHAPES = '''
def equal_shapes(x, y):
    """Both tensors, if they have one shape. Otherwise, stacking raises an error."""
    checked = ops.any(ops.stack([ops.cast(x, "bool"), ops.cast(y, "bool")]))
    return ops.where(checked, x, x), ops.where(checked, y, y)
'''

MULTIPLE_OF = '''
def multiple_of(count, x, axis):
    """The tensor, if `count` divides this axis. Otherwise, reshaping raises an error."""
    line = ops.any(ops.expand_dims(x, -1), [i for i in range(x.ndim + 1) if i != axis])
    return ops.where(ops.any(ops.reshape(line, (-1, count))), x, x)
'''

WITH_CONSTANTS = f'''
def with_constants(model):
    """Fill in the masks, tables and other tensors that never train."""
    variables = {{variable.path: variable for variable in model.weights}}
    with np.load(Path(__file__).with_name("{CONSTANTS}")) as stored:
        for path, values in stored.items():
            variables[path].assign(values)
    return model
'''

WITH_STATISTICS = '''
def with_statistics(model):
    """Let each Normalization compute with the weights that were filled in."""
    for layer in model.layers:
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()
        for inner in [layer] if isinstance(layer, keras.Model) else getattr(layer, "models", ()):
            with_statistics(inner)
    return model
'''

CHANNELS_FIRST = '''
def channels_first(layer, x):
    """Call a layer with the channels first, where TensorFlow sums a large map accurately."""
    last = len(x.shape) - 1
    x = layer(ops.transpose(x, (0, last, *range(1, last))))
    return ops.transpose(x, (0, *range(2, last + 1), 1))
'''

SIZE = '''
def size(number):
    """An integer tensor as a size or a position."""
    return ops.cast(ops.clip(ops.cast(number, "int64"), -(2**30), 2**30), "int32")
'''

COMPUTED = '''
class Computed(keras.Layer):
    """A step that needs sizes which are known only when the model runs."""

    def __init__(self, shape, result="float32", **kwargs):
        super().__init__(**kwargs | {"autocast": False})
        self.shape, self.result, self.built = tuple(shape), result, True

    def compute_output_spec(self, *inputs):
        return keras.KerasTensor(self.shape, self.result)
'''

RANDOM = '''
class Random(Computed):
    """A step that draws other numbers at each call, also in a compiled function."""

    def __init__(self, shape, result="float32", **kwargs):
        super().__init__(shape, result, **kwargs)
        self.seeds = keras.random.SeedGenerator()
'''

IS_TRAINING = f'''
{REGISTER}
class IsTraining(Computed):
    """Whether the model is being trained, as a tensor."""

    def call(self, anchor, training=False):
        return ops.convert_to_tensor(bool(training))
'''

NESTED = '''
class Nested(keras.Layer):
    """Control flow around other models. Each of `results` is a shape and a dtype."""

    def __init__(self, *results, models, **kwargs):
        super().__init__(autocast=False, **kwargs)
        self.results, self.models, self.built = results, models, True

    def compute_output_spec(self, *inputs):
        results = [keras.KerasTensor(shape, dtype) for shape, dtype in self.results]
        return results[0] if len(results) == 1 else results

    def run(self, index, inputs):
        results = self.models[index](inputs[0] if len(inputs) == 1 else list(inputs))
        return keras.tree.flatten(results)

    def get_config(self):
        models = [keras.saving.serialize_keras_object(model) for model in self.models]
        return {"name": self.name, "results": self.results, "models": models}

    @classmethod
    def from_config(cls, config):
        models = [keras.saving.deserialize_keras_object(model) for model in config["models"]]
        return cls(*config["results"], models=models, name=config["name"])
'''

IF = f'''
{REGISTER}
class If(Nested):
    """Runs the first model if the first input is true, else the second."""

    def call(self, *inputs):
        condition = ops.reshape(inputs[0], ())
        results = ops.cond(condition, lambda: self.run(0, inputs), lambda: self.run(1, inputs))
        return results[0] if len(results) == 1 else results
'''

IF_TRAINING = f'''
{REGISTER}
class IfTraining(Nested):
    """Runs the first model in training, and the second in inference."""

    def call(self, inputs, training=False):
        results = self.run(0 if training else 1, inputs)
        return results[0] if len(results) == 1 else results
'''

LOOP = f'''
{REGISTER}
class Loop(Nested):
    """Repeats a model from (count, going, *state, *fixed) to (going, *state, *items).

    The results are the last state and the stacked items. It runs eagerly only.
    """

    def call(self, trips, going, state, fixed):
        carried, steps = len(state), []
        trips = int(ops.convert_to_numpy(trips).item())
        while len(steps) < trips and ops.convert_to_numpy(going).item():
            count = ops.convert_to_tensor(len(steps), "int64")
            going, *results = self.run(0, [count, going, *state, *fixed])
            state = results[:carried]
            steps.append(results[carried:])
        stacks = [ops.stack(items) for items in zip(*steps, strict=True)] or [
            ops.zeros([n or 0 for n in shape], dtype) for shape, dtype in self.results[carried:]
        ]
        results = [*state, *stacks]
        return results[0] if len(results) == 1 else results
'''

TRAINABLE_LOOP = f'''
{REGISTER}
class TrainableLoop(Loop):
    """A loop that TensorFlow can also trace, as `fit` does."""

    def __init__(self, *results, **kwargs):
        super().__init__(*results, **kwargs)
        self.supports_jit = False

    def call(self, trips, going, state, fixed):
        if keras.config.backend() == "tensorflow":
            import tensorflow as tf

            if not tf.executing_eagerly():
                return self.traced(tf, trips, going, state, fixed)
        return super().call(trips, going, state, fixed)

    def traced(self, tf, trips, going, state, fixed):
        carried, stacked = len(state), self.results[len(state) :]
        shapes = [tf.TensorShape(x.shape) for x in self.models[0].inputs[: 2 + carried]]
        trips = tf.reshape(tf.cast(trips, "int64"), ())

        def goes_on(count, going, state, lists):
            return tf.logical_and(count < trips, going)

        def step(count, going, state, lists):
            flags = [tf.reshape(x, [1] * len(shape)) for x, shape in zip((count, going), shapes)]
            going, *results = self.run(0, [*flags, *state, *fixed])
            state = list(map(tf.ensure_shape, results[:carried], shapes[2:]))
            place = tf.cast(count, "int32")
            lists = [items.write(place, x) for items, x in zip(lists, results[carried:])]
            return count + 1, tf.reshape(going, ()), state, lists

        lists = [tf.TensorArray(dtype, 0, True, infer_shape=False) for _, dtype in stacked]
        start = tf.constant(0, "int64"), tf.reshape(going, ()), list(state), lists
        invariants = tf.TensorShape(()), tf.TensorShape(()), shapes[2:], [None] * len(lists)
        count, _, results, lists = tf.while_loop(goes_on, step, start, invariants)
        for items, (shape, dtype) in zip(lists, stacked):
            empty = tf.zeros([n or 0 for n in shape], dtype)
            results.append(tf.cond(count > 0, items.stack, lambda empty=empty: empty))
        results = [tf.ensure_shape(x, shape) for x, (shape, _) in zip(results, self.results)]
        return results[0] if len(results) == 1 else results
'''

CHECK_SIZES = f'''
{REGISTER}
class {{name}}(keras.Layer):
    """Raises an error for input sizes that the model is not valid for."""

    def __init__(self, **kwargs):
        super().__init__(autocast=False, **kwargs)

    def compute_output_spec(self, inputs):
        return keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), inputs)

    def call(self, inputs):
        {{checks}}
        return inputs

    def require(self, holds, message):
        if keras.config.backend() == "tensorflow" and ops.is_tensor(holds):  # in a traced graph
            import tensorflow as tf

            tf.debugging.Assert(holds, [message])
        elif not holds:
            raise ValueError(message)
'''


ROTARY = """
def apply_rotary(x, cos, sin):
    first, second = ops.split(x, 2, axis=-1)
    return x * cos + ops.concatenate([-second, first], axis=-1) * sin
"""

ROTARY_PAIRS = """
def apply_rotary_pairs(x, cos, sin):
    partners = np.arange(x.shape[-1]) ^ 1
    signs = np.resize([-1, 1], x.shape[-1]).astype(x.dtype)
    return x * cos + ops.take(x, partners, axis=-1) * signs * sin
"""

CAUSAL_MASK = '''
def causal_mask(queries, keys, window=None):
    """Which keys each query sees. Both are (batch, length), and end at the same token."""
    rows, columns = (ops.flip(ops.cumsum(ops.ones_like(x[0], "int32"))) for x in (queries, keys))
    distance = columns - ops.expand_dims(rows, 1)
    return ops.logical_and(distance >= 0, distance < window) if window else distance >= 0
'''

RESIZE_LINEAR = '''
def resize_linear(x, sizes, align_corners=False):
    """Resize the spatial axes one by one. Keras resizes only images, and aligns no corners."""
    for axis, new in enumerate(sizes, 1):
        old = x.shape[axis]
        centres = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
        places = np.linspace(0, old - 1, new) if align_corners else centres
        low = places.astype("int32")
        share = (places - low).astype(x.dtype).reshape(-1, *[1] * (len(x.shape) - axis - 1))
        left, right = (ops.take(x, i, axis=axis) for i in (low, np.minimum(low + 1, old - 1)))
        x = left * (1 - share) + right * share
    return x
'''

POSITION_BUCKETS = '''
def position_buckets(distance, buckets, max_distance):
    """Half the buckets hold one distance each. The others widen, up to `max_distance`."""
    exact = buckets // 2
    share = ops.log(ops.cast(distance, "float32") / exact) / math.log(max_distance / exact)
    far = exact + ops.cast(share * (buckets - exact), distance.dtype)
    return ops.where(distance < exact, distance, ops.minimum(far, buckets - 1))
'''

QUANTIZE = '''
def quantize(x, scale, zero, low=0, high=255):
    """The integers that stand for `x`, as floats. `/` would use an inexact reciprocal."""
    return ops.clip(ops.round(ops.divide_no_nan(x, scale)) + zero, low, high)
'''

QUANTIZE_DYNAMIC = '''
def quantize_dynamic(x):
    """`x` as uint8, with the scale and the zero point that cover its range."""
    low, high = ops.minimum(ops.min(x), 0.0), ops.maximum(ops.max(x), 0.0)
    scale = ops.where(ops.equal(high, low), 1.0, (high - low) / 255.0)
    zero = ops.clip(ops.round(-low / scale), 0.0, 255.0)
    levels = ops.clip(ops.round(x / scale) + zero, 0.0, 255.0)
    return ops.cast(levels, "uint8"), scale, ops.cast(zero, "uint8")
'''

RESIZE_NEAREST = '''
def resize_nearest(x, sizes, shift=0.0):
    """Resize the axes in `sizes` as PyTorch does. Keras's own resizing reads other pixels."""
    for axis, new in sizes.items():
        old = ops.shape(x)[axis]
        step = ops.divide_no_nan(ops.cast(old, "float32"), ops.cast(new, "float32"))
        places = ops.cast((ops.cast(ops.arange(new), "float32") + shift) * step, "int32")
        x = ops.take(x, ops.minimum(places, old - 1), axis=axis)
    return x
'''

GROUPED_LINEAR = '''
def grouped_linear(x, weight, counts):
    """Each expert's linear layer on its own rows. `counts` has their numbers, in order.

    The rows are laid out in blocks of one height, so that no shape depends on the data.
    """

    def expert_at(places, lengths):
        is_past = ops.expand_dims(places, 1) >= ops.cumsum(lengths)[:-1]
        return ops.sum(ops.cast(is_past, "int32"), axis=1)

    rows, experts, counts = ops.shape(x)[0], weight.shape[0], ops.cast(counts, "int32")
    height = ops.maximum((rows + experts - 1) // experts, 1)
    spare = -counts % height
    padding = ops.cumsum(spare) - spare
    starts = ops.arange(ops.minimum(rows, 2 * experts)) * height
    owners = expert_at(starts, counts + spare)
    places = ops.expand_dims(starts - ops.take(padding, owners), 1) + ops.arange(height)
    blocks = ops.take(x, ops.minimum(places, rows - 1), axis=0)
    products = blocks @ ops.swapaxes(ops.take(weight, owners, axis=0), 1, 2)
    places = ops.arange(rows) + ops.take(padding, expert_at(ops.arange(rows), counts))
    return ops.take(ops.reshape(products, (-1, weight.shape[1])), places, axis=0)
'''

PAD_OR_CROP = '''
def pad_or_crop(x, amounts, fill=None):
    """Pad axes by (before, after), with `fill` or else their edges. A negative amount crops."""
    for axis, (before, after) in amounts.items():
        size = ops.shape(x)[axis]
        places = ops.arange(size + before + after) - before
        if fill is None:
            places = ops.maximum(places, ops.maximum(-before, 0))
            places = ops.minimum(places, size - 1 + ops.minimum(after, 0))
        else:
            x = ops.pad(x, [(0, int(i == axis)) for i in range(len(x.shape))], constant_values=fill)
            places = ops.where(ops.logical_and(places >= 0, places < size), places, size)
        x = ops.take(x, places, axis=axis)
    return x
'''

FUNCTIONS = {
    "pad_or_crop": PAD_OR_CROP,
    "grouped_linear": GROUPED_LINEAR,
    "resize_linear": RESIZE_LINEAR,
    "resize_nearest": RESIZE_NEAREST,
    "apply_rotary": ROTARY,
    "apply_rotary_pairs": ROTARY_PAIRS,
    "causal_mask": CAUSAL_MASK,
    "equal_shapes": EQUAL_SHAPES,
    "multiple_of": MULTIPLE_OF,
    "equal_sizes": EQUAL_SIZES,
    "position_buckets": POSITION_BUCKETS,
    "quantize": QUANTIZE,
    "quantize_dynamic": QUANTIZE_DYNAMIC,
}
CONTROL_FLOW = {"If": IF, "IfTraining": IF_TRAINING, "Loop": LOOP, "TrainableLoop": TRAINABLE_LOOP}
# What the definitions above are called, apart from the functions that `RESERVED` lists.
NAMES = "Computed", "IsTraining", "Nested", "Random", "after", "with_statistics", *CONTROL_FLOW
