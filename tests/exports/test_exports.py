"""The trtexec script and ONNX Runtime's options."""

import json
import os
import subprocess
import sys

import onnx
import pytest
from drafts import draft, with_an_odd_name
from editing import edit
from graphs import AWKWARD, FAULTS, HEALTHY, evaluate, load, parse, relative_error

from precision_tuner import InputError, export
from precision_tuner.exports.ort_tensorrt import provider_options
from precision_tuner.exports.trtexec import trtexec_options
from precision_tuner.formats.plan import Plan
from precision_tuner.samples.shapes import Profile

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")


def trtexec_arguments(script, folder):
    """What a shell really passes, with a stand-in for trtexec that prints it."""
    (stand_in := folder / "trtexec").write_text(
        f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv[1:]))"
    )
    stand_in.chmod(0o755)
    output = subprocess.check_output([script], cwd="/", env={"PATH": f"{folder}:{os.environ['PATH']}"})
    return {word.partition("=")[0]: word.partition("=")[2] for word in json.loads(output)}


@pytest.mark.parametrize(("version", "flags"), [(11, set()), (10, {"--stronglyTyped"}), (None, set())])
def test_strongly_typed_trtexec_gets_the_typed_graph_and_the_shapes(tmp_path, version, flags):
    result = export(draft(with_an_odd_name(), tmp_path), tmp_path / "a $b.sh", format="trtexec", trt_version=version)
    arguments = trtexec_arguments(result.path, tmp_path)
    assert arguments.keys() == {"--onnx", "--saveEngine", "--minShapes", "--optShapes", "--maxShapes"} | flags
    assert (arguments["--minShapes"], arguments["--maxShapes"]) == ("x:1x8x64", "x:4x8x64")
    assert "Cast" in [node.op_type for node in onnx.load(tmp_path / arguments["--onnx"]).graph.node]


def test_weakly_typed_trtexec_gets_every_pin_by_a_name_that_it_can_take(tmp_path):
    example = with_an_odd_name()
    result = export(draft(example, tmp_path), format="trtexec", trt_version=8)
    arguments, graph = trtexec_arguments(result.path, tmp_path), onnx.load(result.graph).graph
    assert (arguments["--fp16"], arguments["--precisionConstraints"]) == ("", "obey")
    precisions, types = (
        dict(spec.rsplit(":", 1) for spec in arguments[flag].split(","))
        for flag in ("--layerPrecisions", "--layerOutputTypes")
    )
    (gain,) = graph.initializer
    assert precisions == {gain.name: "fp32", graph.node[0].name: "fp32", "soft": "fp32", "y": "fp16"}
    assert types.keys() == precisions.keys() - {"soft", "y"}  # a Transpose reads one, and the other is an output
    assert len(gain.dims) == 3
    assert not list(tmp_path.glob("gone"))
    sample = example.make_inputs(0)
    assert relative_error(evaluate(result.graph, sample)["y"], evaluate(example.model, sample)["y"]) == 0


def test_true_fp32_turns_tf32_off(tmp_path):
    script = export(draft(HEALTHY, tmp_path, precisions="fp32"), format="trtexec", trt_version=8).path
    assert {"--noTF32", "--fp16"} & trtexec_arguments(script, tmp_path).keys() == {"--noTF32"}


def test_the_provider_gets_its_flag_and_explicit_profiles(tmp_path):
    result = export(draft(HEALTHY, tmp_path), format="ort-tensorrt")
    settings = json.loads(result.path.read_text())
    assert (tmp_path / settings["model"]).exists()
    assert settings["provider_options"] == {
        "trt_fp16_enable": "True",
        "trt_profile_min_shapes": "x:2x64",
        "trt_profile_opt_shapes": "x:4x64",
        "trt_profile_max_shapes": "x:8x64",
    }


@pytest.mark.parametrize(
    ("example", "tuned", "exported", "message"),
    [
        (FAULTS["weights overflow"], {}, {"format": "ort-tensorrt"}, "no per-layer precision.*tune build"),
        (HEALTHY, {"precisions": "fp32"}, {"format": "ort-tensorrt"}, "cannot turn TF32 off"),
        (AWKWARD, {"always_fp32": "top"}, {"format": "trtexec", "trt_version": 8}, "cannot pin node 'top'.*tune build"),
        (HEALTHY, {"precisions": "bf16"}, {"format": "trtexec", "trt_version": 8}, "has no bf16"),
        (HEALTHY, {}, {"trt_version": 8}, "goes with `--format trtexec`"),
    ],
)
def test_what_a_format_cannot_express_is_refused_and_nothing_is_written(tmp_path, example, tuned, exported, message):
    policy = draft(example, tmp_path, **tuned)
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        export(policy, **exported)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("node", ["left", "keep"])
def test_trtexec_gets_no_type_for_a_node_that_becomes_several_layers(tmp_path, node):
    proto = parse(
        """(float[4,4] x) => (float[4,2] y) { big = Exp(x)  left, right = Split<axis=1>(big)
            keep = GreaterOrEqual(left, right)  y = Where(keep, left, right) }"""
    )
    model = load(proto, tmp_path)
    assert f"{node}:" not in " ".join(
        trtexec_options(model, Plan("fp16", frozenset({"big"})), Profile(), 8, weak=True)[1]
    )
    with pytest.raises(InputError, match=f"cannot pin node '{node}'"):
        trtexec_options(model, Plan("fp16", frozenset({node})), Profile(), 8, weak=True)


def test_the_provider_is_not_given_a_name_that_it_would_cut_at_its_colon(tmp_path):
    proto = parse('(float[N,4] "input:0") => (float[N,4] y) { y = Relu("input:0") }')
    with pytest.raises(InputError, match="cannot name the input 'input:0'"):
        provider_options(load(proto, tmp_path), Plan("tf32"), Profile(*[{"input:0": (2, 4)}] * 3))


def test_a_script_replaces_an_earlier_export_but_not_the_users_own(tmp_path):
    policy = draft(HEALTHY, tmp_path)
    export(policy, format="trtexec")
    script = export(policy, format="trtexec", trt_version=10).path
    edit(script, "precision_tuner.evidence", "mine")
    with pytest.raises(InputError, match="--force"):
        export(policy, format="trtexec")


def test_names_are_shortened_where_they_would_not_fit_on_a_command_line(tmp_path):
    chain = "  ".join(f"t{index + 1} = Tanh(t{index})" for index in range(200))
    proto = parse(f"(float[4] t0) => (float[4] t200) {{ {chain} }}")
    for node in proto.graph.node:
        node.name = node.name.ljust(1000, "_")
    plan = Plan("fp16", frozenset({proto.graph.node[7].name}))
    graph, options = trtexec_options(load(proto, tmp_path), plan, Profile(), 8, weak=True)
    expected = [f"{name}:{'fp32' if index == 7 else 'fp16'}" for index, name in enumerate(graph.nodes)]
    assert f"--layerPrecisions={','.join(expected)}" in options
