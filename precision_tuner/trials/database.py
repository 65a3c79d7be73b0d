"""Connect to the database that holds Optuna studies."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import optuna
from optuna.exceptions import OptunaError
from optuna.storages import RDBStorage
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from precision_tuner.system.errors import InputError, MachineError, summary
from precision_tuner.system.locks import locked

FAULTS = (SQLAlchemyError, OptunaError, OSError)
_SQLITE_SECONDS = 60
_POSTGRES = {"connect_timeout": 10, "tcp_user_timeout": 60_000}
_CONNECT_ARGUMENTS = {"sqlite": {"timeout": _SQLITE_SECONDS}, "postgresql": _POSTGRES}
_FORMS = "Write it like postgresql://user@host/database, or sqlite:///studies.db."


def parse(location: str | Path) -> URL:
    """Printing the result hides its password."""
    if isinstance(location, Path):
        return URL.create("sqlite", database=str(location))
    try:
        url = make_url(location)
    except (ArgumentError, ValueError):
        raise InputError(f"--storage: this is no database URL. {_FORMS}") from None
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() not in _CONNECT_ARGUMENTS or url.database in (None, "", ":memory:"):
        raise InputError(f"--storage: this names no PostgreSQL database or SQLite file. {_FORMS}")
    if url.get_backend_name() == "postgresql" and "@" in f"{url.host}{url.database}":  # it may hold a password
        raise InputError(f"--storage: an @ is out of place. {_FORMS} In a password, write it as %40.")
    return url


def shown(url: URL) -> str:
    return url.difference_update_query(["password", "sslpassword"]).render_as_string()


@contextmanager
def connected(url: URL) -> Iterator[RDBStorage]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        storage = _open(url)
    except (ImportError, ArgumentError) as error:
        raise MachineError(
            f"--storage: the driver for {url.drivername} is missing. Run `pip install 'psycopg[binary]'`."
        ) from error
    except (*FAULTS, RuntimeError, ValueError, TypeError) as error:
        remedy = "Check the URL, and that the database exists and lets you create tables."
        raise MachineError(f"Cannot use the storage {shown(url)}: {reason(error)}. {remedy}") from error
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _open(url: URL) -> RDBStorage:
    """Another process may be creating the tables. For SQLite it is waited for, and PostgreSQL fails the first try."""
    template = url.render_as_string(hide_password=False).replace("{", "{{").replace("}", "}}")
    options = {"connect_args": _CONNECT_ARGUMENTS[url.get_backend_name()], "pool_pre_ping": True}
    if url.get_backend_name() == "sqlite":
        end = time.monotonic() + _SQLITE_SECONDS
        with locked(Path(str(url.database)).parent, keep_waiting=lambda: time.monotonic() < end):
            return RDBStorage(template, options)
    with suppress(*FAULTS):
        return RDBStorage(template, options)
    return RDBStorage(template, options)


def reason(error: BaseException) -> str:
    """The driver's own words, without the statement and its values."""
    while error.__cause__ is not None:
        error = error.__cause__
    return summary(error, 200).rstrip(".?")
