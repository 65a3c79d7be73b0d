"""The job that a stored policy is checked against."""

from pathlib import Path
from typing import Any

from precision_tuner.commands.settings import decoder_job, over_task, require_values, with_options
from precision_tuner.formats.job import Job, read_job
from precision_tuner.lowering.types import with_inner_pins
from precision_tuner.policies.stored import PluginPaths, StoredPolicy
from precision_tuner.policies.warm_start import user_constraints
from precision_tuner.samples.script import is_script
from precision_tuner.system.errors import InputError


def job_for(
    stored: StoredPolicy, job_file: str | Path | None, data: str | Path | None, plugins: PluginPaths, **tolerances: Any
) -> Job:
    """What to check against: the policy's own record, unless a job file or an option says otherwise."""
    require_values(job=job_file)
    job = read_job(Path(job_file)) if job_file else Job(model=str(stored.source))
    if stored.recorded_job.encoder and job.decoder:  # the job of the whole pair, whose outputs are the encoder's
        job = decoder_job(job).model_copy(update={"encoder": None})
    job = over_task(with_options(job, {"data": data} | tolerances), stored.model, (stored.document, stored.path))
    _require_rules(stored, job)
    data, plugins = data_for(stored, job.data), stored.plugins_from(plugins or job.plugins)
    return job.model_copy(update={"model": stored.recorded_job.model, "data": data, "plugins": plugins})


def data_for(stored: StoredPolicy, given: Path | None) -> Path:
    samples = given or stored.recorded_job.data
    if samples and not given and is_script(samples):
        raise InputError(
            f"The samples of {stored.path} come from the script {samples}, and a policy never runs code. If you trust"
            " it, name it with --data, or in a job for --job."
        )
    if samples is None or not (given or samples.exists()):
        where = f"The samples are not at {samples}" if samples else f"{stored.path} names no samples"
        raise InputError(f"{where}, so nothing can be checked. Give them with --data, or build with --unchecked.")
    return samples


def _require_rules(stored: StoredPolicy, job: Job) -> None:
    constraints, plan = user_constraints(job.model_copy(update={"start_from": None}), stored.model), stored.plan
    whole = with_inner_pins(stored.model, plan)
    broken = {name for name in constraints.always_fp32.nodes if whole.precision_of(name) != "fp32"}
    if broken := broken | (constraints.never_int8 & plan.quantized):
        raise InputError(f"{stored.path} breaks the job's always_fp32 or never_int8 at {min(broken)!r}. Tune again.")
