"""Read raw data: lines of text, pictures and recordings."""

import csv
import json
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TextIO

import numpy as np

from precision_tuner.graph.model import Array
from precision_tuner.system.errors import InputError, suggestion, summary

Kind = Literal["text", "picture", "recording"]
_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "text": (".txt", ".csv", ".tsv", ".jsonl"),
    "picture": (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    "recording": (".wav", ".flac", ".mp3", ".ogg"),
}
_USUAL_COLUMN = "text"


def kind_of(file: Path) -> Kind | None:
    return next((kind for kind, suffixes in _SUFFIXES.items() if file.suffix.lower() in suffixes), None)


def optional(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"Raw data and transcripts need {error.name or module}. Run `pip install '.[raw]'`."
        ) from error


def texts(file: Path, column: str | None) -> Iterator[tuple[int, str]]:
    """Those that are not blank, each with its line."""
    for number, cell in _cells(file, column, "--column, or as `column` in a job file"):
        if not isinstance(cell, str):
            raise InputError(f"{file}, line {number}, has no text in its column. Correct it, or name another column.")
        if cell.strip():
            yield number, cell


def labels(file: Path, column: str) -> dict[int, str]:
    """By line."""
    if file.suffix.lower() == ".txt":
        raise InputError(f"{file} has no column for the true labels. Give a CSV or JSON Lines file with {column!r}.")
    return {number: str(cell) for number, cell in _cells(file, column, "`labels`, beside accuracy_drop")}


def _cells(file: Path, column: str | None, option: str) -> Iterator[tuple[int, object]]:
    """`option` is what names the column."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            if (suffix := file.suffix.lower()) == ".txt":
                yield from ((number, line.rstrip("\r\n")) for number, line in enumerate(stream, 1))
                return
            lines = ((number, _parsed(line, file, number)) for number, line in enumerate(stream, 1) if line.strip())
            for number, row in lines if suffix == ".jsonl" else _rows(stream):
                yield number, _cell(row, column, f"{file}, line {number},", option)
    except UnicodeError as error:
        raise InputError(f"{file} cannot be read: {summary(error)}. Save it again as UTF-8.") from error
    except csv.Error as error:
        raise InputError(f"{file} cannot be read: {summary(error)}. Check its quotes, or give JSON Lines.") from error


def _parsed(line: str, file: Path, number: int) -> dict[str, Any]:
    try:
        entry = json.loads(line)
    except ValueError as error:
        raise InputError(f"{file}, line {number}, is not JSON: {summary(error)}. Correct it.") from error
    return entry if isinstance(entry, dict) else {_USUAL_COLUMN: entry}


def _rows(stream: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """The header shows what separates the columns."""
    header = stream.readline()
    rows = csv.DictReader(
        chain([header], stream), delimiter=max(",;\t", key=header.count), skipinitialspace=True, strict=True
    )
    return ((rows.line_num, row) for row in rows if any(row.values()))


def _cell(row: dict[str, Any], column: str | None, place: str, option: str) -> object:
    names = [name for name in row if name is not None]
    wanted = column or (names[0] if len(names) == 1 else _USUAL_COLUMN)
    alike = (name for name in names if name.strip().casefold() == wanted.casefold())
    if (name := wanted if wanted in row else next(alike, None)) is None:
        raise InputError(
            f"{place} has no column {wanted!r}.{suggestion(wanted, names)} Name one of"
            f" {', '.join(names)} with {option}."
        )
    if None in row:
        raise InputError(f"{place} has more cells than the header. Put quotes around its text.")
    return row[name]


def picture(file: Path, *, is_grey: bool) -> Any:
    """Upright, as a viewer shows it."""
    images, operations = optional("PIL.Image"), optional("PIL.ImageOps")

    def read() -> Any:
        with images.open(file) as image:
            if image.mode in ("F", "I"):
                raise ValueError("its 32-bit values have no standard scale")
            upright = operations.exif_transpose(image)
            if image.mode.startswith("I;16"):  # which `convert` would clip
                upright = images.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert("L" if is_grey else "RGB")

    return _decoded(file, "picture", read)


def recording(file: Path, rate: int) -> Array:
    """In one channel, at that sample rate."""
    soundfile, soxr = optional("soundfile"), optional("soxr")
    levels, own_rate = _decoded(file, "recording", lambda: soundfile.read(file, dtype="float32", always_2d=True))
    if not len(levels):
        raise InputError(f"{file} holds no sound. Remove it.")
    return levels.mean(axis=1) if own_rate == rate else soxr.resample(levels.mean(axis=1), own_rate, rate)


def _decoded(file: Path, kind: Kind, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception as error:  # each decoder has errors of its own
        raise InputError(
            f"{file} is no {kind} that can be read: {summary(error)}. Replace it, or remove it."
        ) from error
