"""The result of a batch, as JSON."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from precision_tuner.batches.result import BatchResult
from precision_tuner.system.destinations import Destination, json_keys
from precision_tuner.system.files import staged


def summary_json(result: BatchResult) -> str:
    jobs = list(map(vars, result.jobs))
    return json.dumps({"passed": result.passed, "seconds": result.seconds, "jobs": jobs}, indent=2, default=str)


def summary_destination(path: Path) -> Destination:
    def is_ours(file: Path) -> bool:
        return json_keys(file) == {"passed", "seconds", "jobs"}

    return Destination.recognised("--summary", path, is_ours, "an earlier summary", ".json")


class SummaryFile:
    def __init__(self, destinations: list[Destination]) -> None:
        self._paths, self._writer = [one.path for one in destinations], ThreadPoolExecutor(1)
        self._latest: BatchResult | None = None

    def update(self, result: BatchResult) -> None:
        """In the background, where only the latest is written and a failure does not stop the jobs."""
        self._latest = result
        self._writer.submit(lambda: self._write(result) if result is self._latest else None)

    def close(self) -> None:
        self._writer.shutdown()
        if self._latest is not None:
            self._write(self._latest)

    def _write(self, result: BatchResult) -> None:
        for path in self._paths:
            with staged(path) as stand_in:
                stand_in.write_bytes(f"{summary_json(result)}\n".encode())
