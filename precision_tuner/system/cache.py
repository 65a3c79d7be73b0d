"""The user's cache of studies, engines and finished jobs, and its size cap. Losing any of it costs only time."""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

import platformdirs
from pydantic import ByteSize, TypeAdapter, ValidationError

from precision_tuner.system.errors import InputError
from precision_tuner.system.files import sha256

Kind = Literal["engine", "db", "json"]
_FOLDERS: dict[Kind, str] = {"engine": "engines", "db": "studies", "json": "jobs"}
_SIZE = "PRECISION_TUNER_CACHE_SIZE"
_DIGEST = re.compile("[0-9a-f]{64}")
_IN_USE_SECONDS = 86400


def root() -> Path:
    return Path(os.environ.get("PRECISION_TUNER_CACHE") or platformdirs.user_cache_dir("precision-tuner")).absolute()


def size_cap() -> int:
    text = os.environ.get(_SIZE) or "10GB"
    try:
        return TypeAdapter(ByteSize).validate_python(text)
    except ValidationError as error:
        raise InputError(f"{_SIZE}: {text!r} is not a size. Write it like 10GB.") from error


def path_of(digest: str, kind: Kind) -> Path:
    return root() / _FOLDERS[kind] / f"{digest}.{kind}"


def make_room_for(path: Path, size: int = 0) -> bool:
    """Remove engines, the longest unused first, and then other entries that no run can be using. False if in vain."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if size > size_cap():
        return False
    entries = sorted(entry for kind in get_args(Kind) for entry in _entries(kind))
    excess = size + sum(entry[2] for entry in entries) - size_cap()
    for is_record, used, freed, file in entries:
        if excess > 0 and not (is_record and time.time() - used < _IN_USE_SECONDS):
            Path(file).unlink(missing_ok=True)
            excess -= freed
    return excess <= 0


def _entries(kind: Kind) -> list[tuple[bool, float, int, str]]:
    """Only our own files, since the folder may be one of the user's."""
    entries = []
    with suppress(FileNotFoundError), os.scandir(root() / _FOLDERS[kind]) as files:
        for file in files:
            digest, _, suffix = file.name.partition(".")
            if suffix == kind and _DIGEST.fullmatch(digest):
                with suppress(FileNotFoundError):
                    entries.append((kind != "engine", file.stat().st_mtime, file.stat().st_size, file.path))
    return entries


def keep_engine(engine: Path) -> str:
    """Its hash. It may not be kept for long, or at all."""
    digest = sha256(engine)
    try:
        if make_room_for(path_of(digest, "engine"), engine.stat().st_size):
            shutil.copyfile(engine, path_of(digest, "engine"))
    except OSError:
        drop_engine(digest)
    return digest


def fetch_engine(digest: str, copy: Path) -> Path | None:
    """None unless it is still there, and whole."""
    with suppress(OSError):
        os.utime(path_of(digest, "engine"))
        if sha256(shutil.copyfile(path_of(digest, "engine"), copy)) == digest:
            return copy
    return None


def drop_engine(digest: str) -> None:
    with suppress(OSError):
        path_of(digest, "engine").unlink()
