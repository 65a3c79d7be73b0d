import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import psutil
import pytest
from graphs import normal
from journal import OVERFLOW

from precision_tuner import InputError, MachineError, batch
from precision_tuner.batches import job_process, local
from precision_tuner.batches.find import find_sources
from precision_tuner.batches.jobs import kept_apart, plan_jobs
from precision_tuner.batches.receipts import Receipt
from precision_tuner.batches.result import Finished, JobResult
from precision_tuner.formats.job import Job
from precision_tuner.formats.policy import read_policy
from precision_tuner.system import cuda

DRAFTS = {"backend": "emulate", "precisions": "fp16"}
POLICY = "format: 1\nmodel: {path: model.onnx, sha256: a}\nprecision: {default: fp32}\n"
SAMPLES = "import numpy\ndef load_data(): yield from map(dict, map(numpy.load, {files!r}))"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    OVERFLOW.save(tmp_path)
    return tmp_path


def scripted_job(project, name, code):
    """A job whose loader first runs `code`, in the job's own process."""
    (folder := project / name).mkdir()
    files = list(map(str, sorted((project / "samples").iterdir())))
    (folder / "load.py").write_text(f"import os, signal, time\n{code}\n{SAMPLES.format(files=files)}")
    (folder / "tune.yaml").write_text("model: ../model.onnx\ndata: load.py")
    return f"{name}/tune.yaml"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def test_a_folder_with_a_corrupt_model_and_a_missed_goal_and_then_again(project, cli):
    write(
        project,
        {
            "cut [red]\x1b.onnx": (project / "model.onnx").read_bytes()[:300],
            "strict.yaml": "model: other.onnx\nprecisions: tf32\naccuracy: {tensor_error: 1e-9}",
            "other.onnx": (project / "model.onnx").read_bytes(),
            "shared.yaml": "data: '{folder}/samples'\nprecisions: fp16",
        },
    )
    command = ["batch", ".", "--defaults", "shared.yaml", "--backend", "emulate", "-o", "out", "--summary", "s.json"]
    first = cli(*command)
    assert first.returncode == 1, first.stderr
    assert "cut [red]\\x1b.onnx is not a usable ONNX model" in first.stdout
    assert "strict.yaml: Closest: tf32 + 1 split product(s), which fails the accuracy check" in first.stdout
    assert "1 failed, 1 DRAFT (emulated), 1 goals missed" in first.stdout
    assert "model.onnx: fp16 + range pins: passes" in first.stderr
    assert not {"\x1b", "\r"} & set(first.stdout + first.stderr)
    assert read_policy(project / "out" / "model.policy.yaml").model.path == "../model.onnx"
    assert [file.name for file in (project / "out").iterdir()] == ["model.policy.yaml"]
    summary = json.loads((project / "s.json").read_text())
    assert [(job["outcome"], job["exit_code"]) for job in summary["jobs"]] == [("failed", 2), ("met", 0), ("missed", 1)]

    again = cli(*command, "--json")
    assert (again.returncode, "emulating" in again.stderr) == (1, False)
    jobs = json.loads(again.stdout)["jobs"]
    assert [(job["outcome"], job["skipped"]) for job in jobs] == [("failed", False), ("met", True), ("missed", True)]
    assert cli("batch", "model.onnx", *command[2:]).returncode == 0


def test_without_a_gpu_a_batch_must_be_told_to_emulate(project, cli):
    run = cli("batch", ".")
    assert (run.returncode, "--backend emulate" in run.stderr) == (3, True)
    assert not list(project.glob("*.policy.yaml"))


def test_a_crash_a_hang_or_a_leak_in_one_job_touches_no_other(project, monkeypatch):
    monkeypatch.setattr(job_process, "_SILENCE_SECONDS", 15)
    once = "if not os.path.exists('killed'): open('killed', 'x'); os.kill(os.getpid(), signal.SIGKILL)"
    jobs = [
        scripted_job(project, "hangs", "time.sleep(600)"),
        scripted_job(project, "crashes", "os.kill(os.getpid(), signal.SIGSEGV) if os.fork() else time.sleep(600)"),
        scripted_job(project, "lacks memory", once),
        scripted_job(project, "leaks", "import helper; os.chdir(os.getcwd())"),
        scripted_job(project, "asks", "import helper; input()"),
        "missing.onnx",
    ]
    write(project, {"leaks/helper.py": "", "asks/helper.py": "open('its own helper', 'x')"})
    results = batch(jobs, parallel=2, build_time_limit="7s", **DRAFTS).jobs
    assert [job.outcome for job in results] == ["failed", "failed", "met", "met", "failed", "failed"]
    for job, says in zip(results, ["time limit", "Segmentation", "pins", "pins", "EOF", "no model file"], strict=True):
        assert says in job.message
    assert (project / "its own helper").exists()
    assert psutil.Process().children() == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
def test_a_stopped_batch_leaves_no_process_and_a_rerun_skips_what_was_done(project, number):
    write(project, {"done.yaml": "model: model.onnx\ndata: samples"})
    waits = scripted_job(
        project, "waits", "print(file=open('started', 'w'))\nwhile not os.path.exists('go'): time.sleep(0.05)"
    )
    flags = ["--backend", "emulate", "--precisions", "fp16", "--parallel", "1", "--summary", "s.json"]
    command = [sys.executable, "-m", "precision_tuner", "batch", "done.yaml", waits, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while not (project / "started").exists() or "met" not in (project / "s.json").read_text():
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.1)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        printed = process.stdout.read()
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    assert ("1 not finished" in printed) == (number == signal.SIGINT)
    assert family
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in psutil.wait_procs(family, timeout=5)[1])
    summary = json.loads((project / "s.json").read_text())
    assert (summary["passed"], [job["outcome"] for job in summary["jobs"]]) == (False, ["met", "not finished"])

    (project / "go").touch()
    assert [(job.outcome, job.skipped) for job in batch(["done.yaml", waits], **DRAFTS).jobs] == [
        ("met", True),
        ("met", False),
    ]


def test_jobs_spread_over_the_chosen_gpus(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a, 5,7")
    monkeypatch.setattr(cuda, "has_gpu", lambda: True)
    monkeypatch.setattr(cuda, "device_count", lambda: 3)
    monkeypatch.setattr(local, "describe_machine", str)
    jobs = [scripted_job(project, name, "raise ValueError(os.environ['CUDA_VISIBLE_DEVICES'])") for name in "ab"]
    results = batch(jobs, gpus="1,0", parallel=3, backend="emulate").jobs
    assert sorted(job.message.rpartition("ValueError: ")[2] for job in results) == [
        "5. Correct it.",
        "GPU-a. Correct it.",
    ]
    with pytest.raises(InputError, match="numbered 0,1,2"):
        batch(jobs, gpus="3")


def test_what_a_folder_holds(project):
    model = "model: {}.onnx".format
    write(
        project / "repo",
        {
            **dict.fromkeys(
                ["bare.onnx", "a/model.onnx", "b/model.onnx", "typo.onnx", "tabs.onnx", "x.typed.onnx"], ""
            ),
            **dict.fromkeys([".git/x.onnx", "env/pyvenv.cfg", "env/lib/x.onnx", "._bare.onnx", "wide.onnx"], ""),
            "jobs/first.yml": model("../a/model"),
            "windows.yaml": f"{model('wide')}\r\n".encode("utf-16"),
            "strict.yaml": "Modle: typo.onnx",
            "renamed.yaml": "onnx: typo.onnx\ntarget_latency: 5ms",
            "broken.yaml": f"{model('tabs')}\n\tdata: [",
            "suffix.yaml": "model: misspelled.onx\ndata: samples",
            "backslash.yaml": "model: .\\c\\model.onnx",
            **dict.fromkeys(["misspelled.onnx", "c/model.onnx", "../outside/linked.onnx"], ""),
            "training.yaml": "model: resnet50\nexport: bare.onnx",
            "deploy.yaml": "kind: Pod\n---\nargs: [bare.onnx]",
            "bare.policy.yaml": "model: {path: bare.onnx}",
            "renamed-policy.yaml": "model: {path: bare.onnx}\nprecision: {default: fp16}",
        },
    )
    (project / "repo" / "link").symlink_to("../outside")
    (project / "repo" / "loop").symlink_to(".")
    found = find_sources(["repo", "repo/bare.onnx", "repo/bare.policy.yaml", project / "repo" / "b"])
    names = "b/model backslash bare broken jobs/first link/linked renamed strict suffix windows"
    assert " ".join(str(source.name) for source in found) == names
    apart = find_sources(["repo/a/model.onnx", "repo/b", "repo/bare.onnx"])
    assert [str(source.name) for source in apart] == ["a/model", "b/model", "bare"]
    with pytest.raises(InputError, match="no job file"):
        find_sources(["samples"])


def test_jobs_override_the_defaults_and_options_override_jobs(project):
    write(
        project,
        {
            "team/shared.yaml": "data: '{name}-samples'\ntarget_latency: 5ms\naccuracy: {row_error: 0.1}",
            "own.yaml": "model: model.onnx\ntarget_latency: 2ms\nmax_trials: 4\naccuracy: {tensor_error: 0.002}",
            "model.yaml": "model: model.onnx",
            "bad.yaml": "model: model.onnx\nprecisions: fp9",
        },
    )
    sources = find_sources(["own.yaml", "model.onnx", "model.yaml", "bad.yaml"])
    options = {"max_trials": 9, "report": "{folder}/{name}.html"}
    planned = list(plan_jobs(sources, project / "team/shared.yaml", options, None))
    own, bare, same, bad = (one.job for one in kept_apart(planned, [], None, force=False))
    assert (own.target_latency, own.max_trials, own.data) == (2, 9, project / "team" / "own-samples")
    assert (own.accuracy.tensor_error, own.accuracy.row_error, own.report) == (0.002, 0.1, project / "own.html")
    assert (bare.target_latency, bare.accuracy.row_error, bare.data.name) == (5, 0.1, "model-samples")
    assert "model.policy.yaml would overwrite the output of model.onnx" in str(same)
    assert "bad.yaml, line 2" in str(bad)


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"defaults": "job.yaml"}, InputError, "line 1: model: this differs from job to job"),
        ({"time_limit": "soon"}, InputError, "--time-limit"),
        ({"parallel": 0}, InputError, "--parallel"),
        ({"output": "model.onnx"}, InputError, "give -o a folder"),
        ({"storage": "studies.db"}, InputError, "no database URL"),
        ({"storage": "sqlite:///no/such/folder.db"}, MachineError, "Cannot use the storage"),
        ({"ray": "auto", "storage": "sqlite:///studies.db"}, InputError, "cannot share"),
        ({"ray": "auto", "gpus": "0"}, InputError, "Drop one"),
    ],
)
def test_bad_usage_stops_the_batch_before_any_job(project, options, error, says):
    write(project, {"job.yaml": "model: model.onnx"})
    with pytest.raises(error, match=says):
        batch("model.onnx", backend="emulate", **options)


def test_the_policy_of_another_model_is_not_replaced_unasked(project):
    write(project, {"out/model.policy.yaml": POLICY.replace("model.onnx", "../other.onnx"), "other.onnx": ""})
    (job,) = batch("model.onnx", output="out", **DRAFTS).jobs
    assert (job.outcome, "is the policy of another model, ../other.onnx" in job.message) == ("failed", True)


def test_a_batch_outlives_the_reader_of_its_log(project):
    command = [sys.executable, "-m", "precision_tuner", "batch", ".", "--backend", "emulate", "--precisions", "fp32"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stderr.close()
        assert "1 DRAFT" in process.stdout.read()
    assert process.returncode == 0


def test_a_summary_replaces_no_other_file(project, cli):
    write(project, {"config.json": '{"layers": 3}'})
    assert cli("batch", ".", "--backend", "emulate", "--summary", "config.json").returncode == 2
    assert (project / "config.json").read_text() == '{"layers": 3}'


def append(path):
    with path.open("ab") as stream:
        stream.write(b"\0")


@pytest.mark.parametrize(
    ("change", "is_skipped"),
    [
        (lambda project: None, True),
        (lambda project: os.utime(project / "model.onnx"), True),
        (lambda project: (project / "samples" / "notes.txt").touch(), True),
        (lambda project: {"workers": 2}, True),
        (lambda project: {"max_trials": 2}, False),
        (lambda project: append(project / "weights"), False),
        (lambda project: append(project / "samples" / "0.npz"), False),
        (lambda project: np.savez(project / "samples" / "9.npz", x=normal(2)), False),
        (lambda project: append(project / "plugin.so"), False),
        (lambda project: write(project, {"model.policy.yaml": f"{POLICY}# reviewed"}), True),
        (lambda project: write(project, {"model.policy.yaml": POLICY.replace("fp32", "fp16")}), False),
        (lambda project: (project / "model.policy.engine").unlink(), False),
        (lambda project: shutil.rmtree(project / "samples"), False),
    ],
)
def test_a_job_is_skipped_only_while_all_that_it_read_and_wrote_is_unchanged(project, change, is_skipped):
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    write(project, {"model.policy.yaml": POLICY, "model.policy.engine": "", "plugin.so": ""})
    job = Job(model="model.onnx", data="samples", plugins="plugin.so")
    Receipt(job).keep(Finished(JobResult("job", "met", written=list(project.glob("model.policy.*"))), "this GPU"))
    receipt = Receipt(job.model_copy(update=change(project) or {}))
    assert bool(receipt.earlier_result({"this GPU", "another"})) == is_skipped
    assert receipt.earlier_result({"another"}) is None


@pytest.mark.parametrize("script", [{"data": "own.py"}, {"accuracy": {"outputs": {"y": {"function": "own.py:f"}}}}])
def test_a_job_with_a_script_is_never_skipped_since_that_may_read_anything(project, script):
    write(project, {"own.py": ""})
    job = Job(model="model.onnx", **script)
    Receipt(job).keep(Finished(JobResult("job", "met"), "this GPU"))
    assert Receipt(job).earlier_result({"this GPU"}) is None


def test_a_job_that_missed_its_goals_notices_an_edit_of_the_policy_that_it_starts_from(project):
    write(project, {"model.policy.yaml": POLICY})
    job = Job(model="model.onnx", start_from="model.policy.yaml")
    Receipt(job).keep(Finished(JobResult("job", "missed"), "this GPU"))
    assert Receipt(job).earlier_result({"this GPU"})
    append(project / "model.policy.yaml")
    assert Receipt(job).earlier_result({"this GPU"}) is None
