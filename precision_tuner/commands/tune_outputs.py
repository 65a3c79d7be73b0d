"""The files that `tune` writes, and when an earlier policy is this job's to replace."""

from dataclasses import dataclass, replace
from pathlib import Path

from precision_tuner.accuracy.custom import as_recorded
from precision_tuner.commands.settings import decoder_job
from precision_tuner.formats.job import Job
from precision_tuner.formats.limits import Limits
from precision_tuner.formats.policy import Policy, Status, read_policy
from precision_tuner.graph.load import ModelFiles, load_model
from precision_tuner.graph.model import Model
from precision_tuner.graph.source import fetch
from precision_tuner.policies.paths import engine_destination, is_for
from precision_tuner.policies.rules import is_edited
from precision_tuner.reports.html import report_destination
from precision_tuner.system.destinations import Destination, identity
from precision_tuner.system.errors import InputError


def tune_destinations(job: Job, policy: Destination, *, with_engine: bool) -> list[Destination]:
    report = [report_destination(job.report, job.model)] if job.report else []
    return [policy, *([engine_destination(policy.path)] if with_engine else []), *report]


def decoder_destinations(job: Job, folder: Path, status: Status) -> list[Destination]:
    """Checked before its encoder is tuned. Its own run checks again, and also minds the edits that it starts from."""
    if not job.decoder:
        return []
    own = decoder_job(job)
    owner = PolicyOwner(own, *load_model(fetch(own.model), folder), status, keeps_edits=True)
    found = tune_destinations(own, owner.destination, with_engine=status == "verified")
    return [replace(one, flag="the decoder's job") for one in found]


def earlier_policies(job: Job) -> list[Path]:
    """The one that it starts from is an input, unless it is tuned again in place."""
    return [job.start_from] if job.start_from and not is_in_place(job) else []


def is_in_place(job: Job) -> bool:
    return job.start_from is not None and identity(job.start_from) == identity(job.policy_path)


@dataclass(frozen=True)
class PolicyOwner:
    job: Job
    model: Model
    files: ModelFiles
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
        if not is_for(existing, path, self.job.model, self.files):
            return f"is the policy of another model, {existing.model.path}"
        if existing.is_verified and self.status != "verified":
            return f"is a verified policy, and this run would only give a draft ({self.status})"
        is_continued = is_in_place(self.job)
        if is_continued and is_edited(existing, self.model) and not self.keeps_edits:
            return "holds edits, in rules that do not fit this model or these --precisions"
        if not is_continued and (is_edited(existing, self.model) or self._may_lose_limits(existing)):
            return f"holds edits or limits that this run would drop. To keep them, add --from {path}"
        return None

    def _may_lose_limits(self, existing: Policy) -> bool:
        """Without a digest, nothing tells limits that were typed in from those of an earlier job."""
        evidence = existing.evidence
        if evidence is None or evidence.policy_sha256:
            return False
        loses_target = bool(evidence.latency and evidence.latency.target_ms and not self.job.target_latency)
        return loses_target or existing.gate not in (Limits(), as_recorded(self.job.accuracy))
