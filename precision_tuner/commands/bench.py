"""The path from samples to an explanation, which tune, verify, build and diagnose all take."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from precision_tuner.accuracy.cases import Reference
from precision_tuner.accuracy.reference import make_reference
from precision_tuner.accuracy.transcripts import DecoderTranscriber, Transcriber
from precision_tuner.analysis.findings import Findings
from precision_tuner.backends.fp32_engine import Fp32Engine
from precision_tuner.backends.protocol import Backend, Environment
from precision_tuner.commands.pair import Encoder, transcriber_for
from precision_tuner.commands.settings import decoder_job
from precision_tuner.diagnosis.explain import Explanation
from precision_tuner.diagnosis.precision import Emulator
from precision_tuner.formats.job import Job
from precision_tuner.formats.plan import Plan
from precision_tuner.formats.policy import Status
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import Model
from precision_tuner.policies.evidence import RunContext
from precision_tuner.policies.paths import location_in_policy
from precision_tuner.samples.load import Samples, load_samples
from precision_tuner.samples.shapes import Profile
from precision_tuner.trials.clock import Clock
from precision_tuner.trials.evaluator import Evaluator, Progress
from precision_tuner.trials.trial import Trial


@dataclass
class Bench:
    """A model with its samples on a back end. Each part is made when it is first used."""

    job: Job
    model: Model
    profile: Profile
    backend: Backend
    progress: Progress
    encoder_engine: Path | None = None  # for a decoder, in place of the one that its encoder's policy records

    @cached_property
    def _encoder(self) -> Encoder | None:
        return Encoder.before(self.model, self.job) if self.job.encoder else None

    @cached_property
    def _transcriber(self) -> Transcriber | None:
        return transcriber_for(self.job, self.model, self._encoder)

    @cached_property
    def samples(self) -> Samples:
        if self._encoder and isinstance(self._transcriber, DecoderTranscriber):
            self.progress(f"running the encoder of {self.job.encoder}")
            return self._encoder.samples(self._transcriber.greedy.prompt[0], self.backend, self.encoder_engine)
        return load_samples(self.model, self.job, self.profile)

    def workers(self, clock: Clock, count: int, *, builds: bool = True) -> closing[Evaluator]:
        """Start them before asking for the reference, since they load meanwhile."""
        return closing(Evaluator(self.backend, self.model, clock, count, self.progress, builds=builds))

    @cached_property
    def reference(self) -> Reference:
        samples, count = self.samples.by_name, len(flat(self.model).nodes)
        self.progress(f"{count} nodes; computing the fp32 reference on {len(samples)} sample(s)")
        stand_in = partial(Fp32Engine, backend=self.backend) if self.backend.builds_engines else None  # for plugins
        return make_reference(
            self.model, samples, self.profile, self.job.accuracy, stand_in, self.samples.truths, self._transcriber
        )

    @cached_property
    def emulator(self) -> Emulator:
        return Emulator(self.model, self.reference, self.backend, self.progress)

    def explain(self, trials: Iterable[Trial], evaluator: Evaluator | None = None) -> Explanation:
        """With an `evaluator` on a GPU, a fault of the engine is narrowed down."""
        return Explanation(self.emulator, trials, evaluator if self.backend.uses_gpu else None)

    def cautions(self, plan: Plan) -> list[str]:
        """About the branches and loops that the samples leave unchecked."""
        return list(Findings.of(self.model, self.reference, []).coverage.cautions(plan))

    @property
    def data(self) -> Path | None:
        return self._encoder.job.data if self._encoder else self.job.data

    @property
    def status(self) -> Status:
        return "synthetic" if not self.data else "verified" if self.backend.uses_gpu else "emulated"

    def context(self, environment: Environment, policy: Path) -> RunContext:
        job = self.job
        places = (self.data, job.preprocessor, job.decoder and decoder_job(job).model, job.encoder)
        data, home, decoder, encoder = (location_in_policy(str(one), policy) if one else None for one in places)
        made = (self.reference, self.status, data, self.samples.sha256, job.workspace)
        return RunContext(self.backend.name, environment, *made, home, job.column, decoder, encoder)
