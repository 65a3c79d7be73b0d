"""The samples of a run, read or made up."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from precision_tuner.formats.job import Job
from precision_tuner.graph.decoder import Decoder
from precision_tuner.graph.load import weight_files_of
from precision_tuner.graph.model import Model, Tensors
from precision_tuner.samples.conform import conformed
from precision_tuner.samples.formats import HOW_TO_SAVE, Arrays, unpacked_bytes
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


def load_samples(model: Model, job: Job, stated: Profile) -> Samples:
    data = job.data
    decoder = Decoder.of(model) if job.accuracy.rollout else None
    if data is None:
        return Samples(synthesize(model, stated), None)
    if is_script(data):
        samples = _read(numbered(data.name, script_samples(data)), data, model, decoder)
        return Samples(samples, _hash_of_values(samples.values()))
    raw_files, skipped = find_raw(data)
    if raw_files and (kind := kind_of(raw_files[0])):
        samples = _read(Preprocessor(job, kind, model.inputs, stated).samples(raw_files, data), data, model, decoder)
        return Samples(samples, _hash_of_values(samples.values()), _skipped_notes(skipped, data))
    stored, skipped = find_stored(data, model.inputs, _weights_among(data, Path(job.model)))
    files = [file for one in stored for file in one.files]
    size_limits.require_at_most(len(stored), size_limits.SAMPLES, str(data), "samples", _FEWER)
    size_limits.require_at_most(sum(map(unpacked_bytes, files)), size_limits.SAMPLE_BYTES, str(data), "bytes", _FEWER)
    usual = stated_sizes(model.inputs, stated.opt, "opt")
    found = (sample for one in stored for sample in samples_in(one, data, model.inputs, usual))
    return Samples(_read(found, data, model, decoder), sha256(*files), _skipped_notes(skipped, data))


def _weights_among(data: Path, model: Path) -> set[str]:
    if not model.is_file() or not located(model).is_relative_to(data.resolve()):
        return set()
    return set(map(os.path.realpath, weight_files_of(model)))


def _skipped_notes(skipped: list[Path], data: Path) -> tuple[str, ...]:
    names = [path.relative_to(data).as_posix() for path in skipped[:_MOST_NAMED]]
    more = f" and {len(skipped) - len(names)} more" * (len(skipped) > len(names))
    return (f"skipped in {data}, as no sample or input: {', '.join(names)}{more}",) * bool(skipped)


def _read(found: Iterable[tuple[str, Arrays]], data: Path, model: Model, decoder: Decoder | None) -> dict[str, Tensors]:
    samples, size = {}, 0
    for name, arrays in found:
        origin = str(data / name if data.is_dir() and name != data.name else data.parent / name)
        samples[name] = conformed(arrays, origin, model, decoder)
        size += sum(array.nbytes for array in samples[name].values())
        size_limits.require_at_most(len(samples), size_limits.SAMPLES, str(data), "samples or more", _FEWER)
        size_limits.require_at_most(size, size_limits.SAMPLE_BYTES, str(data), "bytes or more", _FEWER)
    if not samples:
        raise InputError(f"{data} gives no samples. {HOW_TO_SAVE}")
    return samples


def _hash_of_values(samples: Iterable[Tensors]) -> str:
    digest = hashlib.sha256()
    for array in (array for sample in samples for array in sample.values()):
        digest.update(str(array.shape).encode() + array.tobytes())
    return digest.hexdigest()
