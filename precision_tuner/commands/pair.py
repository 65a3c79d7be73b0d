"""What an encoder and its decoder need of each other: a judge for the one, and samples for the other."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.accuracy.transcripts import DecoderTranscriber, EncoderTranscriber, Greedy, Transcriber
from precision_tuner.backends.protocol import Backend
from precision_tuner.backends.select import backend_named
from precision_tuner.backends.worker import Worker
from precision_tuner.commands.settings import decoder_job, stated_profile
from precision_tuner.commands.stored_job import data_for
from precision_tuner.exports.measured import why_unverified
from precision_tuner.formats.job import Job
from precision_tuner.formats.limits import TranscriptLimits
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.decoder import Decoder, is_logits
from precision_tuner.graph.load import load_model
from precision_tuner.graph.model import Model, Tensors
from precision_tuner.graph.pair import Handover
from precision_tuner.graph.source import fetch
from precision_tuner.policies.stored import StoredPolicy
from precision_tuner.samples.load import Samples, load_samples
from precision_tuner.samples.shapes import Profile, settle_profile
from precision_tuner.samples.vocabulary import Vocabulary
from precision_tuner.system.child_process import ChildError
from precision_tuner.system.errors import InputError, MachineError


def transcriber_for(job: Job, model: Model, encoder: "Encoder | None") -> Transcriber | None:
    if (limits := job.accuracy.transcripts) is None:
        return None
    vocabulary = Vocabulary.of(encoder.job if encoder else job)
    if encoder:
        if job.accuracy.rollout:
            raise InputError("A decoder that follows an encoder is judged by its transcripts. Remove its rollout.")
        decoder = encoder.handover.decoder
        return DecoderTranscriber(decoder.logits, limits, vocabulary, _greedy(decoder, vocabulary, limits))
    if job.decoder:
        judge, files = load_model(fetch(decoder_job(job).model), model.files.folder)
        handover = Handover.between(model, judge)
        greedy, identity = _greedy(handover.decoder, vocabulary, limits), (files.sha256, files.weights_sha256)
        return EncoderTranscriber(handover.source, limits, vocabulary, greedy, handover, judge, identity)
    if not (logits := list(filter(is_logits, model.outputs))):
        raise InputError("Transcripts need an output called logits. For an encoder, name its decoder with --decoder.")
    return Transcriber(logits[0], limits, vocabulary)


def _greedy(decoder: Decoder, vocabulary: Vocabulary, limits: TranscriptLimits) -> Greedy:
    return Greedy(decoder, vocabulary.prompt(limits.prompt), vocabulary.end, limits.max_tokens)


@dataclass
class Encoder:
    """The tuned encoder in front of a decoder."""

    stored: StoredPolicy
    job: Job
    handover: Handover

    @classmethod
    def before(cls, decoder: Model, job: Job) -> "Encoder":
        assert job.encoder is not None
        stored = StoredPolicy.open(job.encoder, decoder.files.folder)
        stated = {key: one for key in ("preprocessor", "column") if (one := getattr(job, key))}
        stated |= {"data": data_for(stored, job.data), "plugins": stored.plugins_from(job.plugins)}
        own = stored.recorded_job.model_copy(update=stated)
        return cls(stored, own, Handover.between(stored.model, decoder))

    @cached_property
    def _own_samples(self) -> Samples:
        return load_samples(self.stored.model, self.job, self._stated)

    @property
    def _stated(self) -> Profile:
        return stated_profile(self.job, self.stored.model, self.stored.stated_profile)

    def samples(self, start: int, backend: Backend, engine: Path | None) -> Samples:
        """The decoder's first steps after this encoder on that back end or `engine`, and after it in fp32."""
        own, handover, exact = self._own_samples, self.handover, Fp32Runner(self.stored.model)
        encoded, first, truths = self._encoded(backend, engine), {}, {}
        for (name, inputs), results in zip(own.by_name.items(), encoded, strict=True):
            first[name] = handover.first_inputs(inputs, results, start)
            truths[name] = {handover.states: exact.run(inputs)[handover.source]}
        return replace(own, by_name=first, truths=truths)

    def _encoded(self, backend: Backend, engine: Path | None) -> list[Tensors]:
        """On the back end that it was tuned for, and by the engine that was measured if that is at hand."""
        stored, recorded, samples = self.stored, self.stored.evidence.backend, self._own_samples.by_name
        if backend.uses_gpu and recorded in {"tensorrt", "onnxruntime"} - {backend.name}:
            backend = backend_named(recorded, "", stored.builder_settings(self.job.plugins))
        if backend.builds_engines and not engine and stored.has_its_engine and not why_unverified(stored):
            engine = stored.measured_engine
        profile = settle_profile(stored.model.inputs, self._stated, samples)
        arguments = (stored.model, stored.plan, profile, engine, list(samples.values()), self.handover.source)
        with closing(Worker(backend, builds=not engine)) as worker:
            try:
                return worker.call_in_turn(self.job.build_time_limit, _encode, *arguments)
            except ChildError as error:
                raise MachineError(f"The encoder of {stored.path} could not be run: {error}. Tune it again.") from error


def _encode(
    backend: Backend, model: Model, plan: Plan, profile: Profile, engine: Path | None, samples: list[Tensors], name: str
) -> list[Tensors]:
    runner = backend.load(engine or backend.build(model, plan, profile), plan)
    return [{name: runner.run(inputs)[name]} for inputs in samples]
