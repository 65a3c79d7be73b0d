"""A child process that holds a started back end. Builders hang and crash, and that must cost one call only."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar

from precision_tuner.backends.protocol import Backend, Environment
from precision_tuner.errors import MachineError, TunerError, summary

Result = TypeVar("Result")
_START_SECONDS = 300
# Not multiprocessing's spawn, which would run the top level of the user's script again.
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class WorkerError(Exception):
    """A call raised, crashed or ran out of time."""


class Worker:
    """Starts loading its back end at once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._spawn()

    def _spawn(self) -> None:
        self._environment: Environment | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C goes to the parent alone
        )
        self._send(self._backend)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def revive(self) -> None:
        """Start again if the last call failed or was killed."""
        if not self.is_alive:
            self._release()
            self._spawn()

    def environment(self) -> Environment:
        """Wait until the back end has started."""
        if self._environment is None:
            try:
                self._environment = self._receive(_START_SECONDS)
            except WorkerError as error:
                raise MachineError(
                    f"The {self._backend.name} back end did not start: {error}. Check its install and the free memory."
                ) from error
        return self._environment

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run `function(backend, *arguments)` in the worker."""
        self.environment()
        self._send((function, arguments))
        return self._receive(seconds)

    def _send(self, message: Any) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # a dead worker is reported when its answer is read
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _receive(self, seconds: float) -> Any:
        assert self._process.stdout is not None
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._process.kill()

        timer = threading.Timer(seconds, expire)
        timer.start()
        try:
            answer = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self._process.wait()
            answer = WorkerError(
                f"stopped at its time limit, after {seconds:.0f} s" if expired.is_set() else self._death()
            )
        except KeyboardInterrupt:
            self.kill()  # its answer would be taken for that of the next call
            raise
        finally:
            timer.cancel()
        if isinstance(answer, Exception):
            self.kill()  # after an error, the CUDA context may be unusable
            raise answer
        return answer

    def _death(self) -> str:
        code = self._process.returncode
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"crashed ({cause})", *(line[:300] for line in last_words)])

    def kill(self, *, wait: bool = True) -> None:
        self._process.kill()
        if wait:
            self._process.wait()

    def _release(self) -> None:
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with suppress(OSError):
                assert stream is not None
                stream.close()

    def close(self) -> None:
        self.kill()
        self._release()


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_until_orphaned, args=(sys.stdin.buffer, requests), daemon=True).start()
    backend = requests.get()
    _answer(answers, backend.start)
    while True:
        function, arguments = requests.get()
        _answer(answers, function, backend, *arguments)


def _read_until_orphaned(stream: IO[bytes], requests: "queue.SimpleQueue[Any]") -> None:
    try:
        while True:
            requests.put(pickle.load(stream))
    except Exception as error:
        print(summary(error), file=sys.stderr, flush=True)
    os._exit(1)  # even in the middle of a build


def _answer(answers: IO[bytes], function: Callable[..., Any], *arguments: Any) -> None:
    try:
        answer = function(*arguments)
    except TunerError as error:
        answer = error
    except Exception as error:
        answer = WorkerError(summary(error))
    answers.write(pickle.dumps(answer))
    answers.flush()
