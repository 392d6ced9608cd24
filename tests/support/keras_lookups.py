"""Lookups, buckets and encodings, each with inputs at its boundaries."""

import numpy as np

WORDS = [307, 101, -5, 2**40 + 1, 205]
MANY = [7 * index**2 + 3 for index in range(300)][::-1]
BOUNDS = [-0.5, 0.0, 0.1, 0.1, 0.7]
IDS = np.array([[307, 0, -1], [2**40, 2**40 + 1, 101], [101, 101, -5], [-6, 206, 205]])
AROUND = np.add.outer(MANY, [-1, 0, 1])
KNOWN = np.array([[1, 1, 0], [3, 2, 4]])


def near(bounds):
    bounds = np.float32([*bounds, np.inf, -np.inf, np.nan, -0.0])
    sides = np.stack([np.nextafter(bounds, -np.inf), bounds, np.nextafter(bounds, np.inf)], 1)
    return np.where(abs(sides) < 1e-38, 0, sides)  # TensorFlow takes a subnormal for zero


def lookup(x, **settings):
    return "IntegerLookup", {"vocabulary": WORDS} | settings, x


CASES = {
    "lookup": lookup(IDS, num_oov_indices=3, mask_token=0),
    "long_lookup": lookup(AROUND, vocabulary=MANY),
    "buckets": ("Discretization", {"bin_boundaries": BOUNDS}, near(BOUNDS)),
    "counts": ("CategoryEncoding", {"num_tokens": 5, "output_mode": "count"}, KNOWN),
    "int32": lookup(np.int32([[101, 4]])),
    "floats": lookup(np.float32([[101, 101.5, 4]])),
    "no_oov": lookup(np.array([[205, -5]]), num_oov_indices=0),
    "inverted": lookup(np.arange(-1, 9)[None], invert=True, mask_token=9, oov_token=-7),
    "padded": lookup(IDS, output_mode="count", max_tokens=9, pad_to_max_tokens=True),
    "tf_idf": lookup(IDS, output_mode="tf_idf", idf_weights=[0.5, 1.0, 2.0, 3.0, 0.25]),
    "many_buckets": ("Discretization", {"bin_boundaries": MANY[::-1]}, near(MANY)),
    "whole_buckets": ("Discretization", {"bin_boundaries": [1.5, 3, 2**24]}, KNOWN * 2**23 - 1),
    "doubles": ("Discretization", {"bin_boundaries": BOUNDS}, np.array([[0.1, 0.7, -0.5]])),
}
for mode in ("one_hot", "multi_hot", "count"):
    shaped = (lambda x: x.reshape(-1, 1)) if mode == "one_hot" else np.asarray
    output = {"output_mode": mode}
    CASES[f"lookup_{mode}"] = lookup(shaped(IDS), mask_token=0, num_oov_indices=2, **output)
    CASES[f"long_{mode}"] = lookup(shaped(AROUND // 2), vocabulary=MANY, mask_token=1, **output)
    CASES[f"buckets_{mode}"] = "Discretization", output | CASES["buckets"][1], shaped(near(BOUNDS))
    CASES[f"encoding_{mode}"] = "CategoryEncoding", output | {"num_tokens": 6}, shaped(KNOWN)


def model_for(keras, name):
    """The model and its input."""
    kind, settings, x = CASES[name]
    port = keras.Input(x.shape[1:], dtype=x.dtype.name)
    return keras.Model(port, getattr(keras.layers, kind)(**settings)(port)), x
