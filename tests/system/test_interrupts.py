import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from graphs import HEALTHY

from precision_tuner.system.interrupts import safe_interrupts


@pytest.fixture(autouse=True)
def leaves_signals_as_they_were():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGURG)}
    yield
    assert {number: signal.getsignal(number) for number in handlers} == handlers
    assert signal.set_wakeup_fd(-1) == -1


@pytest.fixture
def terminations():
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    yield received
    signal.signal(signal.SIGTERM, before)


@pytest.fixture
def rescue():
    """An event that is set only if the test would otherwise hang."""
    event = threading.Event()
    timer = threading.Timer(30, event.set)
    timer.start()
    yield event
    timer.cancel()


def interrupt_once_a_lock_is_taken_by(caller, numbers=(signal.SIGINT,)):
    def watch(frame, event, function):
        if event == "c_return" and function.__name__ == "__enter__" and frame.f_back.f_code.co_name == caller:
            sys.setprofile(None)
            for number in numbers:
                signal.raise_signal(number)

    sys.setprofile(watch)


@pytest.mark.parametrize(("guard", "stays_taken"), [(lambda work: work, True), (safe_interrupts, False)])
def test_an_interruption_leaves_no_lock_taken(guard, stays_taken):
    lock = threading.Lock()

    def work():
        interrupt_once_a_lock_is_taken_by("work")
        with threading.Condition(lock):
            pass
        time.sleep(60)

    with pytest.raises(KeyboardInterrupt):
        guard(work)()
    assert lock.locked() == stays_taken


def test_a_thread_pool_above_any_of_our_packages_does_not_hold_a_signal_back():
    def called_from(module, function):
        return eval("lambda: function()", {"__name__": module, "function": function})

    reached = []

    def work():
        signal.raise_signal(signal.SIGINT)
        reached.append("the next line")

    with pytest.raises(KeyboardInterrupt):
        called_from("concurrent.futures", safe_interrupts(called_from("precision_tuner.commands.tune", work)))()
    assert not reached


def test_waiting_for_a_lock_is_interrupted_only_once_it_is_safely_taken():
    lock, main, released = threading.Lock(), threading.get_ident(), []

    def hold():
        while not (caller := sys._current_frames()[main].f_back) or caller.f_code is not take.__code__:
            time.sleep(0.01)
        signal.pthread_kill(main, signal.SIGINT)
        time.sleep(0.3)
        released.append(True)
        lock.release()

    def take(condition):
        with condition:
            pass
        time.sleep(60)

    lock.acquire()
    threading.Thread(target=hold).start()
    with pytest.raises(KeyboardInterrupt):
        safe_interrupts(take)(threading.Condition(lock))
    assert released
    assert not lock.locked()


@pytest.mark.parametrize("case", ["plain", "taken by another thread", "polling", "no wakeup", "a profiler ticks"])
def test_a_wait_is_interrupted(case, rescue):
    main = threading.get_ident()

    def send():
        signal.pthread_kill(threading.get_ident() if case == "taken by another thread" else main, signal.SIGINT)

    @safe_interrupts
    def work():
        if case == "no wakeup":  # as an event loop in a user's script leaves it
            signal.set_wakeup_fd(-1)
        threading.Timer(0.1, send).start()
        while not rescue.wait(0.01 if case == "polling" else None):
            pass

    before = signal.signal(signal.SIGALRM, lambda number, frame: None)
    signal.setitimer(signal.ITIMER_REAL, 0.005 * (case == "a profiler ticks"), 0.005)
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert not rescue.is_set()


@pytest.mark.parametrize("depth", [1, 2])
def test_signals_that_are_held_until_the_end_arrive_then_and_only_once(depth, terminations):
    threads = set(threading.enumerate())

    def work():
        interrupt_once_a_lock_is_taken_by("work", (signal.SIGINT, signal.SIGTERM))
        with threading.Condition():
            pass

    for _ in range(depth):
        work = safe_interrupts(work)
    with pytest.raises(KeyboardInterrupt):
        work()
    assert terminations == [signal.SIGTERM]
    assert set(threading.enumerate()) <= threads


def test_an_event_loop_still_gets_its_signals():
    async def main():
        received = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, received.set)
        safe_interrupts(signal.raise_signal)(signal.SIGHUP)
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
            os._exit(130)

    process = multiprocessing.get_context("fork").Process(target=work)
    safe_interrupts(process.start)()
    process.join()
    assert process.exitcode == 130


def test_another_thread_may_call_it_and_changes_no_handler():
    with ThreadPoolExecutor(1) as thread:
        handler = thread.submit(safe_interrupts(signal.getsignal), signal.SIGINT).result()
    assert handler is signal.getsignal(signal.SIGINT)


ENDS_A_FORK_FIRST = """
    fork = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=(signal.SIGTERM,))
    fork.start()
    fork.join()
    """


@pytest.mark.parametrize("before", ["", "def load_data(): ", f"def load_data():{ENDS_A_FORK_FIRST}"])
def test_sigterm_during_a_data_script_does_not_blame_the_script(cli, tmp_path, before):
    HEALTHY.save(tmp_path)
    imports = "import multiprocessing, signal, warnings\nwarnings.simplefilter('ignore', DeprecationWarning)"
    (tmp_path / "load.py").write_text(f"{imports}\n{before}signal.raise_signal(signal.SIGTERM)")
    run = cli("model.onnx", "--data", "load.py")
    assert (run.returncode, run.stderr) == (143, "")


SEARCH = """
import sys, pathlib, graphs, scripted, test_interrupts
from precision_tuner import tune
model, data = graphs.HEALTHY.save(pathlib.Path(sys.argv[1]), 4)
test_interrupts.interrupt_once_a_lock_is_taken_by("stop")
try:
    backend = scripted.ScriptedBackend({"fp16": "hang"})
    tune(model, data=data, precisions="fp32,fp16", baselines=True, workers=2, backend=backend)
except KeyboardInterrupt as interrupt:
    print(interrupt.result.policy.precision.default)
"""


def test_a_search_that_is_interrupted_as_it_locks_its_workers_writes_its_best(tmp_path):
    command = [sys.executable, "-c", SEARCH, tmp_path]
    here = Path(__file__).parent
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output(command, cwd=here, env=variables, text=True, timeout=60) == "fp32\n"
