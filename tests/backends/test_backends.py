"""One conformance suite for every back end that this machine has."""

import hashlib
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest
from attention import attention
from backbones import sensitive_stem
from field_faults import ROTARY, decoder
from graphs import (
    AWKWARD,
    BRANCHING,
    BUCKETS,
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
)
from kinds import KINDS, PLUGIN, SHAPE_INPUT
from rectified import SAMPLE, projection, residual, unsigned_plan
from strided import long_kernel, strided

from precision_tuner import MachineError, tune
from precision_tuner.accuracy.checks import worst
from precision_tuner.accuracy.reference import make_reference
from precision_tuner.analysis.findings import Findings
from precision_tuner.backends.select import BACKENDS
from precision_tuner.formats.limits import Limits
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.regions import Regions
from precision_tuner.rewrites.centred_keys import CENTRE_KEYS
from precision_tuner.rewrites.chunked_kernels import CHUNK_KERNELS
from precision_tuner.rewrites.fp32_sums import FP32_SUMS
from precision_tuner.rewrites.fused_norms import FUSE_NORMS
from precision_tuner.rewrites.hidden_lengths import HIDE_LENGTHS
from precision_tuner.rewrites.masks import SAFE_MASKS
from precision_tuner.rewrites.rescale import RESCALE
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS
from precision_tuner.samples.shapes import Profile, settle_profile


@cache
def started(name):
    backend = BACKENDS[name]()
    try:
        return backend, backend.start()
    except MachineError as error:
        if "not installed" in str(error) or "no CUDA provider" in str(error):
            pytest.skip(str(error))
        raise


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.gpu] * backend.uses_gpu) for name, backend in BACKENDS.items()]
)
def backend(request):
    return started(request.param)[0]


def profile_of(model, samples):
    return settle_profile(model.inputs, Profile(), dict(enumerate(samples)))


def runner_for(backend, model, plan, samples):
    if reason := started(backend.name)[1].lacks.get(plan.default):
        pytest.skip(reason)
    return backend.load(backend.build(model, plan, profile_of(model, samples)), plan)


def assert_matches(runner, proto, samples, tolerance):
    for sample in samples:
        actual = runner.run(sample)
        for name, expected in evaluate(proto, sample).items():
            assert actual[name].shape == expected.shape, name
            if expected.dtype.kind == "f" and expected.size:
                assert relative_error(actual[name], expected) <= tolerance, name
            else:
                np.testing.assert_array_equal(actual[name], expected, name)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("tf32", 3e-3), ("fp16", 5e-3), ("bf16", 3e-2)])
def test_each_precision_is_as_accurate_as_it_should_be_at_every_batch_size(backend, tmp_path, precision, tolerance):
    runner = runner_for(backend, load(HEALTHY.model, tmp_path), Plan(precision), HEALTHY.samples())
    assert_matches(runner, HEALTHY.model, HEALTHY.samples(), tolerance)


def test_fp32_means_tf32_off_and_half_precision_is_really_used(backend, tmp_path):
    proto = parse("(float[2048,1024] x) => (float[2048,1024] y) { y = MatMul(x, w) }", w=normal(1024, 1024))
    model, sample = load(proto, tmp_path), {"x": normal(2048, 1024, seed=1)}
    expected = evaluate(proto, sample)["y"]

    def error(precision):
        return relative_error(runner_for(backend, model, Plan(precision), [sample]).run(sample)["y"], expected)

    assert error("fp32") < 1e-5
    assert 1e-4 < error("fp16") < 1e-2
    assert 1e-4 < error("tf32") < 1e-2


@pytest.mark.parametrize("fault", FAULTS)
def test_the_proposed_pins_cure_each_fault(backend, tmp_path, fault):
    example = FAULTS[fault]
    model, samples = load(example.model, tmp_path), example.samples()
    reference = make_reference(model, dict(enumerate(samples)), profile_of(model, samples), Limits())
    findings = Findings.of(model, reference, reference.cases)
    pinned = frozenset().union(*(group.nodes for group in findings.required_pins(Plan("fp16"))))
    runner = runner_for(backend, model, Plan("fp16", pinned, True, SAFE_MASKS.on(findings.masks)), samples)
    assert_matches(runner, example.model, samples, 1e-2)
    for case in reference.cases:
        inputs, expected = case.load()
        assert worst(reference.gate.check(inputs, expected, runner.run(inputs))).ratio <= 1


def test_a_rescaled_product_stays_in_fp16_without_overflowing(backend, tmp_path):
    example = FAULTS["convolutions grow the signal"]
    plan = Plan("fp16", frozenset({"y"}), rewrites=RESCALE.on(["third"], 64))
    runner = runner_for(backend, load(example.model, tmp_path), plan, example.samples())
    assert_matches(runner, example.model, example.samples(), 5e-3)


def test_a_fused_norm_needs_no_pin_for_its_squares(backend, tmp_path):
    example = FAULTS["layer norm squares an outlier"]
    plan = Plan("fp16", rewrites=FUSE_NORMS.on(frozenset(example.culprits)))
    runner = runner_for(backend, load(example.model, tmp_path), plan, example.samples())
    assert_matches(runner, example.model, example.samples(), 5e-3)


def test_centred_keys_need_no_pin_for_their_scores(backend, tmp_path):
    example, plan = attention(offset=3000.0), Plan("fp16", rewrites=CENTRE_KEYS.on(["projected"]))
    runner = runner_for(backend, load(example.model, tmp_path), plan, example.samples())
    assert_matches(runner, example.model, example.samples(), 5e-3)


def test_pinned_attention_keeps_scores_beyond_fp16_at_every_shape(backend, tmp_path):
    proto = parse(
        """(float[N,4,L,16] x, float[N,1,1,L] mask) => (float[N,L,4,16] y) {
            q = Mul(x, gain)  moved = Transpose<perm=[0,1,3,2]>(x)  k = Mul(moved, gain)  v = Neg(x)  bias = Neg(mask)
            raw = MatMul(q, k)  scores = Add(raw, bias)  weights = Softmax(scores)  mixed = MatMul(weights, v)
            turned = Transpose<perm=[0,2,1,3]>(mixed)  y = Neg(turned) }""",
        gain=128.0,
    )
    inputs = ({"x": normal(n, 4, length, 16), "mask": normal(n, 1, 1, length)} for n, length in [(1, 5), (3, 16)])
    samples = [sample | {"x": np.sign(sample["x"])} for sample in inputs]  # so that their scores are exact
    plan = Plan("fp16", frozenset({"raw", "scores", "weights", "mixed"}), True)
    assert_matches(runner_for(backend, load(proto, tmp_path), plan, samples), proto, samples, 5e-3)


def test_attention_after_a_stride_runs_with_its_length_hidden(backend, tmp_path):
    example, plan = strided(), Plan("fp16", allow_tf32=True, rewrites=HIDE_LENGTHS.on(["shorter"]))
    samples = [*example.samples(), {"x": normal(1, 8, 8203)}]  # fp16 cannot count to the last one's length
    assert_matches(runner_for(backend, load(example.model, tmp_path), plan, samples), example.model, samples, 5e-3)


def test_a_pinned_convolution_runs_with_its_kernel_in_chunks(backend, tmp_path):
    example, plan = long_kernel(), Plan("fp16", frozenset({"mixed"}), True, CHUNK_KERNELS.on(["mixed"]))
    runner = runner_for(backend, load(example.model, tmp_path), plan, example.samples())
    assert_matches(runner, example.model, example.samples(), 5e-3)


def test_split_factors_keep_the_digits_that_tf32_loses(backend, tmp_path):
    proto = parse(
        """(float[2,4,64,16] x) => (float[2,64,64] y) <int64[3] rows = {2,64,64}> {
            shifted = Add(x, offset)  turned = Transpose<perm=[0,2,1,3]>(shifted)  joined = Reshape(turned, rows)
            y = MatMul(joined, w) }""",
        offset=200.0,
        w=(w := normal(64, 64)) - w.mean(axis=0),
    )
    sample = {"x": normal(2, 4, 64, 16, seed=1)}
    plan = Plan("fp16", frozenset({"shifted", "y"}), True, SPLIT_FACTORS.on("y"))
    assert_matches(runner_for(backend, load(proto, tmp_path), plan, [sample]), proto, [sample], 1e-3)


def test_a_split_convolution_keeps_its_digits_with_a_batch_norm_after_it(backend, tmp_path):
    example, plan = sensitive_stem(), Plan("tf32", rewrites=SPLIT_FACTORS.on(["stem"]))
    runner = runner_for(backend, load(example.model, tmp_path), plan, example.samples(1))
    assert_matches(runner, example.model, example.samples(1), 5e-3)


def test_a_product_can_be_pinned_without_its_activation(backend, tmp_path):
    runner = runner_for(backend, load(HEALTHY.model, tmp_path), Plan("fp16", frozenset("h")), HEALTHY.samples())
    assert_matches(runner, HEALTHY.model, HEALTHY.samples(), 5e-3)


def test_a_product_asked_to_sum_in_fp32_does(backend, tmp_path):
    proto = parse("(float[512,8192] x) => (float[512,512] y) { y = MatMul(x, w) }", w=normal(8192, 512, scale=0.01))
    samples = [{"x": normal(512, 8192, seed=1)}]
    plan = Plan("fp16", allow_tf32=True, rewrites=FP32_SUMS.on(["y"]))
    assert_matches(runner_for(backend, load(proto, tmp_path), plan, samples), proto, samples, 6e-4)


def test_int8_layers_use_the_policys_ranges(backend, tmp_path):
    model, sample = load(CLASSIFIER.model, tmp_path), CLASSIFIER.make_inputs(0)
    expected = evaluate(CLASSIFIER.model, sample)["logits"]

    def error(limit):
        ranges = frozenset({("a", limit), ("b", limit)})
        plan = Plan("fp16", quantized=frozenset({"inner", "outer", "joined"}), quantized_ranges=ranges)
        return relative_error(runner_for(backend, model, plan, [sample]).run(sample)["logits"], expected)

    assert error(10.0) < 0.02
    assert error(0.5) > 0.2


@pytest.mark.parametrize("block", [residual, projection])
def test_int8_without_a_sign_still_cuts_off_what_its_relus_did(backend, tmp_path, block):
    model = load(proto := block(), tmp_path)
    plan = replace(unsigned_plan(model), default="fp16")
    assert_matches(runner_for(backend, model, plan, [SAMPLE]), proto, [SAMPLE], 0.06)


def test_only_an_engine_is_inspected(backend, tmp_path):
    layers = runner_for(backend, load(HEALTHY.model, tmp_path), Plan("fp32"), HEALTHY.samples()).layers()
    assert (layers.total > 0, layers.reduced) == (True, 0) if backend.name == "tensorrt" else layers is None


def test_the_layers_without_pins_are_held_to_half_precision_by_builder_constraints(backend, tmp_path):
    layers = runner_for(
        backend, load(HEALTHY.model, tmp_path), Plan("fp16", frozenset("hr")), HEALTHY.samples()
    ).layers()
    assert bool(layers and layers.is_held_to_half) == started(backend.name)[1].habits.is_weakly_typed


def test_control_flow_with_results_on_the_host_can_be_timed(backend, tmp_path):
    if backend.builds_engines:
        pytest.skip("TensorRT 8.6 cannot parse this If")
    proto = parse(
        """(float[8,64] x, bool flag) => (float[8,64] y, int64[2] size) { y, size = If(flag) <
            then_branch = t () => (float[8,64] r, int64[2] a) { r = Tanh(x)  a = Shape(r) },
            else_branch = e () => (float[8,64] s, int64[2] b) { s = Relu(x)  b = Shape(s) }> }"""
    )
    sample = {"x": normal(8, 64), "flag": np.array(True)}
    latency = runner_for(backend, load(proto, tmp_path), Plan("fp32"), [sample]).time(sample, 0.05)
    assert (latency is not None) == backend.uses_gpu


def test_pinned_index_arithmetic_on_constants_is_exact_at_whole_numbers(backend, tmp_path):
    model = load(BUCKETS.model, tmp_path)
    runner = runner_for(backend, model, Plan("fp16", Regions(model).index_arithmetic), BUCKETS.samples())
    assert_matches(runner, BUCKETS.model, BUCKETS.samples(), 5e-3)


def test_a_pinned_node_keeps_its_broadcast_constant_in_fp32(backend, tmp_path):
    proto = parse(
        """(float[2048,1024] x, float[4,8,64] z) => (float[2048,1024] y, float[4,8,64] scaled) {
            y = MatMul(x, w)  scaled = Div(z, divisor) }""",
        w=normal(1024, 1024),
        divisor=2.7725887,
    )
    sample = {"x": normal(2048, 1024), "z": normal(4, 8, 64)}
    runner = runner_for(backend, load(proto, tmp_path), Plan("fp16", frozenset({"scaled"})), [sample])
    assert relative_error(runner.run(sample)["scaled"], evaluate(proto, sample)["scaled"]) < 1e-6


@pytest.mark.parametrize("example", [AWKWARD, BRANCHING], ids=["awkward", "branching"])
def test_pinning_every_node_builds_and_gives_fp32_answers(backend, tmp_path, example):
    model = load(example.model, tmp_path)
    runner = runner_for(backend, model, Plan("fp16", frozenset(model.float_nodes)), example.samples())
    assert_matches(runner, example.model, example.samples(), 1e-5)
    assert (runner.time(example.samples()[0], 0.1) is not None) == backend.uses_gpu


def test_output_shapes_may_depend_on_the_data_and_be_empty(backend, tmp_path):
    proto = parse("(float[64] x) => (int64[1,K] found) { above = Greater(x, one) found = NonZero(above) }", one=1.0)
    samples = [{"x": normal(64)}, {"x": np.zeros(64, np.float32)}, {"x": np.full(64, 2, np.float32)}]
    if "tensorrt_rtx" in started(backend.name)[1].versions:
        pytest.skip("TensorRT-RTX has no NonZero")
    runner = runner_for(backend, load(proto, tmp_path), Plan("fp32"), samples)
    assert_matches(runner, proto, samples, 0)
    assert (runner.time(samples[0], 0.1) is not None) == backend.uses_gpu


def test_an_input_may_also_be_an_output(backend, tmp_path):
    proto = parse("(float[N,64] x) => (float[N,64] y, float[N,64] x) { y = Relu(x) }")
    runner = runner_for(backend, load(proto, tmp_path), Plan("fp32"), HEALTHY.samples())
    assert_matches(runner, proto, HEALTHY.samples(), 0)


def test_inputs_may_be_empty(backend, tmp_path):
    proto = parse(
        "(float[P,64] past, float[1,64] new) => (float[T,64] y) { all = Concat<axis=0>(past, new) y = MatMul(all, w) }",
        w=WEIGHT,
    )
    samples = [{"past": normal(length, 64), "new": normal(1, 64, seed=1)} for length in (0, 5)]
    assert_matches(runner_for(backend, load(proto, tmp_path), Plan("fp32"), samples), proto, samples, 1e-5)


def test_only_a_gpu_back_end_reports_latency_and_timing_leaves_the_answers_alone(backend, tmp_path):
    samples = HEALTHY.samples()
    runner = runner_for(backend, load(HEALTHY.model, tmp_path), Plan("fp16"), samples)
    latency = runner.time(samples[0], 0.1)
    if backend.uses_gpu:
        assert 0 < latency.median_ms <= latency.p99_ms
        assert latency.cuda_graph
    else:
        assert latency is None
    assert_matches(runner, HEALTHY.model, samples, 5e-3)


def test_a_whole_run_records_what_it_measured(backend, tmp_path):
    example = FAULTS["layer norm squares an outlier"]
    model, data = example.save(tmp_path)
    result = tune(model, data=data, backend=backend.name, precisions="fp16")
    evidence = result.policy.evidence
    assert evidence.status == ("verified" if backend.uses_gpu else "emulated")
    assert (evidence.latency is not None) == (evidence.gpu is not None) == backend.uses_gpu
    assert (evidence.engine is not None) == (backend.name == "tensorrt")
    if evidence.engine:
        engine = tmp_path / evidence.engine.path
        assert hashlib.sha256(engine.read_bytes()).hexdigest() == evidence.engine.sha256
        assert_matches(backend.load(engine, result.outcome.winner.plan), example.model, [example.make_inputs(50)], 1e-2)


@pytest.mark.parametrize(
    "example",
    [SHAPE_INPUT, ROTARY, decoder("float16"), *map(KINDS.get, ["If", "Loop", "scalars, booleans and integers"])],
    ids=["shape input", "rotary", "cache", "If", "Loop", "scalars"],
)
def test_an_unusual_model_passes_twice_with_the_pins_that_it_needs(backend, tmp_path, example):
    model = load(example.model, tmp_path)
    samples = {seed: {name: np.asarray(one) for name, one in example.make_inputs(seed).items()} for seed in range(4)}
    reference = make_reference(model, samples, Profile(), Limits())
    plan = Findings.of(model, reference, reference.cases).guards("fp16").plan
    checks = reference.score(backend.load(backend.build(model, plan, reference.profile), plan).run, runs=2)
    assert worst(check for found in checks.values() for check in found).ratio <= 1


@pytest.mark.parametrize("in_half", [False, True])
def test_a_body_is_in_half_precision_only_if_the_plan_lists_it(backend, tmp_path, in_half):
    proto = parse(
        """(float[8,64] x, bool flag) => (float[8,64] y) { first = Neg(x)  y = If(flag) <
            then_branch = t () => (float[8,64] r) { m = MatMul(first, w)  r = Tanh(m) },
            else_branch = e () => (float[8,64] s) { s = Relu(first) }> }""",
        w=normal(64, 64, scale=0.1),
    )
    sample = {"x": normal(8, 64, seed=1), "flag": np.array(True)}
    plan = Plan("fp16", frozenset({"first"}), also_half=frozenset("y" * in_half))
    actual = runner_for(backend, load(proto, tmp_path), plan, [sample]).run(sample)["y"]
    error = relative_error(actual, evaluate(proto, sample)["y"])
    assert 1e-5 < error < 1e-2 if in_half else error <= 1e-5


@pytest.mark.gpu
def test_tensorrt_is_its_own_reference_where_onnx_runtime_lacks_an_operator(tmp_path):
    """Its parser goes by an operator's name, whatever the domain."""
    started("tensorrt")
    proto = onnx.ModelProto.FromString(PLUGIN.model.SerializeToString())
    proto.graph.node[1].op_type, proto.graph.node[1].domain = "Neg", "com.example"
    model, data = Example(proto, PLUGIN.make_inputs).save(tmp_path)
    result = tune(model, data=data, precisions="fp16")
    assert result.policy.evidence.reference.startswith("the fp32 engine")
    assert result.policy.is_verified


def test_made_up_data_never_earns_verified(backend, tmp_path):
    model, _ = HEALTHY.save(tmp_path)
    assert tune(model, backend=backend.name, precisions="fp32").policy.evidence.status == "synthetic"
