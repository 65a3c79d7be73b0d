"""No command overwrites an input, and only `--force` replaces what another job or a person wrote."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from editing import edit
from graphs import FAULTS, HEALTHY

from precision_tuner.formats.policy import read_policy

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")

POLICY = Path("model.policy.yaml")
OVERFLOW = FAULTS["residual passes 65504 through the model's own Cast"]
JOB = f"model: model.onnx\ndata: samples\noutput: {POLICY}\nprecisions: fp16\nworkers: 1\n"
OUTPUTS = {  # each command with one of its output options, and the suffix that this takes
    "job.yaml -o": ".yaml",
    "job.yaml --report": ".html",
    f"verify {POLICY} --job job.yaml --junit": ".xml",
    f"build {POLICY} --job job.yaml -o": ".engine",
    f"export {POLICY} -o": ".onnx",
    f"export {POLICY} --format trtexec -o": ".sh",
    f"export {POLICY} --format ort-tensorrt -o": ".json",
    f"export {POLICY} --format ort-engine -o": ".onnx",
    "diagnose job.yaml --backend emulate --share": ".json",
    "diagnose job.yaml --backend emulate --subgraph": ".onnx",
    "batch job.yaml --backend emulate -o drafts --summary": ".json",
    "batch job.yaml --backend emulate -o drafts --report": ".html",
}
INPUTS = ["model.onnx", "weights.data", "samples/0.npz", "job.yaml"]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def project(gpu, run, tmp_path):
    """A verified policy and its engine, for a model with external weights."""
    HEALTHY.save(tmp_path)
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="weights.data")
    Path("job.yaml").write_text(JOB)
    assert run("job.yaml")[0] == 0


@pytest.mark.parametrize("command", OUTPUTS)
def test_no_output_may_be_an_input_under_any_name(project, run, command):
    reads_policy = str(POLICY) in command
    for index, file in enumerate(INPUTS + [str(POLICY), "model.policy.engine"] * reads_policy):
        (link := Path(f"link{index}{OUTPUTS[command]}")).symlink_to(file)
        before = contents()
        for name, force in [(file, ""), (file, "--force"), (f"samples/../{link}", "--force")]:
            code, printed = run(f"{command} {name} {force}")
            assert (code, contents() == before) in ((2, True), (1, True)), (name, force, printed)
            assert "would overwrite" in printed or not force


@pytest.mark.parametrize("command", OUTPUTS)
def test_someone_elses_file_is_replaced_only_by_force(project, run, command):
    theirs = Path(f"theirs{OUTPUTS[command]}")
    theirs.write_text('{"jobs": "<testsuites/>", "format": 1}')
    before = contents()
    code, printed = run(f"{command} {theirs}")
    assert (code > 0, "--force" in printed, contents() == before) == (True, True, True)
    assert run(f"{command} {theirs} --force")[0] == 0
    assert theirs.read_bytes() != before[theirs] or "--subgraph" in command  # a healthy model has no faulty part


@pytest.mark.parametrize("command", OUTPUTS)
def test_a_command_replaces_its_own_earlier_output(project, run, command):
    assert [run(f"{command} own{OUTPUTS[command]}")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "line", ["job.yaml -o out.html --report out.html", "diagnose job.yaml --share out.npz --subgraph out.onnx"]
)
def test_no_output_may_be_another(project, run, line):
    before = contents()
    code, printed = run(f"{line} --force")
    assert (code, "would overwrite the output of" in printed, contents() == before) == (2, True, True)


def test_a_mistyped_policy_removes_no_file(project, run):
    Path("pom.xml").write_text("<project/>")
    assert run("verify typo.yaml --junit pom.xml")[0] == 2
    assert Path("pom.xml").read_text() == "<project/>"


def test_another_models_policy_and_engine_stay(project, run, tmp_path):
    (tmp_path / "other").mkdir()
    OVERFLOW.save(tmp_path / "other")
    other = "other/model.onnx --data other/samples --precisions fp16 --workers 1"
    assert run(other)[0] == 0
    before = contents()
    for line in (f"{other} -o {POLICY}", f"build other/{POLICY} -o model.policy.engine"):
        assert (run(line)[0], contents() == before) == (2, True)

    assert run(f"build other/{POLICY} -o model.policy.engine --force")[0] == 0
    code, printed = run(f"verify {POLICY}")
    assert (code, "is not the engine that was measured" in printed) == (1, True)


EDITS = {
    "a pin": ("layers: []", "layers: [{precision: fp32, nodes: [r]}]"),
    "a precision": ("default: fp16", "default: fp32"),
    "TF32 off": ("allow_tf32: true", "allow_tf32: false"),
    "a limit": ("precision:", "accuracy: {tensor_error: 0.004}\nprecision:"),
}


@pytest.mark.parametrize("kind", EDITS)
@pytest.mark.parametrize("promoted", [False, True])
def test_tuning_again_keeps_an_edit_or_refuses(project, run, kind, promoted):
    edit(POLICY, *EDITS[kind])
    if promoted:
        assert run(f"verify {POLICY} --promote --latency-tolerance 500")[0] == 0
    edited = read_policy(POLICY)
    for _ in range(2):
        code, printed = run("job.yaml")
        assert (code, f"--from {POLICY}" in printed) == (2, True)
        assert run(f"job.yaml --from {POLICY} --precisions fp16,fp32")[0] == 0
        kept = read_policy(POLICY)
        assert (kept.gate, kept.precision.default) == (edited.gate, edited.precision.default)
        assert not kept.precision.allow_tf32 or kind != "TF32 off"
        assert [rule.nodes for rule in kept.precision.layers] == [rule.nodes for rule in edited.precision.layers]


@pytest.mark.parametrize("line", ["job.yaml --atol 0.1", f"verify {POLICY} --promote --atol 0.1"])
def test_comments_stay(project, run, line):
    edit(POLICY, "format: 1", "# Verified with the search team\nformat: 1")
    edit(POLICY, "default: fp16", "default: fp16  # agreed in May")
    edit(POLICY, "status: verified", "status: verified  # on the old cluster")
    assert run(line)[0] == 0
    text = POLICY.read_text()
    assert [text.count(words) for words in ("search team", "agreed in May", "old cluster", "scripted GPU.")] == [1] * 4
    assert read_policy(POLICY).gate.of("y").atol == 0.1


@pytest.mark.parametrize(
    ("kind", "name"), [("onnx", "typed.onnx"), ("trtexec", "trtexec.sh"), ("ort-tensorrt", "ort-tensorrt.json")]
)
def test_an_edited_export_stays(project, run, kind, name):
    export, file = f"export {POLICY} --format {kind}", Path(f"model.{name}")
    assert run(export)[0] == 0
    file.write_bytes(edited := file.read_bytes().replace(b"MatMul", b"Einsum").replace(b"x:8x64", b"x:9x64"))
    assert (run(export)[0], file.read_bytes()) == (2, edited)


@pytest.mark.parametrize("line", ["job.yaml --atol 0.1", f"verify {POLICY} --promote --atol 0.1"])
def test_a_policy_that_is_a_link_stays_a_link(project, run, line):
    Path("policies").mkdir()
    POLICY.symlink_to(shutil.move(POLICY, "policies"))
    assert run(line)[0] == 0
    assert POLICY.is_symlink()
    assert read_policy("policies" / POLICY).gate.of("y").atol == 0.1
    assert run(f"verify {POLICY}")[0] == 0


def test_an_edit_that_the_search_cannot_carry_on_is_refused(project, run):
    edit(POLICY, "layers: []", "layers: [{precision: bf16, nodes: [h]}]")
    before = contents()
    assert (run(f"job.yaml --from {POLICY}")[0], contents() == before) == (2, True)


def test_a_policy_made_from_an_edited_one_can_be_made_again(project, run):
    edit(POLICY, *EDITS["a pin"])
    assert [run(f"job.yaml --from {POLICY} -o next.policy.yaml")[0] for _ in range(2)] == [0, 0]


def test_a_fine_tune_with_the_same_graph_file_is_another_model(project, run):
    assert run("job.yaml --report out.html")[0] == 0
    Path("tuned").mkdir()
    shutil.copy("model.onnx", "tuned")
    (-np.fromfile("weights.data", np.float32)).tofile("tuned/weights.data")
    other = "tuned/model.onnx --data samples --workers 1"
    before = contents()
    assert [run(f"{other} {output}")[0] for output in (f"-o {POLICY}", "--report out.html")] == [2, 2]
    ("tuned" / POLICY).symlink_to(".." / POLICY)
    assert run(other)[0] == 2
    assert before.items() <= contents().items()


def test_no_job_of_a_batch_overwrites_the_policy_that_another_starts_from(project, run):
    Path("next.yaml").write_text(f"model: model.onnx\nstart_from: {POLICY}\nprecisions: fp16")
    before = POLICY.read_bytes()
    assert run("batch next.yaml job.yaml --backend emulate --force")[0] == 1
    assert POLICY.read_bytes() == before


def test_an_xml_file_in_another_encoding_is_someone_elses(project, run):
    Path("theirs.xml").write_text('<?xml version="1.0" encoding="Shift_JIS"?><a/>')
    assert run(f"verify {POLICY} --junit theirs.xml")[0] == 2
