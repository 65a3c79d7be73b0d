"""A real Ray instance and a real PostgreSQL server, on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

PASSWORD = "s3cret{%}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def ray_head(cache):
    """Its address. It has a working folder and a cache of its own, like another machine."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:  # its socket names must be short
        # Without this file, Ray asks cloud metadata services where it runs, even with usage statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("max_workers: 0")
        port, variables = free_port(), {"HOME": folder, "PRECISION_TUNER_CACHE": str(cache)}
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--disable-usage-stats"]
        command += ["--node-ip-address=127.0.0.1", f"--port={port}", "--include-dashboard=false", "--num-cpus=2"]
        command += ["--num-gpus=0", f"--temp-dir={folder}", "--object-store-memory=100000000"]
        with subprocess.Popen(
            command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as head:
            try:
                said = ""
                while "Ray runtime started" not in said:
                    said += (line := head.stdout.readline())
                    assert line, said
                yield f"127.0.0.1:{port}"
            finally:
                family = psutil.Process(head.pid).children(recursive=True)
                head.send_signal(signal.SIGTERM)
                for process in psutil.wait_procs(family, timeout=2)[1]:
                    process.kill()


@contextmanager
def postgresql():
    """Its port, and its process."""
    found = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    if not any(found):
        pytest.skip("needs PostgreSQL's initdb")
    programs = Path(next(filter(None, found))).resolve().parent
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        options = {"cwd": folder, "user": "nobody" if os.geteuid() == 0 else None}  # it refuses to run as root
        Path(folder, "password").write_text(PASSWORD)
        if options["user"]:
            shutil.chown(folder, options["user"])
        initdb = [programs / "initdb", "-D", "data", "-U", "tuner", "-A", "scram-sha-256", "--pwfile=password", "-N"]
        subprocess.run([*initdb, "-E", "UTF8", "--no-locale"], check=True, capture_output=True, **options)
        port = str(free_port())
        with subprocess.Popen(
            [programs / "postgres", "-D", "data", "-h127.0.0.1", "-k", "", "-p", port], **options
        ) as server:
            try:
                while subprocess.run([programs / "pg_isready", "-qh127.0.0.1", "-p", port], check=False).returncode:
                    assert server.poll() is None, "PostgreSQL did not start"
                    time.sleep(0.1)
                yield port, server
            finally:
                server.send_signal(signal.SIGQUIT)
