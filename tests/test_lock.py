"""The lease that stands in for a lock on object storage. It needs only reads and writes, so a local folder serves."""

import pytest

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
