"""Small reproductions of faults that users of TensorRT have reported, beyond those in graphs.py."""

import numpy as np
from graphs import WEIGHT, Example, normal, parse, with_outlier

LOWEST = float(np.finfo(np.float32).min)


def tokens(seed, shape, rows=50):
    return np.random.default_rng(seed).integers(1, rows, shape)


def _table_with_an_outlier():
    table = normal(50, 64, seed=1, scale=40)
    table[:, 3] = 700
    return table


# An embedding model whose RMS norm overflows, on batches of 1 to 8 that are mostly padding.
EMBEDDER = Example(
    parse(
        """(int64[B,128] input_ids, int64[B,128] attention_mask) => (float[B,128,64] hidden) {
            x = Gather(table, input_ids)  square = Pow(x, two)  variance = ReduceMean<axes=[-1]>(square)
            guarded = Add(variance, epsilon)  root = Sqrt(guarded)  normed = Div(x, root)
            hidden = MatMul(normed, w) }""",
        table=_table_with_an_outlier(),
        two=2.0,
        epsilon=1e-6,
        w=WEIGHT,
    ),
    lambda seed: {
        "input_ids": tokens(seed, (batch := (1, 8, 4, 2)[seed % 4], 128)),
        "attention_mask": (np.arange(128) < 5 + np.arange(batch)[:, None]).astype(np.int64),
    },
)

# Right on any input but zeros.
UNIT_LENGTH = Example(
    parse(
        """(float[8,64] x) => (float[8,64] y) {
            length = ReduceL2<axes=[-1]>(x)  guarded = Max(length, epsilon)  unit = Div(x, guarded)
            y = MatMul(unit, w) }""",
        epsilon=1e-12,
        w=WEIGHT,
    ),
    lambda seed: {"x": normal(8, 64, seed=seed)},
)

MEAN_POOLING = Example(
    parse(
        """(float[2,32,64] x, int64[2,32] attention_mask) => (float[2,64] y) <int64[1] one = {1}, int64[1] two = {2}> {
            real = Cast<to=1>(attention_mask)  keep = Unsqueeze(real, two)  kept = Mul(x, keep)
            total = ReduceSum<keepdims=0>(kept, one)  count = ReduceSum<keepdims=0>(keep, one)
            guarded = Max(count, epsilon)  y = Div(total, guarded) }""",
        epsilon=1e-9,
    ),
    lambda seed: {"x": 1 + normal(2, 32, 64, seed=seed), "attention_mask": np.ones((2, 32), np.int64)},
)

# A sound model, in the middle of which FaultyTensorRT finds the nodes that it fuses wrongly.
SPEECH = Example(
    parse(
        """(float[N,64] secret_audio) => (float[N,64] secret_text, int64[2] secret_size) {
            secret_a = MatMul(secret_audio, secret_w)  secret_b = Tanh(secret_a)  secret_size = Shape(secret_b)
            secret_c = Sigmoid(secret_b)  secret_d = MatMul(secret_c, secret_w)  secret_e = Add(secret_d, secret_nine)
            secret_side = Neg(secret_a)  secret_f = Sqrt(secret_e)  secret_g = Add(secret_f, secret_side)
            secret_h = Reshape(secret_g, secret_size)  secret_text = MatMul(secret_h, secret_w) }""",
        secret_w=WEIGHT,
        secret_nine=9.0625,
    ),
    lambda seed: {"secret_audio": normal((4, 2, 4, 8)[seed % 4], 64, seed=seed)},
)


def decoder(element="float", outlier=900):
    """One attention layer with a KV cache and an RMS norm, as Optimum names its inputs."""
    table = normal(50, 64, seed=2, scale=outlier / 6)
    table[0, 3] = outlier
    weights = {"table": table, "wk": normal(64, 64, seed=3, scale=0.05), "head": normal(64, 50, seed=4)}
    weights |= {"epsilon": 1e-6, "fill": -1e4, "one": 1.0}
    dtype, code = (np.float16, 10) if element == "float16" else (np.float32, 1)
    proto = parse(
        f"""(int64[1,S] input_ids, int64[1,T] attention_mask, {element}[1,1,P,64] "past.0.key")
        => ({element}[1,S,50] logits, {element}[1,1,T,64] "present.0.key") <int64[1] heads = {{1}}> {{
            x = Gather(table, input_ids)  wide = Cast<to=1>(x)  square = Mul(wide, wide)
            variance = ReduceMean<axes=[-1]>(square)  tiny = Cast<to=1>(epsilon)  guarded = Add(variance, tiny)
            root = Sqrt(guarded)  unit = Div(wide, root)  normed = Cast<to={code}>(unit)
            flat = MatMul(normed, wk)  key = Unsqueeze(flat, heads)
            "present.0.key" = Concat<axis=2>("past.0.key", key)  keys = Transpose<perm=[0,1,3,2]>("present.0.key")
            scores = MatMul(key, keys)  keep = Cast<to={code}>(attention_mask)  drop = Sub(one, keep)
            bias = Mul(drop, fill)  masked = Add(scores, bias)  shares = Sigmoid(masked)
            mixed = MatMul(shares, "present.0.key")  merged = Squeeze(mixed, heads)
            logits = MatMul(merged, head) }}""",
        **{name: np.asarray(values, dtype) for name, values in weights.items()},
    )

    def step(seed):
        new, past = [(6, 0), (1, 6), (1, 20), (1, 9)][seed % 4]
        return {
            "input_ids": tokens(seed, (1, new)),
            "attention_mask": np.ones((1, past + new), np.int64),
            "past.0.key": normal(1, 1, past, 64, seed=seed, scale=0.4).astype(dtype),
        }

    return Example(proto, step)


def prompt(seed):
    return {"input_ids": tokens(seed, (1, 3 + seed)), "attention_mask": np.ones((1, 3 + seed), np.int64)}


# The decoder half of an encoder-decoder, without a cache. Its running sum fits fp16 for the first tokens only.
GROWING = Example(
    parse(
        """(int64[1,S] input_ids, float[1,1,64] encoder_hidden_states) => (float[1,S,50] logits)
        <int64 along = {1}> {
            x = Gather(table, input_ids)  loud = Add(x, encoder_hidden_states)  total = CumSum(loud, along)
            small = Mul(total, shrink)  bent = Softsign(small)  logits = MatMul(bent, head) }""",
        table=normal(50, 64, seed=5, scale=1500),
        shrink=1e-4,
        head=normal(64, 50, seed=6),
    ),
    lambda seed: {
        "input_ids": tokens(seed, (1, 1)),
        "encoder_hidden_states": normal(1, 1, 64, seed=seed, scale=3000),
    },
)

HALF_MODEL_WITH_ITS_OWN_CASTS = Example(
    parse(
        """(float16[2,32,64] x) => (float16[2,32,64] y) {
            wide = Cast<to=1>(x)  square = Mul(wide, wide)  variance = ReduceMean<axes=[-1]>(square)
            root = Sqrt(variance)  unit = Div(wide, root)  normed = Cast<to=10>(unit)  y = MatMul(normed, w) }""",
        w=WEIGHT.astype(np.float16),
    ),
    lambda seed: {"x": with_outlier(seed, 1000).astype(np.float16)},
)

MASK_MULTIPLIER = Example(
    parse(
        """(float[2,32,32] scores, float[2,1,32] keep) => (float[2,32,32] y) {
            drop = Sub(one, keep)  penalty = Mul(drop, huge)  masked = Add(scores, penalty)
            bounded = Min(masked, infinity)  y = Softmax<axis=-1>(bounded) }""",
        one=1.0,
        huge=-1e12,
        infinity=float("inf"),
    ),
    lambda seed: {
        "scores": normal(2, 32, 32, seed=seed, scale=12),
        "keep": (np.arange(32) < np.array([20, 0]).reshape(2, 1, 1)).astype(np.float32),
    },
)

# GPT-2 masks the future with one huge fill and adds another for the padding.
TWO_MASKS = Example(
    parse(
        """(float[2,32,32] scores, float[2,1,32] mask) => (float[2,32,32] y) {
            causal = Where(earlier, scores, lowest)  masked = Add(causal, mask)  y = Softmax<axis=-1>(masked) }""",
        earlier=np.tri(32, dtype=bool),
        lowest=LOWEST,
    ),
    lambda seed: {
        "scores": normal(2, 32, 32, seed=seed),
        "mask": np.where(np.arange(32) < np.array([20, 0]).reshape(2, 1, 1), 0, LOWEST).astype(np.float32),
    },
)

ROTARY = Example(
    parse(
        """(float[1,S,64] x, int64[1,S] position_ids) => (float[1,S,64] y)
        <int64[1] middle = {1}, int64[3] wide = {1,1,1}> {
            row = Unsqueeze(position_ids, middle)  real = Cast<to=1>(row)  column = Expand(frequencies, wide)
            product = MatMul(column, real)  turned = Transpose<perm=[0,2,1]>(product)
            angles = Concat<axis=-1>(turned, turned)  cosine = Cos(angles)  sine = Sin(angles)
            first = Mul(x, cosine)  second = Mul(x, sine)  both = Add(first, second)  y = MatMul(both, w) }""",
        frequencies=(100.0 ** -np.linspace(0, 1, 32)).astype(np.float32).reshape(1, 32, 1),
        w=WEIGHT,
    ),
    lambda seed: {
        "x": normal(1, length := (4, 4096, 4, 4)[seed % 4], 64, seed=seed),
        "position_ids": np.arange(length)[None],
    },
)

BOX_OVERLAP = Example(
    parse(
        """(float[32] width, float[32] height, float[32] shift) => (bool[32] duplicate) {
            area = Mul(width, height)  narrower = Sub(width, shift)  shared = Mul(narrower, height)
            twice = Add(area, area)  union = Sub(twice, shared)  iou = Div(shared, union)
            duplicate = Greater(iou, half) }""",
        half=0.5,
    ),
    lambda seed: {
        "width": 300 + normal(32, seed=seed),
        "height": 300 + normal(32, seed=seed + 9),
        "shift": np.tile(np.float32([10, 200]), 16),
    },
)

_CENTRED = normal(512, 64, seed=8)
CANCELLING = Example(
    parse("(float[256,512] x) => (float[256,64] y) { y = MatMul(x, w) }", w=_CENTRED - _CENTRED.mean(axis=0)),
    lambda seed: {"x": (1000 + np.random.default_rng(seed).uniform(0, 2, (256, 512))).astype(np.float32)},
)
