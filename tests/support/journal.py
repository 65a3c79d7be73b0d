"""A scripted back end that logs what it does, and a `tune` on it that can kill itself: `journal.py FOLDER [POINT]`."""

import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from graphs import FAULTS
from scripted import ScriptedTensorRT

from precision_tuner import tune

OVERFLOW = FAULTS["residual passes 65504 through the model's own Cast"]


@dataclass
class Event:
    action: str
    plan: str
    tuner: int
    start: float
    end: float


def events(journal, action=None):
    """Those that ended."""
    rows = [line.split() for line in journal.read_text().splitlines()] if journal.exists() else []
    return [Event(a, plan, int(pid), float(t0), float(t1)) for a, plan, pid, t0, t1 in rows if action in (a, None)]


def built(journal):
    return [event.plan for event in events(journal, "build")]


@dataclass
class JournalledTensorRT(ScriptedTensorRT):
    journal: Path = None
    seconds: float = 0  # that a build or a timing takes
    room: int | None = None  # for so many builds at once
    fills_the_disk: str | None = None  # in this precision
    starts_with: int = 1  # processes in all
    kills_at: str | None = None
    is_wrong: bool = False

    @contextmanager
    def logged(self, action, plan):
        name, start = plan.default + "+pins" * bool(plan.pinned), time.time()
        if self.kills_at == f"{action} {name}":
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        time.sleep(self.seconds)
        yield
        with self.journal.open("a") as stream:
            stream.write(f"{action} {name} {os.getppid()} {start} {time.time()}\n")

    def start(self):
        self.journal.with_name(f"{os.getppid()}.started").touch()
        while len(list(self.journal.parent.glob("*.started"))) < self.starts_with:
            time.sleep(0.02)
        return super().start()

    def build(self, model, plan, profile):
        (memory := model.files.folder / f"{os.getpid()}.memory").touch()
        try:
            with self.logged("build", plan):
                if self.room is not None and len(list(memory.parent.glob("*.memory"))) > self.room:
                    raise RuntimeError("Error Code 2: OutOfMemory (no further information)")
                if self.fills_the_disk == plan.default:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return super().build(model, plan, profile)
        finally:
            memory.unlink()

    def load(self, built, plan):
        runner = super().load(built, plan)
        run, measure = runner.run, runner.time

        def timed(inputs, seconds):
            with self.logged("time", plan):
                return measure(inputs, seconds)

        runner.time = timed
        if self.is_wrong and plan.is_half:
            runner.run = lambda *arguments: {name: -values for name, values in run(*arguments).items()}
        return runner


def tune_on(backend, folder, **options):
    defaults = {"data": folder / "samples", "workers": 1, "precisions": "fp32,tf32,fp16", "baselines": True}
    return tune(folder / "model.onnx", backend=backend, **defaults | options)


def start(folder, point="", journal=None, seconds=0):
    command = [sys.executable, __file__, folder, point, journal or folder / "journal", str(seconds)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def _die_at(point):
    from sqlalchemy import Engine, event

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def replace(source, target, original=Path.replace):
        if point == f"rename {Path(target).suffix}":
            die()
        return original(source, target)

    @event.listens_for(Engine, "after_cursor_execute")
    def executed(connection, cursor, statement, parameters, *_):
        if point == "create the tables" and "CREATE TABLE trials" in statement:
            die()
        if point == "store tf32" and "INSERT INTO trial_user_attributes" in statement and '"tf32"' in str(parameters):
            die()

    Path.replace = replace


if __name__ == "__main__":
    import journal as importable

    folder, point, log, seconds = sys.argv[1:]
    _die_at(point)
    backend = importable.JournalledTensorRT(journal=Path(log), kills_at=point, seconds=float(seconds))
    backend.starts_with = 2 if backend.seconds else 1
    tune_on(backend, Path(folder), progress=lambda message: print(message, flush=True))
