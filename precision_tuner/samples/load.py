"""The samples of a run, read or made up."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from precision_tuner.formats.job import Job
from precision_tuner.graph.decoder import Decoder
from precision_tuner.graph.load import weight_files_of
from precision_tuner.graph.model import Model, Tensors
from precision_tuner.samples.conform import conformed
from precision_tuner.samples.formats import HOW_TO_SAVE, Arrays, unpacked_bytes
from precision_tuner.samples.labels import true_labels
from precision_tuner.samples.layout import find_raw, find_stored, numbered, samples_in
from precision_tuner.samples.preprocess import Preprocessor
from precision_tuner.samples.raw import kind_of
from precision_tuner.samples.script import is_script, script_samples
from precision_tuner.samples.shapes import Profile, stated_sizes
from precision_tuner.samples.synthesize import synthesize
from precision_tuner.system import size_limits
from precision_tuner.system.errors import InputError
from precision_tuner.system.files import located, sha256

_FEWER = "Give fewer samples: a few dozen that cover your inputs are enough."
_MOST_NAMED = 50


@dataclass(frozen=True)
class Samples:
    by_name: dict[str, Tensors]
    sha256: str | None  # None for made-up ones
    notes: tuple[str, ...] = ()  # on what was skipped
    truths: dict[str, Tensors] = field(default_factory=dict)  # their labels, and inputs as an fp32 encoder gives them


def load_samples(model: Model, job: Job, stated: Profile) -> Samples:
    data = job.data
    decoder, labels = Decoder.of(model) if job.accuracy.rollout else None, job.accuracy.true_labels
    if data is None:
        if labels or job.accuracy.transcripts:
            raise InputError("Made-up samples have no true labels and no transcripts. Give real ones with --data.")
        return Samples(synthesize(model, stated), None)
    read = partial(_read, data=data, model=model, decoder=decoder, labels=labels)
    if is_script(data):
        return _hashed(read(numbered(data.name, script_samples(data))))
    raw_files, skipped = find_raw(data)
    if raw_files and (kind := kind_of(raw_files[0])):
        samples = read(Preprocessor(job, kind, model.inputs, stated).samples(raw_files, data))
        return replace(_hashed(samples), notes=_skipped_notes(skipped, data))
    stored, skipped = find_stored(data, model.inputs, _weights_among(data, Path(job.model)))
    files = [file for one in stored for file in one.files]
    size_limits.require_at_most(len(stored), size_limits.SAMPLES, str(data), "samples", _FEWER)
    size_limits.require_at_most(sum(map(unpacked_bytes, files)), size_limits.SAMPLE_BYTES, str(data), "bytes", _FEWER)
    usual = stated_sizes(model.inputs, stated.opt, "opt")
    found = (sample for one in stored for sample in samples_in(one, data, model.inputs, usual))
    return replace(read(found), sha256=sha256(*files), notes=_skipped_notes(skipped, data))


def _weights_among(data: Path, model: Path) -> set[str]:
    if not model.is_file() or not located(model).is_relative_to(data.resolve()):
        return set()
    return set(map(os.path.realpath, weight_files_of(model)))


def _skipped_notes(skipped: list[Path], data: Path) -> tuple[str, ...]:
    names = [path.relative_to(data).as_posix() for path in skipped[:_MOST_NAMED]]
    more = f" and {len(skipped) - len(names)} more" * (len(skipped) > len(names))
    return (f"skipped in {data}, as no sample or input: {', '.join(names)}{more}",) * bool(skipped)


def _read(
    found: Iterable[tuple[str, Arrays]], data: Path, model: Model, decoder: Decoder | None, labels: set[str]
) -> Samples:
    samples, truths, size = {}, {}, 0
    for name, arrays in found:
        origin = str(data / name if data.is_dir() and name != data.name else data.parent / name)
        samples[name] = conformed(arrays, origin, model, decoder)
        truths[name] = true_labels(arrays, sorted(labels), origin)
        size += sum(array.nbytes for array in samples[name].values())
        size_limits.require_at_most(len(samples), size_limits.SAMPLES, str(data), "samples or more", _FEWER)
        size_limits.require_at_most(size, size_limits.SAMPLE_BYTES, str(data), "bytes or more", _FEWER)
    if not samples:
        raise InputError(f"{data} gives no samples. {HOW_TO_SAVE}")
    return Samples(samples, None, truths=truths)


def _hashed(samples: Samples) -> Samples:
    """By their values."""
    digest = hashlib.sha256()
    for array in (array for one in [*samples.by_name.values(), *samples.truths.values()] for array in one.values()):
        digest.update(str(array.shape).encode() + array.tobytes())
    return replace(samples, sha256=digest.hexdigest())
