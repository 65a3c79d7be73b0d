"""Every form of data that users bring."""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import HEALTHY, load, normal, parse

from precision_tuner import InputError, tune, verify
from precision_tuner.commands.settings import load_job, stated_profile
from precision_tuner.samples.load import load_samples
from precision_tuner.system import size_limits

TWO_INPUTS = parse(
    """(float[N,4] "image:0", int64[1,3] ids) => (float[N,4] y, int64[1,3] z) {
        y = Relu("image:0")  z = Neg(ids) }"""
)
SAMPLES = [{"image:0": normal(rows, 4, seed=rows), "ids": np.array([[1, 2, rows]])} for rows in (2, 5)]


class Bomb:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def read(proto, folder, data, **options):
    model, job = load(proto, folder), load_job("model.onnx", {"data": data, **options})
    return load_samples(model, job, stated_profile(job, model)).by_name


def npy_bytes(array):
    np.save(stream := io.BytesIO(), array, allow_pickle=True)
    return stream.getvalue()


def as_polygraphy(array):
    return {"array": base64.b64encode(npy_bytes(array)).decode(), "polygraphy_class": "ndarray"}


def in_folders(write):
    def save(data):
        for index, sample in enumerate(SAMPLES):
            (folder := data / f"test_data_set_{index}").mkdir()
            (folder / "output_0.pb").write_bytes(b"not an input")
            for position, (name, array) in enumerate(sample.items()):
                write(folder, position, name, array)
        return data

    return save


def npz_files(data):
    for index, sample in enumerate(SAMPLES):
        odd = {"image:0": np.asfortranarray(sample["image:0"].astype(">f8")), "ids": sample["ids"].astype(np.int32)}
        np.savez_compressed(data / f"{index}.npz", **odd, label=np.array([{}]))
    (data / "._0.npz").write_bytes(b"a copy from macOS")
    return data


def polygraphy_json(data):
    feeds = [{name: as_polygraphy(array) for name, array in sample.items()} for sample in SAMPLES]
    lazy = {name: {"values": entry, "polygraphy_class": "LazyArray"} for name, entry in feeds[1].items()}
    text = json.dumps([feeds[0], {"outputs": lazy, "polygraphy_class": "IterationResult"}])
    (data / "inputs.json").write_text(text, encoding="utf-8-sig")
    return data / "inputs.json"


def loader_script(data):
    (data / "loader_helper.py").write_text(f"import pickle\nSAMPLES = pickle.loads({pickle.dumps(SAMPLES)!r})")
    (data / "loader.py").write_text(
        "from loader_helper import SAMPLES\n"
        "def feeds():\n"
        "    ids = SAMPLES[0]['ids']\n"
        "    for sample in SAMPLES:\n"
        "        print('noise')\n"
        "        ids[:] = sample['ids']\n"
        "        yield sample | {'ids': ids}\n"
        "if __name__ == '__main__':\n"
        "    raise SystemExit(9)\n"
    )
    return data / "loader.py:feeds"


FORMS = {
    "npz": npz_files,
    "npy": in_folders(lambda folder, _, name, array: np.save(folder / f"{name.replace(':', '_')}.npy", array)),
    "pb by position": in_folders(
        lambda folder, position, _, array: onnx.save_tensor(
            onnx.numpy_helper.from_array(array), folder / f"input_{position}.pb"
        )
    ),
    "pb by name": in_folders(
        lambda folder, position, name, array: onnx.save_tensor(
            onnx.numpy_helper.from_array(array, name), folder / f"input_{1 - position}.pb"
        )
    ),
    "raw": in_folders(lambda folder, _, name, array: array.tofile(folder / f"{name}.bin")),
    "raw for TensorRT 8.6": in_folders(
        lambda folder, _, name, array: array.astype("int32" if name == "ids" else "float32").tofile(
            folder / f"{name}.bin"
        )
    ),
    "polygraphy": polygraphy_json,
    "script": loader_script,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_samples(tmp_path, capsys, form):
    (tmp_path / "data").mkdir()
    samples = read(TWO_INPUTS, tmp_path, FORMS[form](tmp_path / "data"))
    for actual, expected in zip(samples.values(), SAMPLES, strict=True):
        for name in expected:
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)
    assert capsys.readouterr().out == ""


def test_one_folder_of_named_files_is_one_sample(tmp_path):
    FORMS["npy"](tmp_path)
    assert list(read(TWO_INPUTS, tmp_path, tmp_path / "test_data_set_1")) == ["test_data_set_1"]


@pytest.mark.parametrize("names", [["cat.npy", "dog.npy"], ["input_0.npy", "input_1.npy"], ["a.npy", "x.npy"]])
def test_for_a_model_with_one_input_each_file_is_a_sample(tmp_path, names):
    for name in names:
        np.save(tmp_path / name, normal(2, 64))
    assert list(read(HEALTHY.model, tmp_path, tmp_path)) == names
    assert list(read(HEALTHY.model, tmp_path, tmp_path / names[1])) == names[1:]


def test_a_raw_file_takes_its_shape_from_the_opt_shapes_if_its_size_cannot_tell(tmp_path):
    proto = parse("(int64[B,S] ids) => (int64[B,S] y) { y = Neg(ids) }")
    np.arange(6).tofile(data := tmp_path / "ids.bin")
    with pytest.raises(InputError, match="--opt-shapes"):
        read(proto, tmp_path, data)
    assert read(proto, tmp_path, data, opt_shapes="ids:2x3")["ids.bin"]["ids"].tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(InputError, match="48 bytes"):
        read(proto, tmp_path, data, opt_shapes="ids:2x5")


def test_a_raw_file_of_float64_is_not_read_as_twice_the_batch(tmp_path):
    np.random.default_rng(0).standard_normal((2, 64)).tofile(tmp_path / "x.bin")
    with pytest.raises(InputError, match="64-bit values"):
        read(HEALTHY.model, tmp_path, tmp_path / "x.bin")


@pytest.mark.parametrize(
    ("dtype", "array", "message"),
    [
        ("int64", np.array([0.5]), "is float64, but the model takes int64"),
        ("int32", np.array([2**40]), "is int64, but the model takes int32"),
        ("float", np.array([1e300]), "is float64"),
        ("float", np.array([200], np.uint8), "is uint8"),
        ("float", np.array(["text"]), "the model takes float32"),
        ("float", np.zeros((1, 1)), "has shape 1x1"),
    ],
)
def test_a_sample_that_would_change_is_refused(tmp_path, dtype, array, message):
    np.savez(tmp_path / "a.npz", x=array)
    with pytest.raises(InputError, match=message):
        read(parse(f"({dtype}[1] x) => ({dtype}[1] y) {{ y = Neg(x) }}"), tmp_path, tmp_path / "a.npz")


def test_a_value_for_an_input_with_a_default_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=normal(2, 64), w=normal(64, 64))
    with pytest.raises(InputError, match="required input"):
        read(HEALTHY.model, tmp_path, tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.npy", "plain.npy", "a.json", "torch.json", "a.pkl"])
def test_nothing_is_unpickled(tmp_path, name):
    bomb = Bomb(tmp_path / "ran")
    objects = np.array([bomb], object)
    np.savez(tmp_path / "a.npz", x=objects)
    torch = {"tensor": base64.b64encode(pickle.dumps(bomb)).decode(), "polygraphy_class": "Tensor"}
    (tmp_path / "a.npy").write_bytes(npy_bytes(objects))
    (tmp_path / "a.json").write_text(json.dumps([{"x": as_polygraphy(objects)}]))
    (tmp_path / "torch.json").write_text(json.dumps([{"x": torch}]))
    for pickled in ("plain.npy", "a.pkl"):
        (tmp_path / pickled).write_bytes(pickle.dumps(bomb))
    with pytest.raises(InputError, match="is not a"):
        read(HEALTHY.model, tmp_path, tmp_path / name)
    assert not bomb.marker.exists()


def test_a_tensor_file_may_not_refer_to_another_file(tmp_path):
    tensor = onnx.numpy_helper.from_array(normal(1, 64))
    onnx.external_data_helper.set_external_data(tensor, "other.bin")
    onnx.save_tensor(tensor, tmp_path / "input_0.pb")
    with pytest.raises(InputError, match="refers to another file"):
        read(HEALTHY.model, tmp_path, tmp_path / "input_0.pb")


def test_a_script_runs_only_where_the_user_names_it(tmp_path):
    model, _ = HEALTHY.save(tmp_path)
    marker, script = tmp_path / "ran", tmp_path / "samples" / "loader.py"
    script.write_text(
        f"import numpy, pathlib\npathlib.Path({str(marker)!r}).touch()\n"
        "def load_data():\n    return [{'x': numpy.eye(64)[:rows]} for rows in (2, 8)]\n"
    )
    policy = tune(model, data=script, backend="emulate", precisions="fp32").written[0]
    marker.unlink()
    with pytest.raises(InputError, match="never runs code"):
        verify(policy, backend="emulate")
    assert verify(policy, backend="emulate", data=script.parent).passed
    assert not marker.exists()
    assert verify(policy, backend="emulate", data=script).changes == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def other(): pass", "has no function load_data"),
        ("def load_data(): yield 1 / 0", "raised ZeroDivisionError"),
        ("def load_data(): yield [1]", "gave a list"),
        ("def load_data(): return []", "gives no samples"),
        ("def load_data():\n while True: yield {'x': [[0.0] * 64]}", "over the limit of 10,000"),
        ("import sys; sys.exit(0)", "fails to load"),
    ],
)
def test_a_bad_script(tmp_path, body, message):
    (tmp_path / "loader.py").write_text(body)
    with pytest.raises(InputError, match=message):
        read(HEALTHY.model, tmp_path, tmp_path / "loader.py")


def test_too_much_data_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(2**20))  # no array, so reading it would give another error
    monkeypatch.setattr(size_limits, "SAMPLE_BYTES", 2**19)
    with pytest.raises(InputError, match="1,048,576 bytes, over the limit"):
        read(HEALTHY.model, tmp_path, tmp_path / "a.npz")
    with pytest.raises(InputError, match="Narrow the range"):
        read(HEALTHY.model, tmp_path, None, max_shapes="x:1000000000x64")
