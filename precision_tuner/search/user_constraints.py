"""What the job says about particular nodes: the user's own rules, and a policy to start from."""

from dataclasses import asdict, dataclass

from precision_tuner.formats.job import Job
from precision_tuner.formats.plan import Edit, PinGroup
from precision_tuner.search.choice import Goal
from precision_tuner.system.files import digest_of
from precision_tuner.trials.trial import Candidate


@dataclass(frozen=True)
class UserConstraints:
    always_fp32: PinGroup
    never_int8: frozenset[str]
    warm_start: Candidate | None
    notes: list[str]
    forbids_tf32: bool  # which is one switch for a whole engine
    kept: tuple[PinGroup, ...] = ()  # the pins of an edited policy that the job starts from
    keeps_edits: bool = False
    boundary: frozenset[Edit] = frozenset()  # for every candidate


def search_digest(job: Job, constraints: UserConstraints) -> str:
    """Of what decides which trials are tried, beside the study's own key."""
    warm_start = constraints.warm_start and constraints.warm_start.plan.fingerprint()
    steering = job.model_dump(include={"precisions", "always_fp32", "never_int8", "max_trials", "baselines"})
    goal = asdict(Goal.of(job)) | {"objective": Goal.of(job).objective.name}
    steering["boundary"] = sorted((edit.key, edit.target) for edit in constraints.boundary)
    return digest_of(goal, steering, warm_start, constraints.keeps_edits, bool(job.data))[:16]
