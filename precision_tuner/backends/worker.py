"""A child process that holds a started back end. Builders hang and crash, and that must cost one call only."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from precision_tuner.backends.protocol import Backend, Environment
from precision_tuner.system import gpu_lock
from precision_tuner.system.child_process import Child, ChildError, notify
from precision_tuner.system.errors import MachineError

Result = TypeVar("Result")
_START_SECONDS = 300


class Worker:
    """Starts loading its back end at once."""

    def __init__(self, backend: Backend, *, builds: bool = True) -> None:
        self._backend, self._builds = backend, builds
        self._spawn()

    def _spawn(self) -> None:
        self._environment: Environment | None = None
        self._child = Child()
        self._child.send(_start, self._backend, self._builds)

    @property
    def is_alive(self) -> bool:
        return self._child.is_alive

    def revive(self) -> None:
        """Start again if the last call failed or was killed."""
        if not self.is_alive:
            self._child.close()
            self._spawn()

    def environment(self) -> Environment:
        """Wait until the back end has started. That needs a turn on the GPU, so never wait while it is held alone."""
        if self._environment is None:
            try:
                self._environment = self._child.receive(_START_SECONDS)
            except ChildError as error:
                raise MachineError(
                    f"The {self._backend.name} back end did not start: {error}. Check its install and the free memory."
                ) from error
        return self._environment

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run `function(backend, *arguments)` in the worker."""
        self.environment()
        self._child.send(_with_backend, function, *arguments)
        return self._child.receive(seconds)

    def call_in_turn(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """For a worker that is used on its own, and so must take its own turn on the GPU."""
        self.environment()
        with gpu_lock.building():
            return self.call(seconds, function, *arguments)

    def kill(self, *, wait: bool = True) -> None:
        self._child.kill(wait=wait)

    def close(self) -> None:
        self._child.close()


_backend: Backend  # in the worker


def _start(backend: Backend, builds: bool) -> Environment:
    global _backend
    _backend = backend
    waiting = partial(notify, "waiting")  # which renews the time that it has to start
    with gpu_lock.between_timings(waiting) if backend.uses_gpu else nullcontext():
        environment = backend.start()
        if builds:
            backend.prepare_to_build()
    return environment


def _with_backend(function: Callable[..., Result], *arguments: Any) -> Result:
    return function(_backend, *arguments)
