"""Attention keys with an offset are centred instead of pinned."""

import numpy as np
import pytest
from attention import attention
from graphs import evaluate, findings_for, load, relative_error

from precision_tuner import export, tune, verify
from precision_tuner.formats.plan import Plan
from precision_tuner.rewrites.centred_keys import CENTRE_KEYS
from precision_tuner.rewrites.table import rewritten

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")
CENTRED = CENTRE_KEYS.on(["projected"])


def guards_of(example, folder, **options):
    return findings_for(example.model, example.samples(), folder).guards("fp16", **options).plan


@pytest.mark.parametrize("offset", [300.0, 3000.0], ids=["scores lose their digits", "scores overflow"])
def test_the_exported_graph_is_right_in_fp16_without_a_pin(offset, tmp_path):
    example = attention(offset)
    model, data = example.save(tmp_path)
    result = tune(model, data=data, backend="emulate", precisions="fp16", output=(policy := tmp_path / "p.yaml"))
    assert (result.outcome.winner.plan.pinned, result.policy.precision.centre_keys) == (frozenset(), ["projected"])
    assert not next(trial for trial in result.outcome.trials if trial.candidate.label == "fp16").passes()
    assert verify(policy, data=data, backend="emulate").passed
    export(policy, typed := tmp_path / "typed.onnx")
    fresh = example.make_inputs(9)
    assert relative_error(evaluate(typed, fresh)["y"], evaluate(example.model, fresh)["y"]) < 0.005


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"opset": 18},
        {"keys": "projected = MatMul(x, wk)  k = Identity(projected)"},
        {"keys": "projected = MatMul(x, wk)  biased = Add(projected, bias)  k = Mul(scale, biased)"},
        {"scores": "product = MatMul(q_heads, k_heads)  size = Shape(product)  scores = Div(product, scale)"},
    ],
)
def test_centring_leaves_the_fp32_results_and_keeps_sequences_apart(changes, tmp_path):
    example = attention(offset=3.0, **changes)
    model, sample = load(example.model, tmp_path), example.make_inputs(0)
    assert CENTRE_KEYS.find(model) == ["projected"]
    sample["x"][1] = np.nan
    actual = evaluate(rewritten(model, Plan("fp32", rewrites=CENTRED))[0].path, sample)["y"]
    assert relative_error(actual[0], evaluate(example.model, sample)["y"][0]) < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {"outputs": ", float[2,T,64] k"},
        {"keys": "projected = MatMul(x, wk)  k = Mul(projected, x)"},
        {"keys": "projected = MatMul(x, wk)  k = Add(projected, x)"},
        {"scores": "product = MatMul(q_heads, k_heads)  scores = Tanh(product)"},
        {"scores": "product = MatMul(q_heads, k_heads)  scores = Div(scale, product)"},
    ],
)
def test_keys_whose_offset_shows_are_not_offered(changes, tmp_path):
    assert CENTRE_KEYS.find(load(attention(**changes).model, tmp_path)) == []


@pytest.mark.parametrize(
    "example",
    [attention(offset=1.0), attention(offset=1.0, spread=200.0), attention(q_and_v="1,2,0,3", k="1,2,3,0")],
    ids=["small scores", "large scores without an offset", "positions on the first axis"],
)
def test_keys_are_left_alone_where_centring_is_needless_or_wrong(example, tmp_path):
    assert not CENTRE_KEYS.targets(guards_of(example, tmp_path))


def test_without_the_rewrite_the_scores_need_their_range_pins(tmp_path):
    example = attention(offset=3000.0)
    findings = findings_for(example.model, example.samples(), tmp_path)
    assert not findings.missing_guards(Plan("fp16", rewrites=CENTRED))
    assert "product" in findings.missing_guards(Plan("fp16"))[0].nodes
    assert "product" in findings.guards("fp16", rewrites=False).plan.pinned


def test_a_pin_on_the_projection_covers_its_centring(tmp_path):
    lowered, plan = rewritten(
        load(attention().model, tmp_path), Plan("fp16", frozenset({"projected"}), rewrites=CENTRED)
    )
    assert {lowered.nodes[name].op_type for name in plan.pinned} == {"MatMul", "ReduceMean", "Sub"}
