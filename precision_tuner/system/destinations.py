"""A file that a command is to write, and the ways to tell one that an earlier run wrote."""

import hashlib
import json
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_SEAL_MARK = b"sealed-sha256-"
UNSEALED = f"{_SEAL_MARK.decode()}{'0' * 64}"  # a writer puts this in its file, for `seal` to fill in
_LARGEST_TEXT = 2**24


@dataclass(frozen=True)
class Destination:
    flag: str
    path: Path
    objection: Callable[[Path], str | None]  # to replacing the file that is there, as the rest of a sentence
    suffix: str | None = None
    makes_folders: bool = False

    @classmethod
    def recognised(
        cls, flag: str, path: Path, is_ours: Callable[[Path], bool], what: str, suffix: str | None = None
    ) -> "Destination":
        return cls(flag, path, lambda file: None if is_ours(file) else f"exists, and is not {what}", suffix)

    def remove_earlier(self) -> None:
        """So that an error leaves no earlier pass behind. Any other file stays."""
        if self.path.is_file() and self.objection(self.path) is None:
            self.path.resolve().unlink()


def identity(path: Path) -> object:
    """The same for every name and link of one file, whether it exists or not."""
    with suppress(OSError):
        return (status := path.stat()).st_dev, status.st_ino
    return os.path.realpath(path)


def json_keys(file: Path) -> set[str]:
    """Of a JSON object, or none."""
    with suppress(ValueError, AttributeError, RecursionError):
        return set(json.loads(file.read_bytes()).keys())
    return set()


def seal(file: Path, owner: str) -> None:
    """Fill in a hash of the file and of what it was made from, so that a later run can tell it from an edited one."""
    with file.open("rb+") as stream, mmap.mmap(stream.fileno(), 0) as content:
        place, digest = _seal_of(content, owner)
        content[place] = digest


def is_sealed(file: Path, owner: str) -> bool:
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        place, digest = _seal_of(content, owner)
        return content[place] == digest


def _seal_of(content: mmap.mmap, owner: str) -> tuple[slice, bytes]:
    start = content.rfind(_SEAL_MARK) + len(_SEAL_MARK)
    digest = hashlib.sha256(os.fsencode(owner))
    with memoryview(content) as view:
        for part in (view[:start], view[start + 64 :]):
            with part:  # git may have changed a script's line ends
                digest.update(bytes(part).replace(b"\r\n", b"\n") if len(content) < _LARGEST_TEXT else part)
    return slice(start, start + 64), digest.hexdigest().encode()
