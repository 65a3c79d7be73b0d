"""Where half precision and TF32 both round too much, the search splits the few products at fault."""

from dataclasses import replace

import pytest
import yaml
from backbones import sensitive_stem
from graphs import HEALTHY, evaluate, relative_error
from scripted import ScriptedTensorRT

from precision_tuner import export, tune, verify
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS

pytestmark = pytest.mark.usefixtures("inline_workers")
ENGINES = ScriptedTensorRT(sums_in_half=True, lacks={"bf16": "as in TensorRT 8.6"})
STRICT = {"accuracy": {"tensor_error": 0.001}}  # which no convolution meets with sums in fp16
EXAMPLE = sensitive_stem(offset=15)
WINNER = "tf32 + 1 split product(s)"


def labels(result):
    return [trial.candidate.label for trial in result.outcome.trials]


def test_it_wins_and_no_other_precision_is_built(tmp_path):
    model, data = EXAMPLE.save(tmp_path)
    result = tune(model, data=data, backend=ENGINES, workers=1, **STRICT)
    assert all(label.startswith("tf32 + ") for label in labels(result))
    assert (result.policy.precision.default, result.policy.precision.split_factors) == ("tf32", ["stem"])


def test_its_policy_is_verified_exported_resumed_and_started_from(tmp_path):
    model, data = EXAMPLE.save(tmp_path)
    options = {"data": data, "backend": ENGINES, "workers": 1, "precisions": "tf32,fp32", **STRICT}
    result = tune(model, **options)
    path, plan, sample = result.written[0], result.outcome.winner.plan, EXAMPLE.make_inputs(0)
    assert result.outcome.winner.candidate.label == WINNER
    assert verify(path, backend=ENGINES).passed
    assert relative_error(evaluate(export(path).path, sample)["x5"], evaluate(EXAMPLE.model, sample)["x5"]) < 1e-3
    assert "--noTF32" not in export(path, format="trtexec").path.read_text()
    assert tune(model, **options).outcome.winner.plan == plan
    assert tune(model, start_from=path, **options).outcome.winner.plan == plan


@pytest.mark.parametrize("options", [{"precisions": "fp32,fp16"}, {"always_fp32": "c4"}])
def test_it_is_not_tried_without_tf32(tmp_path, options):
    model, data = EXAMPLE.save(tmp_path)
    result = tune(model, data=data, backend=ENGINES, workers=1, **STRICT, **options)
    assert result.passed
    assert not any(SPLIT_FACTORS.targets(trial.plan) for trial in result.outcome.trials)


def test_fp32_is_the_fallback_where_the_engine_fails(tmp_path):
    model, data = EXAMPLE.save(tmp_path)
    backend = ScriptedTensorRT({"tf32": "wrong"}, ENGINES.lacks, sums_in_half=True)
    result = tune(model, data=data, backend=backend, workers=1, **STRICT)
    assert [label[:6] for label in labels(result)[:2]] == ["tf32 +", "fp32"]
    assert sum(label.startswith("tf32") for label in labels(result)) <= 3
    assert result.passed


def test_one_build_that_fails_ends_the_ladder(tmp_path):
    model, data = EXAMPLE.save(tmp_path)
    backend = ScriptedTensorRT({"tf32": "refuse"}, ENGINES.lacks, sums_in_half=True)
    result = tune(model, data=data, backend=backend, workers=1, **STRICT)
    assert (sum(label.startswith("tf32 +") for label in labels(result)), result.passed) == (1, True)


@pytest.mark.parametrize("options", [{"objective": "smallest", **STRICT}, {"accuracy": {"tensor_error": 2e-5}}])
def test_half_precision_comes_first_where_splits_are_too_large_or_not_enough(tmp_path, options):
    model, data = EXAMPLE.save(tmp_path)
    backend = replace(ENGINES, megabytes={"fp16": 5, "tf32": 20})
    outcome = tune(model, data=data, backend=backend, workers=1, **options).outcome
    assert (outcome.trials[0].plan.default, outcome.winner.plan.default) == ("fp16", "fp16")


def test_a_draft_stays_in_half_precision_where_pins_can_cure_it(tmp_path):
    model, data = EXAMPLE.save(tmp_path)
    assert tune(model, data=data, backend="emulate", **STRICT).policy.precision.default == "fp16"


def test_verify_names_a_product_whose_split_is_missing(tmp_path):
    model, data = EXAMPLE.save(tmp_path)
    path = tune(model, data=data, backend=ENGINES, workers=1, **STRICT).written[0]
    policy = yaml.safe_load(path.read_text())
    policy["precision"]["split_factors"] = ["c0"]
    path.write_text(yaml.safe_dump(policy))
    assert [(cause.cause, cause.node) for cause in verify(path, backend=ENGINES).causes] == [("tf32", "stem")]


def test_a_healthy_model_is_not_ranked_in_tf32(tmp_path):
    model, data = HEALTHY.save(tmp_path)
    lines = []
    tune(model, data=data, backend=ENGINES, workers=1, progress=lines.append)
    assert [line for line in lines if "tf32" in line] == []
