import pytest
from primitives import check


def test_split_of_a_free_axis():
    check("(float[N,M] x) => (a, b, c) { a, b, c = Split <axis=1, num_outputs=3> (x) }")


def test_computed_parts_are_not_taken_to_be_equal():
    check("(float[N,6] x, int64[2] s) => (a, b) { a, b = Split <axis=1> (x, s) }", s=[1, 5])


def test_gather_in_batches():
    text = "(float[N,M,3,2] x, int64[N,M,4,1] i) => (y) { y = GatherND <batch_dims=2> (x, i) }"
    check(text, i=range(-3, 3))


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatter_elements(reduction):
    node = f'y = ScatterElements <axis=-1, reduction="{reduction}"> (x, i, u)'
    check(f"(float[N,M] x, int32[N,4] i, float[N,4] u) => (y) {{ {node} }}", i=range(-3, 3))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(axis):
    text = f"(int64[N,M] i, int64 d, float[2] v) => (y) {{ y = OneHot <axis={axis}> (i, d, v) }}"
    check(text, i=range(-6, 6), d=4)


def test_masks_by_position():
    check(
        """(float[N,M] x, int64 k) => (upper, lower, eye, size) {
            upper = Trilu(x, k)
            lower = Trilu <upper=0> (x)
            eye = EyeLike <k=1, dtype=7> (x)
            size = Size(x)
        }""",
        k=-1,
    )


def test_compress():
    check("(float[N,M] x, bool[4] c) => (y, z) { y = Compress <axis=1> (x, c) z = Compress(x, c) }")


@pytest.mark.parametrize(("shape", "batch"), [("N,M,2", 0), ("M,N,2", 1)])
def test_reverse_sequence(shape, batch):
    node = f"y = ReverseSequence <batch_axis={batch}, time_axis={1 - batch}> (x, n)"
    check(f"(float[{shape}] x, int64[N] n) => (y) {{ {node} }}", n=[3, 5, 1])


@pytest.mark.parametrize("form", ["sorted=0", "sorted=1", "sorted=0, axis=1", "axis=-2"])
def test_unique(form):
    check(f"(float[N,M,1] x) => (y, f, i, c) {{ y, f, i, c = Unique <{form}> (x) }}", x=range(2))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams(mode):
    check(
        f"""(int64[N,M] x) => (y) {{
            y = TfIdfVectorizer <mode="{mode}", min_gram_length=1, max_gram_length=3,
                max_skip_count=2, ngram_counts=[0, 2, 6], ngram_indexes=[4, 0, 1, 3, 2],
                pool_int64s=[0, 1, 0, 1, 1, 1, 1, 0, 0], weights=[1.0, 2.0, 3.0, 4.0, 5.0]> (x)
        }}""",
        x=range(2),
    )


@pytest.mark.parametrize("constant", ["", "image block"])
def test_columns_to_image(constant):
    node = "y = Col2Im <pads=[1,0,0,1], strides=[2,1], dilations=[1,2]> (x, image, block)"
    text = f"(float[N,12,12] x, int64[2] image, int64[2] block) => (y) {{ {node} }}"
    check(text, constant, image=[5, 7], block=[2, 3])


def test_tensor_scatter():
    node = 'y = TensorScatter <mode="circular"> (c, u, i)'
    check(
        f"(float[N,2,M,3] c, float[N,2,2,3] u, int64[N] i) => (y) {{ {node} }}", opset=24, i=[4, 1]
    )
