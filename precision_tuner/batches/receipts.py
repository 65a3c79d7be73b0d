"""Remember a finished job, so that it is skipped for as long as nothing about it changes."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel

from precision_tuner import cache
from precision_tuner.batches.inputs import input_files
from precision_tuner.batches.result import Finished, JobResult
from precision_tuner.files import digest_of, located, sha256, staged
from precision_tuner.job import Job
from precision_tuner.samples.script import is_script


class _Stored(BaseModel):
    inputs: str
    machine: str
    outputs: list[str]  # a hash for each file written
    result: JobResult


class Receipt:
    """Made before the job starts, so that an input which changes during it counts as changed."""

    def __init__(self, job: Job) -> None:
        policy = located(job.policy_path)
        self._path = cache.path_of(digest_of(policy), "json")
        settings = job.relocated(located).model_dump(exclude={"workers"})
        self._inputs = digest_of(settings, [(file, sha256(file)) for file in input_files(job) if file != policy])
        self._has_unknown_data = job.data is not None and is_script(job.data)

    def earlier_result(self, machines: Collection[str]) -> JobResult | None:
        with suppress(OSError, ValueError):
            stored = _Stored.model_validate_json(self._path.read_bytes())
            is_same = stored.inputs == self._inputs and stored.machine in machines
            if is_same and stored.outputs == list(map(sha256, stored.result.written)):
                return replace(stored.result, skipped=True)
        return None

    def keep(self, finished: Finished) -> None:
        """Without it the job is only run again."""
        with suppress(OSError, ValueError):
            self._path.unlink(missing_ok=True)
            if finished.machine is None or self._has_unknown_data:
                return
            result = replace(finished.result, written=list(map(located, finished.result.written)))
            outputs = list(map(sha256, result.written))
            text = _Stored(
                inputs=self._inputs, machine=finished.machine, outputs=outputs, result=result
            ).model_dump_json()
            cache.make_room_for(self._path)
            with staged(self._path) as stand_in:
                stand_in.write_bytes(text.encode())
