"""`diff` finds the edits that were made, and nothing else."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import build, parse
from random_graphs import generate

import irconv
from irconv import diff


def chain(count=12, seed=0):
    """Residual blocks that only their weights tell apart."""
    body = "".join(
        f"c{i} = Conv <pads = [1,1,1,1]> (t{i}, w{i})  r{i} = Relu(c{i}) "
        f"t{i + 1} = Add(t{i}, r{i}) "
        for i in range(count)
    )
    model = parse(f"(float[N,2,4,4] t0) => (t{count}) {{ {body} }}")
    for i, kernel in enumerate(np.random.default_rng(seed).normal(size=(count, 2, 2, 3, 3))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(kernel), f"w{i}"))
    return model


def maker(model, name):
    return next(node for node in model.graph.node if name in node.output)


def insert(model, after, operator):
    maker(model, after).output[0] = f"{after}_before"
    model.graph.node.append(onnx.helper.make_node(operator, [f"{after}_before"], [after]))


def bypass(model, name):
    node = maker(model, name)
    for reader in model.graph.node:
        reader.input[:] = [node.input[0] if x == name else x for x in reader.input]
    model.graph.node.remove(node)


def disguised(model, seed=0):
    """Every name is another, and the nodes are in another order."""
    model, names, rng = (
        onnx.load_from_string(model.SerializeToString()),
        {"": ""},
        random.Random(seed),
    )
    graph = model.graph

    def renamed(name):
        return names.setdefault(name, f"v{rng.random()}")

    for item in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        item.name = renamed(item.name)
    for dim in (d for x in graph.input for d in x.type.tensor_type.shape.dim if d.dim_param):
        dim.dim_param += "_other"
    for node in graph.node:
        node.input[:], node.output[:] = list(map(renamed, node.input)), map(renamed, node.output)
    graph.node.sort(key=lambda node: rng.random())
    return model


def summary(found):
    changed = {node.name: [change.what for change in node.changes] for node in found.changed}
    return [x.name for x in found.removed], [x.operator for x in found.added], changed


@pytest.mark.parametrize("seed", range(12))
def test_names_and_order_do_not_count_and_an_inserted_node_is_all_that_shows(seed):
    model, _ = generate(rng := random.Random(seed))
    assert diff(model, disguised(model, seed)).same
    edited = disguised(model, seed)
    returned = {value.name for value in edited.graph.output}
    live = [n.output[0] for n in edited.graph.node if n.output[0] in returned]
    insert(edited, rng.choice(live), "Sinh")
    assert summary(diff(model, edited)) == ([], ["Sinh"], {})


@pytest.mark.parametrize("retrained", [False, True])
def test_several_edits_in_a_repetitive_graph_are_each_found(retrained):
    edited = chain(seed=int(retrained))
    insert(edited, "c2", "Tanh")
    insert(edited, "t4", "Relu")
    bypass(edited, "r5")
    maker(edited, "c7").attribute[0].ints[:] = [0, 0, 2, 2]
    maker(edited, "r9").op_type = "Sigmoid"
    maker(edited, "t2").input.reverse()
    removed, added, changed = summary(diff(chain(), disguised(edited)))
    expected = {f"c{i}": ["input 1"] for i in range(12) if retrained}
    expected |= {"c7": ["pads", *["input 1"] * retrained], "r9": ["operator"]}
    assert (removed, added, changed) == (["r5"], ["Tanh", "Relu"], expected)


def test_a_moved_connection_is_found():
    edited = chain()
    maker(edited, "t11").input[0] = "t8"
    (change,) = diff(chain(), edited).changed[0].changes
    assert (change.what, change.before, change.after) == ("input 0", "Add 't10'", "Add 't8'")
    assert summary(diff(chain(), disguised(edited))) == ([], [], {"t11": ["input 0"]})


def test_a_removed_block_is_told_by_its_weights():
    edited = chain()
    bypass(edited, "t6")
    assert summary(diff(chain(), disguised(edited))) == (["c5", "r5", "t6"], [], {})


def test_a_weight_is_reported_with_its_largest_difference():
    edited = chain()
    kernel = onnx.numpy_helper.to_array(edited.graph.initializer[3]).copy()
    kernel[1, 0, 2, 2] += 0.25
    edited.graph.initializer[3].CopyFrom(onnx.numpy_helper.from_array(kernel, "w3"))
    found = diff(chain(), edited)
    assert summary(found) == ([], [], {"c3": ["input 1"]}) and found.unchanged == 35
    assert found.changed[0].changes[0].largest_difference == pytest.approx(0.25)


def test_spellings_of_one_graph_are_the_same():
    text = "(float[1,2,4,4] x) => (y) <float[2,2,3,3] w{}> {{ c = Conv {} (x, w)  y = {} }}"
    stated = "<group = 1, strides = [1,1], kernel_shape = [3,3], pads = [0,0,0,0]>"
    old = parse(text.format("", stated, "Squeeze <axes = [0]> (c)"), opset=11)
    assert diff(old, parse(text.format(", int64[1] a = {0}", "", "Squeeze(c, a)"))).same


def test_ports_and_subgraphs_are_compared():
    text = """(float[{}] x, bool c) => (y) {{ y = If(c) <
        then_branch = g () => (a) {{ a = LeakyRelu <alpha = {}> (x) }},
        else_branch = h () => (b) {{ b = LeakyRelu(x) }}> }}"""
    found = diff(parse(text.format("N", 0.1)), parse(text.format(2, 0.2)))
    assert summary(found) == ([], [], {"x": ["shape"], "a": ["alpha"]})
    assert (found.changed[1].changes[0].before, found.changed[1].changes[0].after) == ("0.1", "0.2")


def test_swapped_outputs_and_broken_shapes_show():
    text = "(float[2,3] x) => ({}) <float[{},4] w> {{ a = Relu(x)  b = MatMul(x, w) }}"
    model = parse(text.format("a, b", 3))
    assert summary(diff(model, parse(text.format("b, a", 3))))[2] == {
        "a": ["value"],
        "b": ["value"],
    }
    assert summary(diff(model, parse(text.format("a, b", 5))))[2] == {"b": ["input 1"]}


def test_dumps_show_what_a_pass_did(tmp_path):
    model = parse("(float[2,3] x) => (y) <float[4,3] w> { y = Gemm <transB = 1> (x, w) }")
    build(model, "torch", tmp_path, dump_passes=tmp_path)
    (raised,) = tmp_path.glob("*-raise-linear.txt")
    change = diff(tmp_path / "00-input.onnx", raised).changed[0].changes[0]
    assert (change.before, change.after) == ("Gemm", "irconv.Linear")
    raised.with_suffix(".onnx").unlink()
    with pytest.raises(irconv.UsageError, match="system's diff"):
        diff(model, raised)


def test_an_option_that_neither_model_takes_is_refused():
    with pytest.raises(irconv.UsageError, match="--argument is for a PyTorch class"):
        diff(chain(1), chain(1), arguments={"width": 2})


def test_the_command_prints_text_or_json(tmp_path):
    edited = chain(2)
    maker(edited, "c1").attribute[0].ints[:] = [0, 0, 2, 2]
    maker(edited, "c1").name = "\x1b[2J"
    onnx.save(chain(2), tmp_path / "a.onnx")
    onnx.save(edited, tmp_path / "b.onnx")
    command = [Path(sys.executable).with_name("irconv"), "diff", "a.onnx", "b.onnx"]
    text = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "~ Conv 'c1', now '\\x1b[2J'\n    pads: [1, 1, 1, 1] -> [0, 0, 2, 2]\n" in text
    assert not json.loads(subprocess.check_output([*command, "--json"], cwd=tmp_path))["same"]
