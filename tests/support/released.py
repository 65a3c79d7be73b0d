"""The models behind `fixtures/0.4.0/`, whose policies that release wrote with default settings."""

from graphs import HEALTHY, WEIGHT, Example, normal, parse


def _of(graph, scale=1.0, **weights):
    proto = parse(f"(float[4,64] x) => (float[4,N] y) {{ {graph} }}", **weights)
    return Example(proto, lambda seed: {"x": normal(4, 64, seed=seed, scale=scale)})


MODELS = {
    "healthy": HEALTHY,
    "tiny": _of("h = MatMul(x, w)  low = Sub(h, level)  y = Exp(low)", w=WEIGHT[:, :6] / 10, level=20.0),
    "gain": _of(
        "size = Abs(x)  peak = ReduceMax<axes=[-1]>(size)  safe = Add(peak, epsilon)  y = Div(x, safe)", epsilon=1e-9
    ),
    "loud": _of("square = Mul(x, x)  mean = ReduceMean<axes=[-1]>(square)  root = Sqrt(mean)  y = Div(x, root)", 40),
}
