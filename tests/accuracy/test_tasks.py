"""Each task's gate passes honest fp16 and fails a broken model, and its metrics agree with established libraries."""

import numpy as np
import pytest
import yaml
from field_faults import decoder, prompt
from graphs import Example, load, normal, parse

from precision_tuner import InputError, tune, verify
from precision_tuner.accuracy.checks import pooled, worst
from precision_tuner.accuracy.gate import Gate
from precision_tuner.accuracy.stability import check_runs
from precision_tuner.commands.settings import load_job, over_task
from precision_tuner.formats.limits import Limits
from precision_tuner.samples.labels import labels_key

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")


def after_a_norm(outputs, head, rows=8, **weights):
    """The squares of the larger inputs overflow fp16, which leaves their rows at zero with no NaN to show it."""
    proto = parse(
        f"""(float[B,64] x) => ({outputs}) {{
            square = Mul(x, x)  variance = ReduceMean<axes=[-1]>(square)  root = Sqrt(variance)  unit = Div(x, root)
            {head} }}""",
        **weights,
    )
    return Example(proto, lambda seed: {"x": normal(rows, 64, seed=seed, scale=110)})


def projected(dims, then="y = Identity(shaped)", outputs=None, scale=0.3):
    weights = {"w": normal(64, int(np.prod(dims)), seed=9, scale=scale), "shape": np.array([-1, *dims])}
    head = f"flat = MatMul(unit, w)  shaped = Reshape(flat, shape)  {then}"
    return after_a_norm(outputs or f"float[{','.join(map(str, ['B', *dims]))}] y", head, **weights)


DETR = after_a_norm(
    "float[B,12,4] logits, float[B,12,4] pred_boxes",
    """a = MatMul(unit, w)  b = Reshape(a, shape)  logits = Add(b, empty)
       c = MatMul(unit, v)  d = Reshape(c, shape)  pred_boxes = Sigmoid(d)""",
    w=normal(64, 48, seed=1, scale=0.4),
    v=normal(64, 48, seed=2, scale=0.1),
    shape=np.array([-1, 12, 4]),
    empty=np.float32([0, 0, 0, 5]),
)
TASKS = {
    "classification": ("classification", projected([10]), "top1_mismatch"),
    "embedding": ("embedding", projected([32]), "cosine_distance"),
    "token embedding": ("embedding", projected([4, 32]), "pooled_cosine_distance"),
    "retrieval": ("retrieval", projected([32]), "recall_mismatch"),
    "reranking": ("reranking", projected([1]), "rank_correlation"),
    "DETR": ("detection", DETR, "box_mismatch"),
    "YOLO": ("detection", projected([7, 20], "y = Sigmoid(shaped)", scale=0.1), "box_mismatch"),
    "segmentation": ("segmentation", projected([3, 16, 16]), "mean_iou_distance"),
    "one mask": ("segmentation", projected([1, 16, 16], "y = Sigmoid(shaped)", scale=0.1), "mean_iou_distance"),
}


@pytest.mark.parametrize("name", TASKS)
def test_a_task_fails_a_broken_model_by_its_own_metric_and_passes_honest_fp16(tmp_path, name):
    task, example, rule = TASKS[name]
    model, data = example.save(tmp_path)
    result = tune(model, data=data, task=task, backend="emulate", precisions="fp16")
    plain = next(trial for trial in result.outcome.trials if trial.is_plain)
    assert rule in {check.rule for checks in plain.checks.values() for check in checks if not check.passes}
    assert not result.outcome.winner.plan.pinned & {"flat", "a", "c"}


def limits_for(example, folder, **options):
    return over_task(load_job(folder / "model.onnx", options), load(example.model, folder)).accuracy


def test_what_the_job_states_holds_over_its_task(tmp_path):
    accuracy = {"tensor_error": 0.01, "outputs": {"y": {"top1_agreement": 0.5}}}
    own = limits_for(projected([10]), tmp_path, task="Classification", accuracy=accuracy).of("y")
    assert (own.tensor_error, own.top1_agreement, own.kl_divergence) == (0.01, 0.5, 0.01)


def test_a_policy_holds_its_tasks_limits_and_verifies_with_or_without_the_job(tmp_path):
    projected([32]).save(tmp_path)
    (job := tmp_path / "tune.yaml").write_text("model: model.onnx\ndata: samples\ntask: retrieval\nprecisions: fp16")
    policy = tune(job, backend="emulate").written[0]
    recorded = yaml.safe_load(policy.read_text())["accuracy"]
    assert recorded == {"outputs": {"y": {"tensor_error": 0.05, "cosine": 0.999, "recall_at_k": 0.95}}}
    for given in (None, job):
        result = verify(policy, backend="emulate", job=given)
        assert (result.passed, result.changes) == (True, [])


def test_generation_asks_for_a_rollout_and_catches_a_silent_overflow(tmp_path):
    model, data = Example(decoder().model, prompt).save(tmp_path)
    result = tune(model, data=data, task="generation", backend="emulate", precisions="fp16")
    failed = {one.rule for checks in result.outcome.trials[0].checks.values() for one in checks if not one.passes}
    assert {"rollout_mismatch", "kl_divergence"} <= failed
    assert result.policy.precision.default == "fp16"


@pytest.mark.parametrize("task", ["reranking", "speech", "detection", "segmentation"])
def test_a_task_that_fits_no_output_is_refused(tmp_path, task):
    with pytest.raises(InputError, match=rf"--task {task} needs .* y: \?x10\. Choose another"):
        limits_for(projected([10]), tmp_path, task=task)


def test_the_boxes_that_survive_suppression_are_recognised(tmp_path):
    rows = limits_for(projected([30, 6]), tmp_path, task="detection").of("y").boxes
    assert (rows.scores, rows.labels, rows.layout) == (4, 5, "xyxy")
    outputs = "float[B,4] boxes, float[B] scores, int64[B] labels"
    then = "boxes = Abs(shaped)  scores = ReduceMax<axes=[1], keepdims=0>(flat)  labels = ArgMax<axis=1, keepdims=0>(x)"
    apart = limits_for(projected([4], then, outputs), tmp_path, task="detection").of("boxes").boxes
    assert (apart.scores, apart.labels) == ("scores", "labels")


def test_an_attention_map_is_not_judged_and_costs_no_pin(tmp_path):
    outputs = 'float[B,10] y, float[B,10] "attentions.0"'
    model, data = projected([10], 'y = Identity(shaped)  "attentions.0" = Softmax(shaped)', outputs).save(tmp_path)
    result = tune(model, data=data, task="classification", backend="emulate", precisions="fp16")
    assert "attentions.0" not in result.outcome.winner.plan.pinned
    assert any("attentions.0 are not judged" in note for note in result.outcome.notes)


def judged(own, references, actuals, **others):
    """Over all these samples together."""
    gate = Gate(["y"], Limits(outputs={"y": own}))
    checks = {
        str(index): gate.check({}, {"y": reference} | {key: one[index] for key, one in others.items()}, {"y": actual})
        for index, (reference, actual) in enumerate(zip(references, actuals, strict=True))
    }
    return worst(pooled(checks)["0"])


def noisy(*shape, noise):
    reference = normal(*shape)
    return reference, reference + normal(*shape, seed=1, scale=noise)


def test_recall_is_that_of_scikit_learns_neighbours_with_both_sides_from_the_engine():
    from sklearn.neighbors import NearestNeighbors

    sides = noisy(3, 100, 16, noise=0.2)
    search = NearestNeighbors(n_neighbors=7, metric="cosine")
    right, got = (search.fit(side.reshape(-1, 16)).kneighbors(return_distance=False) for side in sides)
    expected = np.mean([np.isin(*pair).mean() for pair in zip(got, right, strict=True)])
    assert 1 - judged({"recall_at_k": 0.99, "k": 7}, *sides).error == pytest.approx(expected)
    assert 0.5 < expected < 0.99
    assert judged({"recall_at_k": 1}, sides[0], -sides[0]).passes  # a mirrored space has the same neighbours


def test_rank_correlation_is_scipys_even_with_ties():
    from scipy.stats import spearmanr

    sides = [side.round(1) for side in noisy(4, 25, 1, noise=0.5)]
    within = np.mean([spearmanr(*pair).statistic for pair in zip(*sides, strict=True)])
    expected = min(within, spearmanr(*(side.ravel() for side in sides)).statistic)
    offsets, order = np.arange(40)[:, None] * 10.0, np.arange(4.0)
    assert judged({"rank_correlation": 0.99}, offsets + order, offsets - order).score == -1
    assert judged({"rank_correlation": 0.99}, *sides).score == pytest.approx(expected)
    assert not judged({"rank_correlation": 0.01}, sides[0], 0 * sides[0]).passes


def test_mean_iou_is_scikit_learns_and_one_stray_pixel_is_no_class():
    from sklearn.metrics import jaccard_score

    sides = noisy(1, 2, 5, 40, 40, noise=0.3)
    expected = jaccard_score(*(side[0].argmax(1).ravel() for side in sides), average="macro")
    assert 1 - judged({"mean_iou": 0.99}, *sides).error == pytest.approx(expected)
    stray = (labels := sides[0].argmax(2)).copy()
    stray[0, 0, 0, 0] = 77
    assert judged({"mean_iou": 0.99}, labels, stray).passes


def test_the_drop_in_accuracy_is_scikit_learns_and_leaves_out_negative_labels():
    from sklearn.metrics import accuracy_score

    sides = noisy(4, 50, 5, noise=0.6)
    labels = (sides[0] + normal(4, 50, 5, seed=2, scale=0.3)).argmax(-1)
    labels[:, 40:] = -100
    before, now = (accuracy_score(labels[:, :40].ravel(), side.argmax(-1)[:, :40].ravel()) for side in sides)
    check = judged({"accuracy_drop": 0.01}, *sides, **{labels_key("label"): labels})
    assert check.error == pytest.approx(before - now)
    assert not check.passes


def test_the_older_metrics_agree_with_scipy_and_scikit_learn():
    from scipy.special import softmax
    from scipy.stats import entropy
    from sklearn.metrics import accuracy_score
    from sklearn.metrics.pairwise import paired_cosine_distances

    sides = noisy(1, 60, 9, noise=0.4)
    reference, actual = (side[0].astype(np.float64) for side in sides)
    divergence = entropy(softmax(reference, -1), softmax(actual, -1), axis=-1).mean()
    assert judged({"kl_divergence": 1e-3}, *sides).error == pytest.approx(divergence)
    assert judged({"cosine": 0.999}, *sides).error == pytest.approx(paired_cosine_distances(reference, actual).max())
    agreement = accuracy_score(reference.argmax(-1), actual.argmax(-1))
    assert 1 - judged({"top1_agreement": 0.99}, *sides).error == pytest.approx(agreement)


def with_labels(example, labels_of):
    def sample(seed):
        inputs = example.make_inputs(seed)
        return inputs | {"label": labels_of(inputs["x"] @ normal(64, 10, seed=9))}

    return Example(example.model, sample)


LABELLED = {"backend": "emulate", "precisions": "fp16", "accuracy": {"outputs": {"y": {"accuracy_drop": 0.02}}}}


def test_true_labels_travel_with_the_samples(tmp_path):
    model, data = with_labels(projected([10]), lambda scores: scores.argmax(-1)).save(tmp_path)
    result = tune(model, data=data, **LABELLED)
    assert "against 100.0% in fp32" in result.outcome.trials[0].verdict
    assert verify(result.written[0], backend="emulate").passed


@pytest.mark.parametrize(
    ("labels_of", "message"),
    [
        (lambda scores: scores.argmin(-1), "almost any engine would pass.*check their labels"),
        (lambda scores: scores.argmax(-1)[:3], "8 answer.*3 number"),
        (lambda scores: scores.max(-1), "holds no class numbers"),
        (None, "has no array 'label'"),
    ],
)
def test_labels_that_could_show_nothing_are_refused(tmp_path, labels_of, message):
    model, data = (with_labels(projected([10]), labels_of) if labels_of else projected([10])).save(tmp_path)
    with pytest.raises(InputError, match=message):
        tune(model, data=data, **LABELLED)


def test_too_few_items_to_search_among_are_refused(tmp_path):
    model, data = Example(projected([32]).model, lambda seed: {"x": normal(1, 64, seed=seed)}).save(tmp_path)
    with pytest.raises(InputError, match="3 items are too few for 5 neighbours"):
        tune(model, data=data, task="retrieval", backend="emulate")


def test_an_input_at_the_end_of_the_range_is_judged_although_it_stands_alone():
    gate = Gate(["y"], Limits(outputs={"y": {"recall_at_k": 0.9}}), is_alone=True)
    right = normal(1, 16)
    assert worst(gate.check({}, {"y": right}, {"y": right * 1.01})).passes
    assert not worst(gate.check({}, {"y": right}, {"y": -right})).passes


SCORES = """
import numpy as np

def scores(references, actuals, inputs):
    assert [set(one) for one in (references[0], actuals[0], inputs[0])] == [{"y", "z"}, {"y", "z"}, {"x"}]
    right, got = (np.concatenate([one["y"] for one in side]) for side in (references, actuals))
    same = (right.argmax(-1) == got.argmax(-1)).mean()
    return {"same": same, "shift": abs(right - got).max(), "count": len(references), "nan": float("nan")}
"""


def with_scores(folder, **bounds):
    two = projected([10], "y = Identity(shaped)  z = Neg(shaped)", "float[B,10] y, float[B,10] z")
    model, data = two.save(folder, count=8)
    (folder / "checks.py").write_text(SCORES)
    accuracy = {"outputs": {"*": {"function": f"{folder}/checks.py:scores", **bounds}}}
    return tune(model, data=data, backend="emulate", precisions="fp16", accuracy=accuracy)


def test_a_function_sees_all_samples_and_outputs_and_the_policy_records_each_score_with_its_limit(tmp_path):
    result = with_scores(tmp_path, at_least={"same": 0.9}, at_most={"shift": 0.05, "count": 6})
    assert not result.outcome.trials[0].passes()
    recorded = result.policy.evidence.metrics["y"]
    assert (recorded["same (at least 0.9)"], recorded["count (at most 6)"]) == (1, 6)
    assert 0 < recorded["shift (at most 0.05)"] < 0.05
    with pytest.raises(InputError, match="a policy never runs code"):
        verify(result.written[0], backend="emulate")


@pytest.mark.parametrize(
    ("bounds", "message"),
    [({"at_least": {"sane": 0.9}}, "gave no number for 'sane'"), ({"at_most": {"nan": 1}}, "even the fp32 result")],
)
def test_a_score_that_is_missing_or_no_number_is_refused(tmp_path, bounds, message):
    with pytest.raises(InputError, match=message):
        with_scores(tmp_path, **bounds)


def test_a_metric_over_all_samples_hides_neither_an_unstable_engine_nor_garbage_in_a_small_pool():
    right, own = normal(4, 16), {"recall_at_k": 0.9}
    answers = iter([right, normal(4, 16, seed=1)])
    checks = check_runs(Gate(["y"], Limits(outputs={"y": own})), {}, {"y": right}, lambda *_: {"y": next(answers)}, 2)
    assert worst(checks).rule == "repeatable"
    assert judged(own, [right], [right * 1.01]).passes
    assert not judged(own, [right], [normal(4, 16, seed=1)]).passes
    with pytest.raises(InputError, match="vectors of one width"):
        judged(own, *[[right, right[:, :8]]] * 2)


def test_a_policys_tighter_limit_holds_over_the_jobs_task(tmp_path):
    projected([32]).save(tmp_path)
    (job := tmp_path / "tune.yaml").write_text("model: model.onnx\ndata: samples\ntask: embedding\nprecisions: fp16")
    policy = tune(job, backend="emulate").written[0]
    policy.write_text(policy.read_text().replace("tensor_error: 0.05", "tensor_error: 1e-6"))
    assert not verify(policy, backend="emulate", job=job).passed


def test_detection_keeps_a_stated_error_limit_and_gives_way_to_stated_boxes(tmp_path):
    limits = limits_for(DETR, tmp_path, task="detection", accuracy={"tensor_error": 1e-4})
    assert [limits.of(name).tensor_error for name in ("logits", "pred_boxes")] == [1e-4, 1e-4]
    for columns in (6, 7):
        accuracy = {"outputs": {"y": {"boxes": {"matched": 0.9, "classes": 4}}}}
        boxes = limits_for(projected([30, columns]), tmp_path, task="detection", accuracy=accuracy).of("y").boxes
        assert (boxes.classes, boxes.scores) == (4, None)
