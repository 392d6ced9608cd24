"""The streamed weights file against the safetensors library's own."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from irconv.backends.torch import weights_file
from irconv.core import weights
from irconv.core.graph import array
from irconv.core.ops.limits import PRIMITIVE_DTYPES


@pytest.mark.parametrize("dtypes", [[], [*PRIMITIVE_DTYPES, ml_dtypes.bfloat16]])
def test_the_file_is_the_one_that_the_library_writes(dtypes, tmp_path):
    numbers, values = np.random.default_rng(0).uniform(0, 9, (40, 30)), {}
    for element in map(np.dtype, dtypes):
        matrix = weights.from_array(numbers.astype(element))
        values[f'{element} "é"'] = matrix
        values[f"{element}.lazy"] = weights.transpose(matrix, (1, 0))
        values[f"{element}.scalar"] = weights.from_array(np.ones((), element))
        values[f"{element}.empty"] = weights.from_array(np.ones((0, 3), element))
    weights_file.save(values, tmp_path / "weights")
    arrays = {key: np.asarray(array(value), order="C") for key, value in values.items()}
    assert (tmp_path / "weights").read_bytes() == safetensors.numpy.save(arrays)
