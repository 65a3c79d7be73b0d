"""One small model for each kind that trips converters, as ONNX text."""

import numpy as np
import onnx
import onnx.parser
from field_faults import decoder
from graphs import BRANCHING, WEIGHT, Example, normal, parse

SMALL = normal(4, 4, 1, 1, seed=5)


def rows(seed):
    return {"x": normal(8, 64, seed=seed)}


def image(seed):
    return {"x": normal(1, 4, 8, 8, seed=seed)}


def with_names(proto, name):
    for node in proto.graph.node:
        node.name = name
    return proto


def in_branches():
    """The branches hold their own weights, and use the same names for different types."""
    proto = parse(
        """(float[8,64] x, bool flag) => (float[8,64] y) {
            h = Relu(x)
            y = If(flag) <
                then_branch = yes () => (float[8,64] out) { t = Gemm(h, local)  out = Tanh(t) },
                else_branch = no () => (float[8,64] out) { t = Shape(h)  u = Reshape(h, t)  out = Gemm(u, local) }> }"""
    )
    for scale, entry in enumerate(proto.graph.node[1].attribute, 1):
        entry.g.initializer.append(onnx.numpy_helper.from_array(WEIGHT * scale, "local"))
    return Example(proto, BRANCHING.make_inputs)


def with_functions():
    proto = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 13, "local": 1]>
        test (float[8,64] x) => (float[8,64] y) { a = local.Square(x)  y = local.Twice(a) }
        <domain: "local", opset_import: ["": 13]> Square (a) => (b) { b = Mul(a, a) }
        <domain: "local", opset_import: ["": 13, "local": 1]> Twice (a) => (b) { c = Sqrt(a)  b = local.Square(c) }"""
    )
    return Example(proto, rows)


def quantized(opset):
    proto = parse(
        """(float[1,4,8,8] x) => (float[1,4,8,8] y) <int8 zero = {0}> {
            q = QuantizeLinear(x, step, zero)  dq = DequantizeLinear(q, step, zero)
            kq = QuantizeLinear(k, fine, zero)  kdq = DequantizeLinear(kq, fine, zero)
            first = Conv(dq, kdq)  r = Relu(first)  y = Conv(r, k) }""",
        opset,
        k=np.round(SMALL * 32) / 32,
        step=1 / 32,
        fine=1 / 32,
    )
    return Example(proto, image)


def with_a_contrib_operator():
    proto = parse(
        """(float[N,64] x) => (float[N,64] y) {
            shape = Shape(x)  zeros = ConstantOfShape(shape)  ones = ConstantOfShape<value=float[1] {1}>(shape)
            a = Add(x, zeros)  b = Add(a, ones)  c = com.microsoft.Gelu(b)  y = MatMul(c, w) }""",
        w=WEIGHT,
    )
    return Example(proto, rows)


def in_bf16():
    proto = parse("(float[8,64] x) => (float[8,64] y) { a = Cast<to=16>(x)  b = MatMul(a, w)  y = Cast<to=1>(b) }")
    proto.graph.initializer.append(onnx.helper.make_tensor("w", 16, WEIGHT.shape, WEIGHT.ravel().tolist()))
    return Example(proto, rows)


SHAPE_INPUT = Example(
    parse(
        """(float[1,4,8,8] x, int64[2] size) => (float[1,4,H,W] y) <int64[2] head = {1, 4}> {
            c = Conv(x, k)  sizes = Concat<axis=0>(head, size)  y = Resize<mode="nearest">(c, , , sizes) }""",
        k=SMALL,
    ),
    lambda seed: image(seed) | {"size": np.array([(16, 16), (8, 32), (24, 16), (16, 16)][seed % 4])},
)

KINDS = {
    "a Cast to float": Example(
        parse("(int64[8,64] m, float[8,64] x) => (float[8,64] y, float[8,64] f) { f = Cast<to=1>(m)  y = Mul(f, x) }"),
        lambda seed: rows(seed) | {"m": (normal(8, 64) > 0).astype(np.int64)},
    ),
    "If": in_branches(),
    "Loop": Example(
        parse(
            """(float[8,64] x) => (float[8,64] y, float[3,8,64] each) <int64 three = {3}, bool yes = {1}> {
                h = Relu(x)
                y, each = Loop(three, yes, x) <body = step (int64 i, bool go, float[8,64] s)
                    => (bool on, float[8,64] next, float[8,64] seen) {
                    on = Identity(go)  seen = Gemm(s, w)  next = Add(seen, h) }> }""",
            w=WEIGHT,
        ),
        rows,
    ),
    "Scan": Example(
        parse(
            """(float[8,64] x) => (float[64] y, float[8,64] each) {
                y, each = Scan(start, x) <num_scan_inputs = 1, scan_output_axes = [0],
                    body = step (float[64] s, float[64] row) => (float[64] next, float[64] seen) {
                    m = MatMul(s, w)  a = Add(m, row)  next = Tanh(a)  seen = Identity(next) }> }""",
            w=WEIGHT,
            start=normal(64),
        ),
        rows,
    ),
    "a constant shared by slots of several types": Example(
        parse(
            """(float[1,4,8,8] x) => (float[1,4,16,16] y, float[1,4,8,32] z) <int64[4] sizes = {1, 4, 16, 16}> {
                c = Conv(x, k)  y = Resize(c, empty, empty, sizes)  wide = Resize(c, empty, four)
                column = Reshape(four, stack)  z = Mul(wide, column) }""",
            11,
            k=SMALL,
            empty=np.zeros(0, np.float32),
            four=np.float32([1, 1, 1, 4]),
            stack=np.array([1, 4, 1, 1]),
        ),
        image,
    ),
    "unnamed nodes at opset 10": Example(
        with_names(
            parse(
                "(float[1,4,8,8] x) => (float[1,4,32,32] y) { c = Conv(x, k)  a = Resize(c, s)  y = Resize(a, s) }",
                10,
                k=SMALL,
                s=np.float32([1, 1, 2, 2]),
            ),
            "",
        ),
        image,
    ),
    "duplicate names at opset 7": Example(
        with_names(parse("(float[8,64] x) => (float[8,64] y) { a = MatMul(x, w)  y = Relu(a) }", 7, w=WEIGHT), "n"),
        rows,
    ),
    "already fp16": Example(
        parse("(float16[8,64] x) => (float16[8,64] y) { y = MatMul(x, w) }", w=WEIGHT.astype(np.float16)),
        lambda seed: {"x": normal(8, 64, seed=seed).astype(np.float16)},
    ),
    "already bf16": in_bf16(),
    "ConstantOfShape and an operator of ONNX Runtime": with_a_contrib_operator(),
    "local functions": with_functions(),
    "related dynamic sizes": Example(
        parse(
            """(float[N,4,H,W] x) => (float[N,8,H,W] y) <float[4] s = {1, 1, 2, 2}> {
                c = Conv<strides=[2,2]>(x, k)  up = Resize(c, , s)  y = Concat<axis=1>(up, x) }""",
            k=SMALL,
        ),
        lambda seed: {"x": normal(1 + seed % 2, 4, 8 + 2 * seed, 16, seed=seed)},
    ),
    "a shape input": SHAPE_INPUT,
    "sizes that depend on the data": Example(
        parse(
            """(float[64] x) => (float[1,K] kept, int64[2,L] large) {
                positive = Greater(x, zero)  places = NonZero(positive)  kept = Gather(x, places)
                above = Greater(kept, one)  large = NonZero(above) }""",
            zero=0.0,
            one=1.0,
        ),
        lambda seed: {"x": (np.round(normal(64, seed=seed) * 4) + 0.5) / 4 * np.float32(seed != 1)},
    ),
    "an empty cache": decoder(outlier=9),
    "Q/DQ at opset 13": quantized(13),
    "Q/DQ at opset 19": quantized(19),
    "Q/DQ at opset 23": quantized(23),
    "scalars, booleans and integers": Example(
        parse(
            """(float[8,64] x, float gain, bool flip, uint8[8] byte, int32 n)
            => (float total, bool same, int32[8] sum, float[8,64] y) {
                a = Mul(x, gain)  minus = Neg(a)  y = Where(flip, minus, a)  size = Abs(y)
                total = ReduceMean<keepdims=0>(size)  same = Not(flip)  wide = Cast<to=6>(byte)  sum = Add(wide, n) }"""
        ),
        lambda seed: (
            rows(seed)
            | {"gain": np.float32(2), "flip": np.array(seed % 2 == 0), "byte": np.arange(8, dtype=np.uint8)}
            | {"n": np.int32(seed)}
        ),
    ),
    "operators without half precision": Example(
        parse(
            """(float[1,4,8,8] x) => (float[1,4,8,8] y) {
                ramp = Range(zero, eight, one)  a = Add(x, ramp)  b = Celu(a)  c = ConvTranspose(b, k)
                y = HardSwish(c) }""",
            k=SMALL,
            zero=0.0,
            eight=8.0,
            one=1.0,
        ),
        image,
    ),
    "noise that the samples scale to zero": Example(
        parse(
            """(float[8,64] x, float scale) => (float[8,64] y) {
                noise = RandomNormalLike(x)  scaled = Mul(noise, scale)  a = Add(x, scaled)  y = MatMul(a, w) }""",
            w=WEIGHT,
        ),
        lambda seed: rows(seed) | {"scale": np.float32(0)},
    ),
}

PLUGIN = Example(
    parse(
        """(float[2,32,64] x) => (float[2,32,64] y) {
            h = MatMul(x, w)  doubled = Doubler(h)  square = Mul(doubled, doubled)
            variance = ReduceMean<axes=[-1]>(square)  root = Sqrt(variance)  unit = Div(doubled, root)
            y = MatMul(unit, w) }""",
        w=WEIGHT,
    ),
    lambda seed: {"x": normal(2, 32, 64, seed=seed, scale=100)},
)

TWO_OUTPUTS = Example(
    parse(
        """(float[8,64] x) => (float[8,64] y, float[8,64] maps) {
            h = MatMul(x, w)  maps = Softmax(h)  y = MatMul(h, w) }""",
        w=WEIGHT,
    ),
    lambda seed: {"x": normal(8, 64, seed=seed)},
)
