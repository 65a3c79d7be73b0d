"""Inputs and outputs in fp16, and outputs that are left out."""

import numpy as np
import onnx
import pytest
from editing import edit
from graphs import WEIGHT, Example, evaluate, normal, parse, relative_error
from kinds import TWO_OUTPUTS
from onnx import TensorProto
from scripted import ScriptedTensorRT

from precision_tuner import InputError, export, tune, verify

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")
IGNORING = {"outputs": {"maps": {"ignore": True}}}


def tuned(example, folder, **options):
    model, data = example.save(folder)
    return tune(model, data=data, **{"backend": "emulate", "precisions": "fp16"} | options)


def types_of(path):
    graph = onnx.load(path).graph
    return {value.name: value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_export_takes_and_gives_fp16_and_lacks_the_ignored_output(tmp_path, precision):
    options = {"half_io": True, "drop_ignored": True, "accuracy": IGNORING, "precisions": precision}
    result = tuned(TWO_OUTPUTS, tmp_path, always_fp32="maps", **options)
    assert (result.policy.precision.half_io, result.policy.precision.drop_outputs) == (["x", "y"], ["maps"])
    assert verify(result.written[0], backend="emulate").passed
    typed, sample = export(result.written[0]).path, TWO_OUTPUTS.make_inputs(9)
    assert types_of(typed) == dict.fromkeys("xy", TensorProto.FLOAT16)
    assert "Softmax" not in [node.op_type for node in onnx.load(typed).graph.node]
    error = relative_error(
        evaluate(typed, {"x": np.float16(sample["x"])})["y"], evaluate(TWO_OUTPUTS.model, sample)["y"]
    )
    assert 1e-4 < error < 2e-3
    assert 1e-4 < result.policy.evidence.metrics["y"]["tensor"] < 2e-3


def test_a_policy_passes_them_on_unless_the_job_says_otherwise(tmp_path):
    options = {"half_io": True, "drop_ignored": True, "accuracy": IGNORING, "backend": ScriptedTensorRT()}
    policy = tuned(TWO_OUTPUTS, tmp_path, **options).written[0]
    again = tuned(TWO_OUTPUTS, tmp_path, backend=ScriptedTensorRT(), start_from=policy).policy.precision
    assert (again.half_io, again.drop_outputs) == (["x", "y"], ["maps"])
    wide = tuned(TWO_OUTPUTS, tmp_path, backend=ScriptedTensorRT(), start_from=policy, half_io=False).policy.precision
    assert (wide.half_io, wide.drop_outputs) == (None, ["maps"])


def scaled(text, scale=1.0, **weights):
    proto = parse(f"(float[8,64] x) => (float[8,64] y) {{ {text} }}", w=WEIGHT, **weights)
    return Example(proto, lambda seed: {"x": normal(8, 64, seed=seed, scale=scale)})


UNFIT = {
    "a loud input": (scaled("h = Mul(x, gain)  y = MatMul(h, w)", 8e3, gain=1e-3), "x"),
    "a loud output": (scaled("h = MatMul(x, w)  y = Mul(h, gain)", gain=8e3), "y"),
    "a tiny output": (scaled("h = MatMul(x, w)  y = Mul(h, gain)", gain=1e-6), "y"),
    "saturated scores": (scaled("h = MatMul(x, w)  g = Mul(h, gain)  y = Sigmoid(g)", gain=3.0), "y"),
}


@pytest.mark.parametrize("kind", UNFIT)
def test_a_tensor_that_fp16_cannot_hold_stays_in_fp32_and_an_edit_does_not_get_past_verify(tmp_path, kind):
    example, unfit = UNFIT[kind]
    result, (fit,) = tuned(example, tmp_path, half_io=True), {"x", "y"} - {unfit}
    assert result.policy.precision.half_io == [fit]
    assert any(note.startswith(f"{unfit} stays in fp32") for note in result.outcome.notes)
    edit(result.written[0], f"half_io: [{fit}]", "half_io: [x, y]")
    assert any("lacks the" in failure for failure in verify(result.written[0], backend="emulate").failures)


def test_only_an_ignored_output_can_be_dropped(tmp_path):
    with pytest.raises(InputError, match="needs an output with `ignore: true`"):
        tuned(TWO_OUTPUTS, tmp_path, drop_ignored=True)
    policy = tuned(TWO_OUTPUTS, tmp_path).written[0]
    edit(policy, "  layers:", "  drop_outputs: [maps]\n  layers:")
    assert "the output is missing" in verify(policy, backend="emulate").failures[0]


def test_verify_says_where_an_engine_or_a_job_differs_from_the_policy(tmp_path):
    gpu = ScriptedTensorRT()
    engine = tuned(TWO_OUTPUTS, tmp_path, backend=gpu, half_io=True, output=tmp_path / "half.yaml").written[1]
    (job := tmp_path / "job.yaml").write_text("{model: model.onnx, half_io: true}")
    result = verify(tuned(TWO_OUTPUTS, tmp_path, backend=gpu).written[0], backend=gpu, engine=engine, job=job)
    assert "the engine has x in fp16, unlike the policy" in result.failures
    assert any("does not follow the job's `half_io`" in note for note in result.notes)
