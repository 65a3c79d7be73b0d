"""A child process that runs functions on request. A crash or a hang in it costs one call."""

import ctypes
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from precision_tuner.system.errors import TunerError, machine_fault, summary

# Not multiprocessing's spawn, which would run the top level of the user's script again.
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_PR_SET_PDEATHSIG = 1


class ChildError(Exception):
    """A call raised, crashed or ran out of time."""


@dataclass(frozen=True)
class _Notice:
    text: str


class Child:
    """It ends with the thread that started it. `variables` are added to its environment."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **(variables or {})},
            start_new_session=True,  # Ctrl-C goes to the parent alone
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # a dead child is reported when its answer is read
            pickle.dump((function, arguments), self._process.stdin)
            self._process.stdin.flush()

    def receive(self, seconds: float, on_notice: Callable[[str], None] = lambda _: None) -> Any:
        """The result of the function sent last. Each notice from it renews the `seconds`."""
        while isinstance(answer := self._next_message(seconds), _Notice):
            on_notice(answer.text)
        if isinstance(answer, Exception):
            self.kill()  # after an error, a CUDA context may be unusable
            raise answer
        return answer

    def _next_message(self, seconds: float) -> Any:
        assert self._process.stdout is not None
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.kill(wait=False)

        timer = threading.Timer(seconds, expire)
        try:
            timer.start()
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.kill()
            reason = f"stopped at its time limit, after {seconds:.0f} s" if expired.is_set() else self._death()
            return ChildError(reason)
        except KeyboardInterrupt:
            self.kill()  # its answer would be taken for that of the next call
            raise
        finally:
            timer.cancel()

    def _death(self) -> str:
        code = self._process.returncode
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"crashed ({cause})", *(line[:300] for line in last_words)])

    def kill(self, *, wait: bool = True) -> None:
        """With whatever it has forked, as a user's script may."""
        if sys.platform != "win32" and self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        if wait:
            self._process.wait()

    def close(self) -> None:
        self.kill()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with suppress(OSError):
                assert stream is not None
                stream.close()


_answers: IO[bytes]  # in the child
_answering = threading.Lock()


def notify(text: str) -> None:
    """From a function that runs in a child, to its parent's `on_notice`."""
    _answer(_Notice(text))


def serve() -> None:
    global _answers
    if sys.platform == "linux":  # for native code that hangs with the interpreter locked
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_until_orphaned, args=(os.fdopen(os.dup(0), "rb"), requests), daemon=True).start()
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)  # a user's script may read
    if sys.platform != "win32":  # a fork that held the pipe open would hide our death
        os.register_at_fork(after_in_child=lambda: os.dup2(nothing, _answers.fileno()))
    while True:
        function, arguments = requests.get()
        try:
            answer = function(*arguments)
        except TunerError as error:
            answer = error
        except Exception as error:
            answer = machine_fault(error) or ChildError(summary(error))
        _answer(answer)


def _read_until_orphaned(stream: IO[bytes], requests: "queue.SimpleQueue[Any]") -> None:
    try:
        while True:
            requests.put(pickle.load(stream))
    except Exception as error:
        print(summary(error), file=sys.stderr, flush=True)
    os._exit(1)  # even in the middle of a build


def _answer(message: Any) -> None:
    with _answering:
        _answers.write(pickle.dumps(message))
        _answers.flush()
