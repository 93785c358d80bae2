"""Running egolap as a user does."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
from typer.testing import CliRunner

TESTS = Path(__file__).parent


def launch(*arguments, prefix=(), env=None, program=("-m", "egolap"), **options):
    env = os.environ | {"PYTHONPATH": f"{TESTS}{os.pathsep}{TESTS.parent}"} | (env or {})
    command = [*map(str, prefix), sys.executable, *map(str, program), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env, **options)


def finish(job, status=0):
    try:
        out, err = job.communicate(timeout=500)
    finally:
        job.kill()
    assert job.returncode == status, err
    assert "Traceback" not in err, err
    return subprocess.CompletedProcess(job.args, status, out, err)


def egolap(*arguments, status=0, **options):
    return finish(launch(*arguments, **options), status)


def here(*arguments):
    """A command's JSON result, in this process, which is quicker. Errors are raised."""
    from egolap.cli.commands import app

    return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout)


def rows(run):
    file = run / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def outcome(run):
    """All that must be the same, however a run came about."""
    timeless = [{k: v for k, v in row.items() if not k.endswith(("seconds", "bytes"))} for row in rows(run)]
    rollouts = [pq.read_table(file).to_pylist() for file in sorted(run.glob("rollouts/*.parquet"))]
    return here("status", run)["weights_digest"], timeless, rollouts


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".egolap-lock"}


def wait_for(condition, job=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert job is None or job.poll() is None or condition(), job.communicate()[1]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return value


def role_pid(run, role):
    file = run / "processes.json"
    listed = json.loads(file.read_text()) if file.exists() else []
    return next((p["pid"] for p in listed if p["role"] == role and p["state"] == "up" and alive(p["pid"])), None)


def alive(pid):
    try:
        return pid > 0 and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
