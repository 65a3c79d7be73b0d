"""Make samples of raw data with the model's own tokenizer or preprocessor, as Transformers applies them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from precision_tuner.formats.job import Job
from precision_tuner.graph.decoder import is_cache
from precision_tuner.graph.model import Array, Inputs, InputSpec, Tensors
from precision_tuner.samples import raw
from precision_tuner.samples.formats import Arrays
from precision_tuner.samples.pretrained import (
    CONFIGURATION,
    FEATURE_EXTRACTOR,
    IMAGE_PROCESSOR,
    REMEDY,
    TOKENIZER,
    preprocessor_home,
)
from precision_tuner.samples.shapes import Profile, format_shape, stated_sizes
from precision_tuner.system.errors import InputError, suggestion, summary

_PROCESSORS = {"text": TOKENIZER, "picture": IMAGE_PROCESSOR, "recording": FEATURE_EXTRACTOR}
_REMEDY = f"{REMEDY}, or get samples with `tune record`."


class _Item(NamedTuple):
    name: str
    value: Any
    labels: dict[str, str]  # as they are written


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
            batch = list(islice(cycle([*batch, *first]), size))
            try:
                arrays = self._named(self._processed([item.value for item in batch]))
            except (TypeError, ValueError, IndexError, KeyError) as error:
                raise InputError(
                    f"{data}: {batch[0].name} cannot be preprocessed: {summary(error)}. {_REMEDY}"
                ) from error
            self._require_fitting(arrays, batch[0].name)
            arrays |= {column: self._class_numbers(batch, column) for column in batch[0].labels}
            yield batch[0].name, {name: partial(np.asarray, array) for name, array in arrays.items()}

    def _require_fitting(self, arrays: Tensors, name: str) -> None:
        for spec in self.inputs.values():
            if spec.name not in arrays and not is_cache(spec.name):
                raise InputError(f"The preprocessor gives no {spec.name!r}. Get samples with `tune record` instead.")
            if spec.name in arrays and not spec.accepts(shape := arrays[spec.name].shape):
                raise InputError(
                    f"The preprocessor makes {name} {format_shape(shape)}, but the model takes {spec.name!r} as"
                    f" {format_shape(spec.dims)}. {_REMEDY}"
                )

    def _items(self, files: list[Path], data: Path) -> Iterator[_Item]:
        columns = sorted(self.job.accuracy.true_labels)
        for file in files:
            name = file.name if file == data else file.relative_to(data).as_posix()
            by_folder = dict.fromkeys(columns, file.absolute().parent.name)
            if self.kind == "text":
                labels = {column: raw.labels(file, column) for column in columns}
                for line, text in raw.texts(file, self.job.column):
                    yield _Item(f"{name}[line {line}]", text, {column: labels[column][line] for column in columns})
            elif self.kind == "picture":
                yield _Item(name, raw.picture(file, is_grey=self._main.dims[1:2] == (1,)), by_folder)
            else:
                yield _Item(name, raw.recording(file, self._processor.sampling_rate), by_folder)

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
        return _PROCESSORS[self.kind].load(preprocessor_home(self.job), f"To use {self.kind} data", _REMEDY)

    def _class_numbers(self, batch: list[_Item], column: str) -> Array:
        def number(item: _Item) -> int:
            if (label := item.labels[column].strip()).removeprefix("-").isdecimal():
                return int(label)
            if label.casefold() not in self._classes:
                where = f"its {column!r}" if self.kind == "text" else "the name of its folder"
                raise InputError(
                    f"{item.name} has the label {label!r}, which the model's config.json lacks."
                    f"{suggestion(label.casefold(), self._classes)} Make {where} a class's name or number."
                )
            return self._classes[label.casefold()]

        return np.array(list(map(number, batch)))

    @cached_property
    def _classes(self) -> dict[str, int]:
        names = CONFIGURATION.load(preprocessor_home(self.job), "For labels that are no numbers").id2label
        return {name.casefold(): number for number, name in names.items()}
