"""Every pass and every target against onnxruntime, on random graphs.

IRCONV_EXAMPLES sets how many graphs each target gets.
"""

import os
import tempfile
from pathlib import Path

import onnx
import pytest
from helpers import TARGETS, assert_close, build, run
from hypothesis import HealthCheck, given, settings, strategies
from random_graphs import generate

EXAMPLES = int(os.environ.get("IRCONV_EXAMPLES", 25))


def check_random_graph(random, target):
    model, values = generate(random)
    with tempfile.TemporaryDirectory() as folder:
        # A channels-last target takes the graph through every pass.
        dumps = (
            {"dump_passes": Path(folder, "dumps"), "io_layout": "keep"}
            if target == "tf" and random.randrange(2)
            else {}
        )
        built = build(model, target, folder, **dumps)
        call = built.runner(inner=[name for name in built.provenance["tensors"] if name in values])
        for index, x in enumerate(values["x"]):
            wanted = [values[value.name][index] for value in model.graph.output]
            for path in sorted(Path(folder).glob("dumps/*.onnx")):
                for got, want in zip(run(onnx.load(path), {"x": x}), wanted, strict=True):
                    assert_close(got, want, path.name)
            outputs, inner = call({"x": x})
            for name, got in inner.items():
                assert_close(got, values[name][index], name)
            for got, want, port in zip(outputs, wanted, built.report.outputs, strict=True):
                assert_close(got, want, port.name)


@pytest.mark.parametrize("target", [*TARGETS, "tflite"])
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(random=strategies.randoms(use_true_random=True))
def test_outputs_inner_tensors_and_dumps_match(target, random):
    check_random_graph(random, target)
