"""TensorRT-RTX parses and builds without a GPU, though it cannot run what it builds."""

import platform
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from graphs import AWKWARD, BRANCHING, FAULTS, MASKED_ATTENTION, load, parse

from precision_tuner import InputError
from precision_tuner.backends.tensorrt.builder import Builder
from precision_tuner.backends.tensorrt.constraints import layer_links, layers_of, layers_to_pin
from precision_tuner.backends.tensorrt.library import Library
from precision_tuner.graph.load import load_model
from precision_tuner.graph.regions import Regions
from precision_tuner.graph.source import fetch
from precision_tuner.job import load_job
from precision_tuner.plan import Plan
from precision_tuner.samples.shapes import Profile, settle_profile

pytestmark = pytest.mark.skipif(
    not find_spec("tensorrt_rtx") and (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="the test extra installs TensorRT-RTX on x86-64 Linux only",
)


@pytest.fixture(scope="module")
def trt():
    import tensorrt_rtx

    return tensorrt_rtx


@pytest.fixture(scope="module")
def builder(trt):
    return Builder(Library(trt))


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    job = load_job(Path(__file__).parents[1] / "configs" / "minilm.yaml", {})
    return load_model(fetch(job.model), tmp_path_factory.mktemp("minilm"))[0]


def build(trt, builder, model, plan, profile):
    prepared = builder.prepare(model, plan, profile)
    prepared.config.num_compute_capabilities = 1
    prepared.config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    return prepared, builder.build(prepared)


def profile_of(model, example):
    return settle_profile(model.inputs, Profile({}, {}, {}), dict(enumerate(example.samples())))


@pytest.mark.parametrize("pin_norms", [False, True])
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "HALF"), ("bf16", "BF16")])
def test_a_real_model_builds_in_the_planned_types(trt, builder, minilm, precision, dtype, pin_norms):
    plan = Plan(precision)
    if pin_norms:
        plan = replace(plan, pinned=Regions(minilm).norm_nodes, masks=frozenset({"/Constant_1_output_0"}))
    profile = Profile(*(dict.fromkeys(minilm.inputs, shape) for shape in [(1, 8), (4, 64), (8, 128)]))
    prepared, engine = build(trt, builder, minilm, plan, profile)
    types = {layer.name: layer.get_output(0).dtype.name for layer in layers_of(prepared.network) if layer.num_outputs}
    assert {types[name] for name, node in minilm.nodes.items() if node.op_type == "MatMul"} == {dtype}
    assert types["/embeddings/LayerNorm/Pow"] == ("FLOAT" if pin_norms else dtype)
    assert prepared.network.get_output(0).dtype.name == "FLOAT"
    assert 0.45 < len(engine) / minilm.weight_bytes < 0.6


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("example", [AWKWARD, BRANCHING, MASKED_ATTENTION, *FAULTS.values()])
def test_small_typed_graphs_build(trt, builder, tmp_path, example, precision):
    model = load(example.model, tmp_path)
    prepared, engine = build(
        trt, builder, model, Plan(precision, frozenset(example.culprits)), profile_of(model, example)
    )
    assert len(engine) > 0
    assert not prepared.config.get_flag(trt.BuilderFlag.TF32)


def test_an_operator_that_tensorrt_lacks_is_bad_input(builder, tmp_path):
    model = load(parse("(float[4,4] x) => (float y) { y = Det(x) }"), tmp_path)
    with pytest.raises(InputError, match=r"cannot parse the model.*Det"):
        builder.prepare(model, Plan("fp32"), Profile({}, {}, {}))


def pinned_layers(builder, example, folder, nodes):
    model = load(example.model, folder)
    prepared = builder.prepare(model, Plan("fp32"), profile_of(model, example))
    layers = list(map(layer_links, layers_of(prepared.network)))
    pinned = layers_to_pin(layers, model, Plan("fp16", frozenset(nodes)))
    return [layers[index].name for index in sorted(pinned)]


def test_builder_constraints_reach_a_nodes_helper_layers_and_no_other_node(builder, tmp_path):
    names = pinned_layers(builder, FAULTS["layer norm squares an outlier"], tmp_path, {"guarded"})
    assert (names[0], names[-1], len(names)) == ("epsilon", "guarded", 3)  # with the broadcast between them


def test_builder_constraints_reach_into_the_bodies_of_a_pinned_if(builder, tmp_path):
    names = set(pinned_layers(builder, BRANCHING, tmp_path, {"picked"}))
    assert {"gain", "node_of_big", "node_of_a", "node_of_b"} <= names
    assert not {"h", "y", "w"} & names
