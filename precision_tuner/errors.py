"""The errors that users see. Each message names its remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class TunerError(Exception):
    exit_code: int


class InputError(TunerError):
    """A model, sample, file or option is wrong."""

    exit_code = 2


class MachineError(TunerError):
    """This machine cannot do the job: its driver, TensorRT or memory."""

    exit_code = 3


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
