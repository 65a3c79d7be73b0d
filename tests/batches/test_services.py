import json
import secrets
import shutil
import signal
from urllib.parse import quote

import onnx
import optuna
import pytest
from journal import OVERFLOW, JournalledTensorRT, built, tune_on
from servers import PASSWORD, free_port, postgresql, ray_head

from precision_tuner import InputError, MachineError, batch, verify
from precision_tuner.formats.policy import read_policy


def test_a_study_on_postgresql_is_resumed_from_another_machine(tmp_path, monkeypatch):
    pytest.importorskip("psycopg")
    OVERFLOW.save(tmp_path)

    def run(machine, **options):
        monkeypatch.setenv("PRECISION_TUNER_CACHE", str(tmp_path / machine))
        result = tune_on(JournalledTensorRT(journal=tmp_path / f"{machine}.log"), tmp_path, **options)
        return result, built(tmp_path / f"{machine}.log")

    with postgresql() as (port, server):
        url = f"postgresql://tuner:{quote(PASSWORD)}@127.0.0.1:{port}/postgres"
        with pytest.raises(MachineError, match="password authentication failed") as refusal:
            run("first", storage=url.replace("s3cret", "s3cret2"))
        first, builds = run("first", storage=url, precisions="tf32,fp16")
        assert builds == ["fp16+pins", "tf32", "fp16"]
        assert "s3cret" not in f"{refusal.value}{first.outcome.storage}{first.written[0].read_text()}"
        assert not (tmp_path / "first" / "studies").exists()

        second, builds = run("second", storage=url)
        assert builds == ["fp32", "fp16+pins"]  # the winner's engine lies on the other machine
        assert second.policy.precision == first.policy.precision
        (study,) = optuna.get_all_study_summaries(url.replace("postgresql", "postgresql+psycopg"))
        assert (study.n_trials, study.user_attrs["gpu"]) == (5, "a scripted GPU")

        def stop_the_server(message):
            if message == "tf32: building":
                server.send_signal(signal.SIGQUIT)
                server.wait()

        third, _ = run("third", storage=url, fresh=True, progress=stop_the_server)
        assert third.policy.precision == first.policy.precision
        assert "not all trials could be kept" in " ".join(third.outcome.notes)


def test_a_batch_on_ray_returns_policies_that_hold_at_the_caller(tmp_path, monkeypatch, cli):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on loopback
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    OVERFLOW.save(tmp_path)
    (jobs := tmp_path / "jobs").mkdir()
    onnx.save(onnx.load(tmp_path / "model.onnx"), jobs / "big.onnx", save_as_external_data=True, size_threshold=0)
    (jobs / "corrupt.onnx").write_text("no model")
    (jobs / "checks.py").write_text("def check(reference, actual, inputs): return True")
    (jobs / "own.yaml").write_text(
        "model: ../model.onnx\nreport: own.html\naccuracy: {outputs: {y: {function: 'checks.py:check'}}}"
    )
    (jobs / "verified.policy.yaml").write_text("not a policy")
    shutil.copy(tmp_path / "model.onnx", jobs / "verified.onnx")

    with ray_head(tmp_path / "the node's cache") as address:
        command = ["batch", "jobs", "--data", "samples", "--precisions", "fp16", "--ray", address, "--json"]
        first, again = (cli(*command, "--backend", "emulate") for _ in range(2))
        without_gpus = cli(*command)

    assert "[4/4]" in first.stderr, first.stderr
    assert (first.returncode, again.returncode) == (1, 1)
    big, corrupt, own, refused = json.loads(first.stdout)["jobs"]
    assert (big["outcome"], own["written"]) == ("met", ["jobs/own.policy.yaml", "jobs/own.html"])
    assert "the node's cache" in big["storage"].replace("%27", "'").replace("%20", " ")
    assert "not a usable ONNX model" in corrupt["message"]
    assert refused["message"].startswith(f"{jobs}/verified.policy.yaml exists")
    assert (jobs / "verified.policy.yaml").read_text() == "not a policy"
    policy = read_policy(jobs / "own.policy.yaml")
    assert (policy.model.path, policy.evidence.data.path) == ("../model.onnx", "../samples")
    assert verify(jobs / "big.policy.yaml", backend="emulate").passed
    assert [job["skipped"] for job in json.loads(again.stdout)["jobs"]] == [True, False, False, False]
    assert (without_gpus.returncode, "has a GPU" in without_gpus.stderr) == (3, True)


def test_no_ray_cluster_is_ever_started_or_waited_for(tmp_path):
    pytest.importorskip("ray")
    with pytest.raises(InputError, match="running cluster"):
        batch(tmp_path / "model.onnx", ray="local")
    with pytest.raises(MachineError, match="Cannot join"):
        batch(tmp_path / "model.onnx", ray=f"127.0.0.1:{free_port()}")
