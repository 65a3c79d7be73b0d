"""Arguments of `tune record`."""

import shlex
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import precision_tuner
from precision_tuner.cli.options import option
from precision_tuner.system.errors import printable

if TYPE_CHECKING:
    from precision_tuner.commands.record import RecordResult


def record(
    command: Annotated[list[str], typer.Argument(metavar="-- PROGRAM [ARGUMENT ...]")],
    output: Annotated[str, option("FOLDER", "Gets a folder for each model. Default: recorded.", "--output", "-o")] = (
        "recorded"
    ),
    limit: Annotated[int, option("N", "The most samples to keep of each model. Default: 32.")] = 32,
) -> None:
    """Run a Python program unchanged, and save the inputs that it gives to ONNX Runtime as samples, with a job file.

    The program's output and exit code are passed on.
    """
    result = precision_tuner.record(command, output, limit=limit)
    print(*map(printable, _lines(result)), sep="\n", file=sys.stderr)
    raise typer.Exit(result.exit_code)


def _lines(result: "RecordResult") -> Iterator[str]:
    for one in result.models:
        yield f"Recorded {one.samples} sample(s) of {one.model or 'a model that was loaded from memory'}."
        yield from (f"  Note: {note}." for note in one.notes)
        yield from [f"  Check its shapes, and then run: tune {shlex.quote(str(one.job))}"] if one.job else ()
    if any(one.samples for one in result.models):
        yield "The samples hold the data that your program was given. Share or commit them only if that may be seen."
    elif not result.models:
        yield (
            "Nothing was recorded. The program must run a model through ONNX Runtime's Python package, in a Python"
            " that is started without -I, -E or -S. It must not go into the background, or clear the output folder."
        )
