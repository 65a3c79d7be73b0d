"""Raw data gives the tensors that Transformers gives."""

import json
import shutil
import wave

import numpy as np
import pytest
from graphs import WEIGHT, load, normal, parse
from PIL import Image

from precision_tuner import InputError, tune, verify
from precision_tuner.commands.settings import load_job, stated_profile
from precision_tuner.samples.load import load_samples

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")
TEXTS = ["the cat sat", 'a "dog", and the cat', "café", "the the the dog sat", "cat"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "dog", "cafe"]


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


@pytest.fixture
def tokenizer(transformers, tmp_path):
    made = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, model_max_length=16)
    made.save_pretrained(tmp_path)
    return made


def text_model(dims="B,S"):
    inputs = ", ".join(f"int64[{dims}] {name}" for name in ("input_ids", "attention_mask", "token_type_ids"))
    return parse(f"({inputs}) => (float[{dims},64] y) {{ y = Gather(table, input_ids) }}", table=WEIGHT)


def samples(proto, folder, data, **options):
    model, job = load(proto, folder), load_job(folder / "model.onnx", {"data": folder / data, **options})
    return load_samples(model, job, stated_profile(job, model))


def assert_same(found, expected):
    assert len(found.by_name) == len(expected)
    for sample, wanted in zip(found.by_name.values(), expected, strict=True):
        for name, values in sample.items():
            np.testing.assert_array_equal(values, wanted[name])


FILES = {
    "notepad.TXT": "\ufeff" + "\r\n\r\n".join(TEXTS),
    "sheet.csv": "\ufeffid,body\r\n" + "".join(f'7,"{text.replace(chr(34), 2 * chr(34))}"\r\n' for text in TEXTS),
    "european.csv": "ID; Body \n  \n" + "".join(f"7; {text}\n" for text in TEXTS),
    "rows.jsonl": "\n".join(json.dumps({"id": 7, "body": text}) for text in TEXTS) + "\n\n",
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_of_text_gives_the_tokenizers_own_tensors(tokenizer, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert_same(samples(text_model(), tmp_path, name, column="body"), [tokenizer([text]) for text in TEXTS])


def test_batches_follow_the_model_or_the_stated_shapes(tokenizer, tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(TEXTS), "utf-8")
    batches = [TEXTS[:3], [*TEXTS[3:], TEXTS[0]]]
    fixed = [tokenizer(batch, padding="max_length", truncation=True, max_length=6) for batch in batches]
    assert_same(samples(text_model("3,6"), tmp_path, "lines.txt"), fixed)
    stated = samples(text_model(), tmp_path, "lines.txt", opt_shapes="input_ids:3x8")
    assert_same(stated, [tokenizer(batch, padding=True) for batch in batches])
    at_least = samples(text_model(), tmp_path, ".", min_shapes="input_ids:1x4", max_shapes="input_ids:1x6")
    assert [sample["input_ids"].shape[1] for sample in at_least.by_name.values()] == [5, 6, 4, 6, 4]


def test_a_policy_finds_its_text_again_and_no_output_may_replace_a_file_that_it_needs(tokenizer, tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    load(text_model(), folder)
    (data := tmp_path / "sheet.csv").write_bytes(FILES["sheet.csv"].encode())
    options = {"data": data, "column": "body", "preprocessor": tmp_path, "backend": "emulate", "precisions": "fp16"}
    result = verify(tune(folder / "model.onnx", **options).written[0], backend="emulate")
    assert (result.passed, result.changes) == (True, [])
    with pytest.raises(InputError, match="would overwrite the input"):
        tune(folder / "model.onnx", output=tmp_path / "tokenizer.json", force=True, **options)
    with pytest.raises(InputError, match=r"needs its tokenizer\.json.*--preprocessor.*tune record"):
        tune(folder / "model.onnx", **options | {"preprocessor": None})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,body\n1,cat\n", r"a\.csv, line 2, has no column 'text'.*id, body"),
        ("a.csv", b"text\nthe cat, and the dog\n", "line 2, has more cells"),
        ("a.jsonl", b'{"text": "cat"}\n{"text": 5}', r"a\.jsonl, line 2, has no text"),
        ("a.jsonl", b'{"text": "cat"}\n{"te', "line 2, is not JSON"),
        ("a.txt", "cat".encode("utf-16"), r"a\.txt cannot be read.*UTF-8"),
        ("a.tsv", b'id\ttext\n1\t"the cat\n2\tdog\n', "Check its quotes"),
        ("a.txt", b"\n \n", "gives no samples"),
    ],
)
def test_a_bad_text_file_is_named(tokenizer, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        samples(text_model(), tmp_path, name)


def test_pictures_of_every_kind_give_the_processors_own_tensors(transformers, tmp_path):
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 12}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder := tmp_path / "photos" / "cats").mkdir(parents=True)
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 30, 3), np.uint8))
    (exif := Image.Exif())[0x0112] = 6
    upright.rotate(90, expand=True).save(folder / "a turned.PNG", exif=exif)
    upright.convert("L").save(folder / "b grey.png")
    upright.convert("RGBA").save(folder / "c alpha.png")
    Image.fromarray(np.uint16(upright.convert("L")) * 257).save(folder / "c deep.png")
    (folder / "labels.txt").write_text("cat")
    proto = parse("(float[N,3,8,12] image) => (float[N,3,8,12] y) { y = Relu(image) }")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    pictures = [upright, upright.convert("L").convert("RGB"), upright, upright.convert("L").convert("RGB")]
    found = samples(proto, tmp_path, "photos")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit", "id2label": {0: "dogs", 1: "cats"}}))
    by_folder = samples(proto, tmp_path, "photos", accuracy={"outputs": {"y": {"accuracy_drop": 0}}}).truths
    assert [labels.tolist() for one in by_folder.values() for labels in one.values()] == [[1]] * 4
    assert_same(found, [{"image": processor([one], return_tensors="np")["pixel_values"]} for one in pictures])
    assert "cats/labels.txt" in found.notes[0]
    (folder / "d cut.png").write_bytes((folder / "c alpha.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"d cut\.png is no picture"):
        samples(proto, tmp_path, "photos")
    (folder / "e.wav").touch()
    with pytest.raises(InputError, match="one kind of data"):
        samples(proto, tmp_path, "photos")


def write_wave(path, channels, rate):
    with wave.open(str(path), "wb") as stream:
        stream.setparams((len(channels), 2, rate, 0, "NONE", ""))
        stream.writeframes(np.int16(np.round(np.transpose(channels) * 2**15)).tobytes())


def tone(rate):
    return np.round(np.sin(np.arange(rate // 2) * 2 * np.pi * 440 / rate) * 2**13) / 2**15


@pytest.mark.parametrize(
    ("extractor", "name", "dims"),
    [("Wav2Vec2FeatureExtractor", "input_values", "N,T"), ("WhisperFeatureExtractor", "input_features", "N,80,3000")],
)
def test_recordings_give_the_extractors_own_tensors(transformers, tmp_path, extractor, name, dims):
    (own := getattr(transformers, extractor)()).save_pretrained(tmp_path)
    (folder := tmp_path / "clips").mkdir()
    write_wave(folder / "a.wav", [tone(16000)], 16000)
    write_wave(folder / "b.wav", [2 * tone(44100), 0 * tone(44100)], 44100)
    proto = parse(f"(float[{dims}] {name}) => (float[{dims}] y) {{ y = Relu({name}) }}")
    mono, stereo = (sample[name] for sample in samples(proto, tmp_path, "clips").by_name.values())
    expected = own([np.float32(tone(16000))], sampling_rate=16000, return_tensors="np")[name]
    np.testing.assert_array_equal(mono, expected)
    assert np.abs(stereo - expected).mean() < 0.01
    shutil.copy(tmp_path / "model.onnx", folder / "c.wav")
    with pytest.raises(InputError, match=r"c\.wav is no recording"):
        samples(proto, tmp_path, "clips")


def test_tensors_in_a_folder_come_before_the_pictures_beside_them(tmp_path):
    (folder := tmp_path / "data").mkdir()
    np.savez(folder / "0.npz", x=normal(4))
    Image.new("RGB", (4, 4)).save(folder / "0.png")
    assert list(samples(parse("(float[4] x) => (float[4] y) { y = Relu(x) }"), tmp_path, "data").by_name) == ["0.npz"]


def test_true_labels_come_from_a_column_as_numbers_or_as_the_models_own_names(tokenizer, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "id2label": {0: "Bad", 1: "Good"}}))
    accuracy = {"outputs": {"y": {"accuracy_drop": 0.01, "labels": "mood"}}}
    (tmp_path / "a.jsonl").write_text('{"text": "cat", "mood": 0}\n\n{"text": "dog", "mood": "good"}')
    found = samples(text_model(), tmp_path, "a.jsonl", accuracy=accuracy)
    assert [labels.tolist() for one in found.truths.values() for labels in one.values()] == [[0], [1]]
    (tmp_path / "a.csv").write_text("text,mood\ncat,Godo")
    with pytest.raises(InputError, match=r"line 2\] has the label 'Godo'.*Did you mean 'good'"):
        samples(text_model(), tmp_path, "a.csv", accuracy=accuracy)
