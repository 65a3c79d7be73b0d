"""Make samples of raw data with the model's own tokenizer or preprocessor, as Transformers applies them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from precision_tuner.formats.job import Job
from precision_tuner.formats.locations import HUB_PREFIX, is_on_hub
from precision_tuner.graph.decoder import is_cache
from precision_tuner.graph.model import Inputs, InputSpec, Tensors
from precision_tuner.samples import raw
from precision_tuner.samples.formats import Arrays
from precision_tuner.samples.shapes import Profile, format_shape, stated_sizes
from precision_tuner.system.errors import InputError, summary

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_OTHER_FILES = ("config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "vocab.*", "*.model")
_LOADERS = {"text": "AutoTokenizer", "picture": "AutoImageProcessor", "recording": "AutoFeatureExtractor"}
_REMEDY = "Give --preprocessor a folder or hf://OWNER/REPO with all its files, or get samples with `tune record`."


def preprocessor_home(job: Job) -> str:
    """As the job says, or else with the model. Repositories often keep that in a subfolder `onnx`."""
    if job.preprocessor:
        return job.preprocessor
    if is_on_hub(job.model):
        return HUB_PREFIX + "/".join(job.model.removeprefix(HUB_PREFIX).split("/")[:2])
    folder = Path(job.model).absolute().parent
    return str(
        folder.parent
        if folder.name == "onnx" and not _files_in(folder, _TOKENIZER_FILES + _PROCESSOR_FILES)
        else folder
    )


def preprocessor_files(job: Job) -> list[Path]:
    home = preprocessor_home(job)
    return [] if is_on_hub(home) else _files_in(Path(home), _TOKENIZER_FILES + _PROCESSOR_FILES + _OTHER_FILES)


def _files_in(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [file for pattern in patterns for file in sorted(folder.glob(pattern))]


@dataclass
class Preprocessor:
    job: Job
    kind: raw.Kind
    inputs: Inputs
    stated: Profile

    def samples(self, files: list[Path], data: Path) -> Iterator[tuple[str, Arrays]]:
        """A batch has the size of the opt shapes, or else 1. The last one is filled up from the first."""
        size, items, first = self._size("opt", axis=0) or self._size("min", axis=0) or 1, self._items(files, data), None
        while batch := list(islice(items, size)):
            first = first or batch
            values = [value for _, value in islice(cycle([*batch, *first]), size)]
            try:
                arrays = self._named(self._processed(values))
            except (TypeError, ValueError, IndexError, KeyError) as error:
                raise InputError(
                    f"{data}: {batch[0][0]} cannot be preprocessed: {summary(error)}. {_REMEDY}"
                ) from error
            self._require_fitting(arrays, batch[0][0])
            yield batch[0][0], {name: partial(np.asarray, array) for name, array in arrays.items()}

    def _require_fitting(self, arrays: Tensors, name: str) -> None:
        for spec in self.inputs.values():
            if spec.name not in arrays and not is_cache(spec.name):
                raise InputError(f"The preprocessor gives no {spec.name!r}. Get samples with `tune record` instead.")
            if spec.name in arrays and not spec.accepts(shape := arrays[spec.name].shape):
                raise InputError(
                    f"The preprocessor makes {name} {format_shape(shape)}, but the model takes {spec.name!r} as"
                    f" {format_shape(spec.dims)}. {_REMEDY}"
                )

    def _items(self, files: list[Path], data: Path) -> Iterator[tuple[str, Any]]:
        for file in files:
            name = file.name if file == data else file.relative_to(data).as_posix()
            if self.kind == "text":
                yield from ((f"{name}[line {number}]", text) for number, text in raw.texts(file, self.job.column))
            elif self.kind == "picture":
                yield name, raw.picture(file, is_grey=self._main.dims[1:2] == (1,))
            else:
                yield name, raw.recording(file, self._processor.sampling_rate)

    def _processed(self, values: list[Any]) -> Tensors:
        processor, options = self._processor, dict[str, Any](return_tensors="np")
        if self.kind == "picture":
            return dict(processor(values, **options))
        if self.kind == "recording":
            options["sampling_rate"] = processor.sampling_rate
        else:
            options["return_token_type_ids"] = "token_type_ids" in self.inputs
            processor.pad_token = processor.pad_token or processor.eos_token
        options["return_attention_mask"] = "attention_mask" in self.inputs or None
        if (main := processor.model_input_names[0]) == "input_features":  # whose padding is part of the model's design
            return dict(processor(values, **options))
        shortest, longest = self._size("min", axis=1), self._size("max", axis=1)
        options["truncation"] = longest is not None or self.kind == "text"
        arrays = dict(processor(values, padding=len(values) > 1, max_length=longest, **options))
        if shortest and arrays[main].shape[1] < shortest:
            return dict(processor(values, padding="max_length", max_length=shortest, **options))
        return arrays

    def _named(self, arrays: Tensors) -> Tensors:
        main = arrays[self._processor.model_input_names[0]]
        if "position_ids" in self.inputs and self.kind == "text":
            arrays["position_ids"] = np.maximum(arrays.get("attention_mask", np.ones_like(main)).cumsum(-1) - 1, 0)
        return {self._main.name: main} | arrays

    @cached_property
    def _main(self) -> InputSpec:
        """The input that takes the tokens, pixels or sound: by its usual name, or else the first."""
        return self.inputs.get(self._processor.model_input_names[0]) or next(iter(self.inputs.values()))

    def _size(self, part: str, axis: int) -> int | None:
        if len(self._main.dims) < 2:
            raise InputError(f"Raw data needs {self._main.name!r} to have a batch dimension. {_REMEDY}")
        stated = stated_sizes(self.inputs, self.stated.parts()[part], part).get((self._main.name, axis))
        return dim if isinstance(dim := self._main.dims[axis], int) else stated

    @cached_property
    def _processor(self) -> Any:
        """No code from those files is run."""
        home, needed = preprocessor_home(self.job), _TOKENIZER_FILES if self.kind == "text" else _PROCESSOR_FILES
        if not is_on_hub(home) and not _files_in(Path(home), needed):
            raise InputError(
                f"To use {self.kind} data, the model needs its {needed[0]}, which is not in {home}. {_REMEDY}"
            )
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would warn that PyTorch is missing
        loader = getattr(raw.optional("transformers"), _LOADERS[self.kind])
        source = home.removeprefix(HUB_PREFIX) if is_on_hub(home) else Path(home).absolute()
        try:
            return loader.from_pretrained(source, trust_remote_code=False)
        except Exception as error:
            raise InputError(f"{home} has no usable {needed[0]}: {summary(error)} {_REMEDY}") from error
