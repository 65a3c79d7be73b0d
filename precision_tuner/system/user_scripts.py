"""Load a function from a file that the user's job or command names."""

import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from precision_tuner.system.errors import InputError, Terminated, suggestion, summary


def with_neighbours(file: Path) -> list[Path]:
    """A script, and the modules beside it that it may import."""
    return [file, *sorted(other for other in file.parent.glob("*.py") if other != file and other.is_file())]


@contextmanager
def function_in(file: Path, name: str, contract: str) -> Iterator[Callable[..., Any]]:
    """Meanwhile the modules beside the file can be imported. `contract` says what the function must do."""
    folder = str(file.parent.resolve())
    sys.path.insert(0, folder)
    try:
        try:
            names = runpy.run_path(str(file))
        except Terminated:
            raise
        except (Exception, SystemExit) as error:
            remedy = "Install it beside precision-tuner." if isinstance(error, ImportError) else "Correct it."
            raise InputError(f"{file} fails to load: {type(error).__name__}: {summary(error)}. {remedy}") from error
        if not callable(names.get(name)):
            raise InputError(f"{file} has no function {name}.{suggestion(name, names)} {contract}")
        yield names[name]
    finally:
        sys.path.remove(folder)
