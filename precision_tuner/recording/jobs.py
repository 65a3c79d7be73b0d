"""From one model's folder in the spool to a job with its samples."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import yaml

from precision_tuner.formats.documents import FORMAT
from precision_tuner.formats.job import DEFAULT_JOB_FILES
from precision_tuner.graph.load import load_model
from precision_tuner.graph.model import UNNAMED, Inputs, Tensors
from precision_tuner.recording.hook import chosen, file_stamp
from precision_tuner.samples.conform import conformed
from precision_tuner.samples.formats import npz_arrays
from precision_tuner.samples.shapes import Profile, format_shape, settle_profile
from precision_tuner.system.errors import InputError, summary
from precision_tuner.system.files import working_folder

_ABOUT_SHAPES = (
    "# The engine will take only these shapes, which are the ones that were recorded. The model allows others,\n"
    "# so widen them to all that you serve.\n"
)


@dataclass(frozen=True)
class RecordedModel:
    model: Path | None  # None if it was loaded from memory and no call was kept
    job: Path | None  # None if no call was kept
    samples: int
    notes: list[str]


def recorded_model(spooled: Path, parent: Path, limit: int) -> RecordedModel:
    """The job gets a new folder in `parent`, so nothing is replaced."""
    stamp = json.loads(file.read_bytes()) if (file := spooled / "model.path").exists() else None
    source = stamp and Path(stamp[0])
    problem = spooled / "problem.txt"
    notes = [f"some calls were not recorded ({summary(problem.read_text('utf-8'))})"] if problem.exists() else []
    calls = {file.stem: json.loads(file.read_bytes()) for file in spooled.glob("*.json")}
    if not calls:
        return RecordedModel(source, None, 0, notes)
    folder = _new_folder(parent, source.stem if source else "model")
    (folder / "samples").mkdir()
    kept = sorted(chosen(calls, limit), key=lambda name: (calls[name]["time"], name))
    files = [folder / "samples" / f"{index:0{len(str(len(kept)))}}.npz" for index in range(len(kept))]
    for name, file in zip(kept, files, strict=True):
        (spooled / f"{name}.npz").rename(file)
    model = source or (spooled / "model.onnx").rename(folder / "model.onnx")
    location = os.path.relpath(model.parent.resolve() / model.name, folder.resolve())
    text = yaml.safe_dump({"format": FORMAT, "model": location, "data": "samples"}, sort_keys=False)
    try:
        if source and not (source.is_file() and file_stamp(source) == stamp):
            raise InputError(f"{source} was replaced or removed meanwhile. Name the model that ran in the job file")
        text += _shapes(model, files)
    except (InputError, OSError) as error:
        notes.append(f"it cannot be tuned as it is: {str(error).rstrip('.')}")
    (job := folder / DEFAULT_JOB_FILES[0]).write_text(text, "utf-8")
    return RecordedModel(model, job, len(files), notes)


def _new_folder(parent: Path, name: str) -> Path:
    names = (f"{name}-{number}" if number > 1 else name for number in count(1))
    (folder := next(parent / one for one in names if not os.path.lexists(parent / one))).mkdir()
    return folder


def _shapes(path: Path, files: list[Path]) -> str:
    with working_folder() as work:
        model = load_model(path, work)[0]
        samples = {file.name: _outline(conformed(npz_arrays(file), str(file), model), model.inputs) for file in files}
        profile = settle_profile(model.inputs, Profile(), samples)
        names = list(_inputs_to_state(model.inputs, profile))
    parts = {"min_shapes": profile.min, "max_shapes": profile.max}
    shapes = {key: {name: format_shape(part[name]) for name in names} for key, part in parts.items()}
    return _ABOUT_SHAPES + yaml.safe_dump(shapes, sort_keys=False) if names else ""


def _outline(sample: Tensors, inputs: Inputs) -> Tensors:
    """Without the values that are no shapes, so that all samples fit in memory."""
    return {name: one if inputs[name].holds_shape else np.broadcast_to(0, one.shape) for name, one in sample.items()}


def _inputs_to_state(inputs: Inputs, profile: Profile) -> Iterator[str]:
    """A named dimension is stated once, so that the user edits it in one place."""
    stated: set[str] = set()
    for name, spec in inputs.items():
        if (dynamic := {dim for dim in spec.dims if isinstance(dim, str)}) - stated:
            stated |= dynamic - {UNNAMED, *profile.unequal}
            yield name
