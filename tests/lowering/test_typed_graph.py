"""The typed graph, judged by ONNX's checker and its NumPy evaluator."""

import numpy as np
import onnx
import pytest
from graphs import (
    AWKWARD,
    BRANCHING,
    BUCKETS,
    FAULTS,
    HEALTHY,
    MASKED_ATTENTION,
    ROUNDING,
    WEIGHT,
    evaluate,
    load,
    normal,
    parse,
    relative_error,
)
from onnx import TensorProto

from precision_tuner import export, tune
from precision_tuner.backends.emulate import EmulatedRunner
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.load import load_model
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.emulated import emulated_graph
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.rewrites.rescale import RESCALE
from precision_tuner.rewrites.table import rewritten

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")

EXAMPLES = [HEALTHY, AWKWARD, BRANCHING, BUCKETS, MASKED_ATTENTION, *FAULTS.values()]


def errors(model, original, sample):
    actual = evaluate(model, sample)
    return [
        relative_error(actual[name], right) if right.dtype.kind == "f" else float((actual[name] != right).any())
        for name, right in evaluate(original, sample).items()
    ]


@pytest.mark.parametrize("example", [*FAULTS.values(), ROUNDING], ids=[*FAULTS, "rounding"])
def test_tuning_cures_what_plain_fp16_breaks(tmp_path, example):
    model, data = example.save(tmp_path)
    unseen = example.make_inputs(7)
    plain = typed_graph(load(example.model, tmp_path), Plan("fp16")).path
    assert max(errors(plain, example.model, unseen)) > 0.05

    result = tune(model, data=data, backend="emulate", precisions="fp16")
    assert result.policy.precision.default == "fp16"
    assert not example.innocent & result.outcome.winner.plan.pinned
    assert max(errors(export(result.written[0]).path, example.model, unseen)) < 0.01


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_any_pins_give_a_valid_graph_with_the_same_inputs_and_outputs(tmp_path, example, precision):
    model, random = load(example.model, tmp_path), np.random.default_rng(0)
    for share in (0, 0.3, 0.6, 1):
        pinned = frozenset(name for name in model.float_nodes if random.random() < share)
        typed = typed_graph(model, Plan(precision, pinned))
        onnx.checker.check_model(typed.path, full_check=True)
        for side in ("input", "output"):
            before, after = (getattr(proto.graph, side) for proto in (example.model, typed.proto))
            assert [(v.name, v.type.tensor_type.elem_type) for v in before] == [
                (v.name, v.type.tensor_type.elem_type) for v in after
            ]
    assert max(errors(typed.path, example.model, example.make_inputs(0))) < 1e-6


@pytest.mark.parametrize(("precision", "element"), [("fp16", TensorProto.FLOAT16), ("bf16", TensorProto.BFLOAT16)])
def test_unpinned_nodes_compute_in_half_and_a_shared_weight_takes_both_types(tmp_path, precision, element):
    proto = parse("(float[8,64] x) => (float[8,64] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, w) }", w=WEIGHT)
    typed = typed_graph(load(proto, tmp_path), Plan(precision, frozenset({"y"})))
    assert [typed.types[name] for name in typed.nodes["h"].input] == [element, element]
    assert [typed.types[name] for name in typed.nodes["y"].input] == [TensorProto.FLOAT] * 2
    assert [node.op_type for node in typed.nodes.values()] == ["Cast", "MatMul", "Relu", "Cast", "MatMul"]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_emulation_rounds_exactly_as_the_typed_graph_does(tmp_path, precision):
    proto = parse("(float[999] x) => (float[999] y) { a = Mul(x, c) b = Add(a, x) y = Div(b, c) }", c=normal(999))
    model, sample = load(proto, tmp_path), {"x": normal(999, seed=1, scale=3e4)}
    plan = Plan(precision, frozenset({"b"}))
    emulated = EmulatedRunner(emulated_graph(model, plan).path).run(sample)["y"]
    np.testing.assert_array_equal(emulated, evaluate(typed_graph(model, plan).path, sample)["y"])
    assert np.isfinite(emulated).all() == (precision == "bf16")


def test_rescaling_and_folding_leave_fp32_results_untouched(tmp_path):
    model, sample = load(BUCKETS.model, tmp_path), BUCKETS.make_inputs(0)
    changed, plan = rewritten(model, Plan("fp16", frozenset({"bucket"}), rewrites=RESCALE.on(["h"], 8)))
    assert "logarithm" not in changed.nodes
    assert changed.producers["h"].name in plan.pinned
    np.testing.assert_array_equal(evaluate(changed.path, sample)["y"], evaluate(BUCKETS.model, sample)["y"])


def test_pinned_angles_that_are_constant_are_worked_out_beforehand(tmp_path):
    proto = parse(
        "(float[8,64] x) => (float[8,64] y) { angle = Transpose(steps) wave = Cos(angle) y = Mul(x, wave) }",
        steps=normal(64, 8, scale=3000),
    )
    typed, sample = typed_graph(load(proto, tmp_path), Plan("fp16", frozenset({"angle", "wave"}))), {"x": normal(8, 64)}
    assert "angle" not in typed.nodes
    assert max(errors(typed.path, proto, sample)) < 1e-3


@pytest.mark.parametrize("constant", [2.7725887, -1e-12, 123456.7])
def test_spelled_out_constants_are_exact_although_each_part_fits_fp16(tmp_path, constant):
    proto = parse(
        """(int64[64] step) => (float[64] ratio, float[64] whole) {
            real = Cast<to=1>(step)  ratio = Div(real, c)  whole = Floor(ratio) }""",
        c=constant,
    )
    model, sample = load(proto, tmp_path), {"step": np.arange(64)}
    spelled, plan = constrained_graph(model, Plan("fp16", frozenset(model.float_nodes)))
    assert plan.pinned >= spelled.float_nodes.keys()
    assert all(part == np.float16(part) for part in map(spelled.values, filter(spelled.is_float, spelled.constants)))
    np.testing.assert_array_equal(evaluate(spelled.path, sample)["ratio"], evaluate(proto, sample)["ratio"])


def test_an_old_opset_is_raised_for_bf16_and_keeps_its_pins(tmp_path):
    proto = parse("(float[2,8,64] x) => (float[2,8,64] y) { h = MatMul(x, w) y = Softmax<axis=1>(h) }", 11, w=WEIGHT)
    typed = typed_graph(load(proto, tmp_path), Plan("bf16", frozenset({"y"})))
    onnx.checker.check_model(typed.path, full_check=True)
    assert typed.types[typed.nodes["h"].output[0]] == TensorProto.BFLOAT16
    assert typed.types[typed.nodes["y"].output[0]] == TensorProto.FLOAT
    assert evaluate(typed.path, {"x": normal(2, 8, 64)})["y"].sum() == pytest.approx(2, rel=1e-5)


def test_a_model_saved_in_fp16_is_raised_to_fp32_inside(tmp_path):
    proto = parse("(float16[4] x) => (float16[4] y) { big = Mul(x, c) y = Div(big, c) }", c=np.float16(300))
    sample = {"x": np.float16([1, 2, 300, 400])}
    assert np.isinf(evaluate(proto, sample)["y"]).any()
    raised = evaluate(typed_graph(load(proto, tmp_path), Plan("fp32")).path, sample)["y"]
    np.testing.assert_array_equal(raised, sample["x"], strict=True)


def test_nodes_after_a_contrib_operator_are_still_typed(tmp_path):
    proto = parse("(float[8] x) => (float[8] y) { g = com.microsoft.Gelu(x) square = Mul(g, g) y = Sqrt(square) }")
    proto.opset_import.add(domain="com.microsoft", version=1)
    typed = typed_graph(load(proto, tmp_path), Plan("fp16"))
    assert typed.types[typed.nodes["square"].output[0]] == TensorProto.FLOAT16


def test_an_operator_that_copies_its_inputs_type_stays_valid(tmp_path):
    proto = parse("(float[4,4] x) => (float[4,4] y) { eye = EyeLike(x) y = Add(x, eye) }")
    typed = typed_graph(load(proto, tmp_path), Plan("fp16"))
    onnx.checker.check_model(typed.path, full_check=True)
    assert max(errors(typed.path, proto, {"x": normal(4, 4)})) < 1e-3


def test_a_model_of_opset_7_is_tuned(tmp_path):
    onnx.save(parse("(float[8] x) => (float[8] y) { e = Exp(x) y = Div(x, e) }", 7), tmp_path / "old.onnx")
    assert tune(tmp_path / "old.onnx", backend="emulate", precisions="fp16").policy.precision.default == "fp16"


def test_unnamed_and_duplicate_nodes_get_unique_names(tmp_path):
    proto = parse("(float[4] x) => (float[4] y) { a = Relu(x) b = Neg(a) c = Neg(b) y = Abs(c) }")
    for node, name in zip(proto.graph.node, ["", "same", "same", "same_1"], strict=True):
        node.name = name
    assert list(load(proto, tmp_path).nodes) == ["node_of_a", "same", "same_2", "same_1"]


def test_external_weights_are_read_and_hashed(tmp_path):
    proto = parse("(float[8,64] x) => (float[8,64] y) { y = MatMul(x, w) }", w=WEIGHT)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    model, files = load_model(tmp_path / "m.onnx", tmp_path)
    np.testing.assert_array_equal(model.values("w"), WEIGHT)
    assert files.weight_files == [tmp_path / "m.data"]
    assert files.weights_sha256 not in (None, files.sha256)
