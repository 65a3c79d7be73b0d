import subprocess
import sys

import pytest

import precision_tuner.cuda


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not precision_tuner.cuda.has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def own_cache_and_locks(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("machine")
    monkeypatch.setenv("PRECISION_TUNER_CACHE", str(folder / "cache"))
    if not precision_tuner.cuda.has_gpu():
        monkeypatch.setenv("PRECISION_TUNER_LOCKS", str(folder / "locks"))


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs `tune` in a fresh process in `tmp_path`, with any GPU hidden."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(*arguments, cwd=tmp_path):
        command = [sys.executable, "-m", "precision_tuner", *map(str, arguments)]
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)

    return run
