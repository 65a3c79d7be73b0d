"""The errors that users see. Each message names its remedy."""

import errno
import re
from collections.abc import Iterable
from difflib import get_close_matches

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# As CUDA, TensorRT, cuBLAS, ONNX Runtime and C++ say it, and the kernel's way of ending a process that takes too much.
_OUT_OF_MEMORY = re.compile(
    r"out.?of.?memory|insufficient memory|failed to allocate|alloc_failed|bad_alloc|crashed \(Killed\)", re.IGNORECASE
)


class TunerError(Exception):
    exit_code: int


class InputError(TunerError):
    """A model, sample, file or option is wrong."""

    exit_code = 2


class MachineError(TunerError):
    """This machine cannot do the job: its driver, TensorRT or memory."""

    exit_code = 3


class DiskFullError(MachineError):
    pass


class Terminated(SystemExit):
    """A signal ended the command, which is no fault of a user's script that was running."""


def machine_fault(error: BaseException) -> MachineError | None:
    """For an error that comes of too little memory or disk space."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return MachineError("Out of memory. Use fewer or smaller samples, or a larger machine.")
    if isinstance(error, OSError) and error.errno in _DISK_FULL:
        return DiskFullError(f"{error}. Free some space, or point TMPDIR at a larger disk.")
    return None


def for_users(error: Exception) -> TunerError:
    if isinstance(error, TunerError):
        return error
    if isinstance(error, OSError | MemoryError):
        return machine_fault(error) or InputError(f"{error}. Check the path and its permissions.")
    return MachineError(f"{type(error).__name__}: {summary(error)}. Run `tune` on it alone to see more.")


def is_out_of_memory(error: BaseException | str) -> bool:
    return _OUT_OF_MEMORY.search(str(error)) is not None


def suggestion(wrong: str, known: Iterable[str], most: int = 1) -> str:
    """A sentence naming the nearest known words, or nothing."""
    nearest = get_close_matches(wrong, list(known), n=most)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def summary(error: BaseException | str, limit: int = 400) -> str:
    """A library's error message as one line of bounded length."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."


def printable(text: str) -> str:
    """Names come from users' files, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def no_gpu(subject: str, otherwise: str) -> MachineError:
    return MachineError(f"{subject} needs an NVIDIA GPU, and none is visible. Run it on a GPU machine, or {otherwise}.")
