"""The files that a job reads."""

from pathlib import Path

from precision_tuner.formats.job import Job
from precision_tuner.formats.locations import is_on_hub
from precision_tuner.graph.load import weight_files_of
from precision_tuner.graph.source import fetch
from precision_tuner.policies.stored import StoredPolicy
from precision_tuner.samples.layout import find_raw, possible_sample_files
from precision_tuner.samples.preprocess import preprocessor_files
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
    return [file for file in dict.fromkeys(files) if file.is_file()]


def scripts_of(job: Job) -> list[Path]:
    loader = [split_script(job.data)[0]] if job.data and is_script(job.data) else []
    return loader + [own.function_file for own in job.accuracy.with_functions.values()]


def policy_inputs(stored: StoredPolicy, job: Job | None = None, *others: str | Path | None) -> list[Path]:
    """What the policy refers to, and what `job` does, with `others`."""
    files = [stored.source, *stored.files.weight_files, *(Path(one) for one in others if one)]
    own = Job(model=str(stored.source), data=stored.recorded_data, preprocessor=stored.recorded_preprocessor)
    return files + [file for one in filter(None, (own, job)) for file in data_and_code(one)]
