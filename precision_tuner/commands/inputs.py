"""The files that a job reads."""

from pathlib import Path

from precision_tuner.commands.settings import decoder_job
from precision_tuner.formats.job import Job
from precision_tuner.formats.locations import is_on_hub
from precision_tuner.formats.policy import read_policy
from precision_tuner.graph.load import weight_files_of
from precision_tuner.graph.source import fetch
from precision_tuner.policies.paths import engine_path
from precision_tuner.policies.stored import StoredPolicy, recorded_job
from precision_tuner.samples.layout import find_raw, possible_sample_files
from precision_tuner.samples.pretrained import preprocessor_files
from precision_tuner.samples.script import is_script, split_script
from precision_tuner.system.files import located
from precision_tuner.system.user_scripts import with_neighbours


def input_files(job: Job) -> list[Path]:
    return (_model_files(job) if is_on_hub(job.model) else []) + local_files(job)


def _model_files(job: Job) -> list[Path]:
    model = fetch(job.model)
    weights = [located(model).parent / file.relative_to(model.parent) for file in weight_files_of(model)]
    return [located(model), *weights]


def local_files(job: Job) -> list[Path]:
    """Those that exist, as absolute paths."""
    files = [] if is_on_hub(job.model) else _model_files(job)
    files += [located(job.start_from)] if job.start_from and job.start_from.is_file() else []
    return list(dict.fromkeys([*files, *data_and_code(job)]))


def data_and_code(job: Job) -> list[Path]:
    """What a script reads is not known, apart from the modules beside it."""
    files = list(map(located, job.plugins))
    files += [file for script in scripts_of(job) for file in with_neighbours(located(script))]
    if job.data and not is_script(job.data):
        raw_files = find_raw(located(job.data))[0]
        files += (
            [*raw_files, *map(located, preprocessor_files(job))]
            if raw_files
            else possible_sample_files(located(job.data))
        )
    return [file for file in dict.fromkeys([*files, *_other_half(job)]) if file.is_file()]


def _other_half(job: Job) -> list[Path]:
    """Of a pair, with the files that turn its tokens into words."""
    files = list(map(located, preprocessor_files(job))) if job.accuracy.transcripts else []
    if job.decoder:
        own = decoder_job(job).model_copy(update={"data": None, "encoder": None, "start_from": None})
        files += [located(Path(job.decoder)), *local_files(own)]
    if job.encoder and job.encoder.is_file():
        files += [located(job.encoder), located(engine_path(job.encoder))]
        files += local_files(recorded_job(read_policy(job.encoder), job.encoder).model_copy(update={"encoder": None}))
    return files


def scripts_of(job: Job) -> list[Path]:
    loader = [split_script(job.data)[0]] if job.data and is_script(job.data) else []
    return loader + [own.function_file for own in job.accuracy.with_functions.values()]


def policy_inputs(stored: StoredPolicy, job: Job | None = None, *others: str | Path | None) -> list[Path]:
    """What the policy refers to, and what `job` does, with `others`."""
    files = [stored.source, *stored.files.weight_files, *(Path(one) for one in others if one)]
    return files + [file for one in filter(None, (stored.recorded_job, job)) for file in data_and_code(one)]
