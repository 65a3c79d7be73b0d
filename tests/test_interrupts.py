import asyncio
import multiprocessing
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest

from precision_tuner.interrupts import safe_interrupts


def interrupt_once_a_lock_is_taken_by(caller):
    def watch(frame, event, function):
        if event == "c_return" and function.__name__ == "__enter__" and frame.f_back.f_code.co_name == caller:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)


@pytest.mark.parametrize(("guard", "stays_taken"), [(nullcontext, True), (safe_interrupts, False)])
def test_an_interruption_leaves_no_lock_taken(guard, stays_taken):
    lock = threading.Lock()

    def work():
        with threading.Condition(lock):
            pass
        time.sleep(60)

    with pytest.raises(KeyboardInterrupt), guard():
        interrupt_once_a_lock_is_taken_by("work")
        work()
    assert lock.locked() == stays_taken


def test_a_wait_is_still_interrupted_and_the_callers_handler_is_kept():
    def leave(number, frame):
        sys.exit(number)

    before = signal.signal(signal.SIGTERM, leave)
    try:
        with pytest.raises(SystemExit), safe_interrupts():
            threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM)).start()
            Future().result(timeout=60)
        assert signal.getsignal(signal.SIGTERM) is leave
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_signal_that_another_thread_takes_ends_a_wait():
    never_set = threading.Event()
    rescue = threading.Timer(30, never_set.set)
    rescue.start()
    with pytest.raises(KeyboardInterrupt), safe_interrupts():
        threading.Timer(0.1, signal.raise_signal, (signal.SIGINT,)).start()
        never_set.wait()
    rescue.cancel()
    assert not never_set.is_set()


@pytest.mark.parametrize("depth", [1, 2])
def test_a_signal_that_is_held_until_the_end_arrives_then_and_only_once(depth):
    received, threads = [], set(threading.enumerate())

    def work():
        with threading.Condition():
            pass

    for _ in range(depth):
        work = safe_interrupts()(work)
    before = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        interrupt_once_a_lock_is_taken_by("work")
        work()
        assert received == [signal.SIGINT]
        assert set(threading.enumerate()) <= threads
    finally:
        signal.signal(signal.SIGINT, before)
    assert (signal.getsignal(signal.SIGURG), signal.set_wakeup_fd(-1)) == (signal.SIG_DFL, -1)


def test_an_event_loop_still_gets_its_signals():
    async def main():
        received = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, received.set)
        with safe_interrupts():
            signal.raise_signal(signal.SIGHUP)
        return await asyncio.wait_for(received.wait(), 30)

    assert asyncio.run(main())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_that_a_users_script_forks_can_be_interrupted():
    def work():
        interrupt_once_a_lock_is_taken_by("work")
        try:
            with threading.Condition():
                time.sleep(30)
        except KeyboardInterrupt:
            sys.exit(130)

    with safe_interrupts():
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        process.join()
    assert process.exitcode == 130


def test_another_thread_may_call_it_and_changes_no_handler():
    with ThreadPoolExecutor(1) as thread:
        handler = thread.submit(safe_interrupts()(signal.getsignal), signal.SIGINT).result()
    assert handler is signal.getsignal(signal.SIGINT)


SEARCH = """
import sys, pathlib, graphs, scripted, test_interrupts
from precision_tuner import tune, tuning
tuning.select_backend = lambda job: scripted.ScriptedBackend({"fp16": "hang"})
model, data = graphs.HEALTHY.save(pathlib.Path(sys.argv[1]), 4)
test_interrupts.interrupt_once_a_lock_is_taken_by("stop")
try:
    tune(model, data=data, precisions="fp32,fp16", workers=2)
except KeyboardInterrupt as interrupt:
    print(interrupt.result.policy.precision.default)
"""


def test_a_search_that_is_interrupted_as_it_locks_its_workers_writes_its_best(tmp_path):
    command = [sys.executable, "-c", SEARCH, tmp_path]
    assert subprocess.check_output(command, cwd=Path(__file__).parent, text=True, timeout=60) == "fp32\n"
