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
            f"Raw data needs {error.name or module}. Run `pip install '.[raw]'`, or give .npz files."
        ) from error


def texts(file: Path, column: str | None) -> Iterator[tuple[int, str]]:
    """Those that are not blank, each with its line."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            if (suffix := file.suffix.lower()) == ".txt":
                entries = ((number, line.rstrip("\r\n")) for number, line in enumerate(stream, 1))
            elif suffix == ".jsonl":
                lines = ((number, line) for number, line in enumerate(stream, 1) if line.strip())
                entries = ((number, _cell(_parsed(line, file, number), column, file, number)) for number, line in lines)
            else:
                entries = ((number, _cell(row, column, file, number)) for number, row in _rows(stream))
            yield from (entry for entry in entries if entry[1].strip())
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


def _cell(row: dict[str, Any], column: str | None, file: Path, number: int) -> str:
    names = [name for name in row if name is not None]
    wanted = column or (names[0] if len(names) == 1 else _USUAL_COLUMN)
    alike = (name for name in names if name.strip().casefold() == wanted.casefold())
    if (name := wanted if wanted in row else next(alike, None)) is None:
        raise InputError(
            f"{file}, line {number}, has no column {wanted!r}.{suggestion(wanted, names)} Name one of"
            f" {', '.join(names)} with --column, or as `column` in a job file."
        )
    if None in row:
        raise InputError(f"{file}, line {number}, has more cells than the header. Put quotes around its text.")
    if not isinstance(row[name], str):
        raise InputError(f"{file}, line {number}, has no text under {name!r}. Correct it, or name another column.")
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
