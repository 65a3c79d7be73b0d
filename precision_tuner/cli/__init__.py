"""The command line. It imports the rest only when a command runs, so that help is quick."""

import io
import signal
import sys
from types import FrameType
from typing import NoReturn

import typer

from precision_tuner.cli import batch, build, diagnose, doctor, export, record, schema, tune, verify
from precision_tuner.formats.tolerances import one_tolerance_per_flag
from precision_tuner.system.errors import Terminated, TunerError, for_users

_COMMANDS = (
    batch.batch,
    build.build,
    diagnose.diagnose,
    doctor.doctor,
    export.export,
    record.record,
    schema.schema,
    verify.verify,
)


def main(backend: object = None) -> None:
    """`backend` is one of the caller's own, for the commands that name none."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may not fit the locale
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores one
            signal.signal(number, _unwind)
    arguments = sys.argv[1:] if sys.argv[1:2] == ["record"] else one_tolerance_per_flag(sys.argv[1:])
    command = next((one for one in _COMMANDS if [one.__name__] == arguments[:1]), None)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(context_settings={"help_option_names": ["-h", "--help"]})(command or tune.tune)
    try:
        app(arguments[bool(command) :], prog_name=f"tune {command.__name__}" if command else "tune", obj=backend)
    except (TunerError, MemoryError, OSError) as error:
        problem = for_users(error)
        print(f"error: {problem}", file=sys.stderr)
        sys.exit(problem.exit_code)


def _unwind(number: int, frame: FrameType | None) -> NoReturn:
    """Exit through the `with` blocks, which stop the workers and remove the working files."""
    raise Terminated(128 + number)
