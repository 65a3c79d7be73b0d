"""The one rule for every file that a command writes, checked before any work.

No output may be an input or another output. A file that the same job did not write is replaced only with `--force`.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from precision_tuner.formats.job import is_job_file, read_job
from precision_tuner.system.destinations import Destination, identity
from precision_tuner.system.errors import InputError


def require_free(destinations: Sequence[Destination], inputs: Iterable[Path], *, force: bool) -> None:
    require_apart(destinations, inputs)
    for one in destinations:
        _require_writable(one)
        if not force and one.path.exists() and one.path.stat().st_size and (objection := one.objection(one.path)):
            raise InputError(f"{one.path} {objection}. Choose another file for {one.flag}, or replace it with --force.")


def require_apart(destinations: Sequence[Destination], inputs: Iterable[Path]) -> None:
    """The part of the rule that `--force` does not lift."""
    taken = {identity(file): f"the input {file}" for file in inputs}
    for one in destinations:
        if other := taken.get(identity(one.path)) or _as_a_job(one.path):
            raise InputError(f"{one.flag}: {one.path} would overwrite {other}. Choose another file.")
        taken[identity(one.path)] = f"the output of {one.flag}"


def _as_a_job(path: Path) -> str | None:
    with suppress(InputError):
        if is_job_file(os.path.realpath(path)) and path.is_file():
            return f"the job for {read_job(path).model}"
    return None


def _require_writable(one: Destination) -> None:
    path, folder = one.path, Path(os.path.realpath(one.path)).parent
    if one.suffix and path.suffix.lower() != one.suffix:
        raise InputError(f"{one.flag}: {path} must end in {one.suffix}.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is {'a folder' if path.is_dir() else 'no plain file'}. Give {one.flag} a file name.")
    if one.makes_folders and not (folder := next(filter(Path.exists, [folder, *folder.parents]))).is_dir():
        raise InputError(f"{folder} is a file. Give {one.flag} a folder.")
    if not folder.is_dir():
        raise InputError(f"The folder {folder} does not exist. Create it, or choose another place with {one.flag}.")
    if not os.access(folder, os.W_OK):
        raise InputError(f"The folder {folder} is not writable. Choose another place with {one.flag}.")
