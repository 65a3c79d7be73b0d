"""The path from samples to an explanation, which tune, verify, build and diagnose all take."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from precision_tuner.accuracy.cases import Reference
from precision_tuner.accuracy.reference import make_reference
from precision_tuner.analysis.findings import Findings
from precision_tuner.backends.fp32_engine import Fp32Engine
from precision_tuner.backends.protocol import Backend, Environment
from precision_tuner.diagnosis.explain import Explanation
from precision_tuner.diagnosis.precision import Emulator
from precision_tuner.formats.job import Job
from precision_tuner.formats.locations import is_on_hub
from precision_tuner.formats.plan import Plan
from precision_tuner.formats.policy import Status
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import Model
from precision_tuner.policies.evidence import RunContext
from precision_tuner.policies.paths import relative_to_policy
from precision_tuner.samples.load import Samples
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
    samples: Samples
    backend: Backend
    progress: Progress

    def workers(self, clock: Clock, count: int, *, builds: bool = True) -> closing[Evaluator]:
        """Start them before asking for the reference, since they load meanwhile."""
        return closing(Evaluator(self.backend, self.model, clock, count, self.progress, builds=builds))

    @cached_property
    def reference(self) -> Reference:
        samples, count = self.samples.by_name, len(flat(self.model).nodes)
        self.progress(f"{count} nodes; computing the fp32 reference on {len(samples)} sample(s)")
        stand_in = partial(Fp32Engine, backend=self.backend) if self.backend.builds_engines else None  # for plugins
        return make_reference(self.model, samples, self.profile, self.job.accuracy, stand_in)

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
    def status(self) -> Status:
        return "synthetic" if not self.job.data else "verified" if self.backend.uses_gpu else "emulated"

    def context(self, environment: Environment, policy: Path) -> RunContext:
        data = relative_to_policy(self.job.data, policy) if self.job.data else None
        where, home = (self.backend.name, environment), self.job.preprocessor
        home = relative_to_policy(Path(home), policy) if home and not is_on_hub(home) else home
        return RunContext(
            *where, self.reference, self.status, data, self.samples.sha256, self.job.workspace, home, self.job.column
        )
