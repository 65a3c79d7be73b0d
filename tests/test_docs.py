import re
import shutil
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto

from precision_tuner.job import Job, load_job
from precision_tuner.policy import Evidence, read_policy

ROOT = Path(__file__).parents[1]


def test_the_readmes_job_gives_a_labelled_draft_that_exports(cli, tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs", ignore=shutil.ignore_patterns("*.policy.*"))
    (job,) = re.findall(r"\.venv/bin/tune (\S+)", (ROOT / "README.md").read_text())
    run = cli(job)
    assert run.returncode == 0, run.stderr
    assert "DRAFT (emulated)" in run.stdout
    assert "1x4 to 8x128, opt 4x32" in run.stdout
    policy = read_policy(tmp_path / "configs" / "minilm.policy.yaml")
    assert (policy.precision.default, policy.precision.layers) == ("fp16", [])

    assert cli("export", "configs/minilm.policy.yaml").returncode == 0
    types = {tensor.data_type for tensor in onnx.load(tmp_path / "configs" / "minilm.typed.onnx").graph.initializer}
    assert TensorProto.FLOAT16 in types
    assert TensorProto.FLOAT not in types


def example_in(page, folder):
    (folder / "example.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1])
    return folder / "example.yaml"


def test_the_yaml_examples_are_valid(tmp_path):
    assert load_job(example_in("usage.md", tmp_path), {}).target_latency == 5
    assert read_policy(example_in("policy.md", tmp_path)).is_verified


@pytest.mark.parametrize(("page", "schema"), [("usage.md", Job), ("policy.md", Evidence)])
def test_every_key_is_documented(page, schema):
    text = (ROOT / "docs" / page).read_text()
    assert [key for key in schema.model_fields if f"`{key}`" not in text] == []
