"""Small models with what a detector has: convolutions with frozen batch norms, and positions made from constants."""

import numpy as np
from graphs import Example, normal, parse

FROZEN_NORM = "scaled = Mul(stem, gains)  normed = Add(scaled, shifts)"


def sensitive_stem(after=FROZEN_NORM, outputs="", bias="", offset=100):
    """Its first convolution removes a large offset, and the five after it hold most of the work."""
    kernel, by_channel = normal(16, 16, 3, 3, scale=0.1), 1.3 + normal(16, seed=1, scale=0.1)
    tail = " ".join(f"c{i} = Conv<pads=[1,1,1,1]>(x{i}, inner)  x{i + 1} = Tanh(c{i})" for i in range(5))
    proto = parse(
        f"""(float[1,16,18,18] x) => (float[1,16,16,16] x5{outputs}) {{
            stem = Conv(x, kernel{bias})  {after}  x0 = Tanh(normed)  {tail} }}""",
        kernel=kernel - kernel.mean(axis=(1, 2, 3), keepdims=True),
        inner=normal(16, 16, 3, 3, seed=2, scale=0.08),
        by_channel=by_channel,
        gains=by_channel.reshape(1, 16, 1, 1),
        shifts=normal(16, 1, 1, seed=3, scale=0.1),
        by_column=by_channel[::-1].copy(),
        scalar=0.7,
    )
    return Example(proto, lambda seed: {"x": offset + normal(1, 16, 18, 18, seed=seed)})


def positions(batch=2, step=0.3):
    """They come from a mask of ones with the input's shape."""
    proto = parse(
        f"""(float[{batch},8,16] x) => (float[{batch},8,16] y) <int64 axis = {{1}}> {{
            shape = Shape(x)  ones = ConstantOfShape<value=float[1] {{1}}>(shape)  counts = CumSum(ones, axis)
            angles = Mul(counts, step)  waves = Sin(angles)  placed = Add(x, waves)  y = MatMul(placed, w) }}""",
        step=step,
        w=normal(16, 16, scale=0.25),
    )
    return Example(proto, lambda seed: {"x": normal(2, 8, 16, seed=seed).astype(np.float32)})
