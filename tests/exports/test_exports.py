"""The trtexec script, ONNX Runtime's options and the HTML report."""

import json
import os
import subprocess
import sys
from html.parser import HTMLParser

import onnx
import pytest
from editing import edit
from graphs import AWKWARD, FAULTS, HEALTHY, Example, evaluate, normal, parse, relative_error
from scripted import ScriptedBackend

from precision_tuner import InputError, export, tune

pytestmark = pytest.mark.usefixtures("inline_workers")

ODD = "it's, $(touch gone) *<b>é</b>:1"


def draft(example, folder, **options):
    model, data = example.save(folder)
    return tune(model, data=data, **{"backend": "emulate", "precisions": "fp16"} | options).written[0]


def with_an_odd_name():
    proto = parse(
        """(float[N,8,64] x) => (float[N,8,64] y) {
            big = Mul(x, gain)  soft = Softsign(big)  turned = Transpose<perm=[0,2,1]>(soft)
            y = Transpose<perm=[0,2,1]>(turned) }""",
        gain=normal(64, scale=1e6),
    )
    proto.graph.node[0].name = ODD
    return Example(proto, lambda seed: {"x": normal(1 + seed, 8, 64, seed=seed)})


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
        {spec.rpartition(":")[0] for spec in arguments[flag].split(",")}
        for flag in ("--layerPrecisions", "--layerOutputTypes")
    )
    (gain,) = graph.initializer
    assert precisions == {gain.name, graph.node[0].name, "soft"}
    assert types == precisions - {"soft"}  # which a Transpose reads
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


def test_a_script_replaces_an_earlier_export_but_not_the_users_own(tmp_path):
    policy = draft(HEALTHY, tmp_path)
    export(policy, format="trtexec")
    script = export(policy, format="trtexec", trt_version=10).path
    edit(script, "precision_tuner.evidence", "mine")
    with pytest.raises(InputError, match="--force"):
        export(policy, format="trtexec")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, tag, kind):
        return sum(name == tag and attributes.get("class") == kind for name, attributes in self.tags)


@pytest.mark.parametrize(("target", "has_winner"), [("1.5ms", True), ("1us", False)])
def test_the_report_stands_alone_and_keeps_names_as_text(tmp_path, target, has_winner):
    model, data = with_an_odd_name().save(tmp_path)
    result = tune(
        model,
        data=data,
        backend=ScriptedBackend(),
        precisions="tf32,fp16",
        workers=1,
        target_latency=target,
        report=tmp_path / "r.html",
    )
    page = Page(result.written[-1])
    assert ODD in page.text
    assert not [tag for tag, attributes in page.tags if tag in ("b", "script") or {"src", "href"} & attributes.keys()]
    assert page.count("circle", "good") + page.count("circle", "bad") == len(result.outcome.trials)
    assert (page.count("line", "target"), page.count("circle", "ring"), page.count("line", "limit")) == (
        1,
        has_winner,
        2,
    )
    assert ("instead of" in page.text) == has_winner


def test_a_drafts_report_shows_no_latency_and_needs_an_html_name(tmp_path):
    draft(HEALTHY, tmp_path, precisions="fp32", report=tmp_path / "r.html")
    assert " ms" not in Page(tmp_path / "r.html").text
    with pytest.raises(InputError, match=r"must end in \.html"):
        draft(HEALTHY, tmp_path, report=tmp_path / "report.txt")
