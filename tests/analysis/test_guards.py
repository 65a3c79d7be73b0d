"""With default settings no wrong result wins, and no healthy fp16 loses. ONNX's evaluator judges the exported graph."""

from functools import partial

import numpy as np
import pytest
from graphs import WEIGHT, Example, evaluate, normal, parse, relative_error

from precision_tuner import export, tune, verify
from precision_tuner.cli.console import print_result
from precision_tuner.rewrites.masks import SAFE_MASKS

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")

FP16_ONLY = {"precisions": "fp32,fp16"}


@pytest.fixture(params=[{}, FP16_ONLY], ids=["default", "without bf16"])
def tuned(request, tmp_path):
    """Gives the winner's plan, and a function from inputs to fp32's result and the winner's."""

    def run(proto, make_inputs, count=8):
        model, data = Example(proto, make_inputs).save(tmp_path, count)
        result = tune(model, data=data, backend="emulate", **request.param)
        typed = export(result.written[0]).path
        return result.outcome.winner.plan, lambda inputs: [evaluate(one, inputs)["y"] for one in (proto, typed)]

    return run


def rows(*shape, scale=1.0):
    return lambda seed: {"x": normal(*shape, seed=seed, scale=scale)}


def tokens(seed):
    mask = (np.arange(12) < np.array([[12], [4 + seed % 5]])).astype(np.int64)
    return {"input_ids": np.random.default_rng(seed).integers(1, 64, (2, 12)) * mask, "attention_mask": mask}


def test_a_long_sum_has_headroom_whatever_size_an_output_before_it_declares(tuned):
    proto = parse(
        """(float[1,N] x) => (float[1,8] h, float[1,N] y) {
            h = Relu(x)  g = Mul(h, two)  y = LpNormalization<axis=1>(g) }""",
        two=2.0,
    )
    assert "y" in tuned(proto, rows(1, 4096))[0].pinned


def test_three_confidences_beside_pixel_coordinates(tuned):
    proto = parse(
        """(float[1,3,64] x) => (float[1,3,3] y) {
            raw = MatMul(x, place)  point = Mul(raw, width)  h = MatMul(x, w)  up = Add(h, big)  down = Sub(up, big)
            confidence = MatMul(down, head)  y = Concat<axis=-1>(point, confidence) }""",
        place=WEIGHT[:, :2],
        width=1920.0,
        w=WEIGHT,
        big=1500.0,
        head=WEIGHT[:, 2:3] / 10,
    )
    right, got = tuned(proto, rows(1, 3, 64))[1](rows(1, 3, 64)(99))
    assert np.abs(got - right)[..., 2].max() < 0.004


def test_four_classes_on_an_offset_that_changes_with_the_sample(tuned):
    proto = parse(
        """(float[1,64] x) => (float[1,4] y) { h = MatMul(x, w)  level = MatMul(x, v)  y = Add(h, level) }""",
        w=WEIGHT[:, :4] / 4,
        v=WEIGHT[:, 4:5] * 400,
    )
    results = map(tuned(proto, rows(1, 64), count=12)[1], map(rows(1, 64), range(50, 90)))
    assert all(right.argmax() == got.argmax() for right, got in results)


@pytest.mark.parametrize(
    ("graph", "classes"),
    [
        ("turned = Transpose<perm=[0,2,1]>(sum)  y = Identity(turned)", lambda y: y.argmax(1)),
        ("place = MatMul(x, far)  y = Concat<axis=-1>(place, sum)", lambda y: y[..., 4:].argmax(-1)),
    ],
    ids=["along another axis", "beside coordinates"],
)
def test_classes_on_an_offset_that_is_not_a_whole_rows(tuned, graph, classes):
    proto = parse(
        f"""(float[1,9,64] x) => (float[1,A,B] y) {{
            h = MatMul(x, w)  level = MatMul(x, v)  sum = Add(h, level)  {graph} }}""",
        w=WEIGHT[:, :4] / 4,
        v=WEIGHT[:, 4:5] * 400,
        far=WEIGHT[:, 5:9] * 100,
    )
    results = map(tuned(proto, rows(1, 9, 64))[1], map(rows(1, 9, 64), range(50, 70)))
    assert np.mean([classes(right) != classes(got) for right, got in results]) < 0.02


@pytest.mark.parametrize(
    "graph",
    [
        "{ h = MatMul(x, w)  small = Mul(h, one_tiny_column)  y = Relu(small) }",
        "{ h = MatMul(x, w)  low = Sub(h, twenty)  y = Exp(low) }",
        "{ h = MatMul(x, w)  y = Mul(h, one_tiny_column) }",
    ],
)
def test_values_that_fp16_flushes_to_zero(tuned, graph):
    weights = {"w": WEIGHT[:, :6], "twenty": 20.0, "one_tiny_column": np.float32([1, 1, 1, 1, 1, 3e-9])}
    right, got = tuned(parse(f"(float[4,64] x) => (float[4,6] y) {graph}", **weights), rows(4, 64))[1](rows(4, 64)(99))
    assert relative_error(got[:, -1], right[:, -1]) < 0.02


def test_tiny_columns_of_a_wide_output(tuned):
    units = np.logspace(0, -10, 2000).astype(np.float32)
    proto = parse("(float[4,2000] x) => (float[4,2000] y) { h = Exp(x)  y = Mul(h, units) }", units=units)
    right, got = tuned(proto, rows(4, 2000))[1](rows(4, 2000)(99))
    assert relative_error(got[:, -1], right[:, -1]) < 0.02


def test_louder_scores_do_not_sink_below_a_fill(tuned):
    proto = parse(
        """(float[4,8,64] x, bool[4,8] valid) => (int64[4] y) {
            distance = ReduceSumSquare<axes=[-1], keepdims=0>(x)  near = Neg(distance)  masked = Where(valid, near, far)
            y = ArgMax<axis=1, keepdims=0>(masked) }""",
        far=-1e9,
    )
    valid = {"valid": np.tile(np.arange(8) < 5, (4, 1))}
    results = tuned(proto, lambda seed: rows(4, 8, 64, scale=6)(seed) | valid)[1]
    assert results(rows(4, 8, 64, scale=24)(99) | valid)[1].max() < 5


@pytest.mark.parametrize("huge", [-5e9, 7e8, -3e4])
def test_a_huge_real_value_is_no_mask_fill(tuned, huge):
    proto = parse(
        "(float[2,64] x) => (float[2,3] y) { h = MatMul(x, w)  y = Add(h, base) }",
        w=WEIGHT[:, :3],
        base=np.float32([0, huge, 0]),
    )
    plan, results = tuned(proto, rows(2, 64))
    swallows_the_rest = abs(huge) > 1e8
    assert np.allclose(*results(rows(2, 64)(99)), rtol=0.005 * swallows_the_rest, atol=0.02)
    assert not SAFE_MASKS.targets(plan)


def test_a_fill_that_an_output_shows_is_kept_even_if_no_sample_has_it(tuned):
    proto = parse(
        "(float[2,64] x, bool[2,8] valid) => (float[2,8] y) { h = MatMul(x, w)  y = Where(valid, h, far) }",
        w=WEIGHT[:, :8],
        far=1e9,
    )
    results = tuned(proto, lambda seed: rows(2, 64)(seed) | {"valid": np.ones((2, 8), bool)})[1]
    assert (results(rows(2, 64)(99) | {"valid": np.zeros((2, 8), bool)})[1] == 1e9).all()


@pytest.mark.parametrize(
    "last",
    [
        "y = Softmax(logits)",
        "p = Softmax(logits)  y = Gather<axis=1>(p, first)",
        "y = Tanh(logits)",
        "p = Softmax(logits)  q = Softmax(logits)  y = Mul(p, q)",
        "p = Softmax(logits)  y = Sqrt(p)",
        "p = LogSoftmax(logits)  y = Exp(p)",
    ],
)
def test_confident_scores_keep_their_order_with_the_product_in_half(tuned, last):
    proto = parse(
        f"(float[6,64] x) => (float[6,N] y) <int64[1] first = {{0}}> {{ logits = Gemm(x, w, bias)  {last} }}",
        w=WEIGHT[:, :2] * np.float32([1, 0]),
        bias=np.float32([4 if "Tanh" in last else 8, 0]),
    )
    plan, results = tuned(proto, rows(6, 64))
    spaced = np.outer(np.linspace(-1, 1.5, 6), WEIGHT[:, 0] / np.square(WEIGHT[:, 0]).sum()).astype(np.float32)
    assert (np.diff(results({"x": spaced})[1][:, 0]) > 0).all()
    assert plan.precision_of("logits") != "fp32"


@pytest.mark.parametrize(
    "choice",
    [
        "y = ArgMin<axis=1, keepdims=1>(distance)",
        "near = Neg(distance)  y = ArgMax<axis=1, keepdims=1>(near)",
        "near = Sub(half, distance)  best, y = TopK(near, one)",
        "near = Neg(distance)  best, index = TopK(near, two)  y = Gather(ids, index)",
    ],
)
def test_near_ties_have_a_cap_whatever_the_sign(tuned, choice):
    centres = np.repeat(normal(8, 8, seed=5, scale=20), 8, axis=0) + normal(64, 8, seed=6, scale=0.1)
    proto = parse(
        f"""(float[24,8] x) => (int64[24,K] y) <int64[1] one = {{1}}, int64[1] two = {{2}}> {{
            cross = MatMul(x, twice)  distance = Sub(lengths, cross)  {choice} }}""",
        twice=2 * centres.T,
        lengths=np.square(centres).sum(1),
        half=0.5,
        ids=np.arange(64) + 100,
    )

    def near_centres(seed):
        return {"x": centres[np.random.default_rng(seed).integers(0, 64, 24)]}

    right, got = tuned(proto, near_centres)[1](near_centres(99))
    assert (right[:, 0] == got[:, 0]).all()


def test_a_threshold_keeps_its_rare_positives(tuned):
    proto = parse(
        "(float[400,64] x) => (bool[400,1] y) { h = MatMul(x, w)  score = Add(h, offset)  y = Greater(score, least) }",
        w=WEIGHT[:, :1] / 300,
        offset=0.99,
        least=0.997,
    )
    results = list(map(tuned(proto, rows(400, 64))[1], map(rows(400, 64), range(50, 70))))
    assert sum((right != got).sum() for right, got in results) <= 0.03 * sum(right.sum() for right, _ in results)


def test_an_overflow_at_padded_positions_only(tuned):
    table = normal(64, 64, seed=2)
    table[0] *= 60
    proto = parse(
        """(int64[2,12] input_ids, int64[2,12] attention_mask) => (float[2,12,64] y) <int64[1] last = {-1}> {
            x = Gather(table, input_ids)  square = Mul(x, x)  total = ReduceSum(square, last)  length = Sqrt(total)
            y = Div(x, length) }""",
        table=table,
    )
    assert np.linalg.norm(tuned(proto, tokens)[1](tokens(99))[1], axis=-1) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("guard", ["Max(count, epsilon)", "Add(epsilon, count)"])
def test_a_fully_padded_row(tuned, guard):
    proto = parse(
        f"""(int64[2,12] input_ids, int64[2,12] attention_mask) => (float[2,64] y) <int64[1] axis = {{1}}> {{
            x = Gather(table, input_ids)  keep = Cast<to=1>(attention_mask)  count = ReduceSum(keep, axis)
            safe = {guard}  shares = Div(keep, safe)  row = Unsqueeze(shares, axis)  mean = MatMul(row, x)
            y = Squeeze(mean, axis) }}""",
        table=normal(64, 64, seed=2),
        epsilon=1e-8,
    )
    assert not tuned(proto, tokens)[1](tokens(99) | {"attention_mask": np.zeros((2, 12), np.int64)})[1].any()


@pytest.mark.parametrize(
    ("epsilon", "use"),
    [
        (1e-5, "gain = Pow(safe, minus_one)  y = Mul(h, gain)"),
        (4e-6, "gain = Div(one, safe)  y = Mul(h, gain)"),
        (1e-10, "root = Sqrt(safe)  y = Div(h, root)"),
        (1e-10, "decibels = Log(safe)  y = Add(h, decibels)"),
    ],
)
def test_an_input_that_zeros_do_not_stand_for_still_meets_its_epsilon(tuned, epsilon, use):
    proto = parse(
        f"""(float[4,64] x) => (float[4,64] y) {{
            h = Sub(x, one)  size = Abs(h)  peak = ReduceMax<axes=[-1]>(size)  safe = Add(peak, epsilon)  {use} }}""",
        one=1.0,
        minus_one=-1.0,
        epsilon=epsilon,
    )
    assert np.allclose(*tuned(proto, rows(4, 64))[1]({"x": np.ones((4, 64), np.float32)}), rtol=0.01)


@pytest.mark.parametrize(
    "graph",
    [
        "p = Sigmoid(x)  kept = Min(p, nearly_one)  rest = Sub(one, kept)  y = Log(rest)",
        "p = Softmax(x)  y = Log(p)",
        "top = ReduceMax<axes=[-1]>(x)  safe = Add(top, small)  gap = Sub(safe, x)  y = Div(one, gap)",
    ],
)
def test_a_divisor_that_rounds_to_zero_on_a_louder_input(tuned, graph):
    proto = parse(f"(float[4,64] x) => (float[4,64] y) {{ {graph} }}", one=1.0, nearly_one=0.9999, small=1e-3)
    right, got = tuned(proto, rows(4, 64))[1](rows(4, 64, scale=4)(99))
    assert relative_error(got, right) < 0.02


def test_a_row_with_a_length_of_zero(tuned):
    proto = parse(
        """(float[2,8,64] x, int64[2] lengths) => (float[2,64] y) <int64[2] axes = {1, 2}> {
            ends = Unsqueeze(lengths, axes)  keep = Less(places, ends)  masked = Where(keep, x, far)
            y = ReduceMax<axes=[1], keepdims=0>(masked) }""",
        places=np.arange(8)[:, None],
        far=-1e9,
    )
    results = tuned(proto, lambda seed: rows(2, 8, 64)(seed) | {"lengths": np.array([8, 3])})[1]
    assert np.allclose(*results(rows(2, 8, 64)(99) | {"lengths": np.array([8, 0])}), rtol=0.01)


def test_silence_that_only_the_probe_reveals(tuned):
    proto = parse(
        """(float[4,64] x) => (float[4,64] y) {
            size = Abs(x)  lower = Sub(size, twenty)  soft = Exp(lower)  louder = Mul(size, size)
            safe = Add(louder, soft)  level = ReduceMean<axes=[-1]>(safe)  y = Div(x, level) }""",
        twenty=20.0,
    )
    assert not tuned(proto, rows(4, 64))[1]({"x": np.zeros((4, 64), np.float32)})[1].any()


LOUD = {
    "a sum": ("size = Abs(x)  total = ReduceSum(size, last)  y = Div(x, total)", 400),
    "a length": ("length = ReduceL2<axes=[-1]>(x)  y = Div(x, length)", 14),
    "a Gram matrix": ("turned = Transpose(x)  gram = MatMul(x, turned)  y = Mul(gram, small)", 12),
    "a product with weights": ("h = MatMul(x, w)  y = Mul(h, small)", 7000),
}


@pytest.mark.parametrize("kind", LOUD)
def test_an_input_four_times_as_loud(tuned, kind):
    graph, scale = LOUD[kind]
    proto = parse(f"(float[4,64] x) => (float[4,N] y) <int64[1] last = {{-1}}> {{ {graph} }}", small=1e-3, w=WEIGHT)
    results, samples = tuned(proto, rows(4, 64, scale=scale))[1], map(rows(4, 64, scale=4 * scale), range(8))
    assert all(relative_error(got, right) < 0.01 for right, got in map(results, samples))


@pytest.mark.parametrize(("name", "kind"), [("pcm", "int32"), ("masked_image", "float"), ("positions", "float")])
def test_any_signal_has_headroom_whatever_its_name_or_type(tuned, name, kind):
    proto = parse(
        f"({kind}[4,64] {name}) => (float[4,64] y) {{ x = Cast<to=1>({name})  h = MatMul(x, w)  y = Mul(h, small) }}",
        w=WEIGHT,
        small=1e-3,
    )

    def signal(seed, scale=7000):
        return {name: normal(4, 64, seed=seed, scale=scale).astype(np.int32 if kind == "int32" else np.float32)}

    right, got = tuned(proto, signal)[1](signal(1, 28000))
    assert relative_error(got, right) < 0.01


def test_a_token_with_a_larger_embedding_than_any_in_the_samples(tuned):
    table = normal(65, 64, seed=2, scale=35)
    table[64] = 4 * table[1]
    proto = parse(
        """(int64[2,12] input_ids) => (float[2,12,64] y) { x = Gather(table, input_ids)  square = Mul(x, x)
            mean = ReduceMean<axes=[-1]>(square)  root = Sqrt(mean)  y = Div(x, root) }""",
        table=table,
    )
    right, got = tuned(proto, tokens)[1]({"input_ids": np.full((2, 12), 64)})
    assert relative_error(got, right) < 0.01


HEALTHY = {
    "one value": ("h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, head)", rows(1, 64), 150),
    "nearly dead rows": ("h = MatMul(x, w)  low = Sub(h, two)  y = Relu(low)", rows(32, 64), 20),
    "nearly dead columns": ("h = MatMul(x, w)  low = Sub(h, ramp)  y = Relu(low)", rows(16, 64), 20),
    "a switched-off column": ("h = MatMul(x, w)  y = LayerNormalization(h, gamma)", rows(4, 64), 8),
    "a classifier": ("h = MatMul(x, w)  half = Div(h, two)  y = Softmax(half)", rows(1, 64), 4),
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_healthy_fp16_wins_without_a_pin(tuned, kind):
    graph, inputs, count = HEALTHY[kind]
    weights = {"head": WEIGHT[:, :1], "two": 2.0, "ramp": np.linspace(0, 4, 64, dtype=np.float32)}
    gamma = np.where(np.arange(64) == 7, np.float32(1e-9), 1).astype(np.float32)
    plan, _ = tuned(
        parse(f"(float[B,64] x) => (float[B,N] y) {{ {graph} }}", w=WEIGHT, gamma=gamma, **weights), inputs, count
    )
    assert (plan.default, plan.pinned) == ("fp16", frozenset())


@pytest.mark.parametrize(
    ("kind", "last"),
    [
        ("int64", "best = ArgMax<axis=1>(h)  y = Gather(labels, best)"),
        ("float", "best = ArgMax<axis=1>(h)  y = Cast<to=1>(best)"),
        ("float", "on = Greater(h, zero)  y = Cast<to=1>(on)"),
    ],
)
def test_a_few_near_ties_do_not_cost_fp16_however_the_decision_is_given(tuned, kind, last):
    proto = parse(
        f"(float[200,64] x) => ({kind}[200,N] y) {{ h = MatMul(x, w)  {last} }}",
        w=WEIGHT,
        labels=np.arange(64)[::-1] * 3,
        zero=0.0,
    )
    plan, _ = tuned(proto, rows(200, 64), count=40)
    assert (plan.default, plan.pinned) == ("fp16", frozenset())


def test_attention_stays_in_fp16_although_fp32_is_an_accident_where_all_is_masked(tmp_path):
    proto = parse(
        """(int64[2,12] input_ids, int64[2,12] attention_mask) => (float[2,12,64] y) <int64[1] middle = {1}> {
            x = Gather(table, input_ids)  keys = Transpose<perm=[0,2,1]>(x)  scores = MatMul(x, keys)
            keep = Cast<to=9>(attention_mask)  row = Unsqueeze(keep, middle)  visible = And(row, causal)
            bias = Where(visible, zero, lowest)  masked = Add(scores, bias)  weights = Softmax<axis=-1>(masked)
            mixed = MatMul(weights, x)  y = Add(mixed, x) }""",
        table=normal(64, 64, seed=3, scale=0.3),
        causal=np.tri(12, dtype=bool),
        zero=0.0,
        lowest=-3e38,
    )
    left_padded = Example(proto, lambda seed: {name: array[:, ::-1] for name, array in tokens(seed).items()})
    model, data = left_padded.save(tmp_path)
    plan = tune(model, data=data, backend="emulate", **FP16_ONLY).outcome.winner.plan
    assert (plan.default, plan.pinned) == ("fp16", frozenset())


GAIN = Example(
    parse(
        """(float[4,64] x) => (float[4,64] y) {
            size = Abs(x)  peak = ReduceMax<axes=[-1]>(size)  safe = Add(peak, epsilon)  y = Div(x, safe) }""",
        epsilon=1e-9,
    ),
    rows(4, 64),
)


def test_a_job_may_waive_a_guard_and_the_policy_says_so(tmp_path, capsys):
    model, data = GAIN.save(tmp_path)
    run = partial(tune, model, data=data, backend="emulate", precisions="fp16")
    assert run(accuracy={"waive": "epsilon"}).outcome.winner.plan.pinned  # since the zeros probe still needs it
    result = run(accuracy={"waive": ["Zeros", "epsilon"]})
    print_result(result)
    assert not result.outcome.winner.plan.pinned
    assert "waive: [epsilon, zeros]" in result.written[0].read_text()
    assert "Waived guards: epsilon, zeros" in capsys.readouterr().out
    assert verify(result.written[0], backend="emulate").passed

    (job := tmp_path / "job.yaml").write_text("model: model.onnx\naccuracy: {waive: []}")
    assert "lacks the epsilon guard" in verify(result.written[0], backend="emulate", job=job).accuracy_failures[-1]


def test_louder_samples_use_a_policys_headroom_and_do_not_fail_for_lack_of_more(tmp_path):
    proto = parse("(float[4,64] x) => (float[4,64] y) { square = Mul(x, x)  y = Sqrt(square) }")
    model, data = Example(proto, rows(4, 64, scale=12)).save(tmp_path)
    result = tune(model, data=data, backend="emulate", **FP16_ONLY)
    assert not result.outcome.winner.plan.pinned
    np.savez(tmp_path / "loud.npz", **rows(4, 64, scale=48)(0))
    assert verify(result.written[0], backend="emulate", data=tmp_path / "loud.npz").passed
