"""The jobs of a batch, from job files, models and folders."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import yaml

from precision_tuner import sizes
from precision_tuner.errors import InputError
from precision_tuner.files import located, written_in
from precision_tuner.graph.source import is_on_hub
from precision_tuner.job import DEFAULT_JOB_FILE, Job, is_job_file

_MODEL_LINE = re.compile(rb"^[^\w\s#]*model\b.*\.onnx", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    location: str  # of a job file or a model
    name: Path  # without a suffix, and below the folder that it was found in


def find_sources(given: Iterable[str | Path], defaults: Path | None = None) -> list[Source]:
    """Each once, in the order given. One that does not exist is a job that fails."""
    found: dict[str, Source] = {}
    for location in (os.fspath(one) for one in given):
        path = Path(location)
        sources = [Source(location, Path(path.stem))] if _may_be_a_source(path, defaults) else []
        if path.is_dir():
            files = _jobs_and_other_models([file for file in _walk(path) if _may_be_a_source(file, defaults)])
            if not files:
                raise InputError(f"{path} holds no job file and no .onnx model. Name another folder.")
            sources = [Source(str(file), file.relative_to(path).with_suffix("")) for file in files]
        for source in sources:
            found.setdefault(_identity(source.location), source)
    return list(found.values())


def _may_be_a_source(file: Path, defaults: Path | None) -> bool:
    """A shell's `*.yaml` and `*.onnx` also match the defaults and our own results."""
    is_defaults = defaults is not None and located(file) == located(defaults)
    return not is_defaults and not file.name.endswith((".policy.yaml", ".typed.onnx"))


def _identity(location: str | Path) -> str:
    """A link to a model is a job of its own, as in the Hugging Face cache."""
    return str(location if is_on_hub(str(location)) else located(Path(location)))


def _jobs_and_other_models(files: list[Path]) -> list[Path]:
    models = [file for file in files if file.suffix.lower() == ".onnx"]
    jobs = {file: named for file in files if (named := _models_of_job(file, models)) is not None}
    taken = {_identity(model) for named in jobs.values() for model in named}
    return sorted([*jobs, *(model for model in models if _identity(model) not in taken)])


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in folders  # whose packages ship models
        folders[:] = [name for name in folders if not name.startswith(".") and not is_environment]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _models_of_job(file: Path, models: list[Path]) -> list[Path] | None:
    """None if it is no job file. A broken job fails, and its model is not tuned to the default goals instead."""
    if not is_job_file(file.name) or not file.is_file() or file.stat().st_size > sizes.DOCUMENT_BYTES:
        return None
    fields, content = None, b""
    with suppress(OSError, yaml.YAMLError, RecursionError):
        fields = yaml.load(content := file.read_bytes(), yaml.BaseLoader)
    model = fields.get("model") if isinstance(fields, dict) else None
    if _is_model(model):
        return [written_in(file.parent, str(model))]
    text, twin = content.replace(b"\0", b""), file.with_suffix(".onnx")  # the text, in any Unicode encoding
    is_broken = not fields and (_MODEL_LINE.search(text) or twin.exists())
    if not (is_broken or file.name == DEFAULT_JOB_FILE or (isinstance(fields, dict) and _is_misspelled(fields))):
        return None
    return [twin, *(one for one in models if one.is_relative_to(file.parent) and os.fsencode(one.name) in text)]


def _is_model(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower().endswith(".onnx")


def _is_misspelled(fields: dict[str, object]) -> bool:
    """Whether it names a model under a key much like `model`, or under any key beside nothing but a job's."""
    keys = [key for key, value in fields.items() if _is_model(value)]
    others = fields.keys() - keys
    is_alike = get_close_matches("model", [key.lower() for key in keys], cutoff=0.8)
    return bool(is_alike or (keys and others and others <= Job.model_fields.keys() - {"model"}))
