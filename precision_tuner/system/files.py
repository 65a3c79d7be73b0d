"""Working files, atomic writes and content hashes."""

import hashlib
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from precision_tuner.system.locks import locked

_WORKING = "precision-tuner-"
_STAGING = f".{_WORKING}"


@dataclass(frozen=True)
class Workspace:
    """A set of working files. All sets share one folder, since ONNX reads weights only from beside the graph."""

    folder: Path
    prefix: str = ""

    def new_file(self, suffix: str) -> Path:
        return self.folder / f"{self.prefix}{uuid4().hex}{suffix}"

    def subset(self) -> "Workspace":
        return Workspace(self.folder, f"{self.prefix}{uuid4().hex}-")

    @property
    def timing_caches(self) -> "Workspace":
        """The same set for every subset."""
        return Workspace(self.folder, "timing-")

    def existing(self, suffix: str = "") -> list[Path]:
        return list(self.folder.glob(f"{self.prefix}*{suffix}"))

    def clear(self, keep: Path | None = None) -> None:
        for file in self.existing():
            if file != keep:
                file.unlink()


def working_folder() -> AbstractContextManager[Path]:
    return _scratch(Path(tempfile.gettempdir()), _WORKING)


def remove_abandoned_work() -> None:
    _remove_abandoned(Path(tempfile.gettempdir()), _WORKING)


@contextmanager
def _scratch(parent: Path, prefix: str) -> Iterator[Path]:
    """A private folder. If its process is killed, the next one that makes such a folder here removes it."""
    _remove_abandoned(parent, prefix)
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=parent, prefix=prefix)))
        if cleanup.enter_context(locked(folder)):
            cleanup.callback(_claim(folder).unlink, missing_ok=True)
            _claim(folder).touch()
        yield folder


def _remove_abandoned(parent: Path, prefix: str) -> None:
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError):
            if _claim(folder).exists():
                with locked(folder) as is_abandoned:
                    if is_abandoned and _claim(folder).exists():
                        shutil.rmtree(folder)


def _claim(folder: Path) -> Path:
    """It exists only once the folder is locked. A lock means nothing to another machine that shares the disk."""
    return folder / f".locked-on-{platform.node()}"


@contextmanager
def staged(path: Path, companions: Mapping[str, Path] | None = None) -> Iterator[Path]:
    """Yield a stand-in for `path`. On success it, and any file written beside it, is renamed into place.

    `companions` are copied beside it under their names. Nothing is replaced until all are on the disk. A link stays a
    link: the file that it leads to is replaced.
    """
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(_scratch(Path(os.path.realpath(path)).parent, _STAGING))
        stand_in = folder / path.name
        for name, source in (companions or {}).items():
            shutil.copyfile(source, folder / name)
        yield stand_in
        companions_first = sorted(set(folder.iterdir()) - {_claim(folder)}, key=lambda file: file == stand_in)
        moves = []
        for file in companions_first:
            target = Path(os.path.realpath(path.with_name(file.name)))
            if target.parent != folder.parent:  # which may be on another disk
                file = Path(shutil.move(file, cleanup.enter_context(_scratch(target.parent, _STAGING))))
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
            moves.append((file, target))
        for file, target in moves:
            file.replace(target)


def written_in(folder: Path, path: str | Path) -> Path:
    """A path as a file in `folder` means it."""
    return folder / os.path.expanduser(path)  # noqa: PTH111 (it never raises)


def located(path: Path) -> Path:
    """Absolute, and through the links to its folder, but not through a link that it is itself."""
    return Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))


def sha256(*paths: Path) -> str:
    """The hash of the files' contents, in order."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def digest_of(*values: object) -> str:
    """The hash of plain values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()
