"""Every file under `--data` is read, named as skipped, or refused."""

import io
import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import HEALTHY, load, normal

from precision_tuner import InputError
from precision_tuner.commands.settings import load_job, stated_profile
from precision_tuner.samples.load import load_samples

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")

X = normal(2, 64)
SIX = dict.fromkeys([f"{index}.npz" for index in range(6)], None)


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


NPY, NPZ = saved(np.save, X), saved(np.savez, x=X)


def lay_out(folder, files):
    """A value is the content, a link's target, or None for a sample in the file's own format."""
    for name, content in files.items():
        (path := folder / "samples" / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(
                {".npz": NPZ, ".npy": NPY, ".bin": X.tobytes()}[path.suffix] if content is None else content
            )


def read(folder, files):
    lay_out(folder, files)
    model, job = load(HEALTHY.model, folder), load_job("model.onnx", {"data": folder / "samples"})
    return load_samples(model, job, stated_profile(job, model))


@pytest.mark.parametrize(
    ("files", "count", "skipped"),
    [
        (SIX | {"hard/a.npz": None, "hard/deeper/b.NPZ": NPZ}, 8, None),
        (SIX | {"case/x.npy": None}, 7, None),
        (SIX | {"again.npz": Path("0.npz")}, 7, None),
        (SIX | {"expected/0.npz": saved(np.savez, y=X)}, 6, "expected/0.npz"),
        (SIX | {"mean.npy": None}, 6, "mean.npy"),
        (SIX | {"notes.txt": b"", "7.npz.part": NPZ}, 6, "7.npz.part"),
        ({f"{index}/x.npy": None for index in range(6)} | {"mean.npy": None}, 6, "mean.npy"),
        ({"0/x.npy": None, "0/output_0.npy": None, "0/label.npy": None}, 1, "label.npy"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, files, count, skipped):
    samples = read(tmp_path, files)
    assert len(samples.by_name) == count
    assert all(np.array_equal(sample["x"], X) for sample in samples.by_name.values())
    assert skipped in " ".join(samples.notes) if skipped else not samples.notes


@pytest.mark.parametrize(
    ("files", "says"),
    [
        (SIX | {"6.npz": Path("gone.npz")}, "6.npz is a broken link"),
        (SIX | {"loop": Path()}, "loop is a broken link"),
        (SIX | {"more": Path("gone")}, "more is a broken link"),
        ({"0/x.npy": None, "1/xx.npy": None}, "xx.npy is named after no input"),
        ({f"{index}/x.npy": None for index in range(6)} | {"x.npy": None}, "lies beside other samples"),
        ({f"{index}.npy": None for index in range(6)} | {"old.npz": None}, "Either could be the samples"),
        ({"0.bin": None, "1.bin": b""}, "1.bin is empty"),
        ({"0.bin": saved(np.save, X)[:128] * 2 + X.tobytes()}, "NumPy"),
        ({"0.bin": NPZ.ljust(1024)}, "NumPy"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, files, says):
    with pytest.raises(InputError, match=says):
        read(tmp_path, files)


def test_every_command_shows_what_it_skipped(run, tmp_path):
    load(HEALTHY.model, tmp_path)
    lay_out(tmp_path, SIX | {"mean.npy": None})
    tune = "model.onnx --data samples --precisions fp16"
    for line in (tune, "verify model.policy.yaml", "diagnose model.onnx --data samples"):
        code, printed = run(f"{line} --backend emulate")
        assert (code, "mean.npy" in printed) == (0, True)
    run(f"batch {tune} --backend emulate --summary summary.json")
    assert "mean.npy" in str(json.loads(Path("summary.json").read_text())["jobs"][0]["notes"])


def test_the_models_own_weights_and_an_empty_folder_are_no_samples(run, tmp_path):
    lay_out(tmp_path, {"0.npy": None, "1.npy": None})
    Path("samples/empty").mkdir()
    onnx.save(deepcopy(HEALTHY.model), "samples/model.onnx", save_as_external_data=True, location="weights.bin")
    printed = run("samples/model.onnx --data samples --precisions fp32 --backend emulate")[1]
    assert "on 2 sample(s)" in printed
    assert "empty, model.onnx, weights.bin" in printed
