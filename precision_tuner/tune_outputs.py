"""The files that `tune` writes, and when an earlier policy is this job's to replace."""

from dataclasses import dataclass
from pathlib import Path

from precision_tuner.accuracy.custom import as_recorded
from precision_tuner.destinations import Destination, identity
from precision_tuner.errors import InputError
from precision_tuner.graph.model import Model
from precision_tuner.job import Job
from precision_tuner.limits import Limits
from precision_tuner.policy import Policy, Status, read_policy
from precision_tuner.policy_files import engine_destination, is_for
from precision_tuner.report.html import report_destination


def tune_destinations(job: Job, policy: Destination, *, with_engine: bool) -> list[Destination]:
    report = [report_destination(job.report, Path(job.model).name)] if job.report else []
    return [policy, *([engine_destination(policy.path)] if with_engine else []), *report]


def earlier_policies(job: Job) -> list[Path]:
    """The one that it starts from is an input, unless it is tuned again in place."""
    return [job.start_from] if job.start_from and identity(job.start_from) != identity(job.policy_path) else []


@dataclass(frozen=True)
class PolicyOwner:
    job: Job
    model: Model
    model_sha256: str
    status: Status
    keeps_edits: bool  # of the policy that the job starts from

    @property
    def destination(self) -> Destination:
        return Destination("-o", self.job.policy_path, self._objection)

    def _objection(self, path: Path) -> str | None:
        try:
            existing = read_policy(path)
        except InputError:
            return "exists, and is not a policy that this release reads"
        if not is_for(existing, path, self.job.model, self.model_sha256):
            return f"is the policy of another model, {existing.model.path}"
        if existing.is_verified and self.status != "verified":
            return f"is a verified policy, and this run would only give a draft ({self.status})"
        is_continued = self.job.start_from is not None and not earlier_policies(self.job)
        if is_continued and existing.is_edited(self.model) and not self.keeps_edits:
            return "holds edits, in rules that no longer fit the model"
        if not is_continued and (existing.is_edited(self.model) or self._may_lose_limits(existing)):
            return f"holds edits or limits that this run would drop. To keep them, add --from {path}"
        return None

    def _may_lose_limits(self, existing: Policy) -> bool:
        """Without a digest, nothing tells limits that were typed in from those of an earlier job."""
        has_digest = existing.evidence is not None and existing.evidence.policy_sha256 is not None
        return not has_digest and existing.gate not in (Limits(), as_recorded(self.job.accuracy))
