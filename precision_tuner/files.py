"""Working files, atomic writes and content hashes."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from precision_tuner.errors import InputError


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


@contextmanager
def working_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="precision-tuner-") as folder:
        yield Path(folder)


def require_writable(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give -o a file name.")
    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist. Create it, or choose another place with -o.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"The folder {path.parent} is not writable. Choose another place with -o.")


def require_report_path(path: Path, flag: str, suffix: str) -> None:
    """A report is replaced without asking, so its name must not be that of anything else."""
    if path.suffix.lower() != suffix or path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{flag}: {path} must end in {suffix}, and lie in a folder that exists.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a stand-in for `path`. On success it, and any file written beside it, is renamed into place."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".precision-tuner-") as folder:
        stand_in = Path(folder, path.name)
        yield stand_in
        companions_first = sorted(Path(folder).iterdir(), key=lambda file: file == stand_in)
        for file in companions_first:
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        for file in companions_first:
            file.replace(path.with_name(file.name))


def sha256(*paths: Path) -> str:
    """The hash of the files' contents, in order."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
