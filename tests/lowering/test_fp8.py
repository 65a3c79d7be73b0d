"""FP8 layers, from the search to the exported graph."""

import numpy as np
import onnx
import pytest
from attention import attention
from graphs import HEALTHY, WEIGHT, Example, evaluate, normal, parse, relative_error
from onnx import TensorProto
from scripted import ScriptedBackend

from precision_tuner import InputError, export, tune, verify
from precision_tuner.formats.policy import LayerRule, PrecisionRules
from precision_tuner.graph.load import load_model
from precision_tuner.policies.rules import pin_groups

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")
LOOSE = {"tensor_error": 0.09, "row_error": 0.3}


def with_outliers(seed):
    """One large column, which the weights ignore, takes up INT8's range but not FP8's."""
    x = normal(64, 64, seed=seed)
    x[:, 0] *= 300
    return {"x": x}


OUTLIERS = Example(
    parse("(float[64,64] x) => (float[64,64] y) { y = MatMul(x, w) }", w=WEIGHT * (np.arange(64) > 0)[:, None]),
    with_outliers,
)


def test_best_picks_fp8_where_int8_fails_and_the_export_is_right_in_onnxs_own_evaluator(tmp_path):
    model, data = OUTLIERS.save(tmp_path)
    result = tune(model, data=data, backend="emulate", precisions="best", accuracy=LOOSE)
    rules = result.policy.precision
    assert [(rule.precision, rule.nodes) for rule in rules.layers] == [("fp8", ["y"])]
    assert (list(rules.fp8_ranges), rules.int8_ranges) == (["x"], None)
    assert verify(result.written[0], backend="emulate").passed

    typed = onnx.load(export(result.written[0]).path)
    onnx.checker.check_model(typed, full_check=True)
    assert TensorProto.FLOAT8E4M3FN in {tensor.data_type for tensor in typed.graph.initializer}
    for gain in (1, 3):
        fresh = {"x": gain * with_outliers(9)["x"]}
        error = relative_error(evaluate(typed, fresh)["y"], evaluate(OUTLIERS.model, fresh)["y"])
        assert error == pytest.approx(result.policy.evidence.metrics["y"]["tensor"], rel=0.25)
    for weakly_typed in ({"format": "trtexec", "trt_version": 8}, {"format": "ort-tensorrt"}):
        with pytest.raises(InputError, match="FP8 needs a typed graph"):
            export(result.written[0], **weakly_typed)


def test_fp8_meets_the_same_gate_as_any_candidate(tmp_path):
    model, data = OUTLIERS.save(tmp_path)
    assert not tune(model, data=data, backend="emulate", precisions="fp8").outcome.winner.plan.quantized


def test_a_back_end_without_fp8_says_so_and_builds_none(tmp_path):
    model, data = HEALTHY.save(tmp_path)
    backend = ScriptedBackend(lacks={"fp8": "this GPU is too old"})
    outcome = tune(model, data=data, backend=backend, precisions="best", accuracy=LOOSE).outcome
    assert "FP8 skipped: this GPU is too old" in outcome.notes
    assert {trial.plan.byte_type for trial in outcome.trials if trial.plan.quantized} == {"int8"}


@pytest.mark.parametrize(("precisions", "is_tried"), [("best", False), ("int8", True)])
def test_a_transformer_gets_int8_on_a_weakly_typed_builder_only_if_it_is_named(tmp_path, precisions, is_tried):
    model, data = attention(offset=1.0).save(tmp_path)
    backend = ScriptedBackend(lacks={"fp8": "weakly typed"})
    outcome = tune(model, data=data, backend=backend, precisions=precisions, accuracy=LOOSE).outcome
    assert any(trial.plan.quantized for trial in outcome.trials) == is_tried
    assert any("makes transformers slower" in note for note in outcome.notes) != is_tried


def test_an_fp8_rule_that_a_pin_overrides_gives_no_group(tmp_path):
    model = load_model(OUTLIERS.save(tmp_path)[0], tmp_path)[0]
    rules = PrecisionRules(default="fp16", layers=[LayerRule(precision=one, nodes=["y"]) for one in ("fp32", "fp8")])
    assert [(group.precision, group.nodes) for group in pin_groups(rules, model)] == [("fp32", {"y"})]


def test_starting_from_an_fp8_policy_whose_layers_the_job_forbids(tmp_path):
    model, data = OUTLIERS.save(tmp_path)
    options = {"data": data, "backend": "emulate", "precisions": "fp8", "accuracy": LOOSE}
    earlier = tune(model, **options)
    assert earlier.outcome.winner.plan.uses_fp8
    again = tune(model, start_from=earlier.written[0], never_int8=["*"], **options)
    assert {group.precision for trial in again.outcome.trials for group in trial.candidate.groups} <= {"fp32"}
