"""Runs on `gs://`, with the real gcsfs and TensorStore against a storage emulator on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import pytest
from commands import TESTS, egolap, finish, launch, outcome, wait_for
from test_conversion import OPENPI, lap  # noqa: F401

from egolap.checkpoints import manifest

pytestmark = pytest.mark.slow


class Bucket:
    """Reads the emulator's objects over plain HTTP, so that no client's cache is in the way."""

    def __init__(self, url, scratch):
        self.url = url
        self.environment = {
            "STORAGE_EMULATOR_HOST": url,
            "TENSORSTORE_GCS_HTTP_URL": url,
            # The rest keeps each client from looking for credentials, or for a bucket's type, anywhere else.
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
            "GOOGLE_APPLICATION_CREDENTIALS": str(scratch / "no-credentials.json"),
            "TENSORSTORE_GCS_BACKEND": "gcs",
        }

    def names(self, prefix):
        with urllib.request.urlopen(f"{self.url}/storage/v1/b/bucket/o?prefix={prefix}") as reply:
            return [item["name"] for item in json.load(reply)["items"]]

    def read(self, name):
        address = f"{self.url}/storage/v1/b/bucket/o/{urllib.parse.quote(name, safe='')}?alt=media"
        with urllib.request.urlopen(address) as reply:
            return reply.read()

    def post(self, path, content, kind="application/octet-stream"):
        request = urllib.request.Request(f"{self.url}/{path}", content, {"Content-Type": kind})
        urllib.request.urlopen(request).close()

    def upload(self, bucket, files):
        self.post("storage/v1/b", json.dumps({"name": bucket}).encode(), "application/json")
        for name, content in files.items():
            self.post(f"upload/storage/v1/b/{bucket}/o?uploadType=media&name={urllib.parse.quote(name, '')}", content)

    def saved_steps(self, run):
        manifests = [name for name in self.names(f"{run}/checkpoints/") if name.endswith("/checkpoint.json")]
        return sorted(int(name.split("/")[-2].removeprefix("step-")) for name in manifests)

    def download(self, run, folder):
        for name in self.names(f"{run}/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.read(name))
        return folder / run


@pytest.fixture
def bucket(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, TESTS / "storage_emulator.py", str(port)]
    with (tmp_path / "emulator.log").open("w") as log:
        options = {"cwd": tmp_path, "stdout": log, "stderr": log}
        with subprocess.Popen(command, **options) as emulator:
            try:
                wait_for(listening, emulator)
                yield Bucket(f"http://127.0.0.1:{port}", tmp_path)
            finally:
                emulator.kill()


@pytest.mark.long
def test_a_release_is_imported_from_its_bucket_with_openpis_tokenizer(bucket, lap, tmp_path):  # noqa: F811
    files = {file.relative_to(OPENPI): file.read_bytes() for file in OPENPI.rglob("*") if file.is_file()}
    bucket.upload("openpi-assets", {f"checkpoints/pi05_droid/{name}": content for name, content in files.items()})
    bucket.upload("big_vision", {"paligemma_tokenizer.model": (lap.parent / "words.model").read_bytes()})
    env = bucket.environment | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    egolap("import", "gs://openpi-assets/checkpoints/pi05_droid/", "--out", tmp_path / "in", env=env)
    found, local = manifest.find(tmp_path / "in"), manifest.find(lap)
    assert (found.weights_digest, found.metadata.tokenizer) == (local.weights_digest, local.metadata.tokenizer)
    assert found.metadata.conventions.prompt == "pi05" and not list(tmp_path.glob("cache/**/make.py"))
    error = egolap("import", "gs://openpi-assets/checkpoints/pi05", "--out", tmp_path / "no", env=env, status=2).stderr
    assert "holds no model" in error


def waits_at_step_six(group):
    """Costs nothing. In a job that resumed after step 1, it holds step 6 back while a file exists."""
    waits_at_step_six.groups = getattr(waits_at_step_six, "groups", 0) + 1
    while waits_at_step_six.groups > 4 * 4 and os.access(os.environ.get("GATE", ""), os.F_OK):
        time.sleep(0.05)
    return [0.0] * len(group.texts)


def test_a_resumed_run_loses_its_learner_and_goes_on_from_the_newest_checkpoint(grpo, unbroken, bucket, tmp_path):
    job = [*grpo, "--out", "gs://bucket/rl", "fleet.staleness=1", "checkpoint.every=1", "checkpoint.keep=2"]
    job += ["rewards.function=test_bucket:waits_at_step_six"]
    egolap(*job, "steps=1", "fleet.actors=0", env=bucket.environment)

    gate = tmp_path / "gate"
    gate.touch()
    driver = launch(*job, "fleet.actors=1", env=bucket.environment | {"GATE": str(gate)})
    try:
        # By now the only checkpoint that the driver has ever listed is pruned.
        wait_for(lambda: time.sleep(0.2) or bucket.saved_steps("rl") == [4, 5], driver)
        processes = json.loads(bucket.read("rl/processes.json"))
        os.kill(next(each["pid"] for each in processes if each["role"] == "learner 0"), signal.SIGKILL)
        gate.unlink()
        messages = finish(driver).stderr
    finally:
        driver.kill()

    assert "learner 0 failed" in messages and "resuming gs://bucket/rl after step 5 of 6" in messages
    assert bucket.saved_steps("rl") == [5, 6]
    expected = outcome(unbroken(1))
    run = bucket.download("rl", tmp_path)
    assert outcome(run) == expected
    saved = manifest.find(run, state=True)  # the bucket's own checksums hold for a copy, too
    assert all(checksum.startswith("crc32c:") for checksum in saved.digests.values())
    (saved.folder / manifest.TOKENIZER).write_text(saved.metadata.tokenizer + " ")
    with pytest.raises(manifest.DamagedError, match=r"tokenizer\.json is missing or altered"):
        saved.verify(state=False)
    status = json.loads(egolap("status", "gs://bucket/rl", "--json", env=bucket.environment).stdout)
    assert (status["state"], status["weights_digest"]) == ("finished", expected[0])
