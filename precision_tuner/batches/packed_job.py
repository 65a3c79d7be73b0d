"""Carry a job's files to a machine that shares no disk with the caller, and its results back."""

import sys
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from precision_tuner.batches.job_process import JobProcess, Request
from precision_tuner.batches.result import Finished
from precision_tuner.commands.inputs import local_files
from precision_tuner.commands.outputs import require_apart, require_free
from precision_tuner.commands.tune_outputs import tune_destinations
from precision_tuner.formats.job import Job
from precision_tuner.policies.paths import engine_destination
from precision_tuner.system.destinations import Destination
from precision_tuner.system.errors import InputError, printable
from precision_tuner.system.files import located, staged, working_folder

Files = dict[Path, bytes]  # by the caller's absolute path


@dataclass(frozen=True)
class PackedJob:
    request: Request
    files: Files

    @classmethod
    def packed(cls, request: Request) -> "PackedJob":
        """With the outputs that exist, which the job may have to keep, or refuse to replace."""
        job = request.job.relocated(located)
        if job.decoder or job.encoder:
            raise InputError("An encoder and its decoder cannot be tuned over Ray. Run this job without --ray.")
        outputs = [path for path in (job.policy_path, job.report) if path]
        inputs = local_files(job)
        require_apart(_destinations(job), [file for file in inputs if file != job.start_from])
        if job.policy_path.parent.is_dir() and job.backend != "emulate":  # an engine is too large to send along
            require_free([engine_destination(job.policy_path)], [], force=request.run_options.force)
        files = {path: path.read_bytes() for path in [*inputs, *outputs] if path.is_file()}
        return cls(replace(request, job=job), files)


def _destinations(job: Job) -> list[Destination]:
    return tune_destinations(job, Destination("-o", job.policy_path, lambda _: None), with_engine=True)


def run_packed_job(packed: PackedJob) -> tuple[Finished, Files]:
    """The files lie as they do at the caller, under one folder, so the relative paths in the policy hold there."""
    with working_folder() as folder, closing(JobProcess()) as process:
        root = folder.resolve()

        def here(path: Path) -> Path:
            return root / path.relative_to(path.anchor)

        def say(message: str) -> None:
            print(printable(f"{packed.request.name}: {message.replace(str(root), '')}"), file=sys.stderr, flush=True)

        job = packed.request.job.relocated(here)
        for path in [*map(here, packed.files), *filter(None, [job.report])]:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, content in packed.files.items():
            here(path).write_bytes(content)
        finished = process.run(replace(packed.request, job=job), say)
        files = {root.anchor / path.relative_to(root): path.read_bytes() for path in finished.result.written}
        result = replace(finished.result, message=finished.result.message.replace(str(root), ""), written=list(files))
        return replace(finished, result=result), files


def unpack_results(request: Request, sent: Files, finished: Finished, files: Files) -> Finished:
    """Into the job's own places."""
    job, contents = request.job, {path.name: content for path, content in files.items()}
    written: list[Path] = []
    report = contents.pop(job.report.name) if job.report and files else None
    if finished.result.evidence is not None:
        job.policy_path.parent.mkdir(parents=True, exist_ok=True)
        if job.policy_path.exists() and job.policy_path.read_bytes() != sent.get(located(job.policy_path)):
            changed = Destination("-o", job.policy_path, lambda _: "has changed while the job ran")
            require_free([changed], [], force=request.run_options.force)
        with staged(job.policy_path) as stand_in:
            for name, content in contents.items():
                stand_in.with_name(name).write_bytes(content)
        written += map(job.policy_path.with_name, contents)
    if job.report and report is not None:
        with staged(job.report) as stand_in:
            stand_in.write_bytes(report)
        written.append(job.report)
    return replace(finished, result=replace(finished.result, written=written))
