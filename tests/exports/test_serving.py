"""Triton's model repository, the engine inside an ONNX file, and the example that runs an engine."""

import os
import runpy
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from drafts import ODD, draft
from editing import edit
from google.protobuf import text_format
from graphs import FAULTS, HEALTHY, WEIGHT, Example, evaluate, normal, parse, relative_error
from kinds import SHAPE_INPUT, TWO_OUTPUTS
from scripted import ScriptedTensorRT

from precision_tuner import InputError, MachineError, export, tune
from precision_tuner.backends.tensorrt.library import import_tensorrt
from precision_tuner.formats.policy import read_policy
from precision_tuner.graph import sessions

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")
EXAMPLE = Path(__file__).parents[2] / "examples" / "run_engine.py"
PINNED = FAULTS["weights overflow"]
TOKENS = Example(
    parse("(int64[B,S] ids, float[B] gain) => (float[B,S,64] y) { y = Gather(table, ids) }", table=WEIGHT),
    lambda seed: {"ids": np.arange((1 + seed) * (4 + seed)).reshape(1 + seed, -1), "gain": normal(1 + seed)},
)


def verified(example, folder, version="8.6.0", **options):
    return draft(example, folder, backend=ScriptedTensorRT(version=version), **options)


def config_in(repository):
    """Parsed with Triton's own schema, with each tensor as its name, type and sizes."""
    from tritonclient.grpc import model_config_pb2 as schema

    (file,) = repository.glob("*/config.pbtxt")
    config = text_format.Parse(file.read_bytes(), schema.ModelConfig())
    assert (config.name, config.platform) == (file.parent.name, "tensorrt_plan")
    ends = [*config.input, *config.output]
    return config, [(one.name, schema.DataType.Name(one.data_type), list(one.dims)) for one in ends]


def test_a_static_policy_gives_its_shapes_and_the_very_engine_that_was_measured(tmp_path):
    options = {"half_io": True, "drop_ignored": True, "accuracy": {"outputs": {"maps": {"ignore": True}}}}
    result = export(verified(TWO_OUTPUTS, tmp_path, **options), tmp_path / "new" / "models", format="triton")
    config, tensors = config_in(result.path)
    assert (config.max_batch_size, tensors) == (0, [(name, "TYPE_FP16", [8, 64]) for name in "xy"])
    assert (result.path / "model/1/model.plan").read_bytes() == (tmp_path / "model.policy.engine").read_bytes()
    assert result.standing.startswith("verified")


@pytest.mark.parametrize(("version", "integer"), [("8.6.0", "TYPE_INT32"), ("10.16.1", "TYPE_INT64")])
def test_a_dynamic_policy_gives_its_largest_batch_and_the_types_that_the_engine_binds(tmp_path, version, integer):
    config, tensors = config_in(export(verified(TOKENS, tmp_path, version), format="triton").path)
    assert tensors == [("ids", integer, [-1]), ("gain", "TYPE_FP32", [1]), ("y", "TYPE_FP32", [-1, 64])]
    assert (config.max_batch_size, config.input[1].HasField("reshape")) == (4, True)
    assert not config.HasField("dynamic_batching")


def test_an_engine_that_takes_no_batch_of_one_is_served_without_batching(tmp_path):
    config, tensors = config_in(export(verified(HEALTHY, tmp_path), format="triton").path)
    assert (config.max_batch_size, tensors) == (0, [(name, "TYPE_FP32", [-1, 64]) for name in "xy"])


def test_a_shape_input_is_marked(tmp_path):
    config, _ = config_in(export(verified(SHAPE_INPUT, tmp_path), format="triton").path)
    assert [one.is_shape_tensor for one in config.input] == [False, True]


def test_names_stay_text(tmp_path):
    proto, name = parse("(float[4] x) => (float[4] y) { y = Relu(x) }"), ODD + '"\n}\\'
    proto.graph.output[0].name = proto.graph.node[0].output[0] = name
    policy = draft(Example(proto, lambda seed: {"x": normal(4, seed=seed)}), tmp_path, output=tmp_path / 'a "b.yaml')
    assert config_in(export(policy, format="triton").path)[1][1][0] == name


def test_a_draft_gives_the_typed_graph_and_a_script_that_puts_its_engine_in_place(tmp_path):
    result = export(draft(PINNED, tmp_path), tmp_path / "models", format="triton")
    assert "unverified: the policy is a draft" in result.text
    assert config_in(result.path)[1]
    (stand_in := tmp_path / "trtexec").write_text('#!/bin/sh\ncp "${1#--onnx=}" "${2#--saveEngine=}"')
    stand_in.chmod(0o755)
    subprocess.run([result.path / "model/build.sh"], env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=True)
    assert "Cast" in [node.op_type for node in onnx.load(result.path / "model/1/model.plan", "protobuf").graph.node]


def test_a_repository_replaces_only_its_own_unedited_files(tmp_path):
    export(verified(HEALTHY, tmp_path), format="triton")
    folder = export(policy := verified(HEALTHY, tmp_path), format="triton").path / "model"
    assert (folder / "1/model.plan").read_bytes() == (tmp_path / "model.policy.engine").read_bytes()
    for file in (folder / "1/model.plan", folder / "config.pbtxt"):
        file.write_bytes(mine := file.read_bytes() + b"# mine")
        with pytest.raises(InputError, match="--force"):
            export(policy, format="triton")
        assert file.read_bytes() == mine
        export(policy, format="triton", force=True)
    with pytest.raises(InputError, match="is a file"):
        export(policy, tmp_path / "model.onnx", format="triton", force=True)


def test_a_new_export_leaves_nothing_of_an_earlier_one_that_would_contradict_it(tmp_path):
    def files(policy):
        return {file.name for file in export(policy, format="triton").path.rglob("*.*")}

    assert files(draft(TOKENS, tmp_path)) == {"config.pbtxt", "build.sh", "build.sh.typed.onnx"}
    policy = verified(TOKENS, tmp_path)
    assert files(policy) == {"config.pbtxt", "model.plan"}
    edit(policy, "max: 4x7", "max: 64x7")
    assert "model.plan" not in files(policy)
    assert "shapes were edited" in export(policy, format="triton").standing


@pytest.mark.parametrize("kind", ["triton", "ort-engine"])
def test_an_input_that_the_engine_would_rename_is_refused(tmp_path, kind):
    proto = parse("(float[4] x) => (float[4] y, float[4] x) { y = Relu(x) }")
    with pytest.raises(InputError, match="both an input and an output"):
        export(verified(Example(proto, lambda seed: {"x": normal(4, seed=seed)}), tmp_path), format=kind)


def test_the_wrapped_engine_has_the_models_inputs_and_outputs_and_is_a_node_that_onnx_runtime_knows(run, tmp_path):
    path = export(verified(PINNED, tmp_path), format="ort-engine").path
    graph, original = onnx.load(path).graph, PINNED.model.graph
    (node,) = graph.node
    assert (graph.input, graph.output) == (original.input, original.output)
    attributes = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
    assert attributes == {"embed_mode": 1, "ep_cache_context": (tmp_path / "model.policy.engine").read_bytes()}
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.*EPContext"):  # valid, but no provider here runs it
        sessions.open_session(path)
    assert run("export model.policy.yaml --format ort-engine")[0] == 0
    assert run("--data samples --backend emulate --precisions fp32 -o other.yaml")[0] == 0  # it is no second model


@pytest.mark.parametrize("kind", ["triton", "ort-engine"])
def test_no_engine_but_the_measured_one_is_served(tmp_path, kind):
    policy = verified(PINNED, tmp_path)
    (engine := tmp_path / "model.policy.engine").write_bytes(b"another")
    with pytest.raises(InputError, match="is not the engine that was measured"):
        export(policy, format=kind)
    engine.unlink()
    with pytest.raises(InputError, match="is missing"):
        export(policy, format=kind)


def test_edited_rules_have_no_measured_engine(tmp_path):
    edit(policy := verified(HEALTHY, tmp_path), "layers: []", "layers: [{precision: fp32, nodes: [h]}]")
    with pytest.raises(InputError, match=r"rules were edited.*--promote"):
        export(policy, format="ort-engine")
    assert not list(export(policy, format="triton").path.rglob("*.plan"))


def test_the_example_loads_only_the_measured_engine(tmp_path):
    policy, measured_engine = verified(HEALTHY, tmp_path), runpy.run_path(EXAMPLE)["measured_engine"]
    engine = tmp_path / read_policy(policy).evidence.engine.path
    assert measured_engine(policy) == engine.read_bytes()
    engine.write_bytes(b"another")
    with pytest.raises(ValueError, match="not the engine that was measured"):
        measured_engine(policy)


@pytest.mark.gpu
def test_the_example_runs_a_tuned_engine_with_fp16_inputs_and_outputs(tmp_path):
    try:
        import_tensorrt()
    except MachineError as error:
        pytest.skip(str(error))
    model, data = HEALTHY.save(tmp_path)
    result = tune(model, data=data, precisions="fp16", half_io=True, workspace="64MiB", workers=1)
    example, sample = runpy.run_path(EXAMPLE), HEALTHY.make_inputs(1)
    actual = example["run"](example["measured_engine"](result.written[0]), sample)["y"]
    assert actual.dtype == np.float16
    assert relative_error(actual, evaluate(HEALTHY.model, sample)["y"]) < 5e-3
    assert result.policy.evidence.memory.engine_bytes == result.written[1].stat().st_size
