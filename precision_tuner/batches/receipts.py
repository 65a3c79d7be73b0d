"""Remember a finished job, so that it is skipped for as long as nothing about it changes."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from precision_tuner.batches.result import Finished, JobResult
from precision_tuner.commands.inputs import input_files, scripts_of
from precision_tuner.formats.job import Job
from precision_tuner.formats.policy import read_policy
from precision_tuner.system import cache
from precision_tuner.system.errors import InputError, summary
from precision_tuner.system.files import digest_of, located, sha256, staged


class _Stored(BaseModel):
    inputs: str
    machine: str
    outputs: dict[Path, str]  # with their hashes
    result: JobResult


class Receipt:
    """Made before the job starts, so that an input which changes during it counts as changed."""

    def __init__(self, job: Job) -> None:
        self._has_unknown_inputs = bool(scripts_of(job) or job.decoder or job.encoder)  # so it is never skipped
        policy, files = located(job.policy_path), [] if self._has_unknown_inputs else input_files(job)
        self._path = cache.path_of(digest_of(policy), "json")
        settings = job.relocated(located).model_dump(exclude={"workers"})
        self._inputs = digest_of(settings, [(file, sha256(file)) for file in files if file != policy])
        self._policy = policy
        self._also_read = [policy] if policy in files else []

    def earlier_result(self, machines: Collection[str]) -> JobResult | None:
        with suppress(OSError, ValueError, InputError):
            stored = _Stored.model_validate_json(self._path.read_bytes())
            is_same = stored.inputs == self._inputs and stored.machine in machines
            if is_same and stored.outputs == self._hashes(stored.result):
                return replace(stored.result, skipped=True)
        return None

    def keep(self, finished: Finished) -> Finished:
        try:
            self._path.unlink(missing_ok=True)
            if finished.machine is None or self._has_unknown_inputs:
                return finished
            result = replace(finished.result, written=list(map(located, finished.result.written)))
            stored = _Stored(inputs=self._inputs, machine=finished.machine, outputs=self._hashes(result), result=result)
            cache.make_room_for(self._path)
            with staged(self._path) as stand_in:
                stand_in.write_bytes(stored.model_dump_json().encode())
        except (OSError, ValueError, InputError) as error:
            caution = f"it cannot be skipped next time ({summary(error)}); check PRECISION_TUNER_CACHE"
            return replace(finished, result=replace(finished.result, cautions=[*finished.result.cautions, caution]))
        return finished

    def _hashes(self, result: JobResult) -> dict[Path, str]:
        """A policy's comments and line ends do not count."""
        return {
            file: digest_of(read_policy(file).model_dump()) if file == self._policy else sha256(file)
            for file in {*result.written, *self._also_read}
        }
