"""Locks on run folders. The lease for object storage needs only reads and writes, so a local folder serves."""

import shutil
import subprocess

import pytest
from commands import here, wait_for

from egolap import files
from egolap.errors import JobError, UserError
from egolap.runs import lock


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    return files.path(tmp_path)


def test_a_live_lease_refuses_a_second_job(run):
    with lock.lease(run), pytest.raises(UserError, match="another job is running"), lock.lease(run):
        pass
    assert not (run / lock.LOCK).exists()


def test_an_abandoned_lease_is_taken_and_a_usurped_job_finds_out(run):
    (run / lock.LOCK).write_text("a job that was killed")
    with lock.lease(run) as check:
        check()
        with pytest.raises(JobError, match="taken over"):
            for _ in range(100):  # a beat may overwrite one attempt
                (run / lock.LOCK).write_text("another job")
                check()


def test_the_heartbeat_outlives_an_outage(run, monkeypatch):
    write, failures = type(run).write_text, []

    def unavailable_at_first(file, text):
        if len(failures) < 2:
            failures.append(text)
            raise Exception("503")  # as gcsfs's HttpError, which is no OSError
        return write(file, text)

    with lock.lease(run):
        monkeypatch.setattr(type(run), "write_text", unavailable_at_first)
        wait_for(lambda: failures, seconds=5)
        before = (run / lock.LOCK).read_text()
        wait_for(lambda: (run / lock.LOCK).read_text() not in (before, ""), seconds=5)
    assert len(failures) == 2


def test_status_and_report_work_on_a_read_only_mount(unbroken, tmp_path):
    original, mounted = shutil.copytree(unbroken(), tmp_path / "run"), tmp_path / "mounted"
    (original / lock.LOCK).touch()
    mounted.mkdir()
    mount = ["mount", "-o", "bind,ro", original, mounted]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting needs root")
    try:
        with pytest.raises(OSError, match="Read-only"):
            (mounted / "file").touch()
        assert here("status", mounted)["state"] == "finished"
        with lock.hold(files.path(original)):
            assert here("status", mounted)["state"] == "running"
        here("report", mounted, "--out", tmp_path / "report.html")
        assert "<html" in (tmp_path / "report.html").read_text()
    finally:
        subprocess.run(["umount", "--lazy", mounted], check=True)
