import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from journal import OVERFLOW

from precision_tuner.formats.policy import read_policy

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_main_job(tmp_path, source):
    """The dependencies are those of this environment."""
    repository, site = tmp_path / "repository", tmp_path / "site"
    shutil.copytree(ROOT / "precision_tuner", repository / "precision_tuner")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, repository)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in ("init", "add .", "commit --no-gpg-sign -m test"):
            run(*git, *step.split())
        package = f"git+{repository.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    shutil.rmtree(repository)

    OVERFLOW.save(tmp_path)
    (tmp_path / "tune.yaml").write_text("model: model.onnx\ndata: load.py\nreport: report.html\nbackend: emulate")
    (tmp_path / "load.py").write_text(
        f"import glob, numpy, precision_tuner\nassert precision_tuner.__file__.startswith({str(site)!r})\n"
        "def load_data(): return map(dict, map(numpy.load, sorted(glob.glob('samples/*'))))"
    )
    command = ["tune"] if source == "wheel" else ["precision-tuner", "batch", "."]
    run(site / "bin" / command[0], *command[1:], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert read_policy(tmp_path / "tune.policy.yaml").precision.default in ("fp16", "bf16")
    assert "<svg" in (tmp_path / "report.html").read_text()
