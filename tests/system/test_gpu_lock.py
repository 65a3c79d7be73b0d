"""Sharing a GPU with other processes, on a scripted back end that says nothing about any engine."""

import subprocess
import sys
import threading
import time

import psutil
import pytest
from journal import OVERFLOW, JournalledTensorRT, events, start, tune_on

from precision_tuner import MachineError
from precision_tuner.backends import machine
from precision_tuner.system import gpu_lock


def test_no_process_times_while_another_builds_or_times(tmp_path):
    journal, processes = tmp_path / "journal", []
    for index, seconds in enumerate([0.2, 1.2]):
        (folder := tmp_path / str(index)).mkdir()
        OVERFLOW.save(folder, 4 + index)
        processes.append(start(folder, journal=journal, seconds=seconds))
    for process in processes:
        process.communicate()
    assert [process.returncode for process in processes] == [0, 0]

    def overlap(one, other):
        return one.tuner != other.tuner and one.start < other.end and other.start < one.end

    builds, timings = events(journal, "build"), events(journal, "time")
    assert len(timings) == 8
    assert any(overlap(one, other) for one in builds for other in builds)
    assert not any(overlap(one, other) for one in timings for other in builds + timings)


def test_a_waiting_timing_goes_before_later_builds_but_short_work_need_not_queue():
    order, is_waiting = [], threading.Event()

    def take(turn, name):
        with turn:
            order.append(name)

    timing = threading.Thread(target=take, args=(gpu_lock.alone(gives_up=lambda: is_waiting.set()), "timing"))
    later = threading.Thread(target=take, args=(gpu_lock.building(), "later build"))
    with gpu_lock.building():
        timing.start()
        is_waiting.wait()
        later.start()
        time.sleep(0.2)
        take(gpu_lock.between_timings(), "short work")
    timing.join()
    later.join()
    assert order == ["short work", "timing", "later build"]


def test_a_suspended_holder_is_not_waited_for_for_ever_and_the_evidence_says_so(tmp_path, monkeypatch):
    OVERFLOW.save(tmp_path)
    monkeypatch.setattr(gpu_lock, "PATIENCE_SECONDS", 0.1)
    with gpu_lock.building():
        result = tune_on(JournalledTensorRT(journal=tmp_path / "journal"), tmp_path, precisions="fp32")
    assert "another process was using the GPU" in " ".join(result.policy.evidence.notes)


@pytest.mark.parametrize(
    ("quiet", "timings", "is_marked"),
    [
        ([False, True, True], 1, False),  # it ends while we wait
        ([True, False, False, True, True], 2, False),  # it appears during the timing, and ends
        ([True] + [False] * 3, 2, True),
        ([False] * 2, 1, True),
    ],
)
def test_a_foreign_load_is_waited_out_or_marked(tmp_path, monkeypatch, quiet, timings, is_marked):
    OVERFLOW.save(tmp_path)
    readings = iter(quiet)
    monkeypatch.setattr(machine, "wait_for_quiet_gpu", lambda seconds: next(readings))
    result = tune_on(JournalledTensorRT(journal=tmp_path / "journal"), tmp_path, precisions="fp32")
    assert list(readings) == []
    assert len(events(tmp_path / "journal", "time")) == timings
    assert ("another process" in " ".join(result.policy.evidence.notes or [])) == is_marked


def test_builds_that_run_out_of_memory_are_tried_again_with_fewer_beside_them(tmp_path):
    OVERFLOW.save(tmp_path)
    said, backend = [], JournalledTensorRT(journal=tmp_path / "journal", room=1, seconds=1)
    result = tune_on(backend, tmp_path, workers=3, progress=said.append)
    assert "out of memory, so it is tried again with 1 build(s) at once" in " ".join(said)
    assert [trial.failure for trial in result.outcome.trials if trial.state not in ("scored", "stopped")] == []
    assert result.outcome.winner.candidate.label == "fp16 + range pins"


def test_a_build_that_never_fits_fails_after_a_try_alone_on_the_gpu(tmp_path):
    OVERFLOW.save(tmp_path)
    said, backend = [], JournalledTensorRT(journal=tmp_path / "journal", room=0)
    with pytest.raises(MachineError, match="OutOfMemory"):
        tune_on(backend, tmp_path, precisions="fp32", progress=said.append)
    assert said.count("fp32: building") == 2
    assert "fp32: out of memory, so it is tried again alone on the GPU" in said


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end it")
def test_a_child_that_hangs_in_native_code_does_not_outlive_its_parent():
    imports = "from precision_tuner.system.child_process import Child, notify"
    hang = f"{imports}; import ctypes; notify(''); ctypes.PyDLL(None).sleep(600)"
    script = f"{imports}; c = Child(); c.send(exec, {hang!r}); c.receive(600, print)"
    with subprocess.Popen([sys.executable, "-uc", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children()
        time.sleep(0.2)
        parent.kill()
    assert children
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=5)[1])
