"""The command line. It imports the rest only when a command runs, so that help is quick."""

import io
import signal
import sys
from types import FrameType
from typing import NoReturn

from precision_tuner.cli.batch import batch_app
from precision_tuner.cli.build import build_app
from precision_tuner.cli.diagnose import diagnose_app
from precision_tuner.cli.export import export_app
from precision_tuner.cli.schema import schema_app
from precision_tuner.cli.tune import tune_app
from precision_tuner.cli.verify import verify_app
from precision_tuner.formats.tolerances import one_tolerance_per_flag
from precision_tuner.system.errors import Terminated, TunerError, for_users

_COMMANDS = {
    "batch": batch_app,
    "build": build_app,
    "diagnose": diagnose_app,
    "export": export_app,
    "schema": schema_app,
    "verify": verify_app,
}


def main(backend: object = None) -> None:
    """`backend` is one of the caller's own, for the commands that name none."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may not fit the locale
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores one
            signal.signal(number, _unwind)
    arguments = one_tolerance_per_flag(sys.argv[1:])
    command, *rest = arguments or [""]
    try:
        if command in _COMMANDS:
            _COMMANDS[command](rest, prog_name=f"tune {command}", obj=backend)
        tune_app(arguments, prog_name="tune", obj=backend)
    except (TunerError, MemoryError, OSError) as error:
        _fail(for_users(error))


def _unwind(number: int, frame: FrameType | None) -> NoReturn:
    """Exit through the `with` blocks, which stop the workers and remove the working files."""
    raise Terminated(128 + number)


def _fail(error: TunerError) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)
