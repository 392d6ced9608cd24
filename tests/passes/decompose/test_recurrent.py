import pytest
from primitives import check

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def recurrent(name, form="", ways=1, lengths=None, layout=0, constant="w r b", **options):
    rows, is_lstm = 3 * GATES[name], name == "LSTM"
    state = f"float[N,{ways},3]" if layout else f"float[{ways},N,3]"
    inputs = f"""float[{"N,M" if layout else "M,N"},2] x, float[{ways},{rows},2] w,
        float[{ways},{rows},3] r, float[{ways},{2 * rows}] b, int32[N] n, {state} h, {state} c,
        float[{ways},9] p"""
    operands = "x, w, r, b, " + ("n" if lengths else '""') + (", h, c, p" if is_lstm else ", h")
    outputs = "y, last, cell" if is_lstm else "y, last"
    node = f"{outputs} = {name} <hidden_size=3, layout={layout} {form}> ({operands})"
    check(f"({inputs}) => ({outputs}) {{ {node} }}", constant, n=lengths, **options)


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [2, 5, 0]])
def test_directions_and_lengths(name, direction, lengths):
    recurrent(name, f', direction="{direction}"', 1 + (direction == "bidirectional"), lengths)


@pytest.mark.parametrize("name", GATES)
def test_clip_and_computed_weights(name):
    recurrent(name, ", clip=0.4", constant="")


@pytest.mark.parametrize("name", GATES)
def test_batch_first(name):
    recurrent(name, layout=1, by_definition=True)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("GRU", "linear_before_reset=1"),
        ("GRU", 'activations=["HardSigmoid", "Softsign"]'),
        ("LSTM", "input_forget=1"),
        (
            "LSTM",
            'activations=["Sigmoid", "ScaledTanh", "LeakyRelu"], activation_alpha=[0.5, 0.2], '
            "activation_beta=[2.0]",
        ),
        ("RNN", 'activations=["Relu"]'),
        ("RNN", 'activations=["Affine"], activation_alpha=[0.3], activation_beta=[0.1]'),
    ],
)
def test_cells(name, form):
    recurrent(name, f", {form}")


def test_scan_in_every_direction():
    check(
        """(float[N] start, float[N,M] a, float[M,N] b) => (total, y, z) {
            total, y, z = Scan <num_scan_inputs=2, scan_input_axes=[1, 0],
                scan_input_directions=[0, 1], scan_output_axes=[-1, 0],
                scan_output_directions=[1, 0],
                body = step (float[N] before, float[N] p, float[N] q)
                    => (float[N] after, float[N] u, float[N] v) {
                    u = Mul(p, q)
                    after = Add(before, u)
                    v = Sub(after, start)
                }> (start, a, b)
        }"""
    )
