"""The jobs of a batch, from job files, models and folders."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

import yaml

from precision_tuner.formats.job import DEFAULT_JOB_FILES, EXPORT_SUFFIXES, Job, is_job_file, path_in_job
from precision_tuner.formats.locations import is_on_hub
from precision_tuner.system import size_limits
from precision_tuner.system.errors import InputError
from precision_tuner.system.files import located

_MODEL_LINE = re.compile(rb"^[^\w\s#]*model\b.*\.onnx", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    location: str  # of a job file or a model, or of a folder that cannot be read
    name: Path  # without a suffix, and below the folder that it was found in


def find_sources(given: Iterable[str | Path], defaults: Path | None = None) -> list[Source]:
    """Each once, in the order given. One that does not exist is a job that fails."""
    found: dict[str, Source] = {}
    for location in (os.fspath(one) for one in given):
        path = Path(location)
        sources = [Source(location, Path(path.stem))] if _may_be_a_source(path, defaults) else []
        if path.is_dir():
            unreadable: list[Path] = []
            files = [file for file in _walk(path, unreadable) if _may_be_a_source(file, defaults)]
            sources = [Source(str(folder), Path(folder.name)) for folder in unreadable]
            sources += [Source(str(file), file.relative_to(path).with_suffix("")) for file in _jobs_and_models(files)]
            if not sources:
                raise InputError(f"{path} holds no job file and no .onnx model. Name another folder.")
        for source in sources:
            found.setdefault(_identity(source.location), source)
    return _named_apart(found)


def _may_be_a_source(file: Path, defaults: Path | None) -> bool:
    """A shell's `*.yaml` and `*.onnx` also match the defaults and our own results."""
    is_defaults = defaults is not None and located(file) == located(defaults)
    return not is_defaults and not file.name.endswith((".policy.yaml", *EXPORT_SUFFIXES))


def _identity(location: str | Path) -> str:
    """A link to a model is a job of its own, as in the Hugging Face cache."""
    return str(location if is_on_hub(str(location)) else located(Path(location)))


def _named_apart(sources: dict[str, Source]) -> list[Source]:
    """Those of one name get the folders that tell them apart."""
    folders: dict[Path, list[Path]] = {}
    for identity, source in sources.items():
        folders.setdefault(source.name, []).append(Path("/", identity).parent)
    shared = {name: os.path.commonpath(parents) for name, parents in folders.items()}

    def renamed(identity: str, source: Source) -> Source:
        own = Path("/", identity).parent.relative_to(shared[source.name])
        return replace(source, name=own / source.name.name) if own.parts else source

    return [renamed(*entry) for entry in sources.items()]


def _walk(folder: Path, unreadable: list[Path]) -> Iterator[Path]:
    seen = set()
    walk = os.walk(folder, onerror=lambda error: unreadable.append(Path(error.filename)), followlinks=True)
    for parent, folders, names in walk:
        is_environment = "pyvenv.cfg" in names or "conda-meta" in folders  # whose packages ship models
        if is_environment or os.path.realpath(parent) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "lost+found")
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _jobs_and_models(files: list[Path]) -> list[Path]:
    """The job files, and the models that none of them is for."""
    models = [file for file in files if file.suffix.lower() == ".onnx"]
    jobs = {file: named for file in files if (named := _models_of_job(file, models)) is not None}
    taken = {_identity(model) for named in jobs.values() for model in named}
    return sorted([*jobs, *(model for model in models if _identity(model) not in taken)])


def _models_of_job(file: Path, models: list[Path]) -> list[Path] | None:
    """None if it is no job file. A broken job fails, and its model is not tuned to the default goals instead."""
    if not is_job_file(file.name) or not os.path.isfile(file) or file.stat().st_size > size_limits.DOCUMENT_BYTES:  # noqa: PTH113
        return None
    fields, content = None, b""
    with suppress(OSError, yaml.YAMLError, RecursionError):
        fields = yaml.load(content := file.read_bytes(), yaml.BaseLoader)
    text, twin = content.replace(b"\0", b""), file.with_suffix(".onnx")  # the text, in any Unicode encoding
    is_job = _is_meant_as_a_job(fields) if isinstance(fields, dict) else _MODEL_LINE.search(text) or twin.exists()
    if not is_job and file.name not in DEFAULT_JOB_FILES:
        return None
    model = fields.get("model") if isinstance(fields, dict) else None
    if isinstance(model, str) and (is_on_hub(model) or os.path.exists(path_in_job(file.parent, model))):  # noqa: PTH110
        return [path_in_job(file.parent, model)]
    below = [one for one in models if one.is_relative_to(file.parent)]
    return [twin, *(one for one in below if os.fsencode(f"{one.stem}.") in text)]


def _is_meant_as_a_job(fields: dict[str, object]) -> bool:
    """It names a model, and either the key for that or all the other keys are a job's."""
    naming = [key for key, text in fields.items() if isinstance(text, str) and text.strip().lower().endswith(".onnx")]
    if get_close_matches("model", [key.lower() for key in naming], cutoff=0.8):
        return True
    others = fields.keys() - naming
    names_a_model = bool(naming) != isinstance(fields.get("model"), str)
    return bool(names_a_model and others) and others <= Job.model_fields.keys()
