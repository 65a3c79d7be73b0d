"""The gate must never call a wrong output right."""

import numpy as np
import pytest
from graphs import MASKED_ATTENTION, evaluate, load, normal, parse, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st

from precision_tuner import InputError
from precision_tuner.accuracy.cases import check_cases
from precision_tuner.accuracy.checks import worst
from precision_tuner.accuracy.gate import Gate
from precision_tuner.accuracy.reference import make_reference
from precision_tuner.accuracy.stability import check_runs
from precision_tuner.formats.limits import Limits
from precision_tuner.graph.outputs import OutputTraits
from precision_tuner.samples.shapes import Profile, settle_profile


def verdict(reference, actual, fills=(-np.inf, -3.4e38, -1e9, -1e4, -1000)):
    """For an output into which masks put `fills`."""
    gate = Gate(["y"], traits={"y": OutputTraits(fills)})
    return worst(gate.check({}, {"y": np.asarray(reference)}, {"y": np.asarray(actual)}))


def uniform(low, high, *shape):
    return np.random.default_rng(1).uniform(low, high, shape).astype(np.float32)


def detector_scores_scaled():
    right = np.concatenate([uniform(0, 640, 1, 4, 8400), uniform(0, 1, 1, 80, 8400)], axis=1)
    wrong = right.copy()
    wrong[:, 4:] *= 0.3
    return right, wrong


def score_column_zeroed():
    right = np.concatenate([uniform(0, 640, 1, 300, 4), uniform(0, 1, 1, 300, 1), uniform(0, 80, 1, 300, 1)], axis=2)
    wrong = right.copy()
    wrong[..., 4] = 0
    return right, wrong


def noisy_logits_on_an_offset():
    right = normal(1, 8, 5000, scale=3) - 100
    return right, right + normal(1, 8, 5000, seed=1, scale=0.8)


def newest_kv_row_scaled():
    right = normal(1, 4, 2048, 64)
    wrong = right.copy()
    wrong[:, :, -1] *= 1.4
    return right, wrong


def random_logits_beside(fill):
    keep = np.arange(1000) < 600
    return tuple(np.where(keep, normal(4, 1000, seed=seed), np.float32(fill)) for seed in (0, 1))


WRONG_OUTPUTS = [
    detector_scores_scaled,
    score_column_zeroed,
    noisy_logits_on_an_offset,
    newest_kv_row_scaled,
    lambda: random_logits_beside(-1e9),
    lambda: random_logits_beside(-1e4),
    lambda: random_logits_beside(-1000),
    lambda: random_logits_beside(np.resize([-1e9, -1e4, -3.4e38], 1000)),
]


@pytest.mark.parametrize("make", WRONG_OUTPUTS)
def test_wrong_outputs_with_a_small_overall_error_fail(make):
    right, wrong = make()
    assert relative_error(wrong, right) < 0.01
    assert verdict(right, wrong).ratio > 1
    assert verdict(right, wrong, fills=()).ratio > 1


@pytest.mark.parametrize("make", WRONG_OUTPUTS)
def test_the_same_outputs_pass_when_only_rounded(make):
    right, _ = make()
    assert verdict(right, np.clip(right, -65504, 65504).astype(np.float16)).ratio <= 1


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([16, 20]), min_size=2, max_size=4), st.integers(0, 99))
def test_errors_match_their_plain_definition(shape, seed):
    right = normal(*shape, seed=seed).astype(np.float64) + 3
    actual = right + normal(*shape, seed=seed + 1, scale=0.01)

    def error(a, b, centre):
        return np.sqrt(np.mean((a - b) ** 2) / np.mean((b - centre) ** 2))

    def centred(a, b):
        return error(a - a.mean(), b - b.mean(), 0)

    rows = list(zip(actual.reshape(-1, shape[-1]), right.reshape(-1, shape[-1]), strict=True))
    slices = [(actual.take(i, axis), right.take(i, axis)) for axis, size in enumerate(shape) for i in range(size)]
    expected = {
        "tensor": error(actual, right, right.mean()),
        "row": max(max(error(a, b, right.mean()), centred(a, b)) for a, b in rows),
        "slice": max(error(a, b, b.mean()) for a, b in slices),
    }
    checks = {check.rule: check.error for check in Gate(["y"]).check({}, {"y": right}, {"y": actual})}
    assert {rule: checks[rule] for rule in expected} == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("reference", "actual", "passes"),
    [
        ([1.0, 2.0], [1.0, np.nan], False),
        ([1.0, 2.0], [1.0, np.inf], False),
        ([1.0, np.inf], [1.0, np.inf], True),
        ([1.0, np.inf], [1.0, 65504.0], False),
        ([1.0, np.nan], [1.0, np.nan], True),
        ([1.0, np.nan], [1.0, 0.0], False),
        ([1.0, -np.inf], [1.0, -16000.0], True),
        ([1.0, -np.inf], [1.0, np.inf], False),
        ([1.0, -1e9], [1.0, -65504.0], True),
        ([1.0, -1e9], [1.0, -np.inf], False),
        ([1.0, -1e9], [1.0, -5.0], False),
        ([1.0, -1e6], [1.0, -65504.0], False),  # might be a real value
        ([1.0, -1e9, -7.3e9], [1.0, -65504.0, -65504.0], False),  # not one fill
        ([-1e9, -1e9], [-65504.0, -65504.0], True),
        ([1.0, 1e9], [1.5, 1e9], False),
        (1.0, 1.009, True),
        (1.0, 1.011, False),
        ([0.0, 0.0], [0.0, 0.0], True),
        ([0.0, 0.0], [1e-7, 0.0], False),
        ([1e-8, 2e-8], [0.0, 0.0], False),
        ([-3e4, -1e9], [-3e4, -16000.0], False),  # the fill now beats a real value
        (np.zeros((0, 4)), np.zeros((0, 4)), True),
        (np.zeros((0, 4)), np.zeros((1, 4)), False),
        (np.ones((4, 1)), np.ones(4), False),
        ([1, 2], np.int32([1, 2]), True),
        ([10**9], [10**9 + 1], False),
        ([True, False], [True, True], False),
    ],
)
def test_edge_values(reference, actual, passes):
    assert (verdict(reference, actual).ratio <= 1) == passes


@pytest.mark.parametrize("huge", [-np.inf, -1e9, -1e4])
def test_a_huge_value_that_no_mask_made_must_be_kept(huge):
    assert verdict([1.0, huge], [1.0, -16000.0], fills=()).ratio > 1


def test_a_missing_output_fails():
    assert worst(Gate(["y"]).check({}, {"y": np.ones(3)}, {})).ratio > 1


def reference_for(proto, samples, folder, limits=None):
    model, samples = load(proto, folder), dict(enumerate(samples))
    profile = settle_profile(model.inputs, Profile(), samples)
    return make_reference(model, samples, profile, limits or Limits())


def judge(proto, sample, folder):
    """Whether the gate accepts the model's outputs, with some replaced."""
    reference = reference_for(proto, [sample], folder)
    inputs, expected = reference.cases[0].load()
    return lambda **outputs: worst(reference.gate.check(inputs, expected, expected | outputs)).ratio <= 1


def test_argmax_may_differ_only_at_a_near_tie(tmp_path):
    scores = np.tile(np.float32([5, 4.99, 4, 0, 0, 0, 0, -1e9]) - 100, (2, 1))
    proto = parse("(float[2,8] x) => (int32[2] y) { best = ArgMax<axis=1, keepdims=0>(x) y = Cast<to=6>(best) }")
    accepts = judge(proto, {"x": scores}, tmp_path)
    assert accepts(y=np.int32([0, 1]))
    assert not accepts(y=np.int32([0, 2]))
    assert not accepts(y=np.int32([0, -8]))


def test_topk_may_swap_only_near_ties(tmp_path):
    proto = parse("(float[1,8] x) => (int64[1,3] y) <int64[1] k = {3}> { top, y = TopK(x, k) }")
    accepts = judge(proto, {"x": np.float32([[9, 5, 4.99, 1, 0, 0, 0, 0]])}, tmp_path)
    assert accepts(y=np.int64([[0, 2, 1]]))
    assert not accepts(y=np.int64([[1, 0, 2]]))
    assert not accepts(y=np.int64([[0, 1, 1]]))
    assert not accepts(y=np.int64([[0, 1, 3]]))


def test_small_probabilities_do_not_tie_beside_a_confident_one(tmp_path):
    proto = parse("(float[1,8] x) => (int64[1,3] y) <int64[1] k = {3}> { p = Softmax(x) top, y = TopK(p, k) }")
    accepts = judge(proto, {"x": np.float32([[20, 9, 8.98, 5, 0, 0, 0, 0]])}, tmp_path)
    assert accepts(y=np.int64([[0, 2, 1]]))
    assert not accepts(y=np.int64([[0, 1, 3]]))


@pytest.mark.parametrize(("op", "threshold"), [("Less", 1e-8), ("Greater", 0.0)])
def test_exact_zeros_are_not_near_a_threshold(tmp_path, op, threshold):
    proto = parse(f"(float[200] x) => (bool[200] y) {{ y = {op}(x, threshold) }}", threshold=threshold)
    sample = {"x": np.float32(np.arange(200) > 0)}
    flipped = evaluate(proto, sample)["y"] ^ (np.arange(200) == 0)
    assert not judge(proto, sample, tmp_path)(y=flipped)


def test_a_threshold_may_flip_only_near_its_edge(tmp_path):
    proto = parse("(float[5] x) => (bool[5] y) { y = Greater(x, half) }", half=0.5)
    accepts = judge(proto, {"x": np.float32([0.1, 0.5005, 0.55, 0.9, 0.0])}, tmp_path)
    assert accepts(y=np.array([False, False, True, True, False]))
    assert not accepts(y=np.array([False, True, False, True, False]))


def test_items_gathered_by_topk_are_matched_together_in_any_tied_order(tmp_path):
    proto = parse(
        """(float[6] score, float[6,4] box) => (float[3] top, float[3,4] boxes) <int64[1] k = {3}> {
            top, index = TopK(score, k)  boxes = Gather(box, index) }"""
    )
    sample = {"score": np.float32([0.9, 0.6, 0.599, 0.1, 0, 0]), "box": uniform(0, 640, 6, 4)}
    accepts, right = judge(proto, sample, tmp_path), evaluate(proto, sample)
    assert accepts(boxes=right["boxes"][[0, 2, 1]])
    assert not accepts(boxes=right["boxes"][[1, 0, 2]])
    assert not accepts(boxes=sample["box"][[0, 1, 3]])


def test_nms_results_are_matched_in_any_order(tmp_path):
    proto = parse(
        """(float[1,3,4] box, float[1,1,3] score) => (int64[K,3] kept) <int64[1] most = {9}, float[1] iou = {0.5}> {
            kept = NonMaxSuppression(box, score, most, iou) }"""
    )
    sample = {"box": np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [0, 0, 1, 1]]]), "score": np.float32([[[0.9, 0.8, 0.7]]])}
    accepts = judge(proto, sample, tmp_path)
    assert accepts(kept=np.int64([[0, 0, 1], [0, 0, 0]]))
    assert not accepts(kept=np.int64([[0, 0, 2], [0, 0, 0]]))
    assert not accepts(kept=np.int64([[0, 0, 0]]))


def test_padding_is_judged_loosely_only_where_the_mask_covers_the_output(tmp_path):
    sample = MASKED_ATTENTION.make_inputs(0)
    accepts, right = judge(MASKED_ATTENTION.model, sample, tmp_path), evaluate(MASKED_ATTENTION.model, sample)
    padded = sample["attention_mask"] == 0
    assert right["first"].shape == padded.shape  # a pooled output that only looks as if the mask fits it
    assert accepts(hidden=np.where(padded[..., None], 1.1, 1) * right["hidden"])
    assert not accepts(hidden=np.where(padded[..., None], -1, 1) * right["hidden"])
    assert not accepts(hidden=np.where(np.arange(64)[:, None] == 63, [[[1]], [[0]]], 1) * right["hidden"])
    assert not accepts(hidden=np.where(padded[..., None], np.nan, right["hidden"]))
    assert not accepts(hidden=np.where(np.arange(64)[:, None] == 5, 0, right["hidden"]))
    assert not accepts(first=np.where(padded, 1.1, 1) * right["first"])


def test_copies_made_for_the_max_shapes_are_judged_as_their_sample_is(tmp_path):
    model = load(parse("(float[N,10] x) => (float[N,10] y) { y = Neg(x) }"), tmp_path)
    samples = {"0": {"x": normal(1, 10) + normal(2, 10, seed=1, scale=1e-3)}}
    profile = settle_profile(model.inputs, Profile({}, {}, {"x": (32, 10)}), samples)
    reference = make_reference(model, samples, profile, Limits())

    def passes(spoil):
        return (
            worst(
                reference.case("the max shapes").check(reference.gate, lambda inputs: {"y": spoil(-inputs["x"])})
            ).ratio
            <= 1
        )

    assert passes(lambda y: y.astype(np.float16))
    assert not passes(lambda y: np.where(np.arange(32)[:, None] == 31, 0, y))


def test_samples_that_give_nothing_to_compare_are_refused(tmp_path):
    with pytest.raises(InputError, match="nothing could be compared"):
        reference_for(parse("(float[N] x) => (float[N] y) { y = Neg(x) }"), [{"x": normal(0)}], tmp_path)


def test_a_reference_with_nan_is_an_error_unless_expected(tmp_path):
    proto, samples = parse("(float[2] x) => (float[2] y) { y = Sqrt(x) }"), [{"x": np.float32([1, -1])}]
    with pytest.raises(InputError, match="expect_nan"):
        reference_for(proto, samples, tmp_path)
    assert reference_for(proto, samples, tmp_path, Limits(expect_nan=True)).cases[0].is_sample


def top1(agreement=0.9):
    return Limits(outputs={"y": {"top1_agreement": agreement}})


def with_flips(scores, count):
    flipped = scores.copy()
    flipped[:count] *= -1
    return flipped


def test_top1_agreement_judges_the_choice_and_not_the_values():
    right = normal(20, 10)

    def ratio(actual):
        return worst(Gate(["y"], top1()).check({}, {"y": right}, {"y": actual})).ratio

    assert ratio(3 * right + 1) == 0
    assert ratio(with_flips(right, 2)) == 1
    assert ratio(with_flips(right, 3)) > 1
    assert ratio(np.zeros_like(right)) > 1
    assert ratio(np.where(right == right.min(), np.nan, right)) > 1


def test_top1_agreement_leaves_other_outputs_to_the_default_gate():
    right = {"y": normal(20, 10), "z": normal(20, 64)}
    assert worst(Gate(["y", "z"], top1()).check({}, right, right | {"z": 2 * right["z"]})).ratio > 1


def test_agreement_is_counted_over_samples_but_held_back_ones_apart(tmp_path):
    model = load(parse("(float[1,10] x) => (float[1,10] y) { y = Identity(x) }"), tmp_path)
    samples = {index: {"x": normal(1, 10, seed=index)} for index in range(16)}
    reference = make_reference(model, samples, settle_profile(model.inputs, Profile(), samples), top1())

    def ratios(wrong):
        def check(case):
            return case.check(reference.gate, lambda inputs: {"y": with_flips(inputs["x"], case.name == wrong)})

        checks = check_cases(reference.cases, check)
        return {case.role: worst(checks[case.name]).ratio for case in reference.cases if case.is_sample}

    assert ratios("sample 0") == {"search": pytest.approx(1 / 12 / 0.1), "held back": 0}
    assert ratios("sample 3") == {"search": 0, "held back": pytest.approx(1 / 4 / 0.1)}


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[8,1] x) => (float[8,1] y) { y = Neg(x) }", "needs several float scores"),
        ("(float[8,1] x) => (float[8,1] z) { z = Neg(x) }", "has no output 'y'"),
    ],
)
def test_top1_agreement_that_would_check_nothing_is_refused(tmp_path, graph, message):
    model, samples = load(parse(graph), tmp_path), {0: {"x": normal(8, 1)}}
    with pytest.raises(InputError, match=message):
        make_reference(model, samples, settle_profile(model.inputs, Profile(), samples), top1())


def test_a_second_run_must_meet_a_share_too():
    gate, right = Gate(["y"], Limits(outputs={"y": {"top1_agreement": 0.9}})), np.eye(20, dtype=np.float32)

    def with_wrong_rows(count):
        return {"y": np.concatenate([np.roll(right[:count], 1, axis=1), right[count:]])}

    runs = iter([with_wrong_rows(2), with_wrong_rows(4)])  # each within the limit of the one before
    checks = check_runs(gate, {}, {"y": right}, lambda *_: next(runs), runs=2)
    assert "16 of 20" in str(worst(checks))
    assert worst(checks).ratio > 1
