"""The workers of one back end, and how many of them may be busy."""

from contextlib import suppress
from functools import partial
from threading import Condition

from precision_tuner.backends.protocol import Backend, Environment
from precision_tuner.backends.worker import Worker
from precision_tuner.system.errors import MachineError, is_out_of_memory


class Pool:
    def __init__(self, backend: Backend, width: int, *, builds: bool) -> None:
        self.width = width
        self.changed = Condition()  # guards all of it
        self._new_worker = partial(Worker, backend, builds=builds)
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []

    def start(self, count: int) -> None:
        with self.changed:
            while len(self._workers) < min(count, self.width):
                self._workers.append(self._new_worker())
                self._idle.append(self._workers[-1])

    def environment(self) -> Environment:
        """Ask before any is taken."""
        try:
            return self._workers[0].environment()
        except MachineError as error:
            if self.width == 1 or not is_out_of_memory(error):
                raise
        self.narrow(1)
        return self.ready_worker().environment()

    @property
    def has_room(self) -> bool:
        return len(self._workers) - len(self._idle) < self.width

    def take(self) -> Worker:
        """While it has room, and `changed` is held."""
        self.start(len(self._workers) + (not self._idle))
        worker = max(self._idle, key=lambda worker: worker.is_alive)
        worker.revive()
        self._idle.remove(worker)
        return worker

    def give_back(self, worker: Worker) -> None:
        with self.changed:
            self._idle.append(worker)
            self.narrow(self.width)
            self.changed.notify_all()

    def narrow(self, width: int) -> None:
        """An idle worker holds memory too, so those beyond the width are ended."""
        with self.changed:
            self.width = min(self.width, width)
            surplus = sum(worker.is_alive for worker in self._workers) - self.width
            for worker in [worker for worker in self._idle if worker.is_alive][: max(0, surplus)]:
                worker.kill()

    def ready_worker(self) -> Worker:
        """While none is taken. The others have finished loading too, which would disturb a timing."""
        for worker in self._workers:
            if worker.is_alive:
                with suppress(MachineError):
                    worker.environment()
        worker = max(self._workers, key=lambda worker: worker.is_alive)
        worker.revive()
        worker.environment()
        return worker

    def kill(self) -> None:
        for worker in self._workers:
            worker.kill(wait=False)  # each takes a moment to free the GPU

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
