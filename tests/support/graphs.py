"""Small models, most of which break in fp16 for one known reason."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_layer_normalization
from packaging.version import Version

from precision_tuner.accuracy.reference import make_reference
from precision_tuner.analysis.findings import Findings
from precision_tuner.formats.limits import Limits
from precision_tuner.graph.load import load_model
from precision_tuner.samples.shapes import Profile, settle_profile


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def parse(text, opset=17, **weights):
    """A model from ONNX's text format. Each node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> test {text}')
    for name, value in weights.items():
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    return model


def load(proto, folder):
    onnx.save(proto, folder / "model.onnx")
    (folder / "work").mkdir(exist_ok=True)
    return load_model(folder / "model.onnx", folder / "work")[0]


class LayerNormalization(op_layer_normalization.LayerNormalization):
    """With its statistics in fp32, as specified. ONNX's evaluator keeps them so only from 1.24 on."""

    op_domain = ""

    def _run(self, x, *factors, **attributes):
        y, *statistics = super()._run(x.astype(np.float32), *factors, **attributes)
        return y.astype(x.dtype), *statistics


def evaluate(model, inputs):
    """ONNX's own NumPy evaluator, which computes in true fp16 and bf16 and shares no code with the product."""
    corrected = [LayerNormalization] if Version(onnx.__version__) < Version("1.24") else []
    evaluator = ReferenceEvaluator(model if isinstance(model, onnx.ModelProto) else onnx.load(model), new_ops=corrected)
    with np.errstate(all="ignore"):
        return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def relative_error(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.linalg.norm(actual - expected) / np.linalg.norm(expected), nan=np.inf)


@dataclass
class Example:
    model: onnx.ModelProto
    make_inputs: object
    culprits: set = field(default_factory=set)  # must be pinned
    innocent: set = field(default_factory=set)  # must not be

    def samples(self, count=4):
        return [self.make_inputs(seed) for seed in range(count)]

    def save(self, folder, count=4):
        """The model as `model.onnx` and its samples in `samples/`."""
        onnx.save(self.model, folder / "model.onnx")
        (folder / "samples").mkdir(exist_ok=True)
        for index, sample in enumerate(self.samples(count)):
            np.savez(folder / "samples" / f"{index}.npz", **sample)
        return folder / "model.onnx", folder / "samples"


WEIGHT = normal(64, 64, seed=100, scale=0.125)


def with_outlier(seed, size):
    x = normal(2, 32, 64, seed=seed)
    x[..., 3] = size
    return x


def padding_mask(seed):
    """The second row is all padding."""
    return (np.arange(32) < np.array([[20 + seed], [0]])).astype(np.int64)


HEALTHY = Example(
    parse("(float[N,64] x) => (float[N,64] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }", w=WEIGHT, v=WEIGHT.T),
    lambda seed: {"x": normal((4, 2, 4, 8)[seed % 4], 64, seed=seed)},
)

FAULTS = {
    "layer norm squares an outlier": Example(
        parse(
            """(float[2,32,64] x) => (float[2,32,64] y) {
                mean = ReduceMean<axes=[-1]>(x)  centred = Sub(x, mean)  square = Pow(centred, two)
                variance = ReduceMean<axes=[-1]>(square)  guarded = Add(variance, epsilon)  deviation = Sqrt(guarded)
                normed = Div(centred, deviation)  y = MatMul(normed, w) }""",
            two=2.0,
            epsilon=1e-5,
            w=WEIGHT,
        ),
        # Of either sign: beside a constant outlier, the rounding of `y` alone would reach the gate's limit.
        lambda seed: {"x": with_outlier(seed, 800 * np.sign(normal(2, 32, seed=seed)))},
        culprits={"mean", "centred", "square", "variance", "guarded", "deviation", "normed"},
        innocent={"y"},
    ),
    "residual passes 65504 through the model's own Cast": Example(
        parse(
            """(float[2,32,64] a, float[2,32,64] b) => (float[2,32,64] y) {
                stream = Add(a, b)  wide = Cast<to=1>(stream)  square = Mul(wide, wide)
                variance = ReduceMean<axes=[-1]>(square)  deviation = Sqrt(variance)  normed = Div(stream, deviation)
                y = MatMul(normed, w) }""",
            w=WEIGHT,
        ),
        lambda seed: {"a": with_outlier(seed, 40) * 1000, "b": with_outlier(seed + 9, 30) * 1000},
        culprits={"stream", "wide", "square", "normed"},
        innocent={"y"},
    ),
    "attention scores overflow": Example(
        parse(
            """(float[2,32,64] q, float[2,64,32] k, float[2,32,64] v) => (float[2,32,64] y) {
                scores = MatMul(q, k)  scaled = Mul(scores, scale)  weights = Softmax<axis=-1>(scaled)
                y = MatMul(weights, v) }""",
            scale=1e-4,
        ),
        lambda seed: {
            "q": normal(2, 32, 64, seed=seed, scale=80),
            "k": normal(2, 64, 32, seed=seed + 9, scale=80),
            "v": normal(2, 32, 64, seed=seed + 19),
        },
        culprits={"scores", "scaled"},
        innocent={"y"},
    ),
    "sum of squares overflows": Example(
        parse(
            """(float[8,512] x) => (float[8,512] y) <int64[1] last = {-1}> {
                square = Mul(x, x)  total = ReduceSum(square, last)  length = Sqrt(total)  y = Div(x, length) }"""
        ),
        lambda seed: {"x": normal(8, 512, seed=seed, scale=14)},
        culprits={"square", "total", "length", "y"},
    ),
    "epsilon flushes to zero": Example(
        parse(
            """(float[8,64] x) => (float[8,64] y) <int64[1] last = {-1}> {
                square = Mul(x, x)  total = ReduceSum(square, last)  guarded = Max(total, epsilon)
                length = Sqrt(guarded)  unit = Div(x, length)  y = MatMul(unit, w) }""",
            epsilon=1e-12,
            w=WEIGHT,
        ),
        lambda seed: {"x": normal(8, 64, seed=seed) * (np.arange(8) > 0)[:, None].astype(np.float32)},
        culprits={"guarded", "length", "unit"},
        innocent={"y"},
    ),
    "weights flush to zero and are divided by": Example(
        parse(
            """(float[8,64] x) => (float[8,64] y) {
                small = Mul(x, gain)  ratio = Div(small, scale)  y = MatMul(ratio, w) }""",
            gain=np.full(64, 2e-9, np.float32),
            scale=np.linspace(1e-9, 4e-9, 64, dtype=np.float32),
            w=WEIGHT,
        ),
        lambda seed: {"x": normal(8, 64, seed=seed)},
        culprits={"small", "ratio"},
        innocent={"y"},
    ),
    "weights overflow": Example(
        parse(
            "(float[8,64] x) => (float[8,64] y) { big = Mul(x, gain) soft = Softsign(big) y = MatMul(soft, w) }",
            gain=np.linspace(1e5, 1e6, 64, dtype=np.float32),
            w=WEIGHT,
        ),
        lambda seed: {"x": normal(8, 64, seed=seed)},
        culprits={"big", "soft"},
        innocent={"y"},
    ),
    "convolutions grow the signal": Example(
        parse(
            """(float[1,8,16,16] x) => (float[1,8,16,16] y) {
                first = Conv(x, k)  second = Conv(first, k)  third = Conv(second, k)  y = Mul(third, shrink) }""",
            k=normal(8, 8, 1, 1, seed=7, scale=25),
            shrink=1e-6,
        ),
        lambda seed: {"x": normal(1, 8, 16, 16, seed=seed)},
        culprits={"third", "y"},
        innocent={"first"},
    ),
    "length arithmetic loses digits": Example(
        parse(
            """(int64[16] length, float[8,64] x) => (int64[16] frames, float[8,64] y) {
                real = Cast<to=1>(length)  less = Sub(real, one)  half = Div(less, two)  whole = Floor(half)
                frames = Cast<to=7>(whole)  y = MatMul(x, w) }""",
            one=1.0,
            two=2.0,
            w=WEIGHT,
        ),
        lambda seed: {"length": 12001 + seed + np.arange(16), "x": normal(8, 64, seed=seed)},
        culprits={"real", "less", "half", "whole"},
        innocent={"y"},
    ),
    "additive mask input with a fully padded row": Example(
        parse(
            """(float[2,32,32] scores, float[2,1,32] mask, float[2,32,64] v) => (float[2,32,64] y) {
                masked = Add(scores, mask)  weights = Softmax<axis=-1>(masked)  mixed = MatMul(weights, v)
                y = Mul(mixed, first_row) }""",
            first_row=np.array([1, 0], np.float32).reshape(2, 1, 1),
        ),
        lambda seed: {
            "scores": normal(2, 32, 32, seed=seed),
            "mask": np.where(padding_mask(seed)[:, None], 0, np.finfo(np.float32).min).astype(np.float32),
            "v": normal(2, 32, 64, seed=seed + 9),
        },
        innocent={"masked", "weights", "mixed"},
    ),
}

MASKED_ATTENTION = Example(
    parse(
        """(int64[B,S] input_ids, int64[B,S] attention_mask) => (float[B,S,64] hidden, float[B,64] first)
        <int64[1] middle = {1}, int64 start = {0}> {
            x = Gather(table, input_ids)  keys = Transpose<perm=[0,2,1]>(x)  scores = MatMul(x, keys)
            keep = Cast<to=1>(attention_mask)  drop = Sub(one, keep)  penalty = Mul(drop, lowest)
            bias = Unsqueeze(penalty, middle)  masked = Add(scores, bias)  weights = Softmax<axis=-1>(masked)
            mixed = MatMul(weights, x)  hidden = Add(mixed, x)  first = Gather<axis=1>(hidden, start) }""",
        table=normal(50, 64, seed=3, scale=0.2),
        one=1.0,
        lowest=float(np.finfo(np.float32).min),
    ),
    lambda seed: {
        "input_ids": np.random.default_rng(seed).integers(0, 50, (2, 64)),
        "attention_mask": (np.arange(64) < np.array([[64], [20 + seed]])).astype(np.int64),
    },
)

# Nothing leaves fp16's range, but the offset takes the digits that the norm then needs.
ROUNDING = Example(
    parse(
        """(float[2,32,64] x) => (float[2,32,64] y) {
            mean = ReduceMean<axes=[-1]>(x)  centred = Sub(x, mean)  square = Mul(centred, centred)
            variance = ReduceMean<axes=[-1]>(square)  deviation = Sqrt(variance)  normed = Div(centred, deviation)
            h = MatMul(normed, w)  r = Relu(h)  y = MatMul(r, w) }""",
        w=WEIGHT,
    ),
    lambda seed: {"x": 500 + normal(2, 32, 64, seed=seed)},
    culprits={"mean", "centred"},
    innocent={"h", "y"},
)

# Layers on which a careless pin breaks a build: integers, booleans, shapes, several outputs, fixed-type inputs.
AWKWARD = Example(
    parse(
        """(float[N,4,8,8] x, int64[N] label) => (float[N,4,16,16] up, bool[N,256] positive, float[N,3] top,
            int64[N,3] where, float[N,256] chosen, int64[N] next)
        <float[4] scales = {1, 1, 2, 2}, int64[1] three = {3}, int64[1] zero = {0}, int64[1] rest = {-1},
            int64 one = {1}, float nothing = {0}> {
            conv = Conv(x, k, b)  up = Resize<mode="nearest">(conv, , scales)
            shape = Shape(x)  batch = Gather(shape, zero)  flat_shape = Concat<axis=0>(batch, rest)
            flat = Reshape(x, flat_shape)  positive = Greater(flat, nothing)  top, where = TopK(flat, three)
            ones = ConstantOfShape<value=float[1] {1}>(batch)  column = Unsqueeze(ones, rest)
            normed = LayerNormalization<axis=-1>(flat, gamma)  chosen = Where(positive, normed, column)
            next = Add(label, one) }""",
        k=normal(4, 4, 1, 1, seed=5),
        b=normal(4, seed=6),
        gamma=np.ones(256, np.float32),
    ),
    lambda seed: {"x": normal(1 + seed % 3, 4, 8, 8, seed=seed), "label": np.arange(1 + seed % 3)},
)

# T5's position buckets: distances of 16, 32 and 64 land exactly on a bucket's edge.
BUCKETS = Example(
    parse(
        """(float[64,64] x) => (float[64,64] y) {
            real = Cast<to=1>(distance)  ratio = Div(real, eight)  logarithm = Log(ratio)
            share = Div(logarithm, log16)  scaled = Mul(share, eight)  bucket = Cast<to=7>(scaled)
            bias = Gather(table, bucket)  h = MatMul(x, w)  y = Add(h, bias) }""",
        distance=np.arange(8, 72),
        eight=8.0,
        log16=float(np.log(16)),
        table=normal(8, 64, seed=4, scale=5),
        w=WEIGHT,
    ),
    lambda seed: {"x": normal(64, 64, seed=seed)},
)

BRANCHING = Example(
    parse(
        """(float[8,64] x, bool flag) => (float[8,64] y) {
            h = MatMul(x, w)
            picked = If(flag) <
                then_branch = yes () => (float[8,64] a) { big = Mul(h, gain)  a = Div(big, gain) },
                else_branch = no () => (float[8,64] b) { b = Neg(h) }>
            y = MatMul(picked, w) }""",
        w=WEIGHT,
        gain=1e6,
    ),
    lambda seed: {"x": normal(8, 64, seed=seed), "flag": np.array(seed % 2 == 0)},
)


def chain(blocks, culprit):
    """Residual blocks. One adds an offset and takes it away again, which costs fp16 most of its digits."""
    lines, weights = [], {}
    for index in range(blocks):
        weights[f"w{index}"] = normal(64, 64, seed=index, scale=0.02)
        weights[f"offset{index}"] = 3000.0 if index == culprit else 0.5
        lines.append(
            f"h{index} = MatMul(x{index}, w{index})  t{index} = Tanh(h{index})"
            f"  up{index} = Add(t{index}, offset{index})  down{index} = Sub(up{index}, offset{index})"
            f"  g{index} = MatMul(down{index}, w{index})  x{index + 1} = Add(x{index}, g{index})"
        )
    proto = parse(f"(float[16,64] x0) => (float[16,64] x{blocks}) {{ {'  '.join(lines)} }}", **weights)
    return Example(proto, lambda seed: {"x0": normal(16, 64, seed=seed)}, {f"up{culprit}", f"down{culprit}"})


def _classifier_inputs(seed):
    """One input channel is so large that INT8 loses the others. The first layer ignores it."""
    x = normal(32, 8, 8, 8, seed=seed) + normal(32, 8, 1, 1, seed=seed + 50)
    x[:, 0] *= 300
    return {"x": x}


CLASSIFIER = Example(
    parse(
        """(float[32,8,8,8] x) => (float[32,10] logits) {
            stem = Conv(x, k0)  a = Relu(stem)  inner = Conv<pads=[1,1,1,1]>(a, k1, bias)  b = Relu(inner)
            outer = Conv<pads=[1,1,1,1]>(b, k2)  joined = Add(outer, a)  c = Relu(joined)
            pooled = GlobalAveragePool(c)  flat = Flatten(pooled)  logits = Gemm<transB=1>(flat, head) }""",
        k0=normal(32, 8, 1, 1, seed=1, scale=0.4) * (np.arange(8) > 0).reshape(8, 1, 1).astype(np.float32),
        k1=normal(32, 32, 3, 3, seed=2, scale=0.06),
        bias=normal(32, seed=5, scale=0.1),
        k2=normal(32, 32, 3, 3, seed=3, scale=0.06),
        head=normal(10, 32, seed=4, scale=0.2),
    ),
    _classifier_inputs,
    culprits={"stem"},
)


def findings_for(proto, samples, folder):
    model, samples = load(proto, folder), dict(enumerate(samples))
    reference = make_reference(model, samples, settle_profile(model.inputs, Profile(), samples), Limits())
    return Findings.of(model, reference, reference.cases)
