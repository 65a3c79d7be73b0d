"""Transcripts, of one model and of an encoder with its decoder."""

import json

import numpy as np
import onnx
import pytest
import yaml
from graphs import Example, normal, parse
from scripted import ScriptedTensorRT

from precision_tuner import InputError, batch, tune, verify
from precision_tuner.accuracy.checks import pooled
from precision_tuner.accuracy.transcripts import Transcriber, Transcript
from precision_tuner.formats.limits import TranscriptLimits
from precision_tuner.samples.vocabulary import Vocabulary

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")
WORDS = ["<s>", "</s>", "cat", "dog", "The", "the", "sat,", "sat", "ran", "far", "up", "on"]
NORM = "square = Mul(x, x)  variance = ReduceMean<axes=[-1]>(square)  root = Sqrt(variance)  unit = Div(x, root)"
ENCODER = Example(  # the squares of some frames overflow fp16
    parse(
        f"(float[B,4,64] x) => (float[B,4,64] last_hidden_state) {{ {NORM}  last_hidden_state = MatMul(unit, w) }}",
        w=normal(64, 64, seed=1, scale=0.125),
    ),
    lambda seed: {"x": normal(2, 4, 64, seed=seed, scale=110)},
)
DECODER = parse(
    """(int64[B,S] input_ids, float[B,4,64] encoder_hidden_states, float[B,P,64] "past.0.key")
    => (float[B,S,12] logits, float[B,T,64] "present.0.key") {
        new = Gather(table, input_ids)  "present.0.key" = Concat<axis=1>("past.0.key", new)
        state = ReduceMean<axes=[1]>("present.0.key")  heard = ReduceMean<axes=[1]>(encoder_hidden_states)
        both = Add(state, new)  mixed = Mul(both, heard)  logits = MatMul(mixed, head) }""",
    table=normal(12, 64, seed=2),
    head=normal(64, 12, seed=3),
)
OPTIONS = {"task": "speech", "precisions": "fp16", "accuracy": {"transcripts": {"max_tokens": 6}}}


@pytest.fixture
def folder(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<s>"))
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": 0}))
    ENCODER.save(tmp_path)
    onnx.save(DECODER, tmp_path / "decoder.onnx")
    return tmp_path


def tune_pair(folder, **options):
    given = {"data": folder / "samples", "decoder": folder / "decoder.onnx", "backend": "emulate"}
    return tune(folder / "model.onnx", **OPTIONS | given | options)


def failed_rules(trial):
    return {check.rule for checks in trial.checks.values() for check in checks if not check.passes}


def test_one_job_gives_each_model_its_policy_and_verify_checks_the_pair(folder):
    result = tune_pair(folder)
    assert "word_error_rate" in failed_rules(result.outcome.trials[0])
    assert result.passed
    assert [one.written[0].name for one in (result, result.decoder)] == ["model.policy.yaml", "decoder.policy.yaml"]
    assert result.decoder.policy.evidence.shapes["past.0.key"]["max"] == "2x5x64"
    both = verify(result.decoder.written[0], backend="emulate")
    assert (both.passed, both.changes) == (True, [])
    assert any("verify its policy" in note for note in verify(result.written[0], backend="emulate").notes)

    policy = result.written[0]
    policy.write_text(yaml.safe_dump(yaml.safe_load(policy.read_text()) | {"precision": {"default": "fp16"}}))
    failures = verify(result.decoder.written[0], backend="emulate").failures
    assert any(failure.startswith("encoder: ") for failure in failures)
    assert any(failure.startswith("logits: the transcripts have") for failure in failures)


def test_the_decoder_is_fed_by_the_engine_that_was_measured(folder):
    result = tune_pair(folder, backend=ScriptedTensorRT())
    assert result.decoder.policy.is_verified
    engines = [one.written[1] for one in (result, result.decoder)]
    assert verify(result.decoder.written[0], backend=ScriptedTensorRT(), engine=engines[1]).passed
    promoted = verify(result.decoder.written[0], backend=ScriptedTensorRT(), promote=True)
    assert set(engines) < set(promoted.written)
    failing = verify(result.decoder.written[0], backend=ScriptedTensorRT(), promote=True, atol=1e-9, rtol=1e-9)
    assert (failing.passed, failing.written) == (False, [])

    other = onnx.load(engines[0])
    weights = next(tensor for tensor in other.graph.initializer if list(tensor.dims) == [64, 64])
    weights.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weights), weights.name))
    engines[0].write_bytes(other.SerializeToString())
    failures = verify(result.decoder.written[0], backend=ScriptedTensorRT(), engine=engines[1]).failures
    assert any(failure.startswith("logits: the transcripts have") for failure in failures)


def test_the_decoder_may_have_a_job_of_its_own_or_be_tuned_alone(folder):
    (folder / "own.yaml").write_text("model: decoder.onnx\nprecisions: fp32\naccuracy: {transcripts: {max_tokens: 5}}")
    (job := folder / "tune.yaml").write_text(
        "model: model.onnx\ndecoder: own.yaml\ndata: samples\ntask: speech\nprecisions: fp16\n"
        "accuracy: {transcripts: {max_tokens: 4, prompt: [0, 2]}}"
    )
    (outcome,) = batch([job], backend="emulate").jobs
    assert outcome.message.endswith("; decoder: fp32")
    assert [path.name for path in outcome.written] == ["tune.policy.yaml", "own.policy.yaml"]
    assert verify(outcome.written[1], backend="emulate", job=job).changes == []
    assert yaml.safe_load(outcome.written[1].read_text())["accuracy"]["transcripts"]["prompt"] == [0, 2]
    alone = tune(
        folder / "decoder.onnx", encoder=outcome.written[0], backend="emulate", precisions="fp16", task="speech"
    )
    assert (alone.policy.gate.transcripts.max_tokens, alone.policy.gate.transcripts.prompt) == (4, [0, 2])
    with pytest.raises(InputError, match="no output 'typo'"):  # so a tolerance reaches the decoder
        verify(alone.written[0], backend="emulate", job=job, atol="typo:1e-9")
    assert (alone.policy.evidence.data.path, alone.policy.evidence.data.encoder) == ("samples", "tune.policy.yaml")


def test_a_decoder_that_cannot_be_tuned_leaves_the_encoders_policy_and_names_the_way_on(folder):
    (folder / "own.yaml").write_text("model: decoder.onnx\nalways_fp32: [nothing]")
    with pytest.raises(InputError, match=r"encoder has its policy.*own\.yaml --encoder .*model\.policy\.yaml --task"):
        tune_pair(folder, decoder=folder / "own.yaml")
    assert (folder / "model.policy.yaml").exists()


def test_no_file_of_either_half_is_lost_and_that_is_known_before_any_work(folder):
    for name in ("decoder.onnx", "tokenizer.json", "decoder.policy.yaml"):
        with pytest.raises(InputError, match="would overwrite"):
            tune_pair(folder, output=folder / name, force=True)
    (folder / "decoder.policy.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"decoder\.policy\.yaml exists"):
        tune_pair(folder)
    assert not (folder / "model.policy.yaml").exists()


@pytest.mark.parametrize(
    ("missing", "options", "message"),
    [
        ("generation_config.json", {}, r"generation_config\.json.*accuracy\.transcripts\.prompt"),
        (None, {"decoder": None}, "--decoder for an encoder"),
        (None, {"accuracy": {"transcripts": {"prompt": [0, 2], "max_tokens": 2}}}, "no token to choose"),
        (None, {"data": None}, "Give real ones with --data"),
        (None, {"encoder": "other.policy.yaml"}, "either a `decoder` or an `encoder`"),
    ],
)
def test_what_a_pair_lacks_is_named(folder, missing, options, message):
    (folder / str(missing)).unlink(missing_ok=True)
    with pytest.raises(InputError, match=message):
        tune_pair(folder, **options)


def word_error_rate(folder, right, got, **limits):
    vocabulary = Vocabulary(str(folder))
    expected = tuple(Transcript(tuple(row), vocabulary.words(tuple(row))) for row in right.tolist())
    part = Transcriber("y", TranscriptLimits(**limits), vocabulary).check(expected, {}, {"y": np.eye(12)[got]}, None)
    return pooled({"one": [part]})["one"][0].error


def test_the_word_error_rate_is_jiwers(folder):
    import jiwer

    random = np.random.default_rng(0)
    right = random.integers(0, 12, (6, 30))
    got = np.where(random.random(right.shape) < 0.3, random.integers(0, 12, right.shape), right)
    texts = [[" ".join(WORDS[token] for token in row if token > 1) for row in side] for side in (right, got)]
    assert word_error_rate(folder, right, got, verbatim=True) == pytest.approx(jiwer.wer(*texts))
    spoken = list(map(jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()]), texts))
    assert word_error_rate(folder, right, got) == pytest.approx(jiwer.wer(*spoken))
    assert 0 < jiwer.wer(*spoken) < jiwer.wer(*texts)


def test_a_ctc_model_is_judged_by_the_words_of_its_own_tokenizer(tmp_path):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", "L", "O", "E"]
    (tmp_path / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Wav2Vec2CTCTokenizer"}))
    assert Vocabulary(str(tmp_path)).words((5, 5, 0, 5, 6, 6, 4, 0, 7)) == ("LLO", "E")
    proto = parse(
        f"(float[B,20,64] x) => (float[B,20,8] logits) {{ {NORM}  logits = MatMul(unit, w) }}", w=normal(64, 8, seed=1)
    )
    model, data = Example(proto, lambda seed: {"x": normal(1, 20, 64, seed=seed, scale=110)}).save(tmp_path)
    result = tune(model, data=data, task="speech", backend="emulate", precisions="fp16")
    assert "word_error_rate" in failed_rules(result.outcome.trials[0])
    assert "logits" not in result.outcome.winner.plan.pinned
