"""Fused norms, fp32 sums, bf16 layers and INT8, from the policy to the exported graph."""

import shutil

import numpy as np
import onnx
import pytest
from graphs import (
    CLASSIFIER,
    FAULTS,
    HEALTHY,
    WEIGHT,
    Example,
    evaluate,
    load,
    normal,
    parse,
    relative_error,
    with_outlier,
)
from onnx import TensorProto

from precision_tuner import InputError, export, tune
from precision_tuner.backends.emulate import EmulatedRunner
from precision_tuner.formats.plan import PinGroup, Plan
from precision_tuner.formats.policy import PrecisionRules
from precision_tuner.graph.model import attribute
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.emulated import emulated_graph
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.policies.rules import resolve_rules, rules_for
from precision_tuner.rewrites.early_sines import EARLY_SINES
from precision_tuner.rewrites.fp32_sums import FP32_SUMS
from precision_tuner.rewrites.fused_norms import FUSE_NORMS, decomposed_norms
from precision_tuner.rewrites.rescale import RESCALE
from precision_tuner.rewrites.table import rewritten

NORM = """(float[2,32,64] x) => (float[2,32,64] y{outputs}) <int64[1] last = {{-1}}> {{
    mean = ReduceMean{axes}  centred = Sub(x, mean)  {square}
    variance = ReduceMean{variance_axes}  guarded = Add(variance, epsilon)  deviation = Sqrt(guarded)
    normed = Div({numerator}, deviation)  {tail} }}"""
USUAL = {
    "outputs": "",
    "axes": "<axes=[-1]>(x)",
    "square": "square = Pow(centred, two)",
    "variance_axes": "<axes=[-1]>(square)",
    "numerator": "centred",
    "tail": "scaled = Mul(normed, gamma)  y = Add(scaled, beta)",
}


def norm(opset=14, **changes):
    constants = {"two": 2.0, "three": 3.0, "epsilon": 1e-2, "gamma": normal(64), "beta": normal(64, seed=1)}
    return parse(NORM.format(**USUAL | changes), opset, per_row=normal(32, 1), **constants)


def operators(model):
    return [node.op_type for node in model.nodes.values()]


@pytest.mark.parametrize(
    "proto",
    [
        norm(),
        norm(opset=11),
        norm(opset=18, axes="(x, last)", variance_axes="(square, last)"),
        norm(axes="<axes=[2]>(x)", square="square = Mul(centred, centred)"),
        norm(square="wide = Cast<to=1>(centred)  square = Pow(wide, two)"),
        norm(tail="y = Add(beta, normed)"),
        norm(tail="scaled = Mul(normed, per_row)  y = Add(scaled, beta)"),
    ],
)
def test_a_spelled_out_norm_becomes_one_node_with_the_same_results(tmp_path, proto):
    model, sample = load(proto, tmp_path), {"x": 3 + normal(2, 32, 64)}
    (found,) = decomposed_norms(model)
    fused, _ = rewritten(model, Plan("fp32", rewrites=FUSE_NORMS.on(found.nodes)))
    onnx.checker.check_model(fused.path, full_check=True)
    assert operators(fused)[0] == "LayerNormalization"
    assert "Sqrt" not in operators(fused)
    assert relative_error(evaluate(fused.path, sample)["y"], evaluate(proto, sample)["y"]) < 1e-6


@pytest.mark.parametrize(
    "proto",
    [
        norm(axes="<axes=[1]>(x)"),
        norm(variance_axes="<axes=[1,2]>(square)"),
        norm(square="square = Pow(centred, three)"),
        norm(square="square = Mul(centred, x)"),
        norm(numerator="x"),
        norm(outputs=", float[2,32,1] variance"),
        norm(tail="y = Add(normed, centred)"),
    ],
)
def test_what_only_resembles_a_layer_norm_is_left_alone(tmp_path, proto):
    assert decomposed_norms(load(proto, tmp_path)) == []


def test_a_fused_norm_is_pinned_if_any_of_its_nodes_is(tmp_path):
    model = load(norm(), tmp_path)
    fused = frozenset(model.nodes)
    for pinned, element in [((), TensorProto.FLOAT16), (("mean",), TensorProto.FLOAT)]:
        typed = typed_graph(model, Plan("fp16", frozenset(pinned), rewrites=FUSE_NORMS.on(fused)))
        assert typed.types[typed.nodes["y"].input[0]] == element


@pytest.mark.parametrize(("opset", "node"), [(17, "<epsilon=0.1>(x, scale, bias)"), (18, "<axis=1>(x, plane)")])
def test_a_pinned_layer_normalization_is_spelled_out_with_the_same_results(tmp_path, opset, node):
    weights = {"scale": normal(8), "bias": normal(8, seed=1), "plane": normal(4, 8)}
    proto = parse(f"(float[2,4,8] x) => (float[2,4,8] y) {{ y = LayerNormalization{node} }}", opset, **weights)
    spelled, plan = constrained_graph(load(proto, tmp_path), Plan("fp16", frozenset("y")))
    assert "LayerNormalization" not in operators(spelled)
    assert plan.pinned == spelled.nodes.keys()
    sample = {"x": 3 + normal(2, 4, 8)}
    assert relative_error(evaluate(spelled.path, sample)["y"], evaluate(proto, sample)["y"]) < 1e-6


def test_fusing_cures_an_overflow_inside_a_norm_without_a_pin(tmp_path):
    example = FAULTS["layer norm squares an outlier"]
    model, data = example.save(tmp_path)
    result = tune(model, data=data, backend="emulate", precisions="fp16")
    assert result.policy.precision.layers == []
    assert FUSE_NORMS.targets(result.outcome.winner.plan) == example.culprits
    assert not result.outcome.risks
    assert "LayerNormalization" in [node.op_type for node in onnx.load(export(result.written[0]).path).graph.node]


def test_a_norm_whose_input_overflows_is_pinned_although_it_is_fused(tmp_path):
    example = FAULTS["layer norm squares an outlier"]
    model, data = example.save(tmp_path)
    np.savez(data / "0.npz", x=with_outlier(0, 1e5))
    assert tune(model, data=data, backend="emulate", precisions="fp16").outcome.winner.plan.pinned >= example.culprits


def test_a_product_that_sums_in_fp32_has_half_factors_cast_up_and_its_result_cast_down(tmp_path):
    typed = typed_graph(load(HEALTHY.model, tmp_path), Plan("fp16", rewrites=FP32_SUMS.on(["h"])))
    onnx.checker.check_model(typed.path, full_check=True)
    product = typed.nodes["h"]
    for cast in map(typed.producers.get, product.input):
        assert (cast.op_type, typed.types[cast.input[0]]) == ("Cast", TensorProto.FLOAT16)
    (after,) = typed.consumers(product.output[0])
    assert (after.op_type, typed.types[after.output[0]]) == ("Cast", TensorProto.FLOAT16)
    assert {tensor.data_type for tensor in typed.constants.values()} == {TensorProto.FLOAT16}


def test_an_overflowing_product_may_run_in_bf16_among_fp16_nodes(tmp_path):
    example = FAULTS["attention scores overflow"]
    plan = Plan("fp16", frozenset({"scaled"}), in_bf16=frozenset({"scores"}))
    model, sample = load(example.model, tmp_path), example.make_inputs(0)
    typed = typed_graph(model, plan)
    onnx.checker.check_model(typed.path, full_check=True)
    assert [typed.types[typed.nodes[name].output[0]] for name in ("scores", "scaled", "y")] == [
        TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.FLOAT16,
    ]  # fmt: skip
    emulated = EmulatedRunner(emulated_graph(model, plan).path).run(sample)["y"]
    assert 1e-3 < relative_error(emulated, evaluate(example.model, sample)["y"]) < 0.05


def test_best_gives_bf16_to_a_product_that_overflows_and_fp16_to_what_needs_digits(tmp_path):
    proto = parse(
        """(float[64,512] q, float[512,64] k) => (float[64,64] y) {
            scores = MatMul(q, k)  small = Mul(scores, scale)  up = Add(small, offset)  y = Sub(up, offset) }""",
        scale=1e-5,
        offset=12.0,
    )
    factors = Example(proto, lambda seed: {"q": normal(64, 512, scale=70), "k": normal(512, 64, seed=seed, scale=70)})
    model, data = factors.save(tmp_path)
    plan = tune(model, data=data, backend="emulate", precisions="best").outcome.winner.plan
    assert (plan.default, plan.in_bf16, plan.pinned) == ("fp16", {"scores"}, {"small"})


TOP1 = {"outputs": {"logits": {"top1_agreement": 0.9}}}


def test_int8_leaves_the_sensitive_layer_in_float_and_rebuilds_without_the_data(tmp_path):
    model, data = CLASSIFIER.save(tmp_path, count=8)
    result = tune(model, data=data, backend="emulate", precisions="int8", accuracy=TOP1)
    plan = result.outcome.winner.plan
    assert plan.quantized >= {"inner", "outer", "joined"}
    assert "stem" not in plan.quantized
    assert result.policy.accuracy.outputs["logits"].top1_agreement == 0.9

    shutil.rmtree(data)
    typed = onnx.load(export(result.written[0]).path)
    onnx.checker.check_model(typed, full_check=True)
    producers = {node.output[0]: node.op_type for node in typed.graph.node}
    (inner,) = [node for node in typed.graph.node if node.name == "inner"]
    assert [producers.get(name) for name in inner.input] == ["DequantizeLinear", "DequantizeLinear", None]
    assert attribute(inner, "kernel_shape") == [3, 3]
    unseen = CLASSIFIER.make_inputs(20)
    assert 1e-3 < relative_error(evaluate(typed, unseen)["logits"], evaluate(CLASSIFIER.model, unseen)["logits"]) < 0.03


@pytest.mark.parametrize(("byte_type", "most"), [("int8", 5), ("fp8", 20)])
def test_held_back_samples_take_no_part_in_calibration(tmp_path, byte_type, most):
    model, data = HEALTHY.save(tmp_path)
    np.savez(data / "3.npz", x=np.clip(normal(8, 64), -1, 1) + np.eye(8, 64, dtype=np.float32) * 50)
    result = tune(model, data=data, backend="emulate", precisions=byte_type, accuracy={"tensor_error": 0.1})
    ranges = [dict(trial.plan.quantized_ranges)["x"] for trial in result.outcome.trials if "h" in trial.plan.quantized]
    assert ranges
    assert max(ranges) < most


def test_made_up_data_never_calibrates(tmp_path):
    model, _ = CLASSIFIER.save(tmp_path)
    result = tune(model, backend="emulate", precisions="best", accuracy=TOP1)
    assert not any(trial.plan.quantized for trial in result.outcome.trials)
    assert "pass --data" in result.outcome.notes[0]


def test_every_rule_survives_the_policy_and_changes_the_fingerprint(tmp_path):
    tail = "scaled = Mul(normed, gamma)  a = MatMul(scaled, w)  b = MatMul(a, w)  y = MatMul(b, w)"
    proto = norm(tail=tail)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    model = load(proto, tmp_path)
    parts = {
        "rewrites": FUSE_NORMS.on(decomposed_norms(model)[0].nodes) | FP32_SUMS.on("a") | RESCALE.on("b", 4),
        "in_bf16": frozenset({"b"}),
        "quantized": frozenset({"y"}),
        "quantized_ranges": frozenset({("b", 3.25)}),
    }
    plan = Plan("fp16", **parts)
    groups = [PinGroup(plan.in_bf16, "", "bf16"), PinGroup(plan.quantized, "", "int8")]
    assert resolve_rules(rules_for(plan, groups, model), model) == plan
    assert len({Plan("fp16", **{name: part}).fingerprint() for name, part in parts.items()}) == len(parts)
    onnx.checker.check_model(typed_graph(model, plan).path, full_check=True)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"layers": [{"precision": "int8", "nodes": "h"}]}, "int8_ranges has no entry"),
        ({"layers": [{"precision": "int8", "nodes": "r"}]}, "matches no node that can run in INT8"),
        ({"default": "fp32", "layers": [{"precision": "bf16", "nodes": "h"}]}, "Make the default fp16"),
        ({"layers": [{"precision": "fp8", "nodes": "h"}], "int8_ranges": {"x": 1}}, "fp8_ranges has no entry"),
        ({"layers": [{"precision": "fp8", "nodes": "h"}, {"precision": "int8", "nodes": "y"}]}, "both INT8 and FP8"),
        ({"fuse_norms": "*"}, "matches no node of a decomposed layer norm"),
        ({"fp32_accumulation": "r"}, "matches no MatMul"),
    ],
)
def test_a_rule_that_cannot_apply_is_refused(tmp_path, rules, message):
    with pytest.raises(InputError, match=message):
        resolve_rules(PrecisionRules(**{"default": "fp16"} | rules), load(HEALTHY.model, tmp_path))


def test_an_early_sine_may_feed_another(tmp_path):
    proto = parse(
        """(float[4,4] x) => (float[4,4] y) {
            a = Transpose(x)  b = Sin(a)  c = Transpose(b)  d = Cos(c)  y = Neg(d) }"""
    )
    early = rewritten(load(proto, tmp_path), Plan("fp32", rewrites=EARLY_SINES.on("bd")))[0]
    x = normal(4, 4)
    np.testing.assert_allclose(EmulatedRunner(early.path).run({"x": x})["y"], -np.cos(np.sin(x)), rtol=1e-6)
