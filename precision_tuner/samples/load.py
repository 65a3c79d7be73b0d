"""The samples of a run, read or made up, and the range of shapes that goes with them."""

from dataclasses import dataclass
from pathlib import Path

from precision_tuner.files import sha256
from precision_tuner.graph.model import Model, Tensors
from precision_tuner.samples.read import read_sample, sample_files
from precision_tuner.samples.shapes import Profile, settle_profile
from precision_tuner.samples.synthesize import synthesize


@dataclass(frozen=True)
class Samples:
    by_name: dict[str, Tensors]
    profile: Profile
    sha256: str | None  # None for made-up ones


def load_samples(model: Model, data: Path | None, stated: Profile) -> Samples:
    files = sample_files(data) if data else []
    samples = {file.name: read_sample(file, model.inputs, model.constants) for file in files}
    samples = samples or synthesize(model, stated)
    return Samples(samples, settle_profile(model.inputs, stated, samples), sha256(*files) if files else None)
