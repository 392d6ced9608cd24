"""Names that collide, and modules that are called in unusual ways."""

import subprocess

import onnx
import pytest
from helpers import check, parse
from ruff import find_ruff_bin


class Chain:
    """A model in which each step reads the last, and stands in a module."""

    def __init__(self, first="x"):
        self.first = self.last = first
        self.lines, self.scopes, self.held = [], [], {}

    def add(self, scope, operator, *more, first=None):
        given, self.last = [first or self.last, *more], f"t{len(self.lines)}"
        self.lines.append(f"{self.last} = {operator}({', '.join(given)})")
        self.scopes.append(scope)
        return self.last

    def weight(self, name, shape):
        return self.held.setdefault(name, (f"w{len(self.held)}", shape))[0]

    def linear(self, scope):
        held = self.weight(f"{scope}.weight", "4,4"), self.weight(f"{scope}.bias", "4")
        return self.add(scope, "Gemm <transB = 1>", *held)

    def body(self, scope, functions=("Tanh", "Sin", "Cos", "Atan")):
        for number, function in enumerate(functions):
            self.linear(f"{scope}.fc{number}")
            self.add(scope, function)

    def model(self, classes=(), inputs=None, before=""):
        held = ", ".join(f"float[{shape}] {short}" for short, shape in self.held.values())
        inputs = f"float[N,4] {self.first}" if inputs is None else inputs
        text = " ".join([*self.lines, before])
        model = parse(f"({inputs}) => (float[] {self.last}) <{held}> {{ {text} }}")
        if before:
            model.graph.node.insert(0, model.graph.node.pop())
        model.producer_name = "pytorch"
        names = {short: name for name, (short, _) in self.held.items()}
        for tensor in model.graph.initializer:
            tensor.name = names[tensor.name]
        for node, scope in zip(model.graph.node[bool(before) :], self.scopes, strict=True):
            node.input[:] = [names.get(name, name) for name in node.input]
            parts = scope.split(".") if scope else []
            paths = ["", *(".".join(parts[: i + 1]) for i in range(len(parts)))]
            kinds = [dict(classes).get(path, "torch.nn.Linear") for path in paths]
            onnx.helper.set_metadata_props(
                node,
                {
                    "pkg.torch.onnx.name_scopes": repr([*paths, "op"]),
                    "pkg.torch.onnx.class_hierarchy": repr([*kinds, "aten.op"]),
                },
            )
        return model


def clean(built):
    command = [find_ruff_bin(), "check", "--isolated", "--no-cache", built.folder / "model.py"]
    found = subprocess.run(command, capture_output=True, text=True)
    assert found.returncode == 0, found.stdout


def test_a_module_called_twice_on_other_constants(tmp_path):
    c = Chain()
    for turn in range(2):
        c.body("cell")
        c.add("cell", "MatMul", c.weight(f"val_{turn}", "4,4"))
        c.add("", "Erf")
    check(c.model({"cell": "Cell"}), "torch", tmp_path, trainable=True)


def test_a_numbered_class_name_is_not_one_of_the_source(tmp_path):
    c, classes = Chain(), {"a": "Cell", "b": "Cell", "c": "Cell2"}
    for scope, functions in zip(
        "abc", ("Tanh Sin Cos", "Erf Atan Asinh", "Sigmoid Abs Neg"), strict=True
    ):
        c.body(scope, functions.split())
    clean(check(c.model(classes), "torch", tmp_path, trainable=True))


@pytest.mark.parametrize("trainable", [False, True])
def test_an_optional_second_call_of_a_layer(tmp_path, trainable):
    c = Chain()
    for scope in "abcd":
        c.body(scope)
        if scope in "ab":
            c.linear(f"{scope}.fc0")
        c.add(scope, "Erf")
    check(c.model(dict.fromkeys("abcd", "Cell")), "torch", tmp_path, trainable=trainable)


def test_an_optional_layer_whose_key_is_no_identifier(tmp_path):
    c = Chain()
    for scope in "abcd":
        c.body(scope)
        if scope in "ab":
            c.linear(f"{scope}.my layer")
        c.add(scope, "Erf")
    check(c.model(dict.fromkeys("abcd", "Cell")), "torch", tmp_path, trainable=True)


def test_blocks_in_a_model_without_inputs(tmp_path):
    c = Chain()
    for scope in "abcd":
        c.body(scope)
    before = "x = RandomUniform <shape = [2, 4], low = 1.0, high = 1.0> ()"
    check(c.model(dict.fromkeys("abcd", "Cell"), "", before), "torch", tmp_path)


def test_a_setting_named_like_the_start_of_a_key(tmp_path):
    c = Chain()
    for scope in "abcd":
        c.linear(f"{scope}.negative_slope.inner")
        c.body(scope)
        c.linear(f"{scope}.dim.inner")
        c.add(scope, f"Softmax <axis = {int(scope in 'ab')}>")
    check(c.model(dict.fromkeys("abcd", "Cell")), "torch", tmp_path, trainable=True)


@pytest.mark.parametrize("key", ["_modules", "register_state_dict_pre_hook"])
def test_a_key_that_a_module_has_already(tmp_path, key):
    c = Chain()
    c.linear(key)
    check(c.model(), "torch", tmp_path, trainable=True)


@pytest.mark.parametrize("name", ["then_branch", "body", "loop_body", "if_true"])
def test_a_layer_named_like_a_method(tmp_path, name):
    model = parse("""(float[N,4] x, bool c) => (float[] y) <float[4,4] w, int64 n = {2}> {
        a = MatMul(x, w)
        b = If(c) <then_branch = t () => (float[] r) { s = Sin(a) u = Cos(s) r = Add(u, s) },
                   else_branch = e () => (float[] r) { s = Erf(a) u = Cos(s) r = Mul(u, s) }>
        y = Loop(n, , b) <body = l (int64 i, bool go, float[N,4] h) => (bool on, float[N,4] g) {
            on = Identity(go)  g = Tanh(h) }> }""")
    model.graph.initializer[-1].name = model.graph.node[0].input[1] = f"{name}.weight"
    check(model, "torch", tmp_path)


@pytest.mark.parametrize(
    ("target", "name"),
    [("torch", name) for name in ("q", "mask", "layer", "y", "Cell")]
    + [("keras", name) for name in ("name", "i", "cell")],
)
def test_the_name_of_an_input(tmp_path, target, name):
    c = Chain(name)
    for scope in "abcd":
        c.body(scope)
        c.add(scope, "Mul", name)
    clean(check(c.model(dict.fromkeys("abcd", "Cell")), target, tmp_path))


def test_keras_class_named_like_a_keyword(tmp_path):
    c = Chain()
    for scope in "abcd":
        c.body(scope)
    check(c.model(dict.fromkeys("abcd", "Lambda")), "keras", tmp_path)


def test_keras_flag_named_like_a_function(tmp_path):
    c, classes = Chain(), {}
    for scope in "abcd":
        start = c.last
        c.body(scope, ("Erf", "Asinh", "Softsign"))
        for inner in "uv":
            c.body(f"{scope}.{inner}")
            classes |= {scope: "Stage", f"{scope}.{inner}": "Residual"}
        if scope in "ab":
            c.add(scope, "Add", start)
        c.add(scope, "Erf")
    check(c.model(classes), "keras", tmp_path)


def test_a_module_called_twice_on_other_offsets(tmp_path):
    c = Chain()
    for turn in range(2):
        c.body("cell")
        c.add("cell", "Add", c.weight(f"val_{turn}", "3,4"))
        c.add("", "Erf")
    check(c.model({"cell": "Cell"}, "float[3,4] x"), "torch", tmp_path, trainable=True)


def test_a_layer_called_step_beside_a_loop(tmp_path):
    model = parse("""(float[N,4] x) => (float[] y) <float[4,4] w, int64 n = {20}> {
        a = MatMul(x, w)
        y = Loop(n, , a) <body = l (int64 i, bool go, float[N,4] h) => (bool on, float[N,4] g) {
            on = Identity(go)  g = Tanh(h) }> }""")
    model.graph.initializer[-1].name = model.graph.node[0].input[1] = "step.weight"
    check(model, "torch", tmp_path)


def test_a_nameless_constant_beside_keys_that_start_with_its_name(tmp_path):
    c = Chain()
    c.linear("scale.0")
    c.add("", "Tanh")
    c.linear("offset.inner")
    c.add("", "Sin")
    c.add("", "Add", c.weight("val_0", "3,4"))
    c.add("", "Mul", c.weight("val_1", "3,4"))
    check(c.model({"other": "Other"}, "float[3,4] x"), "torch", tmp_path, trainable=True)


@pytest.mark.parametrize("trainable", [False, True])
def test_outputs_inside_blocks_and_a_branch_beside_them(tmp_path, trainable):
    c, inner = Chain(), []
    for scope in "abcd":
        inner.append(c.linear(f"{scope}.first"))
        c.body(scope)
    branch = f"t () => (float[] r) {{ r = Add({inner[1]}, {c.last}) }}"
    c.add(
        "", f"If <then_branch = {branch}, else_branch = {branch.replace('Add', 'Mul')}>", first="c"
    )
    model = c.model(dict.fromkeys("abcd", "Cell"), "float[N,4] x, bool c")
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(n) for n in inner[2:])
    clean(check(model, "torch", tmp_path, trainable=trainable))


def test_an_empty_graph(tmp_path):
    clean(check("(float[N,4] x) => (float[N,4] x) {}", "torch", tmp_path))


def test_a_key_called_step_beside_a_loop(tmp_path):
    model = parse("""(float[N,4] x) => (float[] y) <float[4,4] w, int64 n = {20}> {
        a = Gemm <transB = 1> (x, w)
        y = Loop(n, , a) <body = l (int64 i, bool go, float[N,4] h) => (bool on, float[N,4] g) {
            on = Identity(go)  g = Tanh(h) }> }""")
    model.graph.initializer[-1].name = model.graph.node[0].input[1] = "step.weight"
    model.producer_name = "pytorch"
    check(model, "torch", tmp_path, trainable=True)
