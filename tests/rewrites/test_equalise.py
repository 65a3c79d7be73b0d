"""Uneven channels are evened out, so that their layers can stay in INT8."""

import numpy as np
import pytest
from graphs import CLASSIFIER, Example, evaluate, findings_for, load, normal, parse, relative_error

from precision_tuner import InputError, export, tune
from precision_tuner.formats.plan import Edit, Plan
from precision_tuner.formats.policy import PrecisionRules
from precision_tuner.lowering.quantization import quantizable_inputs
from precision_tuner.policies.rules import resolve_rules
from precision_tuner.rewrites.equalise import EQUALISE
from precision_tuner.rewrites.table import rewritten

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")
LOUDNESS = np.float32([64, *[1] * 31])
USUAL = "a = Relu(first)  p = MaxPool<kernel_shape=[1,1]>(a)  y = Conv(p, k1)"


def uneven(tail=USUAL, outputs=""):
    proto = parse(
        f"(float[4,32,8,8] x) => (float[4,32,8,8] y{outputs}) {{ first = Conv(x, k0, bias)  {tail} }}",
        k0=normal(32, 32, 1, 1, seed=1, scale=0.2) * LOUDNESS.reshape(-1, 1, 1, 1),
        bias=normal(32, seed=2),
        k1=normal(32, 32, 1, 1, seed=3, scale=0.2) / LOUDNESS.reshape(-1, 1, 1),
        depthwise=normal(32, 1, 1, 1),
    )
    return Example(proto, lambda seed: {"x": normal(4, 32, 8, 8, seed=seed)})


def test_a_layer_that_int8_would_ruin_is_cured_and_the_export_is_right(tmp_path):
    example = uneven()
    model, data = example.save(tmp_path)
    result = tune(
        model, data=data, backend="emulate", precisions="int8", accuracy={"tensor_error": 0.07, "row_error": 1}
    )
    assert result.outcome.winner.plan.quantized == {"first", "y"}
    assert result.policy.precision.equalise["p"].startswith("03")
    fresh = example.make_inputs(9)
    assert (
        relative_error(evaluate(export(result.written[0]).path, fresh)["y"], evaluate(example.model, fresh)["y"]) < 0.05
    )


def test_the_fp32_results_stay_exactly_the_same(tmp_path):
    example = uneven("a = LeakyRelu(first)  one = Conv(a, k1)  two = Conv(a, k0)  y = Add(one, two)")
    plan = Plan("fp32", rewrites=frozenset({Edit(EQUALISE.key, "a", digits="01234321" * 4)}))
    even, sample = rewritten(load(example.model, tmp_path), plan)[0], example.make_inputs(0)
    np.testing.assert_array_equal(evaluate(even.path, sample)["y"], evaluate(example.model, sample)["y"])
    assert even.values(even.nodes["first"].input[2])[3] == 8 * normal(32, seed=2)[3]


@pytest.mark.parametrize(
    "example",
    [
        uneven(outputs=", float[4,32,8,8] a"),
        uneven("a = Tanh(first)  y = Conv(a, k1)"),
        uneven("a = Relu(first)  c = Conv(a, k1)  y = Add(c, a)"),
        uneven("a = Relu(first)  y = Conv<group=32>(a, depthwise)"),
    ],
)
def test_an_activation_whose_scale_would_show_is_not_offered(example, tmp_path):
    assert EQUALISE.find(load(example.model, tmp_path)) == []


@pytest.mark.parametrize(
    ("rule", "message"), [({"p": "012"}, "32 channels"), ({"a": "0" * 32}, "matches no activation")]
)
def test_a_rule_that_does_not_fit_is_refused(tmp_path, rule, message):
    with pytest.raises(InputError, match=message):
        resolve_rules(PrecisionRules(default="fp16", equalise=rule), load(uneven().model, tmp_path))


def test_a_float_island_costs_more_than_its_own_work(tmp_path):
    findings = findings_for(CLASSIFIER.model, CLASSIFIER.samples(), tmp_path)
    costs, every = findings.costs, frozenset(quantizable_inputs(findings.model))
    extra = costs.of_plan(Plan("fp16", quantized=every - {"inner"})) - costs.of_plan(Plan("fp16", quantized=every))
    assert extra == pytest.approx(costs.of_nodes(["inner"]) / 2 + 2 * 32 * 32 * 8 * 8)


def test_factors_that_use_up_the_headroom_break_a_guard(tmp_path):
    findings = findings_for(uneven().model, uneven().samples(), tmp_path)

    def missing(digit):
        return findings.missing_guards(Plan("fp16", rewrites=frozenset({Edit(EQUALISE.key, "p", digits=digit * 32)})))

    assert (missing("1"), [group.guard for group in missing("7")]) == ([], ["headroom"])
