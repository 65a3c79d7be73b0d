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


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, or nothing."""
    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(wrong, list(known), n=1))


def summary(error: BaseException | str, limit: int = 400) -> str:
    """A library's error message as one line of bounded length."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."
