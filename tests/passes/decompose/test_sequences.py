import pytest
from primitives import build, check, legalised

from irconv.core.errors import UnsupportedError


def test_a_list_that_is_edited():
    check(
        """(float[N,2] a, float[N,3] b, float[N,M] c, int64 first, int64 i) => (y, item, count) {
            pair = SequenceConstruct(a, b)
            three = SequenceInsert(pair, c, first)
            four = SequenceInsert(three, a)
            rest = SequenceErase(four, first)
            y = ConcatFromSequence <axis=1> (rest)
            item = SequenceAt(four, i)
            count = SequenceLength(rest)
        }""",
        "first",
        first=-2,
        i=-4,
    )


@pytest.mark.parametrize(
    "split",
    ["<axis=1> (x)", "<axis=1, keepdims=0> (x)", "<axis=-2> (x, two)", "<axis=2> (x, parts)"],
)
@pytest.mark.parametrize("constant", ["", "i two parts"])
def test_pieces_of_a_tensor(split, constant):
    axis = 2 if "parts" in split else 1
    check(
        f"""(float[N,M,4] x, int64 two, int64[2] parts, int64 i) => (item, count, joined) {{
            pieces = SplitToSequence {split}
            item = SequenceAt(pieces, i)
            count = SequenceLength(pieces)
            joined = ConcatFromSequence <axis={axis}> (pieces)
        }}""",
        constant,
        two=2,
        parts=[1, 3],
        i=-1,
    )


def test_items_of_unequal_sizes_stay_apart():
    check(
        """(float[3] a, float[4] b) => (y) <int64 zero = {0}, int64 one = {1}> {
            both = SequenceConstruct(a, b)
            first = SequenceAt(both, zero)
            second = SequenceAt(both, one)
            p = Shape(first)
            q = Shape(second)
            y = Sub(p, q)
        }"""
    )


def grown(start, item, reader):
    return f"""(float[N,M] x, int64 trips, bool go) => (y, total)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
        start = {start}
        list, total = Loop <body = step (int64 i, bool on, seq(float[]) before, float[N,M] sum)
            => (bool still, seq(float[]) after, float[N,M] next) {{
            still = Identity(on)
            next = Add(sum, x)
            end = Add(i, one)
            item = {item}
            after = SequenceInsert(before, item)
        }}> (trips, go, start, x)
        y = {reader}
    }}""".replace("float[]", "float[A,B]")


@pytest.mark.parametrize("start", ["SequenceEmpty()", "SequenceConstruct(x)"])
@pytest.mark.parametrize(
    ("item", "form"),
    [
        ("Relu(next)", "axis=1, new_axis=1"),
        ("Relu(next)", "axis=-1"),
        ("Slice(next, zero, end, one)", "axis=1"),
    ],
)
def test_a_list_that_a_loop_grows(start, item, form):
    check(grown(start, item, f"ConcatFromSequence <{form}> (list)"), trips=3, go=True)


def test_a_ragged_list_that_is_indexed_is_refused():
    text = grown("SequenceEmpty()", "Slice(next, zero, end, one)", "SequenceAt(list, trips)")
    with pytest.raises(UnsupportedError, match="Sequence"):
        legalised(build(text))


@pytest.mark.parametrize("flag", [False, True])
def test_a_list_that_a_branch_chooses(flag):
    check(
        """(float[N,2] a, float[N,3] b, bool flag) => (y) {
            list = If <then_branch = yes () => (seq(float[N,A]) s) { s = SequenceConstruct(a, b) },
                else_branch = no () => (seq(float[N,A]) t) { t = SequenceConstruct(b, b) }> (flag)
            y = ConcatFromSequence <axis=1> (list)
        }""",
        flag=flag,
    )


@pytest.mark.parametrize("rows", ["3", "N"])
def test_sequence_map(rows):
    check(
        f"""(float[{rows},M] x, float[M] offset) => (y) {{
            rows = SplitToSequence <keepdims=0> (x)
            moved = SequenceMap <body = f (float[M] p, float[M] q) => (float[M] r) {{
                r = Add(p, q)
            }}> (rows, offset)
            y = ConcatFromSequence <axis=1, new_axis=1> (moved)
        }}"""
    )


def test_optionals():
    check(
        """(float[N] x) => (y, has) {
            maybe = Optional(x)
            has = OptionalHasElement(maybe)
            inside = OptionalGetElement(maybe)
            y = Neg(inside)
        }"""
    )
