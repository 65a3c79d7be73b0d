"""Policies that 0.4.0 wrote open, are judged by today's gate, and can be brought up to it."""

import shutil
from pathlib import Path

import pytest
import yaml
from released import MODELS

from precision_tuner.formats.policy import read_policy

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")

POLICY = Path("model.policy.yaml")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("healthy", None),
        ("tiny", "y: tensor error"),
        ("gain", "NaN or infinite, on the zeros probe"),
        ("loud", "lacks the headroom guard"),
    ],
)
def test_verify_says_why_one_fails_and_tuning_from_it_cures_that(run, tmp_path, name, reason):
    MODELS[name].save(tmp_path)
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "0.4.0" / f"{name}.policy.yaml", POLICY)
    stored = yaml.safe_load(POLICY.read_text())
    assert read_policy(POLICY).model_dump(exclude_none=True) == stored

    code, printed = run(f"verify {POLICY} --backend emulate")
    assert (code, (reason or "passes") in printed) == (int(reason is not None), True)
    assert run(f"model.onnx --data samples --from {POLICY} --backend emulate")[0] == 0
    assert run(f"verify {POLICY} --backend emulate")[0] == 0
    assert (yaml.safe_load(POLICY.read_text())["precision"] == stored["precision"]) == (reason is None)
