"""A batch's sources as jobs, with the shared defaults under each and the options over it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import field_validator

from precision_tuner.batches.find import Source
from precision_tuner.commands.inputs import local_files
from precision_tuner.commands.outputs import require_free
from precision_tuner.commands.settings import load_job
from precision_tuner.commands.tune_outputs import earlier_policies
from precision_tuner.formats.documents import read_document
from precision_tuner.formats.job import Job, path_in_job
from precision_tuner.formats.locations import is_on_hub
from precision_tuner.policies.paths import policy_home
from precision_tuner.system.destinations import Destination, identity
from precision_tuner.system.errors import InputError, TunerError, for_users
from precision_tuner.system.files import located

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
    sources: Iterable[Source], defaults: Path | None, options: dict[str, Any], output: Path | None
) -> Iterator[Planned]:
    """An error in the defaults or the options is raised, and one in a job is kept for its row."""
    shared = read_document(defaults, Defaults) if defaults else Defaults()
    load_job("model.onnx", options)
    for source in sources:
        try:
            job = _job(source, shared, defaults.parent if defaults else Path(), options, output)
            yield Planned(source.location, job)
        except Exception as error:
            yield Planned(source.location, for_users(error))


def kept_apart(planned: list[Planned], own: list[Destination], defaults: Path | None, *, force: bool) -> list[Planned]:
    """A job fails if it would write what another reads or writes. `own` are the batch's outputs.

    Each job checks its own inputs. Another's is a file that it did not write, and so is at risk only with `force`.
    """
    jobs = [one.job for one in planned if isinstance(one.job, Job)]
    inputs = [*filter(None, [defaults]), *(Path(one.name) for one in planned)]
    for job in jobs if force else []:
        with suppress(TunerError, OSError):
            inputs += [*local_files(job.model_copy(update={"start_from": None})), *earlier_policies(job)]
    require_free(own, inputs, force=force)
    taken = {identity(one.path): f"the output of {one.flag}" for one in own}
    taken |= {identity(file): f"the input {file}" for file in inputs}

    def checked(one: Planned) -> Planned:
        for path in filter(None, (one.job.policy_path, one.job.report)) if isinstance(one.job, Job) else ():
            if (other := taken.setdefault(identity(path), mine := f"the output of {one.name}")) != mine:
                remedy = "Give it another `output` or `report`, or use {folder}."
                return Planned(one.name, InputError(f"{path} would overwrite {other}. {remedy}"))
        return one

    return list(map(checked, planned))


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
    policy = output / f"{source.name}.policy.yaml" if output else job.policy_path
    return job.model_copy(update={"output": policy_home(policy)})
