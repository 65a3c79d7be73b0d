"""Samples from the user's own `load_data()`, as Polygraphy calls it. Only a job or a command may name one."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

from precision_tuner.graph.model import Array
from precision_tuner.samples.formats import Arrays
from precision_tuner.system.errors import InputError, Terminated, summary
from precision_tuner.system.user_scripts import function_in

_SCRIPT = re.compile(r"(.*\.py)(?::(\w+))?", re.IGNORECASE | re.DOTALL)
_CONTRACT = "It takes no arguments, and yields a dictionary of arrays for each sample."


def is_script(data: Path) -> bool:
    return _SCRIPT.fullmatch(str(data)) is not None and not data.is_dir()


def split_script(data: Path) -> tuple[Path, str]:
    """`data` is `FILE.py`, or `FILE.py:FUNCTION`."""
    match = _SCRIPT.fullmatch(str(data))
    assert match is not None
    return Path(match[1]), match[2] or "load_data"


def script_samples(data: Path) -> Iterator[Arrays]:
    file, name = split_script(data)
    if not file.is_file():
        raise InputError(f"There is no script at {file}. Correct --data.")
    try:
        with redirect_stdout(sys.stderr), function_in(file, name, _CONTRACT) as load_data:
            feeds = load_data()
            for feed in [feeds] if isinstance(feeds, Mapping) else feeds:
                if not isinstance(feed, Mapping):
                    raise InputError(f"{name} in {file} gave a {type(feed).__name__}. {_CONTRACT}")
                yield {str(key): partial(_copied, data, key, values) for key, values in feed.items()}
    except (InputError, Terminated):
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{name} in {file} raised {type(error).__name__}: {summary(error)}. {_CONTRACT}") from error


def _copied(data: Path, name: object, values: object) -> Array:
    """A loader may fill one buffer again and again."""
    try:
        return np.asarray(values).copy()
    except Exception as error:
        raise InputError(f"{data}: {name!r} is no NumPy array ({summary(error)}). Convert it first.") from error
