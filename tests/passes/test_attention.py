"""Attention, in the spellings of the exporters and with each kind of mask."""

import numpy as np
import onnx
import pytest
from helpers import assert_close, build, check, feed_for, parse, run

CALLS = {"torch": "F.scaled_dot_product_attention(", "keras": "ops.dot_product_attention("}
CONSTANTS = """float zero = {0}, float one = {1}, float half = {0.5}, float root = {0.70710678},
    float low = {-3.4028235e38}, float large = {-1e9}, float mild = {-5}, float never = {-inf},
    int64 i0 = {0}, int64 i1 = {1}, int64[1] a1 = {1}, int64[1] a2 = {2}, int64[2] a12 = {1, 2},
    int64[4] heads = {0, 0, 2, 4}, int64[3] joined = {0, 0, 8}"""
THIRDS = "q3, k3, v3 = Split <axis = 2, num_outputs = 3> (x)"
HEADS = "\n".join(
    f"{n}4 = Reshape({n}3, heads)  {n} = Transpose <perm = [0,2,1,3]> ({n}4)" for n in "qkv"
)
SCORES = "kt = Transpose <perm = [0,1,3,2]> (k)  raw = MatMul(q, kt)  s = Mul(raw, half)"
COUNT = """n1 = Shape <start = 1, end = 2> (q3)  n = Squeeze(n1)  j = Range(i0, n, i1)
    i = Unsqueeze(j, a1)  seen = Unsqueeze(keep, a12)"""
SHARES = "p = Softmax <axis = -1> (t)"
GUARDED = "u = Softmax <axis = -1> (t)  bad = IsNaN(u)  p = Where(bad, zero, u)"
KEEP = [[True, False, True, True], [False] * 4, [False, True, True, True]]  # one row sees nothing


def model_of(masking, shares=SHARES, scores=SCORES, outputs="float[] y"):
    return parse(f"""(float[N,L,24] x, bool[N,L] keep)
        => ({outputs}) <{CONSTANTS}> {{ {THIRDS} {HEADS} {COUNT} {scores} {masking} {shares}
        o = MatMul(p, v)  m = Transpose <perm = [0,2,1,3]> (o)  y = Reshape(m, joined) }}""")


def agreeing(model, target, folder, **options):
    built = build(model, target, folder, **options)
    feed = feed_for(model, {"N": 3, "L": 4}, keep=KEEP)
    for got, want in zip(built.runner()(feed)[0], run(model, feed), strict=True):
        assert_close(got, want)
    return built


MASKS = {
    "idle": ("all = GreaterOrEqual(i, i0)  b = Where(all, zero, low)  t = Add(s, b)", SHARES),
    "causal": ("c = LessOrEqual(j, i)  b = Where(c, zero, low)  t = Add(s, b)", GUARDED),
    "causal triangle": (
        """square = Concat <axis = 0> (n1, n1)  full = Expand(never, square)
        b = Trilu(full, i1)  t = Add(b, s)""",
        SHARES,
    ),
    "before only": ("c = Less(j, i)  b = Where(c, zero, never)  t = Add(s, b)", GUARDED),
    "after": ("c = GreaterOrEqual(j, i)  t = Where(c, s, never)", SHARES),
    "mildly causal": ("c = LessOrEqual(j, i)  b = Where(c, zero, mild)  t = Add(s, b)", SHARES),
    "padding": (
        "f = Cast <to = 1> (seen)  g = Sub(one, f)  b = Mul(g, low)  t = Add(s, b)",
        SHARES,
    ),
    "filled": ("t = Where(seen, s, large)", SHARES),
    "zero rows": ("b = Where(seen, zero, never)  t = Add(s, b)", GUARDED),
    "nan rows": ("hidden = Not(seen)  t = Where(hidden, never, s)", SHARES),
    "masks that overflow": (
        "b = Where(seen, zero, low)  w = Add(s, b)  t = Add(w, b)",
        GUARDED,
    ),
    "filled after padding": (
        """b = Where(seen, zero, low)  w = Add(s, b)  c = LessOrEqual(j, i)
        t = Where(c, w, low)""",
        SHARES,
    ),
    "two masks": (
        "c = LessOrEqual(j, i)  w = Where(c, s, low)  b = Where(seen, zero, never)  t = Add(w, b)",
        GUARDED,
    ),
}


@pytest.mark.parametrize("target", CALLS)
@pytest.mark.parametrize("mask", MASKS)
def test_each_mask_gives_the_sources_numbers_even_where_it_hides_a_whole_row(
    tmp_path, mask, target
):
    built = agreeing(model_of(*MASKS[mask]), target, tmp_path)
    assert CALLS[target] in built.source
    assert "scale=" not in built.source
    assert ("is_causal=True" in built.source) == mask.startswith("causal")
    if target == "keras":
        assert not built.report.custom_layers or mask in ("after", "two masks")
        assert "transpose" not in built.source or mask != "padding"
    elif mask == "idle":
        assert "mask" not in built.source


@pytest.mark.parametrize("target", ["tf", "onnx"])
@pytest.mark.parametrize("mask", ["causal", "zero rows", "nan rows"])
def test_a_target_without_the_call_keeps_only_the_guard_that_it_needs(tmp_path, mask, target):
    used = agreeing(model_of(*MASKS[mask]), target, tmp_path).operators()
    assert bool(used["IsNaN"] + used["IsNan"]) == (mask == "zero rows")


@pytest.mark.parametrize("mask", ["causal", "zero rows"])
def test_every_dump_runs(tmp_path, mask):
    model = model_of(*MASKS[mask])
    agreeing(model, "keras", tmp_path, dump_passes=tmp_path / "dumps")
    feed = feed_for(model, {"N": 3, "L": 4}, keep=KEEP)
    for path in (tmp_path / "dumps").glob("*.onnx"):
        assert_close(run(onnx.load(path), feed)[0], run(model, feed)[0], path.name)


@pytest.mark.parametrize(
    "scores",
    [
        """ks = Shape(k)  flat = Concat <axis = 0> (rest, n1, size)  k2 = Reshape(k, flat)
        kx = Transpose <perm = [0,2,1]> (k2)  lead = Shape <end = 2> (k)
        back = Concat <axis = 0> (lead, size, n1)  kt = Reshape(kx, back)
        qa = Mul(q, root)  ka = Mul(kt, root)  s = MatMul(qa, ka)""",
        'qa = Mul(q4, half)  s = Einsum <equation = "aecd,abcd->acbe"> (k4, qa)',
    ],
)
def test_the_scale_and_the_transposes_are_found_wherever_they_stand(tmp_path, scores):
    literals = "rest = Constant <value_ints = [-1]> ()  size = Constant <value_ints = [4]> ()"
    model = model_of("t = Identity(s)", scores=f"{literals} {scores}")
    source = agreeing(model, "keras", tmp_path).source
    assert CALLS["keras"] in source
    assert not any(part in source for part in ("transpose", "scale", " * "))


@pytest.mark.parametrize(
    "changes",
    [
        {"shares": "p = Softmax <axis = 2> (t)"},
        {"shares": GUARDED.replace("zero", "one")},
        {"masking": "t = Where(seen, s, mild)"},
        {"masking": "f = Cast <to = 1> (seen)  t = Mul(s, f)"},
        {"outputs": "float[] y, float[] p"},
    ],
)
def test_a_near_miss_stays_spelled_out(tmp_path, changes):
    model = model_of(**{"masking": "t = Identity(s)"} | changes)
    assert CALLS["torch"] not in agreeing(model, "torch", tmp_path).source


@pytest.mark.parametrize(("mask", "raised"), [("", True), ("float16[N,1,L] b,", False)])
def test_a_float16_mask_that_rounds_the_scores_is_left_alone(tmp_path, mask, raised):
    text = f"""({mask} float16[N,L,4] x) => (float16[] y) {{
        k = Transpose <perm = [0,2,1]> (x)  s = MatMul(x, k)
        t = {"Add(s, b)" if mask else "Identity(s)"}  p = Softmax(t)  y = MatMul(p, x) }}"""
    assert (CALLS["torch"] in check(text, "torch", tmp_path).source) == raised


@pytest.mark.parametrize("target", [*CALLS, "tf"])
@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (
            "float[N,L,16] q, float[N,H,8] k, float[N,H,8] v",
            "y = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = 1> (q, k, v)",
        ),
        (
            "float[N,2,L,4] q, float[N,2,5,4] k, float[N,2,5,6] v, bool[L,5] m",
            "y = Attention <scale = 0.3> (q, k, v, m)",
        ),
        (
            "float[N,4,5,4] q, float[N,2,5,4] x",
            """a = Constant <value_ints = [2]> ()  n = Constant <value_ints = [1,1,2,1,1]> ()
            z = Constant <value_ints = [0,4,5,4]> ()  u = Unsqueeze(x, a)  e = Expand(u, n)
            v = Reshape(e, z)  k = Transpose <perm = [0,1,3,2]> (v)  s = MatMul(q, k)
            p = Softmax(s)  y = MatMul(p, v)""",
        ),
        (
            "float[N,L,4] q, float[N,H,4] v, float[N,1,H] b",
            """k = Transpose <perm = [0,2,1]> (v)  s = MatMul(q, k)  t = Add(s, b)  p = Softmax(t)
            y = MatMul(p, v)""",
        ),
    ],
)
def test_onnxs_operator_shared_heads_and_a_single_head(tmp_path, target, inputs, body):
    built = check(f"({inputs}) => (float[] y) {{ {body} }}", target, tmp_path, opset=23)
    if target == "torch":
        assert CALLS[target] in built.source
        assert "expand" not in built.source


def test_one_head_of_queries_still_meets_every_repeated_head(tmp_path):
    text = """(float[N,1,5,4] q, float[N,1,5,4] x) => (float[] y)
        <int64[1] a = {2}, int64[5] n = {1,1,2,1,1}, int64[4] z = {0,2,5,4}> {
        u = Unsqueeze(x, a)  e = Expand(u, n)  v = Reshape(e, z)
        k = Transpose <perm = [0,1,3,2]> (v)  s = MatMul(q, k)  p = Softmax(s)
        y = MatMul(p, v) }"""
    check(text, "torch", tmp_path)


@pytest.mark.parametrize(("step", "plain"), [(1, True), (2, False)])
def test_a_mask_that_is_gathered_whole_is_just_the_mask(tmp_path, step, plain):
    model = parse(f"""(float[N,L] x, float[M,K] mask) => (float[] y)
        <int64 i0 = {{0}}, int64 i1 = {{1}}, int64 step = {{{step}}}, int64[3] a = {{1, 2, 3}},
         int64[3] b = {{0, 1, 3}}> {{
        s = Shape(x)  n = Gather(s, i0)  l = Gather(s, i1)  r = Range(i0, n, i1)
        c = Range(i0, l, step)  rows = Unsqueeze(r, a)  columns = Unsqueeze(c, b)
        both = Max(rows, columns)  full = Shape(both)  i = Expand(rows, full)
        j = Expand(columns, full)  at = Concat <axis = -1> (i, j)  y = GatherND(mask, at) }}""")
    built = build(model, "torch", tmp_path)
    feed = feed_for(model, {"N": 2, "L": 3, "M": 3, "K": 5})
    np.testing.assert_array_equal(built.runner()(feed)[0][0], run(model, feed)[0])
    assert ("arange" not in built.source) == plain


def test_heads_that_are_made_at_once_need_no_transpose_in_keras(tmp_path):
    parts = "\n".join(
        f"{name}5 = Slice(t, a{i}, a{i + 1}, a0)  {name} = Squeeze({name}5, a0)"
        for i, name in enumerate("qkv")
    )
    bounds = ", ".join(f"int64[1] a{i} = {{{i}}}" for i in range(4))
    text = f"""(float[N,L,3,2,4] x) => (float[] y) <{bounds}> {{
        t = Transpose <perm = [2,0,3,1,4]> (x)  {parts}  kt = Transpose <perm = [0,1,3,2]> (k)
        s = MatMul(q, kt)  p = Softmax(s)  o = MatMul(p, v)
        y = Transpose <perm = [0,2,1,3]> (o) }}"""
    assert "transpose" not in check(text, "keras", tmp_path).source


KERAS_MASKED = """(float[N,2,L,4] q, float[N,2,L,4] k, float[N,2,L,4] v, bool[N,1,L,L] mask,
    bool[N,1,L,L] other) => (y) <float low = {{{fill}}}, float zero = {{0}}> {{
    qt = Transpose <perm = [0,1,3,2]> (q)  kq = MatMul(k, qt)  s = Transpose <perm = [0,1,3,2]> (kq)
    filled = Where(mask, s, low)  p = Softmax(filled)  kept = Where({second}, p, zero)
    y = MatMul(kept, v) }}"""


@pytest.mark.parametrize("target", ["torch", "keras"])
@pytest.mark.parametrize(
    ("fill", "second", "is_raised"),
    [(-1e9, "mask", True), (-3, "mask", False), (-1e9, "other", False)],
)
def test_keras_masks_the_scores_and_the_weights(fill, second, is_raised, target, tmp_path):
    model = parse(KERAS_MASKED.format(fill=fill, second=second))
    built, feed = build(model, target, tmp_path), feed_for(model)
    feed["mask"][0, 0, 0] = False  # a query that sees no key
    assert_close(built.runner()(feed)[0][0], run(model, feed)[0])
    assert ("dot_product_attention" in built.source) == is_raised


FLOAT_RANGE_MASK = """(int32[N,L] padding) => (y) <int64 zero = {0}, int64 one = {1},
    int64[1] second = {1}, int32 none = {0}> {
    shape = Shape(padding)  short = Cast <to = 6> (shape)  n = Gather(short, one)
    f = Cast <to = 1> (n)  c = Ceil(f)  count = Cast <to = 7> (c)  r = Range(zero, count, one)
    columns = Cast <to = 1> (r)  rows = Unsqueeze(columns, second)
    seen = GreaterOrEqual(rows, columns)  flags = Cast <to = 6> (seen)
    kept = Unsqueeze(padding, second)  least = Min(kept, flags)  y = Greater(least, none) }"""


@pytest.mark.parametrize(("target", "call"), [("torch", ".tril()"), ("keras", "causal_mask(")])
def test_a_causal_mask_that_tensorflow_counts_in_floats(target, call, tmp_path):
    source = check(FLOAT_RANGE_MASK, target, tmp_path).source
    assert call in source and "float" not in source and "minimum" not in source


def test_keras_s_two_masks_over_scores_that_are_masked_already(tmp_path):
    text = KERAS_MASKED.format(fill=-1e9, second="mask")
    model = parse(
        text.replace("filled = Where(mask, s,", "t = Where(other, s, low)  filled = Where(mask, t,")
    )
    feed = feed_for(model)
    feed["other"] = ~feed["mask"]  # no key is left, so the masked ones share the weight
    assert_close(build(model, "torch", tmp_path).runner()(feed)[0][0], run(model, feed)[0])
