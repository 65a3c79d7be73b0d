"""A batch's sources as jobs, with the shared defaults under each and the options over it."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import field_validator

from precision_tuner.batches.find import Source
from precision_tuner.documents import read_document
from precision_tuner.errors import InputError, TunerError, for_users
from precision_tuner.files import located
from precision_tuner.graph.source import is_on_hub, resolve_source
from precision_tuner.job import Job, load_job, path_in_job
from precision_tuner.policy import read_policy

_PLACEHOLDER = re.compile(r"\{(name|folder)\}")
_PATH_OPTIONS = ("data", "report", "start_from")


class Defaults(Job):
    model: str = ""

    @field_validator("model", "output")
    @classmethod
    def _is_not_shared(cls, value: object) -> None:
        raise ValueError("this differs from job to job. Remove it from the defaults")


@dataclass(frozen=True)
class Planned:
    name: str  # in logs and in the summary
    job: Job | TunerError


def plan_jobs(
    sources: Iterable[Source],
    defaults: Path | None,
    options: dict[str, Any],
    output: Path | None,
    *,
    force: bool = False,
) -> Iterator[Planned]:
    """An error in the defaults or the options is raised, and one in a job is kept for its row."""
    shared = read_document(defaults, Defaults) if defaults else Defaults()
    load_job("model.onnx", options)
    writers: dict[Path, str] = {}
    for source in sources:
        try:
            job = _job(source, shared, defaults.parent if defaults else Path(), options, output)
            if output and not force:
                _require_no_other_policy(job)
            for path in filter(None, (job.policy_path, job.report)):
                if (other := writers.setdefault(located(path), source.location)) != source.location:
                    raise InputError(
                        f"{other} writes {path} too. Give one another `output` or `report`, or use {{folder}}."
                    )
        except Exception as error:
            yield Planned(source.location, for_users(error))
        else:
            yield Planned(source.location, job)


def _require_no_other_policy(job: Job) -> None:
    """A name in the folder for policies may have been given to another model by another batch."""
    try:
        owner = resolve_source(read_policy(job.policy_path).model.path, job.policy_path.parent)
    except InputError:
        return
    if not is_on_hub(owner) and Path(owner).exists() and located(Path(owner)) != located(Path(job.model)):
        raise InputError(
            f"{job.policy_path} is the policy of {located(Path(owner))}. Choose another -o, or pass --force."
        )


def _job(source: Source, shared: Job, base: Path, options: dict[str, Any], output: Path | None) -> Job:
    path = Path(source.location)
    if path.is_dir():
        raise InputError(f"The folder {path} cannot be read. Check its permissions, or name the others.")
    if not path.suffix and not path.exists():
        raise InputError(f"There is no folder or file at {path}. Correct the name.")
    values = {"name": path.stem, "folder": str(Path.cwd() if is_on_hub(source.location) else located(path).parent)}

    def filled(template: str | Path) -> Path:
        return Path(_PLACEHOLDER.sub(lambda match: values[match[1]], os.fspath(template)))

    own = options | {key: filled(options[key]) for key in _PATH_OPTIONS if options.get(key)}
    job = load_job(source.location, own, shared.relocated(lambda template: path_in_job(base, filled(template))))
    return job.model_copy(update={"output": output / f"{source.name}.policy.yaml" if output else job.policy_path})
