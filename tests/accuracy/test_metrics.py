"""Each metric that a job may choose passes small noise and catches the fault that it is for."""

import numpy as np
import pytest
from graphs import HEALTHY, load, normal, parse

from precision_tuner import InputError, tune
from precision_tuner.accuracy.checks import worst
from precision_tuner.accuracy.gate import Gate
from precision_tuner.accuracy.reference import make_reference
from precision_tuner.commands.settings import load_job
from precision_tuner.formats.limits import Limits
from precision_tuner.formats.tolerances import one_tolerance_per_flag
from precision_tuner.samples.shapes import Profile, settle_profile

HIDDEN = normal(2, 6, 32)
LEFT_AND_RIGHT_PADDED = {"attention_mask": np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]])}


def check(own, reference, actual, inputs=None):
    gate = Gate(["y"], Limits(outputs={"y": own}))
    return worst(gate.check(inputs or {}, {"y": np.asarray(reference)}, {"y": np.asarray(actual)}))


def changed(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


@pytest.mark.parametrize(
    ("own", "right", "wrong"),
    [
        ({"atol": 0.01}, HIDDEN + 0.009, changed(HIDDEN, (0, 0, 0), HIDDEN[0, 0, 0] + 0.011)),
        ({"rtol": 0.01}, HIDDEN * 1.009, HIDDEN * 1.011),
        ({"atol": 0.01, "rtol": 0.01}, HIDDEN + 0.009 * np.maximum(1, np.abs(HIDDEN)), HIDDEN + 0.015),
        ({"cosine": 0.999}, 5 * HIDDEN, changed(HIDDEN, (1, 2), 0)),
        ({"pooled_cosine": 0.999}, changed(HIDDEN, (0, 5), 99), changed(HIDDEN, (0, 3), 9)),
        ({"last_token_cosine": 0.999}, changed(HIDDEN, (0, [2, 4, 5]), 9), changed(HIDDEN, (0, 3), 9)),
        ({"last_token_cosine": 0.999}, changed(HIDDEN, (1, 3), 9), changed(HIDDEN, (1, 5), 9)),
        ({"topk_agreement": 0.99, "k": 3}, np.exp(HIDDEN), np.roll(HIDDEN, 1, -1)),
        ({"token_agreement": 0.9}, changed(HIDDEN, (0, 0), -HIDDEN[0, 0]), changed(HIDDEN, 0, -HIDDEN[0])),
        ({"kl_divergence": 1e-3}, HIDDEN + 7, HIDDEN * 1.1),
        ({"psnr": 40, "psnr_peak": 1}, HIDDEN + 0.009, HIDDEN + 0.011),
        ({"mask_iou": 0.95, "mask_threshold": 0}, HIDDEN * 3, changed(HIDDEN, (1, 0), -1)),
        ({"tensor_error": 0.1}, changed(HIDDEN, (0, 0), 0.8 * HIDDEN[0, 0]), HIDDEN * 1.2),
        ({"row_error": 0.3, "top1_agreement": 1}, HIDDEN * 1.2, changed(HIDDEN, (0, 0), 2 * HIDDEN[0, 0])),
    ],
)
def test_each_metric(own, right, wrong):
    assert check(own, HIDDEN, right, LEFT_AND_RIGHT_PADDED).ratio <= 1
    for bad in (wrong, np.zeros_like(HIDDEN), changed(HIDDEN, (1, 0, 0), np.nan), HIDDEN[:1]):
        assert check(own, HIDDEN, bad, LEFT_AND_RIGHT_PADDED).ratio > 1


def test_kl_divergence_is_the_same_for_logits_and_for_their_probabilities():
    logits = np.log([[0.5, 0.5]]), np.log([[0.25, 0.75]])
    expected = 0.5 * np.log(2) + 0.5 * np.log(2 / 3)
    for sides in (logits, np.exp(logits)):
        assert check({"kl_divergence": 1}, *sides).error == pytest.approx(expected)


def test_kl_divergence_wants_probabilities_that_sum_to_one():
    right = np.full((4, 10), 0.1)
    assert check({"kl_divergence": 1e-3}, right, right / 100).ratio > 1
    with pytest.raises(InputError, match="sum to 1"):
        check({"kl_divergence": 1e-3}, right / 100, 0 * right)


@pytest.mark.parametrize("fill", [-1e4, -1e9, -np.inf])
@pytest.mark.parametrize("metric", ["cosine", "pooled_cosine", "last_token_cosine"])
def test_mask_fills_neither_hide_an_error_from_a_cosine_nor_fake_one(metric, fill):
    right, wrong = (changed(values, (..., slice(8)), fill) for values in (HIDDEN, normal(2, 6, 32, seed=9)))
    assert check({metric: 0.999}, right, right * np.float32(1.0001)).ratio <= 1
    assert check({metric: 0.999}, right, wrong).ratio > 1


def test_a_mask_for_other_tokens_is_refused():
    with pytest.raises(InputError, match="attention_mask"):
        check({"pooled_cosine": 0.9}, HIDDEN, HIDDEN, {"attention_mask": np.array([[1] * 12, [1] * 3 + [0] * 9])})


def test_a_row_limit_holds_for_an_output_too_small_for_rows():
    assert check({"row_error": 0.01}, normal(1, 10), np.zeros((1, 10), np.float32)).ratio > 1


def test_a_large_id_is_no_mask_fill_and_a_general_tolerance_does_not_cover_ids():
    ids = np.array([2, 24011])
    assert check({"atol": 0, "rtol": 0}, ids, np.array([2, 24012])).ratio > 1
    gate = Gate(["y"], Limits(outputs={"*": {"rtol": 0.1}}))
    assert worst(gate.check({}, {"y": ids}, {"y": np.array([2, 24012])})).ratio > 1


def test_a_tolerance_for_one_output_adds_to_the_metrics_for_all():
    outputs = load_job("m.onnx", {"accuracy": {"outputs": {"*": {"cosine": 0.9}}}, "atol": "y:1"}).accuracy.outputs
    assert outputs["y"].metrics == ["atol", "cosine"]


def test_a_small_class_cannot_hide_behind_a_large_one():
    labels = changed(np.ones((1, 40, 40), np.int64), (0, 0, slice(4)), 2)
    assert check({"mask_iou": 0.9}, labels, changed(labels, (0, 9, 9), 0)).ratio <= 1
    assert check({"mask_iou": 0.9}, labels, changed(labels, (0, 0, 0), 1)).ratio > 1
    assert check({"token_agreement": 0.99}, labels, changed(labels, (0, 0, 0), 1)).ratio <= 1


BOXES = np.float32([[[0, 0, 50, 50, 0.9, 1], [100, 100, 160, 140, 0.26, 2], [5, 5, 9, 9, 0.01, 0]]])
BY_COLUMN = {"boxes": {"matched": 1, "scores": 4, "labels": 5}}


@pytest.mark.parametrize(
    ("actual", "passes"),
    [
        (BOXES[:, ::-1], True),
        (BOXES[:, :2], True),
        (changed(BOXES, (0, 1, 4), 0.24), True),
        (changed(BOXES, (0, 2, slice(4)), 300), True),
        (changed(BOXES, (0, 0, 2), 51), True),
        (changed(BOXES, (0, 0, 2), 70), False),
        (changed(BOXES, (0, 0, 5), 2), False),
        (changed(BOXES, (0, 0, 4), 0.5), False),
        (changed(BOXES, (0, 2, 4), 0.9), False),
        (changed(BOXES, (0, 2, 0), np.nan), False),
        (BOXES[:, [0, 0, 1]], False),
        (BOXES[:, :0], False),
        (BOXES[..., :4], False),
    ],
)
def test_boxes_match_in_any_order_and_number(actual, passes):
    assert (check(BY_COLUMN, BOXES, actual).ratio <= 1) == passes


def test_scores_and_labels_may_be_outputs_of_their_own():
    limits = Limits(outputs={"b": {"boxes": {"matched": 1, "scores": "s", "labels": "l", "layout": "cxcywh"}}})
    right = {"b": BOXES[..., :4] + 10, "s": BOXES[..., 4], "l": BOXES[..., 5].astype(int)}
    turned = {name: array[:, ::-1] for name, array in right.items()}
    assert worst(Gate(list(right), limits).check({}, right, turned)).ratio == 0
    assert worst(Gate(list(right), limits).check({}, right, turned | {"l": right["l"]})).ratio > 1


def reference_for(tmp_path, outputs):
    proto = parse("(float[8,6] x) => (float[8,6] y, float[8,6] junk) { y = Tanh(x) junk = Log(x) }")
    model, samples = load(proto, tmp_path), {0: {"x": normal(8, 6)}}
    profile = settle_profile(model.inputs, Profile(), samples)
    return make_reference(model, samples, profile, Limits(outputs={"junk": {"ignore": True}} | outputs))


def test_an_ignored_output_may_hold_anything(tmp_path):
    assert reference_for(tmp_path, {}).gate.outputs == ["y"]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"ignore": True}, "every output is ignored"),
        ({"pooled_cosine": 0.9}, "needs batch x tokens x width"),
        ({"topk_agreement": 0.9, "k": 6}, "needs several float scores"),
        ({"mask_iou": 0.9}, "mask_threshold"),
        ({"boxes": {"matched": 1, "scores": 9}}, "Correct the keys"),
        ({"boxes": {"matched": 1, "scores": "score"}}, "no output 'score'"),
        ({"boxes": {"matched": 1, "scores": 4, "labels": 5, "min_score": 2}}, "any engine would pass"),
        ({"boxes": {"matched": 1, "scores": 4}}, "leave column 5"),
        ({"mask_iou": 0.9, "mask_threshold": 127}, "one side of mask_threshold"),
        ({"function": "absent.py:f"}, "there is no file"),
    ],
)
def test_a_metric_that_would_check_nothing_is_refused_before_any_build(tmp_path, own, message):
    with pytest.raises(InputError, match=message):
        reference_for(tmp_path, {"y": own})


@pytest.mark.parametrize(
    ("body", "message"),
    [("return None", "returned None"), ("return 1 / 0", "ZeroDivisionError"), ("return False", "even the fp32 result")],
)
def test_a_broken_function_is_refused(tmp_path, body, message):
    (tmp_path / "checks.py").write_text(f"def f(reference, actual, inputs): {body}")
    with pytest.raises(InputError, match=message):
        reference_for(tmp_path, {"y": {"function": f"{tmp_path}/checks.py:f"}})


def test_a_function_is_never_called_twice_at_once_on_a_machine_with_many_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("precision_tuner.graph.sessions.usable_cores", lambda: 16)
    (tmp_path / "checks.py").write_text(
        "import time\n"
        "calls = []\n"
        "def close(reference, actual, inputs):\n"
        "    calls.append(None)\n"
        "    time.sleep(0.02)\n"
        "    assert len(calls) == 1, 'called while busy'\n"
        "    calls.clear()\n"
        "    return float(abs(reference - actual).max() / abs(reference).max()) / 1e-5\n"
    )
    model, data = HEALTHY.save(tmp_path, 8)
    accuracy = {"outputs": {"y": {"function": f"{tmp_path}/checks.py:close"}}}
    result = tune(model, data=data, backend="emulate", precisions="fp32,fp16", accuracy=accuracy)
    assert result.outcome.winner.ratio() <= 1


def test_polygraphys_spelling_of_tolerances(tmp_path):
    assert one_tolerance_per_flag(["m", "--atol", "1e-5", "a:0:.1", "--rtol", "3", "-o", "7"]) == [
        "m", "--atol", "1e-5", "--atol", "a:0:.1", "--rtol", "3", "-o", "7",
    ]  # fmt: skip
    outputs = load_job("m.onnx", {"atol": ["1e-5", "a:0:.1"], "rtol": 3}).accuracy.outputs
    assert {name: (own.atol, own.rtol) for name, own in outputs.items()} == {"*": (1e-5, 3), "a:0": (0.1, 3)}


def test_tolerances_decide_the_winner_and_are_recorded(tmp_path):
    model, data = HEALTHY.save(tmp_path)
    policy = tune(model, data=data, backend="emulate", precisions="fp32,fp16", atol=1e-5).policy
    assert policy.precision.default == "fp32" or not policy.precision.allow_tf32
    assert policy.accuracy.outputs["*"].atol == 1e-5
    assert "tolerance_used" in policy.evidence.metrics["y"]
